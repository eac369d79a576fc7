"""The interfaces: what a fixed model takes in one call, and what that says about slots and positions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Program, dims, dtype
from onnx_cachefix.targets.sizes import Sizes
from onnx_cachefix.tokens.mapper import Batch, Extent, Mapped, shape_tensor

INT64 = ir.DataType.INT64
END = np.iinfo(np.int64).max
KINDS = ("key", "value")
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


class Call(ABC):
    """Repeated requests build repeated nodes, which are merged when the graph is assembled."""

    def __init__(self, sizes: Sizes, tokens: ir.Value, positions: Mapped, inputs: list[ir.Value]) -> None:
        self.sizes, self.inputs = sizes, inputs
        self.caches: dict[int, tuple[Cache, Cache]] = {}
        rows, count = extent(sizes.batch, tokens, 0), extent(sizes.sequence, tokens, 1)
        self.batch = Batch(rows, count, tokens, positions, self.take_last)

    @abstractmethod
    def declare_cache(self, index: int, kind: str, element: ir.DataType, heads: int, width: int) -> Cache: ...

    @property
    @abstractmethod
    def slots(self) -> Mapped:
        """The slot of each new token, as int64."""

    @cached_property
    def cache_length(self) -> Extent:
        return extent(self.sizes.cache, self.caches[0][0].past, 2)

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

    def __init__(self, program: Program, sizes: Sizes, *, per_row: bool) -> None:
        rank = 2 if per_row else len(dims(program.position))
        tokens = build.variable(dtype(program.tokens), [sizes.batch, sizes.sequence], program.tokens.name)
        position = build.variable(
            dtype(program.position), [sizes.batch, sizes.sequence][2 - rank :], program.position.name
        )
        grid = position if rank == 2 else build.typed(op("Reshape", position, [1, -1]), dtype(position), None)
        super().__init__(sizes, tokens, Mapped(grid, (), per_row=rank == 2), [tokens, position])

    def declare_cache(self, index: int, kind: str, element: ir.DataType, heads: int, width: int) -> Cache:
        name, shape = cache_name(index, kind), [self.sizes.batch, heads, self.sizes.cache, width]
        return Cache(build.variable(element, shape, name), build.variable(element, shape, f"present_{name}"))

    @cached_property
    def slots(self) -> Mapped:
        return replace(self.batch.positions, value=build.cast(self.batch.positions.value, INT64))


def cache_name(index: int, kind: str) -> str:
    return f"{kind}_cache_{index}"


class MaskCall(Call):
    """The Hugging Face interface: an attention mask over the past and the new tokens, and a position for each token."""

    present_length = "total_sequence_length"

    def __init__(self, program: Program, sizes: Sizes) -> None:
        tokens = build.variable(INT64, [sizes.batch, sizes.sequence], "input_ids")
        self.mask = build.variable(INT64, [sizes.batch, "total_sequence_length"], "attention_mask")
        positions = build.variable(INT64, [sizes.batch, sizes.sequence], "position_ids")
        mapped = Mapped(build.cast(positions, dtype(program.position)), (), per_row=True)
        super().__init__(sizes, build.cast(tokens, dtype(program.tokens)), mapped, [tokens, self.mask, positions])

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
        return op("Concat", cache.past, op("Transpose", new, perm=[0, 2, 1, 3]), axis=2)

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
