"""Account for what an export does with a buffer's length, if that is free. It is studied at one that only we chose."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.graph.nodes import RESHAPES, describe, kind, operand
from onnx_cachefix.graph.values import constant, is_static
from onnx_cachefix.step.function import Step

# The input by which each of these takes a size.
SIZE_INPUTS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Range": 1, "Tile": 1}
# These work out sizes, or spread a count of the slots. What they make is looked at where it is read.
PLUMBING = RESHAPES | {"Concat", "Cast", "CastLike", "Add", "Mul", "Expand", "Transpose", "Abs", "Shape", "Size"}


def account_for_length(at_length: Callable[[int], Step], length: int) -> None:
    """Refuse unless the length only sizes tensors and ends counts. Anything else would be folded in for good."""
    sides = []
    for step in (at_length(length), at_length(length + 1)):
        sides.append(step.nodes())
        step.fold()
    for one, other in zip(*sides, strict=True):
        pairs = [(n, x, y) for n, (x, y) in enumerate(zip(one.inputs, other.inputs, strict=True)) if x and y]
        is_folded = all(x.const_value is not None for _, x, _ in pairs)
        for index, x, y in pairs:
            if x.const_value is None or y.const_value is None or x.const_value is y.const_value:
                continue
            # A tensor with an element for each slot is the analysis's to understand, once it meets what varies.
            has_slots = x.shape != y.shape
            if (has_slots and not is_folded) or (not has_slots and np.array_equal(constant(x), constant(y), True)):  # type: ignore[arg-type]
                continue
            if not _only_sizes(one, index, is_folded=is_folded):
                raise refusal(
                    f"{describe(one)} computes with the length of the buffers, which the export leaves free",
                    "Export it again with that length fixed",
                )


def _only_sizes(node: ir.Node, index: int, *, is_folded: bool) -> bool:
    name, result = kind(node), node.outputs[0]
    if SIZE_INPUTS.get(name) == index:
        return True
    if name == "Slice" and index:
        return is_static(result) and result.shape == operand(node, 0).shape
    if not is_folded:
        return False
    if name == "Equal":  # with the -1 that means "as it is"
        other = constant(node.inputs[1 - index])
        return other is not None and bool((other < 0).all())
    return name in PLUMBING or (name in ("Gather", "Slice") and not index) or (name == "Where" and index > 0)
