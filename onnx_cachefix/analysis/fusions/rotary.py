"""Recognise the rotary embedding before each attention layer, by what it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.assemble import merge_repeats
from onnx_cachefix.graph.bounds import clone_clamped
from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, read_by, upstream
from onnx_cachefix.graph.paths import before_reshapes
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import Dims, dims, dtype, is_static, size
from onnx_cachefix.operators.table import VIEWS
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.ops.attention import Attend
from onnx_cachefix.step.ops.op import placed
from onnx_cachefix.step.ops.tokenwise import Rotate
from onnx_cachefix.step.positions import telling_positions

LINEAR = VIEWS | {"Concat", "ScatterND", "Neg", "Add", "Sub", "Mul"}
LONGEST_REGION = 48
EARLY_POSITIONS = (1, 2, 7)


@dataclass(frozen=True)
class _Pattern:
    pairs: int
    interleaved: bool
    # For the cosines and for the sines: which of the region's position factors holds them, and where in it.
    angles: tuple[tuple[int, slice], ...]


def recognise_rotary(step: Step) -> None:
    dependence, shapes = Dependence.of(step), Shapes(step.opsets)
    # Some exporters compute the same angles again for each query and key.
    merge_repeats([node for node in step.nodes() if node.outputs[0] in dependence.position], step.outputs)
    order = {node: index for index, node in enumerate(step.nodes())}
    patterns: dict[bytes, _Pattern | None] = {}
    ends = {_before_wiring(value): dims(value) for node in placed(step, Attend) for value in operands(node)[:2]}
    regions = [
        (source, result, shape) for result, shape in ends.items() if (source := _start(result, dependence, order))
    ]

    @cache
    def part(factor: ir.Value, start: int, stop: int, step: int) -> ir.Value:
        return shapes.op("Slice", build.reshape(factor, (size(factor),)), [start], [stop], [0], [step])

    for source, result, shape in regions:
        nodes = upstream([result], {source})
        rotating = [node for node in nodes if node.outputs[0] in dependence.token]
        factors = [value for value in read_by(rotating) if value in dependence.position]
        if not _multiplies_once(rotating, dependence):
            continue
        key = step.region([result, *factors], source).fingerprint + repr(shape).encode()
        if key not in patterns:
            copies, _ = clone_clamped(nodes, dependence.position, {})
            region = step.region([copies.get(value, value) for value in (result, *factors)], source)
            calls = [step.controls_at(start) for start in (*EARLY_POSITIONS, *telling_positions(nodes))]
            patterns[key] = _pattern(region, dims(source), shape, [*calls, _distinct(step.controls_at(3))])
        if (pattern := patterns[key]) is not None:
            cos, sin = (part(before_reshapes(factors[n]), at.start, at.stop, at.step) for n, at in pattern.angles)
            (rotated,) = Rotate(pattern.interleaved).place(build.reshape(source, shape), cos, sin)
            build.replace(result, build.reshape(build.typed(rotated, dtype(result), shape), dims(result)))


def _before_wiring(value: ir.Value) -> ir.Value:
    """The value before casts and reorderings of whole heads, which a rotation commutes with."""
    node, shape = before_reshapes(value).producer(), dims(value)
    if node is not None and kind(node) == "Gather" and dims(operand(node, 0)) == dims(node.outputs[0]) == shape:
        value = operand(node, 0) if attribute(node, "axis", 0) == 0 else value
    node = before_reshapes(value).producer()
    return before_reshapes(operand(node, 0) if node is not None and kind(node) == "Cast" else value)


def _start(result: ir.Value, dependence: Dependence, order: Mapping[ir.Node, int]) -> ir.Value | None:
    """The nearest value that all of `result`'s token data comes from, through a product with the position."""
    frontier, multiplied = {result}, False
    for _ in range(LONGEST_REGION):
        producers = [value.producer() for value in frontier]
        node = max(producers, key=lambda producer: order[producer] if producer else -1)
        if node is None or kind(node) not in LINEAR or not all(map(is_static, operands(node))):
            return None
        multiplied |= kind(node) == "Mul" and not dependence.position.isdisjoint(operands(node))
        frontier = frontier - set(node.outputs) | {value for value in operands(node) if value in dependence.token}
        if multiplied and len(frontier) == 1 and size(source := next(iter(frontier))) == size(result):
            return source if source.dtype == result.dtype else None
    return None


def _multiplies_once(nodes: Sequence[ir.Node], dependence: Dependence) -> bool:
    """Whether the position enters only as one factor of each term. A second could be 1 wherever it is tried."""
    multiplied: set[ir.Value] = set()
    for node in nodes:
        has_factor = not dependence.position.isdisjoint(operands(node))
        is_later = not multiplied.isdisjoint(operands(node))
        if has_factor and (kind(node) != "Mul" or is_later):
            return False
        multiplied.update(node.outputs if has_factor or is_later else ())
    return True


def _distinct(controls: Sequence[Array]) -> list[Array]:
    """Controls in which no two positions are equal, as when rows have positions of their own."""
    return [
        each + 5 * index + np.arange(each.size).reshape(each.shape) if each.dtype.kind == "i" else each
        for index, each in enumerate(controls)
    ]


def _pattern(region: Region, source_shape: Dims, shape: Dims, calls: Sequence[Sequence[Array]]) -> _Pattern | None:
    def run(x: Array) -> list[Array]:
        """The result as [positions, heads, dim], then each factor as [positions, elements]."""
        runs = [region(x.reshape(source_shape), *controls) for controls in calls]
        result, *factors = (np.stack(outputs).reshape(len(runs), -1) for outputs in zip(*runs, strict=True))
        return [result.reshape(-1, *shape), *factors]

    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    rotated, *factors = run(x)
    changed = np.flatnonzero((rotated != x).any(axis=(0, 1)))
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
            expected = np.broadcast_to(x, rotated.shape).copy()
            expected[..., first] = x[:, first] * cos - x[:, second] * sin
            expected[..., second] = x[:, second] * cos + x[:, first] * sin
            places = [place for half in halves.values() for place in half]
            angles = [found for each in (cos, sin) if (found := _locate(each[:, 0], factors, places))]
            if len(angles) == 2 and np.allclose(rotated, expected, 1e-5, 1e-6):
                return _Pattern(pairs, interleaved, tuple(angles))
    return None


def _locate(angles: Array, factors: Sequence[Array], places: Sequence[slice]) -> tuple[int, slice] | None:
    candidates = product(range(len(factors)), places)
    matches = ((n, place) for n, place in candidates if np.array_equal(factors[n][:, place], angles))
    return next(matches, None)
