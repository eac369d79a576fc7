"""Convert a step's weights and arithmetic to another float type. Large weights convert as they are written."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.fusions.norm import RMS_NORM
from onnx_cachefix.fusions.rotary import ROTATE
from onnx_cachefix.graph import build, operators
from onnx_cachefix.graph.nodes import (
    RESHAPES,
    attribute,
    constant,
    describe,
    dims,
    kind,
    operand,
    operands,
    size,
    subgraphs,
)
from onnx_cachefix.graph.region import TYPE_ATTRIBUTES
from onnx_cachefix.graph.tensors import HALF, Array, Derived, blocks, shape_of
from onnx_cachefix.mixers.attention.cut import ATTEND
from onnx_cachefix.mixers.cross import CROSS_ATTEND
from onnx_cachefix.options import Precision
from onnx_cachefix.step.dependence import Dependence
from onnx_cachefix.step.function import Step

FLOAT, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
FLOAT16_MAX = 65504.0
EAGER_ELEMENTS = 1 << 16
# When a float32 model becomes float16: these always do,
ALWAYS_HALF = {"MatMul", "Gemm", "Einsum", "Gather", "Conv", ATTEND, CROSS_ATTEND}
# these do where their token data has, and all else (powers, sums, angles) stays in float32.
MOVES = RESHAPES | {"Transpose", "Slice", "Split", "Concat", "Expand", "Tile", "GatherND", "GatherElements"}
FOLLOWS = (operators.ELEMENTWISE - {"Pow", "Exp", "Cast", "Reciprocal"}) | MOVES | operators.NORMS | {RMS_NORM, ROTATE}


def convert(step: Step, precision: Precision) -> None:
    """What a half-precision source kept in float32 stays so. The first output is the logits."""
    nodes, target = step.nodes(), FLOAT16 if precision is Precision.FLOAT16 else FLOAT
    for node in nodes:
        if subgraphs(node):
            raise UnfixableError(f"{describe(node)} has a subgraph, whose type cannot be converted. Drop --dtype.")
    weights = [value for node in nodes for value in operands(node) if value.const_value is not None]
    half, single = (sum(size(value) for value in weights if value.dtype in types) for types in (HALF, (FLOAT,)))
    _retype_halves(nodes, target)
    # A mask that only the cut-out attention read is among no node's operands.
    for each in (each for each in step.inputs if each.value.dtype in HALF):
        each.value.type = ir.TensorType(target)
    if target == FLOAT16 and single > half:
        _narrow(step)


def _retype_halves(nodes: list[ir.Node], target: ir.DataType) -> None:
    for node in nodes:
        for value in (*operands(node), *node.outputs):
            if value.dtype in HALF and value.dtype != target:
                if value.const_value is not None:
                    value.const_value = _converted(value.const_value, target, str(value.name))
                value.type = ir.TensorType(target)
        for name, found in list(node.attributes.items()):
            if name in TYPE_ATTRIBUTES and attribute(node, name) in HALF:
                node.attributes[name] = ir.AttrInt64(name, target.value)
            elif found.type == ir.AttributeType.TENSOR and found.as_tensor().dtype in HALF:
                node.attributes[name] = ir.AttrTensor(name, _converted(found.as_tensor(), target, describe(node)))


def _narrow(step: Step) -> None:
    dependence = Dependence.of(step)

    @cache
    def narrowed(value: ir.Value) -> ir.Value:
        node = value.producer()
        if value.const_value is not None:
            return build.weight(_converted(value.const_value, FLOAT16, str(value.name)), value.name)
        if node is not None and kind(node) in ("Transpose", "Reshape", "Identity") and not dependence.varies(value):
            return build.typed(build.like(node, narrowed(operand(node, 0)), *node.inputs[1:])[0], FLOAT16, dims(value))
        return build.cast(value, FLOAT16)

    for node in step.nodes():
        if not dependence.is_data(node.outputs[0]) or kind(node) == "Cast":
            continue
        floats = {index: value for index, value in enumerate(node.inputs) if value and value.dtype in (FLOAT, FLOAT16)}
        if node.outputs[0] in step.outputs:
            half = bool(floats) and node.outputs[0] is step.outputs[0]
        else:
            half = bool(floats) and _suits_half(node, list(floats.values()), dependence)
        for index, value in floats.items():
            if value.dtype != (FLOAT16 if half else FLOAT):
                node.replace_input_with(index, narrowed(value) if half else build.cast(value, FLOAT))
        for value in node.outputs if half else ():
            if value.dtype == FLOAT:
                value.type = ir.TensorType(FLOAT16)


def _suits_half(node: ir.Node, floats: list[ir.Value], dependence: Dependence) -> bool:
    if kind(node) in ALWAYS_HALF:
        return True
    data = [value for value in floats if dependence.is_data(value)]
    scalars = [constant(value) for value in floats if value.const_value is not None and size(value) == 1]
    fits = all(scalar is not None and (scalar == 0 or 1e-4 < abs(scalar) < FLOAT16_MAX) for scalar in scalars)
    squares = kind(node) == "Mul" and node.inputs[0] is node.inputs[1]
    return kind(node) in FOLLOWS and bool(data) and all(v.dtype == FLOAT16 for v in data) and fits and not squares


def _converted(tensor: ir.TensorProtocol, target: ir.DataType, name: str) -> ir.TensorProtocol:
    def make_blocks() -> Iterator[Array]:
        for block in blocks(tensor):
            wide = block.astype(np.float32)
            if target == FLOAT16:
                # A mask says "hidden" with the most negative number, or with a lone large one.
                if tensor.size == 1 or np.isin(wide, (0, wide.min())).all():
                    wide = np.where(np.isfinite(wide), np.maximum(wide, -FLOAT16_MAX), wide)
                largest = np.abs(wide).max(initial=0, where=np.isfinite(wide))
                if largest >= FLOAT16_MAX + 16:  # anything nearer rounds to the largest float16
                    raise UnfixableError(
                        f"The weight '{name}' holds a value of size {largest:.4g}, which overflows float16. "
                        "Use --dtype float32."
                    )
            yield wide.astype(target.numpy())

    lazy = Derived(make_blocks, target, shape_of(tensor))
    return (
        lazy
        if tensor.size > EAGER_ELEMENTS
        else ir.Tensor(lazy.numpy() if tensor.size else np.zeros(shape_of(tensor), target.numpy()))
    )
