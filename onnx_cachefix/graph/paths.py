"""Follow a value through a graph: to its readers, to its constants, and past the nodes that only move it."""

from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from onnx_cachefix.graph.nodes import RESHAPES, attribute, kind, operand, operands, read_by, upstream
from onnx_cachefix.graph.operators import VIEWS
from onnx_cachefix.graph.values import dims, is_static, size


def downstream(nodes: Iterable[ir.Node], *sources: ir.Value) -> set[ir.Value]:
    """The sources and every value of `nodes` that depends on one."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(operands(node)):
            reached.update(node.outputs)
    return reached


def stored_constants(values: Iterable[ir.Value]) -> list[ir.Value]:
    """The constants in the file that `values` are, or are computed from."""
    values = list(values)
    behind = dict.fromkeys((*values, *read_by(upstream(values))))
    return [value for value in behind if value.const_value is not None]


def leaves(value: ir.Value) -> set[ir.Value]:
    """The variables that a value is computed from."""
    behind = (value, *read_by(upstream([value])))
    return {each for each in behind if each.producer() is None and each.const_value is None}


def largest_constant(value: ir.Value) -> ir.Value:
    """The largest constant in the file that `value` comes from, or else `value`."""
    return max(stored_constants([value]), key=size, default=value)


def readers(nodes: Iterable[ir.Node]) -> dict[ir.Value, list[ir.Node]]:
    """Who reads each value. `Value.consumers` would count dead nodes too."""
    found: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        for value in dict.fromkeys(operands(node)):
            found[value].append(node)
    return found


def is_reshape(node: ir.Node) -> bool:
    """Whether the node leaves the elements as they are, in the same order."""
    if kind(node) in RESHAPES:
        return True
    if kind(node) not in ("Transpose", "Expand", "Cast") or not is_static(node.outputs[0]):
        return False
    source = operand(node, 0)
    if kind(node) == "Transpose":
        moved = [axis for axis in permutation(node) if dims(source)[axis] != 1]
        return moved == sorted(moved)
    return is_static(source) and size(source) == size(node.outputs[0]) and source.dtype == node.outputs[0].dtype


def before_reshapes(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and is_reshape(node):
        value = operand(node, 0)
    return value


def before_views(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and kind(node) in VIEWS:
        value = operand(node, 0)
    return value


def permutation(node: ir.Node) -> list[int]:
    return list(attribute(node, "perm") or reversed(range(len(dims(operand(node, 0))))))


def transposed_matrix(value: ir.Value) -> ir.Value | None:
    """The matrix that `value` is the Transpose of, if it is one."""
    node = value.producer()
    if node is None or kind(node) != "Transpose" or not is_static(matrix := operand(node, 0)):
        return None
    return matrix if permutation(node) == [1, 0] else None
