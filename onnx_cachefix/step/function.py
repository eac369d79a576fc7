"""The step function: `step(inputs, states) -> (outputs, next states)`. Every stage takes one and leaves it as it is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.fold import Spelling, fold
from onnx_cachefix.graph.nodes import Opsets, kind, operands, read_by, upstream
from onnx_cachefix.graph.paths import readers
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import Region, widened
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.table import CELLS
from onnx_cachefix.step.inputs import CACHE, CONTEXT_ROLES, CONTROL_ROLES, DATA_ROLES, Input, Placement, Role


class Kind(Enum):
    # A buffer in which each token has a slot, such as a KV cache.
    SLOTS = auto()
    # The data of the latest tokens, before a convolution.
    HISTORY = auto()
    # A tensor that each token updates.
    RECURRENT = auto()
    # The position that each slot of a ring holds.
    POSITIONS = auto()


@dataclass(frozen=True, eq=False)
class State:
    """A buffer that the export froze. `written` is `past` with `update` in it, and `next` is the next `past`."""

    kind: Kind
    past: ir.Value
    next: ir.Value
    written: ir.Value
    update: ir.Value
    # The constant that the export left in the buffer's place, or None if an earlier write hands the buffer on.
    frozen: ir.Value | None
    initial: float = 0.0

    @classmethod
    def fed_back(cls, past: ir.Value, present: ir.Value) -> "State":
        """An output that the next call takes as an input, whatever happens between the two."""
        return cls(Kind.RECURRENT, past, present, present, present, past)

    @property
    def write(self) -> ir.Node:
        node = self.written.producer()
        assert node is not None
        return node

    @property
    def is_cell(self) -> bool:
        """Whether it is a state of an LSTM, GRU or RNN operator."""
        return kind(self.write) in CELLS

    def blank(self) -> Array:
        """The state before the first call. In a buffer that several writes share, NaN marks the others' parts."""
        shape, element = dims(self.past), widened(dtype(self.past)).numpy()
        fill = np.nan if self.frozen is None else self.initial
        return np.full(shape, fill, element) if fill else np.zeros(shape, element)  # zeros take no memory until written

    def on(self, copies: Mapping[ir.Value, ir.Value]) -> "State":
        """The same state among copied values."""
        past, following, written, update = (
            copies.get(each, each) for each in (self.past, self.next, self.written, self.update)
        )
        return replace(self, past=past, next=following, written=written, update=update)


@dataclass(frozen=True)
class WithInputs:
    inputs: tuple[Input, ...]

    def with_roles(self, roles: Collection[Role]) -> list[Input]:
        return [each for each in self.inputs if each.role in roles]

    @property
    def tokens(self) -> ir.Value:
        """The token ids, or else the embeddings."""
        return main_input(self.inputs).value


@dataclass(frozen=True)
class Step(WithInputs):
    """Its nodes are whatever the outputs and the next states depend on."""

    outputs: tuple[ir.Value, ...]
    opsets: Opsets
    states: tuple[State, ...] = ()
    # The indices of the outputs that belong to each row's last token alone.
    last_token_outputs: frozenset[int] = frozenset()
    # A step inside an Op takes its data through these, which have no role.
    arguments: tuple[ir.Value, ...] = ()

    @classmethod
    def without_roles(cls, model: Model) -> "Step":
        """A model as a step, before it is known what its inputs mean."""
        return cls(tuple(Input(value, Role.UNUSED) for value in model.inputs), model.outputs, model.opsets)

    def nodes(self) -> list[ir.Node]:
        return upstream([*self.outputs, *(state.next for state in self.states)])

    def states_of(self, *kinds: Kind) -> list[State]:
        return [state for state in self.states if state.kind in kinds]

    @property
    def rows(self) -> int:
        return 1 if self.arguments else dims(self.tokens)[0]

    @property
    def count(self) -> int:
        """The number of tokens in a call."""
        return 1 if self.arguments else dims(self.tokens)[1]

    @property
    def position(self) -> ir.Value:
        """The input that says which slots to write."""
        return slot_input(self.inputs).value

    @property
    def controls(self) -> list[ir.Value]:
        """The positions and the masks."""
        return [each.value for each in self.with_roles(CONTROL_ROLES)]

    @property
    def mask_length(self) -> int:
        return max((each.extent(CACHE) or 0 for each in self.inputs), default=0)

    def controls_at(self, start: int) -> list[Array]:
        """What the controls hold in a call that begins at `start`, with no padding."""
        slots = np.tile(start + np.arange(self.count), (self.rows, 1))
        placement = Placement.of(slots, self.mask_length)
        return [each.control(placement) for each in self.with_roles(CONTROL_ROLES)]

    def region(self, outputs: Sequence[ir.Value], *data: ir.Value) -> Region:
        """The part that computes `outputs`. It takes `data`, and then the controls."""
        return Region([*data, *self.controls], outputs, self.opsets)

    def whole(self, results: Sequence[ir.Value]) -> Region:
        """The region that takes the inputs and the states, and gives `results` and the next states.

        It may write a next state into the array that it was given.
        """
        inputs = [*(each.value for each in self.inputs), *(state.past for state in self.states)]
        outputs = [*results, *(state.next for state in self.states)]
        reading = readers(upstream(outputs))
        overwrites = {
            state.next: state.past
            for state in self.states
            if _only_scatters(state, reading[state.past]) and state.next not in results and state.past not in outputs
        }
        return Region(
            inputs, outputs, self.opsets, whole_model=True, overwrites=overwrites, lent=len(self.states), spins=False
        )

    def copy(self, weights: dict[int, ir.Value] | None = None) -> "Step":
        """The same function on nodes and values of its own. The weights' data is shared.

        Copies that are given one dictionary of `weights` share their constants too.
        """
        nodes = self.nodes()
        read = read_by(nodes)
        leaves = [*(each.value for each in self.inputs), *self.arguments]
        leaves += [value for value in (*read, *self.outputs) if value.producer() is None]
        twins = {value: build.twin(value) for value in dict.fromkeys(leaves)}
        if weights is not None:
            constants = (old for old in twins if old.const_value is not None)
            twins |= {old: weights.setdefault(id(old.const_value), twins[old]) for old in constants}
        return self.on(build.clone(nodes, twins))

    def on(self, copies: Mapping[ir.Value, ir.Value]) -> "Step":
        """The same step among copied values."""
        return replace(
            self,
            inputs=tuple(replace(each, value=copies.get(each.value, each.value)) for each in self.inputs),
            outputs=tuple(copies.get(value, value) for value in self.outputs),
            states=tuple(state.on(copies) for state in self.states),
            arguments=tuple(copies.get(value, value) for value in self.arguments),
        )

    def fold(self, buffers: Collection[str] = (), spell: Spelling | None = None) -> None:
        """Fill in, in place, every shape and small constant. The constants named in `buffers` are not folded."""
        samples = zip(*(self.controls_at(start) for start in (0, 1, 3)), strict=True)
        results = [*self.outputs, *(state.next for state in self.states)]
        fold(results, self.opsets, dict(zip(self.controls, samples, strict=True)), buffers, spell)


def _only_scatters(state: State, reading: Sequence[ir.Node]) -> bool:
    """Return whether the past's one reader is a ScatterND that makes the next state of it."""
    node = state.next.producer()
    if node is None or kind(node) != "ScatterND":
        return False
    return list(reading) == [node] and state.past not in node.inputs[1:]


def main_input(inputs: Sequence[Input]) -> Input:
    """The token ids, or else the embeddings."""
    return min((each for each in inputs if each.role in DATA_ROLES), key=lambda each: each.role is not Role.TOKENS)


def slot_input(inputs: Sequence[Input]) -> Input:
    """The input that says which slots to write: each row's own positions only where there is no other."""
    able = (each for each in inputs if each.role in (Role.POSITIONS, Role.START, Role.ROW_POSITIONS))
    return min(able, key=lambda each: each.role is Role.ROW_POSITIONS)


@dataclass(frozen=True)
class Dependence:
    """Each value is in the first of these sets that applies to it. A value in none is constant."""

    token: frozenset[ir.Value]
    # Computed from a past state, before any token reaches it.
    state: frozenset[ir.Value]
    context: frozenset[ir.Value]
    # Computed from the positions and the masks alone.
    position: frozenset[ir.Value]

    @classmethod
    def of(cls, step: Step) -> "Dependence":
        sets = (
            {*(each.value for each in step.with_roles(DATA_ROLES)), *step.arguments},
            {state.past for state in step.states},
            {each.value for each in step.with_roles(CONTEXT_ROLES)},
            {each.value for each in step.with_roles(CONTROL_ROLES)},
        )
        for node in step.nodes():
            inputs = operands(node)
            for reached in sets:
                if not reached.isdisjoint(inputs):
                    reached.update(node.outputs)
                    break
        return cls(*map(frozenset, sets))

    def is_data(self, value: ir.Value) -> bool:
        """Whether the value depends on the tokens or on the context."""
        return value in self.token or value in self.context

    def varies(self, value: ir.Value) -> bool:
        return self.is_data(value) or value in self.state or value in self.position
