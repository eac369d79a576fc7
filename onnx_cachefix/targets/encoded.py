"""What the folder targets share for an encoder-decoder: when they can run one, and its mask."""

from dataclasses import replace

from onnx_cachefix.conventions.encoded import ENCODER_MASK
from onnx_cachefix.ops.attention import CrossAttend
from onnx_cachefix.ops.op import placed
from onnx_cachefix.options import Options
from onnx_cachefix.program import Program
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.targets.target import Obstacle
from onnx_cachefix.targets.text_only import text_only_obstacle


def is_encoded(program: Program) -> bool:
    return bool(program.attended) or program.encoder is not None


def mask_as_the_encoder(program: Program, options: Options) -> Program:
    """A runtime pads the texts of a batch, so cross-attention gets their mask even if the export has none."""
    masks = (ENCODER_MASK,) if program.encoder and program.encoder.takes_tokens else ()
    for node, layer in placed(program.step, CrossAttend).items():
        visibility = replace(layer.record.visibility, masks=masks)
        replace(layer, record=replace(layer.record, visibility=visibility)).put_into(node)
    return program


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
    return None
