"""Recognise the rotary embedding before each attention layer, by what it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.assemble import merge_repeats
from onnx_cachefix.graph.fold import positions_from
from onnx_cachefix.graph.nodes import (
    PLACEHOLDER,
    RESHAPES,
    Dims,
    Flow,
    Program,
    attribute,
    before_reshapes,
    dims,
    dtype,
    is_static,
    kind,
    operand,
    operands,
    size,
    upstream,
)
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.mixers.attention.cut import placeholders

# (x [heads, dim], cos [pairs], sin [pairs]) -> x with its first `pairs` pairs turned.
# A pair is two neighbours if `interleaved`, and otherwise elements that lie `pairs` apart.
ROTATE = f"{PLACEHOLDER}.Rotate"
LINEAR = RESHAPES | {
    "Transpose",
    "Slice",
    "Split",
    "Concat",
    "Gather",
    "Expand",
    "Neg",
    "Add",
    "Sub",
    "Mul",
    "ScatterND",
}
LONGEST_REGION = 48
PROBED_POSITIONS = (1, 2, 7)


@dataclass(frozen=True)
class Pattern:
    pairs: int
    interleaved: bool
    # For the cosines and for the sines: which of the region's position factors holds them, and where in it.
    angles: tuple[tuple[int, slice], ...]


def recognise_rotary(program: Program) -> None:
    flow, shapes = Flow.of(program), Shapes(program.opsets)
    # Some exporters compute the same angles again for each query and key.
    merge_repeats([node for node in program.nodes() if node.outputs[0] in flow.position], program.outputs)
    order = {node: index for index, node in enumerate(program.nodes())}
    patterns: dict[bytes, Pattern | None] = {}
    ends = {_before_wiring(value): dims(value) for node in placeholders(program) for value in operands(node)[:2]}
    regions = [(source, result, shape) for result, shape in ends.items() if (source := _start(result, flow, order))]

    @cache
    def part(factor: ir.Value, start: int, stop: int, step: int) -> ir.Value:
        return shapes.op("Slice", build.reshape(factor, (size(factor),)), [start], [stop], [0], [step])

    for source, result, shape in regions:
        turning = (node for node in upstream([result], {source}) if node.outputs[0] in flow.token)
        factors = [value for node in turning for value in operands(node) if value in flow.position]
        try:
            region = Region([source, program.position], [result, *factors], program.opsets)
            key = region.fingerprint + repr(shape).encode()
            if key not in patterns:
                patterns[key] = _pattern(region, dims(source), shape, program)
        except EvaluationError:
            continue
        if (pattern := patterns[key]) is not None:
            cos, sin = (part(before_reshapes(factors[n]), at.start, at.stop, at.step) for n, at in pattern.angles)
            turned = build.op(ROTATE, build.reshape(source, shape), cos, sin, interleaved=int(pattern.interleaved))
            build.replace(result, build.reshape(build.typed(turned, dtype(result), shape), dims(result)))


def _before_wiring(value: ir.Value) -> ir.Value:
    """Back through casts and reorderings of whole heads, which a rotation commutes with."""
    node, shape = before_reshapes(value).producer(), dims(value)
    if node is not None and kind(node) == "Gather" and dims(operand(node, 0)) == dims(node.outputs[0]) == shape:
        value = operand(node, 0) if attribute(node, "axis", 0) == 0 else value
    node = before_reshapes(value).producer()
    return before_reshapes(operand(node, 0) if node is not None and kind(node) == "Cast" else value)


def _start(result: ir.Value, flow: Flow, order: Mapping[ir.Node, int]) -> ir.Value | None:
    """The nearest value that all of `result`'s token data comes from, through a product with the position."""
    frontier, multiplied = {result}, False
    for _ in range(LONGEST_REGION):
        producers = [value.producer() for value in frontier]
        node = max(producers, key=lambda producer: order[producer] if producer else -1)
        if node is None or kind(node) not in LINEAR or not all(map(is_static, operands(node))):
            return None
        multiplied |= kind(node) == "Mul" and not flow.position.isdisjoint(operands(node))
        frontier = frontier - set(node.outputs) | {value for value in operands(node) if value in flow.token}
        if multiplied and len(frontier) == 1 and size(source := next(iter(frontier))) == size(result):
            return source if source.dtype == result.dtype else None
    return None


def _pattern(region: Region, source_shape: Dims, shape: Dims, program: Program) -> Pattern | None:
    def run(x: Array) -> list[Array]:
        """The result as [positions, heads, dim], then each factor as [positions, elements]."""
        runs = [region(x.reshape(source_shape), positions_from(position, program)) for position in PROBED_POSITIONS]
        result, *factors = (np.stack(outputs).reshape(len(runs), -1) for outputs in zip(*runs, strict=True))
        return [result.reshape(-1, *shape), *factors]

    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    turned, *factors = run(x)
    changed = np.flatnonzero((turned != x).any(axis=(0, 1)))
    # A pair that turns slowly can look unchanged, so the whole head is tried first.
    for pairs in (shape[1] // 2, int(changed.max(initial=0)) // 2 + 1):
        halves = {
            False: (slice(0, pairs, 1), slice(pairs, 2 * pairs, 1)),
            True: (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)),
        }
        for interleaved, (first, second) in halves.items() if 0 < 2 * pairs <= shape[1] else ():
            unit = np.zeros(shape, np.float32)
            unit[:, first] = 1  # turning (1, 0) gives (cos, sin)
            cos, sin = (run(unit)[0][:, :1, half] for half in (first, second))
            expected = np.broadcast_to(x, turned.shape).copy()
            expected[..., first] = x[:, first] * cos - x[:, second] * sin
            expected[..., second] = x[:, second] * cos + x[:, first] * sin
            places = [place for half in halves.values() for place in half]
            angles = [found for each in (cos, sin) if (found := _locate(each[:, 0], factors, places))]
            if len(angles) == 2 and np.allclose(turned, expected, 1e-5, 1e-6):
                return Pattern(pairs, interleaved, tuple(angles))
    return None


def _locate(angles: Array, factors: Sequence[Array], places: Sequence[slice]) -> tuple[int, slice] | None:
    matches = (
        (n, place) for n, factor in enumerate(factors) for place in places if np.array_equal(factor[:, place], angles)
    )
    return next(matches, None)
