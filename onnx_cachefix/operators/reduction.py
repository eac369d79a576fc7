"""Operators that work along some axes of one token's tensor."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands, optional
from onnx_cachefix.graph.values import dims, integers
from onnx_cachefix.operators.axes import AxisMap, Use, along, named_axes, relate, unrelated
from onnx_cachefix.operators.mapper import Core, Mapper
from onnx_cachefix.operators.operator import COMPUTES, Family, Narrowing, Operator


def reduction() -> Operator:
    return Operator(_reduced_axes, COMPUTES, map_reduce, Narrowing.NEVER, Family.REDUCTION)


def along_axis(default: int, family: Family = Family.NONE) -> Operator:
    """Return the row of an operator that works along the axis which its `axis` attribute names, or else `default`."""

    def axes(node: ir.Node) -> AxisMap:
        return _mixing(node, [attribute(node, "axis", default) % len(dims(operand(node, 0)))])

    return Operator(axes, COMPUTES, partial(map_along_axis, default=default), Narrowing.NEVER, family)


def cumulative() -> Operator:
    def axes(node: ir.Node) -> AxisMap:
        rank = len(dims(node.outputs[0]))
        return along(node, dict.fromkeys(named_axes(node, 1, rank) or range(rank), Use.ORDERED))

    return Operator(axes, COMPUTES, map_cumulative, Narrowing.NEVER, Family.NONE)


def norm() -> Operator:
    """Return the row of a norm over all axes from its `axis` on."""

    def axes(node: ir.Node) -> AxisMap:
        rank = len(dims(node.outputs[0]))
        return along(node, dict.fromkeys(range(attribute(node, "axis", -1) % rank, rank), Use.MIXED), len(node.inputs))

    return Operator(axes, COMPUTES, map_norm, Narrowing.WITH_ITS_DATA, Family.NORM)


def skip_norm() -> Operator:
    return Operator(
        lambda node: along(node, {-1: Use.MIXED}, 2), COMPUTES, map_skip_norm, Narrowing.NEVER, Family.SKIP_NORM
    )


def per_sample(
    channels: Use, places: Use | Callable[[ir.Node, int], Use], *, parameters: int = 0, family: Family = Family.NONE
) -> Operator:
    """Return the row of an operator on [samples, channels, places...], with `parameters` vectors for the channels."""

    def axes(node: ir.Node) -> AxisMap:
        if attribute(node, "training_mode"):  # the statistics are then those of all samples
            return unrelated(node)
        every = range(len(dims(node.outputs[0])))
        uses = {1: channels} | {axis: places if isinstance(places, Use) else places(node, axis) for axis in every[2:]}
        return relate(
            node, [every, *[[1]] * parameters], [every], {n: use for n, use in uses.items() if use is not Use.ALIKE}
        )

    return Operator(axes, COMPUTES, map_per_sample, Narrowing.NEVER, family)


def sliding(weights: int | None = None) -> Callable[[ir.Node, int], Use]:
    """Return what a kernel does along an axis. Its size is that of the input `weights`, or else an attribute."""

    def use(node: ir.Node, axis: int) -> Use:
        kernel = attribute(node, "kernel_shape")[axis - 2] if weights is None else dims(operand(node, weights))[axis]
        keeps_size = dims(node.outputs[0])[axis] == dims(operand(node, 0))[axis]
        return Use.ALIKE if kernel == 1 and keeps_size and slides_densely(node) else Use.RESIZED

    return use


def slides_densely(conv: ir.Node) -> bool:
    """Whether a convolution visits each place where its kernel fits, and no other."""
    is_padded = any(attribute(conv, "pads", [0])) or attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID")
    return not is_padded and set(attribute(conv, "strides", [1])) == {1}


def _reduced_axes(node: ir.Node) -> AxisMap:
    rank = len(dims(operand(node, 0)))
    named = named_axes(node, 1, rank) if optional(node, 1) is not None else []
    is_idle = named == [] and attribute(node, "noop_with_empty_axes")
    return _mixing(node, named or ([] if is_idle else range(rank)))


def _mixing(node: ir.Node, axes: Sequence[int]) -> AxisMap:
    """Return the map of a node that mixes along `axes` of its first input, and keeps or drops those."""
    own = [None if axis in axes else axis for axis in range(len(dims(operand(node, 0))))]
    kept = own if len(dims(node.outputs[0])) == len(own) else [axis for axis in own if axis is not None]
    return relate(node, [own], [kept] * len(node.outputs))


def map_reduce(mapper: Mapper, node: ir.Node) -> None:
    source = operand(node, 0)
    axes = integers(node, 1) or ([] if attribute(node, "noop_with_empty_axes") else list(range(len(dims(source)))))
    core = Core(dims(source), axes)
    reduced = [core.axis(axis) for axis in axes]
    result = build.like(
        node, mapper.view(source, core.of(source)), reduced, keepdims=1, noop_with_empty_axes=int(not axes)
    )
    mapper.define(node, result[0], [1 if core.axis(axis) in reduced else dims(source)[axis] for axis in core.axes])


def map_along_axis(mapper: Mapper, node: ir.Node, default: int) -> None:
    source, name = operand(node, 0), kind(node)
    mapper.require_fixed(node, node.inputs[1:])
    axis = attribute(node, "axis", default)
    core = Core(dims(source), [axis])
    picks = name in ("ArgMax", "ArgMin")
    changed = {"axis": core.axis(axis), **({"keepdims": 1} if picks else {})}
    results = build.like(node, mapper.view(source, core.of(source)), *node.inputs[1:], **changed)
    for index, (old, new) in enumerate(zip(node.outputs, results, strict=True)):
        picked = [1 if core.axis(each) == core.axis(axis) else dims(source)[each] for each in core.axes]
        mapper.define(node, new, picked if picks else core.of(old), index)


def map_cumulative(mapper: Mapper, node: ir.Node) -> None:
    source, (axis,) = operand(node, 0), integers(node, 1) or [0]
    core = Core(dims(source), [axis])
    mapper.define(node, build.like(node, mapper.view(source, core.of(source)), core.axis(axis))[0], core.of(source))


def map_norm(mapper: Mapper, node: ir.Node) -> None:
    source = operand(node, 0)
    mapper.require_fixed(node, node.inputs[1:])
    rank = len(dims(source))
    axes = range(attribute(node, "axis", -1) % rank, rank)
    core = Core(dims(source), axes)
    weights = [value and mapper.view(value, core.of(value)) for value in node.inputs[1:]]
    result = build.like(node, mapper.view(source, core.of(source)), *weights, axis=-len(axes))[0]
    mapper.define(node, result, core.of(source))


def map_skip_norm(mapper: Mapper, node: ir.Node) -> None:
    mapper.require_fixed(node, node.inputs[2:])
    shape = Core(dims(node.outputs[0]), [-1]).of(node.outputs[0])
    if len(shape) != 1:
        raise Unsupported(node, "normalises several vectors of one token")
    results = build.like(node, *(mapper.spread(node, value, shape) for value in operands(node)[:2]), *node.inputs[2:])
    for index in range(0, len(results), 3):  # the result, and the sum before the norm
        mapper.define(node, results[index], shape, index)


def map_per_sample(mapper: Mapper, node: ir.Node) -> None:
    """The first axis is a batch already, and the tokens join it."""
    source = operand(node, 0)
    mapper.require_fixed(node, node.inputs[1:])
    if attribute(node, "training_mode"):
        raise Unsupported(node, "is in training mode")
    samples = build.op("Reshape", mapper.get(source).value, [-1, *dims(source)[1:]])
    mapper.define(node, build.like(node, samples, *node.inputs[1:])[0], None)
