"""The words in which a step is refused."""

from onnx_cachefix.errors import UnfixableError

EXPORT_AGAIN = "Export the model again with its state as inputs and outputs"
EXPORT_UNOPTIMISED = "Export it again with torch.onnx.export(..., optimize=False)"
START_EMPTY = (
    "Zero the model's state and export it again, with dynamo=True. Or, for an export with dynamo=False, which keeps "
    "its example, pass --reference FILE.npz with the model's own logits, and a start from zeros is tested"
)


def refusal(problem: str, advice: str = EXPORT_AGAIN) -> UnfixableError:
    return UnfixableError(f"{problem}. A fixed file would run and be wrong, so none was written. {advice}.")


def unless_constant(name: object) -> str:
    """The advice for a buffer or a constant that may be harmless after all."""
    return f"{EXPORT_AGAIN}, or pass --assume-constant {name} if it holds the same in every call"
