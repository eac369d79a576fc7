"""The table of operators. There is no default row: a stage refuses an operator that it would have to guess about."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnx_cachefix.graph.nodes import Opsets, Unsupported, attribute, kind, operand, operands
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.values import is_static
from onnx_cachefix.operators import contraction, expansions, indexing, layout, quantised
from onnx_cachefix.operators.axes import AxisMap, Use, relate, unrelated
from onnx_cachefix.operators.contraction import matmul_axes, on_last_axis, product
from onnx_cachefix.operators.elementwise import DROPOUT, elementwise
from onnx_cachefix.operators.expansions import compound
from onnx_cachefix.operators.indexing import scatter, table_read
from onnx_cachefix.operators.layout import view
from onnx_cachefix.operators.mapper import Rule
from onnx_cachefix.operators.operator import COMPUTES, Family, Narrowing, Operator, passing_on
from onnx_cachefix.operators.reduction import (
    along_axis,
    cumulative,
    map_along_axis,
    norm,
    per_sample,
    reduction,
    skip_norm,
    sliding,
)

ALWAYS, WITH_ITS_DATA, NEVER = Narrowing.ALWAYS, Narrowing.WITH_ITS_DATA, Narrowing.NEVER


def _each(names: str, row: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), row)


def computing(axes: Callable[[ir.Node], AxisMap], vmap: Rule | None, family: Family = Family.NONE) -> Operator:
    """Return the row of an operator that makes new numbers, and stays in float32 when a model is converted."""
    return Operator(axes, COMPUTES, vmap, NEVER, family)


def _integer_product(right: int, vmap: Rule) -> Operator:
    """Return the row of a product of quantised numbers. Zero points come into its sum, and each column has a scale."""
    return product(partial(matmul_axes, right=right, uses=dict.fromkeys(("sum", "columns"), Use.MIXED)), vmap, NEVER)


def _cell_axes(node: ir.Node) -> AxisMap:
    if attribute(node, "layout"):
        return unrelated(node)
    state = [None, "rows", None]
    inputs = [["steps", "rows", None], (), (), (), ["rows"], state, state]
    return relate(node, inputs, [["steps", None, "rows", None], state, state], {"steps": Use.ORDERED})


_CONVOLUTION = partial(per_sample, Use.MIXED, family=Family.PRODUCT)

TABLE: dict[str, Operator] = {
    # Each element by itself.
    **_each("Add Sub Mul Div Mod Neg Abs Sign Sum Mean Max Min Clip Sqrt Log Ceil Floor Round", elementwise()),
    **_each("Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf IsInf IsNaN", elementwise()),
    **_each("And Or Xor Not BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor", elementwise()),
    **_each("Relu LeakyRelu PRelu ThresholdedRelu Elu Celu Selu Gelu Swish Mish Shrink", elementwise()),
    **_each("Sigmoid HardSigmoid HardSwish Softplus Softsign", elementwise()),
    **_each("com.microsoft.Gelu com.microsoft.QuickGelu", elementwise()),
    **_each("Pow Exp Reciprocal BitCast", elementwise(half=NEVER)),
    **_each("Equal Less LessOrEqual Greater GreaterOrEqual", elementwise(Family.COMPARISON)),
    "Cast": elementwise(Family.MOVE, half=NEVER, data=[0]),
    "Where": elementwise(data=[1, 2]),
    "Dropout": DROPOUT,
    # Elements in other places.
    **_each("Reshape Flatten Identity", view(layout.reshape_axes, layout.map_reshape)),
    **_each("Squeeze Unsqueeze", view(layout.squeeze_axes, layout.map_reshape)),
    "Transpose": view(layout.transpose_axes, layout.map_transpose),
    "Expand": view(layout.expand_axes, layout.map_expand),
    "Tile": view(layout.tile_axes, layout.map_tile),
    "Slice": view(layout.slice_axes, layout.map_slice),
    "Split": view(along_axis(0).axes, partial(map_along_axis, default=0)),
    "Concat": Operator(
        layout.concat_axes, lambda node: range(len(node.inputs)), layout.map_concat, WITH_ITS_DATA, Family.MOVE
    ),
    "Pad": Operator(layout.pad_axes, passing_on(0, 2), layout.map_pad, NEVER, Family.NONE),
    "Trilu": computing(layout.trilu_axes, layout.map_trilu),
    "Range": computing(unrelated, layout.map_range),
    **_each("Shape Size ConstantOfShape EyeLike", computing(unrelated, None)),
    # Places that a tensor names.
    "Gather": Operator(
        indexing.gather_axes,
        passing_on(0),
        indexing.map_gather,
        ALWAYS,
        Family.VIEW | Family.MOVE | Family.GATHER | Family.TABLE_READ,
    ),
    "com.microsoft.GatherBlockQuantized": computing(indexing.gather_axes, indexing.map_gather, Family.GATHER),
    "GatherND": table_read(indexing.gather_nd_axes, indexing.map_gather_nd),
    "GatherElements": table_read(indexing.gather_elements_axes, indexing.map_by_element),
    "ScatterND": scatter(indexing.scatter_nd_axes, indexing.map_scatter_nd),
    "ScatterElements": scatter(indexing.scatter_elements_axes, indexing.map_scatter_elements),
    "TensorScatter": scatter(indexing.tensor_scatter_axes, None, updates=1),
    "OneHot": computing(indexing.one_hot_axes, indexing.map_one_hot),
    # Along some axes.
    **_each("ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin ReduceL1 ReduceL2", reduction()),
    **_each("ReduceSumSquare ReduceLogSum ReduceLogSumExp", reduction()),
    **_each("Softmax LogSoftmax Hardmax LpNormalization", along_axis(-1)),
    "TopK": along_axis(-1, Family.CHOICE),
    "ArgMax": along_axis(0, Family.CHOICE),
    "ArgMin": along_axis(0),
    **_each("CumSum CumProd", cumulative()),
    **_each("LayerNormalization RMSNormalization SimplifiedLayerNormalization", norm()),
    **_each("com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization", skip_norm()),
    **_each("com.microsoft.FastGelu com.microsoft.BiasGelu", on_last_axis()),
    # On [samples, channels, places...].
    "BatchNormalization": per_sample(Use.ALIKE, Use.ALIKE, parameters=4),
    "InstanceNormalization": per_sample(Use.ALIKE, Use.MIXED, parameters=2),
    **_each("GroupNormalization DepthToSpace SpaceToDepth", per_sample(Use.MIXED, Use.MIXED)),
    **_each("GlobalAveragePool GlobalMaxPool", per_sample(Use.ALIKE, Use.MIXED)),
    **_each("AveragePool MaxPool LpPool", per_sample(Use.ALIKE, sliding())),
    "LRN": per_sample(Use.MIXED, Use.ALIKE),
    "Conv": replace(_CONVOLUTION(sliding(1)), half=ALWAYS),
    **_each("ConvTranspose ConvInteger", _CONVOLUTION(sliding(1))),
    "QLinearConv": _CONVOLUTION(sliding(3)),
    # Products.
    "MatMul": product(matmul_axes, contraction.map_matmul),
    "Gemm": product(matmul_axes, contraction.map_gemm),
    "Einsum": product(contraction.einsum_axes, contraction.map_einsum),
    "MatMulInteger": _integer_product(1, quantised.map_matmul_integer),
    "QLinearMatMul": _integer_product(3, contraction.map_on_last_axis),
    "com.microsoft.MatMulIntegerToFloat": _integer_product(1, contraction.map_on_last_axis),
    "com.microsoft.DynamicQuantizeMatMul": _integer_product(1, contraction.map_on_last_axis),
    **_each("com.microsoft.MatMulNBits com.microsoft.MatMulBnb4", on_last_axis(Family.PRODUCT)),
    **_each("QuantizeLinear DequantizeLinear", computing(quantised.static_axes, quantised.map_static)),
    "DynamicQuantizeLinear": computing(quantised.dynamic_axes, quantised.map_dynamic),
    # Those that are spelled out, or cut out as Ops.
    "Attention": compound(expansions.attention_axes, expansions.expand_attention),
    **_each(
        "RotaryEmbedding com.microsoft.RotaryEmbedding", compound(expansions.rotary_axes, expansions.expand_rotary)
    ),
    "com.microsoft.FusedMatMul": compound(matmul_axes, expansions.expand_fused_matmul, Family.PRODUCT),
    **_each("LSTM GRU RNN", computing(_cell_axes, None, Family.CELL)),
}


def operator(node: ir.Node) -> Operator:
    """Return the node's row. Raises `Unsupported` if it has none."""
    if (row := TABLE.get(kind(node))) is None:
        raise Unsupported(node, "is not known to treat each token by itself")
    return row


def passed_on(node: ir.Node) -> list[ir.Value]:
    """Return the operands whose elements the node only passes on: none if it computes, or is not known."""
    row = TABLE.get(kind(node))
    return [operand(node, index) for index in row.data(node)] if row else []


def expand_compounds(nodes: Sequence[ir.Node], opsets: Opsets) -> None:
    """Rewrite compound operators as plain ones, so that each later stage has one form to understand."""
    shapes = Shapes(opsets)
    for node in nodes:
        expand = row.expand if (row := TABLE.get(kind(node))) else None
        if expand and all(map(is_static, operands(node))) and not any(value.uses() for value in node.outputs[1:]):
            expansions.substitute(node, expand(node, shapes))


def _members(family: Family) -> frozenset[str]:
    return frozenset(name for name, row in TABLE.items() if family in row.family)


ELEMENTWISE = _members(Family.ELEMENTWISE)
COMPARISONS = _members(Family.COMPARISON)
VIEWS = _members(Family.VIEW)
MOVES = _members(Family.MOVE)
REDUCTIONS = _members(Family.REDUCTION)
NORMS = _members(Family.NORM)
SKIP_NORMS = _members(Family.SKIP_NORM)
PRODUCTS = _members(Family.PRODUCT)
GATHERS = _members(Family.GATHER)
TABLE_READS = _members(Family.TABLE_READ)
SCATTERS = _members(Family.SCATTER)
CHOICES = _members(Family.CHOICE)
CELLS = _members(Family.CELL)
