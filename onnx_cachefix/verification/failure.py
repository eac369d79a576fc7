"""A fixed file that disagrees with its source, and what to try next."""

import contextlib
from collections.abc import Iterator

from onnx_cachefix.errors import VerificationError
from onnx_cachefix.options import Options, VerifyOptions, flag

# The flags that change what the file computes, or how.
REWRITING = (
    "target",
    "dtype",
    "quantize",
    "tie_weights",
    "window_caches",
    "split_context",
    "per_row_positions",
    "last_token_logits",
)
DECLARING = ("role", "assume_constant")


class Disagreement(VerificationError):
    """Says what differs, and not yet what to do."""


def failure(detail: str) -> Disagreement:
    return Disagreement(f"Verification failed: {detail}.")


@contextlib.contextmanager
def advising(options: VerifyOptions, *, on_device: bool) -> Iterator[None]:
    """Add to a disagreement what to try, given the `options` as the user wrote them."""
    try:
        yield
    except Disagreement as error:
        outcome = "Nothing was written." if isinstance(options, Options) else "Do not use the fixed file."
        steps = "; ".join(_next_steps(options, on_device))
        raise VerificationError(
            f"{error} {outcome} Try next: {steps}. If it still fails, please report it with the output of "
            "`onnx-cachefix inspect`."
        ) from error


def _next_steps(options: VerifyOptions, on_device: bool) -> Iterator[str]:
    if on_device:
        yield "pass --provider cpu, to see whether the device is at fault"
    if not isinstance(options, Options):
        yield "check that the file was made from this source, with the same --role and --assume-constant"
        yield "fix the source again"
        return
    if declared := [flag(name) for name in DECLARING if getattr(options, name)]:
        yield f"check what you gave as {' and '.join(declared)}"
    if used := [flag(name) for name in REWRITING if getattr(options, name) not in (None, False, "onnx")]:
        yield f"leave out {', '.join(used)}"
    if None in options.pins.values():
        yield "pin --batch-size, --sequence-length and --cache-length to the export's sizes"
    yield "export again, with optimize=False"
