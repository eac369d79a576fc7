"""What is added to a layer's scores, in float32. Layers that see alike share it, and an Add is cheaper than a Where."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.tensors import END, FLOAT
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.mapper import Axes, Mapped, shape_tensor
from onnx_cachefix.options import Precision
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import HIDDEN_SCORE, Input
from onnx_cachefix.step.ops.attention import Visibility
from onnx_cachefix.step.vmap import vmap
from onnx_cachefix.targets.conventions.call import Call
from onnx_cachefix.targets.conventions.positions import running_count, shown_up_to
from onnx_cachefix.weights.precision import convert

# What an input hides stays finite, also in float16 and with a score added. A padding token may see nothing, and its
# NaN would reach the other tokens through the cache.
MASKED = HIDDEN_SCORE / 2


@dataclass(frozen=True)
class Mask:
    # [rows or 1, heads or 1, tokens or 1, slots]
    value: ir.Value
    per_head: bool = False


def attention_mask(visibility: Visibility, call: Call, *, last_only: bool) -> Mask:
    queries, keys, seen = call.places(last_only=last_only)
    bias = build.literal(0, FLOAT)
    if visibility.slopes is not None:
        slopes = build.literal(np.reshape(visibility.slopes, (-1, 1, 1)), FLOAT)
        distances = op("Sub", keys, queries)
        if visibility.skips_padding and visibility.masks:
            mask = call.input_named(visibility.masks[0]).value
            own = op("Unsqueeze", shown_up_to(mask, op("Squeeze", queries, [1, 3])), [1, 3])
            distances = op("Sub", op("Unsqueeze", running_count(mask), [1, 2]), own)
        bias = op("Mul", build.cast(distances, FLOAT), slopes)
    if visibility.kept is not None:
        bias = _kept_bias(visibility.kept.step, queries, keys)
    for name in visibility.masks:
        given = input_mask(call.input_named(name))
        bias = op("Add", bias, op("Slice", given, [-1], [END], [2]) if last_only else given)
    conditions = [seen] if visibility.causal else []
    if visibility.window is not None:
        conditions.append(op("Greater", keys, op("Sub", queries, visibility.window)))
    if visibility.chunk is not None:
        conditions.append(op("Equal", op("Div", keys, visibility.chunk), op("Div", queries, visibility.chunk)))
    if conditions:
        bias = op("Where", reduce(partial(op, "And"), conditions), bias, build.literal(-np.inf, FLOAT))
    return Mask(build.typed(bias, FLOAT, None), per_head=visibility.slopes is not None or visibility.kept is not None)


def input_mask(given: Input) -> ir.Value:
    """A mask that is an input, as numbers to add: [rows, 1, tokens or 1, slots]."""
    value = given.value
    if given.rank < 4:
        value = op("Unsqueeze", value, list(range(1, 5 - given.rank)))
    elif given.rank > 4:
        value = op("Squeeze", value, list(range(1, given.rank - 3)))
    if given.is_additive:
        return op("Max", op("Cast", value, to=FLOAT.value), build.literal(MASKED, FLOAT))
    is_shown = op("Cast", value, to=ir.DataType.BOOL.value)
    return op("Where", is_shown, build.literal(0, FLOAT), build.literal(MASKED, FLOAT))


def _kept_bias(for_one_pair: Step, queries: ir.Value, keys: ir.Value) -> ir.Value:
    """The source's own nodes, mapped over the queries as if they were rows, and over the slots as if tokens."""
    step = for_one_pair.copy()
    convert(step, Precision.FLOAT32)
    grid = op("Shape", op("Sub", keys, queries))
    slots = op("Slice", grid, [3], [4])
    positions, numbers = (op("Reshape", op("Expand", each, grid), shape_tensor(-1, slots)) for each in (queries, keys))
    rows = op("Shape", positions, end=1)
    given = {step.arguments[0]: numbers, step.position: build.cast(positions, dtype(step.position))}
    axes = Axes(rows, slots, {own: Mapped(value, (), per_row=True) for own, value in given.items()})
    heads = dims(step.outputs[0])[0]
    by_pair = vmap(step, axes).view(step.outputs[0], (heads,))
    by_row = op("Reshape", by_pair, shape_tensor(op("Slice", grid, [0], [1]), -1, slots, heads))
    return op("Transpose", by_row, perm=[0, 3, 1, 2])
