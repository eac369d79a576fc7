"""Account for each constant by its use. A frozen buffer and a parameter can be the same bytes.

A parameter fills a weight's place and is shared by all rows, and a table is read by token or by position. A constant
that is scattered into, joined to the tokens' data, or read as well as written is state until shown otherwise.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import refusal, unless_constant
from onnx_cachefix.frontends.frozen.signature import Signature
from onnx_cachefix.frontends.frozen.writes import SCATTER_INPUTS
from onnx_cachefix.graph.nodes import attribute, describe, kind, operand, operands, upstream
from onnx_cachefix.graph.paths import largest_constant, reached, readers, stored_constants
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import dims, is_blank, is_static, size
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import ELEMENTWISE, PRODUCTS, SCATTERS, TABLE_READS, VIEWS
from onnx_cachefix.step.function import Dependence, Kind, Step
from onnx_cachefix.step.uses import Uses

PASSING = VIEWS | {"Cast"}
# A node, the constant that it reads, and what it does with it.
Suspect = tuple[ir.Node, ir.Value, str]


def account_for_constants(step: Step, witness: Signature | None, assumed: Collection[str]) -> None:
    """Refuse a constant that is used as state is. `witness` is a signature that lists every changed buffer."""
    uses = _ConstantUses(step)
    certain = [*uses.caches_read_again(), *uses.histories()]
    # A witness shows these to be no buffers. It says nothing about a plain attribute.
    doubtful = [*uses.scattered_into(), *uses.joined(), *uses.kept_for_each_row()]
    for index, (node, value, what) in enumerate([*certain, *doubtful]):
        name = largest_constant(value).name or value.name
        is_cleared = index >= len(certain) and witness is not None and name not in witness.attributes
        if not is_cleared and name not in assumed:
            raise refusal(
                f"{describe(node)} {what.format(name)}, which looks like a frozen buffer", unless_constant(name)
            )


def leftover_warnings(step: Step) -> list[str]:
    """A warning if a frozen cache holds data, which the fixed file drops."""
    frozen = dict.fromkeys(state.frozen for state in step.states_of(Kind.SLOTS) if state.frozen is not None)
    filled = [value for value in frozen if value.const_value is not None and not is_blank(value)]
    if not filled:
        return []
    return [
        f"{len(filled)} frozen caches, such as '{filled[0].name}', held data, and the fixed file starts without it: "
        "if that was a prefix, feed its tokens first"
    ]


def is_matrix_for_each_row(value: ir.Value, step: Step) -> bool:
    shape = dims(value)
    return value.dtype in FLOATS and shape[:1] == (step.rows,) and sum(extent > 1 for extent in shape[1:]) > 1


def token_arithmetic(nodes: Iterable[ir.Node], dependence: Dependence) -> list[ir.Node]:
    """Return the nodes that compute with the tokens' data."""
    return [node for node in nodes if kind(node) in ELEMENTWISE | PRODUCTS and node.outputs[0] in dependence.token]


def _form(value: ir.Value) -> Hashable:
    """What a buffer keeps when an optimiser transposes it."""
    return tuple(sorted(dims(value))), value.dtype


class _ConstantUses:
    def __init__(self, step: Step) -> None:
        self.step, self.nodes, self.dependence = step, step.nodes(), Dependence.of(step)
        self.readers = readers(self.nodes)
        self.written = {state.written for state in step.states}

    def _is_constant(self, value: ir.Value) -> bool:
        return not self.dependence.varies(value) and is_static(value) and size(value) > 0

    def _is_stored(self, value: ir.Value) -> bool:
        """Whether the file holds the constant's elements. One that is made from a number is a temporary."""
        return self._is_constant(value) and size(largest_constant(value)) >= size(value)

    def _final_readers(self, value: ir.Value) -> Iterator[tuple[ir.Node, ir.Value]]:
        """The nodes that compute with `value` or with a view of it, each with what it reads."""
        for node in self.readers[value]:
            if kind(node) in PASSING and node.inputs[0] is value and node.outputs[0] not in self.step.outputs:
                for result in node.outputs:
                    yield from self._final_readers(result)
            else:
                yield node, value

    def _feeds(self, node: ir.Node, *kinds: str) -> bool:
        return any(kind(reader) in kinds for reader, _ in self._final_readers(node.outputs[0]))

    def caches_read_again(self) -> Iterator[Suspect]:
        """A second read of a cache's buffer gets no memory, unless it reads just the slot that is written next."""
        frozen = [each.frozen for each in self.step.states_of(Kind.SLOTS) if each.frozen and size(each.frozen) > 1]
        forms, names = set(map(_form, frozen)), {value.name for value in frozen}
        sizes, are_blank = set(map(size, frozen)), all(map(is_blank, frozen))
        for value in stored_constants(self.step.outputs):
            if size(value) not in sizes or _form(value) not in forms:
                continue
            what = "reads '{}' apart from its write" + ("" if is_blank(value) else " (it is not empty)")
            # Beside empty caches, a filled constant of their form is a table, unless it is written to.
            may_be_table = are_blank and not is_blank(value)
            for node in self._reads_by_position(value):
                if may_be_table and kind(node) not in SCATTERS:
                    continue
                if not is_blank(value) or not self._reads_own_slot(node):
                    yield node, value, what.replace("apart", "by position, apart")
            if value.name in names:
                yield from ((node, value, what) for node in self._arithmetic_on(value))

    def _arithmetic_on(self, value: ir.Value) -> Iterator[ir.Node]:
        """The nodes that compute with the tokens' data and with a constant that comes from `value`."""
        derived = {each for each in reached(self.nodes, [value]) if not self.dependence.varies(each)}
        return (node for node in token_arithmetic(self.nodes, self.dependence) if derived.intersection(operands(node)))

    def _reads_by_position(self, value: ir.Value) -> Iterator[ir.Node]:
        for node in self.readers[value]:
            if kind(node) in TABLE_READS | SCATTERS | {"Slice"} and node.outputs[0] in self.dependence.position:
                yield node
            elif kind(node) in PASSING and self._is_constant(node.outputs[0]):
                yield from self._reads_by_position(node.outputs[0])

    def _reads_own_slot(self, node: ir.Node) -> bool:
        region = self.step.region([operand(node, 1)])
        count = self.step.count
        return all(
            np.isin(region(*self.step.controls_at(start))[0], start + np.arange(count)).all() for start in (0, 1, 2)
        )

    def histories(self) -> Iterator[Suspect]:
        """What is put before the tokens of a convolution stands for earlier tokens."""
        for node, value in self._joins():
            if self._feeds(node, "Conv"):
                yield node, value, "puts '{}' before the tokens of a Conv node"

    def joined(self) -> Iterator[Suspect]:
        for node, value in self._joins():
            is_sink = self._feeds(node, "Softmax", "ReduceMax")  # one more logit beside the scores
            if self._is_stored(value) and not is_sink:
                yield node, value, "joins '{}' to the tokens' data"

    def _joins(self) -> Iterator[tuple[ir.Node, ir.Value]]:
        uses = Uses.of(self.step)
        for node in self.nodes:
            result = node.outputs[0]
            # The shape of a cache's filled part holds none of the tokens' data.
            holds_data = result in self.dependence.token and uses.sources(result)
            if kind(node) == "Concat" and holds_data and result not in self.written:
                yield from ((node, value) for value in operands(node) if self._is_constant(value))
                # A buffer that the position has scaled or cleared is still a buffer.
                changed = (value for value in operands(node) if value in self.dependence.position and is_static(value))
                for value in changed:
                    if is_blank(stored := largest_constant(value)) and size(stored) >= size(value) > 1:
                        yield node, stored

    def scattered_into(self) -> Iterator[Suspect]:
        for node in self.nodes:
            if kind(node) not in SCATTER_INPUTS or len(node.inputs) < 3 or node.outputs[0] in self.written:
                continue
            buffer, indices = operand(node, 0), operand(node, SCATTER_INPUTS[kind(node)][1])
            if not self._is_stored(buffer) or not self.dependence.varies(node.outputs[0]):
                continue
            if before_views(operand(node, SCATTER_INPUTS[kind(node)][0])) in self.written:
                continue  # a written cache is put back among those of the other layers
            if indices in self.dependence.token:
                # A router picks its places by the model's own numbers, and only for this token.
                is_state = not any(each.outputs[0].dtype in FLOATS for each in upstream([indices]))
            elif indices in self.dependence.position:
                is_state = not self._only_places_writes(node.outputs[0]) and not self._changes_nothing(node)
            else:
                is_state = node.outputs[0] in self.dependence.token and self._stays_partly_unfilled(node, size(buffer))
            if is_state:
                yield node, buffer, "writes into '{}'"

    def _only_places_writes(self, value: ir.Value) -> bool:
        """Whether `value` serves the writes alone, as a one-hot of the position does."""
        beyond = upstream(self.step.outputs, self.written)
        return reached(beyond, [value]) == {value}

    def _changes_nothing(self, node: ir.Node) -> bool:
        if node.outputs[0] not in self.dependence.position:
            return False
        return not np.ptp(self.step.region(node.outputs)(*self.step.controls_at(0))[0].astype(np.float32))

    def _stays_partly_unfilled(self, node: ir.Node, unfilled: int) -> bool:
        """Whether something reads the constant before scatters at fixed places have replaced all of it."""
        update = operand(node, SCATTER_INPUTS[kind(node)][0])
        unfilled -= size(update) if is_static(update) and attribute(node, "reduction", "none") == "none" else unfilled
        return unfilled > 0 and any(
            kind(reader) not in SCATTER_INPUTS
            or reader.inputs[0] is not read
            or self._stays_partly_unfilled(reader, unfilled)
            for reader, read in self._final_readers(node.outputs[0])
            if size(read) == size(node.outputs[0])
        )

    def kept_for_each_row(self) -> Iterator[Suspect]:
        """A blank matrix for each row that meets the tokens' data is how a recurrent state starts."""
        for node in self.nodes:
            is_arithmetic = kind(node) in ("Add", "Sub", "Mul", "MatMul", "Einsum")
            if not is_arithmetic or node.outputs[0] not in self.dependence.token:
                continue
            for value in filter(self._is_stored, operands(node)):
                if is_matrix_for_each_row(value, self.step) and is_blank(largest_constant(value)):
                    yield node, value, "reads the blank matrix '{}' for each row"
