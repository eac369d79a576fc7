"""A probe's tensors by row, token, head and position, whatever their layout in the source."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from onnx_cachefix.analysis.attention.probe import Probe, Reading, ScoreProbe
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims


class Policy(Enum):
    # Slot and position are the same, and the cache ends at its last slot.
    PLAIN = auto()
    # As PLAIN, but later positions land in the last slot, and the file has lost what made room for them.
    CLAMPED = auto()
    RING = auto()
    SHIFT_WHEN_FULL = auto()
    SHIFT_ALWAYS = auto()


@dataclass(frozen=True)
class Slots:
    policy: Policy
    count: int

    @property
    def rolls(self) -> bool:
        return self.policy not in (Policy.PLAIN, Policy.CLAMPED)

    def held(self, newest: int) -> Array:
        """Each slot's position once `newest` is written. A slot with a later or a negative one is unwritten."""
        slots = np.arange(self.count)
        if self.policy is Policy.RING:
            return newest - (newest - slots) % self.count
        if self.policy is Policy.SHIFT_WHEN_FULL:
            return slots + max(0, newest + 1 - self.count)
        if self.policy is Policy.SHIFT_ALWAYS:
            return slots + newest + 1 - self.count
        return slots

    def slot_of(self, position: int, newest: int) -> int:
        return int(np.flatnonzero(self.held(newest) == position)[0])

    @property
    def skippable_until(self) -> int:
        """For a cache that rolls, the position from which a call moves or overwrites earlier slots."""
        return 0 if self.policy is Policy.SHIFT_ALWAYS else self.count


class View:
    """`owned` gives, for each of the probe's data values, the flat indices of each token: [rows, tokens, elements]."""

    def __init__(self, probe: Probe, scores: ScoreProbe, owned: Mapping[ir.Value, Array]) -> None:
        site = probe.site
        self.probe, self.scores, self.owned = probe, scores, owned
        self.key_dim, self.slot_count = dims(site.product.keys)[-2], scores.shape[-1]
        self.value_dim = dims(site.values)[-1]
        # For each row, token and head, its row in the query, the scores and the output.
        self.head_rows = owned[probe.query][..., :: self.key_dim] // self.key_dim
        self.rows, self.tokens, self.heads = self.head_rows.shape

    @property
    def fingerprint(self) -> bytes:
        layout = b"".join(self.owned[value].tobytes() for value in self.probe.data)
        return self.probe.region.fingerprint + self.scores.region.fingerprint + layout

    def filled(self, fill: float) -> list[Array]:
        return [np.full(dims(value), fill, np.float32) for value in self.probe.data]

    def per_token(self, data: Sequence[Array], value: ir.Value) -> Array:
        """[rows, tokens, elements]"""
        picked: Array = data[self.probe.data.index(value)].ravel()[self.owned[value]]
        return picked

    def output(self, reading: Reading) -> Array:
        """[rows, tokens, heads, dim]"""
        picked: Array = reading.output.reshape(-1, self.value_dim)[self.head_rows]
        return picked

    def caches(self, reading: Reading, heads: Array, *, learned: bool = False) -> tuple[Array, Array]:
        """The keys and the values that `heads` read, each [rows, heads, slots, dim]: the cached, or the `learned`."""

        def read(matrices: Array, product: ir.Node) -> Array:
            *batch, rows_each, _ = dims(product.outputs[0])
            which = np.broadcast_to(np.arange(math.prod(matrices.shape[:-2])).reshape(matrices.shape[:-2]), batch)
            flat = matrices.reshape(-1, *matrices.shape[-2:])
            picked: Array = flat[which.ravel()[self.head_rows[:, 0, heads] // rows_each]]
            return picked

        site, slots = self.probe.site, slice(self.scores.prefix) if learned else slice(self.scores.prefix, None)
        keys, values = read(reading.keys, site.product.node).swapaxes(-1, -2), read(reading.values, site.mix)
        return keys[:, :, slots], values[:, :, slots]

    def logits(self, start: int, products: Array | None = None) -> Array:
        """[rows, tokens, heads, slots], with one more slot where the layer has sinks."""
        given = np.zeros(self.scores.shape, np.float32) if products is None else products
        picked: Array = self.scores(given, start)[self.head_rows]
        return picked
