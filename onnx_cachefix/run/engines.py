"""Two ways to run a fixed file while keeping its states between calls."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import brief
from onnx_cachefix.graph.nodes import dtype, kind, operands, upstream
from onnx_cachefix.graph.ort import CPU, ERRORS, quiet_options
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.backends import HOST, Backend, host_value
from onnx_cachefix.run.interface import Interface

# By the input's name.
Feeds = Mapping[str, Array]
# Takes a cache's input and its contents, and returns its new contents.
Change = Callable[[ir.Value, Array], Array]


class Engine(Protocol):
    """Failures of the runtime are raised as `EvaluationError`."""

    def set_states(self, states: Iterable[Array]) -> None: ...

    def get_states(self) -> list[Array]: ...

    def set_context(self, feeds: Feeds) -> None:
        """Keep the inputs that are the same in every call, and what the context file makes of them."""

    def change_states(self, change: Change) -> None:
        """Replace the caches one at a time, so that they are never held twice."""

    def run(self, feeds: Feeds) -> list[Array]:
        """The interface's results."""


class WidenedEngine:
    """On the CPU in float32, with the weights mapped from their file and cast one at a time."""

    def __init__(self, interface: Interface, threads: int | None = None) -> None:
        self._interface, self._threads = interface, threads
        self._inputs = [value for value in interface.model.inputs if value not in dict(interface.states)]
        pasts, presents = zip(*interface.states, strict=True)
        self._pasts, outputs = pasts, [*interface.results, *presents]
        self._region = Region(
            [*self._inputs, *pasts], outputs, interface.model.opsets, whole_model=True, threads=threads
        )
        self._states: list[Array] = []
        self._context: dict[str, Array] = {}

    def set_context(self, feeds: Feeds) -> None:
        self._context = dict(feeds)
        if (first := self._interface.context) is not None:
            region = Region(first.inputs, first.outputs, first.opsets, whole_model=True, threads=self._threads)
            results = region(*(feeds[str(value.name)] for value in first.inputs))
            self._context.update(zip((str(value.name) for value in first.outputs), results, strict=True))

    def set_states(self, states: Iterable[Array]) -> None:
        self._states = list(states)

    def get_states(self) -> list[Array]:
        return self._states

    def change_states(self, change: Change) -> None:
        for index, past in enumerate(self._pasts):
            self._states[index] = change(past, self._states[index])

    def run(self, feeds: Feeds) -> list[Array]:
        feeds = {**self._context, **feeds}
        outputs = self._region(*(feeds[str(value.name)] for value in self._inputs), *self._states)
        split = len(outputs) - len(self._states)
        self._states = outputs[split:]
        return outputs[:split]


class LoadError(EvaluationError):
    """onnxruntime would not make a session of the file."""


class NativeEngine:
    """The file as a user loads it: in its own precision, with its caches in the backend's memory between calls."""

    def __init__(self, interface: Interface, backend: Backend, threads: int | None = None) -> None:
        self._interface, self._backend = interface, backend
        options = quiet_options()
        options.intra_op_num_threads = threads or 0
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with self._reporting(LoadError):
            self._session = backend.open_session(str(interface.model.path), options)
            self._first = backend.open_session(str(interface.context.path), options) if interface.context else None
        self._binding = self._session.io_binding()
        self._types = {each.name: dtype(each.value) for each in interface.inputs}
        self._states: list[Any] = []
        self._context: dict[str, Any] = {}

    @contextlib.contextmanager
    def _reporting(self, failure: type[EvaluationError] = EvaluationError) -> Iterator[None]:
        try:
            with self._backend.quiet():
                yield
        except ERRORS as error:
            raise failure(brief(error)) from error

    def set_states(self, states: Iterable[Array]) -> None:
        self._binding.clear_binding_inputs()
        self._binding.clear_binding_outputs()
        self._states = []
        with self._reporting():
            for array, (past, _) in zip(states, self._interface.states, strict=True):
                self._states.append(self._backend.upload(array, dtype(past)))
            self._bind_states()

    def set_context(self, feeds: Feeds) -> None:
        backend, first = self._backend, self._interface.context
        with self._reporting():
            held = {name: backend.upload(array, self._types[name]) for name, array in feeds.items()}
            if first is not None and self._first is not None:
                binding = self._first.io_binding()
                for value in first.inputs:
                    binding.bind_ortvalue_input(value.name, held[str(value.name)])
                for value in first.outputs:
                    binding.bind_output(value.name, backend.memory, backend.device)
                self._first.run_with_iobinding(binding)
                binding.synchronize_outputs()
                held.update(zip((str(value.name) for value in first.outputs), binding.get_outputs(), strict=True))
            self._context = {str(v.name): held[str(v.name)] for v in self._interface.model.inputs if v.name in held}
            self._bind_context()

    def _bind_context(self) -> None:
        for name, held in self._context.items():
            self._binding.bind_ortvalue_input(name, held)

    def get_states(self) -> list[Array]:
        pasts = (past for past, _ in self._interface.states)
        with self._reporting():
            return [self._backend.download(cache, dtype(past)) for cache, past in zip(self._states, pasts, strict=True)]

    def change_states(self, change: Change) -> None:
        self._binding.clear_binding_inputs()
        self._binding.clear_binding_outputs()
        with self._reporting():
            for index, (past, _) in enumerate(self._interface.states):
                changed = change(past, self._backend.download(self._states[index], dtype(past)))
                self._states[index] = self._backend.upload(changed, dtype(past))
            self._bind_states()

    def _bind_states(self) -> None:
        """Bind each buffer as both past and present. The runtime allocates a cache that grows, beside its past."""
        self._bind_context()
        for (past, present), cache in zip(self._interface.states, self._states, strict=True):
            self._binding.bind_ortvalue_input(past.name, cache)
            if self._interface.grows:
                self._binding.bind_output(present.name, self._backend.memory, self._backend.device)
            else:
                self._binding.bind_ortvalue_output(present.name, cache)

    def run(self, feeds: Feeds) -> list[Array]:
        interface, binding, count = self._interface, self._binding, len(self._states)
        with self._reporting():
            typed = {name: np.require(array, self._types[name].numpy(), "C") for name, array in feeds.items()}
            inputs = {name: host_value(array, self._types[name]) for name, array in typed.items()}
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
                # Older runtimes hand out the binding's own outputs, which binding them again would destroy.
                binding.clear_binding_inputs()
                self._states, self._binding = outputs[:count], self._session.io_binding()
                self._bind_states()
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
