"""Give an ONNX language model a working KV cache, whether that was frozen, missing or slow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnx_cachefix.errors import (
    CacheFixError,
    CannotVerifyError,
    NoCacheError,
    UnfixableError,
    UsageError,
    VerificationError,
)
from onnx_cachefix.verification.schema import Report
from onnx_cachefix.version import __version__

if TYPE_CHECKING:
    from onnx_cachefix.api import fix, inspect, verify
    from onnx_cachefix.run.decoder import Decoder
    from onnx_cachefix.run.text import Chat

__all__ = [
    "CacheFixError",
    "CannotVerifyError",
    "Chat",
    "Decoder",
    "NoCacheError",
    "Report",
    "UnfixableError",
    "UsageError",
    "VerificationError",
    "__version__",
    "fix",
    "inspect",
    "verify",
]
# These import onnx and onnxruntime, which `--help` should not wait for.
_LAZY = {"fix": "api", "inspect": "api", "verify": "api", "Decoder": "run.decoder", "Chat": "run.text"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
