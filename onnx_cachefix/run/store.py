"""Where an engine keeps its states between calls."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_cachefix.graph.ort import ort, quiet_options
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.backends import Backend, host_value


class Store:
    """Makes buffers in a backend's memory, which goes back to the device once they are dropped.

    An OrtValue made on CUDA comes from an arena that keeps all it ever held until the process ends. A session's
    arena can shrink, and ends with its last buffer, so there each buffer is the output of a session that only copies.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._copiers: dict[ir.DataType, Any] = {}

    def upload(self, array: Array, element: ir.DataType) -> Any:
        """Return a copy of `array` in the backend's memory."""
        if self._backend.arena is None:
            return self._backend.upload(array, element)
        if element not in self._copiers:
            # Each buffer then has a block of its own, which no other keeps alive.
            exact = {"arena_extend_strategy": "kSameAsRequested"}
            options = quiet_options()
            options.intra_op_num_threads = 1
            self._copiers[element] = self._backend.open_session(_copying_model(element), options, exact)
        return self._copy(np.require(array, element.numpy(), "C"), element)

    def trim(self) -> None:
        """Give back the memory of the buffers that were dropped. An arena shrinks only at the end of a run."""
        for element in self._copiers:
            self._copy(np.zeros(0, element.numpy()), element)

    def _copy(self, array: Array, element: ir.DataType) -> Any:
        backend, copier, options = self._backend, self._copiers[element], ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"{backend.arena}:{backend.device}")
        binding = copier.io_binding()
        binding.bind_ortvalue_input("x", host_value(array, element))
        binding.bind_output("y", backend.memory, backend.device)
        copier.run_with_iobinding(binding, options)
        binding.synchronize_outputs()
        (buffer,) = binding.get_outputs()
        binding.clear_binding_inputs()  # the buffer may keep its binding alive
        return buffer


def _copying_model(element: ir.DataType) -> bytes:
    source, copy = (onnx.helper.make_tensor_value_info(name, element.value, None) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["y"])], "copy", [source], [copy])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)
    return bytes(model.SerializeToString())
