"""Mark the layers that GroupQueryAttention can express, and move their rotary embedding and projections into them."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_cachefix.fusions.projections import packed, packed_parts
from onnx_cachefix.fusions.rotary import ROTATE
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import (
    PLACEHOLDER,
    attribute,
    before_reshapes,
    dims,
    downstream,
    dtype,
    kind,
    operand,
    operands,
)
from onnx_cachefix.graph.tensors import HALF
from onnx_cachefix.mixers.attention.cut import placeholders
from onnx_cachefix.mixers.attention.layers import Layer
from onnx_cachefix.step.function import Step

# (query, key, value, cos, sin). With no key and value the query holds all three. With angles, query and key are turned.
FUSED_ATTEND = f"{PLACEHOLDER}.FusedAttend"
HEAD_MULTIPLE, ROTARY_HEAD_MULTIPLE = 8, 16


def fuse_attention(step: Step, layers: Sequence[Layer]) -> list[str]:
    """Returns, for each layer that keeps standard operators, the reason."""
    # The operator finds its angles by slot.
    own_positions = downstream(step.nodes(), *(value for value in step.controls if value is not step.position))
    obstacles = []
    for node in placeholders(step):
        index, old = attribute(node, "layer"), node.outputs[0]
        if (obstacle := _obstacle(node, index, layers)) is not None:
            obstacles.append(obstacle)
            continue
        data, angles, interleaved = operands(node), [], None
        if (turns := _shared_rotation(data[:2])) is not None and own_positions.isdisjoint(operands(turns[0])[1:]):
            data[:2] = [operand(turn, 0) for turn in turns]
            angles, interleaved = operands(turns[0])[1:], attribute(turns[0], "interleaved")
        together = packed(data)
        inputs = data if together is None else (together, None, None)
        fused = build.op(FUSED_ATTEND, *inputs, *angles, layer=index, interleaved=interleaved)
        build.replace(old, build.typed(fused, dtype(old), dims(old)))
    return obstacles


def pack_projections(step: Step) -> None:
    """Compute each layer's query, key and value in one product and a Split: on a GPU, two launches for three."""
    for node in placeholders(step):
        turned = [before_reshapes(value) for value in operands(node)]
        data = [operand(turn, 0) if (turn := v.producer()) and kind(turn) == ROTATE else v for v in turned]
        for old, new in packed_parts(data).items():
            build.replace(old, new)


def _obstacle(node: ir.Node, index: int, layers: Sequence[Layer]) -> str | None:
    record, types = layers[index].record, {dtype(value) for value in (*operands(node), *node.outputs)}
    if any(earlier.cache == layers[index].cache for earlier in layers[:index]):
        return "reads another layer's cache"
    if record.visibility.slopes is not None or record.visibility.chunk is not None:
        return "has a distance bias or a chunked mask"
    if record.visibility.kept is not None or record.visibility.masks:
        return "has a mask or a bias of its own, or one that is an input"
    if layers[index].slot_work is not None:
        return "works on each slot of its caches before attention"
    if record.key_dim != record.value_dim or record.key_dim % HEAD_MULTIPLE:
        return f"has keys and values that differ in size, or do not divide by {HEAD_MULTIPLE}"
    if len(types) > 1 or not types <= {ir.DataType.FLOAT, *HALF}:
        return "mixes float types"
    return None


def _shared_rotation(query_and_key: Sequence[ir.Value]) -> list[ir.Node] | None:
    turns = [node for value in query_and_key if (node := before_reshapes(value).producer()) and kind(node) == ROTATE]
    if len(turns) != 2 or len({(*turn.inputs[1:], attribute(turn, "interleaved")) for turn in turns}) > 1:
        return None
    width, pairs = dims(operand(turns[0], 0))[1], dims(operand(turns[0], 1))[0]
    return None if width % ROTARY_HEAD_MULTIPLE or 2 * pairs % ROTARY_HEAD_MULTIPLE else turns
