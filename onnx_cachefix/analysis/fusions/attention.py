"""Mark the layers that GroupQueryAttention can express, and move their rotary embedding and projections into them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import kind, made_by, operand, operands
from onnx_cachefix.graph.paths import before_reshapes, reached
from onnx_cachefix.graph.tensors import FLOAT, HALF, Array, load, side_by_side
from onnx_cachefix.graph.values import dims, dtype, is_static, size
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.ops.attention import Attend, FusedAttend
from onnx_cachefix.step.ops.op import op_of, placed
from onnx_cachefix.step.ops.switch import AnyInCall
from onnx_cachefix.step.ops.tokenwise import Rotate

HEAD_MULTIPLE, ROTARY_HEAD_MULTIPLE = 8, 16
# CUDA takes no head above the second. Above the first, its kernels widen a window by one key.
FLASH_HEAD, LARGEST_HEAD = 256, 512


def fuse_attention(step: Step) -> list[str]:
    """Return, for each layer that keeps standard operators, the reason."""
    # The operator finds its angles by slot.
    others = [*(value for value in step.controls if value is not step.position), *made_by(placed(step, AnyInCall))]
    own_positions = reached(step.nodes(), others)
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
        inputs = data if (together := _packed(data)) is None else (together, None, None)
        FusedAttend(layer.record, layer.cache, interleaved=interleaved).substitute(node.outputs, *inputs, *angles)
    return obstacles


def pack_projections(step: Step) -> None:
    """Compute each layer's query, key and value in one product and a Split: on a GPU, two launches for three."""
    for node in placed(step, Attend):
        rotated = [before_reshapes(value) for value in operands(node)]
        data = [operand(last, 0) if (last := v.producer()) and isinstance(op_of(last), Rotate) else v for v in rotated]
        if (together := _packed(data)) is None:
            continue
        parts = build.multi_op("Split", len(data), together, [size(value) for value in data], axis=1)
        for old, part in dict(zip(data, parts, strict=True)).items():
            build.replace(old, build.reshape(build.typed(part, dtype(old), (1, size(old))), dims(old)))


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
    # CUDA's flash kernel cuts a long text's keys into parts and adds the sinks to each. Most others take them for 0.
    if FLOAT not in types and record.visibility.sinks is not None:
        return "has attention sinks, which CUDA's kernels get wrong"
    if FLOAT not in types and record.key_dim > (LARGEST_HEAD if record.visibility.window is None else FLASH_HEAD):
        return "has heads that are too large for CUDA's kernels"
    return None


def _shared_rotation(query_and_key: Sequence[ir.Value]) -> dict[ir.Node, Rotate]:
    producers = (before_reshapes(value).producer() for value in query_and_key)
    found = {node: rotate for node in producers if node and isinstance(rotate := op_of(node), Rotate)}
    if len(found) != 2 or len({(*node.inputs[1:], rotate) for node, rotate in found.items()}) > 1:
        return {}
    source, cos, _ = operands(next(iter(found)))
    return {} if dims(source)[1] % ROTARY_HEAD_MULTIPLE or 2 * dims(cos)[0] % ROTARY_HEAD_MULTIPLE else found


@dataclass(frozen=True)
class _Projection:
    source: ir.Value
    name: str
    weight: ir.TensorProtocol
    bias: Array | None


def _packed(values: Sequence[ir.Value]) -> ir.Value | None:
    """The values side by side as one vector, if each is a product of the same vector with a weight of its own."""
    split = before_reshapes(values[0]).producer()
    if split and kind(split) == "Split" and tuple(map(before_reshapes, values)) == tuple(split.outputs):
        together = operand(split, 0)  # they are packed already
        return build.reshape(together, (1, size(together))) if size(together) == dims(together)[-1] else None
    found = [projection for value in values if (projection := _as_projection(value)) is not None]
    if len(found) < len(values) or len({projection.source for projection in found}) > 1:
        return None
    source, element = found[0].source, dtype(values[0])
    weight = build.weight(side_by_side([projection.weight for projection in found]), f"{found[0].name}.packed")
    shape = (1, dims(weight)[1])
    result = build.typed(build.op("MatMul", build.reshape(source, (1, size(source))), weight), element, shape)
    if all(projection.bias is None for projection in found):
        return result
    biases = [
        np.zeros(size(v), element.numpy()) if p.bias is None else p.bias for v, p in zip(values, found, strict=True)
    ]
    return build.typed(build.op("Add", result, np.concatenate(biases)), element, shape)


def _as_projection(value: ir.Value) -> _Projection | None:
    node, bias = before_reshapes(value).producer(), None
    if node is not None and kind(node) == "Add":
        product, added = sorted(operands(node), key=lambda side: side.const_value is not None)
        if added.const_value is None or size(added) != size(value):
            return None
        node, bias = before_reshapes(product).producer(), load(added.const_value).ravel()
    if node is None or kind(node) != "MatMul" or not is_static(source := operand(node, 0)):
        return None
    weight = operand(node, 1)
    if weight.const_value is None or dims(weight) != (size(source), size(value)):
        return None
    return _Projection(before_reshapes(source), str(weight.name), weight.const_value, bias)
