"""Read a model without its weights, in one plain form whatever wrote it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from onnx_cachefix.errors import UsageError, brief
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Opsets, kind, optional, read_by, subgraphs, upstream
from onnx_cachefix.graph.tensors import INT64, load, shape_of
from onnx_cachefix.graph.validate import LFS_POINTER, Damaged, all_nodes, real_location, resolve_external_data, validate
from onnx_cachefix.options import BASE_OPSET

MAX_PROTO_BYTES = onnx.checker.MAXIMUM_PROTOBUF
CHANGED_MEANING = ("GroupNormalization", "RoiAlign")


@dataclass(frozen=True)
class Model:
    """A model's interface. Its nodes hang from the outputs; constants are values with a `const_value`."""

    path: Path
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    opsets: Opsets
    ir_version: int
    metadata: Mapping[str, str] = field(default_factory=dict)
    graph_metadata: Mapping[str, str] = field(default_factory=dict)
    data_files: frozenset[Path] = frozenset()
    # By name, what each input holds if a caller leaves it out.
    defaults: Mapping[str, ir.TensorProtocol] = field(default_factory=dict)

    @property
    def input_names(self) -> list[str]:
        return [str(value.name) for value in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [str(value.name) for value in self.outputs]

    def used_values(self) -> Collection[ir.Value]:
        """Every value that a live node reads, in the order of the nodes."""
        return dict.fromkeys(read_by(upstream(self.outputs)))

    def with_constants(self, tensors: Mapping[str, ir.TensorProtocol]) -> "Model":
        """A copy in which the inputs of these names are constants."""
        given = {
            value: build.weight(tensors[name], name) for value in self.inputs if (name := str(value.name)) in tensors
        }
        copies = build.clone(upstream(self.outputs) if given else [], given)
        inputs = tuple(value for value in self.inputs if value not in given)
        return replace(self, inputs=inputs, outputs=tuple(copies.get(value, value) for value in self.outputs))

    def constants(self) -> dict[ir.Value, ir.TensorProtocol]:
        return {value: value.const_value for value in self.used_values() if value.const_value is not None}

    def weights(self) -> list[ir.TensorProtocol]:
        return list(self.constants().values())


def read(path: Path) -> Model:
    try:
        proto = _parse(path)
        validate(proto)
        data_files = resolve_external_data(proto, path)
        return _detach(_deserialize(proto), path, frozenset(data_files))
    except Damaged as problem:
        raise UsageError(f"'{path}' {problem}.") from None
    except OSError as error:
        raise UsageError(f"Cannot read '{error.filename or path}': {error.strerror}. Check the path.") from error


def _parse(path: Path) -> onnx.ModelProto:
    if path.is_dir():
        raise Damaged("is a folder. Name the .onnx file in it")
    length = path.stat().st_size
    if not path.is_file() or length == 0:
        raise Damaged("is empty. Export or copy it again")
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(LFS_POINTER):
        raise Damaged("is a Git LFS pointer, not the model. Run `git lfs pull`")
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < length:
        raise Damaged("is a safetensors checkpoint, not an ONNX file. Export the model with torch.onnx.export first")
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05")):
        raise Damaged(
            "is a PyTorch file or an archive, not an ONNX file. Export the model with torch.onnx.export first"
        )
    if length > MAX_PROTO_BYTES:
        raise Damaged("is larger than an ONNX graph can be. If it holds weights, pass the .onnx file beside it")
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        raise Damaged("is truncated, nested too deeply, or not an ONNX file. Export or copy it again") from None


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    for node in all_nodes(proto):
        del node.metadata_props[:]  # stack traces, which are most of a graph's bytes
        node.ClearField("doc_string")
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            # An exporter may write a size that it has found to be fixed as a symbol with that number for its name.
            if re.fullmatch("[1-9][0-9]{0,8}", dim.dim_param):
                dim.dim_value = int(dim.dim_param)
    try:
        return ir.serde.deserialize_model(onnx.inliner.inline_local_functions(proto) if proto.functions else proto)
    except (ir.serde.SerdeError, onnx.checker.ValidationError, ValueError, TypeError, RuntimeError) as error:
        raise Damaged(f"is damaged: {brief(error.__cause__ or error)}. Export or copy it again") from error


def _detach(model: ir.Model, path: Path, data_files: frozenset[Path]) -> Model:
    graph = model.graph
    opsets = {"" if domain == "ai.onnx" else domain: version for domain, version in graph.opset_imports.items()}
    defaults = _take_defaults(graph)
    inputs = tuple(value for value in graph.inputs if value.const_value is None)
    # Each output gets a node of its own, so that a rewrite can replace any other value.
    outputs = tuple(build.op("Identity", value) for value in graph.outputs)
    for declared, output in zip(graph.outputs, outputs, strict=True):
        output.name, output.type, output.shape = declared.name, declared.type, declared.shape
    for value in graph.initializers.values():
        _adopt(value, value.const_value, in_memory=False)
    nodes = list(graph)
    graph.outputs.clear()
    graph.inputs.clear()
    graph.initializers.clear()
    graph.remove(nodes)
    for node in nodes:
        _normalise(node, opsets[""], nested=False)
    opsets[""] = max(opsets[""], BASE_OPSET)
    metadata = dict(model.metadata_props), dict(graph.metadata_props)
    return Model(path, inputs, outputs, opsets, model.ir_version, *metadata, data_files, defaults)


def _take_defaults(graph: ir.Graph) -> dict[str, ir.TensorProtocol]:
    """Make plain inputs of those that are initializers too, unless the exporter has listed its weights so."""
    listed = {value: value.const_value for value in graph.inputs if value.const_value is not None}
    # An optimiser may have added constants of its own since.
    stored = sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value is not None)
    if 2 * sum(tensor.nbytes for tensor in listed.values()) > stored:
        return {}
    for value in listed:
        value.const_value = None
    return {str(value.name): _relocated(tensor, in_memory=False) for value, tensor in listed.items()}


def _adopt(value: ir.Value, tensor: ir.TensorProtocol | None, *, in_memory: bool) -> None:
    if tensor is not None:
        value.const_value = _relocated(tensor, in_memory=in_memory)
        build.typed(value, tensor.dtype, shape_of(tensor))


def _relocated(tensor: ir.TensorProtocol, *, in_memory: bool) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    location = real_location(str(tensor.location))
    stored = ir.ExternalTensor(location, tensor.offset, None, tensor.dtype, shape=tensor.shape, name=tensor.name)
    return ir.Tensor(load(stored), name=tensor.name) if in_memory else stored


def _normalise(node: ir.Node, opset: int, *, nested: bool) -> None:
    if kind(node) == "Constant" and not nested:
        value = ir.Value(name=node.outputs[0].name)
        _adopt(value, _constant_tensor(node), in_memory=False)
        build.replace(node.outputs[0], value)
        return
    for name, found in list(node.attributes.items()):
        if found.type == ir.AttributeType.TENSOR:
            node.attributes[name] = ir.AttrTensor(name, _relocated(found.as_tensor(), in_memory=True))
    for graph in subgraphs(node):
        for value in graph.initializers.values():
            _adopt(value, value.const_value, in_memory=True)
        for inner in graph:
            _normalise(inner, opset, nested=True)
    # Given int32 positions, torch's exporter writes indices that the standard forbids.
    indices = optional(node, 1) if kind(node) in ("GatherND", "ScatterND") and not nested else None
    if indices is not None and indices.dtype == ir.DataType.INT32:
        node.replace_input_with(1, build.cast(indices, INT64))
    if opset < BASE_OPSET and not node.domain:
        _upgrade(node)


def _constant_tensor(node: ir.Node) -> ir.TensorProtocol:
    try:
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
    except (ValueError, TypeError):
        tensor = None
    if tensor is None or tensor.dtype == ir.DataType.STRING:
        raise Damaged(f"has a Constant, '{node.outputs[0].name}', that holds no dense numbers. Export it again")
    return tensor


def _upgrade(node: ir.Node) -> None:
    """From opset 13 or later to `BASE_OPSET`. onnx's converter would need the weights, and a graph in order."""
    # With one output, an old BatchNormalization means what a new one does.
    if node.op_type in CHANGED_MEANING or (node.op_type == "BatchNormalization" and len(node.outputs) > 1):
        raise Damaged(f"uses {node.op_type} at an old opset. Export it again with opset {BASE_OPSET} or later")
    if node.op_type.startswith("Reduce") and "axes" in node.attributes:
        axes = build.literal(list(node.attributes.pop("axes").as_ints()), INT64)
        node.resize_inputs(2)
        node.replace_input_with(1, axes)
    if node.op_type == "Split" and len(node.inputs) == 1:
        node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
