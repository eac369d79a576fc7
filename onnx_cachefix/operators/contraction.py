"""Matrix products."""

import string
from collections.abc import Callable, Hashable, Mapping

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands, optional
from onnx_cachefix.graph.paths import transposed_matrix
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.axes import AxisMap, Use, along, relate, unrelated
from onnx_cachefix.operators.expansions import einsum_terms
from onnx_cachefix.operators.mapper import Core, Mapper, Rule
from onnx_cachefix.operators.operator import COMPUTES, Family, Narrowing, Operator


def product(axes: Callable[[ir.Node], AxisMap], vmap: Rule | None, half: Narrowing = Narrowing.ALWAYS) -> Operator:
    return Operator(axes, COMPUTES, vmap, half, Family.PRODUCT)


def on_last_axis(family: Family = Family.NONE) -> Operator:
    """Return the row of an operator that works along the last axis of its first input, with weights as its others."""
    return Operator(lambda node: along(node, {-1: Use.MIXED}), COMPUTES, map_on_last_axis, Narrowing.NEVER, family)


def matmul_axes(node: ir.Node, right: int = 1, uses: Mapping[str, Use] | None = None) -> AxisMap:
    """Return the map of a product of the first input with the input `right`. It may transpose them, or add a third."""
    if attribute(node, "transBatchA") or attribute(node, "transBatchB"):
        return unrelated(node)
    ranks = [len(dims(operand(node, index))) for index in (0, right)]
    batch, rows, columns = range(max(ranks) - 2), ["rows"] * (ranks[0] > 1), ["columns"] * (ranks[1] > 1)
    first = [*batch, *[*rows, "sum"][:: -1 if attribute(node, "transA") else 1]]
    second = [*batch, *["sum", *columns][:: -1 if attribute(node, "transB") else 1]]
    result = [*batch, *rows, *columns]
    bias = [result] if kind(node) == "Gemm" else []
    return relate(node, [first, *[()] * (right - 1), second, *bias], [result], uses or {"sum": Use.SUMMED})


def einsum_axes(node: ir.Node) -> AxisMap:
    terms, result = einsum_terms(node)
    uses: dict[Hashable, Use] = {letter: Use.SUMMED for term in terms for letter in term if letter not in result}
    diagonals = (letter for term in terms for letter in term if term.count(letter) > 1)
    return relate(node, terms, [result], uses | dict.fromkeys(diagonals, Use.MIXED))


def map_on_last_axis(mapper: Mapper, node: ir.Node) -> None:
    source, result = operand(node, 0), node.outputs[0]
    mapper.require_fixed(node, node.inputs[1:])
    core = Core(dims(source), [-1])
    mapper.define(node, build.like(node, mapper.view(source, core.of(source)), *node.inputs[1:])[0], core.of(result))


def map_matmul(mapper: Mapper, node: ir.Node) -> None:
    left, right = operands(node)
    result = node.outputs[0]
    if not mapper.varies(right) and len(dims(right)) == 2:
        if (weight := transposed_matrix(right)) is not None:
            mapper.define(node, _times_transposed(mapper, left, weight), None)
        else:
            map_on_last_axis(mapper, node)
        return
    a = dims(left) if len(dims(left)) > 1 else (1, *dims(left))
    b = dims(right) if len(dims(right)) > 1 else (*dims(right), 1)
    rank = max(len(a), len(b))
    a, b = (1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b
    shape = (*map(max, a[:-2], b[:-2]), a[-2], b[-1])
    if a[-1] == 1:
        # An outer product, such as frequencies by positions. A GPU would round a MatMul's positions to TF32.
        kept = Core(shape).axes
        sides = (mapper.view(value, [own[axis] for axis in kept]) for value, own in ((left, a), (right, b)))
        mapper.define(node, op("Mul", *sides), [shape[axis] for axis in kept])
        return
    kept = Core(shape, [-2, -1]).axes
    shaped = [(value, [own[axis] for axis in kept]) for value, own in ((left, a), (right, b))]
    product = op("MatMul", *_broadcasting_one_way(mapper, node, shaped))
    product.name = result.name
    mapper.define(node, product, [shape[axis] for axis in kept])


def _broadcasting_one_way(mapper: Mapper, node: ir.Node, sides: list[tuple[ir.Value, list[int]]]) -> list[ir.Value]:
    """Return a product's sides, given with their shapes, so that one of them has all of the result's matrices.

    Where both hold equally many matrices, CUDA pairs them off in order, whatever their shapes.
    """
    batch = [*map(max, *(shape[:-2] for _, shape in sides))]
    found = [(mapper.view if mapper.varies(value) else mapper.fixed)(value, shape) for value, shape in sides]
    varying = {index: mapper.get(value) for index, (value, _) in enumerate(sides) if mapper.varies(value)}
    widest = max(varying, key=lambda index: (varying[index].per_row, sides[index][1][:-2] == batch))
    value, shape = sides[widest]
    spread = mapper.spread(node, value, shape)
    found[widest] = spread if shape[:-2] == batch else op("Expand", spread, [*batch, *shape[-2:]])
    return found


def _times_transposed(mapper: Mapper, left: ir.Value, weight: ir.Value) -> ir.Value:
    """Gemm reads the weight as it is stored, where a Transpose would copy it."""
    return op("Gemm", op("Reshape", mapper.get(left).value, [-1, dims(left)[-1]]), weight, transB=1)


def map_gemm(mapper: Mapper, node: ir.Node) -> None:
    left, right, bias = operand(node, 0), operand(node, 1), optional(node, 2)
    result = node.outputs[0]
    if attribute(node, "transA") or mapper.varies(right) or not mapper.varies(left):
        raise Unsupported(node, "is not a product of tokens with a weight")
    core = Core(dims(result), [-1])
    if attribute(node, "transB"):
        mapper.define(node, _times_transposed(mapper, left, right), None)
    else:
        mapper.define(node, op("MatMul", mapper.view(left, core.of(left)), right), core.of(result))

    def scaled(value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else op("Mul", value, build.number(factor, dtype(result)))

    alpha = attribute(node, "alpha", 1.0)
    if bias is not None or alpha != 1:
        total = scaled(mapper.view(result, core.of(result)), alpha)
        if bias is not None:
            total = op("Add", total, scaled(mapper.view(bias, core.of(bias)), attribute(node, "beta", 1.0)))
        mapper.define(node, total, core.of(result))


def map_einsum(mapper: Mapper, node: ir.Node) -> None:
    terms, result = einsum_terms(node)
    lead = "".join(letter for letter in string.ascii_letters if letter not in "".join(terms))[:2]
    inputs = [mapper.spread(node, value, dims(value)) if mapper.varies(value) else value for value in operands(node)]
    spelled = ",".join(lead * mapper.varies(value) + term for value, term in zip(operands(node), terms, strict=True))
    mapper.define(node, build.like(node, *inputs, equation=f"{spelled}->{lead}{result}")[0], dims(node.outputs[0]))
