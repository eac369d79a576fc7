"""`python -m onnx_cachefix`."""

from onnx_cachefix.cli import main

main()
