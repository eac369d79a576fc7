"""Compute products in integers on a CPU, with both sides in 8 bits: `--quantize w8a8`.

A few inputs are far larger than the rest, and would take all of a token's levels. So each input is multiplied by a
factor that evens it out against its weights, as in SmoothQuant (Xiao et al., 2022), and then blocks of inputs are
rotated by a Hadamard matrix, as in QuaRot (Ashkboos et al., 2024). The weights take both inverses.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op, replace_node
from onnx_cachefix.graph.nodes import MICROSOFT, operand, upstream
from onnx_cachefix.graph.tensors import FLOAT, Array, rows_of, shape_of
from onnx_cachefix.graph.values import dims
from onnx_cachefix.operators.ranks import known_ranks
from onnx_cachefix.weights.layout import Matrix
from onnx_cachefix.weights.packing import computed_together, require_finite
from onnx_cachefix.weights.rounding import GROUP, Grid

INTEGER_PRODUCT = f"{MICROSOFT}.MatMulIntegerToFloat"
# On AVX2 two products of a byte and a weight are added in 16 bits, which a weight of 8 bits would overflow.
WEIGHT_GRID = Grid(7, FLOAT)
# A token's inputs are divided by their largest magnitude, and then have this scale and this zero point.
INPUT_SCALE, INPUT_ZERO = np.array(1 / 127, np.float32), np.array(128, np.uint8)
# No input's factor is further from 1. An input with a very large one could hide any error in its weights.
LARGEST_FACTOR = 8

# A matrix with the second moments of each group of its inputs, if they are known.
Calibrated = tuple[Matrix, Sequence[Array] | None]


def hadamard(inputs: int) -> Array:
    """Return the rotation for each block of a multiple of 32 inputs. It is its own inverse."""
    signs = np.ones((1, 1), np.float32)
    while len(signs) < (32 if inputs % 64 else 64):
        signs = np.block([[signs, signs], [signs, -signs]])
    return signs / np.float32(np.sqrt(len(signs)))


def rotated(rows: Array, factors: Array, rotation: Array) -> Array:
    """Return whole blocks of a matrix [inputs, outputs] as they are before rounding. `factors` are those inputs'."""
    blocks = (rows.astype(np.float32) / factors[:, None]).reshape(-1, len(rotation), rows.shape[1])
    result: Array = (rotation @ blocks).reshape(rows.shape)
    return result


def suits_integers(matrix: Matrix) -> bool:
    """Return whether the matrix is in float32 and has products, none of which is in a subgraph."""
    return matrix.tensor.dtype == FLOAT and bool(matrix.products) and not any(node.graph for node in matrix.products)


def use_integers(matrices: Sequence[Calibrated]) -> None:
    """Replace the matrices' products and lookups. Those with one input share the work on it."""
    by_input: dict[ir.Value, list[Calibrated]] = defaultdict(list)
    for matrix, moments in matrices:
        by_input[operand(matrix.products[0], 0)].append((matrix, moments))
    rotation = cache(lambda inputs: build.literal(hadamard(inputs), name="hadamard"))
    ranks = known_ranks(upstream(operand(node, 0) for matrix, _ in matrices for node in matrix.products))
    # The rewriting replaces some of those inputs.
    rank_at = {node: ranks.get(operand(node, 0)) for matrix, _ in matrices for node in matrix.products}
    for siblings in by_input.values():
        numbers = _factors(siblings)
        factors = build.literal(numbers, name=f"{siblings[0][0].name}.factors")
        prepared: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
        for matrix, _ in siblings:
            levels, scales = _rounded(matrix, numbers)
            for node in matrix.products:
                if (source := operand(node, 0)) not in prepared:
                    prepared[source] = _prepare(source, rank_at[node], factors, rotation(len(numbers)))
                inputs, peaks = prepared[source]
                replace_node(node, op(INTEGER_PRODUCT, inputs, levels, peaks, scales, INPUT_ZERO))
            for node in matrix.lookups:
                replace_node(node, _lookup(operand(node, 1), levels, scales, numbers, rotation(len(numbers))))


def _factors(siblings: Sequence[Calibrated]) -> Array:
    """Return the fourth root of each input's weights' mean square over its own."""
    (first, moments), weights = siblings[0], np.float64(0)
    for matrix, _ in siblings:
        weights += np.concatenate([np.square(rows).sum(axis=1) for rows in rows_of(matrix.tensor, GROUP)])
        require_finite(matrix.name, np.asarray(weights))
    inputs = np.concatenate([np.diag(group) for group in moments or [np.zeros(0)]])
    if not (inputs.any() and weights.any()):
        return np.ones(shape_of(first.tensor)[0], np.float32)
    # Either side may have an input that is all zeros.
    factors = ((weights + 1e-6 * weights.mean()) / (inputs + 1e-6 * inputs.mean())) ** 0.25
    bounded: Array = (factors / np.median(factors)).clip(1 / LARGEST_FACTOR, LARGEST_FACTOR).astype(np.float32)
    return bounded


def _rounded(matrix: Matrix, factors: Array) -> list[ir.Value]:
    """Return the levels [inputs, outputs], and for each output its scale times that of the inputs."""
    shape, rotation = shape_of(matrix.tensor), hadamard(len(factors))

    def groups() -> Iterator[Array]:
        for index, rows in enumerate(rows_of(matrix.tensor, GROUP)):
            yield rotated(rows, factors[index * GROUP : (index + 1) * GROUP], rotation)

    def compute() -> tuple[Array, Array]:
        scales = WEIGHT_GRID.step(np.max([np.abs(rows).max(axis=0) for rows in groups()], axis=0))
        return np.vstack([np.rint(rows / scales).astype(np.int8) for rows in groups()]), scales * INPUT_SCALE

    return computed_together(matrix.name, compute, {"levels": (ir.DataType.INT8, shape), "scales": (FLOAT, shape[1:])})


def _rotate(x: ir.Value, rank: int | None, inputs: int, rotation: ir.Value) -> ir.Value:
    """Return `x` with each block of its last axis rotated. A known rank saves a node."""
    block = dims(rotation)[0]
    if rank is None:
        return op("Reshape", op("MatMul", op("Reshape", x, [-1, block]), rotation), op("Shape", x), allowzero=1)
    kept = [0] * (rank - 1)
    return op("Reshape", op("MatMul", op("Reshape", x, [*kept, inputs // block, block]), rotation), [*kept, inputs])


def _prepare(source: ir.Value, rank: int | None, factors: ir.Value, rotation: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return each token's levels, and the largest magnitude that they stand for. No token affects another.

    A token of zeros gets any levels, from 0 / 0, and its products are then multiplied by 0.
    """
    x = _rotate(op("Mul", source, factors), rank, dims(factors)[0], rotation)
    peaks = op("ReduceMax", op("Abs", x), [-1])
    return op("QuantizeLinear", op("Div", x, peaks), INPUT_SCALE, INPUT_ZERO), peaks


def _lookup(ids: ir.Value, levels: ir.Value, scales: ir.Value, factors: Array, rotation: ir.Value) -> ir.Value:
    """Return the rows of a table that is tied to a product: its columns, rotated back."""
    flat = op("Reshape", ids, [-1])
    columns = op("Mul", op("Cast", op("Gather", levels, flat, axis=1), to=FLOAT.value), op("Gather", scales, flat))
    rows = op("Mul", _rotate(op("Transpose", columns, perm=[1, 0]), 2, len(factors), rotation), factors / INPUT_SCALE)
    return op("Reshape", rows, op("Concat", op("Shape", ids), factors.shape, axis=0), allowzero=1)
