"""The command line."""

from onnx_cachefix.cli.commands import main

__all__ = ["main"]
