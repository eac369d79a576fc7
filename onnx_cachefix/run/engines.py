"""Two ways to run a fixed file while keeping its caches between calls."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import onnx_ir as ir

from onnx_cachefix.errors import brief
from onnx_cachefix.graph.nodes import dtype, kind, operands, upstream
from onnx_cachefix.graph.ort import CPU, ERRORS, quiet_options
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.backends import HOST, Backend, host_value
from onnx_cachefix.run.interface import Interface

Feeds = Mapping[ir.Value, Array]
# Takes a cache's input and its contents, and returns its new contents.
Change = Callable[[ir.Value, Array], Array]


class Engine(Protocol):
    """Failures of the runtime are raised as `EvaluationError`."""

    def set_caches(self, caches: Iterable[Array]) -> None: ...

    def get_caches(self) -> list[Array]: ...

    def change_caches(self, change: Change) -> None:
        """Replace the caches one at a time, so that they are never held twice."""

    def run(self, feeds: Feeds) -> list[Array]:
        """The interface's results."""


class WidenedEngine:
    """On the CPU in float32, with the weights mapped from their file and cast one at a time."""

    def __init__(self, interface: Interface) -> None:
        self._inputs = [value for value in interface.model.inputs if value not in dict(interface.caches)]
        pasts, presents = zip(*interface.caches, strict=True)
        self._pasts, outputs = pasts, [*interface.results, *presents]
        self._region = Region([*self._inputs, *pasts], outputs, interface.model.opsets, whole_model=True)
        self._caches: list[Array] = []

    def set_caches(self, caches: Iterable[Array]) -> None:
        self._caches = list(caches)

    def get_caches(self) -> list[Array]:
        return self._caches

    def change_caches(self, change: Change) -> None:
        for index, past in enumerate(self._pasts):
            self._caches[index] = change(past, self._caches[index])

    def run(self, feeds: Feeds) -> list[Array]:
        outputs = self._region(*(feeds[value] for value in self._inputs), *self._caches)
        split = len(outputs) - len(self._caches)
        self._caches = outputs[split:]
        return outputs[:split]


class LoadError(EvaluationError):
    """onnxruntime would not make a session of the file."""


class NativeEngine:
    """The file as a user loads it: in its own precision, with its caches in the backend's memory between calls."""

    def __init__(self, interface: Interface, backend: Backend) -> None:
        self._interface, self._backend = interface, backend
        options = quiet_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with self._reporting(LoadError):
            self._session = backend.open_session(str(interface.model.path), options)
        self._binding = self._session.io_binding()
        self._caches: list[Any] = []

    @contextlib.contextmanager
    def _reporting(self, failure: type[EvaluationError] = EvaluationError) -> Iterator[None]:
        try:
            with self._backend.quiet():
                yield
        except ERRORS as error:
            raise failure(brief(error)) from error

    def set_caches(self, caches: Iterable[Array]) -> None:
        self._binding.clear_binding_inputs()
        self._binding.clear_binding_outputs()
        self._caches = []
        with self._reporting():
            for array, (past, _) in zip(caches, self._interface.caches, strict=True):
                self._caches.append(self._backend.upload(array, dtype(past)))
            self._bind_caches()

    def get_caches(self) -> list[Array]:
        pasts = (past for past, _ in self._interface.caches)
        with self._reporting():
            return [self._backend.download(cache, dtype(past)) for cache, past in zip(self._caches, pasts, strict=True)]

    def change_caches(self, change: Change) -> None:
        self._binding.clear_binding_inputs()
        self._binding.clear_binding_outputs()
        with self._reporting():
            for index, (past, _) in enumerate(self._interface.caches):
                changed = change(past, self._backend.download(self._caches[index], dtype(past)))
                self._caches[index] = self._backend.upload(changed, dtype(past))
            self._bind_caches()

    def _bind_caches(self) -> None:
        """Bind each buffer as both past and present. The runtime allocates a cache that grows, beside its past."""
        for (past, present), cache in zip(self._interface.caches, self._caches, strict=True):
            self._binding.bind_ortvalue_input(past.name, cache)
            if self._interface.grows:
                self._binding.bind_output(present.name, self._backend.memory, self._backend.device)
            else:
                self._binding.bind_ortvalue_output(present.name, cache)

    def run(self, feeds: Feeds) -> list[Array]:
        interface, binding, count = self._interface, self._binding, len(self._caches)
        with self._reporting():
            inputs = {value.name: host_value(array, dtype(value)) for value, array in feeds.items()}
            for name, held in inputs.items():
                binding.bind_ortvalue_input(name, held)
            for value in interface.results:
                binding.bind_output(value.name)
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            outputs = binding.get_outputs()  # in the order of their first binding
            results = zip(outputs[count:], interface.results, strict=True)
            found = [HOST.download(result, dtype(value)) for result, value in results]
            if interface.grows:
                self._caches = outputs[:count]
                self._bind_caches()
        return found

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
