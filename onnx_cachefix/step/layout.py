"""Where a tensor has its rows and its tokens. In a step they are its first two axes, whatever the source's layout."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from onnx_cachefix.graph.tensors import Array

Dim = TypeVar("Dim")


class TokenLayout(NamedTuple):
    rows: int = 0
    tokens: int = 1

    def to_step(self, rank: int) -> list[int]:
        """Return the permutation that brings the rows and the tokens to the front."""
        return [*self, *(axis for axis in range(rank) if axis not in self)][:rank]

    def from_step(self, rank: int) -> list[int]:
        return [self.to_step(rank).index(axis) for axis in range(rank)]

    def shape_in_step(self, shape: Sequence[Dim]) -> list[Dim]:
        return [shape[axis] for axis in self.to_step(len(shape))]

    def shape_in_file(self, shape: Sequence[Dim]) -> list[Dim]:
        return [shape[axis] for axis in self.from_step(len(shape))]

    def array_in_step(self, array: Array) -> Array:
        return array if self == USUAL else np.transpose(array, self.to_step(array.ndim))

    def array_in_file(self, array: Array) -> Array:
        return array if self == USUAL else np.transpose(array, self.from_step(array.ndim))


USUAL = TokenLayout()
