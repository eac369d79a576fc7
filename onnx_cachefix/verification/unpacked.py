"""Read the packed matrices of a fixed file back, without onnxruntime's operators for them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_cachefix.files.read import Model
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, before_reshapes, kind, operand, operands, upstream
from onnx_cachefix.graph.tensors import BLOCK_ELEMENTS, FLOATS, Array, Derived, load, shape_of
from onnx_cachefix.weights.packed import unpack
from onnx_cachefix.weights.quantise import LOOKUP, PRODUCT
from onnx_cachefix.weights.rounding import BLOCK, Grid
from onnx_cachefix.weights.transposed import copy_transposed


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix of the fixed file."""

    name: str
    levels: ir.TensorProtocol
    scales: ir.TensorProtocol
    grid: Grid

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        outputs, blocks = shape_of(self.scales)
        return outputs, blocks * BLOCK

    @cached_property
    def first_block(self) -> Array:
        """Each output's weights for the first inputs."""
        weights: Array = unpack(load(self.levels)[:, 0], self.grid) * load(self.scales)[:, :1].astype(np.float32)
        return weights


@dataclass(frozen=True)
class Part:
    """Some outputs of a packed matrix. They lie as [outputs, inputs] if `axis` is 1, and else the other way."""

    packed: Packed
    outputs: range
    axis: int

    def value(self) -> ir.Value:
        """Return the weights in float32, computed where they are used: they would not all fit in memory."""
        levels, scales = map(build.weight, self.tensors())
        shape = (self.packed.shape[1], len(self.outputs))[:: -1 if self.axis else 1]
        product = build.op("Mul", build.cast(levels, ir.DataType.FLOAT), scales)
        return build.typed(build.op("Reshape", product, shape), ir.DataType.FLOAT, shape)

    def rows(self, indices: ir.Value) -> ir.Value:
        """Return the rows of a table at `indices`, without widening the others."""
        levels, scales = (build.op("Gather", build.weight(each), indices) for each in self.tensors())
        product = build.op("Mul", build.cast(levels, ir.DataType.FLOAT), scales)
        shape = build.op("Concat", build.op("Shape", indices), [self.packed.shape[1]], axis=0)
        return build.typed(build.op("Reshape", product, shape), ir.DataType.FLOAT, None)

    def tensors(self) -> tuple[Derived, Derived]:
        """Return the levels, with the axis of inputs split into blocks, and the scales that broadcast over them."""
        count, blocks = len(self.outputs), self.packed.shape[1] // BLOCK
        shapes = [(count, blocks, n) if self.axis else (blocks, n, count) for n in (BLOCK, 1)]
        return (
            Derived(lambda: iter([self.levels()]), ir.DataType.INT8, shapes[0]),
            Derived(lambda: iter([self.scales()]), ir.DataType.FLOAT, shapes[1]),
        )

    def levels(self) -> Array:
        rows = load(self.packed.levels)[self.outputs.start : self.outputs.stop].reshape(len(self.outputs), -1)
        shape = len(rows), self.packed.shape[1]
        levels, count = np.empty(shape if self.axis else shape[::-1], np.int8), max(1, BLOCK_ELEMENTS // shape[1])
        for part in (np.s_[start : start + count] for start in range(0, len(rows), count)):
            if self.axis:
                levels[part] = unpack(rows[part], self.packed.grid)
            else:
                copy_transposed(unpack(rows[part], self.packed.grid), levels[:, part])
        return levels

    def scales(self) -> Array:
        scales = load(self.packed.scales)[self.outputs.start : self.outputs.stop]
        return np.ascontiguousarray(scales if self.axis else scales.T, np.float32)


def packed_matrices(model: Model) -> dict[ir.Node, Packed]:
    """Return the matrix of each node that reads one in the form of --quantize."""
    stored: dict[tuple[ir.Value, ir.Value], Packed] = {}
    found = {}
    for node in upstream(model.outputs):
        bits, inputs = attribute(node, "bits", 4), operands(node)
        if kind(node) not in (PRODUCT, LOOKUP) or len(inputs) != 3 or bits not in (4, 8):
            continue
        if attribute(node, "K", BLOCK) % BLOCK:  # other quantisers pad the last block
            continue
        value = inputs[1] if kind(node) == PRODUCT else before_reshapes(inputs[0])
        levels, scales = value.const_value, inputs[2].const_value
        if levels is None or scales is None or len(scales.shape) != 2 or scales.dtype not in FLOATS:
            continue
        if levels.dtype == ir.DataType.UINT8 and shape_of(levels) == (*shape_of(scales), BLOCK * bits // 8):
            packed = Packed(str(value.name), levels, scales, Grid(bits, scales.dtype))
            found[node] = stored.setdefault((value, inputs[2]), packed)
    return found


def unpack_products(model: Model) -> None:
    """Turn the packed products into MatMuls. On weights that are streamed, those are several times faster."""
    for node, packed in packed_matrices(model).items():
        if kind(node) == PRODUCT:
            weights = Part(packed, range(packed.shape[0]), axis=0).value()
            build.replace(node.outputs[0], build.op("MatMul", operand(node, 0), weights))
