"""The part of a step that reads the position: where it may change its course, how it counts, and how far."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.bounds import clone_clamped, indexes_by
from onnx_cachefix.graph.nodes import describe, kind, operand, operands, optional, read_by, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import INDEX_TYPES
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.operators.derive import derive
from onnx_cachefix.operators.formulas import Formulas, Tensor, Underived
from onnx_cachefix.operators.meanings import Formula
from onnx_cachefix.step.function import Dependence, Step, slot_input
from onnx_cachefix.step.inputs import Input, Role

# The last position that is ever probed. float32 counts exactly up to here.
FARTHEST = 1 << 24
MAX_LANDMARKS = 8
COUNTED_POSITIONS = (*range(8), *((1 << power) + 1 for power in range(3, 21)))


def landmarks(nodes: Iterable[ir.Node]) -> list[int]:
    """The positions at which arithmetic on the position can change its course: the numbers that it is computed from."""
    scalars = (constant(value) for value in read_by(nodes) if value.const_value is not None and size(value) == 1)
    numbers = {abs(float(scalar.item())) for scalar in scalars if scalar is not None}
    # A division may have become a product with the reciprocal.
    numbers |= {1 / number for number in numbers if 0 < number < 1}
    return sorted({round(number) for number in numbers if 1 <= number < FARTHEST})


def telling_positions(nodes: Iterable[ir.Node]) -> list[int]:
    """Positions that show what `nodes` do at all others: near landmarks, their sums and products, and doublings."""
    marks = landmarks(nodes)[-MAX_LANDMARKS:]
    pairs = list(combinations_with_replacement(marks, 2))
    centres = {*marks, *(a + b for a, b in pairs), *(a * b for a, b in pairs)}
    doublings = (1 << power for power in range(FARTHEST.bit_length() - 1))
    near = {centre + step for centre in centres for step in (-1, 0, 1)}
    return sorted(position for position in {0, *near, *doublings} if position < FARTHEST // 2)


@dataclass(frozen=True)
class PositionLimit:
    count: int
    reason: str
    # A read past the end of a table fails. A one-hot just comes out as zeros, so the cache must not grow past it.
    silent: bool


@dataclass(frozen=True)
class Switch(PositionLimit):
    """A limit that a file passes if each call makes one choice for all its tokens, as its farthest token would."""

    # The truth value that holds the choice, and what that is in a long text.
    name: str
    when_long: bool = True


def first_position(holds: Callable[[int], bool]) -> int | None:
    """Return the position from which something holds for good, if it ever does."""
    return bisect_left(range(FARTHEST), True, key=holds) if holds(FARTHEST) else None


def symbolic_positions(step: Step, formulas: Formulas, start: Formula) -> dict[ir.Value, Tensor]:
    """Return the formulas of the input for the slots, in a call that begins at `start`."""
    offsets = step.controls_at(0)[step.controls.index(step.position)]
    return {step.position: formulas.tensor(offsets.shape, lambda *index: start + int(offsets[index]))}


def replace_counting(step: Step) -> None:
    """Replace each value that is the position plus a constant, but is found by summing `position + 1` ones."""
    dependence, shapes = Dependence.of(step), Shapes(step.opsets)
    for node in step.nodes():
        result = node.outputs[0]
        if result not in dependence.position or not is_static(result) or all(map(is_static, operands(node))):
            continue
        if size(result) != size(step.position) or result.dtype not in INDEX_TYPES:
            continue
        if (offset := _offset_from_position(step, result, COUNTED_POSITIONS)) is not None:
            _replace_with_position(result, offset, step.position, shapes)


def _offset_from_position(step: Step, value: ir.Value, starts: Sequence[int]) -> int | None:
    """The constant by which `value` exceeds each token's slot, if there is one and nothing else decides it."""
    read = set(read_by(upstream([value])))
    if not read.isdisjoint(set(step.controls) - {step.position}):
        return None
    region = step.region([value])
    try:
        found = [
            region(*step.controls_at(start))[0].reshape(-1, step.count) - start - np.arange(step.count)
            for start in starts
        ]
    except EvaluationError:
        return None
    offsets = np.unique(found)
    return int(offsets[0]) if len(offsets) == 1 else None


def _proved_offset(step: Step, value: ir.Value) -> int | None:
    """Return `_offset_from_position`, if it was proved to hold at every position."""
    if (offset := _offset_from_position(step, value, [0])) is None:
        return None
    formulas = Formulas(step.opsets)
    start = formulas.whole("start")
    try:
        found = formulas.elements(derive(formulas, value, symbolic_positions(step, formulas, start)))
    except Underived:
        return None
    claims = (each == start + number % step.count + offset for number, each in enumerate(found))
    return offset if all(formulas.hold(claim, start >= 0) for claim in claims) else None


def _replace_with_position(value: ir.Value, offset: int, position: ir.Value, shapes: Shapes) -> None:
    each = build.cast(build.reshape(position, dims(value)), dtype(value))
    build.replace(value, shapes.op("Add", each, build.literal(offset, dtype(value))))


def read_each_position(step: Step) -> Step:
    """The step with a position for each token wherever it counted on from the first. Rewrites the nodes in place.

    Before: `first + arange(tokens)` and `table[first : first + tokens]`. After: `position` and `table[position]`.
    """
    shapes, given = Shapes(step.opsets), slot_input(step.inputs)
    if given.role is Role.START:
        each = build.variable(dtype(given.value), (step.count,), given.name)
        build.replace(given.value, build.reshape(shapes.op("Gather", each, 0), dims(given.value)))
        step = replace(step, inputs=tuple(Input(each, Role.POSITIONS) if old is given else old for old in step.inputs))
    dependence, counting = Dependence.of(step), np.arange(step.count)
    for node in step.nodes() if size(step.position) == step.count else ():
        result = node.outputs[0]
        if result not in dependence.position or not is_static(result):
            continue
        if kind(node) in ("Range", "Add") and size(result) == step.count and result.dtype in INDEX_TYPES:
            if not any(value in dependence.position and size(value) == 1 for value in operands(node)):
                continue
            if (offset := _proved_offset(step, result)) is not None:
                _replace_with_position(result, offset, step.position, shapes)
        elif kind(node) == "Slice" and indexes_by(node, dependence.position) and size(operand(node, 1)) == 1:
            axes, first = constant(optional(node, 3)), operand(node, 1)
            axis = 0 if axes is None else int(axes.item())
            rows = shapes.op("Add", first, build.literal(counting, dtype(first)))
            if dims(result)[axis] == step.count and _proved_offset(step, rows) == 0:
                slots = build.reshape(step.position, (step.count,))
                build.replace(result, shapes.op("Gather", operand(node, 0), slots, axis=axis))
    return step


def position_limits(step: Step, exported_length: int) -> list[PositionLimit]:
    """Each end of a table that the position reads, and of a value that was built from the exported cache's length."""
    dependence, nodes = Dependence.of(step), step.nodes()
    meeting = (node for node in nodes if node.outputs[0] in dependence.token)
    frontier = [v for v in read_by(meeting) if v in dependence.position and is_static(v)]
    behind = upstream(frontier)
    copies, excesses = clone_clamped(behind, dependence.position, {})
    tables = {node: limit for node, excess in excesses.items() if (limit := _table_limit(node, excess, step))}
    # A clamped read stops changing at its table's end too.
    clamped = reached(behind, (node.outputs[0] for node, limit in tables.items() if limit.count <= exported_length + 1))
    unclamped = dependence.position - clamped
    computed = [node for node in behind if node.outputs[0] in unclamped and is_static(node.outputs[0])]
    return [
        *tables.values(),
        *(_saturations(computed, copies, step, exported_length) if computed and exported_length > 1 else ()),
    ]


def _table_limit(node: ir.Node, excess: ir.Value, step: Step) -> PositionLimit | None:
    region = step.region([excess])

    def overruns(position: int) -> bool:
        return bool(region(*step.controls_at(position))[0].any())

    count = first_position(overruns)
    return PositionLimit(count, f"{describe(node)} reads a table of {count} positions", silent=False) if count else None


def _saturations(
    nodes: Sequence[ir.Node], copies: Mapping[ir.Value, ir.Value], step: Step, length: int
) -> Iterator[PositionLimit]:
    """A limit for each value that stops changing where the exported cache ends, and so was built from its length."""
    region = step.region([copies[node.outputs[0]] for node in nodes])
    runs = [
        region(*step.controls_at(position)) for position in (length - 1, length, length + 1, min(FARTHEST, 64 * length))
    ]
    for node, (last, first_beyond, later, far) in zip(nodes, zip(*runs, strict=True), strict=True):
        if np.array_equal(first_beyond, far) and np.array_equal(later, far) and not np.array_equal(last, far):
            yield PositionLimit(length, f"{describe(node)} tells only the first {length} positions apart", silent=True)
