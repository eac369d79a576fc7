"""Run a fixed file in onnxruntime."""
