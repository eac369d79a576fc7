"""What the inputs of an export with no buffers mean, and their shapes for a text of some length."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_cachefix.frontends.roles import find_roles, fits
from onnx_cachefix.frontends.sizes import SHORT_CONTEXT
from onnx_cachefix.graph.nodes import kind
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.operators.table import GATHERS, TABLE_READS
from onnx_cachefix.step.inputs import BATCH, CACHE, CONTEXT_ROLES, SEQUENCE, Input, Role
from onnx_cachefix.step.uses import Uses, data_operands


def text_roles(uses: Uses, given: Mapping[str, Role]) -> tuple[Input, ...]:
    """The inputs with their roles. Here a mask has the shape of the positions, and either may reach the scores."""
    decided = {}
    for value in (value for value in uses.inputs if fits(value, Role.SLOT_MASK)):
        if masked := uses.attentions_masked_by(value):
            keys, queries = map(uses.sources, uses.keys_of(masked[0]))
            if not (embedders := _embedders(value, uses)):
                decided[str(value.name)] = Role.SLOT_MASK if keys <= queries else Role.CONTEXT_MASK
            elif embedders.isdisjoint(TABLE_READS | GATHERS) and fits(value, Role.ROW_POSITIONS):
                decided[str(value.name)] = Role.ROW_POSITIONS
    return find_roles(uses, {**decided, **given})


def _embedders(value: ir.Value, uses: Uses) -> set[str]:
    """The operators that turn the input's own numbers into angles or rows of a table. A mask's are summed first."""
    own, summed, found = {value}, set[ir.Value](), set[str]()
    for node in uses.nodes:
        read, name = data_operands(node), node.op_type
        if not summed.isdisjoint(read) or (name in ("CumSum", "ReduceSum") and not own.isdisjoint(read)):
            summed.update(node.outputs)
        elif not own.isdisjoint(read):
            if name in ("Sin", "Cos", "RotaryEmbedding") or (kind(node) in GATHERS | TABLE_READS and read[1] in own):
                found.add(kind(node))
            elif uses.sources(node.outputs[0]) == {value}:
                own.update(node.outputs)
    return found


@dataclass(frozen=True)
class Sizing:
    """Gives each input its shape for a text of some length."""

    tokens: ir.Value
    rows: int
    context_length: int = SHORT_CONTEXT
    # For each input that holds a past, the axis of its tokens. With any, a call has one token by default.
    pasts: Mapping[str, int] = field(default_factory=dict)

    def __call__(self, given: Input, length: int, count: int = 0) -> list[int]:
        """`count` is how many of the text's last tokens the call has."""
        count = count or (1 if self.pasts else length)
        if given.name in self.pasts:
            by_axis = {0: self.rows, self.pasts[given.name]: length - count}
        else:
            named = {BATCH: self.rows, SEQUENCE: count, CACHE: length}
            by_axis = {axis: extent for name, extent in named.items() if (axis := given.axis(name)) is not None}
        symbols = dict(zip(declared_shape(self.tokens), (self.rows, count), strict=False))

        def extent(axis: int, dim: int | str) -> int:
            if isinstance(dim, int) and dim > 0:
                return dim
            if axis in by_axis:
                return by_axis[axis]
            if given.role in CONTEXT_ROLES:
                return self.context_length
            if given.rank == 1:
                return count
            return symbols.get(dim, length if axis else self.rows)

        return [extent(axis, dim) for axis, dim in enumerate(given.shape)]
