"""Make nodes, constants and bodies, and put them in the place of others."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.nodes import made_by, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.tensors import INT64, Array, shape_of
from onnx_cachefix.graph.values import Dims

# Plain integers and lists of them become int64 constants, which is what axes and shapes want.
Operand = ir.Value | Array | int | Sequence[int] | None
# Under this key, a folded constant notes the computed value whose place it took.
FOLDED_FROM = "folded_from"


def typed(value: ir.Value, dtype: ir.DataType, shape: Sequence[int | str] | None) -> ir.Value:
    value.type = ir.TensorType(dtype)
    value.shape = None if shape is None else ir.Shape(shape)
    return value


def variable(dtype: ir.DataType, shape: Sequence[int | str] | None, name: str | None = None) -> ir.Value:
    return typed(ir.Value(name=name), dtype, shape)


def weight(tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
    value = variable(tensor.dtype, shape_of(tensor), name)
    value.const_value = tensor
    return value


def literal(data: Any, dtype: ir.DataType | None = None, name: str | None = None) -> ir.Value:
    array = np.asarray(data) if dtype is None else np.asarray(data).astype(dtype.numpy())
    return weight(ir.Tensor(array), name)


def number(data: Any, dtype: ir.DataType) -> ir.Value:
    """A float constant. One that `dtype` would round is cast in the graph, so a widened run sees it unrounded."""
    exact = np.asarray(data, np.float32)
    with np.errstate(over="ignore"):
        representable = np.array_equal(exact.astype(dtype.numpy()).astype(np.float32), exact)
    if representable:
        return literal(exact, dtype)
    return typed(op("Cast", exact, to=dtype.value), dtype, exact.shape)


def as_value(item: Operand) -> ir.Value | None:
    if item is None or isinstance(item, ir.Value):
        return item
    return literal(item) if isinstance(item, np.ndarray) else literal(item, INT64)


def multi_op(kind: str, outputs: int, *inputs: Operand, **attributes: Any) -> Sequence[ir.Value]:
    """A new node. `kind` is the operator's name, after its domain if it has one."""
    domain, _, op_type = kind.rpartition(".")
    given = ir.convenience.convert_attributes({key: value for key, value in attributes.items() if value is not None})
    return ir.Node(domain, op_type, [as_value(item) for item in inputs], given, num_outputs=outputs).outputs


def op(kind: str, *inputs: Operand, **attributes: Any) -> ir.Value:
    return multi_op(kind, 1, *inputs, **attributes)[0]


def like(node: ir.Node, *inputs: Operand, **changed: Any) -> Sequence[ir.Value]:
    """A node of the same operator and name on other inputs. Its outputs have no types yet."""
    attributes = {**node.attributes, **{new.name: new for new in ir.convenience.convert_attributes(changed)}}
    outputs = [ir.Value(name=value.name) for value in node.outputs]
    values = [as_value(item) for item in inputs]
    return ir.Node(node.domain, node.op_type, values, attributes.values(), outputs=outputs, name=node.name).outputs


def clone(nodes: Sequence[ir.Node], replaced: Mapping[ir.Value, ir.Value]) -> dict[ir.Value, ir.Value]:
    """Copies of `nodes` that read the replacements, which have the types of the values that they replace."""
    copies = dict(replaced)
    for node in nodes:
        _clone_node(node, copies)
    return copies


def twin(value: ir.Value) -> ir.Value:
    """A value with the same name, type, shape and data, which nothing reads or produces yet."""
    copy = ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=value.const_value)
    if value.const_value is not None and FOLDED_FROM in value.meta:
        copy.meta[FOLDED_FROM] = value.meta[FOLDED_FROM]
    return copy


def _clone_node(node: ir.Node, copies: dict[ir.Value, ir.Value]) -> ir.Node:
    attributes = [
        ir.AttrGraph(name, _clone_graph(found.as_graph(), copies)) if found.type == ir.AttributeType.GRAPH else found
        for name, found in node.attributes.items()
    ]
    inputs = [value and copies.get(value, value) for value in node.inputs]
    outputs = [twin(value) for value in node.outputs]
    copies.update(zip(node.outputs, outputs, strict=True))
    return ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)


def _clone_graph(graph: ir.Graph, copies: dict[ir.Value, ir.Value]) -> ir.Graph:
    copies.update({value: twin(value) for value in (*graph.inputs, *graph.initializers.values())})
    nodes = [_clone_node(node, copies) for node in graph]
    inputs, outputs = ([copies[value] for value in side] for side in (graph.inputs, graph.outputs))
    constants = [copies[value] for value in graph.initializers.values()]
    return ir.Graph(inputs, outputs, nodes=nodes, initializers=constants, name=graph.name)


def replace(old: ir.Value, new: ir.Value) -> None:
    for reader, index in tuple(old.uses()):
        if new.producer() is not reader:
            reader.replace_input_with(index, new)


def handle(value: ir.Value) -> ir.Value:
    """A new value that all readers of `value` now read. It stays valid when a rewrite replaces `value`."""
    held = op("Identity", value)
    held.type, held.shape = value.type, value.shape
    replace(value, held)
    return held


def reshape(value: ir.Value, shape: Dims) -> ir.Value:
    """`value`, whose shape is static, in another shape."""
    if value.shape is not None and value.shape.is_static() and value.shape.numpy() == tuple(shape):
        return value
    result = op("Reshape", value, shape)
    result.type, result.shape = value.type, ir.Shape(shape)
    return result


def cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """`value` as `dtype`. A value of unknown type is cast in any case."""
    if value.dtype == dtype:
        return value
    result = op("Cast", value, to=dtype.value)
    result.type, result.shape = ir.TensorType(dtype), value.shape
    return result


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
    replace(old, result)
    result.name = old.name
    if graph is not None and new is not None:
        result.type, result.shape, new.name = old.type, old.shape, node.name
        graph.insert_before(node, new)
        for index in [index for index, value in enumerate(graph.outputs) if value is old]:
            graph.outputs[index] = result
        graph.remove(node, safe=True)
