"""Pack parallel projections into one product. This changes the weights' bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import kind, operand, operands
from onnx_cachefix.graph.paths import before_reshapes
from onnx_cachefix.graph.tensors import BLOCK_ELEMENTS, Array, Derived, blocks, load, regrouped, shape_of
from onnx_cachefix.graph.values import dims, dtype, is_static, size


@dataclass(frozen=True)
class _Projection:
    source: ir.Value
    name: str
    weight: ir.TensorProtocol
    bias: Array | None


def packed(values: Sequence[ir.Value]) -> ir.Value | None:
    """The values side by side as one vector, if each is a product of the same vector with a weight of its own."""
    split = before_reshapes(values[0]).producer()
    if split and kind(split) == "Split" and tuple(map(before_reshapes, values)) == tuple(split.outputs):
        together = operand(split, 0)  # they are packed already
        return build.reshape(together, (1, size(together))) if size(together) == dims(together)[-1] else None
    found = [projection for value in values if (projection := _as_projection(value)) is not None]
    if len(found) < len(values) or len({projection.source for projection in found}) > 1:
        return None
    source, element = found[0].source, dtype(values[0])
    weight = build.weight(_side_by_side([projection.weight for projection in found]), f"{found[0].name}.packed")
    shape = (1, dims(weight)[1])
    result = build.typed(build.op("MatMul", build.reshape(source, (1, size(source))), weight), element, shape)
    if all(projection.bias is None for projection in found):
        return result
    biases = [
        np.zeros(size(v), element.numpy()) if p.bias is None else p.bias for v, p in zip(values, found, strict=True)
    ]
    return build.typed(build.op("Add", result, np.concatenate(biases)), element, shape)


def packed_parts(values: Sequence[ir.Value]) -> dict[ir.Value, ir.Value]:
    """Each of the values with its part of their packed product, or nothing if they cannot be packed."""
    if (together := packed(values)) is None:
        return {}
    parts = build.multi_op("Split", len(values), together, [size(value) for value in values], axis=1)
    return {
        value: build.reshape(build.typed(part, dtype(value), (1, size(value))), dims(value))
        for value, part in zip(values, parts, strict=True)
    }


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


def _side_by_side(tensors: Sequence[ir.TensorProtocol]) -> Derived:
    widths = [shape_of(tensor)[1] for tensor in tensors]
    rows = max(1, BLOCK_ELEMENTS // sum(widths))

    def make_blocks() -> Iterator[Array]:
        streams = [regrouped(blocks(tensor), rows * width) for tensor, width in zip(tensors, widths, strict=True)]
        for parts in zip(*streams, strict=True):
            yield np.hstack([part.reshape(-1, width) for part, width in zip(parts, widths, strict=True)])

    return Derived(make_blocks, tensors[0].dtype, (shape_of(tensors[0])[0], sum(widths)))
