"""One exception type for each exit status, and the words in which a model is refused."""

import re
from typing import ClassVar

_ARGUMENTS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
# GCC gives a return type, a qualified name, its arguments and what may follow them. Other compilers give one word.
_FUNCTION = (
    rf"(?:[\w:<>,*&~{{}} ]*?::[\w:<>,~{{}} ]+{_ARGUMENTS}(?: const)?(?:::<lambda{_ARGUMENTS}>)*"
    r"(?: \[with [^\]]*\])?|\S+)"
)
# What onnxruntime puts around a cause: its status, each place in its C++ source, and the particulars of a CUDA call.
_AROUND_THE_CAUSE = re.compile(
    rf"\[ONNXRuntimeError\] : \d+ : \w+ : |(?<!\S)\S+\.(?:cc|cpp|cu|cuh|h):\d+ {_FUNCTION} | ; GPU=.*?; expr=.*"
)
EXPORT_AGAIN = "Export the model again with its state as inputs and outputs"
EXPORT_UNOPTIMISED = "Export it again with torch.onnx.export(..., optimize=False)"
START_EMPTY = (
    "Zero the model's state and export it again, with dynamo=True. Or, for an export with dynamo=False, which keeps "
    "its example, pass --reference FILE.npz with the model's own logits, and a start from zeros is tested"
)


class CacheFixError(Exception):
    """A failure that the user can act on. The message gives the cause and what to do."""

    status: ClassVar[int]


class VerificationError(CacheFixError):
    """The fixed file does not compute what the source does."""

    status = 1


class UsageError(CacheFixError):
    """Bad usage, or a file that cannot be read or written."""

    status = 2


class NoCacheError(CacheFixError):
    """The model has nothing that a cache could serve, or its caches are buffers already."""

    status = 3


class UnfixableError(CacheFixError):
    """The model has a cache that cannot be fixed as asked."""

    status = 4


class CannotVerifyError(CacheFixError):
    """This machine cannot run the check: the provider is missing, or memory is short."""

    status = 5


def brief(error: BaseException) -> str:
    """A library's message on one line of bounded length, without C++ paths and signatures."""
    text = _AROUND_THE_CAUSE.sub("", " ".join(str(error).split())) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


def refusal(problem: str, advice: str = EXPORT_AGAIN) -> UnfixableError:
    return UnfixableError(f"{problem}. A fixed file would run and be wrong, so none was written. {advice}.")


def unless_constant(name: object) -> str:
    """The advice for a buffer or a constant that may be harmless after all."""
    return f"{EXPORT_AGAIN}, or pass --assume-constant {name} if it holds the same in every call"
