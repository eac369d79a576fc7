"""Explain what happens to a cache's old slots on their way through a write: each is kept, moved or replaced.

The position may choose among these. If that choice is mere counting, from the call's tokens and the cache's length, it
can change its course only at the cache's two ends, which is where a layer is measured. Anything else is unexplained.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.nodes import kind, operands, read_by, upstream
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.graph.values import constant, dims, is_static, size
from onnx_cachefix.operators.table import COMPARISONS, REDUCTIONS, SCATTERS, passed_on
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.positions import FARTHEST, landmarks

# `old * (1 - one_hot) + new * one_hot`
BLENDING = frozenset({"Add", "Sub", "Mul", "MatMul"})
# These can change their course at a number that they are given.
TURNING = COMPARISONS | {"Mod", "Min", "Max", "Clip", "Div"}
# These make whole numbers of whole numbers.
COUNTING = (
    BLENDING
    | TURNING
    | {"And", "Or", "Not", "Xor", "Neg", "Abs", "OneHot", "Range", "ReduceSum", "ReduceMax", "ReduceMin"}
)


def turning_points(write: ir.Node, dependence: Dependence) -> list[int]:
    """The positions at which the place that a write fills may change its course, as a ring's does at its length."""
    places = [value for value in operands(write) if value in dependence.position]
    if kind(write) == "Add":  # a blend's place is a factor of its terms
        terms = filter(None, (value.producer() for value in operands(write) if value in dependence.token))
        places = [value for value in read_by(terms) if value in dependence.position]
    return landmarks(node for node in upstream(places) if kind(node) in TURNING)


def unexplained_change(
    result: ir.Value,
    sources: Collection[ir.Value],
    write: ir.Node,
    update: ir.Value,
    step: Step,
    dependence: Dependence,
) -> ir.Node | None:
    """The first node between `sources` and `result` that does more to slots than keep, move or replace them."""
    numbers = set(range(step.count + 1))
    length = size(write.outputs[0]) * step.count // size(update) if is_static(update) and size(update) else 0
    ends = set(range(length - step.count - 1, length + 2))
    # Slots make room at the cache's end only if the write turns there too.
    if not ends.isdisjoint(turning_points(write, dependence)):
        numbers |= ends
    may_blend = result.producer() is write
    pending, seen = [result], {update, *sources}
    while pending:
        value = pending.pop()
        if value in seen or (node := value.producer()) is None:
            continue
        seen.add(value)
        if only_selects(node):
            data = passed_on(node)
        elif may_blend and kind(node) in BLENDING and all(map(dependence.varies, operands(node))):
            data = [each for each in operands(node) if each not in dependence.position]
        else:
            return node
        pending += data
        # Where a scatter writes is measured.
        choices = [] if node is write and kind(node) in SCATTERS else [v for v in operands(node) if v not in data]
        if not all(_only_counts(each, numbers, step, dependence) for each in choices):
            return node
    return None


def only_selects(node: ir.Node) -> bool:
    """Whether each element of the node's result is an element of an input, or one fixed number."""
    return bool(passed_on(node)) or kind(node) == "ConstantOfShape"


def _only_counts(choice: ir.Value, numbers: Collection[int], step: Step, dependence: Dependence) -> bool:
    """Whether a value is fixed, or is counted from the position, the slots and `numbers`."""
    if choice not in dependence.position:
        return not dependence.varies(choice)
    nodes = [node for node in upstream([choice]) if node.outputs[0] in dependence.position]
    computing = (node for node in nodes if not only_selects(node))
    if any(kind(n) not in COUNTING or (kind(n) == "Div" and n.outputs[0].dtype in FLOATS) for n in computing):
        return False
    fixed = {value for node in nodes for value in _computed_with(node) if not dependence.varies(value)}
    # Fixed flags that are shorter than the slots pick a layer's part of a buffer.
    longest = max(dims(choice), default=0) if is_static(choice) else 0
    fixed -= {value for value in fixed if value.dtype == ir.DataType.BOOL and longest and size(value) < longest}
    arrays = (Region([], [value], step.opsets)()[0] if (held := constant(value)) is None else held for value in fixed)
    return all(_is_counter(array.astype(np.float64), numbers) for array in arrays)


def _computed_with(node: ir.Node) -> list[ir.Value]:
    """The operands that are no shapes, axes or fixed places."""
    if kind(node) == "OneHot":
        return operands(node)[::2]
    if kind(node) in REDUCTIONS:
        return operands(node)[:1]
    return passed_on(node) if only_selects(node) and kind(node) != "Where" else operands(node)


def _is_counter(array: Array, numbers: Collection[int]) -> bool:
    """Whether a constant is one of `numbers`, counts in steps of 1 from one of them, or is a table of one-hots."""
    array = array.squeeze()
    if array.ndim == 2 and any(np.array_equal(each, np.eye(*array.shape)) for each in (array, 1 - array)):
        return True
    steps = (np.unique(np.diff(array, axis=axis)).tolist() for axis in range(array.ndim))
    is_even = all(each in ([], [0], [1], [-1]) for each in steps)
    return is_even and all(abs(first) in numbers or abs(first) >= FARTHEST for first in array.ravel()[:1].tolist())
