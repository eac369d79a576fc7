"""Compound operators, and their spellings in plain ones."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Opsets, attribute, kind, operand, operands, optional, upstream
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.values import dims, dtype, is_static
from onnx_cachefix.operators.angles import rotated
from onnx_cachefix.operators.axes import AxisMap, Use, relate
from onnx_cachefix.operators.operator import COMPUTES, Expansion, Family, Narrowing, Operator

ATTENTION_ATTRIBUTES = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale", "softcap",
                        "softmax_precision"}  # fmt: skip


def compound(axes: Callable[[ir.Node], AxisMap], expand: Expansion, family: Family = Family.NONE) -> Operator:
    """Return the row of an operator that is spelled out before it is mapped."""
    return Operator(axes, COMPUTES, None, Narrowing.NEVER, family, expand)


def attention_axes(node: ir.Node) -> AxisMap:
    """Rows and queries are alike, unless the operator's own mask tells the queries apart."""
    queries = ["rows", None, "queries", None] if len(dims(operand(node, 0))) == 4 else ["rows", "queries", None]
    by_row = [["rows", *[None] * (len(dims(value)) - 1)] if value else [] for value in (*node.inputs, *node.outputs)]
    inputs = [queries, *by_row[1:3], ["rows", None, "queries", None], *by_row[4 : len(node.inputs)]]
    has_own_mask = attribute(node, "is_causal") or _unknown_attributes(node)
    return relate(
        node, inputs, [queries, *by_row[len(node.inputs) + 1 :]], {"queries": Use.ORDERED} if has_own_mask else {}
    )


def rotary_axes(node: ir.Node) -> AxisMap:
    own = ["rows", None, "tokens", None] if len(dims(operand(node, 0))) == 4 else ["rows", "tokens", None]
    places, ids = ["rows", "tokens"], optional(node, 1 if node.domain else 3)
    if ids is None:
        return relate(node, [own, [*places, None], [*places, None]], [own])
    # One number is the first token's position, from which the others count on.
    if len(dims(ids)) < 2:
        return relate(node, [own], [own], {"tokens": Use.ORDERED})
    return relate(node, [own, places] if node.domain else [own, (), (), places], [own])


def lower_einsums(nodes: Sequence[ir.Node], opsets: Opsets, right: Collection[ir.Value]) -> None:
    """Each Einsum that reads a value in `right` becomes a MatMul with that value on its right."""
    shapes = Shapes(opsets)
    for node in nodes:
        if kind(node) == "Einsum" and any(value in right for value in operands(node)):
            substitute(node, _einsum(node, shapes, swap=operand(node, 0) in right))


def substitute(node: ir.Node, result: ir.Value | None) -> None:
    if result is not None:
        result.name = node.outputs[0].name
        build.replace(node.outputs[0], result)


def _split_heads(value: ir.Value, heads: int, shapes: Shapes) -> ir.Value:
    if len(dims(value)) == 4:
        return value
    rows, count, width = dims(value)
    return shapes.op("Transpose", build.reshape(value, (rows, count, heads, width // heads)), perm=[0, 2, 1, 3])


def _merge_heads(value: ir.Value, rank: int, shapes: Shapes) -> ir.Value:
    rows, heads, count, width = dims(value)
    if rank == 4:
        return value
    return build.reshape(shapes.op("Transpose", value, perm=[0, 2, 1, 3]), (rows, count, heads * width))


def _unknown_attributes(node: ir.Node) -> list[str]:
    return [name for name in node.attributes if name not in ATTENTION_ATTRIBUTES and attribute(node, name) != -1]


def expand_attention(node: ir.Node, shapes: Shapes) -> ir.Value | None:
    if _unknown_attributes(node) or optional(node, 4) is not None:
        return None
    op, element = shapes.op, dtype(operand(node, 0))
    query = _split_heads(operand(node, 0), attribute(node, "q_num_heads"), shapes)
    keys, values = (_split_heads(operand(node, i), attribute(node, "kv_num_heads"), shapes) for i in (1, 2))
    rows, heads, count, width = dims(query)
    _, kv_heads, slots, _ = dims(keys)
    grouped = build.reshape(query, (rows, kv_heads, heads // kv_heads * count, width))
    scores = op("MatMul", grouped, op("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = build.reshape(scores, (rows, heads, count, slots))
    scores = op("Mul", scores, build.number(attribute(node, "scale") or width**-0.5, element))
    if cap := attribute(node, "softcap"):
        scores = op("Mul", op("Tanh", op("Div", scores, build.number(cap, element))), build.number(cap, element))
    hidden = build.literal(-np.inf, element)
    if (mask := optional(node, 3)) is not None:
        scores = op("Where", mask, scores, hidden) if mask.dtype == ir.DataType.BOOL else op("Add", scores, mask)
    newest = build.literal(np.arange(count).reshape(count, 1))
    if (filled := optional(node, 6)) is not None:
        filled = build.reshape(filled, (rows, 1, 1, 1))
        scores = op("Where", op("Less", np.arange(slots), filled), scores, hidden)
        newest = op("Add", newest, op("Sub", filled, count))
    if attribute(node, "is_causal"):
        scores = op("Where", op("LessOrEqual", np.arange(slots), newest), scores, hidden)
    weights = build.reshape(op("Softmax", scores, axis=-1), (rows, kv_heads, heads // kv_heads * count, slots))
    mixed = build.reshape(op("MatMul", weights, values), (rows, heads, count, dims(values)[-1]))
    return _merge_heads(mixed, len(dims(operand(node, 0))), shapes)


def expand_rotary(node: ir.Node, shapes: Shapes) -> ir.Value | None:
    op, source = shapes.op, operand(node, 0)
    cos, sin, ids = (optional(node, index) for index in ((2, 3, 1) if node.domain else (1, 2, 3)))
    if cos is None or sin is None or attribute(node, "is_packed_batching") or attribute(node, "scale", 1.0) != 1.0:
        return None
    half = dims(cos)[-1]
    if attribute(node, "rotary_embedding_dim", 0) not in (0, 2 * half):
        return None
    x = _split_heads(source, attribute(node, "num_heads") or dims(source)[-1] // (2 * half), shapes)
    count, width = dims(x)[2:]
    if ids is not None:
        ids = ids if len(dims(ids)) == 2 else op("Add", ids, np.arange(count)[None])
        cos, sin = op("Gather", cos, ids), op("Gather", sin, ids)
    cos, sin = op("Unsqueeze", cos, [1]), op("Unsqueeze", sin, [1])
    turned = rotated(x, cos, sin, half, width, is_interleaved=bool(attribute(node, "interleaved")))
    for new in upstream([turned], {x, cos, sin}):
        shapes.infer(new)
    return _merge_heads(turned, len(dims(source)), shapes)


def expand_fused_matmul(node: ir.Node, shapes: Shapes) -> ir.Value | None:
    if attribute(node, "transBatchA") or attribute(node, "transBatchB"):
        return None
    sides = []
    for value, flag in zip(operands(node), ("transA", "transB"), strict=True):
        rank = len(dims(value))
        swapped = [*range(rank - 2), rank - 1, rank - 2]
        sides.append(shapes.op("Transpose", value, perm=swapped) if attribute(node, flag) and rank > 1 else value)
    product, alpha = shapes.op("MatMul", *sides), attribute(node, "alpha", 1.0)
    return product if alpha == 1 else shapes.op("Mul", product, build.number(alpha, dtype(product)))


def einsum_terms(node: ir.Node) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with an ellipsis spelled out."""
    equation = attribute(node, "equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    spare = "".join(letter for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ" if letter not in equation)
    terms, widest = [], ""
    for term, value in zip(left.split(","), operands(node), strict=True):
        covered = spare[: len(dims(value)) - len(term) + 3][::-1] if "..." in term else ""
        widest = max(widest, covered, key=len)
        terms.append(term.replace("...", covered))
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    return terms, result.replace("...", widest)


def _einsum(node: ir.Node, shapes: Shapes, *, swap: bool) -> ir.Value | None:
    if len(node.inputs) != 2 or not all(map(is_static, operands(node))):
        return None
    terms, result = einsum_terms(node)
    (left, a), (right, b) = list(zip(terms, operands(node), strict=True))[:: -1 if swap else 1]
    extent = {**dict(zip(left, dims(a), strict=True)), **dict(zip(right, dims(b), strict=True))}
    batch = [letter for letter in result if letter in left and letter in right]
    summed = [letter for letter in left if letter in right and letter not in result]
    rows = sorted(letter for letter in result if letter not in right)
    columns = [letter for letter in result if letter not in left]
    batch.sort()  # both products of one layer then order their rows alike
    if sorted(left) != sorted(batch + rows + summed) or sorted(right) != sorted(batch + summed + columns):
        return None
    if dims(a) != tuple(extent[letter] for letter in left):
        return None

    def arranged(value: ir.Value, term: str, *groups: Sequence[str]) -> ir.Value:
        moved = shapes.op("Transpose", value, perm=[term.index(letter) for group in groups for letter in group])
        return build.reshape(moved, tuple(math.prod(extent[letter] for letter in group) for group in groups))

    product = shapes.op("MatMul", arranged(a, left, batch, rows, summed), arranged(b, right, batch, summed, columns))
    order = batch + rows + columns
    product = build.reshape(product, tuple(extent[letter] for letter in order))
    return shapes.op("Transpose", product, perm=[order.index(letter) for letter in result])
