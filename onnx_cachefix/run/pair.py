"""Run the two graphs of a static pair on one set of states."""

import copy
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx
from onnx import helper

from onnx_cachefix.graph import values
from onnx_cachefix.graph.tensors import FLOAT, HALF, Array
from onnx_cachefix.run.backends import Backend
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.engines import Change, Engine, Feeds, NativeEngine, WidenedEngine

# About how many tokens of a prompt take as long as one step of an answer.
TOKENS_PER_STEP = 8


def pair_calls(fixed: Bundle, count: int, room: int, *, each_token: bool) -> list[tuple[int, int]]:
    """Return the calls for `count` tokens: how many each is given, and how many it takes with its padding.

    Padding must stay within `room` slots, and is overwritten by the tokens that follow.
    """
    prefill = fixed.prefill
    if prefill is None or (each_token and not prefill.has_each_token):
        return [(1, 1)] * count
    size = prefill.call_size
    whole, rest = divmod(count, size)
    # Where only a call's last logits come back, the last token needs a call of its own.
    shared = rest if prefill.has_each_token else rest - 1
    pays = shared > max(1, size // TOKENS_PER_STEP)
    padded = [(shared, size)] if pays and fixed.can_go_back and (whole + 1) * size <= room else []
    return [(size, size)] * whole + padded + [(1, 1)] * (rest - shared * len(padded))


class PairedEngine:
    """An engine for each graph, as a user loads them. The states go over to the one whose call it is."""

    def __init__(self, fixed: Bundle, open_graph: Callable[[Bundle], Engine]) -> None:
        self._fixed, self._holder = fixed, fixed.call_size
        # By the number of tokens in a call.
        self.engines = {graph.call_size: open_graph(graph) for graph in fixed.graphs}

    def fork(self) -> "PairedEngine":
        other = copy.copy(self)
        for size in self.engines.keys() - {self._holder}:  # an engine that was never called has no states to copy
            self.engines[size].set_states(self.get_states())
        other.engines = {size: engine.fork() for size, engine in self.engines.items()}
        return other

    def set_states(self, states: Iterable[Array]) -> None:
        self.engines[self._holder].set_states(states)

    def get_states(self) -> list[Array]:
        return self.engines[self._holder].get_states()

    def change_states(self, change: Change) -> None:
        self.engines[self._holder].change_states(change)

    def set_context(self, feeds: Feeds) -> None:
        for engine in self.engines.values():
            engine.set_context(feeds)

    def run(self, feeds: Feeds) -> list[Array]:
        tokens = self._fixed.tokens
        if (size := feeds[str(tokens.name)].shape[self._fixed.layout_of(tokens).tokens]) != self._holder:
            self.engines[size].set_states(self.get_states())
            self._holder = size
        return self.engines[size].run(feeds)


def open_engine(fixed: Bundle, backend: Backend | None, threads: int | None = None, *, joins: bool = False) -> Engine:
    """Return an engine for all calls of the file, which without a backend runs widened.

    With `joins`, a pair goes into one session if it can, and its weights are held once.
    """

    def open_graph(graph: Bundle) -> Engine:
        return WidenedEngine(graph, threads) if backend is None else NativeEngine(graph, backend, threads)

    if fixed.prefill is None:
        return open_graph(fixed)
    if joins and can_join(fixed, backend):
        assert backend is not None
        return NativeEngine(fixed, backend, threads, joined(fixed, fixed.prefill))
    return PairedEngine(fixed, open_graph)


def can_join(fixed: Bundle, backend: Backend | None) -> bool:
    """Whether it is a pair that runs as well in the branches of an If.

    There a CPU casts each half-precision weight in every call, and a quantised product goes wrong on scales so cast.
    """
    is_wide = fixed.precision == FLOAT and all(tensor.dtype not in HALF for tensor in fixed.model.weights())
    return bool(fixed.prefill and backend and backend.is_host and is_wide)


def arithmetic_on_cpu(engine: Engine) -> list[str]:
    engines = engine.engines.values() if isinstance(engine, PairedEngine) else [engine]
    return sorted({name for each in engines if isinstance(each, NativeEngine) for name in each.arithmetic_on_cpu()})


def joined(fixed: Bundle, prefill: Bundle) -> bytes:
    """Return one model whose If runs the graph that takes the call's number of tokens.

    A session packs a copy of each weight matrix. Equal copies are kept once within a session, but not among sessions.
    """
    one, many = (onnx.load(each.model.path, "protobuf", load_external_data=False) for each in (fixed, prefill))
    inputs, outputs = (
        [_either(*both) for both in zip(*sides, strict=True)]
        for sides in ((one.graph.input, many.graph.input), (one.graph.output, many.graph.output))
    )
    size = onnx.numpy_helper.from_array(np.array(values.size(fixed.tokens), np.int64), "%one")
    weights = _common_weights(one.graph, many.graph)
    outer = {value.name for value in inputs} | {tensor.name for tensor in weights}
    branches = {
        name: _as_branch(each.graph, inputs, outer) for name, each in (("then_branch", one), ("else_branch", many))
    }
    nodes = [
        helper.make_node("Size", [str(fixed.tokens.name)], ["%size"]),
        helper.make_node("Equal", ["%size", size.name], ["%is_one"]),
        helper.make_node("If", ["%is_one"], [value.name for value in outputs], **branches),
    ]
    domains = {each.domain: each for each in (*one.opset_import, *many.opset_import)}
    graph = helper.make_graph(nodes, "pair", inputs, outputs, [size, *weights])
    model = helper.make_model(graph, opset_imports=list(domains.values()), ir_version=one.ir_version)
    return bytes(model.SerializeToString())


def _common_weights(first: onnx.GraphProto, second: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Return the external tensors that both branches can read from outside, so that the file is mapped once."""
    others = {tensor.name: tensor for tensor in second.initializer}
    # A quantised product packs its scales with its levels, if they are constants of its own graph.
    own = {name for node in _all_nodes(first) if node.op_type == "MatMulNBits" for name in node.input[2:]}
    own.update(value.name for value in first.input)
    external = (tensor for tensor in first.initializer if tensor.external_data and tensor.name not in own)
    return [tensor for tensor in external if others.get(tensor.name) == tensor]


def _either(first: onnx.ValueInfoProto, second: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """Return the declaration that suits both."""
    value = copy.deepcopy(first)
    for dim, other in zip(value.type.tensor_type.shape.dim, second.type.tensor_type.shape.dim, strict=True):
        if dim != other:
            dim.Clear()
    return value


def _as_branch(graph: onnx.GraphProto, inputs: list[onnx.ValueInfoProto], outer: set[str]) -> onnx.GraphProto:
    """Return the graph, edited to read the `outer` values. Each input gets its static shape back, for the optimiser."""
    free = [own for own, given in zip(graph.input, inputs, strict=True) if own != given]
    renamed = {value.name: f"%{value.name}" for value in (*free, *graph.output)}
    for node in _all_nodes(graph):
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
    reshapes, constants = [], [tensor for tensor in graph.initializer if tensor.name not in outer]
    for value in free:
        shape = np.array([dim.dim_value for dim in value.type.tensor_type.shape.dim], np.int64)
        constants.append(onnx.numpy_helper.from_array(shape, f"%{value.name}.shape"))
        reshapes.append(helper.make_node("Reshape", [value.name, constants[-1].name], [renamed[value.name]]))
    for value in graph.output:
        value.name = renamed[value.name]
    nodes = [*reshapes, *graph.node]
    return helper.make_graph(nodes, graph.name, [], graph.output, constants, value_info=graph.value_info)


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for found in (found for found in node.attribute if found.HasField("g")):
            yield from _all_nodes(found.g)
