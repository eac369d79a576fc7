"""The ways in which an encoder can be told which elements of its input are padding."""

from enum import Enum

import numpy as np

from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.step.inputs import HIDDEN_SCORE

# A score that is this much lower gets no weight.
HIDING_SCORE = -1e3


class Marking(Enum):
    ONES = "1 for an element and 0 for padding"
    ZEROS = "0 for an element and 1 for padding"
    ADDITIVE = "0 for an element and a very negative number for padding"
    LENGTHS = "each row's length"
    SHARES = "each row's share of the full length"

    @property
    def counts(self) -> bool:
        """Whether a row has one number, and so its padding can only come last."""
        return self in (Marking.LENGTHS, Marking.SHARES)

    def mask_for(self, shown: Array) -> Array:
        """Return the mask for `shown`, which is [rows, length] and false for padding."""
        if self.counts:
            return np.asarray(shown.sum(1) if self is Marking.LENGTHS else shown.mean(1))
        element, padding = {Marking.ONES: (1, 0), Marking.ZEROS: (0, 1)}.get(self, (0, HIDDEN_SCORE))
        return np.where(shown, element, padding)

    def admits(self, mask: Array, length: int) -> bool:
        """Return whether all of a mask's numbers have a meaning, for an input of this length."""
        if self.counts:
            return bool(((mask > 0) & (mask <= (length if self is Marking.LENGTHS else 1))).all())
        return bool(((mask == 0) | (mask <= HIDING_SCORE if self is Marking.ADDITIVE else mask == 1)).all())
