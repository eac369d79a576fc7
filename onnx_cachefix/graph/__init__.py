"""Read, walk, build, run and write ONNX graphs. Nothing here knows about language models."""
