"""Replace the large products and the token table by operators that read packed weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import MICROSOFT, downstream, kind, operand, operands, readers, upstream
from onnx_cachefix.graph.tensors import Array, shape_of
from onnx_cachefix.weights.layout import Matrix, matrices_in, products_in, source_name, width_of
from onnx_cachefix.weights.packed import packed_tensors
from onnx_cachefix.weights.rounding import BLOCK, Grid

PRODUCT, LOOKUP = f"{MICROSOFT}.MatMulNBits", f"{MICROSOFT}.GatherBlockQuantized"
# The oldest that was tried. It has both operators at both widths.
PACKED_VERSION = "1.25.1"
# Lets a CPU round each block of activations to 8 bits, which is where the speed comes from.
INT8_ARITHMETIC = 4
# A narrower product is a gate or a router: it saves nothing, and its few outputs decide much.
MIN_OUTPUTS = 32
CHOICES = ("TopK", "ArgMax")
# A warning says so when more than this share of the matrices' bytes stays as it is.
NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class Calibration:
    """What the model fed to its weights."""

    # By the weight's name: the sum of x xᵀ for each group of its inputs, up to a factor.
    moments: Mapping[str, Sequence[Array]]
    # Why there are no moments.
    obstacle: str | None = None


def quantise(outputs: Sequence[ir.Value], bits: int, calibration: Calibration) -> list[str]:
    """Rewrite the nodes, whose products are plain, and return warnings. Weights are rounded as they are written."""
    nodes = upstream(outputs)
    before, routers = _matrix_bytes(nodes), _routers(nodes)
    heads = [width_of(product.node) for product in products_in(nodes)][-1:]
    matrices = matrices_in(nodes)
    known = {node for matrix in matrices for node in (*matrix.products, *matrix.lookups)}
    # Rounding such a weight for some of its readers would only add a copy.
    read_otherwise = {value.name for node in nodes if node not in known for value in operands(node)}
    obstacles = []
    for matrix in matrices:
        inputs, width = shape_of(matrix.tensor)
        # A table of another length than the output projection's is read by position.
        is_used = (matrix.products or width in heads) and source_name(matrix.name) not in read_otherwise
        if is_used and inputs % BLOCK == 0 and width >= MIN_OUTPUTS and routers.isdisjoint(matrix.products):
            # Projections that were packed side by side share their input.
            moments = calibration.moments.get(source_name(matrix.name))
            if matrix.products and moments is None:
                obstacles.append(calibration.obstacle or f"the sampled tokens did not reach '{matrix.name}'")
            _replace(matrix, moments, Grid(bits, matrix.tensor.dtype))

    rule = f"--quantize takes the token table and float matrices with a multiple of {BLOCK} inputs, but no router"
    kept = _matrix_bytes(upstream(outputs), among=set(nodes))
    if kept == before:
        raise UnfixableError(f"No weight can be quantised: {rule}. Drop --quantize.")
    warnings = []
    if obstacles:
        warnings.append(f"{len(obstacles)} matrices were rounded plainly, which loses more: {obstacles[0]}")
    if kept > NOTABLE_SHARE * before:
        warnings.append(f"{kept / before:.0%} of the weights stay as they are: {rule}")
    return warnings


def _matrix_bytes(nodes: Sequence[ir.Node], among: set[ir.Node] | None = None) -> int:
    values = {value for node in nodes if among is None or node in among for value in operands(node)}
    tensors = (value.const_value for value in values if value.const_value is not None)
    return sum(tensor.nbytes for tensor in tensors if len(tensor.shape) > 1)


def _routers(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Return the last products before each choice that the model goes on to compute with."""
    products = {product.node.outputs[0] for product in products_in(nodes)}
    routers = set()
    for node in (node for node in nodes if kind(node) in CHOICES):
        if not products.isdisjoint(downstream(nodes, *node.outputs)):
            scores = {operand(node, 0), *readers(upstream([operand(node, 0)], products))}
            routers |= {producer for value in scores & products if (producer := value.producer())}
    return routers


def _replace(matrix: Matrix, moments: Sequence[Array] | None, grid: Grid) -> None:
    inputs, outputs = shape_of(matrix.tensor)
    tensors = packed_tensors(matrix.name, matrix.tensor, moments, grid)
    levels = build.weight(tensors[0], f"{matrix.name}.levels")
    scales = build.weight(tensors[1], f"{matrix.name}.scales")
    form = {"bits": grid.bits, "block_size": BLOCK}
    replacements = {
        node: build.op(
            PRODUCT, operand(node, 0), levels, scales, K=inputs, N=outputs, accuracy_level=INT8_ARITHMETIC, **form
        )
        for node in matrix.products
    }
    for node in matrix.lookups:
        rows = build.op("Reshape", levels, [outputs, -1])
        replacements[node] = build.op(LOOKUP, rows, operand(node, 1), scales, gather_axis=0, quantize_axis=1, **form)
    for node, result in replacements.items():
        result.name = node.outputs[0].name
        build.replace(node.outputs[0], result)
