"""A formula in a few symbols for each element of a tensor, so that z3 can prove things of it at every position.

A tensor holds few distinct formulas, since one symbol stands for all slots: `arange(length) <= position` has just
`slot <= position`. Each element notes which slot that symbol means for it, and takes that along when it is moved.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import z3

from onnx_cachefix.graph.nodes import Opsets, Unsupported
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dtype
from onnx_cachefix.operators.meanings import Formula, clamped, converted, numeral, sort_of

# The most distinct formulas in one tensor, and the most stretches of them along one axis.
MAX_FORMULAS, MAX_STRETCHES = 8192, 32
# z3 gives up after this many of its own steps, which are the same on every machine.
EFFORT = 20_000_000
NO_SLOT = -1


class Underived(Unsupported):
    """A node for which no formula was found. That says nothing about what it computes."""

    def __init__(self, node: ir.Node | None = None) -> None:
        super().__init__(node, "computes with the position in a way that no formula describes")


@dataclass(frozen=True)
class Symbolic:
    """For each element, the number of its formula, and the slot that the symbol stands for in that, or `NO_SLOT`."""

    numbers: Array
    slots: Array

    def moved(self, move: Callable[[Array], Array]) -> "Symbolic":
        return Symbolic(move(self.numbers), move(self.slots))


Tensor = Symbolic | Array


class Formulas:
    """A constant that counts along an axis of one of the `lengths` is taken to count on past its end."""

    def __init__(self, opsets: Opsets, lengths: Collection[int] = ()) -> None:
        self.opsets, self.lengths = opsets, {length for length in lengths if length > 1}
        self.context = z3.Context()  # z3's shared one is not safe from threads
        self.slot = self.whole("slot")
        # What holds of the symbols that derivations have added.
        self.facts: list[Formula] = []
        # A largest or smallest element is known to bound those at these slots.
        self.telling_slots: Sequence[Formula] = ()
        # Whether a stored matrix differs among the slots before a row's own, and whether to overlook that.
        self.has_stored_pattern = self.overlooks_stored_patterns = False
        self._formulas: list[Formula] = []
        self._numbers: dict[int, int] = {}
        self._summed: list[Formula] = []

    def __getitem__(self, number: int) -> Formula:
        return self._formulas[number]

    def whole(self, name: str) -> Formula:
        return z3.Int(name, self.context)

    def hold(self, claim: Formula, *assumed: Formula) -> bool:
        """Whether the claim was proved."""
        return self.solve(z3.Not(claim), *assumed)[0] == z3.unsat  # type: ignore[no-any-return]

    def solve(self, *wanted: Formula) -> tuple[Any, Any]:
        """Return z3's verdict, and numbers for which all that is wanted holds, if it found any."""
        solver = z3.SimpleSolver(ctx=self.context)
        solver.set(rlimit=EFFORT)
        solver.add(self.slot >= 0, *self.facts, *wanted)
        verdict = solver.check()
        return verdict, solver.model() if verdict == z3.sat else None

    def at(self, formula: Formula, slot: Formula | int) -> Formula:
        return z3.substitute(formula, (self.slot, slot + z3.IntVal(0, self.context)))

    def tensor(self, shape: Sequence[int], make: Callable[..., Formula], slot_axis: int | None = None) -> Symbolic:
        """Return the tensor whose elements `make` gives from their indices. Along `slot_axis` that is the symbol."""
        along = range(len(shape))[slot_axis] if slot_axis is not None else None
        numbers = np.empty([1 if axis == along else extent for axis, extent in enumerate(shape)], np.int64)
        for index in np.ndindex(numbers.shape):
            numbers[index] = self.number(make(*(self.slot if axis == along else n for axis, n in enumerate(index))))
        slots = NO_SLOT if along is None else np.arange(shape[along]).reshape(-1, *[1] * (len(shape) - along - 1))
        return Symbolic(np.broadcast_to(numbers, shape), np.broadcast_to(slots, shape))

    def symbolic(self, tensor: Tensor, element: ir.DataType) -> Symbolic:
        if isinstance(tensor, Symbolic):
            return tensor
        distinct, inverse = np.unique(compact := _compact(tensor), return_inverse=True)
        if len(distinct) > MAX_FORMULAS:
            raise Underived
        numbers = np.array([self.number(numeral(each, sort_of(element, self.context))) for each in distinct], np.int64)
        spread = np.broadcast_to(numbers[inverse].reshape(compact.shape), tensor.shape)
        return Symbolic(spread, np.broadcast_to(NO_SLOT, tensor.shape))

    def by_slot(self, vector: Symbolic, index: Formula | None = None) -> Formula:
        """Return a vector's element at `index`, or else at the slot. Its last stretch goes on for ever."""
        index = self.slot if index is None else index
        shifts = np.where(vector.slots == NO_SLOT, 0, vector.slots - np.arange(len(vector.slots)))
        starts = [0, *1 + np.flatnonzero((np.diff(vector.numbers) != 0) | (np.diff(shifts) != 0))]
        if len(starts) > MAX_STRETCHES:
            raise Underived
        stretches = [self.at(self._formulas[vector.numbers[start]], index + int(shifts[start])) for start in starts]
        result = stretches.pop()
        for end, stretch in reversed(list(zip(starts[1:], stretches, strict=True))):
            result = z3.If(index < int(end), stretch, result)
        return result

    def elements(self, tensor: Symbolic) -> list[Formula]:
        """Return each element's formula, at its own slot."""
        pairs = zip(tensor.numbers.ravel().tolist(), tensor.slots.ravel().tolist(), strict=True)
        return [self._formulas[n] if slot == NO_SLOT else self.at(self._formulas[n], slot) for n, slot in pairs]

    def vectors(self, tensor: Symbolic, axis: int) -> tuple[list[Formula], Array]:
        """Return the distinct vectors along an axis as formulas of the slot, and for each vector which it is."""
        last = tensor.moved(lambda array: np.moveaxis(array, axis, -1))
        known: dict[bytes, int] = {}
        formulas, which = list[Formula](), np.empty(last.numbers.shape[:-1], np.int64)
        for index in np.ndindex(which.shape):
            vector = last.moved(partial(part_at, index))
            which[index] = known.setdefault(vector.numbers.tobytes() + vector.slots.tobytes(), len(known))
            formulas += [self.by_slot(vector)] if len(known) > len(formulas) else []
        return formulas, which

    def running_sum(self, addend: Formula) -> Formula:
        """Return the sum of `addend` up to the slot. Once that has changed, only equal sums are known to be equal."""
        first, sort = z3.simplify(self.at(addend, 0)), addend.sort()
        count = converted(self.slot + 1, sort)
        if self.hold(addend == first):
            return first * count
        real = converted(addend, z3.RealSort(self.context))
        number = next((n for n, earlier in enumerate(self._summed) if self.hold(real == earlier)), len(self._summed))
        summed = z3.Function(f"sum {number}", self.slot.sort(), real.sort())
        if number == len(self._summed):
            self._summed.append(real)
            if self.hold(real >= 0):  # it never falls
                self.facts += [z3.Implies(self.slot <= n, summed(self.slot) <= summed(n)) for n in self.telling_slots]
        total = converted(summed(self.slot), sort)
        if self.hold(z3.And(real >= 0, real <= 1)):
            total = clamped(total, 0, count)
        never_returns = self.hold(addend == first, self.at(addend, self.slot + 1) == first)
        return z3.If(addend == first, first * count, total) if never_returns else total

    def number(self, formula: Formula) -> int:
        if (number := self._numbers.setdefault(formula.get_id(), len(self._formulas))) == len(self._formulas):
            self._formulas.append(formula)
        return number

    def settled(self, tensor: Symbolic) -> Symbolic:
        """Put the slot's number for its symbol if the tensor has only one left, which may then be broadcast."""
        if not tensor.slots.size or (slot := int(tensor.slots.max())) == NO_SLOT:
            return tensor
        if not np.isin(_compact(tensor.slots), (slot, NO_SLOT)).all():
            return tensor
        distinct, inverse = np.unique(tensor.numbers, return_inverse=True)
        numbers = np.array([self.number(self.at(self._formulas[each], slot)) for each in distinct], np.int64)
        return Symbolic(numbers[inverse].reshape(tensor.numbers.shape), np.broadcast_to(NO_SLOT, tensor.numbers.shape))

    def combined(
        self,
        combine: Callable[[list[Formula]], Formula],
        values: Sequence[ir.Value | None],
        inputs: Sequence[Any],
        shape: Sequence[int],
    ) -> Symbolic:
        """Return what `combine` makes of each element's formulas, in terms of the slot of the first that has one."""
        given = {n: self.symbolic(inputs[n], dtype(value)).moved(_compact) for n, value in enumerate(values) if value}
        slots = reduce(lambda a, b: np.where(a == NO_SLOT, b, a), (each.slots for each in given.values()))
        shifts = (_compact(np.where(each.slots == NO_SLOT, 0, each.slots - slots)) for each in given.values())
        distinct, inverse = distinct_tuples([*(each.numbers for each in given.values()), *shifts])

        def element(key: Sequence[int]) -> Formula:
            own = zip(given, key, key[len(given) :], strict=False)
            parts = {
                n: self.at(self._formulas[k], self.slot + shift) if shift else self._formulas[k] for n, k, shift in own
            }
            return combine([parts.get(n) for n in range(len(values))])

        numbers = np.array([self.number(element(key)) for key in distinct], np.int64)[inverse]
        return Symbolic(np.broadcast_to(numbers, shape), np.broadcast_to(slots, shape))


def rearranged(tensor: Tensor, move: Callable[[Array], Array]) -> Tensor:
    return tensor.moved(move) if isinstance(tensor, Symbolic) else move(tensor)


def part_at(index: Any, array: Array) -> Array:
    return np.asarray(array[index])


def _compact(array: Array) -> Array:
    """Return the array with a size of 1 along each axis on which it does not change."""
    for axis in (axis for axis, extent in enumerate(array.shape) if extent > 1):
        first = array[(*[slice(None)] * axis, slice(1))]
        array = first if array.strides[axis] == 0 or (array == first).all() else array
    return array


def distinct_tuples(arrays: Sequence[Array]) -> tuple[list[list[int]], Array]:
    """Return the distinct tuples of the arrays' elements, and for each place which it has."""
    spread = np.broadcast_arrays(*arrays)
    keys = np.zeros(spread[0].shape, np.int64)
    for array in (array for array, own in zip(spread, arrays, strict=True) if own.size > 1):
        keys = np.unique(keys * (np.ptp(array) + 1) + array - array.min(), return_inverse=True)[1].reshape(keys.shape)
    firsts = np.unique(keys, return_index=True)[1]
    if len(firsts) > MAX_FORMULAS:
        raise Underived
    return [[int(array.flat[first]) for array in spread] for first in firsts], keys
