"""Operators that read or write at places which a tensor names."""

import math
from collections.abc import Callable, Hashable

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands
from onnx_cachefix.graph.values import dims, size
from onnx_cachefix.operators.axes import AxisMap, Use, relate
from onnx_cachefix.operators.layout import gather_rows
from onnx_cachefix.operators.mapper import LEAD, Core, Mapper, Rule
from onnx_cachefix.operators.operator import Family, Narrowing, Operator, passing_on


def table_read(axes: Callable[[ir.Node], AxisMap], vmap: Rule) -> Operator:
    return Operator(axes, passing_on(0), vmap, Narrowing.WITH_ITS_DATA, Family.TABLE_READ)


def scatter(axes: Callable[[ir.Node], AxisMap], vmap: Rule | None, updates: int = 2) -> Operator:
    """Return the row of a scatter. Its `reduction` may combine the elements that it brings together."""
    return Operator(axes, passing_on(0, updates), vmap, Narrowing.NEVER, Family.SCATTER)


def gather_axes(node: ir.Node) -> AxisMap:
    own, picks = range(len(dims(operand(node, 0)))), [("pick", n) for n in range(len(dims(operand(node, 1))))]
    axis = own[_gathered_axis(node)]
    # A quantised table has scales beside it, which follow none of its axes one to one.
    uses = {} if len(node.inputs) == 2 else dict.fromkeys(own, Use.MIXED)
    return relate(node, [own, picks], [[*own[:axis], *picks, *own[axis + 1 :]]], uses | {axis: Use.INDEXED})


def gather_nd_axes(node: ir.Node) -> AxisMap:
    own, shared, (*outer, depth) = (
        range(len(dims(operand(node, 0)))),
        attribute(node, "batch_dims", 0),
        dims(operand(node, 1)),
    )
    picks = [*own[:shared], *(("pick", n) for n in range(shared, len(outer)))]
    indexed = dict.fromkeys(own[shared : shared + depth], Use.INDEXED)
    return relate(node, [own, [*picks, None]], [[*picks, *own[shared + depth :]]], indexed)


def scatter_nd_axes(node: ir.Node) -> AxisMap:
    own, depth = range(len(dims(operand(node, 0)))), dims(operand(node, 1))[-1]
    return relate(node, [own, (), own[depth:]], [own], dict.fromkeys(own[:depth], Use.INDEXED))


def gather_elements_axes(node: ir.Node) -> AxisMap:
    own, uses = _by_element(node)
    picks = ["pick" if uses.get(axis) is Use.INDEXED else axis for axis in own]
    return relate(node, [own, picks], [picks], uses)


def scatter_elements_axes(node: ir.Node) -> AxisMap:
    own, uses = _by_element(node)
    picks = [None if uses.get(axis) is Use.INDEXED else axis for axis in own]
    return relate(node, [own, picks, picks], [own], uses)


def tensor_scatter_axes(node: ir.Node) -> AxisMap:
    own = range(len(dims(operand(node, 0))))
    axis = own[attribute(node, "axis", -2)]
    return relate(node, [own, [None if each == axis else each for each in own], [0]], [own], {axis: Use.INDEXED})


def one_hot_axes(node: ir.Node) -> AxisMap:
    result = range(len(dims(node.outputs[0])))
    axis = result[attribute(node, "axis", -1)]
    return relate(node, [[each for each in result if each != axis]], [result], {axis: Use.MIXED})


def _gathered_axis(node: ir.Node) -> int:
    return int(attribute(node, "gather_axis", attribute(node, "axis", 0)))


def _by_element(node: ir.Node) -> tuple[range, dict[Hashable, Use]]:
    """Return the axes of the data, and their uses. The indices may cover only the start of the other axes."""
    data, indices = dims(operand(node, 0)), dims(operand(node, 1))
    own = range(len(data))
    shorter: dict[Hashable, Use] = {axis: Use.MIXED for axis in own if indices[axis] != data[axis]}
    return own, shorter | {own[attribute(node, "axis", 0)]: Use.INDEXED}


def map_gather(mapper: Mapper, node: ir.Node) -> None:
    data, indices, result = operand(node, 0), operand(node, 1), node.outputs[0]
    axis = _gathered_axis(node) % len(dims(data))
    picks = Core(dims(indices)).of(indices)
    if not mapper.varies(data) and axis == 0:
        mapper.require_fixed(node, node.inputs[2:])
        picked = build.like(node, data, mapper.view(indices, picks), *node.inputs[2:])[0]
        mapper.define(node, picked, (*picks, *dims(result)[len(dims(indices)) :]))
    elif kind(node) != "Gather":
        raise Unsupported(node, "does not read rows of a constant table")
    elif not mapper.varies(data):
        gather_rows(mapper, node, data, mapper.view(indices, (size(indices),)), axis)
    elif mapper.varies(indices):
        _pick(mapper, node, axis, axis + 1, mapper.view(indices, (size(indices), 1)))
    elif dims(data)[axis] == 1 == size(indices):
        mapper.alias(node, data)
    else:
        core = Core(dims(data), [axis])
        shape, at = core.of(data), core.axis(axis) - LEAD
        picked = op("Gather", mapper.view(data, shape), mapper.fixed(indices, picks), axis=core.axis(axis))
        mapper.define(node, picked, (*shape[:at], *picks, *shape[at + 1 :]))


def _blocks(data: ir.Value, first: int, end: int) -> tuple[int, int, int]:
    """The data as [before, indexed, after], where the axes `first` to `end` are the indexed ones."""
    shape = dims(data)
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def _everywhere(mapper: Mapper, node: ir.Node, flat: ir.Value, shape: tuple[int, int, int]) -> ir.Value:
    """Flat indices, which broadcast as [n, 1], for each element of a mapped [before, n, after]."""
    return op("Expand", op("Unsqueeze", flat, [-3]), mapper.lead_shape(node, shape))


def _pick(mapper: Mapper, node: ir.Node, first: int, end: int, flat: ir.Value) -> None:
    data = operand(node, 0)
    before, indexed, after = _blocks(data, first, end)
    shape = (before, size(node.outputs[0]) // (before * after), after)
    source = mapper.spread(node, data, (before, indexed, after))
    mapper.define(node, op("GatherElements", source, _everywhere(mapper, node, flat, shape), axis=LEAD + 1), shape)


def _flat_indices(mapper: Mapper, node: ir.Node) -> ir.Value:
    """The index tuples of a GatherND or a ScatterND as single numbers, [n, 1] for each token."""
    indices = operand(node, 1)
    depth = dims(indices)[-1]
    extents = dims(operand(node, 0))[:depth]
    shape = (size(indices) // depth, depth)
    tuples = mapper.view(indices, shape) if mapper.varies(indices) else mapper.fixed(indices, shape)
    if depth == 1:
        return tuples
    strides = np.array([math.prod(extents[axis + 1 :]) for axis in range(depth)])
    return op("ReduceSum", op("Mul", op("Mod", tuples, extents), strides), [-1], keepdims=1)


def map_gather_nd(mapper: Mapper, node: ir.Node) -> None:
    data, indices = operands(node)
    if attribute(node, "batch_dims"):
        raise Unsupported(node, "has batch dimensions of its own")
    depth = dims(indices)[-1]
    if mapper.varies(data):
        _pick(mapper, node, 0, depth, _flat_indices(mapper, node))
        return
    picks = Core(dims(indices), [-1]).of(indices)[:-1]
    if depth == 1:
        picked = op("Gather", data, mapper.view(indices, picks))
    else:
        picked = op("GatherND", data, mapper.view(indices, (*picks, depth)))
    mapper.define(node, picked, (*picks, *dims(data)[depth:]))


def map_scatter_nd(mapper: Mapper, node: ir.Node) -> None:
    data, indices, updates = operands(node)
    _, indexed, after = _blocks(data, 0, dims(indices)[-1])
    shape = (1, size(updates) // after, after)
    buffer, places = mapper.spread(node, data, (1, indexed, after)), _flat_indices(mapper, node)
    inputs = buffer, _everywhere(mapper, node, places, shape), mapper.spread(node, updates, shape)
    scattered = op("ScatterElements", *inputs, axis=LEAD + 1, reduction=attribute(node, "reduction"))
    mapper.define(node, scattered, (1, indexed, after))


def map_by_element(mapper: Mapper, node: ir.Node) -> None:
    axis = attribute(node, "axis", 0)
    core = Core(dims(operand(node, 0)), [axis])
    inputs = (mapper.spread(node, value, core.of(value)) for value in operands(node))
    mapper.define(node, build.like(node, *inputs, axis=core.axis(axis))[0], core.of(node.outputs[0]))


def map_scatter_elements(mapper: Mapper, node: ir.Node) -> None:
    """`out[:, i] = new` in a loop that ran once replaces all of `out`."""
    data, _, updates = operands(node)
    replaces_all = dims(data)[attribute(node, "axis", 0)] == 1 and dims(updates) == dims(data)
    if replaces_all and attribute(node, "reduction", "none") == "none" and mapper.varies(updates):
        mapper.alias(node, updates)
    else:
        map_by_element(mapper, node)


def map_one_hot(mapper: Mapper, node: ir.Node) -> None:
    indices, result = operand(node, 0), node.outputs[0]
    mapper.require_fixed(node, node.inputs[1:])
    axis = attribute(node, "axis", -1) % len(dims(result)) + LEAD
    mapper.define(
        node, build.like(node, mapper.view(indices, dims(indices)), *node.inputs[1:], axis=axis)[0], dims(result)
    )
