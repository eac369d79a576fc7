"""Operators that move, repeat or drop elements at places that are known in advance."""

import math
from collections.abc import Callable, Hashable

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Unsupported, attribute, operand, operands, optional
from onnx_cachefix.graph.paths import permutation
from onnx_cachefix.graph.tensors import INDEX_TYPES
from onnx_cachefix.graph.values import constant, dims, integers, size
from onnx_cachefix.operators.axes import AxisMap, Use, along, named_axes, relate
from onnx_cachefix.operators.mapper import LEAD, Core, Mapper, Rule
from onnx_cachefix.operators.operator import Family, Narrowing, Operator, passing_on


def view(axes: Callable[[ir.Node], AxisMap], vmap: Rule) -> Operator:
    return Operator(axes, passing_on(0), vmap, Narrowing.WITH_ITS_DATA, Family.VIEW | Family.MOVE)


def reshape_axes(node: ir.Node) -> AxisMap:
    """Split both shapes into the factors that they have in common, from the slowest on."""
    shapes = [list(dims(value)) for value in (operand(node, 0), node.outputs[0])]
    labels: list[list[list[tuple[Hashable, int]]]] = [[[] for _ in shape] for shape in shapes]
    at, uses = [0, 0], dict[Hashable, Use]()

    def take(side: int, label: Hashable, extent: int) -> None:
        labels[side][at[side]].append((label, extent))
        shapes[side][at[side]] //= extent
        at[side] += shapes[side][at[side]] == 1

    while size(node.outputs[0]) and at[0] < len(shapes[0]) and at[1] < len(shapes[1]):
        left, right, label = shapes[0][at[0]], shapes[1][at[1]], len(uses)
        if (left == 1) != (right == 1):
            at[left != 1] += 1
        elif (common := math.gcd(left, right)) > 1 or left == 1:
            uses[label] = Use.ALIKE
            take(0, label, common)
            take(1, label, common)
        else:  # as in [2, 3] to [3, 2]: nothing lines up until both sides have covered as many elements
            covered = [1, 1]
            while covered == [1, 1] or covered[0] != covered[1]:
                side = int(covered[1] < covered[0])
                covered[side] *= shapes[side][at[side]]
                take(side, None, shapes[side][at[side]])
    return relate(node, labels[:1], labels[1:], uses)


def squeeze_axes(node: ir.Node) -> AxisMap:
    """For Unsqueeze too. Which axes of size 1 come or go shows where the others of that size lie."""
    source, result = dims(operand(node, 0)), dims(node.outputs[0])
    if (named := constant(optional(node, 1))) is None:
        return reshape_axes(node)
    longer = range(max(len(source), len(result)))
    shorter = [axis for axis in longer if axis not in named.ravel() % len(longer)]
    own = [axis if axis in shorter else None for axis in longer]
    return relate(node, [own], [shorter]) if len(source) > len(result) else relate(node, [shorter], [own])


def transpose_axes(node: ir.Node) -> AxisMap:
    return relate(node, [range(len(order := permutation(node)))], [order])


def expand_axes(node: ir.Node) -> AxisMap:
    return along(node, {})


def tile_axes(node: ir.Node) -> AxisMap:
    sizes = list(zip(dims(operand(node, 0)), dims(node.outputs[0]), strict=True))
    own: list[list[tuple[Hashable, int]]] = [[(axis, before)] for axis, (before, _) in enumerate(sizes)]
    repeats = [[(None, after // before)] if after > before else [] for before, after in sizes]
    return relate(node, [own], [[[*outer, *inner] for outer, inner in zip(repeats, own, strict=True)]])


def concat_axes(node: ir.Node) -> AxisMap:
    return along(node, {attribute(node, "axis"): Use.RESIZED}, len(node.inputs))


def slice_axes(node: ir.Node) -> AxisMap:
    source, result = dims(operand(node, 0)), dims(node.outputs[0])
    uses = {axis: Use.RESIZED for axis, extent in enumerate(result) if extent != source[axis]}
    if optional(node, 4) is not None:
        steps, axes = constant(node.inputs[4]), named_axes(node, 3, len(source))
        if steps is None or axes is None:
            stepped = list(range(len(source)))
        else:
            stepped = [axis for axis, step in zip(axes, steps, strict=False) if step != 1]
        uses = dict.fromkeys(stepped, Use.ORDERED) | uses
    return along(node, uses)


def pad_axes(node: ir.Node) -> AxisMap:
    rank = len(dims(node.outputs[0]))
    pads, axes = constant(node.inputs[1]), named_axes(node, 3, rank)
    if pads is None or axes is None:
        return along(node, dict.fromkeys(range(rank), Use.RESIZED))
    padded = (axis for axis, margins in zip(axes, pads.reshape(2, -1).T, strict=True) if margins.any())
    return along(node, dict.fromkeys(padded, Use.RESIZED))


def trilu_axes(node: ir.Node) -> AxisMap:
    return along(node, {-2: Use.ORDERED, -1: Use.ORDERED})


def map_reshape(mapper: Mapper, node: ir.Node) -> None:
    mapper.alias(node, operand(node, 0))


def map_transpose(mapper: Mapper, node: ir.Node) -> None:
    source, result = operand(node, 0), node.outputs[0]
    core = Core(dims(source))
    order = [0, 1, *(core.axis(axis) for axis in permutation(node) if axis in core.axes)]
    mapper.define(
        node, op("Transpose", mapper.view(source, core.of(source)), perm=order), Core(dims(result)).of(result)
    )


def map_expand(mapper: Mapper, node: ir.Node) -> None:
    source, result = operand(node, 0), node.outputs[0]
    mapper.require_fixed(node, node.inputs[1:])
    core = Core(dims(result))
    mapper.define(node, op("Expand", mapper.view(source, core.of(source)), core.of(result)), core.of(result))


def map_tile(mapper: Mapper, node: ir.Node) -> None:
    source, result = operand(node, 0), node.outputs[0]
    if dims(result) == dims(source):
        mapper.alias(node, source)
        return
    core, repeats = Core(dims(result)), integers(node, 1) or []
    tiled = op("Tile", mapper.view(source, core.of(source)), [1, 1, *(repeats[axis] for axis in core.axes)])
    mapper.define(node, tiled, core.of(result))


def map_concat(mapper: Mapper, node: ir.Node) -> None:
    result, axis = node.outputs[0], attribute(node, "axis")
    core = Core(dims(result), [axis])
    parts = [mapper.spread(node, value, core.of(value)) for value in operands(node) if size(value)]
    mapper.define(node, parts[0] if len(parts) == 1 else op("Concat", *parts, axis=core.axis(axis)), core.of(result))


def map_slice(mapper: Mapper, node: ir.Node) -> None:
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


def map_pad(mapper: Mapper, node: ir.Node) -> None:
    source = operand(node, 0)
    mapper.require_fixed(node, node.inputs[1:])
    rank = len(dims(source))
    axes = [axis % rank + LEAD for axis in integers(node, 3) or range(rank)]
    padded = build.like(node, mapper.view(source, dims(source)), node.inputs[1], optional(node, 2), axes)[0]
    mapper.define(node, padded, dims(node.outputs[0]))


def map_trilu(mapper: Mapper, node: ir.Node) -> None:
    source = operand(node, 0)
    mapper.require_fixed(node, node.inputs[1:])
    mapper.define(node, build.like(node, mapper.view(source, dims(source)), *node.inputs[1:])[0], dims(source))


def map_range(mapper: Mapper, node: ir.Node) -> None:
    start, result = operand(node, 0), node.outputs[0]
    step = integers(node, 2)
    if not mapper.varies(start) or step is None or result.dtype not in INDEX_TYPES:
        raise Unsupported(node, "counts in a way that depends on the token or its position")
    offsets = build.literal(np.arange(size(result)) * step[0], result.dtype)
    mapper.define(node, op("Add", mapper.view(start, (1,)), offsets), dims(result))
