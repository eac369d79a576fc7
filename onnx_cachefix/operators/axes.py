"""How the axes of a node's inputs and outputs relate, as the letters of an Einsum do.

Each axis is made of factors. A MatMul has `[rows, sum] @ [sum, columns] -> [rows, columns]`, and a Reshape has
`[(heads, width)] -> [heads, width]`. An axis of size 1 that broadcasts has none.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import zip_longest
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_cachefix.graph.nodes import optional
from onnx_cachefix.graph.values import constant, dims, is_static


class Use(Enum):
    """What an operator does with the elements along a factor."""

    # Each is treated by itself, and all in the same way.
    ALIKE = auto()
    # A product adds them up.
    SUMMED = auto()
    # Another input says which are read or written.
    INDEXED = auto()
    # They run along an axis of the result, which is cut, padded, joined or slid over.
    RESIZED = auto()
    # They run along an axis of the result, where each one's place matters, as in a running sum.
    ORDERED = auto()
    # They are combined in any other way, or are parameters.
    MIXED = auto()


class Factor(NamedTuple):
    # In the first tensor that has it.
    size: int
    use: Use


# For each axis of a tensor, the numbers of its factors, the slowest first.
Term = Sequence[Sequence[int]]
# For each axis of a tensor: a factor's name, a list of those with their sizes, or None for a MIXED one of its own.
Labels = Sequence[Hashable | list[tuple[Hashable, int]] | None]


@dataclass(frozen=True)
class AxisMap:
    factors: Sequence[Factor]
    inputs: Sequence[Term]
    outputs: Sequence[Term]

    def uses(self, index: int, axis: int) -> set[Use]:
        """Return what is done along an axis of an input."""
        return {self.factors[number].use for number in self.inputs[index][axis]}

    def axes_used(self, index: int, use: Use) -> list[int]:
        return [axis for axis in range(len(self.inputs[index])) if use in self.uses(index, axis)]

    def is_alike(self, index: int, axis: int) -> bool:
        return self.uses(index, axis) == {Use.ALIKE}

    def result_axes(self, index: int, axis: int) -> list[int]:
        """Return the axes of the first output along which an axis of an input runs."""
        if not self.uses(index, axis) <= {Use.ALIKE, Use.RESIZED, Use.ORDERED}:
            return []
        return axes_with(self.outputs[0], self.inputs[index][axis])

    def result_uses(self, axis: int) -> set[Use]:
        return {self.factors[number].use for number in self.outputs[0][axis]}


def axes_with(term: Term, factors: Sequence[int]) -> list[int]:
    return [axis for axis, own in enumerate(term) if any(number in factors for number in own)]


def relate(
    node: ir.Node, inputs: Sequence[Labels], outputs: Sequence[Labels], uses: Mapping[Any, Use] | None = None
) -> AxisMap:
    """Return the map in which axes with one label share a factor. It is ALIKE unless `uses` has its label.

    Labels line up with a tensor's last axes, as shapes do when they broadcast. Any further axis or tensor is MIXED.
    """
    uses, factors = uses or {}, list[Factor]()
    numbers: dict[Hashable, int] = {}
    values = [*node.inputs, *node.outputs]
    shapes = [() if value is None or _is_unread(value, node) else dims(value) for value in values]
    given = [*(labels for _, labels in zip(node.inputs, [*inputs, *[()] * len(node.inputs)], strict=False)), *outputs]
    labelled = [
        list(zip(shape, [*[None] * len(shape), *labels][len(labels) :], strict=True))
        for shape, labels in zip_longest(shapes, given[: len(shapes)], fillvalue=())
    ]
    longer = {label for axes in labelled for size, label in axes if size != 1 and not isinstance(label, list)}

    def factor(label: Hashable, size: int) -> int:
        if label is None or label not in numbers:
            numbers[label] = len(factors)
            factors.append(Factor(size, Use.MIXED if label is None else uses.get(label, Use.ALIKE)))
        return numbers[label]

    def factors_of(size: int, label: Hashable | list[tuple[Hashable, int]]) -> list[int]:
        if isinstance(label, list):
            return [factor(*part) for part in label]
        broadcasts = size == 1 and label is not None and label in longer and label not in uses
        return [] if broadcasts else [factor(label, size)]

    terms = [[factors_of(*axis) for axis in axes] for axes in labelled]
    return AxisMap(factors, terms[: len(node.inputs)], terms[len(node.inputs) :])


def along(node: ir.Node, uses: Mapping[int, Use], inputs: int = 1) -> AxisMap:
    """Return the map of a node whose outputs and first `inputs` line up. Their axes are ALIKE, but for `uses`."""
    axes = range(len(dims(node.outputs[0])))
    return relate(node, [axes] * inputs, [axes] * len(node.outputs), {axes[axis]: use for axis, use in uses.items()})


def unrelated(node: ir.Node) -> AxisMap:
    """Return the map of a node in which any element may decide any other."""
    return relate(node, [], [])


def named_axes(node: ir.Node, index: int, rank: int) -> list[int] | None:
    """Return the axes that an optional input names: all if it is absent, and None if they are computed at run time."""
    if optional(node, index) is None:
        return list(range(rank))
    named = constant(node.inputs[index])
    return None if named is None else [int(axis) % rank for axis in named.flat]


def _is_unread(value: ir.Value, node: ir.Node) -> bool:
    """Whether it is an optional output that has no shape, since nothing asked for it."""
    return not is_static(value) and value.producer() is node and value is not node.outputs[0]
