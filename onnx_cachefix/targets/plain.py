"""Bring a step down to token ids and positions, which is all that the runtimes of the folder targets feed."""

from dataclasses import replace

from onnx_cachefix.analysis import Understood
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import dims, dtype, is_static, size
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.options import Target
from onnx_cachefix.step.inputs import CONTEXT_ROLES, POSITION_ROLES, Input, Role


def with_tokens_and_positions(analysis: Understood, target: Target) -> Understood:
    """The analysis for text with causal masks, and with logits for every token. Rewrites its step in place."""
    step, shapes = analysis.step, Shapes(analysis.step.opsets)
    if (obstacle := _obstacle(analysis)) is not None:
        raise UnfixableError(f"--target {target} cannot be written: {obstacle}. Use --target onnx or onnxruntime.")
    for each in step.with_roles(POSITION_ROLES):
        if each.value is not step.position:
            position = build.cast(build.reshape(step.position, ()), dtype(each.value))
            build.replace(each.value, shapes.op("Expand", position, dims(each.value)))
    logits = shapes.op("Identity", build.reshape(step.outputs[0], (1, 1, size(step.outputs[0]))))
    logits.name = "logits"
    inputs = (Input(step.tokens, Role.TOKENS), Input(step.position, Role.POSITIONS))
    step = replace(
        step, inputs=inputs, outputs=(logits, *step.outputs[1:]), last_token_outputs=step.last_token_outputs - {0}
    )
    causal = [replace(layer.record.visibility, masks=(), causal=True) for layer in analysis.layers]
    layers = (
        replace(layer, record=replace(layer.record, visibility=own))
        for layer, own in zip(analysis.layers, causal, strict=True)
    )
    return replace(analysis, step=step, layers=tuple(layers))


def _obstacle(analysis: Understood) -> str | None:
    step, logits = analysis.step, analysis.step.outputs[0]
    others = [*step.with_roles({Role.EMBEDS, *CONTEXT_ROLES}), *step.with_roles([Role.TOKENS])[1:]]
    if others:
        return f"its runtime feeds only token ids, a mask and positions, and this model also needs '{others[0].name}'"
    if len(step.with_roles([Role.BOOL_MASK, Role.ADDITIVE_MASK])) > 1:
        return "this model takes several masks, and the file does not show how they differ"
    if step.states or any(layer.slot_work for layer in analysis.layers):
        return "its runtime keeps only keys and values between calls, and this model has other state"
    if logits.dtype not in FLOATS or not is_static(logits):
        return f"its runtime needs logits, which the output '{logits.name}' is not"
    return None
