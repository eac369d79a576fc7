"""Bring a step down to token ids and positions, which is all that the runtimes of the folder targets feed."""

from dataclasses import replace

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import dims, dtype, is_static, size
from onnx_cachefix.ops.attention import Attend
from onnx_cachefix.ops.op import placed
from onnx_cachefix.options import Options
from onnx_cachefix.program import Program
from onnx_cachefix.step.function import slot_input
from onnx_cachefix.step.inputs import CONTEXT_ROLES, POSITION_ROLES, Input, Role
from onnx_cachefix.targets.target import Obstacle
from onnx_cachefix.weights.precision import STAYS_FLOAT32


def as_text_only(program: Program, options: Options) -> Program:
    """The program for text with causal masks, and with logits for every token."""
    step, shapes = program.step, Shapes(program.step.opsets)
    for each in step.with_roles(POSITION_ROLES):
        if each.value is not step.position:
            position = build.cast(build.reshape(step.position, ()), dtype(each.value))
            build.replace(each.value, shapes.op("Expand", position, dims(each.value)))
    logits = shapes.op("Identity", build.reshape(step.outputs[0], (1, 1, size(step.outputs[0]))))
    logits.name = "logits"
    inputs = (Input(step.tokens, Role.TOKENS), slot_input(step.inputs), *step.with_roles([Role.CONTEXT]))
    step = replace(
        step, inputs=inputs, outputs=(logits, *step.outputs[1:]), last_token_outputs=step.last_token_outputs - {0}
    )
    for node, layer in placed(step, Attend).items():
        causal = replace(layer.record.visibility, masks=(), causal=True)
        replace(layer, record=replace(layer.record, visibility=causal)).put_into(node)
    return replace(program, step=step)


def require_one_cache_type(program: Program, options: Options) -> Program:
    if any(STAYS_FLOAT32 in node.meta for node in placed(program.step, Attend)):
        raise UnfixableError(
            f"--target {options.target} cannot be written in float16: a layer's attention comes too near its limit, "
            "and the runtime keeps all caches in one type. Use --dtype float32, or --target onnx or onnxruntime."
        )
    return program


def text_only_obstacle(program: Program, *, feeds_context: bool = False) -> Obstacle | None:
    step, logits = program.step, program.step.outputs[0]
    optional = () if program.attended else program.source.model.defaults
    others = [*step.with_roles([Role.EMBEDS]), *step.with_roles([Role.TOKENS])[1:]]
    others += [each for each in step.with_roles(CONTEXT_ROLES) if each.name not in optional and not feeds_context]
    if others:
        return Obstacle(
            f"its runtime feeds only token ids, a mask and positions, and this model also needs '{others[0].name}'"
        )
    if len(dims(step.tokens)) > 2 or (is_static(logits) and sum(extent > 1 for extent in dims(logits)) > 1):
        return Obstacle("its runtime takes one id and one row of logits for each token, and this model has several")
    if any(state.is_cell for state in step.states):
        return Obstacle("its runtime pads a batch, and the padding would enter the state of an LSTM, a GRU or an RNN")
    if len(step.with_roles([Role.BOOL_MASK, Role.ADDITIVE_MASK])) > 1:
        return Obstacle("this model takes several masks, and the file does not show how they differ")
    if any(layer.slot_work for layer in program.layers):
        return Obstacle("its runtime keeps plain keys and values for each token, and this model caches something else")
    if logits.dtype not in FLOATS or not is_static(logits):
        return Obstacle(f"its runtime needs logits, which the output '{logits.name}' is not")
    return None
