"""Which position each slot of a source's cache holds."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from onnx_cachefix.graph.tensors import Array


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
