"""The guard that spoils a call's outputs when its positions lie past an end.

A CPU fails at such an index. CUDA moves or skips the write, or reads zeros, and could fail only by copying the
positions to the host, after which a step cannot be captured.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import RESHAPES, kind, operand, operands
from onnx_cachefix.graph.tensors import FLOATS, INDEX_TYPES
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.inputs import DATA_ROLES
from onnx_cachefix.step.ops.op import Op
from onnx_cachefix.step.uses import Uses

# What a file that picks its own token returns in place of NaN.
NO_TOKEN = -1
# Each element of these operators' results is NaN if all of their one varying input is.
SPREADS_NAN = RESHAPES | {"Transpose", "Cast", "Add", "Sub", "Mul", "Div", "Tanh", "MatMul", "Gemm"}


@dataclass(frozen=True)
class Guard(Op):
    """(x) -> x, or NaN in each row whose newest token lies past the cache or past a table of positions."""


def guard_outputs(step: Step) -> Step:
    """Return the step with a Guard before each output, where its values are fewest. Rewires the step."""
    dependence, outputs = Dependence.of(step), list(step.outputs)
    for index, output in enumerate(step.outputs):
        if output not in dependence.token or not can_spoil(output):
            continue
        if (reader := _narrowest_reader(output, dependence)) is None:
            outputs[index] = _guarded(output)
            outputs[index].name = output.name
        else:
            reader.replace_input_with(0, _guarded(operand(reader, 0)))
    return replace(step, outputs=tuple(outputs))


def can_spoil(value: ir.Value) -> bool:
    return is_static(value) and value.dtype in (*FLOATS, *INDEX_TYPES)


def spoiled_unless(is_inside: ir.Value, value: ir.Value, element: ir.DataType) -> ir.Value:
    return op("Where", is_inside, value, build.literal(np.nan if element in FLOATS else NO_TOKEN, element))


def remove_guards(step: Step) -> None:
    """Turn each guard of a fixed file into an Identity, since the file is about to be studied at one cache length."""
    uses, data = Uses.of(step), {each.value for each in step.with_roles(DATA_ROLES)}
    last = set(map(before_views, step.outputs))
    for node in step.nodes():
        if kind(node) != "Where" or (filler := constant(node.inputs[2])) is None or filler.shape:
            continue
        is_spoiled = np.isnan(float(filler)) or (filler == NO_TOKEN and node.outputs[0] in last)
        if is_spoiled and data.isdisjoint(uses.sources(node.inputs[0])):
            node.op_type = "Identity"
            node.replace_input_with(0, node.inputs[1])
            node.resize_inputs(1)


def _guarded(value: ir.Value) -> ir.Value:
    return build.typed(Guard().place(value)[0], dtype(value), dims(value))


def _narrowest_reader(output: ir.Value, dependence: Dependence) -> ir.Node | None:
    """Return the node that widens the last hidden state into `output`, if NaN in the one fills the other."""
    value, found, least = output, None, size(output)
    while value.dtype in FLOATS and (node := value.producer()) is not None and kind(node) in SPREADS_NAN:
        value, *others = operands(node)
        if value not in dependence.token or any(map(dependence.is_data, others)) or not can_spoil(value):
            break
        if value.dtype in FLOATS and size(value) < least:
            found, least = node, size(value)
    return found
