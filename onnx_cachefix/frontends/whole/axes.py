"""How the axes of a node's inputs line up with those of its result, as the letters of an Einsum do."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_cachefix.graph import operators
from onnx_cachefix.graph.lower import einsum_terms
from onnx_cachefix.graph.nodes import attribute, kind, operand
from onnx_cachefix.graph.paths import permutation
from onnx_cachefix.graph.values import dims, integers, size

# An axis whose elements the node combines or reorders. A product's sums are numbered from SUMMED downwards.
COMBINED, SUMMED = -1, -2
# For each axis of one input, the result's axis that runs along with it, or one of the numbers above.
Term = Sequence[int]
# All their inputs broadcast.
BROADCASTING = operators.ELEMENTWISE | {"Concat", "Dropout"}
# The others only say how these treat their first input.
KEEPING_AXES = frozenset(
    {"Expand", "Tile", "Slice", "Pad", "Trilu", "CumSum", "Conv"}
    | {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
)


def terms(node: ir.Node) -> list[Term]:
    """A term for each input. An operator that is not known here is taken to combine along every axis."""
    known = _leading_terms(node, len(dims(node.outputs[0])))
    rest = node.inputs[len(known) :]
    return [*known, *([] if value is None else [COMBINED] * len(dims(value)) for value in rest)]


def is_known(node: ir.Node) -> bool:
    return bool(_leading_terms(node, len(dims(node.outputs[0]))))


def _leading_terms(node: ir.Node, rank: int) -> list[Term]:
    name = kind(node)
    ranks = [0 if value is None else len(dims(value)) for value in node.inputs]

    def aligned(own: int, *combined: int) -> list[int]:
        along = {axis % own for axis in combined} if own else set()
        return [COMBINED if axis in along else axis + rank - own for axis in range(own)]

    if name in BROADCASTING:
        return [aligned(own) for own in ranks]
    if name in KEEPING_AXES:
        return [aligned(ranks[0])]
    if name in ("InstanceNormalization", "GroupNormalization"):
        return [aligned(rank, *range(1, rank))]
    if name == "Transpose":
        return [[permutation(node).index(axis) for axis in range(rank)]]
    if name in operators.REDUCTIONS or name in operators.ALONG_AXIS:
        return [_without(_axes_of(node, ranks[0]), ranks[0], rank)]
    if name in operators.NORMS:
        return [aligned(rank, *range(attribute(node, "axis", -1) % rank, rank))]
    if name in operators.SKIP_NORMS:
        return [aligned(own, -1) for own in ranks[:2]]
    if name in operators.ON_LAST_AXIS or name == "MatMulInteger":
        return [aligned(rank, -1)]
    if name in ("MatMul", "Gemm", "Einsum"):
        return _product_terms(node, ranks, rank)
    if name in ("GatherElements", "ScatterElements"):
        axis = attribute(node, "axis", 0)
        return [aligned(rank, axis), *([aligned(rank)] if name == "GatherElements" else [aligned(rank, axis)] * 2)]
    return _indexing_terms(node, ranks, rank)


def _axes_of(node: ir.Node, rank: int) -> list[int]:
    if kind(node) in operators.ALONG_AXIS:
        return [attribute(node, "axis", operators.ALONG_AXIS[kind(node)]) % rank]
    every = [] if attribute(node, "noop_with_empty_axes") else list(range(rank))
    return [axis % rank for axis in integers(node, 1) or every]


def _without(axes: Sequence[int], own: int, rank: int) -> Term:
    kept = [axis for axis in range(own) if own == rank or axis not in axes]
    return [COMBINED if axis in axes else kept.index(axis) for axis in range(own)]


def _product_terms(node: ir.Node, ranks: Sequence[int], rank: int) -> list[Term]:
    if kind(node) == "Einsum":
        words, result = einsum_terms(node)
        sums = sorted(set("".join(words)) - set(result))
        return [[result.index(c) if c in result else SUMMED - sums.index(c) for c in word] for word in words]
    if kind(node) == "Gemm":
        left, right = ([0, SUMMED], [SUMMED, 1])
        bias = [list(range(2 - own, 2)) for own in ranks[2:]]
        return [
            left[:: -1 if attribute(node, "transA") else 1],
            right[:: -1 if attribute(node, "transB") else 1],
            *bias,
        ]
    if ranks[1] == 1:
        return [[*range(rank), SUMMED], [SUMMED]]
    if ranks[0] == 1:
        return [[SUMMED], [*range(rank - 1), SUMMED, rank - 1]]
    return [[*range(rank - ranks[0], rank - 1), SUMMED], [*range(rank - ranks[1], rank - 2), SUMMED, rank - 1]]


def _indexing_terms(node: ir.Node, ranks: Sequence[int], rank: int) -> list[Term]:
    name = kind(node)
    if name in operators.GATHERS:
        axis = attribute(node, "axis" if name == "Gather" else "gather_axis", 0) % ranks[0]
        return [[*range(axis), COMBINED, *range(axis + ranks[1], rank)], range(axis, axis + ranks[1])]
    if name == "GatherND":
        shared, depth = attribute(node, "batch_dims", 0), dims(operand(node, 1))[-1]
        return [[*range(shared), *[COMBINED] * depth, *range(ranks[1] - 1, rank)], [*range(ranks[1] - 1), COMBINED]]
    if name == "ScatterND":
        depth = dims(operand(node, 1))[-1]
        untouched = range(depth, rank)
        return [[*[COMBINED] * depth, *untouched], [COMBINED] * ranks[1], [*[COMBINED] * (ranks[1] - 1), *untouched]]
    if name == "OneHot" and size(operand(node, 1)) == 1:
        return [[axis for axis in range(rank) if axis != attribute(node, "axis", -1) % rank]]
    return []
