"""What an input can mean, where its rows and tokens lie, and what it holds in a given call."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.graph.values import declared_shape

BATCH, SEQUENCE, CACHE, CONTEXT = "batch_size", "sequence_length", "cache_length", "context_length"
# The most negative number that every float type holds.
HIDDEN_SCORE = -65504.0
# The name of the input for the slots, where a source has none.
ADDED_INPUT = "cache_position"
# Rows, heads, slots and the head size.
CACHE_RANK = 4
Dim = TypeVar("Dim")


class Role(StrEnum):
    TOKENS = "tokens"
    EMBEDS = "embeds"
    # The slots to write, or the first of them.
    POSITIONS = "positions"
    START = "start"
    # Each row's own positions, which may differ from its slots. The rotary kind has several parts.
    ROW_POSITIONS = "row_positions"
    ROTARY_POSITIONS = "rotary_positions"
    SLOT_MASK = "slot_mask"
    BOOL_MASK = "bool_mask"
    ADDITIVE_MASK = "additive_mask"
    # The same in every call of a conversation.
    CONTEXT = "context"
    CONTEXT_MASK = "context_mask"
    UNUSED = "unused"


DATA_ROLES = frozenset({Role.TOKENS, Role.EMBEDS})
POSITION_ROLES = frozenset({Role.POSITIONS, Role.START, Role.ROW_POSITIONS, Role.ROTARY_POSITIONS})
MASK_ROLES = frozenset({Role.SLOT_MASK, Role.BOOL_MASK, Role.ADDITIVE_MASK})
CONTEXT_ROLES = frozenset({Role.CONTEXT, Role.CONTEXT_MASK})
# The inputs that follow from where a call's tokens lie.
CONTROL_ROLES = POSITION_ROLES | MASK_ROLES

AXES: dict[Role, dict[str, int]] = {
    Role.TOKENS: {BATCH: 0, SEQUENCE: 1},
    Role.EMBEDS: {BATCH: 0, SEQUENCE: 1},
    Role.POSITIONS: {SEQUENCE: -1},
    Role.START: {},
    Role.ROW_POSITIONS: {BATCH: 0, SEQUENCE: 1},
    Role.ROTARY_POSITIONS: {BATCH: 1, SEQUENCE: 2},
    Role.SLOT_MASK: {BATCH: 0, CACHE: -1},
    Role.BOOL_MASK: {BATCH: 0, SEQUENCE: -2, CACHE: -1},
    Role.ADDITIVE_MASK: {BATCH: 0, SEQUENCE: -2, CACHE: -1},
    Role.CONTEXT: {BATCH: 0},
    Role.CONTEXT_MASK: {BATCH: 0, CONTEXT: -1},
    Role.UNUSED: {},
}


@dataclass(frozen=True)
class Placement:
    """Where the tokens of one call lie."""

    # [rows, tokens]
    slots: Array
    # [parts, rows, tokens]. With one part, it stands for all.
    positions: Array
    # [rows, cache]: False for a slot that holds padding.
    is_token: Array

    @classmethod
    def of(cls, slots: Array, length: int) -> "Placement":
        """Tokens with no padding, whose positions are their slots."""
        return cls(slots, slots[None], np.ones((len(slots), length), bool))

    def seen(self) -> Array:
        """[rows, tokens, cache]: the causal mask. Padding sees itself, so that no row is empty."""
        columns, slots = np.arange(self.is_token.shape[1]), self.slots[..., None]
        seen: Array = (self.is_token[:, None] & (columns < slots)) | (columns == slots)
        return seen


@dataclass(frozen=True)
class Input:
    value: ir.Value
    role: Role

    @property
    def name(self) -> str:
        return str(self.value.name)

    @property
    def shape(self) -> list[int | str]:
        return declared_shape(self.value)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, dimension: str) -> int | None:
        """The axis that holds one of the named dimensions, if the input has one."""
        found = AXES[self.role].get(dimension)
        return None if found is None or not self.rank else found % self.rank

    def extent(self, dimension: str) -> int | None:
        """The declared size of a named dimension, if the input has it and it is a number."""
        axis = self.axis(dimension)
        size = None if axis is None else self.shape[axis]
        return size if isinstance(size, int) else None

    @property
    def is_additive(self) -> bool:
        """Whether a mask is added to the scores. If not, it is true where a slot is seen."""
        is_float = self.value.dtype in FLOATS
        return self.role is Role.ADDITIVE_MASK or (self.role is Role.CONTEXT_MASK and is_float and self.rank > 2)

    def encode(self, seen: Array) -> Array:
        """The mask that shows what is true in `seen`."""
        return np.where(seen, 0, HIDDEN_SCORE) if self.is_additive else seen

    def blank(self) -> Array:
        """Zeros, for an input that nothing reads."""
        return np.zeros([size if isinstance(size, int) else 1 for size in self.shape])

    def control(self, placement: Placement) -> Array:
        """What a position or a mask holds for a call. A mask is causal, and hides the padding."""
        declared = [size if isinstance(size, int) else None for size in self.shape]
        if self.role is Role.POSITIONS:
            array = placement.slots if len(declared) == 2 else placement.slots[0]
        elif self.role is Role.START:
            array = placement.slots[0, 0].reshape([1] * self.rank)
        elif self.role is Role.ROW_POSITIONS:
            array = placement.positions[0]
        elif self.role is Role.ROTARY_POSITIONS:
            array = placement.positions[np.arange(declared[0] or 1) % len(placement.positions)]
        elif self.role is Role.SLOT_MASK:
            array = placement.is_token & placement.seen()[:, -1]
        else:
            array = self.encode(np.expand_dims(placement.seen(), tuple(range(1, self.rank - 2))))
        if not any(declared):
            return np.asarray(array)
        # An export may have one row where all rows are alike, or a mask for each head.
        array = np.asarray(array[tuple(map(slice, declared))])
        return np.broadcast_to(array, [size or own for size, own in zip(declared, array.shape, strict=True)])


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
