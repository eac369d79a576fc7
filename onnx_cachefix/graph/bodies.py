"""Make the body of a Loop or a Scan, and replace a node in one."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import made_by, upstream
from onnx_cachefix.graph.paths import reached


def body(name: str, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
    """Return the graph of the nodes that depend on `inputs`. What is the same in every turn stays outside."""
    nodes = upstream(outputs)
    inside = {*reached(nodes, inputs), *outputs}
    nodes = [node for node in nodes if node.outputs[0] in inside]
    for index, value in enumerate([*inputs, *(value for value in made_by(nodes) if value.name != "")]):
        value.name = f"{name}_{index}"
        if value not in inputs and value not in outputs:
            value.type = value.shape = None
    for node in nodes:
        node.name = f"node_{node.outputs[0].name}"
    return ir.Graph(inputs, outputs, nodes=nodes, name=name)


def replace_node(node: ir.Node, result: ir.Value) -> None:
    """Put `result` in the place of the node's. In a body, one new node must compute it from the same scope."""
    old, graph, new = node.outputs[0], node.graph, result.producer()
    build.replace(old, result)
    result.name = old.name
    if graph is not None and new is not None:
        result.type, result.shape, new.name = old.type, old.shape, node.name
        graph.insert_before(node, new)
        for index in [index for index, value in enumerate(graph.outputs) if value is old]:
            graph.outputs[index] = result
        graph.remove(node, safe=True)
