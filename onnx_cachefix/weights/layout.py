"""Store each weight matrix once, as the [inputs, outputs] constant of a MatMul.

That is the one form which every quantiser reads, ours and onnxruntime's.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, kind, operand, optional, upstream
from onnx_cachefix.graph.paths import behind, transposed_matrix
from onnx_cachefix.graph.tensors import (
    BLOCK_ELEMENTS,
    FLOAT,
    HALF,
    Transposed,
    blocks,
    regrouped,
    shape_of,
    side_by_side,
    transposed,
)


@dataclass(frozen=True)
class Product:
    """A node that multiplies `source` by a constant matrix, which lies as [outputs, inputs] if `is_flipped`."""

    node: ir.Node
    source: ir.Value
    weight: ir.Value
    is_flipped: bool


@dataclass(frozen=True)
class Matrix:
    """One set of numbers, however often the graph holds it."""

    name: str
    # [inputs, outputs]. A lookup reads one column.
    tensor: ir.TensorProtocol
    products: list[ir.Node] = field(default_factory=list)
    lookups: list[ir.Node] = field(default_factory=list)


def _float_matrix(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the value's tensor if it is a constant matrix of floats."""
    tensor = None if value is None else value.const_value
    if tensor is None or len(tensor.shape) != 2 or not tensor.size:
        return None
    return tensor if tensor.dtype in (FLOAT, *HALF) else None


def is_lookup(node: ir.Node) -> bool:
    return kind(node) == "Gather" and attribute(node, "axis", 0) == 0


def source_name(name: str | None) -> str:
    """Return the name of the source's weight that this one was made from, or of the first of several."""
    return str(name).removesuffix(".packed").removesuffix(".transposed")


def products_in(nodes: Iterable[ir.Node]) -> list[Product]:
    """Return the products with a weight, in each spelling that exporters use."""
    found = []
    for node in nodes:
        if kind(node) not in ("MatMul", "Gemm") or attribute(node, "transA"):
            continue
        source, weight, is_flipped = operand(node, 0), operand(node, 1), bool(attribute(node, "transB"))
        if (stored := transposed_matrix(weight)) is not None:
            weight, is_flipped = stored, not is_flipped
        if _float_matrix(weight) is not None and source.const_value is None:
            found.append(Product(node, source, weight, is_flipped))
    return found


def as_matmuls(outputs: Sequence[ir.Value]) -> None:
    """Rewrite each product with a weight as a MatMul that reads the weight as it lies."""

    @cache
    def flipped(weight: ir.Value) -> ir.Value:
        assert weight.const_value is not None
        return build.weight(transposed(weight.const_value), f"{weight.name}.transposed")

    for product in products_in(upstream(outputs)):
        node, weight = product.node, flipped(product.weight) if product.is_flipped else product.weight
        if kind(node) == "MatMul":
            node.replace_input_with(1, weight)
        else:
            build.replace(node.outputs[0], _without_gemm(node, weight))


def _without_gemm(node: ir.Node, weight: ir.Value) -> ir.Value:
    def like(model: ir.Value, value: ir.Value) -> ir.Value:
        value.type, value.shape = model.type, model.shape
        return value

    def scaled(value: ir.Value, factor: float) -> ir.Value:
        assert weight.dtype is not None
        return value if factor == 1 else like(value, build.op("Mul", value, build.number(factor, weight.dtype)))

    old = node.outputs[0]
    result = scaled(like(old, build.op("MatMul", operand(node, 0), weight)), attribute(node, "alpha", 1.0))
    if (bias := optional(node, 2)) is not None:
        result = like(old, build.op("Add", result, scaled(bias, attribute(node, "beta", 1.0))))
    result.name = old.name
    return result


def matrices_in(nodes: Sequence[ir.Node]) -> list[Matrix]:
    """Return what the plain products and the lookups of rows read, with equal matrices as one."""
    similar: dict[Hashable, list[Matrix]] = defaultdict(list)

    def matrix(name: str | None, tensor: ir.TensorProtocol) -> Matrix:
        group = similar[tensor.dtype, shape_of(tensor), _first_element(tensor)]
        found = next((each for each in group if are_equal(each.tensor, tensor)), None)
        if found is None:
            group.append(found := Matrix(str(name), tensor))
        return found

    for node in nodes:
        if kind(node) == "MatMul" and (weight := _float_matrix(node.inputs[1])) is not None:
            matrix(operand(node, 1).name, weight).products.append(node)
    for node in nodes:
        if is_lookup(node) and (table := _float_matrix(node.inputs[0])) is not None:
            matrix(operand(node, 0).name, transposed(table)).lookups.append(node)
    return [each for group in similar.values() for each in group]


def joined(siblings: Sequence[Matrix]) -> Matrix:
    """Return matrices whose products have the same inputs as one, and put its product and a Split in their place."""
    first, widths = siblings[0], [shape_of(each.tensor)[1] for each in siblings]
    if len(siblings) == 1:
        return first
    together = Matrix(first.name, side_by_side([each.tensor for each in siblings]))
    weight = build.weight(together.tensor, first.name)
    for nodes in zip(*(each.products for each in siblings), strict=True):
        product = build.op("MatMul", operand(nodes[0], 0), weight)
        together.products.extend(filter(None, [product.producer()]))
        for node, part in zip(nodes, build.multi_op("Split", len(nodes), product, widths, axis=-1), strict=True):
            build.replace_node(node, part)
    return together


def _first_element(tensor: ir.TensorProtocol) -> bytes:
    stored = tensor.original if isinstance(tensor, Transposed) else tensor
    return next(blocks(stored, 1))[:1].tobytes()


def are_equal(first: ir.TensorProtocol, second: ir.TensorProtocol) -> bool:
    if isinstance(first, Transposed) and isinstance(second, Transposed):
        first, second = first.original, second.original
    pairs = zip(*(regrouped(blocks(tensor), BLOCK_ELEMENTS) for tensor in (first, second)), strict=True)
    return first is second or all(np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in pairs)


def tie(outputs: Sequence[ir.Value]) -> None:
    """Make all readers of equal matrices read one copy. A tied embedding is looked up in the projection's columns."""
    for matrix in matrices_in(upstream(outputs)):
        if not matrix.products:
            continue
        weight = operand(matrix.products[0], 1)
        for node in matrix.products:
            node.replace_input_with(1, weight)
        for node in matrix.lookups:
            indices, old = operand(node, 1), node.outputs[0]
            if (rank := _rank(indices)) is not None:
                columns = build.op("Gather", weight, indices, axis=1)
                rows = build.op("Transpose", columns, perm=[*range(1, rank + 1), 0])
                rows.name = old.name
                build.replace(old, rows)


def _rank(value: ir.Value) -> int | None:
    shapes = (each.shape for each in behind(value, lambda node: kind(node) == "Cast"))
    return next((len(shape) for shape in shapes if shape is not None), None)


def declare_product_types(outputs: Sequence[ir.Value]) -> None:
    """State the type on both sides of each product. Quantisers need it, and cannot infer it past a fused operator."""
    for product in products_in(upstream(outputs)):
        for value in (product.source, product.node.outputs[0]):
            value.type = value.type or product.weight.type
