"""Follow a value through a graph: to its readers, to its constants, and past the nodes that only move it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from onnx_cachefix.graph.nodes import RESHAPES, attribute, kind, operand, operands, read_by, upstream
from onnx_cachefix.graph.values import dims, is_static, size


def behind(value: ir.Value, through: Callable[[ir.Node], object]) -> list[ir.Value]:
    """Return `value` and the first input of each node before it, for as long as `through` holds. The origin is last."""
    path = [value]
    while (node := path[-1].producer()) is not None and through(node):
        path.append(operand(node, 0))
    return path


def reached(
    nodes: Iterable[ir.Node], sources: Iterable[ir.Value], through: Callable[[ir.Node], object] | None = None
) -> set[ir.Value]:
    """Return the sources and every value of `nodes` that depends on one, by way of nodes for which `through` holds."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(operands(node)) and (through is None or through(node)):
            found.update(node.outputs)
    return found


def stored_constants(values: Iterable[ir.Value]) -> list[ir.Value]:
    """The constants in the file that `values` are, or are computed from."""
    values = list(values)
    read = dict.fromkeys((*values, *read_by(upstream(values))))
    return [value for value in read if value.const_value is not None]


def leaves(value: ir.Value, stops: Collection[ir.Value] = ()) -> set[ir.Value]:
    """The variables that a value is computed from, other than by way of `stops`."""
    read = (value, *read_by(upstream([value], stops)))
    return {each for each in read if each.producer() is None and each.const_value is None}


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
    return behind(value, is_reshape)[-1]


def before_casts(value: ir.Value) -> ir.Value:
    return behind(value, lambda node: kind(node) in ("Cast", "Identity"))[-1]


def permutation(node: ir.Node) -> list[int]:
    return list(attribute(node, "perm") or reversed(range(len(dims(operand(node, 0))))))


def transposed_matrix(value: ir.Value) -> ir.Value | None:
    """The matrix that `value` is the Transpose of, if it is one."""
    node = value.producer()
    if node is None or kind(node) != "Transpose" or not is_static(matrix := operand(node, 0)):
        return None
    return matrix if permutation(node) == [1, 0] else None
