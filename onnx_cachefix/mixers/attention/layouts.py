"""Learn how a buffer of slots is laid out, by writing to it."""

import math
from dataclasses import dataclass

import numpy as np

from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.graph.values import Dims, dims
from onnx_cachefix.step.function import State, Step


@dataclass(frozen=True)
class CacheLayout:
    """How one of a step's states is a cache of [rows, heads, length, dim]."""

    state: int
    # The state's axes in the cache's order, before those of the rows and the heads are merged.
    order: Dims
    shape: Dims


def cache_layout(state: State, step: Step) -> CacheLayout:
    """Raises `Unsupported` unless the state's write fills whole slots, each at its token's position."""
    shape, axis = dims(state.past), _slot_axis(state, step)
    others = [index for index in range(len(shape)) if index != axis]
    length, width = shape[axis], shape[others[-1]]
    heads, remainder = divmod(math.prod(shape) // (length * width), step.rows)
    if remainder or not heads:
        raise Unsupported(state.write, "writes a cache with no row for each sequence of the batch")
    return CacheLayout(step.states.index(state), (*others[:-1], axis, others[-1]), (step.rows, heads, length, width))


def _slot_axis(state: State, step: Step) -> int:
    """The axis along which the write fills whole slots, each at its token's position."""
    odd = Unsupported(state.write, "does not write whole slots of a cache of its own, one for each position")
    if state.frozen is None:
        raise odd
    shape, count = dims(state.past), step.count
    region = step.region([state.next], state.update, state.past)

    def fills(axis: int, start: int) -> bool:
        (written,) = region(np.ones(dims(state.update)), np.zeros(shape), *step.controls_at(start))
        slots = np.arange(shape[axis])
        return bool((np.moveaxis(written != 0, axis, -1) == ((slots >= start) & (slots < start + count))).all())

    for axis, length in enumerate(shape):
        if length > count and fills(axis, 0) and fills(axis, length - count):
            return axis
    raise odd
