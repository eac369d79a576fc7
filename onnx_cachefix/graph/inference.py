"""Infer the types and the constant sizes that a file does not declare, while its other sizes are still symbols."""

import contextlib

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.fold import fold
from onnx_cachefix.graph.nodes import Opsets, operand, operands, upstream
from onnx_cachefix.graph.shapes import InvalidNode, Shapes
from onnx_cachefix.graph.values import is_static, sizes_of

# What every symbol stands for in each of two trials. With 1, a Squeeze could drop its axis.
TRIAL_SIZES = (2, 3)


class Inference:
    """Returns a value with a type and a shape in place of the given one. It edits twins alone."""

    def __init__(self, opsets: Opsets) -> None:
        self._shapes, self._twins = Shapes(opsets), dict[ir.Value, ir.Value]()
        self._trials = {size: dict[ir.Value, ir.Value]() for size in TRIAL_SIZES}

    def __call__(self, value: ir.Value) -> ir.Value:
        if _shows_width(found := self._symbolic(value)):
            return found
        # A shape that the graph computes is known only at given sizes. What stays the same at others is constant.
        one, other = (sizes_of(self._at(value, size)) for size in TRIAL_SIZES)
        if one is None or other is None or len(one) != len(other):
            return found
        found = build.twin(found)
        found.shape = ir.Shape([a if a == b else None for a, b in zip(one, other, strict=True)])
        return found

    def _symbolic(self, value: ir.Value) -> ir.Value:
        if _shows_width(value):
            return value
        twins = self._twins
        for node in upstream([value], twins):
            twins.update(build.clone([node], {each: twins.get(each) or build.twin(each) for each in operands(node)}))
            copy = twins[node.outputs[0]].producer()
            assert copy is not None
            if not all(map(_shows_width, node.outputs)):
                self._shapes.infer(copy)
            for own in filter(_shows_width, node.outputs):
                twins[own].type, twins[own].shape = own.type, own.shape
        return twins.get(value, value)

    def _at(self, value: ir.Value, size: int) -> ir.Value:
        """Return a constant or a variable that is as `value` is if each symbol stands for `size`."""
        known = self._trials[size]
        for node in upstream([value], known):
            given = {
                each: build.twin(known[each]) if each in known else self._guess(each, size) for each in operands(node)
            }
            copies = build.clone([node], given)
            ends = {each: build.op("Identity", copies[each]) for each in node.outputs if each.name != ""}
            # Symbols that differ in meaning may contradict each other here, as a mask's length and a past's do.
            with contextlib.suppress(InvalidNode):
                fold(list(ends.values()), self._shapes.opsets, {})
            for own, end in ends.items():
                reader = end.producer()
                assert reader is not None
                known[own] = build.twin(operand(reader, 0)) if is_static(end) else self._guess(own, size)
        return known.get(value, value)

    def _guess(self, value: ir.Value, size: int) -> ir.Value:
        guess = build.twin(self._symbolic(value))
        if (sizes := sizes_of(guess)) is not None:
            guess.shape = ir.Shape([size if each is None else each for each in sizes])
        return guess


def _shows_width(value: ir.Value) -> bool:
    return value.dtype is not None and (sizes_of(value) or [None])[-1] is not None
