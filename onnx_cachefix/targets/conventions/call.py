"""What every convention gives a lowering: the declared interface, and the nodes that say where the tokens lie."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from onnx_cachefix.analysis.program import Program
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.tensors import END
from onnx_cachefix.graph.values import declared_shape, dtype
from onnx_cachefix.operators.mapper import Axes, Extent, Mapped, shape_tensor
from onnx_cachefix.run.ports import Interface, Padding, Port
from onnx_cachefix.step.inputs import Input
from onnx_cachefix.step.ops.op import Op, PortKind, StateSpec, placed
from onnx_cachefix.targets.conventions.declare import Sizes, declare_outputs, extent

# A longer range is computed in the graph.
STORED_RANGE = 256
# The position of each query and of each slot, and whether the query may see the slot. Each broadcasts to [B, 1, S, C].
Places = tuple[ir.Value, ir.Value, ir.Value]


def swap_tokens_and_heads(value: ir.Value) -> ir.Value:
    return op("Transpose", value, perm=[0, 2, 1, 3])


def count_to(end: Extent) -> ir.Value:
    if isinstance(end, int) and end <= STORED_RANGE:
        return build.literal(np.arange(end))
    return op("Range", 0, end if isinstance(end, int) else op("Squeeze", end), 1)


def on_device(extent: Extent) -> ir.Value:
    """Return an extent as [1], for a device to compute with.

    A Range takes a shape on the host and writes on the device. A Shape would have to be copied over, and a graph with
    such a copy cannot be captured.
    """
    if isinstance(extent, int):
        return shape_tensor(extent)
    scalar = op("Squeeze", extent)
    return op("Range", scalar, op("Add", scalar, 1), 1)


def started_afresh(past: ir.Value, slots: ir.Value, initial: float) -> ir.Value:
    """A state with `initial` in each row whose first slot is 0. `slots` is [rows or 1, tokens]."""
    is_first = op("Equal", op("Slice", slots, [0], [1], [1]), 0)
    by_row = op("Reshape", is_first, [-1, *[1] * (len(past.shape or ()) - 1)])
    return op("Where", build.typed(by_row, ir.DataType.BOOL, None), build.literal(initial, dtype(past)), past)


def numbered(kinds: Iterable[PortKind]) -> Iterator[int]:
    """Yield each state's number: keys and values count their layers, and the other states count apart."""
    counts: Counter[PortKind] = Counter()
    for group in (PortKind.OTHER if each is PortKind.SLOTS else each for each in kinds):
        yield counts[group]
        counts[group] += 1


def buffer_port(kind: PortKind, number: int, past: ir.Value, window: int | None = None) -> Port:
    """Name `past` as our own convention does, and return it with a present of the same form."""
    past.name = f"{kind}_cache_{number}" if kind in (PortKind.KEYS, PortKind.VALUES) else f"state_{number}"
    return Port(kind, past, build.variable(dtype(past), declared_shape(past), f"present_{past.name}"), window=window)


class Call(ABC):
    """Repeated requests build repeated nodes, which are merged when the graph is assembled."""

    padding: ClassVar[Padding | None] = None
    takes_batched_chunks: ClassVar[bool] = True

    def __init__(
        self, program: Program, sizes: Sizes, inputs: Sequence[Input], mapped: Mapping[ir.Value, Mapped]
    ) -> None:
        """`mapped` has what stands for each input of the program's step."""
        step, self.sizes, self.positions = program.step, sizes, mapped[program.step.position]
        tokens = mapped[step.tokens].value
        self.axes = Axes(extent(sizes.batch, tokens, 0), extent(sizes.sequence, tokens, 1), mapped, self.take_last)
        owned: dict[Hashable, Sequence[StateSpec]] = {}
        for node, held in placed(step, Op).items():
            owned.setdefault(held.owner(node), held.states(node))
        specs = [(owner, spec) for owner, own in owned.items() for spec in own]
        ports = self.ports([spec for _, spec in specs])
        self._ports = [(owner, port) for (owner, _), port in zip(specs, ports, strict=False)]
        # Those that only the runtime wants. Each comes back as it went in.
        self.spare_ports = ports[len(specs) :]
        # The first cache with a slot for every token, if there is one.
        self.full_cache = next((port.past for _, port in self._ports if port.has_every_slot), None)
        self.interface = Interface(
            inputs=tuple(inputs),
            results=declare_outputs(step, sizes),
            ports=tuple(sorted(ports, key=lambda port: not port.is_cache)),
            cache_length=sizes.pinned_cache,
            padding=self.padding,
            takes_batched_chunks=self.takes_batched_chunks,
        )

    def input_named(self, name: str) -> Input:
        return next(each for each in self.interface.inputs if each.name == name)

    def ports_of(self, node: ir.Node, held: Op) -> list[Port]:
        return [port for owner, port in self._ports if owner == held.owner(node)]

    def ports(self, specs: Sequence[StateSpec]) -> list[Port]:
        """Return a port for each state, and then any spare ones."""
        return list(map(self.port, specs, numbered(spec.kind for spec in specs)))

    def port(self, spec: StateSpec, number: int) -> Port:
        shape: list[int | str] = [self.sizes.batch, *spec.shape]
        if spec.kind is not PortKind.OTHER:
            shape.insert(2, spec.window or self.sizes.cache)
        return buffer_port(spec.kind, number, build.variable(spec.dtype, shape), spec.window)

    @property
    def cache_length(self) -> Extent:
        assert self.full_cache is not None
        return extent(self.sizes.cache, self.full_cache, 2)

    @property
    @abstractmethod
    def slots(self) -> Mapped:
        """The slot of each new token, as int64."""

    @cached_property
    def count_on_device(self) -> ir.Value:
        """The number of new tokens, as [1]."""
        return on_device(self.axes.count)

    def unpadded_counts(self) -> ir.Value | None:
        """Each row's number of new tokens as [rows, 1], if padding may follow them."""
        return None

    def ignoring_padding(self, by_token: ir.Value, filler: ir.Value) -> ir.Value:
        """Return `by_token`, which is [rows, tokens, width], with `filler` in the place of any padding."""
        return by_token if self.is_token is None else op("Where", self.is_token, by_token, filler)

    @property
    def is_token(self) -> ir.Value | None:
        """[rows, tokens, 1]: false for padding, if a call may have any."""
        return None

    def lengths(self) -> tuple[ir.Value, ir.Value]:
        """Each row's newest slot as [rows, 1], and a bound on the filled length as [1].

        The bound never exceeds the buffer's length, so a write past the end is an error instead of a longer present.
        """
        newest = op("Expand", self.take_last(self.slots).value, shape_tensor(self.axes.rows, 1))
        if self.full_cache is None:
            return newest, op("Add", op("ReduceMax", newest, [0], keepdims=0), 1)
        # CUDA reads the bound on the host, where a shape is known without waiting.
        return newest, shape_tensor(self.cache_length)

    def write(self, past: ir.Value, new: ir.Value, heads: int, width: int) -> ir.Value:
        """`new` is [rows, tokens, heads, dim]. onnxruntime skips ScatterND's copy when both buffers are the same."""
        each = shape_tensor(self.axes.rows, self.axes.count, heads, 1)
        rows = op("Reshape", count_to(self.axes.rows), [-1, 1, 1, 1])
        parts = rows, np.arange(heads).reshape(heads, 1), op("Unsqueeze", self.slots.value, [2, 3])
        return op("ScatterND", past, op("Concat", *(op("Expand", part, each) for part in parts), axis=3), new)

    def places(self, *, last_only: bool) -> Places:
        slots = self.take_last(self.slots) if last_only else self.slots
        queries, keys = op("Unsqueeze", slots.value, [1, 3]), count_to(self.cache_length)
        return queries, keys, op("LessOrEqual", keys, queries)

    def take_last(self, found: Mapped) -> Mapped:
        return replace(found, value=op("Slice", self._by_token(found), [-1], [END], [1]), last_only=True)

    def _by_token(self, found: Mapped) -> ir.Value:
        if found.stored is not None:
            return found.value
        return op("Reshape", found.value, shape_tensor(self.axes.rows if found.per_row else 1, self.axes.count, -1))
