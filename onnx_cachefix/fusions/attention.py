"""Mark the layers that GroupQueryAttention can express, and move their rotary embedding and projections into them."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_cachefix.fusions.projections import packed, packed_parts
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import operand, operands
from onnx_cachefix.graph.paths import before_reshapes, reached
from onnx_cachefix.graph.tensors import FLOAT, HALF
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.ops.attention import Attend, FusedAttend
from onnx_cachefix.ops.op import op_of, placed
from onnx_cachefix.ops.rotary import Rotate
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import Role

HEAD_MULTIPLE, ROTARY_HEAD_MULTIPLE = 8, 16
# CUDA takes no head above the second. Above the first, its kernels widen a window by one key or lose the sinks.
FLASH_HEAD, LARGEST_HEAD = 256, 512


def fuse_attention(step: Step) -> list[str]:
    """Returns, for each layer that keeps standard operators, the reason."""
    # The operator finds its angles by slot.
    own_positions = reached(step.nodes(), (value for value in step.controls if value is not step.position))
    slot_masks = {each.name for each in step.with_roles([Role.SLOT_MASK])}
    obstacles, written = [], set()
    for node, layer in placed(step, Attend).items():
        obstacle = "reads another layer's cache" if layer.cache in written else _obstacle(node, layer, slot_masks)
        written.add(layer.cache)
        if obstacle is not None:
            obstacles.append(obstacle)
            continue
        data, angles, interleaved = operands(node), [], None
        rotations = _shared_rotation(data[:2])
        if rotations and own_positions.isdisjoint(shared := operands(next(iter(rotations)))[1:]):
            data[:2] = [operand(rotation, 0) for rotation in rotations]
            angles, interleaved = shared, next(iter(rotations.values())).interleaved
        inputs = data if (together := packed(data)) is None else (together, None, None)
        FusedAttend(layer.record, layer.cache, interleaved=interleaved).substitute(node.outputs, *inputs, *angles)
    return obstacles


def pack_projections(step: Step) -> None:
    """Compute each layer's query, key and value in one product and a Split: on a GPU, two launches for three."""
    for node in placed(step, Attend):
        rotated = [before_reshapes(value) for value in operands(node)]
        data = [operand(last, 0) if (last := v.producer()) and isinstance(op_of(last), Rotate) else v for v in rotated]
        for old, new in packed_parts(data).items():
            build.replace(old, new)


def _obstacle(node: ir.Node, layer: Attend, slot_masks: set[str]) -> str | None:
    record, types = layer.record, {dtype(value) for value in (*operands(node), *node.outputs)}
    if record.visibility.slopes is not None or record.visibility.chunk is not None:
        return "has a distance bias or a chunked mask"
    # A slot mask becomes the operator's bias, which CUDA's kernels for half precision may refuse.
    can_take = slot_masks if types == {FLOAT} and len(record.visibility.masks) == 1 else set()
    if record.visibility.kept is not None or not can_take.issuperset(record.visibility.masks):
        return "has a mask or a bias of its own, or one that is an input"
    if record.prefix is not None:
        return "has learned keys and values before its cache"
    if layer.slot_work is not None:
        return "works on each slot of its caches before attention"
    if record.key_dim != record.value_dim or record.key_dim % HEAD_MULTIPLE:
        return f"has keys and values that differ in size, or do not divide by {HEAD_MULTIPLE}"
    if len(types) > 1 or not types <= {FLOAT, *HALF}:
        return "mixes float types"
    suits_any_kernel = record.visibility.window is None and record.visibility.sinks is None
    if FLOAT not in types and record.key_dim > (LARGEST_HEAD if suits_any_kernel else FLASH_HEAD):
        return "has heads that are too large for CUDA's kernels"
    return None


def _shared_rotation(query_and_key: Sequence[ir.Value]) -> dict[ir.Node, Rotate]:
    producers = (before_reshapes(value).producer() for value in query_and_key)
    found = {node: rotate for node in producers if node and isinstance(rotate := op_of(node), Rotate)}
    if len(found) != 2 or len({(*node.inputs[1:], rotate) for node, rotate in found.items()}) > 1:
        return {}
    source, cos, _ = operands(next(iter(found)))
    return {} if dims(source)[1] % ROTARY_HEAD_MULTIPLE or 2 * dims(cos)[0] % ROTARY_HEAD_MULTIPLE else found
