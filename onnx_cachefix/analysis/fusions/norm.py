"""Recognise RMS norms, however they are spelled, and join norms with the residual additions before them."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import MICROSOFT, attribute, kind, operand, operands, optional, upstream
from onnx_cachefix.graph.paths import readers
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import BFLOAT16, FLOAT, FLOATS
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.ops.op import op_of, placed
from onnx_cachefix.step.ops.tokenwise import AddRmsNorm, RmsNorm

LONGEST_CHAIN = 5
Readers = Mapping[ir.Value, Sequence[ir.Node]]


def recognise_norms(step: Step) -> None:
    nodes = step.nodes()
    dependence, reading = Dependence.of(step), readers(nodes)
    confirmed: dict[bytes, bool] = {}
    for node in nodes:
        found = _as_norm(node, reading)
        if found is None or not all(map(is_static, found[:2])) or found[1].dtype not in FLOATS[:3]:
            continue
        source, result, epsilon = found
        if kind(node) == "RMSNormalization":
            weight = operand(node, 1)
        else:
            source, result, weight = _with_casts_and_weight(source, result, reading)
        if source.dtype != result.dtype or dims(weight) != dims(source)[-1:] or dependence.varies(weight):
            continue
        if _confirm(source, weight, result, epsilon, step, confirmed):
            RmsNorm(epsilon).substitute([result], source, weight)


def _as_norm(node: ir.Node, reading: Readers) -> tuple[ir.Value, ir.Value, float] | None:
    """Return the source, the result and the epsilon of what may be a norm.

    One that is spelled out goes from the mean of a square to the first node that reads the squared value again.
    """
    if kind(node) == "RMSNormalization":
        return operand(node, 0), node.outputs[0], attribute(node, "epsilon", 1e-5)
    square = operand(node, 0).producer() if kind(node) == "ReduceMean" else None
    if square is None or kind(square) not in ("Pow", "Mul"):
        return None
    source, epsilon = operand(square, 0), 0.0
    for _ in range(LONGEST_CHAIN):
        if len(reading[node.outputs[0]]) != 1:
            return None
        node = reading[node.outputs[0]][0]
        if source in operands(node):
            return source, node.outputs[0], epsilon
        if kind(node) == "Add":
            scalars = [found for found in map(constant, node.inputs) if found is not None and found.size == 1]
            epsilon = float(scalars[0].item()) if scalars else 0.0
    return None


def _with_casts_and_weight(source: ir.Value, result: ir.Value, reading: Readers) -> tuple[ir.Value, ir.Value, ir.Value]:
    def only_reader(value: ir.Value, operator: str) -> ir.Node | None:
        return reading[value][0] if len(reading[value]) == 1 and kind(reading[value][0]) == operator else None

    widening, narrowing = source.producer(), only_reader(result, "Cast")
    if widening and narrowing and kind(widening) == "Cast" and narrowing.outputs[0].dtype == operand(widening, 0).dtype:
        source, result = operand(widening, 0), narrowing.outputs[0]
    scaling = only_reader(result, "Mul")
    weights = [value for value in operands(scaling) if value is not result] if scaling else []
    if scaling and weights and weights[0].const_value is not None and dims(weights[0]) == dims(source)[-1:]:
        return source, scaling.outputs[0], weights[0]
    return source, result, build.literal(np.ones(dims(source)[-1]), result.dtype)


def _confirm(
    source: ir.Value, weight: ir.Value, result: ir.Value, epsilon: float, step: Step, known: dict[bytes, bool]
) -> bool:
    weighted = any(weight in operands(node) for node in upstream([result], {source}))
    try:
        region = Region([source, weight], [result], step.opsets)
        if region.fingerprint not in known:
            rng = np.random.default_rng(0)
            scale = rng.standard_normal(dims(weight)) if weighted else np.ones(dims(weight))
            # The smaller input is where epsilon shows.
            samples = [rng.standard_normal(dims(source)) * spread for spread in (30.0, abs(epsilon) ** 0.5 or 1.0)]
            norms = ((x, x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale) for x in samples)
            agreements = (np.allclose(region(x, scale)[0], norm, 1e-4, 1e-5) for x, norm in norms)
            known[region.fingerprint] = epsilon >= 0 and size(result) == size(source) and all(agreements)
    except EvaluationError:
        return False
    return known[region.fingerprint]


def narrow_norms(step: Step) -> None:
    """Give bfloat16 to each norm that has it on both sides and a float32 weight, as Gemma's: one launch for four.

    The weight is stored as it is, and is rounded on loading as finely as the norm's result is in any case.
    """
    reading = readers(step.nodes())
    for node, norm in placed(step, RmsNorm).items():
        before, after, weight = operand(node, 0).producer(), reading[node.outputs[0]], operand(node, 1)
        if before is None or [kind(each) for each in (before, *after)] != ["Cast", "Cast"]:
            continue
        source, result = operand(before, 0), after[0].outputs[0]
        if source.dtype == result.dtype == BFLOAT16:
            norm.substitute([result], source, build.cast(weight, dtype(source)))


def join_residuals(step: Step) -> None:
    """Make one node of each norm and the addition before it."""
    dependence = Dependence.of(step)
    for node in step.nodes():
        is_norm = isinstance(norm := op_of(node), RmsNorm) or _is_simple_layer_norm(node)
        if not is_norm or (total := operand(node, 0)) not in dependence.token or not (sides := _summands(total)):
            continue
        if isinstance(norm, RmsNorm):
            AddRmsNorm(**vars(norm)).substitute([node.outputs[0], total], *sides, node.inputs[1])
            continue
        for old, new in zip((node.outputs[0], total), _skip_layer_norm(node, sides), strict=True):
            build.replace(old, build.typed(new, dtype(old), dims(old)))


def _summands(total: ir.Value) -> list[ir.Value]:
    """Return the two vectors that `total` is the sum of, or none."""
    addition = total.producer()
    sides = operands(addition) if addition is not None and kind(addition) == "Add" else []
    return sides if all(is_static(side) and size(side) == dims(total)[-1] for side in (total, *sides)) else []


def _is_stored_vector(value: ir.Value, width: int) -> bool:
    return value.const_value is not None and dims(value) == (width,)


def _is_simple_layer_norm(node: ir.Node) -> bool:
    """Only in float32: the fused kernel's variance is a difference of squares, which half precision may not hold."""
    if kind(node) != "LayerNormalization" or any(value.uses() for value in node.outputs[1:]):
        return False
    source, *weights = operands(node)
    if source.dtype != FLOAT or not is_static(source):
        return False
    on_last_axis = attribute(node, "axis", -1) in (-1, len(dims(source)) - 1)
    return on_last_axis and all(_is_stored_vector(weight, dims(source)[-1]) for weight in weights)


def _skip_layer_norm(norm: ir.Node, sides: Sequence[ir.Value]) -> list[ir.Value]:
    """Return the norm of the sum, and the sum. The operator also adds the bias of the product before it."""
    residual, branch, bias = *sides, None
    if (terms := _summands(branch)) and _is_stored_vector(terms[1], size(branch)):
        branch, bias = terms
    inputs = residual, branch, operand(norm, 1), optional(norm, 2), bias
    epsilon = attribute(norm, "epsilon", 1e-5)
    normed, mean, spread, total = build.multi_op(f"{MICROSOFT}.SkipLayerNormalization", 4, *inputs, epsilon=epsilon)
    mean.name = spread.name = ""
    return [normed, total]
