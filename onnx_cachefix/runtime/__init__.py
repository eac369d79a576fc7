"""Run models in onnxruntime, to verify them and to generate text."""
