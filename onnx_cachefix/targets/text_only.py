"""Bring a step down to what a folder's runtime feeds (tokens, positions, an encoder's states), or say why not."""

from dataclasses import replace

from onnx_cachefix.analysis.program import Program
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import dims, dtype, is_static, size
from onnx_cachefix.options import Options
from onnx_cachefix.step.function import main_input, slot_input
from onnx_cachefix.step.inputs import CONTEXT_ROLES, DATA_ROLES, POSITION_ROLES, Role
from onnx_cachefix.step.ops.attention import Attend, CrossAttend
from onnx_cachefix.step.ops.op import placed
from onnx_cachefix.targets.conventions.encoded import ENCODER_MASK
from onnx_cachefix.targets.target import Obstacle
from onnx_cachefix.weights.precision import STAYS_FLOAT32


def as_text_only(program: Program, options: Options) -> Program:
    """The program for text with causal masks, and with logits for every token."""
    step, shapes = program.step, Shapes(program.step.opsets)
    # The parts of a position differ only in an image, which comes as embeddings.
    parts = step.with_roles([Role.ROTARY_POSITIONS]) if program.vision else []
    for each in step.with_roles(POSITION_ROLES):
        if each.value is not step.position and each not in parts:
            position = build.cast(build.reshape(step.position, ()), dtype(each.value))
            build.replace(each.value, shapes.op("Expand", position, dims(each.value)))
    logits = shapes.op("Identity", build.reshape(step.outputs[0], (1, 1, size(step.outputs[0]))))
    logits.name = "logits"
    inputs = (main_input(step.inputs), slot_input(step.inputs), *parts, *step.with_roles([Role.CONTEXT]))
    step = replace(
        step, inputs=inputs, outputs=(logits, *step.outputs[1:]), last_token_outputs=step.last_token_outputs - {0}
    )
    for node, layer in placed(step, Attend).items():
        causal = replace(layer.record.visibility, masks=(), causal=True)
        replace(layer, record=replace(layer.record, visibility=causal)).put_into(node)
    return replace(program, step=step)


def mask_as_the_encoder(program: Program, options: Options) -> Program:
    """A runtime pads the texts of a batch, so cross-attention gets their mask even if the export has none."""
    masks = (ENCODER_MASK,) if program.encoder and program.encoder.takes_tokens else ()
    for node, layer in placed(program.step, CrossAttend).items():
        visibility = replace(layer.record.visibility, masks=masks)
        replace(layer, record=replace(layer.record, visibility=visibility)).put_into(node)
    return program


def require_one_cache_type(program: Program, options: Options) -> Program:
    if any(STAYS_FLOAT32 in node.meta for node in placed(program.step, Attend)):
        raise UnfixableError(
            f"--target {options.target} cannot be written in float16: a layer's attention comes too near its limit, "
            "and the runtime keeps all caches in one type. Use --dtype float32, or --target onnx or onnxruntime."
        )
    return program


def text_only_obstacle(program: Program, *, feeds_context: bool = False, feeds_embeds: bool = False) -> Obstacle | None:
    step, logits = program.step, program.step.outputs[0]
    main = main_input(step.inputs)
    optional = () if program.attended else program.source.model.defaults
    others = [
        each
        for each in step.with_roles(DATA_ROLES)
        if each is not main or not (feeds_embeds or each.role is Role.TOKENS)
    ]
    others += [each for each in step.with_roles(CONTEXT_ROLES) if each.name not in optional and not feeds_context]
    if others:
        return Obstacle(
            f"its runtime feeds only token ids, a mask and positions, and this model also needs '{others[0].name}'"
        )
    if main.rank > 2 + (main.role is Role.EMBEDS) or (
        is_static(logits) and sum(extent > 1 for extent in dims(logits)) > 1
    ):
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


def vision_language_obstacle(program: Program) -> Obstacle | None:
    """Return why a runtime could not run the program, if it takes token ids or the graphs that make embeddings."""
    main = main_input(program.step.inputs)
    if (obstacle := text_only_obstacle(program, feeds_embeds=True)) or main.role is Role.TOKENS:
        return obstacle
    given = {"--embeddings": program.embeddings, "--vision": program.vision}
    if missing := " and ".join(name for name, each in given.items() if each is None):
        return Obstacle(f"its runtime makes '{main.name}' of tokens and images, so it needs {missing}", missing)
    return None


def is_encoded(program: Program) -> bool:
    return bool(program.attended) or program.encoder is not None


def encoded_obstacle(program: Program) -> Obstacle | None:
    """Return why no runtime that calls an encoder and then a decoder could run the program."""
    step, encoder = program.step, program.encoder
    if len(contexts := step.with_roles([Role.CONTEXT])) > 1:
        return Obstacle(
            f"its runtime feeds one context, and this model takes '{contexts[0].name}' and '{contexts[1].name}'"
        )
    if not program.attended:
        why = program.context_bound or "none does"
        return Obstacle(f"its runtime needs a context that only cross-attention reads, but {why}")
    caches = {layer.cache for layer in program.layers}
    if step.states or not len(caches) == len(program.layers) == len(placed(step, CrossAttend)):
        return Obstacle(
            "its runtime keeps one cache and one cross-attention for each layer, and this model has other layers"
        )
    if obstacle := text_only_obstacle(program, feeds_context=True):
        return obstacle
    if encoder is None:
        reason = "comes from an encoder that its runtime runs too, so it needs that export as --encoder FILE"
        return Obstacle(f"'{contexts[0].name}' {reason}", cured_by="--encoder")
    if encoder.takes_tokens != (encoder.mask is not None):
        return Obstacle("its runtime gives an encoder either token ids with their padding mask, or features alone")
    if encoder.mask is not None and not encoder.traits.shares_mask:
        return Obstacle(
            "its runtime gives the encoder and the decoder one mask, with a 1 for each token, and the encoder's "
            f"'{encoder.mask.name}' is not such a mask of its states"
        )
    return None
