"""Where the rows and the tokens go in each of the source's own outputs."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from onnx_cachefix.conventions.sizes import Sizes
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.values import dims, dtype, is_static
from onnx_cachefix.operators.mapper import Mapper, shape_tensor
from onnx_cachefix.ops.op import Op, placed
from onnx_cachefix.program import Bound
from onnx_cachefix.step.dependence import Dependence
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import BATCH, SEQUENCE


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


def declare_outputs(step: Step, sizes: Sizes) -> tuple[ir.Value, ...]:
    dependence, declared = Dependence.of(step), []
    for index, value in enumerate(step.outputs):
        lead = _leading_axes(step, index, dependence)
        tokens = 1 if index in step.last_token_outputs else sizes.sequence
        shape = [sizes.batch, tokens][:lead] + list(value.shape or ())[lead:]
        declared.append(build.variable(dtype(value), None if value.shape is None else shape, value.name))  # type: ignore[arg-type]
    return tuple(declared)


def mapped_outputs(step: Step, mapper: Mapper) -> Iterator[ir.Value]:
    """Yield what computes each output, in its declared shape."""
    dependence = Dependence.of(step)
    for index, value in enumerate(step.outputs):
        if (lead := _leading_axes(step, index, dependence)) == 2:
            yield mapper.view(value, dims(value)[2:])
        elif mapper.varies(value) and is_static(value):
            yield op(
                "Reshape", mapper.mapped[value].value, shape_tensor(*[mapper.axes.rows][:lead], *dims(value)[lead:])
            )
        else:
            yield mapper.mapped[value].value if mapper.varies(value) else value


def last_token_nodes(step: Step) -> Collection[ir.Node]:
    """The nodes that only the last token's outputs need."""
    if not step.last_token_outputs:
        return ()

    whole = [value for index, value in enumerate(step.outputs) if index not in step.last_token_outputs]
    whole += [value for node, held in placed(step, Op).items() for value in held.needed_for_each_token(node)]
    return set(step.nodes()).difference(upstream(whole))
