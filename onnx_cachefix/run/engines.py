"""Two ways to run a fixed file while keeping its states between calls."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import brief
from onnx_cachefix.graph.nodes import kind, operands, upstream
from onnx_cachefix.graph.ort import CPU, ERRORS, one_node_model, ort, quiet_options
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import Dims, dtype
from onnx_cachefix.run.backends import HOST, Backend, host_value
from onnx_cachefix.run.bundle import Bundle, Member
from onnx_cachefix.run.ports import Port

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
# By the input's name.
Feeds = Mapping[str, Array]
# Takes a state's port and its contents, and returns its new contents.
Change = Callable[[Port, Array], Array]


class LoadError(EvaluationError):
    """onnxruntime would not make a session of the file."""


class Engine(Protocol):
    """Failures of the runtime are raised as `EvaluationError`."""

    def set_states(self, states: Iterable[Array]) -> None: ...

    def get_states(self) -> list[Array]: ...

    def set_context(self, feeds: Feeds) -> None:
        """Keep the inputs that are the same in every call, and what the linked graphs make of them."""

    def change_states(self, change: Change) -> None:
        """Replace the caches one at a time, so that they are never held twice."""

    def run(self, feeds: Feeds) -> list[Array]:
        """The interface's results."""

    def fork(self) -> "Engine":
        """Return an engine on the same weights, with a copy of the states. The two may run in different threads."""


class WidenedEngine:
    """On the CPU in float32, with the weights mapped from their file and cast one at a time."""

    def __init__(self, interface: Bundle, threads: int | None = None, *, in_place: bool = False) -> None:
        """`in_place` spares copying the caches in each call: it overwrites the arrays that `set_states` was given."""
        self._interface, self._threads = interface, threads
        pasts = [port.past for port in interface.ports]
        self._inputs = [value for value in interface.model.inputs if value not in pasts]
        outputs = [*interface.results, *(port.present for port in (*interface.context_ports, *interface.ports))]
        # The context's ports that the next call fills.
        self._unfilled: Sequence[Port] = ()
        overwrites = {port.present: port.past for port in interface.caches if in_place and port.in_place}
        self._region = Region(
            [*self._inputs, *pasts],
            outputs,
            interface.model.opsets,
            whole_model=True,
            threads=threads,
            overwrites=overwrites,
        )
        self._once, each_call = interface.schedule()
        self._each_call = [_widened(member.model, threads) for member in each_call]
        self._states: list[Array] = []
        self._context: dict[str, Array] = {}
        # Forks share the regions, and each region has one binding.
        self._lock = threading.Lock()

    def fork(self) -> "WidenedEngine":
        other = copy.copy(self)
        other._states, other._context = [state.copy() for state in self._states], dict(self._context)
        return other

    def set_context(self, feeds: Feeds) -> None:
        self._context = {**feeds, **_empty_context_ports(self._interface, feeds)}
        self._unfilled = self._interface.context_ports
        for member in self._once:
            self._context |= _widened(member.model, self._threads)(self._context)

    def set_states(self, states: Iterable[Array]) -> None:
        self._states = list(states)

    def get_states(self) -> list[Array]:
        return self._states

    def change_states(self, change: Change) -> None:
        for index, port in enumerate(self._interface.ports):
            self._states[index] = change(port, self._states[index])

    def run(self, feeds: Feeds) -> list[Array]:
        feeds = {**self._context, **feeds}
        with self._lock:
            for run in self._each_call:
                feeds |= run(feeds)
            outputs = self._region(*(feeds[str(value.name)] for value in self._inputs), *self._states)
        count = len(self._interface.results)
        self._context |= {str(port.past.name): new for port, new in zip(self._unfilled, outputs[count:], strict=False)}
        self._states, self._unfilled = outputs[len(outputs) - len(self._states) :], ()
        return outputs[:count]


def _widened(model: Model, threads: int | None) -> Callable[[Feeds], dict[str, Array]]:
    """Return a function from the model's inputs to its outputs, both by name."""
    region = Region(model.inputs, model.outputs, model.opsets, whole_model=True, threads=threads)
    taken, given = model.input_names, model.output_names
    return lambda feeds: dict(zip(given, region(*(feeds[name] for name in taken)), strict=True))


def _empty_context_ports(interface: Bundle, context: Feeds) -> dict[str, Array]:
    rows = max(map(len, context.values())) if interface.context_ports else 0
    return {str(port.past.name): np.zeros((rows, 0, 0, 0), np.float32) for port in interface.context_ports}


class _Store:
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
            model = one_node_model("Identity", 18, element.value)
            self._copiers[element] = self._backend.open_session(model, quiet_options(threads=1), exact)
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


class _BoundCall:
    """A call on the host whose buffers are still bound, so that another of its shapes only has to fill them."""

    def __init__(self, inputs: Feeds, result: Array) -> None:
        self._inputs, self.result = inputs, result

    def filled_with(self, feeds: Feeds) -> bool:
        """Copy the feeds into the buffers, and return whether they fitted."""
        for name, array in feeds.items():
            if (buffer := self._inputs.get(name)) is None or buffer.shape != array.shape:
                return False
            buffer[...] = array
        return len(feeds) == len(self._inputs)


class NativeEngine:
    """The file as a user loads it: in its own precision, with its caches in the backend's memory between calls."""

    def __init__(self, interface: Bundle, backend: Backend, threads: int | None = None, graph: bytes = b"") -> None:
        """`graph` is loaded in the place of the decoder's file, and reads the weights beside that."""
        self._interface, self._backend, self._store = interface, backend, _Store(backend)
        # Forks run side by side on a CPU. A device has one queue, and one logger that is silenced meanwhile.
        self._lock = contextlib.nullcontext() if backend.is_host else threading.RLock()
        options = quiet_options(threads)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if graph:
            options.add_session_config_entry(WEIGHTS_FOLDER, str(interface.model.path.absolute().parent))
        with self._reporting(LoadError):
            self._session = backend.open_session(graph or str(interface.model.path), options)
            written = (each for each in interface.linked if each.purpose in interface.files)
            self._sessions = {each: backend.open_session(str(each.model.path), options) for each in written}
        self._once, self._each_call = interface.schedule()
        self._taken = set(interface.model.input_names)
        self._binding = self._session.io_binding()
        self._types = {str(value.name): dtype(value) for model in interface.models for value in model.inputs}
        self._unfilled: Sequence[Port] = ()
        self._states: list[Any] = []
        self._context: dict[str, Any] = {}
        self._bound: _BoundCall | None = None
        # The shape of the one result, by that of the tokens, for calls that can be a `_BoundCall`.
        self._result_shapes: dict[Dims, Dims] = {}

    @contextlib.contextmanager
    def _reporting(self, failure: type[EvaluationError] = EvaluationError) -> Iterator[None]:
        try:
            with self._lock, self._backend.quiet():
                yield
        except ERRORS as error:
            raise failure(brief(error)) from error

    def fork(self) -> "NativeEngine":
        other = copy.copy(self)
        other._binding, other._context = self._session.io_binding(), dict(self._context)
        other.set_states(self.get_states())
        return other

    def set_states(self, states: Iterable[Array]) -> None:
        self._binding.clear_binding_inputs()
        self._binding.clear_binding_outputs()
        self._states = []
        with self._reporting():
            self._store.trim()
            for array, port in zip(states, self._interface.ports, strict=True):
                self._states.append(self._store.upload(array, dtype(port.past)))
            self._store.trim()
            self._bind_states()

    def set_context(self, feeds: Feeds) -> None:
        feeds, self._unfilled = {**feeds, **_empty_context_ports(self._interface, feeds)}, self._interface.context_ports
        for member in self._once:
            if member not in self._sessions:  # it is a part of another graph, and has no file to load
                feeds |= _widened(member.model, None)(feeds)
        wanted = self._taken.union(*(member.model.input_names for member in self._sessions))
        with self._reporting():
            held = {name: self._backend.upload(feeds[name], self._types[name]) for name in wanted & feeds.keys()}
            for member in (each for each in self._once if each in self._sessions):
                held |= self._run_member(member, held)
            kept = self._taken.union(*(member.model.input_names for member in self._each_call))
            self._context = {name: held[name] for name in kept & held.keys()}
            self._bind_inputs(self._context)

    def _run_member(self, member: Member, held: Mapping[str, Any]) -> dict[str, Any]:
        """Return a linked graph's outputs by name. They stay in the backend's memory."""
        session, names = self._sessions[member], member.model.output_names
        binding = session.io_binding()
        for name in member.model.input_names:
            binding.bind_ortvalue_input(name, held[name])
        for name in names:
            binding.bind_output(name, self._backend.memory, self._backend.device)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return dict(zip(names, binding.get_outputs(), strict=True))

    def _bind_inputs(self, held: Mapping[str, Any]) -> None:
        """Bind those that the decoder takes."""
        self._bound = None
        for name in self._taken & held.keys():
            self._binding.bind_ortvalue_input(name, held[name])

    def get_states(self) -> list[Array]:
        pasts = (port.past for port in self._interface.ports)
        with self._reporting():
            return [self._backend.download(cache, dtype(past)) for cache, past in zip(self._states, pasts, strict=True)]

    def change_states(self, change: Change) -> None:
        self._binding.clear_binding_inputs()
        self._binding.clear_binding_outputs()
        with self._reporting():
            for index, port in enumerate(self._interface.ports):
                changed = change(port, self._backend.download(self._states[index], dtype(port.past)))
                self._states[index] = self._store.upload(changed, dtype(port.past))
            self._store.trim()
            self._bind_states()

    def _bind_states(self) -> None:
        """Bind each buffer as both past and present. The runtime allocates a cache that grows, beside its past."""
        self._bind_inputs(self._context)
        for port, cache in zip(self._interface.ports, self._states, strict=True):
            self._binding.bind_ortvalue_input(port.past.name, cache)
            if port.in_place:
                self._binding.bind_ortvalue_output(port.present.name, cache)
            else:
                self._binding.bind_output(port.present.name, self._backend.memory, self._backend.device)

    def run(self, feeds: Feeds) -> list[Array]:
        # After a step's weights have passed through the CPU's caches, each line of Python is slow.
        try:
            call = self._bound if self._bound and self._bound.filled_with(feeds) else self._bind_known_call(feeds)
            if call is None:
                return self._bind_and_run(feeds)
            self._session.run_with_iobinding(self._binding)
        except ERRORS as error:
            self._bound = None
            raise EvaluationError(brief(error)) from error
        return [call.result.copy()]

    def _bind_known_call(self, feeds: Feeds) -> _BoundCall | None:
        """Bind a call whose result's shape has been seen. That spares asking the runtime for every output."""
        if self._unfilled or (shape := self._result_shapes.get(feeds[str(self._interface.tokens.name)].shape)) is None:
            return None
        (value,) = self._interface.results
        typed, result = self._typed(feeds), np.empty(shape, dtype(value).numpy())
        self._bind_inputs({name: host_value(array, self._types[name]) for name, array in typed.items()})
        self._binding.bind_ortvalue_output(value.name, host_value(result, dtype(value)))
        self._bound = _BoundCall(typed, result)
        return self._bound

    def _typed(self, feeds: Feeds) -> Feeds:
        return {name: np.array(array, self._types[name].numpy(), order="C") for name, array in feeds.items()}

    def _bind_and_run(self, feeds: Feeds) -> list[Array]:
        interface, binding, count = self._interface, self._binding, len(self._states)
        can_repeat = self._backend.is_host and interface.in_place and not (self._each_call or self._unfilled)
        with self._reporting():
            typed = self._typed(feeds)
            inputs = {name: host_value(array, self._types[name]) for name, array in typed.items()}
            for member in self._each_call:
                inputs |= self._run_member(member, self._context | inputs)
            self._bind_inputs(inputs)
            if interface.in_place and not self._backend.is_host:
                # A state that the CPU reads is copied when it is bound, so the last call's copy is out of date.
                for port, cache in zip(interface.ports, self._states, strict=True):
                    binding.bind_ortvalue_input(port.past.name, cache)
            for value in interface.results:
                binding.bind_output(value.name)
            for port in self._unfilled:
                binding.bind_output(port.present.name, self._backend.memory, self._backend.device)
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            outputs = binding.get_outputs()  # in the order of their first binding
            filled = zip(self._unfilled, outputs[count + len(interface.results) :], strict=True)
            self._context |= {str(port.past.name): held for port, held in filled}
            results, self._unfilled = zip(outputs[count:], interface.results, strict=False), ()
            found = [HOST.download(result, dtype(value)) for result, value in results]
            if can_repeat and len(found) == 1:
                self._result_shapes[feeds[str(interface.tokens.name)].shape] = found[0].shape
            if not interface.in_place:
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
