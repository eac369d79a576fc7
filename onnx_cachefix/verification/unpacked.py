"""Read the packed matrices of a fixed file back, without onnxruntime's operators for them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_cachefix.files.read import Model
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, upstream, with_inner_nodes
from onnx_cachefix.graph.paths import before_reshapes, largest_constant
from onnx_cachefix.graph.tensors import BLOCK_ELEMENTS, FLOAT, FLOATS, Array, Derived, load, shape_of
from onnx_cachefix.graph.transposed import copy_transposed
from onnx_cachefix.graph.values import Dims
from onnx_cachefix.ops.experts import PACKED_EXPERTS
from onnx_cachefix.options import BLOCK_SIZES
from onnx_cachefix.weights.packed import unpack
from onnx_cachefix.weights.quantise import LOOKUP, PRODUCT
from onnx_cachefix.weights.rounding import Grid


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix of the fixed file, or a stack, whose experts' outputs are numbered as those of one matrix."""

    name: str
    levels: ir.TensorProtocol
    scales: ir.TensorProtocol
    grid: Grid

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        *outputs, blocks = shape_of(self.scales)
        return math.prod(outputs), blocks * self.grid.block

    @property
    def experts(self) -> int | None:
        return shape_of(self.scales)[0] if len(self.scales.shape) == 3 else None

    def rows(self) -> tuple[Array, Array]:
        """Return the bytes and the scales, with a row for each output."""
        return load(self.levels).reshape(self.shape[0], -1), load(self.scales).reshape(self.shape[0], -1)

    @cached_property
    def first_block(self) -> Array:
        """Each output's weights for the first inputs."""
        levels, scales = self.rows()
        first = unpack(levels[:, : self.grid.block * self.grid.bits // 8], self.grid)
        weights: Array = first * scales[:, :1].astype(np.float32)
        return weights


@dataclass(frozen=True, eq=False)
class PackedSlice:
    """Some outputs of a packed matrix. They lie as [outputs, inputs] if `axis` is 1, and else the other way."""

    packed: Packed
    # Their numbers: [outputs] for a matrix, and [experts, outputs] for a stack.
    outputs: Array
    axis: int

    @property
    def _matrix_shape(self) -> Dims:
        return (self.packed.shape[1], self.outputs.shape[-1])[:: -1 if self.axis else 1]

    def value(self) -> ir.Value:
        """Return the weights in float32, computed where they are used: they would not all fit in memory."""
        levels, scales = map(build.weight, self.tensors())
        shape = *self.outputs.shape[:-1], *self._matrix_shape
        product = build.op("Mul", build.cast(levels, FLOAT), scales)
        return build.typed(build.op("Reshape", product, shape), FLOAT, shape)

    def gathered(self, lookup: ir.Node) -> ir.Value:
        """Return the rows of a table, or the matrices of a stack, that a node takes, without widening the others."""
        levels, scales = (build.op(kind(lookup), build.weight(each), operand(lookup, 1)) for each in self.tensors())
        product = build.op("Mul", build.cast(levels, FLOAT), scales)
        taken = self._matrix_shape[-self.outputs.ndim :]
        shape = build.op("Concat", build.op("Shape", product, end=-1 - len(taken)), taken, axis=0)
        return build.typed(build.op("Reshape", product, shape), FLOAT, None)

    def tensors(self) -> tuple[Derived, Derived]:
        """Return the levels, with the axis of inputs split into blocks, and the scales that broadcast over them."""
        (*experts, count), block = self.outputs.shape, self.packed.grid.block
        blocks = self.packed.shape[1] // block
        shapes = [(*experts, count, blocks, n) if self.axis else (*experts, blocks, n, count) for n in (block, 1)]
        return (
            Derived(lambda: iter([self.levels()]), ir.DataType.INT8, shapes[0]),
            Derived(lambda: iter([self.scales()]), FLOAT, shapes[1]),
        )

    def levels(self) -> Array:
        (rows, _), matrices = self.packed.rows(), np.atleast_2d(self.outputs)
        levels = np.empty((len(matrices), *self._matrix_shape), np.int8)
        count = max(1, BLOCK_ELEMENTS // self.packed.shape[1])
        for matrix, outputs in zip(levels, matrices, strict=True):
            for part in (np.s_[start : start + count] for start in range(0, len(outputs), count)):
                if self.axis:
                    matrix[part] = unpack(rows[outputs[part]], self.packed.grid)
                else:
                    copy_transposed(unpack(rows[outputs[part]], self.packed.grid), matrix[:, part])
        return levels

    def scales(self) -> Array:
        scales = load(self.packed.scales).reshape(self.packed.shape[0], -1)[self.outputs]
        return np.ascontiguousarray(scales if self.axis else scales.swapaxes(-1, -2), np.float32)


def packed_stacks(model: Model) -> list[Packed]:
    """Return each stack that QMoE reads in the form of --quantize, or that a packed product takes its matrix from."""
    found = {}
    for node in with_inner_nodes(upstream(model.outputs)):
        if kind(node) == PACKED_EXPERTS and not any(node.inputs[8:]):
            bits, pairs = attribute(node, "expert_weight_bits", 4), [node.inputs[2:4], node.inputs[5:7]]
        elif kind(node) == PRODUCT and len(node.inputs) == 3:
            lookups = (before_reshapes(operand(node, index)).producer() for index in (1, 2))
            bits, pairs = (
                attribute(node, "bits", 4),
                [[n.inputs[0] if n and kind(n) == "Gather" else None for n in lookups]],
            )
        else:
            continue
        block = attribute(node, "block_size")
        for pair in pairs if bits in (4, 8) and block in BLOCK_SIZES else ():
            levels, scales = (each.const_value if each else None for each in pair)
            if levels is None or scales is None or len(scales.shape) != 3 or scales.dtype not in FLOATS:
                continue
            *outputs, blocks = shape_of(scales)
            if levels.dtype == ir.DataType.UINT8 and shape_of(levels) == (*outputs, blocks * block * bits // 8):
                found[pair[0]] = Packed(str(pair[0] and pair[0].name), levels, scales, Grid(bits, scales.dtype, block))
    return list(found.values())


def packed_matrices(model: Model) -> dict[ir.Node, Packed]:
    """Return the matrix of each node that reads one in the form of --quantize."""
    stored: dict[tuple[ir.Value, ir.Value], Packed] = {}
    found = {}
    for node in with_inner_nodes(upstream(model.outputs)):
        bits, block, inputs = attribute(node, "bits", 4), attribute(node, "block_size"), operands(node)
        if kind(node) == LOOKUP and len(inputs) == 4 and kind(inputs[3].producer()) == "Expand":
            # Our own zero points only spell out the default. With them, each block may be read as two.
            is_halved = inputs[2].const_value is None
            inputs, block = [*inputs[:2], largest_constant(inputs[2])], block * (1 + is_halved)
        if kind(node) not in (PRODUCT, LOOKUP) or len(inputs) != 3 or bits not in (4, 8):
            continue
        if block not in BLOCK_SIZES or attribute(node, "K", block) % block:  # other quantisers pad the last block
            continue
        value = inputs[1] if kind(node) == PRODUCT else before_reshapes(inputs[0])
        levels, scales = value.const_value, inputs[2].const_value
        if levels is None or scales is None or len(scales.shape) != 2 or scales.dtype not in FLOATS:
            continue
        if levels.dtype == ir.DataType.UINT8 and shape_of(levels) == (*shape_of(scales), block * bits // 8):
            packed = Packed(str(value.name), levels, scales, Grid(bits, scales.dtype, block))
            found[node] = stored.setdefault((value, inputs[2]), packed)
    return found


def unpack_products(model: Model) -> None:
    """Turn the packed products into MatMuls. On weights that are streamed, those are several times faster."""
    for node, packed in packed_matrices(model).items():
        if kind(node) == PRODUCT and node.graph is None:
            weights = PackedSlice(packed, np.arange(packed.shape[0]), axis=0).value()
            build.replace(node.outputs[0], build.op("MatMul", operand(node, 0), weights))
