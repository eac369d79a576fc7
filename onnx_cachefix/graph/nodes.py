"""Questions about nodes.

Nodes belong to no `ir.Graph` between reading and writing. A graph is whatever its outputs depend on, so a node that
is no longer used is gone without a clean-up pass.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

Opsets = Mapping[str, int]
MICROSOFT = "com.microsoft"
# Operators that stand for a recognised piece until a target writes it out. They never reach a file.
PLACEHOLDER = "onnx_cachefix"
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
WAVES = frozenset({"Sin", "Cos"})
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
    """The node as a message names it. One that a rewrite made is placed by the nearest name before it."""
    if name := node.name or node.outputs[0].name:
        return f"{node.op_type} node '{name}'"
    if kind(node) == "Identity" and (source := operand(node, 0).producer()) is not None:
        return describe(source)
    names = (value.name for each in reversed(upstream(node.outputs)) for value in operands(each) if value.name)
    nearest = next(names, None)
    return f"{node.op_type} node" + (f" after '{nearest}'" if nearest else "")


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


def with_inner_nodes(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes, each after those of its subgraphs."""
    for node in nodes:
        for graph in subgraphs(node):
            yield from with_inner_nodes(graph)
        yield node


def operands(node: ir.Node) -> list[ir.Value]:
    """All that a node reads, with the outer values that its subgraphs capture."""
    values = list(filter(None, node.inputs))
    if node.op_type not in CONTROL_FLOW:  # every walk of a graph comes through here
        return values
    for graph in subgraphs(node):
        own = {*graph.inputs, *graph.initializers.values(), *(value for inner in graph for value in inner.outputs)}
        values += [value for inner in graph for value in operands(inner) if value not in own]
    return values


def read_by(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """Each value that the nodes read, once, in their order."""
    return list(dict.fromkeys(value for node in nodes for value in operands(node)))


def made_by(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.outputs]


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
