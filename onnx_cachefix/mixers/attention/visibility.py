"""Learn which earlier positions a query sees, by running the layer's mask."""

import dataclasses
from bisect import bisect_left

import numpy as np

from onnx_cachefix.graph.fold import FARTHEST
from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.mixers.attention.record import Visibility
from onnx_cachefix.mixers.attention.slots import Slots
from onnx_cachefix.mixers.attention.view import View

# A logit this far below the others has no weight at all. The mildest masks in use add -10,000.
HIDDEN = 1000.0
MAX_PROBES, MIN_PROBES, PROBED_ELEMENTS = 1024, 48, 1 << 27


class MaskReader:
    """`span` is the number of positions that the source works for."""

    def __init__(self, view: View, slots: Slots, head_order: Array, span: int) -> None:
        self.view, self.slots, self.head_order = view, slots, head_order
        self.last_start = span - view.tokens
        self.steepest = 0.0
        slopes = self._slopes(1)
        self.steepest = float(np.abs(slopes).max())

    def measure(self) -> Visibility:
        """The visibility, checked against the mask at the positions that the source works for."""
        edge = self._first_start_that_forgets()
        window, chunk = (edge, None) if edge is None or self._sees(edge, 1) else (None, edge)
        slopes = self._slopes(min(self.last_start + self.view.tokens, edge or FARTHEST) - 1)
        first = self._logits(0)[0, 0]
        sinks = first[:, -1] - first[:, self.slots.slot_of(0, self.view.tokens - 1)]
        visibility = Visibility(
            window,
            chunk,
            tuple(slopes.astype(np.float32).tolist()) if slopes.any() else None,
            tuple(sinks.tolist()) if first.shape[-1] == self.slots.count + 1 else None,
        )
        if edge is not None and edge > self.last_start and self.unexplained_beyond(visibility) is not None:
            # Something else happens past the exported cache, and the caller will keep the cache from growing.
            visibility = dataclasses.replace(visibility, window=None, chunk=None)
        for start in self._starts(edge):
            if not self._fits(visibility, start):
                raise Unsupported(
                    self.view.scores.softmax,
                    f"has a mask or a bias that is not causal, windowed, chunked or linear (at position {start})",
                )
        return visibility

    def unexplained_beyond(self, visibility: Visibility) -> int | None:
        """A position past the exported cache where the mask is not what the record says, if there is one."""
        if self.slots.rolls:
            return None
        count, edge = self.slots.count, visibility.edge or 0
        around_edge = [edge - 1, edge, edge + 1, edge + count // 2, edge + count - 2, 2 * edge]
        last = self._logits(count - self.view.tokens)[:, -1]
        for start in sorted({count, count + 1, *around_edge, *self._far_starts()}):
            try:
                if start < count or self._fits(visibility, start):
                    continue
                # Past its last row a table says nothing new.
                if not (self.view.scores.reads_table and np.array_equal(self._logits(start)[:, -1], last)):
                    return start
            except EvaluationError:
                if not self.view.scores.slices_table:
                    return start
        return None

    def _logits(self, start: int) -> Array:
        return self.view.logits(start)[:, :, self.head_order].astype(np.float64)

    def _held(self, start: int) -> Array:
        return self.slots.held(start + self.view.tokens - 1)

    def _visible(self, logits: Array, start: int) -> Array:
        floor = -HIDDEN - 1.01 * self.steepest * max(start + self.view.tokens, self.slots.count)
        return logits[..., : self.slots.count] > floor

    def _sees(self, start: int, position: int) -> bool:
        try:
            visible = self._visible(self._logits(start)[0, 0], start)
        except EvaluationError:
            return True
        return bool(visible[:, self._held(start) == position].any())

    def _far_starts(self) -> list[int]:
        doublings = [1 << power for power in range(FARTHEST.bit_length())]
        return sorted({*doublings, *(mark for mark in self.view.scores.landmarks if 0 < mark < FARTHEST)})

    def _first_start_that_forgets(self) -> int | None:
        """The first position that no longer sees position 0: probe geometrically, then bisect."""
        low = 0
        for high in self._far_starts():
            if not self._sees(high, 0):
                return low + bisect_left(range(low, high), True, lo=1, key=lambda start: not self._sees(start, 0))
            low = high
        return None

    def _slopes(self, newest: int) -> Array:
        """Each head's change of logit for each position, over the longest distance that `newest` sees."""
        start = max(0, newest - self.view.tokens + 1)
        logits, held = self._logits(start)[0, newest - start], self._held(start)
        own = logits[:, np.flatnonzero(held == newest)[0]]
        near = logits[:, : self.slots.count] > own[:, None] - HIDDEN - 1.01 * self.steepest * newest
        seen = np.flatnonzero(near.all(axis=0) & (held >= 0) & (held < newest))
        if not seen.size:
            return np.zeros(len(logits))
        oldest = seen[held[seen].argmin()]
        slopes: Array = (own - logits[:, oldest]) / (newest - held[oldest])
        return slopes

    def _starts(self, edge: int | None) -> list[int]:
        """Every start, if that is affordable. Each one shows all distances, so a sample misses little."""
        affordable = min(MAX_PROBES, max(MIN_PROBES, PROBED_ELEMENTS // max(1, self.view.scores.region.elements)))
        if self.last_start < affordable:
            return list(range(self.last_start + 1))
        marks = [0, self.last_start, edge or 0, self.slots.count, *self._far_starts()]
        spread = np.random.default_rng(0).integers(self.last_start, size=affordable).tolist()
        starts = {*spread, *(mark + step for mark in marks for step in (-1, 0, 1))}
        return sorted(start for start in starts if 0 <= start <= self.last_start)

    def _fits(self, visibility: Visibility, start: int) -> bool:
        logits, held = self._logits(start), self._held(start)
        if logits.shape[-1] != self.slots.count + (visibility.sinks is not None):
            return False
        for token in range(self.view.tokens):
            position, row = start + token, logits[:, token]
            seen = visibility.sees(position, held)
            if not seen.any():
                continue  # some exporters unmask a row that has nothing to see
            if (self._visible(row, start) != seen).any():
                return False
            # A softmax ignores what is added to a whole row.
            shift = row[..., : self.slots.count][..., seen] - visibility.bias(position, held[seen])
            if visibility.sinks is not None and position in held:
                shift = np.concatenate([shift, row[..., -1:] - np.array(visibility.sinks)[:, None]], axis=-1)
            rounding = 1e-4 + 1e-6 * self.steepest * max(position, self.slots.count)
            if not np.ptp(shift, axis=-1).max() <= rounding:
                return False
        return True
