"""Formulas for what is stored: a constant that counts along the slots, and a table that is read at a formula.

A table is finite, so all of it is read. Only what goes on past its end is assumed: its last stretch, or its slope.
"""

import hashlib
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import z3

from onnx_cachefix.graph.tensors import LINEAR_ERROR, Array
from onnx_cachefix.operators.formulas import (
    MAX_FORMULAS,
    MAX_STRETCHES,
    NO_SLOT,
    Formulas,
    Symbolic,
    Tensor,
    Underived,
    distinct_tuples,
    part_at,
    rearranged,
)
from onnx_cachefix.operators.meanings import Formula, clamped, numeral, sort_of


def counting(formulas: Formulas, array: Array, element: ir.DataType) -> Tensor:
    """Return a constant in terms of the slot, if it rises evenly along the slots, or by 1 every so many."""
    axes = [axis for axis, extent in enumerate(array.shape) if extent in formulas.lengths]
    for axis in reversed(axes) if array.dtype != bool and array.size else ():
        rows = np.moveaxis(array, axis, -1)
        if rows[..., 0].size <= MAX_FORMULAS and not (rows == rows[..., :1]).all():
            sort = sort_of(element, formulas.context)
            lines = {index: _line(rows[index], formulas.slot, sort) for index in np.ndindex(rows.shape[:-1])}
            if all(line is not None for line in lines.values()):
                return formulas.tensor(array.shape, lambda *at: lines[at[:axis] + at[axis + 1 :]], axis)  # noqa: B023
    return array


def lookup(formulas: Formulas, data: Tensor, element: ir.DataType, indices: Sequence[Symbolic]) -> Symbolic:
    """Return `data[*indices]`, for indices of one shape."""
    shape = (data.numbers if isinstance(data, Symbolic) else data).shape
    slots = reduce(np.maximum, (each.slots for each in indices))
    if any(((each.slots != slots) & (each.slots != NO_SLOT)).any() for each in indices):
        raise Underived
    distinct, inverse = distinct_tuples([each.numbers for each in indices])
    reads = []
    for key in distinct:
        places = [z3.simplify(formulas[number]) for number in key]
        picks = tuple(each.as_long() if z3.is_int_value(each) else slice(None) for each in places)
        free = [z3.If(at < 0, at + n, at) for at, n in zip(places, shape, strict=False) if not z3.is_int_value(at)]
        part = rearranged(data, partial(part_at, picks))
        reads.append(_read(formulas, part, element, free, has_slots=bool(slots.max() != NO_SLOT)))
    result = Symbolic(*(np.stack([getattr(each, name) for each in reads])[inverse] for name in ("numbers", "slots")))
    spread = slots.reshape(*slots.shape, *[1] * (len(shape) - len(indices)))
    return Symbolic(result.numbers, np.broadcast_to(np.maximum(result.slots, spread), result.numbers.shape))


def _read(
    formulas: Formulas, data: Tensor, element: ir.DataType, places: Sequence[Formula], *, has_slots: bool
) -> Symbolic:
    """Return `data[*places]`. With `has_slots` the places hold the slot's symbol, so no axis of the rest may."""
    if not places and not has_slots:
        return formulas.symbolic(data, element)
    if isinstance(data, Symbolic):
        # Its slots must lie along the axis that is read, where the place then stands for them.
        if len(places) != 1 or ((data.slots[1:] == data.slots[:1]) & (data.slots[1:] != NO_SLOT)).any():
            raise Underived
        vectors, which = formulas.vectors(data, 0)
        return formulas.tensor(which.shape, lambda *index: formulas.at(vectors[which[index]], places[0]))
    sort, rest = sort_of(element, formulas.context), data.shape[len(places) :]
    long = [axis for axis, extent in enumerate(rest) if extent >= min(formulas.lengths, default=np.inf)]
    slot_axis = long[-1] if long and len(places) == 1 and not has_slots else None
    if len(places) not in (1, 2) or np.prod(rest) > MAX_FORMULAS * (1 if slot_axis is None else rest[slot_axis]):
        raise Underived

    def read(*index: Any) -> Formula:
        table = data[(..., *(slice(None) if axis == slot_axis else n for axis, n in enumerate(index)))]
        if table.ndim == 2:
            return _of_matrix(formulas, table, sort, places[0], [*places, formulas.slot][1])
        line = _line(table, places[0], sort, may_step=False)
        return _of_vector(formulas, table, element, places[0]) if line is None else line

    return formulas.tensor(rest, read, slot_axis)


def _of_vector(formulas: Formulas, table: Array, element: ir.DataType, index: Formula) -> Formula:
    if np.count_nonzero(table[1:] != table[:-1]) < MAX_STRETCHES:
        return formulas.by_slot(formulas.symbolic(table, element), index)
    return _one_of(table, table, sort_of(element, formulas.context), index)


def _of_matrix(formulas: Formulas, table: Array, sort: Any, row: Formula, column: Formula) -> Formula:
    """Return an element of a stored matrix, as far as it shows by lying before, on or after the diagonal."""
    rows, columns = np.arange(len(table))[:, None], np.arange(table.shape[1])
    regions = table[columns < rows], np.diagonal(table), table[columns > rows]
    earlier, own, later = (_one_of(table, each if each.size else table, sort, row, column) for each in regions)
    formulas.has_stored_pattern |= not earlier.eq(own)
    earlier = own if formulas.overlooks_stored_patterns else earlier
    return z3.If(column < row, earlier, z3.If(column == row, own, later))


def _line(numbers: Array, index: Formula, sort: Any, *, may_step: bool = True) -> Formula | None:
    """Return the element at `index` of a vector that rises evenly, or that counts blocks from 0, if it does."""
    if numbers.dtype == bool or len(numbers) < 2 or not np.isfinite(wide := numbers.astype(np.float64)).all():
        return None
    places, step = np.arange(len(wide)), (wide[-1] - wide[0]) / (len(wide) - 1)
    if numbers.dtype.kind == "f" and np.allclose(wide, wide[0] + step * places, LINEAR_ERROR, 0):
        return numeral(wide[0], sort) + numeral(step, sort) * z3.ToReal(index)
    if numbers.dtype.kind != "f" and (np.diff(numbers) == int(step)).all():
        return int(numbers[0]) + int(step) * index
    block = int(np.count_nonzero(numbers == 0))
    counts_blocks = may_step and numbers.dtype.kind == "i" and block and (numbers == places // block).all()
    return index / block if counts_blocks else None


def _one_of(table: Array, possible: Array, sort: Any, *index: Formula) -> Formula:
    """Return an element of a table, of which only the range of `possible` is known."""
    low, high = (numeral(each, sort) for each in (possible.min(), possible.max()))
    if low.eq(high):
        return low
    name = f"table {hashlib.sha256(table.tobytes()).hexdigest()} {table.shape}"
    element = z3.Function(name, *(each.sort() for each in index), sort)(*index)
    return element if z3.is_bool(element) else clamped(element, low, high)
