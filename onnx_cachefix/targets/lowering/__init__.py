"""Write each Op in standard operators, or in onnxruntime's."""
