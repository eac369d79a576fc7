"""Infer the types and shapes of one node's outputs from its inputs."""

from collections.abc import Hashable, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnx_cachefix.errors import brief
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Opsets, describe, kind, operands, subgraphs
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import FLOAT, HALF, load, raw_bytes
from onnx_cachefix.graph.values import dtype, is_static, size, sizes_of

# Shapes, axes and bounds are no longer than this.
PARAMETER_ELEMENTS = 64
LIST_MAKERS = ("SequenceConstruct", "SplitToSequence")
Inferred = list[tuple[ir.DataType | None, Sequence[int | None] | None]]


class InvalidNode(Exception):
    """A node whose inputs or attributes contradict its operator."""


def signature(node: ir.Node, elements: int) -> Hashable:
    """All that decides a node's result, given that only constants of up to `elements` matter."""

    def summary(value: ir.Value | None) -> Hashable:
        if value is None:
            return None
        tensor = value.const_value
        data = raw_bytes(tensor) if tensor is not None and tensor.size <= elements else None
        return value.dtype, str(value.shape), data

    return kind(node), len(node.outputs), attributes_key(node), tuple(map(summary, node.inputs))


def attributes_key(node: ir.Node) -> Hashable:
    def summary(found: ir.Attr) -> Hashable:
        if found.type == ir.AttributeType.TENSOR:
            return found.value.dtype, str(found.value.shape), raw_bytes(found.value)
        return id(found) if found.type == ir.AttributeType.GRAPH else repr(found.value)

    return tuple((name, summary(found)) for name, found in sorted(node.attributes.items()))


class Shapes:
    """Shape inference that remembers its answers, since layers repeat."""

    def __init__(self, opsets: Opsets) -> None:
        self.opsets = opsets
        self._known: dict[Hashable, Inferred] = {}

    def infer(self, node: ir.Node) -> None:
        key = signature(node, PARAMETER_ELEMENTS)
        if key not in self._known:
            self._known[key] = self._ask(node)
        for value, (element, shape) in zip(node.outputs, self._known[key], strict=True):
            value.type = None if element is None else ir.TensorType(element)
            value.shape = None if shape is None else ir.Shape(shape)
        if kind(node) == "Reshape":
            before, after = operands(node)[0], node.outputs[0]
            if is_static(before) and is_static(after) and size(before) != size(after):
                raise InvalidNode(f"{describe(node)} cannot turn {before.shape} into {after.shape}")

    def op(self, name: str, *inputs: build.Operand, **attributes: Any) -> ir.Value:
        """`build.op`, with the result's type and shape filled in."""
        result = build.op(name, *inputs, **attributes)
        node = result.producer()
        assert node is not None
        self.infer(node)
        return result

    def _ask(self, node: ir.Node) -> Inferred:
        # Lists get no type. onnx would refuse one of bfloat16, which torch writes all the same.
        if kind(node) in LIST_MAKERS or not all(isinstance(value.type, ir.TensorType) for value in operands(node)):
            return [(None, None)] * len(node.outputs)
        if node.domain == "" and onnx.defs.has(node.op_type, self.opsets[""]):
            return self._ask_onnx(node)
        return self._ask_onnxruntime(node)

    def _ask_onnx(self, node: ir.Node) -> Inferred:
        # Subgraphs refer to outer values by name.
        keep_names = bool(subgraphs(node))
        names = {value: str(value.name) if keep_names else f"in{n}" for n, value in enumerate(operands(node))}
        outputs = [f"%out{index}" for index in range(len(node.outputs))]
        proto = onnx.helper.make_node(node.op_type, [names[value] if value else "" for value in node.inputs], outputs)
        proto.attribute.extend(ir.serde.serialize_attribute(found) for found in node.attributes.values())
        types = {name: onnx.helper.make_tensor_type_proto(dtype(v).value, sizes_of(v)) for v, name in names.items()}
        small = {name: v.const_value for v, name in names.items() if v.const_value and size(v) <= PARAMETER_ELEMENTS}
        data = {name: onnx.numpy_helper.from_array(load(tensor), name) for name, tensor in small.items()}
        schema = onnx.defs.get_schema(node.op_type, self.opsets[""])
        imports = [onnx.helper.make_opsetid(*item) for item in self.opsets.items()]
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
            raise InvalidNode(f"{describe(node)}: {brief(error)}") from error
        return [_read_type(found.get(name)) for name in outputs]

    def _ask_onnxruntime(self, node: ir.Node) -> Inferred:
        """For operators that only onnxruntime knows, such as quantised and fused ones."""
        inputs = list(dict.fromkeys(operands(node)))
        named = [value for value in node.outputs if value.name != ""]
        try:
            found = dict(zip(named, Region(inputs, named, self.opsets).output_types(), strict=True))
        except EvaluationError as error:
            raise InvalidNode(f"{describe(node)}: {error}") from error
        # The region was widened, and such operators return floats of the type that they take.
        floating = next((dtype(value) for value in inputs if value.dtype in HALF), FLOAT)
        inferred: Inferred = []
        for value in node.outputs:
            name, shape = found.get(value, ("", None))
            element = ir.DataType.__members__.get(name.removeprefix("tensor(").removesuffix(")").upper())
            known = [dim if isinstance(dim, int) else None for dim in shape] if shape else None
            inferred.append((floating if element == FLOAT else element, known))
        return inferred


def _read_type(proto: onnx.TypeProto | None) -> tuple[ir.DataType | None, Sequence[int | None] | None]:
    if proto is None or not proto.tensor_type.elem_type:
        return None, None
    tensor = proto.tensor_type
    shape = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
    return ir.DataType(tensor.elem_type), shape if tensor.HasField("shape") else None
