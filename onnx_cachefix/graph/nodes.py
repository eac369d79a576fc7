"""Questions about values and nodes.

Nodes belong to no `ir.Graph` between reading and writing. A graph is whatever its outputs depend on, so a node that
is no longer used is gone without a clean-up pass.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

from onnx_cachefix.graph.operators import VIEWS
from onnx_cachefix.graph.tensors import Array, load, uniform_value

Dims = tuple[int, ...]
Opsets = Mapping[str, int]
MICROSOFT = "com.microsoft"
# Operators that stand for a recognised piece until a target writes it out. They never reach a file.
PLACEHOLDER = "onnx_cachefix"
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling"})


class Unsupported(Exception):
    """A node that cannot be handled without guessing. Stages answer it by freeing less."""

    def __init__(self, node: ir.Node | None, reason: str) -> None:
        super().__init__(f"{describe(node)} {reason}" if node is not None else reason)


class Unknown(Exception):
    """A shape, a type or an input that was asked for and is not known. It says nothing about the model."""

    def __init__(self, node: ir.Node | None, what: str) -> None:
        super().__init__(f"{what} of {'an input' if node is None else describe(node)} is not known")


def describe(node: ir.Node) -> str:
    return f"{node.op_type} node '{node.name or node.outputs[0].name}'"


def kind(node: ir.Node | None) -> str:
    """The operator's name, with its domain unless that is the standard one."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def operand(node: ir.Node, index: int) -> ir.Value:
    value = optional(node, index)
    if value is None:
        raise Unknown(node, f"input {index}")
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    if node.op_type not in CONTROL_FLOW:
        return []
    return [found.as_graph() for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH]


def operands(node: ir.Node) -> list[ir.Value]:
    """All that a node reads, with the outer values that its subgraphs capture."""
    values = list(filter(None, node.inputs))
    if node.op_type not in CONTROL_FLOW:  # every walk of a graph comes through here
        return values
    for graph in subgraphs(node):
        own = {*graph.inputs, *graph.initializers.values(), *(value for inner in graph for value in inner.outputs)}
        values += [value for inner in graph for value in operands(inner) if value not in own]
    return values


def declared_shape(value: ir.Value) -> list[int | str]:
    """Each dimension's size, or its symbol. Empty if the shape is not known."""
    return [dim if isinstance(dim, int) else str(dim) for dim in value.shape or ()]


def is_static(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def dims(value: ir.Value) -> Dims:
    if value.shape is None or not value.shape.is_static():
        raise Unknown(value.producer(), "the shape")
    return value.shape.numpy()


def require_static(node: ir.Node, values: Iterable[ir.Value]) -> None:
    """Raise `Unsupported` unless the shapes are known, for a stage that cannot work without them."""
    if not all(map(is_static, values)):
        raise Unsupported(node, "has a shape that cannot be known before it runs")


def size(value: ir.Value) -> int:
    return math.prod(dims(value))


def dtype(value: ir.Value) -> ir.DataType:
    if value.dtype is None:
        raise Unknown(value.producer(), "the type")
    return value.dtype


def constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else load(value.const_value)


def is_blank(value: ir.Value) -> bool:
    """Whether a value is a constant in the file whose elements are all equal."""
    return value.const_value is not None and uniform_value(value.const_value) is not None


def integers(node: ir.Node, index: int) -> list[int] | None:
    """An optional input that must be a constant, such as the axes of a Slice."""
    value = optional(node, index)
    if value is None:
        return None
    array = constant(value)
    if array is None:
        raise Unsupported(node, f"computes its input {index} at run time")
    return [int(item) for item in array.ravel()]


def upstream(outputs: Iterable[ir.Value], stop: Collection[ir.Value] = ()) -> list[ir.Node]:
    """The nodes that compute `outputs` from `stop`, inputs and constants, in an order that can run."""
    order: list[ir.Node] = []
    seen: set[ir.Node] = set()
    stack: list[tuple[ir.Node | None, Iterator[ir.Value]]] = [(None, iter(outputs))]
    while stack:
        node, pending = stack[-1]
        for value in pending:
            producer = value.producer()
            if producer is not None and producer not in seen and value not in stop:
                seen.add(producer)
                stack.append((producer, iter(operands(producer))))
                break
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order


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
    behind = dict.fromkeys((*values, *(value for node in upstream(values) for value in operands(node))))
    return [value for value in behind if value.const_value is not None]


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
