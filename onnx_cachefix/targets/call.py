"""The interfaces: what a fixed model takes in one call, and what that says about slots and positions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_cachefix.analysis import Understood
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import dtype
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import Input, Role
from onnx_cachefix.targets.inputs import freed, mapped_input
from onnx_cachefix.targets.sizes import Sizes
from onnx_cachefix.tokens.mapper import Batch, Extent, Mapped, shape_tensor

INT64 = ir.DataType.INT64
END = np.iinfo(np.int64).max
KINDS = ("key", "value")
SWAP_TOKENS_AND_HEADS = [0, 2, 1, 3]
# The position of each query and of each slot, and whether the query may see the slot. Each broadcasts to [B, 1, S, C].
Places = tuple[ir.Value, ir.Value, ir.Value]


@dataclass
class Cache:
    past: ir.Value
    # The output's name, type and shape.
    declared: ir.Value
    present: ir.Value | None = None


def extent(declared: int | str, value: ir.Value, axis: int) -> Extent:
    return declared if isinstance(declared, int) else op("Shape", value, start=axis, end=axis + 1)


def count_to(end: Extent) -> ir.Value:
    return build.literal(np.arange(end)) if isinstance(end, int) else op("Range", 0, op("Squeeze", end), 1)


def started_afresh(past: ir.Value, slots: ir.Value, initial: float) -> ir.Value:
    """A state with `initial` in each row whose first slot is 0. `slots` is [rows or 1, tokens]."""
    is_first = op("Equal", op("Slice", slots, [0], [1], [1]), 0)
    by_row = op("Reshape", is_first, [-1, *[1] * (len(past.shape or ()) - 1)])
    return op("Where", build.typed(by_row, ir.DataType.BOOL, None), build.literal(initial, dtype(past)), past)


def cache_name(index: int, kind: str) -> str:
    return f"{kind}_cache_{index}"


def state_name(index: int) -> str:
    return f"state_{index}"


class Call(ABC):
    """Repeated requests build repeated nodes, which are merged when the graph is assembled."""

    def __init__(self, sizes: Sizes, tokens: ir.Value, positions: Mapped, inputs: Sequence[Input]) -> None:
        self.sizes, self.inputs = sizes, inputs
        self.caches: list[Cache] = []
        self.states: list[Cache] = []
        rows, count = extent(sizes.batch, tokens, 0), extent(sizes.sequence, tokens, 1)
        self.batch = Batch(rows, count, tokens, positions, self.take_last)
        # Stands for a cache of the full length, which may be declared after its length is needed.
        self._full_cache = ir.Value()
        self.cache_length = extent(sizes.cache, self._full_cache, 2)

    def input_named(self, name: str) -> Input:
        return next(each for each in self.inputs if each.name == name)

    def take_length_from(self, cache: Cache) -> None:
        """The first cache that is passed here gives `cache_length`."""
        build.replace(self._full_cache, cache.past)

    def declare_state(self, element: ir.DataType, shape: Sequence[int | str]) -> Cache:
        """The next state that is no layer's keys or values. `shape` is one row's."""
        name, whole = state_name(len(self.states)), [self.sizes.batch, *shape]
        self.states.append(
            Cache(build.variable(element, whole, name), build.variable(element, whole, f"present_{name}"))
        )
        return self.states[-1]

    @abstractmethod
    def declare_cache(self, index: int, kind: str, element: ir.DataType, heads: int, width: int) -> Cache: ...

    @property
    @abstractmethod
    def slots(self) -> Mapped:
        """The slot of each new token, as int64."""

    @cached_property
    def count_on_device(self) -> ir.Value:
        """The number of new tokens, as [1]. A Range takes a shape on the host and writes on the device, where a Shape
        would have to be copied over, and a graph with such a copy cannot be captured."""
        if isinstance(self.batch.count, int):
            return shape_tensor(self.batch.count)
        count = op("Squeeze", self.batch.count)
        return op("Range", count, op("Add", count, 1), 1)

    def write(self, cache: Cache, new: ir.Value, heads: int, width: int) -> ir.Value:
        """`new` is [rows, tokens, heads, dim]. onnxruntime skips ScatterND's copy when both buffers are the same."""
        each = shape_tensor(self.batch.rows, self.batch.count, heads, 1)
        parts = (
            op("Reshape", count_to(self.batch.rows), [-1, 1, 1, 1]),
            np.arange(heads).reshape(heads, 1),
            op("Unsqueeze", self.slots.value, [2, 3]),
        )
        return op("ScatterND", cache.past, op("Concat", *(op("Expand", part, each) for part in parts), axis=3), new)

    def places(self, *, last_only: bool) -> Places:
        slots = self.take_last(self.slots) if last_only else self.slots
        queries, keys = op("Unsqueeze", slots.value, [1, 3]), count_to(self.cache_length)
        return queries, keys, op("LessOrEqual", keys, queries)

    def take_last(self, found: Mapped) -> Mapped:
        return replace(found, value=op("Slice", self._by_token(found), [-1], [END], [1]), last_only=True)

    def _by_token(self, found: Mapped) -> ir.Value:
        if found.stored is not None:
            return found.value
        return op("Reshape", found.value, shape_tensor(self.batch.rows if found.per_row else 1, self.batch.count, -1))


class PositionCall(Call):
    """The source's own inputs, with a buffer for each cache."""

    def __init__(self, analysis: Understood, sizes: Sizes, *, per_row: bool) -> None:
        step, exported = analysis.step, analysis.source.step
        own = {each.name: each.value for each in step.inputs}
        inputs = {
            each.name: freed(each, dtype(own[each.name]), exported, sizes, analysis.attended, analysis.length)
            for each in exported.inputs
        }
        tokens, slots = inputs[str(step.tokens.name)].value, inputs[str(step.position.name)]
        if per_row and slots.rank < 2:
            by_row = build.variable(dtype(slots.value), [sizes.batch, sizes.sequence], slots.name)
            slots = inputs[slots.name] = Input(by_row, Role.POSITIONS)
        grid = slots.value if slots.rank == 2 else op("Reshape", slots.value, [1, -1])
        if slots.role is Role.START:
            grid = op("Add", grid, op("Cast", count_to(extent(sizes.sequence, tokens, 1)), to=dtype(slots.value).value))
        positions = Mapped(build.typed(grid, dtype(slots.value), grid.shape), (), per_row=slots.rank == 2)  # type: ignore[arg-type]
        super().__init__(sizes, tokens, positions, list(inputs.values()))
        others = {
            name: mapped_input(each, own[name])
            for name, each in inputs.items()
            if each is not slots and each.value is not tokens
        }
        self.batch = replace(self.batch, others={name: found for name, found in others.items() if found is not None})

    def declare_cache(self, index: int, kind: str, element: ir.DataType, heads: int, width: int) -> Cache:
        name, shape = cache_name(index, kind), [self.sizes.batch, heads, self.sizes.cache, width]
        return Cache(build.variable(element, shape, name), build.variable(element, shape, f"present_{name}"))

    @cached_property
    def slots(self) -> Mapped:
        return replace(self.batch.positions, value=build.cast(self.batch.positions.value, INT64))


class MaskCall(Call):
    """The Hugging Face interface: an attention mask over the past and the new tokens, and a position for each token."""

    present_length = "total_sequence_length"

    def __init__(self, step: Step, sizes: Sizes) -> None:
        tokens = build.variable(INT64, [sizes.batch, sizes.sequence], "input_ids")
        self.mask = build.variable(INT64, [sizes.batch, "total_sequence_length"], "attention_mask")
        positions = build.variable(INT64, [sizes.batch, sizes.sequence], "position_ids")
        mapped = Mapped(build.cast(positions, dtype(step.position)), (), per_row=True)
        inputs = [Input(tokens, Role.TOKENS), Input(self.mask, Role.SLOT_MASK), Input(positions, Role.ROW_POSITIONS)]
        super().__init__(sizes, build.cast(tokens, dtype(step.tokens)), mapped, inputs)

    def declare_cache(self, index: int, kind: str, element: ir.DataType, heads: int, width: int) -> Cache:
        past, present = ([self.sizes.batch, heads, n, width] for n in ("past_sequence_length", self.present_length))
        return Cache(
            build.variable(element, past, f"past_key_values.{index}.{kind}"),
            build.variable(element, present, f"present.{index}.{kind}"),
        )

    @cached_property
    def total(self) -> ir.Value:
        return op("Shape", self.mask, start=1)


class RightPaddedCall(MaskCall):
    """onnxruntime-genai: prompts are padded on the right, and each row goes on from its own last token."""

    present_length = "present_sequence_length"

    @cached_property
    def filled(self) -> ir.Value:
        """[rows, 1]: each row's number of tokens, the new ones included."""
        return op("ReduceSum", self.mask, [1])

    @cached_property
    def _start(self) -> ir.Value:
        return op("Max", op("Sub", self.filled, self.count_on_device), 0)

    @cached_property
    def slots(self) -> Mapped:
        # Padding lands after the row's last token, where later tokens overwrite it.
        return Mapped(op("Add", self._start, count_to(self.batch.count)), (), per_row=True)

    def take_last(self, found: Mapped) -> Mapped:
        last = op("Unsqueeze", op("Sub", op("Sub", self.filled, self._start), 1), [2])
        return replace(found, value=op("GatherND", self._by_token(found), last, batch_dims=1), last_only=True)


class GrowingCall(MaskCall):
    """optimum and transformers.js: the cache grows on each call, and the mask tells padding from tokens."""

    @cached_property
    def slots(self) -> Mapped:
        first = op("Sub", self.total, shape_tensor(self.batch.count))
        return Mapped(op("Unsqueeze", op("Add", first, count_to(self.batch.count)), [0]), (), per_row=False)

    def write(self, cache: Cache, new: ir.Value, heads: int, width: int) -> ir.Value:
        return op("Concat", cache.past, op("Transpose", new, perm=SWAP_TOKENS_AND_HEADS), axis=2)

    def places(self, *, last_only: bool) -> Places:
        slots = (self.take_last(self.slots) if last_only else self.slots).value
        positions = op("Sub", op("CumSum", self.mask, 1), 1)
        queries = op("Unsqueeze", op("Gather", positions, op("Squeeze", slots, [0]), axis=1), [1, 3])
        own, every = op("Unsqueeze", slots, [1, 3]), count_to(self.total)
        is_token = op("Unsqueeze", op("Greater", self.mask, 0), [1, 2])
        # Padding sees itself: with nothing to see its softmax would be NaN, which would spread through the cache.
        filled = op("Or", op("And", is_token, op("Less", every, own)), op("Equal", every, own))
        return queries, op("Unsqueeze", positions, [1, 2]), filled


class LooseGrowingCall(GrowingCall):
    """For a runtime that builds the first, empty cache from a wrong guess at its shape."""

    def declare_cache(self, index: int, kind: str, element: ir.DataType, heads: int, width: int) -> Cache:
        cache = super().declare_cache(index, kind, element, heads, width)
        cache.past.shape = ir.Shape([self.sizes.batch, "kv_heads", "past_sequence_length", "head_dim"])
        return cache

    def write(self, cache: Cache, new: ir.Value, heads: int, width: int) -> ir.Value:
        past = op("Reshape", cache.past, [0, heads, 0, width])
        return super().write(replace(cache, past=past), new, heads, width)
