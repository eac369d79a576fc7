"""Operators that move, repeat or drop elements at places that are known in advance."""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import RESHAPES, Unsupported, attribute, operand, operands, optional
from onnx_cachefix.graph.paths import permutation
from onnx_cachefix.graph.tensors import INDEX_TYPES
from onnx_cachefix.graph.values import dims, integers, size
from onnx_cachefix.tokens.mapper import LEAD, Core, Mapper, Rule


def reshape(mapper: Mapper, node: ir.Node) -> None:
    mapper.alias(node, operand(node, 0))


def transpose(mapper: Mapper, node: ir.Node) -> None:
    source, result = operand(node, 0), node.outputs[0]
    core = Core(dims(source))
    order = [0, 1, *(core.axis(axis) for axis in permutation(node) if axis in core.axes)]
    mapper.define(
        node, op("Transpose", mapper.view(source, core.of(source)), perm=order), Core(dims(result)).of(result)
    )


def expand(mapper: Mapper, node: ir.Node) -> None:
    source, result = operand(node, 0), node.outputs[0]
    mapper.require_fixed(node, node.inputs[1:])
    core = Core(dims(result))
    mapper.define(node, op("Expand", mapper.view(source, core.of(source)), core.of(result)), core.of(result))


def tile(mapper: Mapper, node: ir.Node) -> None:
    source, result = operand(node, 0), node.outputs[0]
    if dims(result) == dims(source):
        mapper.alias(node, source)
        return
    core, repeats = Core(dims(result)), integers(node, 1) or []
    tiled = op("Tile", mapper.view(source, core.of(source)), [1, 1, *(repeats[axis] for axis in core.axes)])
    mapper.define(node, tiled, core.of(result))


def concat(mapper: Mapper, node: ir.Node) -> None:
    result, axis = node.outputs[0], attribute(node, "axis")
    core = Core(dims(result), [axis])
    parts = [mapper.spread(node, value, core.of(value)) for value in operands(node) if size(value)]
    mapper.define(node, parts[0] if len(parts) == 1 else op("Concat", *parts, axis=core.axis(axis)), core.of(result))


def slice_(mapper: Mapper, node: ir.Node) -> None:
    source, result = operand(node, 0), node.outputs[0]
    axes = integers(node, 3) or list(range(size(operand(node, 1))))
    steps = integers(node, 4) or [1] * len(axes)
    if mapper.varies(node.inputs[1]) and steps == [1] and not mapper.varies(source):
        # table[position : position + n]
        offsets = build.literal(range(dims(result)[axes[0]]), operand(node, 1).dtype)
        rows = op("Add", mapper.view(operand(node, 1), (1,)), offsets)
        gather_rows(mapper, node, source, rows, axes[0])
    elif dims(source) == dims(result) and min(steps) > 0:
        mapper.require_fixed(node, node.inputs[1:])
        mapper.alias(node, source)
    else:
        core = Core(dims(source), axes)
        bounds = integers(node, 1), integers(node, 2), [core.axis(axis) for axis in axes], steps
        mapper.define(node, op("Slice", mapper.view(source, core.of(source)), *bounds), core.of(result))


def gather_rows(mapper: Mapper, node: ir.Node, table: ir.Value, indices: ir.Value, axis: int) -> None:
    """Index a constant table with mapped indices, which are [rows, tokens, n]."""
    shape = dims(table)
    axis %= len(shape)
    count = size(node.outputs[0]) * shape[axis] // size(table)
    picked = op("Gather", table, indices, axis=axis)
    if axis:
        picked = op("Transpose", picked, perm=[axis, axis + 1, *range(axis), *range(axis + LEAD, len(shape) + LEAD)])
    mapper.define(node, picked, (*shape[:axis], count, *shape[axis + 1 :]))


def pad(mapper: Mapper, node: ir.Node) -> None:
    source = operand(node, 0)
    mapper.require_fixed(node, node.inputs[1:])
    rank = len(dims(source))
    axes = [axis % rank + LEAD for axis in integers(node, 3) or range(rank)]
    padded = build.like(node, mapper.view(source, dims(source)), node.inputs[1], optional(node, 2), axes)[0]
    mapper.define(node, padded, dims(node.outputs[0]))


def trilu(mapper: Mapper, node: ir.Node) -> None:
    source = operand(node, 0)
    mapper.require_fixed(node, node.inputs[1:])
    mapper.define(node, build.like(node, mapper.view(source, dims(source)), *node.inputs[1:])[0], dims(source))


def range_(mapper: Mapper, node: ir.Node) -> None:
    start, result = operand(node, 0), node.outputs[0]
    step = integers(node, 2)
    if not mapper.varies(start) or step is None or result.dtype not in INDEX_TYPES:
        raise Unsupported(node, "counts in a way that depends on the token or its position")
    offsets = build.literal(np.arange(size(result)) * step[0], result.dtype)
    mapper.define(node, op("Add", mapper.view(start, (1,)), offsets), dims(result))


RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, reshape),
    "Transpose": transpose,
    "Expand": expand,
    "Tile": tile,
    "Concat": concat,
    "Slice": slice_,
    "Pad": pad,
    "Trilu": trilu,
    "Range": range_,
}
