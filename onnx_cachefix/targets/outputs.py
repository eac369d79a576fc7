"""Where the rows and the tokens go in each of the source's own outputs."""

import onnx_ir as ir

from onnx_cachefix.fusions.attention import FUSED_ATTEND
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Flow, Program, dims, dtype, is_static, kind, operands, upstream
from onnx_cachefix.mixers.attention.cut import ATTEND
from onnx_cachefix.targets.sizes import BATCH, SEQUENCE, Bound, Sizes
from onnx_cachefix.tokens.mapper import Mapper, shape_tensor


def leading_axes(value: ir.Value, flow: Flow) -> int:
    """How many of an output's first axes are the rows and the tokens, in a program for one token of one row."""
    if value not in flow.token or not is_static(value):
        return 0
    return 2 if dims(value)[:2] == (1, 1) else int(dims(value)[:1] == (1,))


def output_bounds(program: Program) -> dict[str, Bound]:
    flow, bounds = Flow.of(program), {}
    for value in filter(flow.varies, program.outputs):
        for name in (BATCH, SEQUENCE)[leading_axes(value, flow) :]:
            bounds[name] = Bound(
                1, f"the output '{value.name}' does not begin with an axis for the rows and one for the tokens"
            )
    return bounds


def declare_outputs(program: Program, mapper: Mapper, sizes: Sizes, *, last_token: bool) -> dict[ir.Value, ir.Value]:
    flow, results = Flow.of(program), {}
    for index, value in enumerate(program.outputs):
        lead = leading_axes(value, flow)
        shape = [sizes.batch, 1 if last_token and index == 0 else sizes.sequence][:lead] + list(value.shape or ())[
            lead:
        ]
        result = value
        if lead == 2:
            result = mapper.view(value, dims(value)[2:])
        elif mapper.varies(value):
            result = mapper.mapped[value].value
            if is_static(value):
                result = build.op("Reshape", result, shape_tensor(*[mapper.batch.rows][:lead], *dims(value)[lead:]))
        results[build.variable(dtype(value), None if value.shape is None else shape, value.name)] = result  # type: ignore[arg-type]
    return results


def last_token_nodes(program: Program) -> set[ir.Node]:
    """The nodes that only the logits need. Fused attention takes as many queries as keys, and so needs them all."""
    nodes = program.nodes()
    cached = [value for node in nodes if kind(node) == ATTEND for value in operands(node)[1:]]
    fused = [node.outputs[0] for node in nodes if kind(node) == FUSED_ATTEND]
    return set(nodes).difference(upstream([*program.outputs[1:], *cached, *fused]))
