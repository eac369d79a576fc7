"""Two ways to run a fixed file while keeping its caches between calls."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import brief
from onnx_cachefix.graph.nodes import dtype, kind, operands, upstream
from onnx_cachefix.graph.ort import CPU, CUDA, ERRORS, ort, quiet_options
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.interface import Interface
from onnx_cachefix.run.providers import open_session

Feeds = Mapping[ir.Value, Array]


class Engine(Protocol):
    """Failures of the runtime are raised as `EvaluationError`."""

    def set_caches(self, caches: Iterable[Array]) -> None: ...

    def get_caches(self) -> list[Array]: ...

    def run(self, feeds: Feeds) -> list[Array | None]:
        """The interface's results. One that cannot be fetched is None; the logits always can be."""


class WidenedEngine:
    """On the CPU in float32, with the weights mapped from their file and cast one at a time."""

    def __init__(self, interface: Interface) -> None:
        self._inputs = [value for value in interface.model.inputs if value not in dict(interface.caches)]
        pasts, presents = zip(*interface.caches, strict=True)
        outputs = [*interface.results, *presents]
        self._region = Region([*self._inputs, *pasts], outputs, interface.model.opsets, whole_model=True)
        self._caches: list[Array] = []

    def set_caches(self, caches: Iterable[Array]) -> None:
        self._caches = list(caches)

    def get_caches(self) -> list[Array]:
        return self._caches

    def run(self, feeds: Feeds) -> list[Array | None]:
        outputs = self._region(*(feeds[value] for value in self._inputs), *self._caches)
        split = len(outputs) - len(self._caches)
        self._caches = outputs[split:]
        return [*outputs[:split]]


class Buffer:
    """A tensor on a device. It is held as raw integers, because onnxruntime takes no bfloat16 array."""

    def __init__(self, array: Array, element: ir.DataType, device: str) -> None:
        self.element, self.shape, self.device = element, array.shape, device
        raw = np.ascontiguousarray(array, element.numpy()).view(f"u{int(element.itemsize)}").ravel()
        # An empty cache needs an address too.
        self._value = ort.OrtValue.ortvalue_from_numpy(raw if raw.size else np.zeros(1, raw.dtype), device, 0)

    def bind(self, method: Any, value: ir.Value) -> None:
        method(value.name, self.device, 0, self.element.value, self.shape, self._value.data_ptr())

    def numpy(self) -> Array:
        raw: Array = self._value.numpy()[: math.prod(self.shape)].copy()
        return raw.view(self.element.numpy()).reshape(self.shape)


class NativeEngine:
    """The file as a user loads it: in its own precision, with each cache bound in place on the provider's device."""

    def __init__(self, interface: Interface, provider: str) -> None:
        self._interface, self._device = interface, "cuda" if provider == CUDA else "cpu"
        options = quiet_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            self._session = open_session(str(interface.model.path), provider, options)
        except ERRORS as error:
            raise EvaluationError(brief(error)) from error
        self._binding = self._session.io_binding()
        self._caches: list[Buffer] = []
        self._bound = False

    def set_caches(self, caches: Iterable[Array]) -> None:
        self._caches = []
        try:
            for array, (past, _) in zip(caches, self._interface.caches, strict=True):
                self._caches.append(Buffer(array, dtype(past), self._device))
        except ERRORS as error:
            raise EvaluationError(brief(error)) from error
        self._bound = False

    def get_caches(self) -> list[Array]:
        return [cache.numpy() for cache in self._caches]

    def run(self, feeds: Feeds) -> list[Array | None]:
        try:
            return self._run(feeds)
        except ERRORS as error:
            raise EvaluationError(brief(error)) from error

    def _run(self, feeds: Feeds) -> list[Array | None]:
        interface, binding = self._interface, self._binding
        rows, count = feeds[interface.tokens].shape
        for value, array in feeds.items():
            binding.bind_cpu_input(value.name, array)
        logits, *others = interface.results
        shape = _sized(logits, rows, count)
        fetched = None if shape is None else Buffer(np.empty(shape, dtype(logits).numpy()), dtype(logits), "cpu")
        by_runtime = [value for value in others if value.dtype != ir.DataType.BFLOAT16]
        if fetched is None:
            by_runtime.insert(0, logits)
        if by_runtime:  # these come first, so that they can be told from the caches
            binding.clear_binding_outputs()
            self._bound = False
        for value in by_runtime:
            binding.bind_output(value.name)
        if fetched is not None:
            fetched.bind(binding.bind_output, logits)
        pasts = self._caches
        if interface.grows:
            self._caches = [self._longer(past, count) for past in pasts]
        if interface.grows or not self._bound:
            for (past, present), before, after in zip(interface.caches, pasts, self._caches, strict=True):
                before.bind(binding.bind_input, past)
                after.bind(binding.bind_output, present)
            self._bound = True
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        found = {
            value: out.numpy()
            for value, out in zip(by_runtime, binding.get_outputs() if by_runtime else (), strict=False)
        }
        if fetched is not None:
            found[logits] = fetched.numpy()
        return [found.get(value) for value in interface.results]

    def _longer(self, cache: Buffer, count: int) -> Buffer:
        rows, heads, length, width = cache.shape
        return Buffer(
            np.empty((rows, heads, length + count, width), cache.element.numpy()), cache.element, self._device
        )

    def arithmetic_on_cpu(self) -> list[str]:
        """The operators on token data that the CPU provider runs. Arithmetic on shapes is put there on purpose."""
        data = {self._interface.tokens}
        bookkeeping = set()
        for node in upstream(self._interface.model.outputs):
            if kind(node) == "Shape" or data.isdisjoint(operands(node)):
                bookkeeping.add(node.name)
            else:
                data.update(node.outputs)
        parts = (part for part in self._session.get_provider_graph_assignment_info() if part.ep_name == CPU)
        return sorted({node.op_type for part in parts for node in part.get_nodes() if node.name not in bookkeeping})


def _sized(value: ir.Value, rows: int, count: int) -> list[int] | None:
    known = {"batch_size": rows, "sequence_length": count}
    shape = [dim if isinstance(dim, int) else known.get(str(dim), -1) for dim in value.shape or [-1]]
    return None if -1 in shape else shape
