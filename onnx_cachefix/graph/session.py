"""A session on the CPU that reads its weights where they lie, and runs its nodes as they are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_cachefix.graph.ort import CPU, ort, quiet_options
from onnx_cachefix.graph.tensors import Array, Derived, load, raw_bytes, shape_of

# By name.
Weights = Mapping[str, ir.TensorProtocol]


def plain_options(threads: int | None, *, has_arena: bool, spins: bool) -> Any:
    """Return options that rewrite nothing. Threads that do not spin between nodes leave their cores to other calls."""
    options = quiet_options(threads)
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    options.enable_cpu_mem_arena = has_arena
    options.enable_mem_pattern = False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # The nodes run in the order given. The default order would cast many weights before it uses the first.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    return options


def declare_given(graph: onnx.GraphProto, name: str, tensor: ir.TensorProtocol) -> None:
    """Add an initializer without data, which a `Session` is given."""
    stub = graph.initializer.add(name=name, data_type=tensor.dtype.value, dims=shape_of(tensor))
    stub.data_location = onnx.TensorProto.EXTERNAL
    stub.external_data.add(key="location", value="given")


class Session:
    """`bound` are weights that the model takes as inputs, and `given` the bytes of its initializers without data."""

    def __init__(self, model: onnx.ModelProto, options: Any, bound: Weights, given: Weights) -> None:
        files: dict[str, Array] = {}
        self._bound = {name: (tensor, _buffer(tensor, files)) for name, tensor in bound.items()}
        self._given = [
            ort.OrtValue.ortvalue_from_numpy(_buffer(tensor, files)[: tensor.nbytes].reshape(shape_of(tensor)))
            for tensor in given.values()
        ]
        if given:
            options.add_external_initializers(list(given), self._given)
        self.runtime = ort.InferenceSession(model.SerializeToString(), options, [CPU], enable_fallback=False)
        self._idle: list[Any] = []

    @contextmanager
    def binding(self) -> Iterator[Any]:
        """Yield a binding that has the weights and no outputs, and that no other thread is using."""
        try:
            binding = self._idle.pop()
        except IndexError:
            binding = self.runtime.io_binding()
            for name, (tensor, data) in self._bound.items():
                binding.bind_input(name, "cpu", 0, tensor.dtype.value, shape_of(tensor), data.ctypes.data)
        yield binding
        binding.clear_binding_outputs()
        self._idle.append(binding)


def _buffer(tensor: ir.TensorProtocol, files: dict[str, Array]) -> Array:
    """Return bytes that begin with the tensor's."""
    if isinstance(tensor, ir.ExternalTensor) and (tensor.offset or 0) % max(1, int(tensor.dtype.itemsize)) == 0:
        path = str(tensor.location)
        if path not in files:
            files[path] = np.memmap(path, np.uint8, "r")
        return files[path][tensor.offset or 0 :]
    if isinstance(tensor, Derived) and tensor.dtype.itemsize >= 1:
        return np.ascontiguousarray(load(tensor)).reshape(-1).view(np.uint8)
    return np.frombuffer(raw_bytes(tensor), np.uint8)
