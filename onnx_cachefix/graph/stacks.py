"""Stacks of matrices, read one matrix at a time."""

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_cachefix.graph.tensors import Array, Derived, blocks, regrouped, shape_of


def matrices_of(stack: ir.TensorProtocol) -> Iterator[Array]:
    """Yield each matrix in turn."""
    shape = shape_of(stack)[1:]
    for block in regrouped(blocks(stack, math.prod(shape)), math.prod(shape)):
        yield block.reshape(shape)


def stacked(tensors: Sequence[ir.TensorProtocol]) -> Derived:
    """Return tensors of one shape and type as a stack, without reading anything yet."""
    shape = len(tensors), *shape_of(tensors[0])
    return Derived(lambda: (block for each in tensors for block in blocks(each)), tensors[0].dtype, shape)
