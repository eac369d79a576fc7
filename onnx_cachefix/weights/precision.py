"""Convert a step's weights and arithmetic to another float type. Large weights convert as they are written."""

from collections.abc import Callable, Collection, Iterator
from functools import cache

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, describe, kind, operand, operands, read_by, subgraphs
from onnx_cachefix.graph.region import TYPE_ATTRIBUTES
from onnx_cachefix.graph.tensors import FLOAT, FLOAT16, HALF, Array, Derived, blocks, shape_of
from onnx_cachefix.graph.values import constant, dims, dtype, size
from onnx_cachefix.operators.operator import Narrowing
from onnx_cachefix.operators.table import MOVES, SCATTERS, TABLE, TABLE_READS
from onnx_cachefix.options import Precision
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.ops.op import Op, op_of
from onnx_cachefix.step.ops.tokenwise import RmsNorm
from onnx_cachefix.weights.quantise import computed_scales
from onnx_cachefix.weights.ranges import FLOAT16_MAX

# In the `meta` of a node that `convert` must not narrow.
STAYS_FLOAT32 = "stays_float32"
EAGER_ELEMENTS = 1 << 16


def convert(step: Step, precision: Precision) -> None:
    """What a half-precision source kept in float32 stays so. The first output is the logits."""
    nodes, target = step.nodes(), FLOAT16 if precision is Precision.FLOAT16 else FLOAT
    for node in nodes:
        if subgraphs(node):
            raise UnfixableError(f"{describe(node)} has a subgraph, whose type cannot be converted. Drop --dtype.")
    weights = [value for value in read_by(nodes) if value.const_value is not None]
    weights += computed_scales(nodes)
    half, single = (sum(size(value) for value in weights if value.dtype in types) for types in (HALF, (FLOAT,)))
    _retype_halves(nodes, target)
    # A mask that only the cut-out attention read is among no node's operands.
    for each in (each for each in step.inputs if each.value.dtype in HALF):
        each.value.type = ir.TensorType(target)
    if target == FLOAT16 and single > half:
        _narrow(step)


def keep_in_float32(step: Step, names: Collection[str]) -> Step:
    """Return the step with float32 in each node that reads or gives a named value, which `convert` then leaves so.

    Rewrites the nodes in place. The step itself is returned if it has no such value.
    """
    large = _with_their_copies(step, names)
    if not large:
        return step
    widened, narrowed_again = _in_type(FLOAT, Dependence.of(step)), {}
    for state in (state for state in step.states if state.past in large):
        state.past.type = ir.TensorType(FLOAT)
    for node in (node for node in step.nodes() if not large.isdisjoint((*operands(node), *node.outputs))):
        node.meta[STAYS_FLOAT32] = True
        if kind(node) == "Cast":
            if node.outputs[0] in large:
                node.attributes["to"], node.outputs[0].type = ir.AttrInt64("to", FLOAT.value), ir.TensorType(FLOAT)
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype in HALF:
                node.replace_input_with(index, widened(value))
        for value in (value for value in node.outputs if value.dtype in (FLOAT, *HALF)):
            own, value.type = dtype(value), ir.TensorType(FLOAT)
            if value not in large and (own != FLOAT or value in step.outputs):
                result = narrowed_again[value] = build.handle(value) if own == FLOAT else build.cast(value, own)
                result.name, value.name = value.name, None
                build.replace(value, result)
    return step.on(narrowed_again)


def _with_their_copies(step: Step, names: Collection[str]) -> set[ir.Value]:
    """Return the named values, with what views them, the states that hold them, and what a rewrite made of them."""
    nodes, large, count = step.nodes(), set[ir.Value](), -1
    while names and count < len(large):
        count = len(large)
        for node in nodes:
            is_rewritten = not node.outputs[0].name and not isinstance(op_of(node), RmsNorm)
            is_copy = kind(node) in MOVES | TABLE_READS | SCATTERS or is_rewritten
            inherits = is_copy and not large.isdisjoint(operands(node))
            large.update(v for v in node.outputs if v.dtype in (FLOAT, *HALF) and (inherits or v.name in names))
        for ends in ({state.past, state.next} for state in step.states):
            large |= ends if ends & large else set()
    return large


def _in_type(target: ir.DataType, dependence: Dependence) -> Callable[[ir.Value], ir.Value]:
    """Return a function that gives a value in `target`. A weight is stored so, and anything else is cast."""

    @cache
    def converted(value: ir.Value) -> ir.Value:
        node = value.producer()
        if value.const_value is not None:
            return build.weight(_converted(value.const_value, target, str(value.name)), value.name)
        if node is not None and kind(node) in ("Transpose", "Reshape", "Identity") and not dependence.varies(value):
            return build.typed(build.like(node, converted(operand(node, 0)), *node.inputs[1:])[0], target, dims(value))
        return build.cast(value, target)

    return converted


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
    narrowed = _in_type(FLOAT16, dependence)
    for node in step.nodes():
        if not dependence.is_data(node.outputs[0]) or kind(node) == "Cast":
            continue
        floats = {index: value for index, value in enumerate(node.inputs) if value and value.dtype in (FLOAT, FLOAT16)}
        if STAYS_FLOAT32 in node.meta:
            half = False
        elif node.outputs[0] in step.outputs:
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
    narrowing = row.half if (row := TABLE.get(kind(node))) else (op_of(node) or Op).narrowing
    if narrowing is not Narrowing.WITH_ITS_DATA:
        return narrowing is Narrowing.ALWAYS
    data = [value for value in floats if dependence.is_data(value)]
    scalars = [constant(value) for value in floats if value.const_value is not None and size(value) == 1]
    fits = all(scalar is not None and (scalar == 0 or 1e-4 < abs(scalar) < FLOAT16_MAX) for scalar in scalars)
    squares = kind(node) == "Mul" and node.inputs[0] is node.inputs[1]
    return bool(data) and all(v.dtype == FLOAT16 for v in data) and fits and not squares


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
    if tensor.size > EAGER_ELEMENTS:
        return lazy
    return ir.Tensor(lazy.numpy() if tensor.size else np.zeros(shape_of(tensor), target.numpy()))
