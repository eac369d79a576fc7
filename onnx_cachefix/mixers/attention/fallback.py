"""When a layer fits no record: keep the source's attention, and make its caches inputs at the exported sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.fold import positions_from
from onnx_cachefix.graph.nodes import Dims, Flow, Program, describe, dims, operand
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.mixers.attention.find import Site, refuse
from onnx_cachefix.mixers.attention.probe import Probe, Step
from onnx_cachefix.mixers.attention.writes import Write


@dataclass(frozen=True)
class OpenCache:
    """A cache as [batch, heads, length, dim]: the input that its write now reads, and the written result."""

    past: ir.Value
    present: ir.Value


def open_caches(program: Program, sites: Sequence[Site]) -> list[tuple[OpenCache, OpenCache]]:
    """The key and value cache of each layer that has its own. Rewires the writes in place."""
    flow = Flow.of(program)
    pairs = list(dict.fromkeys((site.key_write, site.value_write) for site in sites))
    writes = [write for pair in pairs for write in pair]
    if len(set(writes)) < len(writes):
        raise refuse(f"{describe(writes[0].node)} writes more than the keys or the values of one layer")
    try:
        axes = {write: _slot_axis(write, program) for write in writes}
        for site in sites:
            _require_sound_mask(Probe(site, program, flow), site.key_write.state.shape[axes[site.key_write]])
    except EvaluationError as error:
        raise refuse(f"An attention layer cannot be run alone: {error}") from error
    rows = dims(program.tokens)[0]
    return [(_open(key, axes[key], rows), _open(value, axes[value], rows)) for key, value in pairs]


def _slot_axis(write: Write, program: Program) -> int:
    """The axis along which the write fills whole slots, each at its token's position."""
    state, count = write.state, dims(program.tokens)[1]
    odd = refuse(f"{describe(write.node)} does not write whole slots of a cache of its own, one for each position")
    if state.origin is not None:
        raise odd
    inputs = [write.update, program.position, operand(write.node, state.buffer_index)]
    region = Region(inputs, write.node.outputs, program.opsets)

    def fills(axis: int, start: int) -> bool:
        (written,) = region(np.ones(dims(write.update)), positions_from(start, program), np.zeros(state.shape))
        slots = np.arange(state.shape[axis])
        return bool((np.moveaxis(written != 0, axis, -1) == ((slots >= start) & (slots < start + count))).all())

    for axis, length in enumerate(state.shape):
        if length > count and fills(axis, 0) and fills(axis, length - count):
            return axis
    raise odd


def _require_sound_mask(probe: Probe, length: int) -> None:
    """Unwritten slots must not matter, and what this call and earlier ones write must."""
    rng = np.random.default_rng(0)
    count = dims(probe.program.tokens)[1]
    data, other = ([rng.standard_normal(dims(value), np.float32) for value in probe.data] for _ in range(2))
    clean, dirty = (probe.step(data, 0, memory) for memory in (probe.memory(), probe.memory(rng)))
    if not np.allclose(clean.output, dirty.output, atol=1e-4):
        raise refuse(f"The attention at {describe(probe.site.mix)} depends on slots that were never written")

    def second_call(first: list[Array], second: list[Array], start: int, distance: int) -> Step:
        memory = probe.step(first, start - distance, probe.memory()).states
        return probe.step([data[0], *second[1:]], start, memory)

    def sees(start: int, distance: int) -> bool:
        """The earlier keys must matter, and so must the earlier values, even if one write stores both."""
        plain, changed = (second_call(first, data, start, distance) for first in (data, other))
        singles = ([*data[:index], other[index], *data[index + 1 :]] for index in range(1, len(data)))
        pairs = [(plain.keys, changed.keys), (plain.values, changed.values)]
        pairs += [(plain.output, second_call(first, data, start, distance).output) for first in singles]
        return not any(np.array_equal(*pair) for pair in pairs)

    last = length - count
    if np.array_equal(second_call(data, data, last, last).output, second_call(data, other, last, last).output):
        raise refuse(f"The attention at {describe(probe.site.mix)} does not see the tokens of a later call")
    # A dilated mask may pass over a call or two. A frozen one may have its first slots marked, as tracing leaves them,
    # so what the first call shows must hold for the last.
    distances = range(count, min(last, 8 * count) + 1, count)
    nearest = next((distance for distance in distances if sees(distance, distance)), None)
    if distances and (nearest is None or not sees(last, nearest)):
        raise refuse(
            f"The attention at {describe(probe.site.mix)} does not see the tokens of an earlier call, "
            "as if its mask were a frozen buffer too"
        )


def _open(write: Write, axis: int, rows: int) -> OpenCache:
    shape, length = write.state.shape, write.state.shape[axis]
    others = [index for index in range(len(shape)) if index != axis]
    width = shape[others[-1]]
    heads, remainder = divmod(math.prod(shape) // (length * width), rows)
    if remainder or not heads:
        raise refuse(f"{describe(write.node)} writes a cache with no row for each sequence of the batch")
    order = [*others[:-1], axis, others[-1]]
    ordered: Dims = tuple(shape[index] for index in order)
    past = build.variable(write.state.dtype, (rows, heads, length, width))
    restored = build.op("Transpose", build.reshape(past, ordered), perm=np.argsort(order).tolist())
    write.node.replace_input_with(write.state.buffer_index, build.typed(restored, write.state.dtype, shape))
    present = build.typed(build.op("Transpose", write.node.outputs[0], perm=order), write.state.dtype, ordered)
    return OpenCache(past, build.reshape(present, dims(past)))
