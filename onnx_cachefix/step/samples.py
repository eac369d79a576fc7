"""Seeded inputs for a step. Each is a function of the row and the slot, so any way of splitting calls gets the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx_cachefix.graph.nodes import attribute, kind, operands
from onnx_cachefix.graph.tensors import FLOATS, INDEX_TYPES, Array
from onnx_cachefix.graph.values import constant, dims, is_static
from onnx_cachefix.operators.table import GATHERS
from onnx_cachefix.step.function import Step, slot_input
from onnx_cachefix.step.inputs import CONTEXT_ROLES, CONTROL_ROLES, DATA_ROLES, MASK_ROLES, Input, Placement, Role

# Tokens and embeddings repeat after this many slots.
TOKEN_PERIOD, EMBEDDING_PERIOD = 4093, 67
PARTS = 3


@dataclass(frozen=True)
class Samples:
    # By input: [rows, period, ...] for tokens and embeddings, and [rows, ...] for a context in `by_row`.
    tables: dict[str, Array]
    # The contexts with an axis for the rows. Any other, such as an adapter's matrix, is one for all.
    by_row: frozenset[str]
    # The slots in which every second row has padding, and how far its positions lag behind its slots.
    padding: range
    lag: int
    # Whether that padding holds other data.
    other_padding: bool = False

    @classmethod
    def draw(cls, step: Step, rows: int, *, avoided: Sequence[int] = (), unpadded: bool = False) -> "Samples":
        """`avoided` token ids are left out. With `unpadded`, no row has padding or positions of its own."""
        rng = np.random.default_rng(0)
        tables = {
            each.name: _table(each, step, rows, avoided, rng) for each in step.with_roles(DATA_ROLES | CONTEXT_ROLES)
        }
        writes_by_row = slot_input(step.inputs).role is Role.ROW_POSITIONS
        by_row = frozenset(each.name for each in step.with_roles(CONTEXT_ROLES) if _leads_with_rows(each, step))
        padded = not unpadded and bool(step.with_roles(MASK_ROLES))
        return cls(tables, by_row, padding=range(1, 1 + padded), lag=int(not unpadded and not writes_by_row))

    def data(self, name: str, rows: Array, slots: Array) -> Array:
        """The tokens or the embeddings at `rows` and `slots`, which have one shape."""
        table = self.tables[name]
        if self.other_padding:
            slots = slots + (rows % 2 == 1) * np.isin(slots, self.padding)
        picked: Array = table[rows, slots % table.shape[1]]
        return picked

    def placement(self, rows: Array, slots: Array, length: int) -> Placement:
        """`rows` and `slots` are [rows, tokens]."""
        is_odd = rows % 2 == 1
        is_token = ~(is_odd[:, :1] & np.isin(np.arange(length), self.padding))
        lags = bool(self.lag) * is_odd * (self.lag + np.arange(PARTS)[:, None, None])
        return Placement(slots, np.maximum(slots - lags, 0), is_token)

    def value(self, given: Input, rows: Array, slots: Array, length: int) -> Array:
        if given.role in DATA_ROLES:
            return self.data(given.name, rows, slots)
        if given.role in CONTROL_ROLES:
            return given.control(self.placement(rows, slots, length))
        if given.role in CONTEXT_ROLES:
            table = self.tables[given.name]
            return table[rows[:, 0]] if given.name in self.by_row else table
        return given.blank()

    def feeds(self, step: Step, first_row: int, start: int) -> list[Array]:
        """One array for each input of a step with static shapes, for one call."""
        rows, slots = grid(range(first_row, first_row + step.rows), range(start, start + step.count))
        return [self.value(each, rows, slots, step.mask_length) for each in step.inputs]


def grid(rows: Sequence[int], slots: Sequence[int]) -> tuple[Array, Array]:
    """Return the row and the slot of each token of a call, both as [rows, tokens]."""
    by_row, by_slot = np.broadcast_arrays(np.array(rows)[:, None], np.array(slots))
    return by_row, by_slot


def vocabulary(step: Step, tokens: Input) -> int:
    """The number of ids that fit each table which they index. Codebooks may share one, each from its own offset."""
    offsets, tables = {tokens.value: 0}, []
    for node in step.nodes():
        inputs = operands(node)
        if kind(node) in GATHERS and inputs[1] in offsets and is_static(inputs[0]):
            rows, offset = dims(inputs[0])[attribute(node, "axis", 0)], offsets[inputs[1]]
            # Adding a table's whole length is how an exporter mends negative indices.
            tables.append(rows - offset if offset < rows else rows)
        elif node.outputs[0].dtype in INDEX_TYPES and (read := [offsets[each] for each in inputs if each in offsets]):
            added = [each for each in map(constant, inputs) if each is not None] if kind(node) == "Add" else []
            offsets |= dict.fromkeys(node.outputs, max(read) + sum(int(each.max(initial=0)) for each in added))
    logits = step.outputs[0]
    return max(1, min(tables, default=dims(logits)[-1] if is_static(logits) and dims(logits) else 2))


def is_setting(context: Input, step: Step) -> bool:
    """Whether a context is a single number for each row or for all, such as a temperature."""
    return math.prod(dims(context.value)[_leads_with_rows(context, step) :]) == 1


def _leads_with_rows(context: Input, step: Step) -> bool:
    return dims(context.value)[:1] == (step.rows,)


def _table(given: Input, step: Step, rows: int, avoided: Sequence[int], rng: np.random.Generator) -> Array:
    shape = dims(given.value)
    if given.role is Role.TOKENS:
        count = vocabulary(step, given)
        ids = np.setdiff1d(np.arange(count), avoided) if avoided else count
        return rng.choice(ids, (rows, TOKEN_PERIOD, *shape[2:]))
    if given.role is Role.EMBEDS:
        return rng.standard_normal((rows, EMBEDDING_PERIOD, *shape[2:]), np.float32)
    shape = (rows, *shape[1:]) if _leads_with_rows(given, step) else shape
    if given.role is Role.CONTEXT_MASK:
        seen = np.ones(shape, bool)
        seen[1::2, ..., max(1, shape[-1] * 2 // 3) :] = False
        return given.encode(seen)
    if given.value.dtype not in FLOATS:
        return rng.integers(2, size=shape)
    # A setting may well be a divisor.
    return rng.uniform(0.5, 1.5, shape) if is_setting(given, step) else rng.standard_normal(shape, np.float32)
