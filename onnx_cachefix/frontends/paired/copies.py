"""Write into a buffer itself where an export writes into a copy of its filled part, and copies that back.

Before: `part = buffer[layer, :, :end]; part[:, -n:] = new; buffer[layer, :, :end] = part`
After:  `buffer[layer, :, end - n : end] = new; part = buffer[layer, :, :end]`

The nodes only suggest this reading. `presents.py` confirms it by stepping both.
"""

from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, optional, upstream
from onnx_cachefix.graph.paths import behind
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import constant
from onnx_cachefix.step.function import Step


def copies_back(model: Model) -> bool:
    return any(map(_write_into_part, upstream(model.outputs)))


def with_direct_writes(model: Model, tokens: ir.Value) -> Model:
    """Return a model with the same inputs, and with outputs of the same names."""
    step = Step.without_roles(model).on(build.clone(upstream(model.outputs), {}))
    for outer in step.nodes():
        if (inner := _write_into_part(outer)) is None:
            continue
        cut, old = operand(inner, 0).producer(), outer.outputs[0]
        assert cut is not None
        written = _written(operand(outer, 0), cut, _new_data(inner), op("Shape", tokens, start=1, end=2))
        written.name, written.type, written.shape = old.name, old.type, old.shape
        part = build.clone(upstream(cut.outputs, {operand(outer, 0), *operands(cut)[1:]}), {operand(outer, 0): written})
        build.replace(inner.outputs[0], part[cut.outputs[0]])
        build.replace(old, written)
        step = step.on({old: written})
    return replace(model, outputs=step.outputs)


def _write_into_part(outer: ir.Node) -> ir.Node | None:
    """Return the write whose result a node scatters, if that went into the first slots of the same buffer."""
    if not _replaces(outer):
        return None
    inner = behind(operand(outer, 2), lambda node: kind(node) in ("Reshape", "Expand"))[-1].producer()
    cut = operand(inner, 0).producer() if inner is not None and _replaces(inner) else None
    if cut is None or kind(cut) != "Slice" or _single(cut, 1) != 0 or (_single(cut, 3) or 0) < 1:
        return None
    has_unit_step = optional(cut, 4) is None or _single(cut, 4) == 1
    whole = behind(operand(cut, 0), lambda node: _layer(node) is not None)[:2]
    return inner if has_unit_step and operand(outer, 0) in whole else None


def _replaces(node: ir.Node) -> bool:
    return kind(node) == "ScatterND" and attribute(node, "reduction", "none") == "none"


def _single(node: ir.Node, index: int) -> int | None:
    array = constant(optional(node, index))
    return int(array.item()) if array is not None and array.size == 1 else None


def _layer(node: ir.Node | None) -> int | None:
    is_pick = node is not None and kind(node) == "Gather" and not attribute(node, "axis", 0)
    return _single(node, 1) if node is not None and is_pick else None


def _new_data(write: ir.Node) -> ir.Value:
    """Return what a write stores, before the tracer fits it to a part whose length varies."""
    value = operand(write, 2)
    for name in ("Reshape", "Expand"):
        if (node := value.producer()) is not None and kind(node) == name:
            value = operand(node, 0)
    return value


def _written(buffer: ir.Value, cut: ir.Node, new: ir.Value, count: ir.Value) -> ir.Value:
    """Return the buffer with `new` in the last `count` slots before the cut's end."""
    whole, axis = operand(cut, 0), _single(cut, 3) or 0
    lead = op("Concat", op("Shape", whole, end=axis), count, axis=0)
    columns = []
    for each in range(axis + 1):
        numbers = op("Range", 0, op("Gather", lead, each), 1)
        columns.append(op("Reshape", numbers, [-1, *[1] * (axis - each)]))
    columns[-1] = op("Add", columns[-1], op("Sub", op("Cast", operand(cut, 2), to=INT64.value), count))
    layer = [] if whole is buffer else [build.literal(_layer(whole.producer()), INT64)]
    indices = op("Concat", *(op("Unsqueeze", op("Expand", each, lead), [-1]) for each in (*layer, *columns)), axis=-1)
    shape = op("Concat", lead, op("Shape", whole, start=axis + 1), axis=0)
    return op("ScatterND", buffer, indices, op("Reshape", op("Expand", new, shape), shape))
