"""Find the length at which a text changes all its tokens' angles, as with LongRoPE. A shorter one needs no choice."""

from bisect import bisect_left

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.whole import indexing
from onnx_cachefix.frontends.whole.picks import Index, Picks, along
from onnx_cachefix.frontends.whole.reader import Reader, Rule
from onnx_cachefix.frontends.whole.study import LENGTHS
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import RESHAPES, Unsupported, describe, kind, operand, operands
from onnx_cachefix.graph.paths import behind, leaves
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims, dtype, size
from onnx_cachefix.step.inputs import POSITION_ROLES
from onnx_cachefix.step.positions import PositionLimit, Switch

# Given a constant and a line, these never come back to a result that they have left.
MONOTONE = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max")


class Switches:
    """Rules that read each choice by the length as a short text makes it, and note how long that holds."""

    def __init__(self) -> None:
        self.limit: PositionLimit | None = None
        # Each choice that was read, with what a short text makes it.
        self._choices: dict[ir.Node, Array] = {}
        self.rules: dict[str, Rule] = {"ReduceMax": _highest_position, **dict.fromkeys(MONOTONE, self._of_short_text)}

    def _of_short_text(self, reader: Reader, node: ir.Node, picks: Picks) -> ir.Value | None:
        if picks or size(node.outputs[0]) != 1 or any(map(reader.given.is_data, operands(node))):
            return None
        algebra, (result,) = reader.algebra, reader.clone(node, picks)
        varying = [part for part in map(reader.read, operands(node)) if leaves(part)]
        if leaves(result) != {algebra.last} or len(varying) != 1 or algebra.line(_before_views(varying[0])) is None:
            return result
        region = Region([algebra.last], [result], reader.study.step.opsets)
        (short,) = region(np.array([0]))
        count = bisect_left(range(algebra.end), True, key=lambda last: (region(np.array([last]))[0] != short).any())
        if not LENGTHS[-1] < count < algebra.end:
            return result
        if self.limit is None or count < self.limit.count:
            reason = f"in a longer text, {describe(node)} changes the result of every token in the call"
            self.limit = PositionLimit(count, reason, silent=False)
        self._choices[node] = short
        return build.literal(short, dtype(result))

    def of_long_text(self) -> tuple[Switch, dict[str, Rule]] | None:
        """Return the only choice, if it has two outcomes, with rules that read it as a long text makes it."""
        if self.limit is None or len(self._choices) != 1:
            return None
        ((choice, short),) = self._choices.items()
        if not (name := choice.outputs[0].name) or short.dtype != bool:
            return None

        def long(_: Reader, node: ir.Node, __: Picks) -> ir.Value | None:
            return build.literal(~short) if node.outputs[0].name == name else None

        return Switch(**vars(self.limit), name=name, when_long=not short.item()), {kind(choice): long}


def _highest_position(reader: Reader, node: ir.Node, picks: Picks) -> ir.Value | None:
    """The highest of a call's positions stands for the text's last: a limit on the one is a limit on the other."""
    result = node.outputs[0]
    if picks or size(result) != 1 or not _holds_positions(reader, node, operand(node, 0)):
        return indexing.reduce(reader, node, picks)
    algebra = reader.algebra
    highest = algebra.simplified(build.reshape(algebra.last, dims(result)))
    return algebra.op("Cast", highest, to=dtype(result).value)


def _holds_positions(reader: Reader, node: ir.Node, value: ir.Value) -> bool:
    """Whether the value is an input of positions, or is proved to count the text's tokens."""
    if _before_views(value) in {each.value for each in reader.study.step.with_roles(POSITION_ROLES)}:
        return True
    algebra, axes = reader.algebra, [axis for axis in range(len(dims(value))) if reader.spans(value, axis)]
    if len(axes) != 1 or reader.given.is_data(value) or reader.extent(value, axes[0]) != (1, 1):
        return False
    try:
        own = reader.part_for(node, value, frozenset([along(value, axes[0], Index(algebra.position))]))
    except Unsupported:
        return False
    return algebra.follows(own, np.zeros(dims(own), np.int64), 1, algebra.at_position)


def _before_views(value: ir.Value) -> ir.Value:
    def keeps_order(node: ir.Node) -> bool:
        return kind(node) in RESHAPES or (kind(node) == "Cast" and dtype(node.outputs[0]).itemsize >= 4)

    return behind(value, keeps_order)[-1]
