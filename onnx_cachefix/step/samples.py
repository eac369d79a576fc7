"""Seeded inputs for a step. Each is a function of the row and the slot, so any way of splitting calls gets the same."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx_cachefix.graph.nodes import attribute, dims, is_static, kind, operands
from onnx_cachefix.graph.operators import GATHERS
from onnx_cachefix.graph.tensors import FLOATS, INDEX_TYPES, Array
from onnx_cachefix.step.function import Step, slot_input
from onnx_cachefix.step.inputs import (
    CACHE,
    CONTEXT_ROLES,
    CONTROL_ROLES,
    DATA_ROLES,
    MASK_ROLES,
    Input,
    Placement,
    Role,
)

# Tokens and embeddings repeat after this many slots.
TOKEN_PERIOD, EMBEDDING_PERIOD = 4093, 67
PARTS = 3


@dataclass(frozen=True)
class Samples:
    # By input: [rows, period, ...] for tokens and embeddings, and [rows, ...] for a context.
    tables: dict[str, Array]
    # Whether every second row has padding in its second slot, and positions that lag behind its slots.
    padded: bool
    shifted: bool

    @classmethod
    def draw(cls, step: Step, rows: int, *, avoided: Sequence[int] = (), plain: bool = False) -> "Samples":
        """`avoided` token ids are left out. With `plain`, no row has padding or positions of its own."""
        rng = np.random.default_rng(0)
        tables = {
            each.name: _table(each, step, rows, avoided, rng) for each in step.with_roles(DATA_ROLES | CONTEXT_ROLES)
        }
        writes_by_row = slot_input(step.inputs).role is Role.ROW_POSITIONS
        return cls(
            tables, padded=not plain and bool(step.with_roles(MASK_ROLES)), shifted=not plain and not writes_by_row
        )

    def data(self, name: str, rows: Array, slots: Array) -> Array:
        """The tokens or the embeddings at `rows` and `slots`, which have one shape."""
        table = self.tables[name]
        picked: Array = table[rows, slots % table.shape[1]]
        return picked

    def placement(self, rows: Array, slots: Array, length: int) -> Placement:
        """`rows` and `slots` are [rows, tokens]."""
        is_odd = rows % 2 == 1
        is_token = ~(self.padded & is_odd[:, :1] & (np.arange(length) == 1))
        lags = self.shifted * is_odd * (1 + np.arange(PARTS)[:, None, None])
        return Placement(slots, np.maximum(slots - lags, 0), is_token)

    def value(self, given: Input, rows: Array, slots: Array, length: int) -> Array:
        if given.role in DATA_ROLES:
            return self.data(given.name, rows, slots)
        if given.role in CONTROL_ROLES:
            return given.control(self.placement(rows, slots, length))
        if given.role in CONTEXT_ROLES:
            table = self.tables[given.name]
            return table[rows[:, 0]] if table.ndim == given.rank and len(table) > 1 else table
        return given.blank()

    def feeds(self, step: Step, first_row: int, start: int) -> list[Array]:
        """One array for each input of a step with static shapes, for one call."""
        rows, slots = np.broadcast_arrays(first_row + np.arange(step.rows)[:, None], start + np.arange(step.count))
        length = max(each.extent(CACHE) or 0 for each in step.inputs)
        return [self.value(each, rows, slots, length) for each in step.inputs]


def vocabulary(step: Step, tokens: Input) -> int:
    """The rows of the smallest table that the token ids index."""
    ids, tables = {tokens.value}, []
    for node in step.nodes():
        inputs = operands(node)
        if kind(node) in GATHERS and inputs[1] in ids and is_static(inputs[0]):
            tables.append(dims(inputs[0])[attribute(node, "axis", 0)])
        elif not ids.isdisjoint(inputs):
            ids.update(value for value in node.outputs if value.dtype in INDEX_TYPES)
    logits = step.outputs[0]
    return max(1, min(tables, default=dims(logits)[-1] if is_static(logits) and dims(logits) else 2))


def _table(given: Input, step: Step, rows: int, avoided: Sequence[int], rng: np.random.Generator) -> Array:
    shape = dims(given.value)
    if given.role is Role.TOKENS:
        count = vocabulary(step, given)
        return rng.choice(np.setdiff1d(np.arange(count), avoided) if avoided else count, (rows, TOKEN_PERIOD))
    if given.role is Role.EMBEDS:
        return rng.standard_normal((rows, EMBEDDING_PERIOD, *shape[2:]), np.float32)
    # A context with no axis for the rows is one for all.
    shape = (rows, *shape[1:]) if shape[:1] == (step.rows,) else shape
    if given.role is Role.CONTEXT_MASK:
        seen = np.ones(shape, bool)
        seen[1::2, ..., max(1, shape[-1] * 2 // 3) :] = False
        return given.encode(seen)
    if given.value.dtype not in FLOATS:
        return rng.integers(2, size=shape)
    # A single number may well be a divisor.
    return rng.standard_normal(shape, np.float32) if np.prod(shape[1:]) > 1 else rng.uniform(0.5, 1.5, shape)
