"""Replace the large products and the token table by operators that read packed weights."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op, replace_node
from onnx_cachefix.graph.nodes import MICROSOFT, kind, operand, read_by, upstream, with_inner_nodes
from onnx_cachefix.graph.paths import reached, readers
from onnx_cachefix.graph.tensors import FLOAT, Array, shape_of
from onnx_cachefix.graph.values import dims
from onnx_cachefix.operators.table import CHOICES
from onnx_cachefix.options import BLOCK_SIZES, Quantization
from onnx_cachefix.run.purposes import Purpose
from onnx_cachefix.step.ops.experts import PACKED_EXPERTS, WrittenExperts
from onnx_cachefix.weights.experts import Routed, packed_stacks
from onnx_cachefix.weights.layout import Matrix, joined, matrices_in, products_in, source_name
from onnx_cachefix.weights.packing import Rounded, compact_matrix, pack, packed_matrix
from onnx_cachefix.weights.rotation import Calibrated, suits_integers, use_integers
from onnx_cachefix.weights.rounding import Grid, block_for
from onnx_cachefix.weights.sensitive import sensitive_matrices

PRODUCT, LOOKUP = f"{MICROSOFT}.MatMulNBits", f"{MICROSOFT}.GatherBlockQuantized"
# The oldest that was tried. It has both operators at both widths.
PACKED_VERSION = "1.25.1"
# From here QMoE takes `accuracy_level` and `weights_prepacked`.
PACKED_EXPERTS_VERSION = "1.32.0"
# Lets a CPU round each block of activations to 8 bits, which is where the speed comes from.
INT8_ARITHMETIC = 4
# A narrower product is a gate or a router: it saves nothing, and its few outputs decide much.
MIN_OUTPUTS = 32
# A warning says so when more than this share of the matrices' bytes stays as it is.
NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class Calibration:
    """What the model fed to its weights."""

    # By the weight's name: the sum of x xᵀ for each group of its inputs, up to a factor.
    moments: Mapping[str, Sequence[Array]]
    # Why there are no moments.
    obstacle: str | None = None
    # By the name of a mixture of experts.
    routed: Mapping[str, Routed] = field(default_factory=dict)
    # By the weight's name: the length of its longest input over that of the median one.
    spikes: Mapping[str, float] = field(default_factory=dict)


def quantise(
    outputs: Sequence[ir.Value],
    quantization: Quantization,
    calibration: Calibration,
    block_size: int | None = None,
    vocabulary: int | None = None,
    mixtures: Sequence[WrittenExperts] = (),
    *,
    is_decoder: bool = True,
) -> list[str]:
    """Rewrite the nodes, whose products are plain, and return warnings. Weights are rounded as they are written.

    `vocabulary` is the length of the token table, for a model that has no output projection to show it.
    """
    nodes, bits, in_integers = upstream(outputs), quantization.bits, quantization is Quantization.W8A8
    before, routers = _matrices(nodes), _routers(nodes)
    heads = [vocabulary] if vocabulary else [dims(product.weight)[1] for product in products_in(nodes)][-1:]
    every = list(with_inner_nodes(nodes))
    inner = (node for node in every if node.graph and kind(node) == "MatMul" and node.inputs[1] in before)
    matrices = matrices_in([*nodes, *inner])
    known = {node for matrix in matrices for node in (*matrix.products, *matrix.lookups)}
    # Rounding such a weight for some of its readers would only add a copy.
    read_otherwise = {value.name for node in every if node not in known for value in filter(None, node.inputs)}
    suitable: list[tuple[Matrix, int]] = []
    for matrix in matrices:
        inputs, width = shape_of(matrix.tensor)
        # A table of another length than the output projection's is read by position.
        is_used = (matrix.products or width in heads) and source_name(matrix.name) not in read_otherwise
        block = block_for(inputs, block_size)
        if is_used and block and width >= MIN_OUTPUTS and routers.isdisjoint(matrix.products):
            suitable.append((matrix, block))
    sensitive = sensitive_matrices([each for each, _ in suitable], nodes, calibration.spikes) if is_decoder else []
    obstacles: list[str] = []
    siblings: dict[tuple[Grid, Hashable], list[Matrix]] = defaultdict(list)
    for matrix, block in suitable:
        if matrix.products and source_name(matrix.name) not in calibration.moments:
            obstacles.append(calibration.obstacle or f"the sampled tokens did not reach '{matrix.name}'")
        grid = Grid(8 if matrix.name in sensitive else bits, matrix.tensor.dtype, block)
        # One product for several saves a single token a call, and costs an encoder's many tokens a copy.
        may_join = is_decoder and not matrix.lookups and not any(node.graph for node in matrix.products)
        sources = tuple(operand(node, 0) for node in matrix.products)
        siblings[grid, sources if may_join else id(matrix)].append(matrix)
    for_integers: list[Calibrated] = []
    for (grid, _), group in siblings.items():
        # Matrices that lie side by side share their input.
        matrix, moments = joined(group), calibration.moments.get(source_name(group[0].name))
        # The others are stored as under int8.
        if in_integers and suits_integers(matrix):
            for_integers.append((matrix, moments))
        else:
            # On AVX2, zero points slow the product of a single token, but not that of several.
            _replace(matrix, moments, grid, wants_zero_points=not (is_decoder and matrix.products))
    use_integers(for_integers)
    # Each graph of a pair has written the same mixture.
    for name, mixture in {written.name: written.mixture for written in mixtures}.items():
        routed = calibration.routed.get(name)
        if stacks := packed_stacks(mixture, routed, bits, block_size):
            for written in (written for written in mixtures if written.name == name):
                build.replace(written.result, written.write(replace(written.mixture, stacks=stacks)))
            if routed is None:
                why = calibration.obstacle or f"the sampled tokens did not reach '{name}'"
                obstacles += [why] * sum(stack.shape[0] for stack in stacks)

    rule = (
        f"--quantize takes the token table and float matrices with a multiple of {BLOCK_SIZES[0]} inputs, but no router"
    )
    total, kept = sum(before.values()), sum(before.get(value, 0) for value in _matrices(upstream(outputs)))
    if kept == total:
        raise UnfixableError(f"No weight can be quantised: {rule}. Drop --quantize.")
    warnings = []
    if obstacles:
        warnings.append(f"{len(obstacles)} matrices were rounded plainly, which loses more: {obstacles[0]}")
    if kept > NOTABLE_SHARE * total:
        warnings.append(f"{kept / total:.0%} of the weights stay as they are: {rule}")
    return warnings


def quantise_member(
    purpose: Purpose,
    outputs: Sequence[ir.Value],
    quantization: Quantization,
    calibration: Calibration,
    block_size: int | None,
    vocabulary: int | None = None,
) -> list[str]:
    """Quantise a graph beside the decoder, which may have nothing to round. Returns warnings that name it."""
    try:
        warnings = quantise(outputs, quantization, calibration, block_size, vocabulary, is_decoder=False)
    except UnfixableError:
        warnings = ["no weight suits --quantize"]
    return [f"in the {purpose.noun}, {warning}" for warning in warnings]


def needed_version(outputs: Sequence[ir.Value]) -> str:
    """Return the oldest onnxruntime that has the packed operators before `outputs`."""
    return PACKED_EXPERTS_VERSION if PACKED_EXPERTS in map(kind, upstream(outputs)) else PACKED_VERSION


def _matrices(nodes: Sequence[ir.Node]) -> dict[ir.Value, int]:
    """Return each constant of two or more axes that the nodes read, with its bytes."""
    tensors = {value: value.const_value for value in read_by(nodes) if value.const_value is not None}
    return {value: tensor.nbytes for value, tensor in tensors.items() if len(tensor.shape) > 1}


def _routers(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Return the last products before each choice that the model goes on to compute with."""
    products = {product.node.outputs[0] for product in products_in(nodes)}
    routers = set()
    for node in (node for node in nodes if kind(node) in CHOICES):
        if not products.isdisjoint(reached(nodes, node.outputs)):
            scores = {operand(node, 0), *readers(upstream([operand(node, 0)], products))}
            routers |= {producer for value in scores & products if (producer := value.producer())}
    return routers


def computed_scales(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """Return the packed products' scales that are computed on loading. Their type is the weights' own."""
    scales = (operand(node, 2) for node in nodes if kind(node) == PRODUCT)
    return [value for value in scales if value.const_value is None]


def _replace(matrix: Matrix, moments: Sequence[Array] | None, grid: Grid, *, wants_zero_points: bool) -> None:
    inputs, outputs = shape_of(matrix.tensor)
    # At 8 bits zero points gain nothing. WebGPU's lookup refuses a row of them that ends in half a byte.
    may_be_compact = grid.bits == 4 and not (matrix.lookups and inputs // grid.block % 2)
    arguments = matrix.name, matrix.tensor, moments
    compact = may_be_compact and compact_matrix(*arguments, replace(grid, has_zero_points=wants_zero_points))
    packed = compact or packed_matrix(*arguments, grid)
    weights = [packed.levels, packed.scales, *filter(None, [packed.zero_points])]
    form = {"K": inputs, "N": outputs, "accuracy_level": INT8_ARITHMETIC, "bits": grid.bits, "block_size": grid.block}
    replacements = {node: op(PRODUCT, operand(node, 0), *weights, **form) for node in matrix.products}
    for node in matrix.lookups:
        ids = operand(node, 1)
        replacements[node] = _known_ids_only(_lookup(packed, ids, grid), ids, outputs, grid.element)
    for node, result in replacements.items():
        replace_node(node, result)


def _lookup(packed: Rounded, ids: ir.Value, grid: Grid) -> ir.Value:
    """Return the table's rows. What is computed from constants here is computed once, on loading."""
    scales, zero_points = packed.scales, packed.zero_points
    (outputs, blocks), block, per_byte = dims(scales), grid.block, 8 // grid.bits
    if blocks % per_byte:  # each block is read as two, so that the zero points fill their bytes
        column = op("Unsqueeze", scales, [2])
        scales, blocks, block = op("Reshape", op("Concat", column, column, axis=2), [0, -1]), 2 * blocks, block // 2
    if zero_points is None:  # the middle level is the default, but CUDA long took 0 for it
        middle = build.literal(pack(np.full(per_byte, grid.half, np.uint8), grid.bits))
        zero_points = op("Expand", middle, [outputs, blocks // per_byte])
    form = {"gather_axis": 0, "quantize_axis": 1, "bits": grid.bits, "block_size": block}
    return op(LOOKUP, op("Reshape", packed.levels, [outputs, -1]), ids, scales, zero_points, **form)


def _known_ids_only(found: ir.Value, ids: ir.Value, vocabulary: int, element: ir.DataType) -> ir.Value:
    """Return the looked-up rows, or fail for an id that the table lacks, which the packed lookup takes in silence.

    A plain Gather of ones fails there on a CPU. On CUDA it gives 0, and the quotient is no number.
    """
    ones = build.typed(op("Expand", build.literal(1, FLOAT), [vocabulary, 1]), FLOAT, None)
    return op("Div", found, op("Gather", build.cast(ones, element), ids))
