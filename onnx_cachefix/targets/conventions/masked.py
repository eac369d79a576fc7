"""Hugging Face's convention: an attention mask over the past and the new tokens, and a position for each token."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import ClassVar

import onnx_ir as ir

from onnx_cachefix.analysis.program import Program
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.tensors import END, FLOAT, INT64
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.mapper import Extent, Mapped, shape_tensor
from onnx_cachefix.run.ports import Padding, Port
from onnx_cachefix.step.function import main_input
from onnx_cachefix.step.inputs import Input, Role
from onnx_cachefix.step.ops.op import PortKind, StateSpec
from onnx_cachefix.targets.conventions.call import Call, Places, count_to, on_device, swap_tokens_and_heads
from onnx_cachefix.targets.conventions.declare import Sizes, extent, freed_inputs, mapped_inputs

# The two states of a layer, each with the most axes that one row of it may have.
PAIR = {"conv_state": 2, "recurrent_state": 3}
UNPAIRED = "its runtime keeps at most two shapes of state beside keys and values, of up to three and four axes"


class MaskCall(Call):
    present_length: ClassVar[str]

    def __init__(self, program: Program, sizes: Sizes) -> None:
        step = program.step
        role, by_token, width = main_input(step.inputs).role, [sizes.batch, sizes.sequence], dims(step.tokens)[2:]
        element, name = (INT64, "input_ids") if role is Role.TOKENS else (FLOAT, "inputs_embeds")
        tokens = build.variable(element, [*by_token, *width], name)
        self.mask = build.variable(INT64, [sizes.batch, "total_sequence_length"], "attention_mask")
        parts = step.with_roles([Role.ROTARY_POSITIONS])
        positions = build.variable(INT64, [*(each.shape[0] for each in parts), *by_token], "position_ids")
        placing = Input(positions, Role.ROTARY_POSITIONS if parts else Role.ROW_POSITIONS)
        inputs = [Input(tokens, role), Input(self.mask, Role.SLOT_MASK), placing]
        # These have defaults, so a runtime that knows nothing of them leaves them out.
        optional = {each.name: each for each in freed_inputs(program, sizes) if each.role is Role.CONTEXT}
        mapped = mapped_inputs(program, optional, extent(sizes.batch, tokens, 0))
        mapped[step.tokens] = Mapped(build.cast(tokens, dtype(step.tokens)), width, per_row=True)
        for each in parts:
            by_part = op("Transpose", build.cast(positions, dtype(each.value)), perm=[1, 2, 0])
            mapped[each.value] = Mapped(by_part, dims(each.value)[:1], per_row=True)
        counted = self._counted(extent(sizes.sequence, tokens, 1)) if parts else positions
        mapped[step.position] = Mapped(build.cast(counted, dtype(step.position)), (), per_row=True)
        super().__init__(program, sizes, [*inputs, *optional.values()], mapped)

    @abstractmethod
    def _counted(self, count: Extent) -> ir.Value:
        """[rows, tokens]: how many tokens of its row lie before each of the `count` new ones, by the mask."""

    def state_port(self, spec: StateSpec, past: str, present: str) -> Port:
        """Return the port of a state without slots, under these names."""
        sides = (build.variable(spec.dtype, [self.sizes.batch, *spec.shape], name) for name in (past, present))
        return Port(spec.kind, next(sides), next(sides))

    def port(self, spec: StateSpec, number: int) -> Port:
        # The runtime chooses a window's length itself: on a CPU a little more than the window, to evict less often.
        lengths = ("window_length",) * 2 if spec.window else ("past_sequence_length", self.present_length)
        (heads, dim), names = spec.shape, (f"{stem}.{number}.{spec.kind}" for stem in ("past_key_values", "present"))
        past, present = (build.variable(spec.dtype, [self.sizes.batch, heads, n, dim], next(names)) for n in lengths)
        return Port(spec.kind, past, present, window=spec.window)

    @cached_property
    def total(self) -> ir.Value:
        return op("Shape", self.mask, start=1)


class RightPaddedCall(MaskCall):
    """Prompts are padded on the right, and each row goes on from its own last token, in a buffer."""

    padding, takes_batched_chunks, present_length = Padding.RIGHT, False, "present_sequence_length"

    @cached_property
    def _filled(self) -> ir.Value:
        """[rows, 1]: each row's number of tokens, the new ones included."""
        return op("ReduceSum", self.mask, [1])

    def _counted(self, count: Extent) -> ir.Value:
        return op("Add", op("Max", op("Sub", self._filled, on_device(count)), 0), count_to(count))

    @cached_property
    def _start(self) -> ir.Value:
        return op("Max", op("Sub", self._filled, self.count_on_device), 0)

    @cached_property
    def slots(self) -> Mapped:
        # Padding lands after the row's last token, where later tokens overwrite it.
        return Mapped(op("Add", self._start, count_to(self.axes.count)), (), per_row=True)

    def unpadded_counts(self) -> ir.Value:
        return op("Min", self._filled, self.count_on_device)

    @cached_property
    def is_token(self) -> ir.Value:
        return op("Unsqueeze", op("Less", count_to(self.axes.count), self.unpadded_counts()), [2])

    def lengths(self) -> tuple[ir.Value, ir.Value]:
        return op("Sub", self._filled, 1), self.total

    def take_last(self, found: Mapped) -> Mapped:
        last = op("Unsqueeze", op("Sub", op("Sub", self._filled, self._start), 1), [2])
        return replace(found, value=op("GatherND", self._by_token(found), last, batch_dims=1), last_only=True)


class GrowingCall(MaskCall):
    """The cache grows on each call, and the mask tells padding from tokens."""

    padding, present_length = Padding.LEFT, "total_sequence_length"

    def port(self, spec: StateSpec, number: int) -> Port:
        return replace(super().port(spec, number), in_place=False)

    @cached_property
    def slots(self) -> Mapped:
        return Mapped(op("Unsqueeze", op("Add", self._first, count_to(self.axes.count)), [0]), (), per_row=False)

    def _counted(self, count: Extent) -> ir.Value:
        first = op("Sub", self.total, shape_tensor(count))
        return op("Max", op("Sub", op("Slice", op("CumSum", self.mask, 1), first, [END], [1]), 1), 0)

    @cached_property
    def _first(self) -> ir.Value:
        return op("Sub", self.total, shape_tensor(self.axes.count))

    @cached_property
    def is_token(self) -> ir.Value:
        return op("Unsqueeze", op("Greater", op("Slice", self.mask, self._first, [END], [1]), 0), [2])

    def write(self, past: ir.Value, new: ir.Value, heads: int, width: int) -> ir.Value:
        return op("Concat", past, swap_tokens_and_heads(new), axis=2)

    def places(self, *, last_only: bool) -> Places:
        slots = (self.take_last(self.slots) if last_only else self.slots).value
        positions = op("Sub", op("CumSum", self.mask, 1), 1)
        queries = op("Unsqueeze", op("Gather", positions, op("Squeeze", slots, [0]), axis=1), [1, 3])
        own, every = op("Unsqueeze", slots, [1, 3]), count_to(self.total)
        is_token = op("Unsqueeze", op("Greater", self.mask, 0), [1, 2])
        # Padding sees itself: with nothing to see its softmax would be NaN, which would spread through the cache.
        filled = op("Or", op("And", is_token, op("Less", every, own)), op("Equal", every, own))
        return queries, op("Unsqueeze", positions, [1, 2]), filled


class AnyFirstPastCall(GrowingCall):
    """For a runtime that builds the first, empty cache from a wrong guess at its shape."""

    def port(self, spec: StateSpec, number: int) -> Port:
        port = super().port(spec, number)
        port.past.shape = ir.Shape([self.sizes.batch, "kv_heads", "past_sequence_length", "head_dim"])
        return port

    def write(self, past: ir.Value, new: ir.Value, heads: int, width: int) -> ir.Value:
        return super().write(op("Reshape", past, [0, heads, 0, width]), new, heads, width)


def fit_a_pair(ranks: Sequence[int]) -> bool:
    """Return whether states of so many axes a row, one for each shape, can be a layer's two."""
    return len(ranks) <= len(PAIR) and min(ranks, default=0) <= 2 and max(ranks, default=0) <= 3


def _with_spare_partner(form: StateSpec) -> list[StateSpec]:
    """Return a layer's two states: `form` in the first place that it fits, and one of a single element in the other."""
    conv, recurrent = (replace(form, shape=(1,) * rank) for rank in PAIR.values())
    return [form, recurrent] if len(form.shape) <= len(conv.shape) else [conv, form]


class PairedStatesCall(RightPaddedCall):
    """The other states come in pairs, and all pairs are alike. A state that has no partner gets a spare one.

    The runtime's beam search reorders keys and values alone, so it must fail. It shows itself by caches that start
    empty and are expected to grow, and these never do. A model without caches gets a spare pair for that.
    """

    def lengths(self) -> tuple[ir.Value, ir.Value]:
        newest, total = super().lengths()
        if self.full_cache is not None and self.interface.has_other_state:
            total = op("Min", total, shape_tensor(self.cache_length))
        return newest, total

    def ports(self, specs: Sequence[StateSpec]) -> list[Port]:
        caches = iter(super().ports([spec for spec in specs if spec.kind is not PortKind.OTHER]))
        others = [replace(spec, initial=0) for spec in specs if spec.kind is PortKind.OTHER]
        forms = sorted(dict.fromkeys(others), key=lambda spec: len(spec.shape))
        if len(forms) == 1:
            forms = _with_spare_partner(forms[0])
        if not fit_a_pair([len(form.shape) for form in forms]):
            raise UnfixableError(f"The folder cannot be written: {UNPAIRED}. Use --target onnx or onnxruntime.")
        layers = range(max(map(others.count, forms), default=0))
        free = {
            form: [self.state_port(form, f"past_key_values.{n}.{name}", f"present.{n}.{name}") for n in layers]
            for form, name in zip(forms, PAIR, strict=False)
        }
        own = [free[replace(s, initial=0)].pop(0) if s.kind is PortKind.OTHER else next(caches) for s in specs]
        tiny = [StateSpec(kind, specs[0].dtype, (1, 1)) for kind in (PortKind.KEYS, PortKind.VALUES)]
        spare_caches = super().ports(tiny) if len(others) == len(specs) else []
        return [*own, *spare_caches, *(port for spare in free.values() for port in spare)]


class ConvLayersCall(GrowingCall):
    """Each other state passes for that of a convolution, in a layer of its own after those with keys."""

    def ports(self, specs: Sequence[StateSpec]) -> list[Port]:
        caches = super().ports([spec for spec in specs if spec.kind is not PortKind.OTHER])
        numbers, remaining = count(len(caches) // 2), iter(caches)

        def conv(spec: StateSpec, number: int) -> Port:
            return replace(self.state_port(spec, f"past_conv.{number}", f"present_conv.{number}"), in_place=False)

        return [conv(spec, next(numbers)) if spec.kind is PortKind.OTHER else next(remaining) for spec in specs]
