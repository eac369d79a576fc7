"""How the runtimes that keep more than keys and values want the other states named."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import onnx_ir as ir

from onnx_cachefix.conventions.masked import GrowingCall, RightPaddedCall
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph.build import op
from onnx_cachefix.interface.ports import Port
from onnx_cachefix.operators.mapper import shape_tensor
from onnx_cachefix.ops.op import PortKind, StateSpec

# The two states of a layer, each with the most axes that one row of it may have.
PAIR = {"conv_state": 2, "recurrent_state": 3}
UNPAIRED = "its runtime keeps at most two shapes of state beside keys and values, of up to three and four axes"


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
