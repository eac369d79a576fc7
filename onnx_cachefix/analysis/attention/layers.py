"""Describe every attention layer in a confirmed record, and put an Op in its place. Masks and caches are then dead."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.analysis.attention.measure import (
    Wiring,
    confirm,
    measure_prefix,
    measure_scale,
    measure_slots,
    measure_wiring,
)
from onnx_cachefix.analysis.attention.probe import Probe
from onnx_cachefix.analysis.attention.view import Policy, Slots, View
from onnx_cachefix.analysis.attention.visibility import MaskReader
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, describe, operands
from onnx_cachefix.graph.paths import before_reshapes
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims, dtype, size
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.attention import Attend, Attention
from onnx_cachefix.step.ops.op import Op, placed

# Where every cache rolls, the source has no last position. It is studied for this many turns.
TURNS = 4


@dataclass(frozen=True)
class Layer:
    """What measuring found: the Op, and how the source spells it."""

    op: Attend
    wiring: Wiring
    slots: Slots
    # Why the cache must keep its exported length, if it must.
    length_bound: str | None


def exported_length(slots: Sequence[Slots]) -> int | None:
    """The number of positions that the source works for, unless all its caches roll."""
    return min((each.count for each in slots if not each.rolls), default=None)


@np.errstate(all="ignore")  # masks hold infinities, and a NaN fails every comparison below
def describe_layers(views: Sequence[View], *, takes_prompts: bool) -> list[Layer]:
    """Layers that compute the same are measured once."""
    distinct: dict[bytes, View] = {}
    for view in views:
        distinct.setdefault(view.fingerprint, view)
    slots = {key: measure_slots(view) for key, view in distinct.items()}
    described: dict[bytes, tuple[Attention, Wiring, str | None]] = {}
    for index, (key, view) in enumerate(distinct.items()):
        progress.advance("Measuring attention", index / len(distinct))
        described[key] = _describe(view, slots[key], list(slots.values()), takes_prompts)
        view.probe.region.release()
    caches: dict[Hashable, tuple[int, bytes]] = {}
    layers = []
    for view in views:
        record, wiring, bound = described[view.fingerprint]
        site, reads = view.probe.site, wiring.key_index.tobytes() + wiring.value_index.tobytes()
        number, first_reads = caches.setdefault(site.states, (len(caches), reads))
        if reads != first_reads:
            raise Unsupported(site.mix, "reads other heads of a cache than the layer that writes it")
        layers.append(Layer(Attend(record, number), wiring, slots[view.fingerprint], bound))
    return layers


def _describe(
    view: View, slots: Slots, everyone: Sequence[Slots], takes_prompts: bool
) -> tuple[Attention, Wiring, str | None]:
    length = exported_length(everyone)
    span = (length or TURNS * slots.count) if slots.rolls else slots.count
    wiring = measure_wiring(view, slots)
    reader = MaskReader(view, slots, wiring.head_order, span, {each.count for each in everyone})
    visibility, bound = reader.measure(is_endless=length is None, takes_prompts=takes_prompts)
    scale, softcap = measure_scale(view, slots)
    prefix = measure_prefix(view, slots, wiring)
    if prefix and (visibility.kept or visibility.slopes):
        raise Unsupported(view.scores.softmax, "has both learned keys and a bias")
    sizes = view.heads, len(wiring.key_index), view.key_dim, view.value_dim
    record = Attention(*sizes, scale, softcap, visibility, prefix)
    confirm(view, record, wiring, slots, span)

    write = describe(view.probe.site.states[0].write)
    longest = max(each.count for each in everyone)
    forgets = (visibility.horizon or longest) <= slots.count < longest
    if slots.rolls and length is not None and slots.count >= length:
        bound = f"{write} writes a rolling cache that never fills at the exported length, which hides its window"
    elif not slots.rolls and not forgets and (slots.policy is Policy.CLAMPED or slots.count < longest):
        bound = f"{write} writes a cache of {slots.count} slots, and the file does not show how it makes room when full"
    elif (change := max(view.probe.turning_points, default=0)) > span + 1:
        bound = f"{write} may write to other slots from position {change} on"
    return record, wiring, bound


@dataclass(frozen=True)
class Unmeasured(Op):
    """(query, new key, new value) -> output, each as the source has it."""

    index: int


def cut(probes: Sequence[Probe]) -> None:
    outputs = [
        Unmeasured(index).place(probe.query, *(state.update for state in probe.site.states))[0]
        for index, probe in enumerate(probes)
    ]
    for probe, output in zip(probes, outputs, strict=True):
        old = probe.site.mix.outputs[0]
        build.replace(old, build.typed(output, dtype(old), dims(old)))


def wire(step: Step, layers: Sequence[Layer]) -> None:
    """Put each layer's Op into the one-token step, with its heads in the record's order."""
    shapes = Shapes(step.opsets)

    def pick(value: ir.Value, index: Array) -> ir.Value:
        value = before_reshapes(value)
        count, width = index.shape
        rows = index[:, 0] // width
        if np.array_equal(index.ravel(), np.arange(size(value))):
            return build.reshape(value, (count, width))
        if size(value) % width == 0 and np.array_equal(index, rows[:, None] * width + np.arange(width)):
            return shapes.op("Gather", build.reshape(value, (size(value) // width, width)), rows, axis=0)
        return shapes.op("Gather", build.reshape(value, (size(value),)), index, axis=0)

    def by_head(order: Array, width: int) -> Array:
        return np.arange(order.size * width).reshape(-1, width)[order]

    for node, unmeasured in placed(step, Unmeasured).items():
        layer, old = layers[unmeasured.index], node.outputs[0]
        record, wiring = layer.op.record, layer.wiring
        wanted = (by_head(wiring.head_order, record.key_dim), wiring.key_index, wiring.value_index)
        (output,) = layer.op.place(*map(pick, operands(node), wanted))
        build.typed(output, dtype(old), (record.heads, record.value_dim))
        restored = pick(output, by_head(np.argsort(wiring.head_order), record.value_dim))
        build.replace(old, build.reshape(restored, dims(old)))
