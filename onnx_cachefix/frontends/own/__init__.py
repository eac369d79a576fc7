"""The front end for files that this tool wrote, and for those of onnxruntime-genai's builder, which are alike."""
