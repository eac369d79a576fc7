"""Guess the next tokens from the text so far, so that one call can confirm several."""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph.nodes import kind, upstream
from onnx_cachefix.graph.tensors import FLOAT, HALF, Array
from onnx_cachefix.run.bundle import Bundle

# By how many of the text's last tokens were met before, how many of those that followed are drafted.
DRAFT_SIZES = (0, 0, 1, 2, 3, 5, 7)
NARROW = {*HALF, ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT4, ir.DataType.UINT4}


def drafted(text: Array) -> Array:
    """Return what followed the latest earlier occurrence of the longest end of `text`."""
    ends, matched = np.flatnonzero(text[:-1] == text[-1]), 1
    while ends.size and matched < len(DRAFT_SIZES) - 1:
        longer = ends[ends >= matched]
        if not (longer := longer[text[longer - matched] == text[-1 - matched]]).size:
            break
        ends, matched = longer, matched + 1
    return text[ends[-1] + 1 :][: DRAFT_SIZES[matched]] if ends.size else text[:0]


def drafting_obstacle(fixed: Bundle, rows: int) -> str | None:
    """Return why a draft cannot be checked in one call and then taken back, if it cannot."""
    reasons = {
        "has state that cannot go back": not fixed.can_go_back,
        "takes a fixed number of tokens in each call": fixed.sequence_length is not None,
        "returns the last logits only": not fixed.has_each_token,
        "takes one token at a time for several rows": rows > 1 and not fixed.takes_batched_chunks,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def drafts_are_harmless(fixed: Bundle) -> bool:
    """Whether going back is free, and a longer call's logits are those of single steps but for float32's rounding."""
    is_wide = fixed.precision == FLOAT and NARROW.isdisjoint(tensor.dtype for tensor in fixed.weights())
    return fixed.in_place and is_wide and not any("Quantize" in kind(node) for node in upstream(fixed.model.outputs))


def require_drafting(fixed: Bundle, rows: int) -> None:
    if obstacle := drafting_obstacle(fixed, rows):
        raise UsageError(f"This file {obstacle}, so it cannot speculate. Leave that setting out.")
