"""Multiply by a large weight a stripe of its outputs at a time, where each call has to widen it.

A stripe is still in the CPU's cache when the product reads it, and the widened weight is never held whole.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import MICROSOFT, attribute, kind, operand, optional
from onnx_cachefix.graph.tensors import HALF, shape_of
from onnx_cachefix.graph.values import dims

STRIPE_ELEMENTS = 1 << 21
# A stripe has a multiple of this many outputs. With fewer, onnxruntime would add up each in another order.
STRIPE_UNIT = 256
# Returns the outputs that a stripe has of a value, given the axis along which they lie.
Cut = Callable[[ir.Value, int], ir.Value]


def stripes(inputs: int, outputs: int) -> list[range]:
    """Return the outputs of each stripe of a matrix. The last takes the rest."""
    width = max(1, STRIPE_ELEMENTS // max(1, inputs) // STRIPE_UNIT) * STRIPE_UNIT
    return [range(*ends) for ends in pairwise([0, *range(width, outputs - width + 1, width), outputs])]


def in_stripes(inputs: int, outputs: int, product: Callable[[Cut], ir.Value]) -> ir.Value:
    """Return a product with a matrix of this size, from a function that makes it for one stripe."""
    if len(parts := stripes(inputs, outputs)) == 1:
        return product(lambda value, _: value)

    return build.op("Concat", *(product(partial(_cut, part)) for part in parts), axis=-1)


def _cut(part: range, value: ir.Value, axis: int) -> ir.Value:
    tensor = value.const_value
    if axis or not isinstance(tensor, ir.ExternalTensor):
        return build.op("Slice", value, [part.start], [part.stop], [axis])
    # These lie together in their file, so nothing has to copy them.
    height, *rest = shape_of(tensor)
    offset, shape = (tensor.offset or 0) + tensor.nbytes // height * part.start, ir.Shape([len(part), *rest])
    return build.weight(ir.ExternalTensor(tensor.location, offset, None, tensor.dtype, shape=shape, name=tensor.name))


def striped_half_product(
    node: ir.Node, transposed: Mapping[ir.Value, ir.Value]
) -> tuple[ir.Value, dict[ir.Value, ir.Value]] | None:
    """Return new nodes for a product with a large half-precision matrix, and what each of their operands stands for.

    `transposed` has the weight behind each transpose. The node and its operands stay as they are.
    """
    is_plain_gemm = kind(node) == "Gemm" and optional(node, 2) is None
    if kind(node) != "MatMul" and not is_plain_gemm:
        return None
    flipped = transposed.get(operand(node, 1))
    left, right = operand(node, 0), flipped or operand(node, 1)
    if right.const_value is None or right.const_value.dtype not in HALF or len(dims(right)) != 2 or left is right:
        return None
    axis = 0 if flipped or attribute(node, "transB") else 1
    inputs, outputs = dims(right)[1 - axis], dims(right)[axis]
    if left.const_value is not None or len(stripes(inputs, outputs)) == 1:
        return None
    x, weight = ir.Value(), build.twin(right)

    def product(cut: Cut) -> ir.Value:
        if flipped:
            return build.op(f"{MICROSOFT}.FusedMatMul", x, cut(weight, axis), transB=1)
        return build.like(node, x, cut(weight, axis))[0]

    return in_stripes(inputs, outputs, product), {x: left, weight: right}
