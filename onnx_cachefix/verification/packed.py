"""Read the matrices of `--quantize int4` and `int8`, and find the source's weights among them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.cores import on_cores
from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, upstream, with_inner_nodes
from onnx_cachefix.graph.paths import before_casts, before_reshapes, largest_constant
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.stripes import Cut, in_stripes
from onnx_cachefix.graph.tensors import (
    BLOCK_ELEMENTS,
    FLOAT,
    FLOATS,
    Array,
    Derived,
    load,
    rows_of,
    shape_of,
)
from onnx_cachefix.graph.values import Dims
from onnx_cachefix.options import BLOCK_SIZES
from onnx_cachefix.step.ops.experts import PACKED_EXPERTS
from onnx_cachefix.weights.packing import BYTE, SIGNED_BYTE, unpack, unpack_transposed
from onnx_cachefix.weights.quantise import LOOKUP, PRODUCT
from onnx_cachefix.weights.rounding import Grid

# Of a block's largest weight: --dtype float16 rounds it once before --quantize does.
CONVERSION_ERROR = 2**-10


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix of the fixed file, or a stack, whose experts' outputs are numbered as those of one matrix."""

    name: str
    levels: ir.TensorProtocol
    scales: ir.TensorProtocol
    grid: Grid
    zero_points: ir.TensorProtocol | None = None

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        *outputs, blocks = shape_of(self.scales)
        return math.prod(outputs), blocks * self.grid.block

    @property
    def experts(self) -> int | None:
        return shape_of(self.scales)[0] if len(self.scales.shape) == 3 else None

    def reader(self, axis: int) -> Callable[[Array | slice, Array], None]:
        """Return a function that fills an array with some outputs' first levels, counted from the zero points.

        The inputs lie along `axis`.
        """
        grid, rows = self.grid, load(self.levels).reshape(self.shape[0], -1)
        zero_points = None if self.zero_points is None else load(self.zero_points)

        def read(outputs: Array | slice, levels: Array) -> None:
            own = rows[outputs, : levels.shape[axis] * grid.bits // 8]
            if axis:
                levels[...] = unpack(own, grid)
            else:
                unpack_transposed(own, grid, levels)
            if zero_points is not None:
                by_block = unpack(zero_points[outputs], grid)[:, : levels.shape[axis] // grid.block]
                levels -= np.repeat(by_block if axis else by_block.T, grid.block, axis)

        return read

    @cached_property
    def first_block(self) -> Array:
        """The weights of the first inputs, as [inputs, outputs]."""
        scales = load(self.scales).reshape(self.shape[0], -1)
        levels = np.empty((self.grid.block, self.shape[0]), np.int8)
        self.reader(axis=0)(np.s_[:], levels)
        return levels * scales[:, 0].astype(np.float32)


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

    @cached_property
    def _constants(self) -> list[ir.Value]:
        return [build.weight(each) for each in self.tensors()]

    def value(self) -> ir.Value:
        """Return the weights in float32, computed where they are used: they would not all fit in memory."""
        levels, scales = self._constants
        shape = *self.outputs.shape[:-1], *self._matrix_shape
        product = build.op("Mul", build.cast(levels, FLOAT), scales)
        return build.typed(build.op("Reshape", product, shape), FLOAT, shape)

    def product(self, x: ir.Value) -> ir.Value:
        """Return `x` times the weights of a matrix that lies as [inputs, outputs]."""
        levels, scales = self._constants
        inputs, outputs = self._matrix_shape

        def times(cut: Cut) -> ir.Value:
            weights = build.op("Mul", build.cast(cut(levels, -1), FLOAT), cut(scales, -1))
            return build.op("MatMul", x, build.op("Reshape", weights, [inputs, -1]))

        return in_stripes(inputs, outputs, times)

    def gathered(self, lookup: ir.Node) -> ir.Value:
        """Return the rows of a table, or the matrices of a stack, that a node takes, without widening the others."""
        levels, scales = (build.op(kind(lookup), each, operand(lookup, 1)) for each in self._constants)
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
        read, matrices = self.packed.reader(self.axis), np.atleast_2d(self.outputs)
        levels = np.empty((len(matrices), *self._matrix_shape), np.int8)
        count = max(1, BLOCK_ELEMENTS // self.packed.shape[1])

        def fill(place: tuple[int, int]) -> None:
            index, part = place[0], np.s_[place[1] : place[1] + count]
            read(matrices[index, part], levels[index, part] if self.axis else levels[index, :, part])

        list(on_cores(fill, itertools.product(range(len(matrices)), range(0, matrices.shape[1], count))))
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
    stored: dict[tuple[ir.Value | int, ...], Packed] = {}
    found = {}
    for node in with_inner_nodes(upstream(model.outputs)):
        bits, block, inputs = attribute(node, "bits", 4), attribute(node, "block_size"), operands(node)
        if kind(node) == LOOKUP and len(inputs) == 4 and kind(inputs[3].producer()) == "Expand":
            # These zero points only spell out the default. With them, each block may be read as two.
            is_halved = kind(inputs[2].producer()) == "Reshape"
            scales = largest_constant(inputs[2]) if is_halved else inputs[2]
            inputs, block = [*inputs[:2], scales], block * (1 + is_halved)
        if kind(node) not in (PRODUCT, LOOKUP) or len(node.inputs) not in (3, 4) or bits not in (4, 8):
            continue
        if block not in BLOCK_SIZES or attribute(node, "K", block) % block:  # other quantisers pad the last block
            continue
        read = inputs[1] if kind(node) == PRODUCT else before_reshapes(inputs[0]), *inputs[2:]
        if packed := _packed(bits, block, *read):
            found[node] = stored.setdefault((bits, *read), packed)
    return found


def _packed(
    bits: int, block: int, levels: ir.Value, scales: ir.Value, zero_points: ir.Value | None = None
) -> Packed | None:
    """Return the matrix that these operands are, if they have a form of --quantize."""

    def holds_bytes(value: ir.Value, *shape: int) -> bool:
        return value.const_value is not None and value.dtype == BYTE and shape_of(value.const_value) == shape

    numbers = scales.const_value or _multiplied(scales)
    if numbers is None or len(numbers.shape) != 2 or numbers.dtype not in FLOATS:
        return None
    outputs, blocks = shape_of(numbers)
    if levels.const_value is None or not holds_bytes(levels, outputs, blocks, block * bits // 8):
        return None
    if zero_points is not None and not (bits == 4 and holds_bytes(zero_points, outputs, -(-blocks // 2))):
        return None
    grid = Grid(bits, numbers.dtype, block)
    return Packed(str(levels.name), levels.const_value, numbers, grid, zero_points.const_value if zero_points else None)


def _multiplied(scales: ir.Value) -> ir.TensorProtocol | None:
    """Return the scales that are computed from a byte for each block and a float for each output, if they are."""
    product, last = before_casts(scales).producer(), scales.producer()
    if product is None or last is None or kind(product) != "Mul":
        return None
    counts, units = (before_casts(value).const_value for value in operands(product))
    if counts is None or units is None or counts.dtype not in (BYTE, SIGNED_BYTE):
        return None
    if shape_of(units) != (*shape_of(counts)[:1], 1):
        return None
    element = ir.DataType(attribute(last, "to", FLOAT))

    def multiply() -> Iterator[Array]:
        yield (load(counts) * load(units).astype(np.float32)).astype(element.numpy())

    return Derived(multiply, element, shape_of(counts))


def unpack_products(model: Model) -> None:
    """Turn the packed products into MatMuls. On weights that are streamed, those are several times faster."""
    for node, packed in packed_matrices(model).items():
        if kind(node) == PRODUCT and node.graph is None:
            weights = PackedSlice(packed, np.arange(packed.shape[0]), axis=0)
            build.replace(node.outputs[0], weights.product(operand(node, 0)))


def packed_matches(tensor: ir.TensorProtocol, packed: Sequence[Packed]) -> dict[PackedSlice, float]:
    """Return each slice that is a rounding of the tensor, with its squared error."""
    return {part: error for part in _candidates(tensor, packed) if (error := _error(tensor, part)) is not None}


def _limit(blocks: Array, axis: int, grid: Grid) -> Array:
    """Return how far the weights of the source's blocks may have moved."""
    largest = np.abs(blocks).max(axis=axis, keepdims=True)
    limit: Array = grid.step(largest) + CONVERSION_ERROR * largest
    return limit


def _candidates(tensor: ir.TensorProtocol, packed: Sequence[Packed]) -> Iterator[PackedSlice]:
    """Yield the parts whose first corner looks like the tensor's."""
    *experts, height, width = shape_of(tensor)
    corner = next(rows_of(tensor, min(height, max(BLOCK_SIZES))))[:, : max(BLOCK_SIZES)].astype(np.float32)
    for axis, (weights, inputs, outputs) in enumerate([(corner.T, height, width), (corner, width, height)]):
        fitting = [each for each in packed if each.shape[1] == inputs]
        limits = {grid: _limit(weights[:, : grid.block], 1, grid) for grid in {each.grid for each in fitting}}
        for each in fitting:
            limit = limits[each.grid]
            for starts, offsets in _placements(each, experts, outputs):
                for column in range(each.grid.block):
                    row = column % len(weights)
                    gaps = each.first_block[column, offsets.flat[row] :].take(starts) - weights[row, column]
                    if not (starts := starts[np.abs(gaps) <= limit[row]]).size:
                        break
                yield from (PackedSlice(each, start + offsets, axis) for start in starts)


def _placements(packed: Packed, experts: Sequence[int], outputs: int) -> Iterator[tuple[Array, Array]]:
    """Yield the rows at which a weight could begin, and where its outputs would lie from there."""
    own = np.arange(outputs)
    if packed.experts is None:
        yield np.arange(0 if experts else packed.shape[0] - outputs + 1), own
        return
    width = packed.shape[0] // packed.experts
    # A stack may hold each gate beside its linear part, wherever the source has the two.
    orders = [2 * own, 2 * own + 1] if width == 2 * outputs else [own] if width == outputs else []
    if width == outputs and outputs % 2 == 0:
        by_halves = own.reshape(-1, 2).T.ravel()
        orders += [own ^ 1, by_halves, by_halves ^ 1]
    starts = np.arange(packed.experts) * width
    for order in orders:
        if not experts:
            yield starts, order
        elif experts[0] == packed.experts:
            yield starts[:1], starts[:, None] + order


def _error(tensor: ir.TensorProtocol, part: PackedSlice) -> float | None:
    """Return the squared error of the part as a rounding of the tensor, or None if a weight has moved too far."""
    shapes = [(-1, *shape_of(each)[-2:]) for each in part.tensors()]
    levels, scales = part.levels().reshape(shapes[0]), part.scales().reshape(shapes[1])
    count, total = max(1, BLOCK_ELEMENTS // 8 // levels[0].size), 0.0

    def error_in(piece: tuple[int, Array]) -> float | None:
        index, rows = piece
        at = np.s_[index * count : (index + 1) * count]
        exact = rows.astype(np.float32).reshape(levels[at].shape)
        gaps = levels[at].astype(np.float32)
        gaps *= scales[at]
        np.abs(np.subtract(gaps, exact, out=gaps), out=gaps)
        is_near = (gaps <= _limit(exact, part.axis + 1, part.packed.grid)).all()
        return float(np.einsum("ijk,ijk->", gaps, gaps)) if is_near else None

    for error in on_cores(error_in, enumerate(rows_of(tensor, count if part.axis else count * part.packed.grid.block))):
        if error is None:
            return None
        total += error
    return total
