"""Where the rows and the tokens go in each of the source's own outputs."""

from collections.abc import Collection

import onnx_ir as ir

from onnx_cachefix.fusions.attention import FUSED_ATTEND
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, dims, dtype, is_static, kind, operands, upstream
from onnx_cachefix.mixers.attention.cut import ATTEND
from onnx_cachefix.step.dependence import Dependence
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import BATCH, SEQUENCE
from onnx_cachefix.targets.sizes import Bound, Sizes
from onnx_cachefix.tokens.mapper import Mapper, shape_tensor


def _leading_axes(step: Step, index: int, dependence: Dependence) -> int:
    """How many of an output's first axes are the rows and the tokens, in a step for one token of one row."""
    value = step.outputs[index]
    if value not in dependence.token or not is_static(value):
        return 0
    if dims(value)[:2] == (1, 1):
        return 2
    return int(dims(value)[:1] == (1,) and index in step.last_token_outputs)


def output_bounds(step: Step) -> dict[str, Bound]:
    dependence = Dependence.of(step)
    bounds: dict[str, Bound] = {}
    for index, value in enumerate(step.outputs):
        if dependence.varies(value) and not _leading_axes(step, index, dependence):
            reason = f"the output '{value.name}' does not begin with an axis for the rows and one for the tokens"
            bounds |= dict.fromkeys((BATCH, SEQUENCE), Bound(1, reason))
    return bounds


def declare_outputs(step: Step, mapper: Mapper, sizes: Sizes) -> dict[ir.Value, ir.Value]:
    """Each output's declaration, with the value that computes it."""
    dependence, results = Dependence.of(step), {}
    for index, value in enumerate(step.outputs):
        lead = _leading_axes(step, index, dependence)
        tokens = 1 if index in step.last_token_outputs else sizes.sequence
        shape = [sizes.batch, tokens][:lead] + list(value.shape or ())[lead:]
        result = value
        if lead == 2:
            result = mapper.view(value, dims(value)[2:])
        elif mapper.varies(value):
            result = mapper.mapped[value].value
            if is_static(value):
                result = build.op("Reshape", result, shape_tensor(*[mapper.batch.rows][:lead], *dims(value)[lead:]))
        results[build.variable(dtype(value), None if value.shape is None else shape, value.name)] = result  # type: ignore[arg-type]
    return results


def last_token_nodes(step: Step) -> Collection[ir.Node]:
    """The nodes that only the last token's outputs need. A state needs every token, and so does fused attention."""
    if not step.last_token_outputs:
        return ()
    nodes = step.nodes()
    whole = [value for index, value in enumerate(step.outputs) if index not in step.last_token_outputs]
    whole += [value for node in nodes if kind(node) == ATTEND for value in operands(node)[1:]]
    whole += [node.outputs[0] for node in nodes if kind(node) == FUSED_ATTEND or attribute(node, "memory") is not None]
    return set(nodes).difference(upstream(whole))
