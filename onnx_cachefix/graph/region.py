"""Run any part of a program in onnxruntime, on the CPU and in float32."""

import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_cachefix.errors import brief
from onnx_cachefix.graph.nodes import MICROSOFT, Opsets, attribute, kind, made_by, operands, optional, upstream
from onnx_cachefix.graph.ort import ERRORS
from onnx_cachefix.graph.paths import readers, transposed_matrix
from onnx_cachefix.graph.session import Session, Weights, declare_given, plain_options
from onnx_cachefix.graph.stripes import striped_half_product
from onnx_cachefix.graph.tensors import FLOAT, HALF, Array, load
from onnx_cachefix.graph.values import dtype, is_static, size, sizes_of

# Larger constants are bound where they lie, as inputs: nothing copies them, and the files' paths need not suit the
# runtime's checks.
EMBEDDED_BYTES = 4096
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "softmax_precision", "stash_type")
IR_VERSION = 10


class EvaluationError(Exception):
    """onnxruntime would not load or run a region."""


def widened(element: ir.DataType) -> ir.DataType:
    return FLOAT if element in HALF else element


class Region:
    """The computation from `inputs` to `outputs`, as it is now: later changes to the nodes do not reach it.

    Half precision is widened, because the CPU provider has almost no bfloat16 kernels and because float32 leaves
    no rounding for a mistake to hide in. Half weights are cast where they are used, one at a time.
    """

    def __init__(
        self,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        opsets: Opsets,
        *,
        whole_model: bool = False,
        threads: int | None = None,
        overwrites: Mapping[ir.Value, ir.Value] | None = None,
        lent: int = 0,
        spins: bool = True,
    ) -> None:
        """`overwrites` has the outputs that are written into the array of an input, each with that input.

        The last `lent` outputs are not copied out of the session's memory, all of which they keep alive.
        """
        self._threads, self._spins, self._copied = threads, spins, len(outputs) - lent
        self._loaded: Session | None = None
        self._loading = threading.Lock()
        self._whole_model = whole_model
        self._graph = onnx.GraphProto(name="region")
        self._largest_cast = 0
        self._names: dict[ir.Value, str] = {}
        self._bound: dict[str, ir.TensorProtocol] = {}
        self._given: dict[str, ir.TensorProtocol] = {}
        self._inputs = [(self._declare(value, widened(dtype(value))), widened(dtype(value))) for value in inputs]
        nodes = upstream(outputs, set(inputs))
        self._flipped = _flipped_weights(nodes, outputs) if whole_model else {}
        self._levels = _four_bit_levels(nodes) if whole_model else set()
        for node in (node for node in nodes if node.outputs[0] not in self._flipped):
            if whole_model and (striped := striped_half_product(node, self._flipped)):
                self._add_in_place_of(node, *striped)
            else:
                self._add(node)
        # The index of each output that is written into an input's array, with that of the input.
        self._overwritten: dict[int, int] = {}
        unclaimed = set(made_by(nodes)).difference(inputs)
        for index, value in enumerate(outputs):
            name = self._read(value)
            if value not in unclaimed:  # each output needs a node of its own
                name = self._graph.node.add(op_type="Identity", input=[name], output=[f"%out{index}"]).output[0]
            elif overwrites and value in overwrites:
                self._overwritten[index] = inputs.index(overwrites[value])
            unclaimed.discard(value)
            self._graph.output.add(name=name)
        imports = [
            onnx.helper.make_opsetid(domain, version) for domain, version in sorted({MICROSOFT: 1, **opsets}.items())
        ]
        self._model = onnx.helper.make_model(self._graph, opset_imports=imports, ir_version=IR_VERSION)
        sizes = {value: size(value) for value in made_by(nodes) if is_static(value)}
        self.elements = sum(sizes.values())
        largest = max([self._largest_cast, *(count for value, count in sizes.items() if value not in self._flipped)])
        ends = {*inputs, *(value for index, value in enumerate(outputs) if index not in self._overwritten)}
        # About what a call takes beside the weights: its inputs and outputs, and those of the largest node.
        self.call_bytes = 4 * (sum(map(size, ends)) + 2 * largest) if all(map(is_static, ends)) else None

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal for regions that compute the same, such as the attention of two layers."""
        digest = hashlib.sha256(self._model.SerializeToString())
        digest.update(repr([id(tensor) for tensor in (self._bound | self._given).values()]).encode())
        return digest.digest()

    def __call__(self, *arrays: Array) -> list[Array]:
        """Return the outputs. Several threads may call at once."""
        try:
            with self._loading:
                session = self._loaded = self._loaded or self._session(self._bound)
            fed = [np.require(array, to.numpy(), "C") for array, (_, to) in zip(arrays, self._inputs, strict=True)]
            targets = {index: fed[source] for index, source in self._overwritten.items()}
            with session.binding() as binding:
                for array, (name, _) in zip(fed, self._inputs, strict=True):
                    binding.bind_cpu_input(name, array)
                for index, output in enumerate(self._graph.output):
                    if (target := targets.get(index)) is None:
                        binding.bind_output(output.name)
                    else:
                        binding.bind_output(output.name, "cpu", 0, target.dtype, target.shape, target.ctypes.data)
                session.runtime.run_with_iobinding(binding)
                return self._results(binding, targets)
        except ERRORS as error:
            raise EvaluationError(brief(error)) from error

    def _results(self, binding: Any, targets: Mapping[int, Array]) -> list[Array]:
        if not targets and self._copied == len(self._graph.output):
            return list(binding.copy_outputs_to_cpu())
        held = enumerate(binding.get_outputs())
        return [
            targets[index] if index in targets else np.array(each.numpy(), copy=index < self._copied)
            for index, each in held
        ]

    def output_types(self) -> list[tuple[str, list[Any]]]:
        """What onnxruntime infers for the outputs: for each, a type such as `tensor(float)` and a shape."""
        try:
            return [(output.type, output.shape) for output in self._session({}).runtime.get_outputs()]
        except ERRORS as error:
            raise EvaluationError(brief(error)) from error

    def release(self) -> None:
        """Free the session and unmap the weights. The next call loads them again."""
        self._loaded = None

    def _session(self, bound: Weights) -> Session:
        threads = self._threads if self._whole_model else 1
        options = plain_options(threads, has_arena=self._whole_model, spins=self._spins)
        return Session(self._model, options, bound, self._given)

    def _fresh(self) -> str:
        return f"%{len(self._graph.input)}.{len(self._graph.node)}.{len(self._names)}"

    def _declare(self, value: ir.Value, element: ir.DataType) -> str:
        name = self._names[value] = self._fresh()
        self._graph.input.append(onnx.helper.make_tensor_value_info(name, element.value, sizes_of(value)))
        return name

    def _stored(self, value: ir.Value) -> str:
        """The value's name in the region. A large constant keeps its own type."""
        if value not in self._names:
            tensor = value.const_value
            if tensor is None:
                raise EvaluationError(f"it also reads '{value.name}'")
            if tensor.nbytes > EMBEDDED_BYTES and value in self._levels:
                name = self._names[value] = self._fresh()
                self._given[name] = tensor
                declare_given(self._graph, name, tensor)
            elif tensor.nbytes > EMBEDDED_BYTES:
                self._bound[self._declare(value, tensor.dtype)] = tensor
            else:
                self._names[value] = self._fresh()
                array = load(tensor).astype(widened(tensor.dtype).numpy())
                self._graph.initializer.append(onnx.numpy_helper.from_array(array, self._names[value]))
        return self._names[value]

    def _is_bound_half(self, name: str) -> bool:
        return name in self._bound and self._bound[name].dtype in HALF

    def _widen(self, name: str) -> str:
        result = self._fresh()
        self._graph.node.append(onnx.helper.make_node("Cast", [name], [result], to=FLOAT.value))
        return result

    def _read(self, value: ir.Value) -> str:
        name = self._stored(value)
        if not self._is_bound_half(name):
            return name
        self._largest_cast = max(self._largest_cast, self._bound[name].size)
        return self._widen(name)

    def _add_in_place_of(self, node: ir.Node, result: ir.Value, stand_ins: Mapping[ir.Value, ir.Value]) -> None:
        self._names |= {stand_in: self._stored(value) for stand_in, value in stand_ins.items()}
        for each in upstream([result]):
            self._add(each)
        self._names[node.outputs[0]] = self._names[result]

    def _add(self, node: ir.Node) -> None:
        name = f"{node.name}#{len(self._graph.node)}" if self._whole_model else None
        proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, name=name)
        table = node.inputs[0] if kind(node) in ("Gather", "GatherND", "Slice") else None
        # A part of a weight, such as one row of an embedding, is cheaper to cast than all of it.
        gathers_half = table is not None and self._is_bound_half(self._stored(table))
        read = self._stored if gathers_half else self._read
        proto.input.extend("" if value is None else read(self._flipped.get(value, value)) for value in node.inputs)
        if any(value in self._flipped for value in node.inputs):
            proto.op_type, proto.domain = "FusedMatMul", MICROSOFT
            proto.attribute.append(onnx.helper.make_attribute("transB", 1))
        if node.attributes:
            captured = dict.fromkeys(operands(node)[sum(map(bool, node.inputs)) :])
            with _named({value: self._read(value) for value in captured}):
                proto.attribute.extend(ir.serde.serialize_attribute(found) for found in node.attributes.values())
            _widen_attributes(proto)
        for value in node.outputs:
            self._names[value] = "" if value.name == "" else self._fresh()
            proto.output.append(self._names[value])
        self._graph.node.append(proto)
        if gathers_half:
            self._names[node.outputs[0]] = self._widen(proto.output[0])


@contextmanager
def _named(names: Mapping[ir.Value, str]) -> Iterator[None]:
    """Give values these names for a while. A subgraph refers to outer values by name, and a new one has none."""
    own = {value: value.name for value in names}
    try:
        for value, name in names.items():
            value.name = name
        yield
    finally:
        for value, original in own.items():
            value.name = original


def _flipped_weights(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> dict[ir.Value, ir.Value]:
    """Each transposed weight that only MatMuls read, with the weight. They read it as it lies, which saves a copy."""
    reading, flipped = readers(nodes), {}
    for result in (node.outputs[0] for node in nodes):
        if (weight := transposed_matrix(result)) is not None and weight.const_value is not None:
            is_right_side = all(kind(each) == "MatMul" and each.inputs[0] is not result for each in reading[result])
            is_float = widened(dtype(weight)) == FLOAT
            if is_right_side and is_float and result not in outputs:
                flipped[result] = weight
    return flipped


def _four_bit_levels(nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """Return the weights that must be initializers. Bound as inputs, their products take thirty times as long."""
    products = (node for node in nodes if kind(node) == f"{MICROSOFT}.MatMulNBits" and attribute(node, "bits", 4) == 4)
    return {levels for node in products if (levels := optional(node, 1)) and levels.dtype == ir.DataType.UINT8}


def _widen_tensor(tensor: onnx.TensorProto) -> None:
    if tensor.data_type in HALF:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f"), tensor.name))


def _widen_attributes(node: onnx.NodeProto) -> None:
    for found in node.attribute:
        if found.name in TYPE_ATTRIBUTES and found.i in HALF:
            found.i = FLOAT
        if found.name == "accuracy_level":  # above 0, MatMulNBits rounds its activations
            found.i = 0
        if found.HasField("t"):
            _widen_tensor(found.t)
        if found.HasField("g"):
            for tensor in found.g.initializer:
                _widen_tensor(tensor)
            for info in (*found.g.input, *found.g.output, *found.g.value_info):
                if info.type.tensor_type.elem_type in HALF:
                    info.type.tensor_type.elem_type = FLOAT
            for inner in found.g.node:
                _widen_attributes(inner)
