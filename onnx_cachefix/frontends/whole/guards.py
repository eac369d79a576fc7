"""Drop the guard that blanks attention's result for a token that sees nothing. A token that is no padding sees itself.

Before: `Where(ReduceSum(seen) < 1, 0, attended)`. After: `attended`.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
import z3

from onnx_cachefix.frontends.whole.picks import Index, Picks, along, picked_dims
from onnx_cachefix.frontends.whole.reader import Reader
from onnx_cachefix.frontends.whole.study import unfolded
from onnx_cachefix.graph.nodes import kind, operand, read_by
from onnx_cachefix.graph.paths import leaves
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.operators.axes import Use
from onnx_cachefix.operators.derive import derive
from onnx_cachefix.operators.formulas import Tensor, Underived
from onnx_cachefix.operators.meanings import converted, sort_of
from onnx_cachefix.operators.table import operator
from onnx_cachefix.step.inputs import CACHE, Input, Role


def unguarded(masks: Reader, inputs: Collection[Input], reader: Reader, node: ir.Node, picks: Picks) -> ir.Value | None:
    """The rule for a Where. `masks` reads what is added to the scores, from the step's `inputs`."""
    test, kept = unfolded(operand(node, 0)).producer(), operand(node, 2)
    if test is None or kind(test) != "Less" or dims(kept) != dims(node.outputs[0]) or not reader.given.is_data(kept):
        return None
    total, least = unfolded(operand(test, 0)).producer(), constant(test.inputs[1])
    if total is None or kind(total) != "ReduceSum" or least is None or least.size > 1 or least.item() > 1:
        return None
    counted = unfolded(operand(total, 0)).producer()
    if counted is None or kind(counted) != "Cast" or (seen := operand(counted, 0)).dtype != ir.DataType.BOOL:
        return None
    summed = operator(total).axes(total).axes_used(0, Use.MIXED)
    if len(summed) != 1 or reader.given.is_data(seen) or reader.extent(seen, summed[0]) != (1, 1):
        return None
    own = picks
    for each in (node, test, total):
        own = reader.picks_of_inputs(each, own)[0]
    part = masks.part_for(total, seen, own | {along(seen, summed[0], Index(reader.algebra.slots))})
    if not _shows_own_slot(part, summed[0], inputs, reader):
        return None
    result = reader.part_for(node, kept, reader.picks_of_inputs(node, picks)[2])
    return result if dims(result) == picked_dims(node.outputs[0], picks) else None


def _shows_own_slot(seen: ir.Value, axis: int, inputs: Collection[Input], reader: Reader) -> bool:
    """Whether that was proved for each token that no mask calls padding."""
    algebra, read = reader.algebra, leaves(seen)
    formulas, given = algebra.formulas, dict[ir.Value, Tensor](algebra.symbols)
    is_token = z3.Function("is_token", z3.IntSort(formulas.context), z3.BoolSort(formulas.context))
    for each in (each for each in inputs if each.value in read):
        if each.role is not Role.SLOT_MASK or _has_minus_infinity(reader):
            return False
        element = converted(is_token(formulas.slot), sort_of(dtype(each.value), formulas.context))
        given[each.value] = formulas.tensor(dims(each.value), lambda *_, x=element: x, each.axis(CACHE))
    try:
        rows, _ = formulas.vectors(derive(formulas, seen, given), axis)
    except Underived:
        return False
    return all(formulas.hold(formulas.at(row, algebra.at_position), is_token(algebra.at_position)) for row in rows)


def _has_minus_infinity(reader: Reader) -> bool:
    """With it, the guard may be all that keeps the result for padding a number."""
    floats = (each for each in read_by(reader.study.step.nodes()) if each.dtype in FLOATS and is_static(each))
    numbers = (constant(each) for each in floats if size(each) == 1)
    return any(each is not None and np.isneginf(each.astype(np.float32)).any() for each in numbers)
