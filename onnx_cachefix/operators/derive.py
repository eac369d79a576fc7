"""Derive the formulas of a value, node by node. An operator that only moves elements needs no rule of its own."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import z3

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, optional, upstream
from onnx_cachefix.graph.paths import is_reshape, permutation
from onnx_cachefix.graph.region import Region, widened
from onnx_cachefix.graph.tensors import Array, load
from onnx_cachefix.graph.values import dims, dtype, is_static
from onnx_cachefix.operators.axes import Use
from onnx_cachefix.operators.formulas import MAX_STRETCHES, Formulas, Symbolic, Tensor, Underived, part_at, rearranged
from onnx_cachefix.operators.meanings import Formula, clamped, meaning, numeral, sort_of
from onnx_cachefix.operators.stored import counting, lookup
from onnx_cachefix.operators.table import ELEMENTWISE, TABLE, operator


def derive(formulas: Formulas, value: ir.Value, given: Mapping[ir.Value, Tensor]) -> Symbolic:
    """Return the value's formulas, from those or the arrays of what it reads. Raises `Underived`."""
    found, fixed = dict(given), set[ir.Value]()
    for node in upstream([value], given):
        for each in (each for each in operands(node) if each not in found):
            if each.const_value is None:
                raise Underived(node)
            found[each] = counting(formulas, load(each.const_value).astype(widened(dtype(each)).numpy()), dtype(each))
            fixed.add(each)
        fixed.update(node.outputs if fixed.issuperset(operands(node)) else ())
        try:
            found.update(zip(node.outputs, _results(formulas, node, found), strict=False))
        except Underived:
            if node.outputs[0] not in fixed:
                raise Underived(node) from None
            found.update(zip(node.outputs, Region([], node.outputs, formulas.opsets)(), strict=True))
    return formulas.symbolic(found[value] if value.const_value is None else load(value.const_value), dtype(value))


def _results(formulas: Formulas, node: ir.Node, found: Mapping[ir.Value, Tensor]) -> Sequence[Tensor]:
    if kind(node) not in TABLE or not all(map(is_static, (*operands(node), node.outputs[0]))):
        raise Underived
    inputs: list[Any] = [value and found[value] for value in node.inputs]
    varying = [index for index, each in enumerate(inputs) if isinstance(each, Symbolic)]
    if not varying:
        return _run(formulas, node, inputs)
    if kind(node) in ELEMENTWISE:
        return [formulas.combined(partial(meaning, node), node.inputs, inputs, dims(node.outputs[0]))]
    if set(varying) <= set(data := operator(node).data(node)) and attribute(node, "reduction", "none") == "none":
        return [formulas.settled(each) for each in _moved(formulas, node, inputs, data)]
    if (rule := _RULES.get(kind(node))) is None:
        raise Underived
    return [rule(formulas, node, inputs)]


def _run(formulas: Formulas, node: ir.Node, arrays: Sequence[Any]) -> list[Array]:
    if is_reshape(node):
        return [np.reshape(arrays[0], dims(node.outputs[0]))]
    if kind(node) == "Transpose":
        return [np.transpose(arrays[0], permutation(node))]
    if kind(node) == "Expand":
        return [np.broadcast_to(arrays[0], dims(node.outputs[0]))]
    copies = build.like(node, *(each if each is None else np.asarray(each, order="C") for each in arrays))
    return Region([], [value for value in copies if value.name != ""], formulas.opsets)()


def _moved(formulas: Formulas, node: ir.Node, inputs: Sequence[Any], data: Sequence[int]) -> list[Symbolic]:
    """Move the formulas' numbers as the node moves elements. The zeros that a Pad adds stand for themselves."""
    parts = {index: formulas.symbolic(inputs[index], dtype(operand(node, index))) for index in data}
    numbers, slots = (
        _run(formulas, node, [getattr(parts[n], name) + 1 if n in parts else each for n, each in enumerate(inputs)])
        for name in ("numbers", "slots")
    )
    zero = formulas.number(numeral(0, sort_of(dtype(node.outputs[0]), formulas.context)))
    return [Symbolic(np.where(own, own - 1, zero), slot - 1) for own, slot in zip(numbers, slots, strict=True)]


def _gather(
    formulas: Formulas, node: ir.Node, inputs: Sequence[Any], indices: Symbolic | None = None, axis: int = 0
) -> Symbolic:
    data, axis = inputs[0], attribute(node, "axis", axis) % len(dims(operand(node, 0)))
    indices = indices or inputs[1]
    first = rearranged(data, partial(np.moveaxis, source=axis, destination=0))
    picks = range(indices.numbers.ndim)
    result = lookup(formulas, first, dtype(node.outputs[0]), [indices])
    return result.moved(lambda array: np.moveaxis(array, picks, [axis + each for each in picks]))


def _gather_nd(formulas: Formulas, node: ir.Node, inputs: Sequence[Any]) -> Symbolic:
    if attribute(node, "batch_dims"):
        raise Underived
    parts = [inputs[1].moved(partial(part_at, (..., n))) for n in range(dims(operand(node, 1))[-1])]
    return lookup(formulas, inputs[0], dtype(node.outputs[0]), parts)


def _gather_elements(formulas: Formulas, node: ir.Node, inputs: Sequence[Any]) -> Symbolic:
    places = [formulas.symbolic(each, ir.DataType.INT64) for each in np.indices(dims(node.outputs[0]))]
    places[attribute(node, "axis", 0)] = inputs[1]
    return lookup(formulas, inputs[0], dtype(node.outputs[0]), places)


def _counted_on(formulas: Formulas, start: Symbolic, count: int, step: Formula | int = 1) -> Symbolic:
    (first,) = formulas.elements(start)
    return formulas.tensor([count], lambda n: first + step * n, 0 if count in formulas.lengths else None)


def _slice(formulas: Formulas, node: ir.Node, inputs: Sequence[Any]) -> Symbolic:
    """For `table[position : position + n]`, whose length is known."""
    axes, steps = [*inputs[3:], None, None][:2]
    if any(isinstance(each, Symbolic) for each in (axes, steps)) or dims(operand(node, 1)) != (1,):
        raise Underived
    if steps is not None and steps.item() != 1:
        raise Underived
    axis = 0 if axes is None else int(axes.item())
    places = _counted_on(formulas, formulas.symbolic(inputs[1], ir.DataType.INT64), dims(node.outputs[0])[axis])
    return _gather(formulas, node, inputs, places, axis)


def _range(formulas: Formulas, node: ir.Node, inputs: Sequence[Any]) -> Symbolic:
    start, _, step = (formulas.symbolic(each, dtype(node.outputs[0])) for each in inputs)
    return _counted_on(formulas, start, dims(node.outputs[0])[0], formulas.elements(step)[0])


def _trilu(formulas: Formulas, node: ir.Node, inputs: Sequence[Any]) -> Symbolic:
    (rows, columns), result = dims(node.outputs[0])[-2:], node.outputs[0]
    offset = 0 if optional(node, 1) is None else formulas.elements(formulas.symbolic(inputs[1], ir.DataType.INT64))[0]
    sign, zero = 1 if attribute(node, "upper", 1) else -1, numeral(0, sort_of(dtype(result), formulas.context))
    kept = formulas.tensor([rows, columns], lambda row, column: sign * (column - row - offset) >= 0, 1)
    return formulas.combined(
        lambda parts: z3.If(parts[0], parts[1], zero), [result] * 2, [kept, inputs[0]], dims(result)
    )


def _outer_product(formulas: Formulas, node: ir.Node, inputs: Sequence[Any]) -> Symbolic:
    if min(len(dims(value)) for value in operands(node)) < 2 or dims(operand(node, 0))[-1] != 1:
        raise Underived
    return formulas.combined(lambda parts: parts[0] * parts[1], node.inputs, inputs, dims(node.outputs[0]))


def _cumulative(formulas: Formulas, node: ir.Node, inputs: Sequence[Any]) -> Symbolic:
    if isinstance(inputs[1], Symbolic) or attribute(node, "reverse"):
        raise Underived
    axis = int(inputs[1].item()) % len(dims(node.outputs[0]))
    addends, which = formulas.vectors(inputs[0], axis)
    sums = [formulas.running_sum(each) - (each if attribute(node, "exclusive") else 0) for each in addends]
    return formulas.tensor(dims(node.outputs[0]), lambda *at: sums[which[at[:axis] + at[axis + 1 :]]], axis)


def _reduction(formulas: Formulas, node: ir.Node, inputs: Sequence[Any]) -> Symbolic:
    axes, source = operator(node).axes(node).axes_used(0, Use.MIXED), inputs[0]
    last = source.moved(lambda array: np.moveaxis(array, axes, range(-len(axes), 0)))
    flat = last.moved(lambda array: array.reshape(*array.shape[: array.ndim - len(axes)], -1))
    combine = _COMBINING[kind(node)]
    count, values = flat.slots.shape[-1], [node.outputs[0]]
    if count not in formulas.lengths:
        if count > MAX_STRETCHES:
            raise Underived
        parts = [formulas.settled(flat.moved(partial(part_at, (..., n)))) for n in range(count)]
        result = formulas.combined(lambda each: reduce(combine, each), values * count, parts, flat.slots.shape[:-1])
    else:  # it runs over all slots
        vectors, which = formulas.vectors(flat, -1)
        reduced = [_over_slots(formulas, kind(node), each) for each in vectors]
        result = formulas.tensor(which.shape, lambda *index: reduced[which[index]])
    return result.moved(lambda array: array.reshape(dims(node.outputs[0])))


def _over_slots(formulas: Formulas, name: str, formula: Formula) -> Formula:
    """An extreme is some slot's, and bounds the telling ones. So does a sum of which no part is negative."""
    if name == "ReduceSum" and formulas.hold(formula == 0):
        return numeral(0, formula.sort())
    if name not in ("ReduceMin", "ReduceMax"):
        total = z3.Const(f"{name} {formulas.number(formula)}", formula.sort())
        if name == "ReduceSum" and formulas.hold(formula >= 0):
            formulas.facts += [total >= formulas.at(formula, n) for n in formulas.telling_slots]
        return total
    result = formulas.at(formula, place := formulas.whole(f"slot of {name} {formulas.number(formula)}"))
    formulas.facts += [
        place >= 0,
        *(_COMBINING[name](result, formulas.at(formula, n)) == result for n in formulas.telling_slots),
    ]
    return result


_RULES: dict[str, Callable[[Formulas, ir.Node, Sequence[Any]], Symbolic]] = {
    "Gather": _gather,
    "GatherND": _gather_nd,
    "GatherElements": _gather_elements,
    "Slice": _slice,
    "Range": _range,
    "Trilu": _trilu,
    "MatMul": _outer_product,
    "CumSum": _cumulative,
    **dict.fromkeys(("ReduceSum", "ReduceProd", "ReduceMin", "ReduceMax"), _reduction),
}
_COMBINING: dict[str, Callable[[Formula, Formula], Formula]] = {
    "ReduceSum": lambda x, y: x + y,
    "ReduceProd": lambda x, y: x * y,
    "ReduceMin": lambda x, y: z3.And(x, y) if z3.is_bool(x) else clamped(x, None, y),
    "ReduceMax": lambda x, y: z3.Or(x, y) if z3.is_bool(x) else clamped(x, y),
}
