"""Matrix products."""

import string

import onnx_ir as ir

from onnx_cachefix.graph import build, operators
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.lower import einsum_terms
from onnx_cachefix.graph.nodes import Unsupported, attribute, operand, operands, optional
from onnx_cachefix.graph.paths import transposed_matrix
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.tokens.mapper import Core, Mapper, Rule


def on_last_axis(mapper: Mapper, node: ir.Node) -> None:
    source, result = operand(node, 0), node.outputs[0]
    mapper.require_fixed(node, node.inputs[1:])
    core = Core(dims(source), [-1])
    mapper.define(node, build.like(node, mapper.view(source, core.of(source)), *node.inputs[1:])[0], core.of(result))


def matmul(mapper: Mapper, node: ir.Node) -> None:
    left, right = operands(node)
    result = node.outputs[0]
    if not mapper.varies(right) and len(dims(right)) == 2:
        if (weight := transposed_matrix(right)) is not None:
            mapper.define(node, _times_transposed(mapper, left, weight), None)
        else:
            on_last_axis(mapper, node)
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
    sides = (
        (mapper.view if mapper.varies(value) else mapper.fixed)(value, [own[axis] for axis in kept])
        for value, own in ((left, a), (right, b))
    )
    product = op("MatMul", *sides)
    product.name = result.name
    mapper.define(node, product, [shape[axis] for axis in kept])


def _times_transposed(mapper: Mapper, left: ir.Value, weight: ir.Value) -> ir.Value:
    """Gemm reads the weight as it is stored, where a Transpose would copy it."""
    return op("Gemm", op("Reshape", mapper.get(left).value, [-1, dims(left)[-1]]), weight, transB=1)


def gemm(mapper: Mapper, node: ir.Node) -> None:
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


def einsum(mapper: Mapper, node: ir.Node) -> None:
    terms, result = einsum_terms(node)
    lead = "".join(letter for letter in string.ascii_letters if letter not in "".join(terms))[:2]
    inputs = [mapper.spread(node, value, dims(value)) if mapper.varies(value) else value for value in operands(node)]
    spelled = ",".join(lead * mapper.varies(value) + term for value, term in zip(operands(node), terms, strict=True))
    mapper.define(node, build.like(node, *inputs, equation=f"{spelled}->{lead}{result}")[0], dims(node.outputs[0]))


RULES: dict[str, Rule] = {
    **dict.fromkeys(operators.ON_LAST_AXIS, on_last_axis),
    "MatMul": matmul,
    "Gemm": gemm,
    "Einsum": einsum,
}
