"""How far the part of the model that reads the position can count."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.fold import FARTHEST, positions_from
from onnx_cachefix.graph.nodes import Flow, Program, describe, dims, dtype, is_static, kind, operands, size, upstream
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import INDEX_TYPES

COUNTED_POSITIONS = (*range(8), *((1 << power) + 1 for power in range(3, 21)))
TABLE_READS = ("Gather", "GatherND", "GatherElements", "Slice", "OneHot")


@dataclass(frozen=True)
class PositionLimit:
    count: int
    reason: str
    # A read past the end of a table fails. A one-hot just comes out as zeros, so the cache must not grow past it.
    silent: bool


def replace_counting(program: Program) -> None:
    """Some models find the position by summing `position + 1` ones. Such a value is the position plus a constant."""
    flow, shapes = Flow.of(program), Shapes(program.opsets)
    for node in program.nodes():
        result = node.outputs[0]
        if result not in flow.position or not is_static(result) or all(map(is_static, operands(node))):
            continue
        if size(result) != size(program.position) or result.dtype not in INDEX_TYPES:
            continue
        region = Region([program.position], [result], program.opsets)
        try:
            given = [positions_from(start, program) for start in COUNTED_POSITIONS]
            offsets = np.unique([region(each)[0].ravel() - each.ravel() for each in given])
        except (EvaluationError, ValueError):
            continue
        if len(offsets) == 1:
            replace_with_position(result, offsets[0], program, shapes)


def replace_with_position(value: ir.Value, offset: int, program: Program, shapes: Shapes) -> None:
    """For a value that is known to equal the position input plus `offset`."""
    each = build.cast(build.reshape(program.position, dims(value)), dtype(value))
    build.replace(value, shapes.op("Add", each, build.literal(offset, dtype(value))))


def position_limit(program: Program, exported_length: int) -> PositionLimit | None:
    flow = Flow.of(program)
    nodes = program.nodes()
    frontier = list(
        dict.fromkeys(
            v for node in nodes if node.outputs[0] in flow.token for v in operands(node) if v in flow.position
        )
    )
    frontier = [value for value in frontier if is_static(value)]
    reads = [node for node in upstream(frontier) if kind(node) in TABLE_READS and _indexes_by_position(node, flow)]
    limits = [limit for node in reads if (limit := _table_limit(node, program)) is not None]
    if not limits:
        limits = [limit for value in frontier if (limit := _saturation(value, program, exported_length)) is not None]
    return min(limits, key=lambda limit: limit.count, default=None)


def _indexes_by_position(node: ir.Node, flow: Flow) -> bool:
    return not flow.position.isdisjoint(operands(node)[1:]) and is_static(node.outputs[0])


def _table_limit(node: ir.Node, program: Program) -> PositionLimit | None:
    region = Region([program.position], node.outputs, program.opsets)

    def fails(position: int) -> bool:
        try:
            return region(positions_from(position, program))[0].shape != dims(node.outputs[0])
        except EvaluationError:
            return True

    count = bisect_left(range(FARTHEST), True, key=fails) if fails(FARTHEST) else 0
    return PositionLimit(count, f"{describe(node)} reads a table of {count} positions", False) if count else None


def _saturation(value: ir.Value, program: Program, exported_length: int) -> PositionLimit | None:
    """A value that stops changing exactly where the exported cache ends was built from that length."""
    producer = value.producer()
    if producer is None or exported_length < 2:
        return None
    region = Region([program.position], [value], program.opsets)
    try:
        last, first_beyond, later, far = (
            region(positions_from(position, program))[0]
            for position in (exported_length - 1, exported_length, exported_length + 1, FARTHEST)
        )
    except EvaluationError:
        return None
    if np.array_equal(first_beyond, far) and np.array_equal(later, far) and not np.array_equal(last, far):
        reason = f"{describe(producer)} tells only the first {exported_length} positions apart"
        return PositionLimit(exported_length, reason, True)
    return None
