"""Operators that work along some axes of one token's tensor."""

import onnx_ir as ir

from onnx_cachefix.graph import build, operators
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands
from onnx_cachefix.graph.values import dims, integers
from onnx_cachefix.tokens.mapper import Core, Mapper, Rule


def reduce(mapper: Mapper, node: ir.Node) -> None:
    source = operand(node, 0)
    axes = integers(node, 1) or ([] if attribute(node, "noop_with_empty_axes") else list(range(len(dims(source)))))
    core = Core(dims(source), axes)
    reduced = [core.axis(axis) for axis in axes]
    result = build.like(
        node, mapper.view(source, core.of(source)), reduced, keepdims=1, noop_with_empty_axes=int(not axes)
    )
    mapper.define(node, result[0], [1 if core.axis(axis) in reduced else dims(source)[axis] for axis in core.axes])


def along_axis(mapper: Mapper, node: ir.Node) -> None:
    source, name = operand(node, 0), kind(node)
    mapper.require_fixed(node, node.inputs[1:])
    axis = attribute(node, "axis", operators.ALONG_AXIS[name])
    core = Core(dims(source), [axis])
    picks = name in ("ArgMax", "ArgMin")
    changed = {"axis": core.axis(axis), **({"keepdims": 1} if picks else {})}
    results = build.like(node, mapper.view(source, core.of(source)), *node.inputs[1:], **changed)
    for index, (old, new) in enumerate(zip(node.outputs, results, strict=True)):
        picked = [1 if core.axis(each) == core.axis(axis) else dims(source)[each] for each in core.axes]
        mapper.define(node, new, picked if picks else core.of(old), index)


def cumulative(mapper: Mapper, node: ir.Node) -> None:
    source, (axis,) = operand(node, 0), integers(node, 1) or [0]
    core = Core(dims(source), [axis])
    mapper.define(node, build.like(node, mapper.view(source, core.of(source)), core.axis(axis))[0], core.of(source))


def norm(mapper: Mapper, node: ir.Node) -> None:
    source = operand(node, 0)
    mapper.require_fixed(node, node.inputs[1:])
    rank = len(dims(source))
    axes = range(attribute(node, "axis", -1) % rank, rank)
    core = Core(dims(source), axes)
    weights = [value and mapper.view(value, core.of(value)) for value in node.inputs[1:]]
    result = build.like(node, mapper.view(source, core.of(source)), *weights, axis=-len(axes))[0]
    mapper.define(node, result, core.of(source))


def skip_norm(mapper: Mapper, node: ir.Node) -> None:
    mapper.require_fixed(node, node.inputs[2:])
    shape = Core(dims(node.outputs[0]), [-1]).of(node.outputs[0])
    if len(shape) != 1:
        raise Unsupported(node, "normalises several vectors of one token")
    results = build.like(node, *(mapper.spread(node, value, shape) for value in operands(node)[:2]), *node.inputs[2:])
    for index in range(0, len(results), 3):  # the result, and the sum before the norm
        mapper.define(node, results[index], shape, index)


def per_sample(mapper: Mapper, node: ir.Node) -> None:
    """The first axis is a batch already, and the tokens join it."""
    source = operand(node, 0)
    mapper.require_fixed(node, node.inputs[1:])
    samples = build.op("Reshape", mapper.get(source).value, [-1, *dims(source)[1:]])
    mapper.define(node, build.like(node, samples, *node.inputs[1:])[0], None)


RULES: dict[str, Rule] = {
    **dict.fromkeys(operators.REDUCTIONS, reduce),
    **dict.fromkeys(operators.ALONG_AXIS, along_axis),
    **dict.fromkeys(operators.NORMS, norm),
    **dict.fromkeys(operators.SKIP_NORMS, skip_norm),
    **dict.fromkeys(("Conv", "InstanceNormalization", "GroupNormalization"), per_sample),
    "CumSum": cumulative,
}
