"""Mend the nodes that torch writes in bfloat16 at an opset whose operator has no such type, as Conv before 22."""

import onnx
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Opsets, operands, upstream
from onnx_cachefix.graph.tensors import FLOAT

BFLOAT16 = ir.DataType.BFLOAT16


def compute_in_float32(node: ir.Node, opsets: Opsets) -> list[ir.Node]:
    """Put such a node between Casts. Returns the nodes that replace it, or none if it is valid as it is."""
    first = node.inputs[0] if node.inputs else None
    if first is None or first.dtype != BFLOAT16 or node.domain or not onnx.defs.has(node.op_type, opsets[""]):
        return []
    schema = onnx.defs.get_schema(node.op_type, opsets[""])
    constraints = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    types = constraints.get(schema.inputs[0].type_str, ())
    keeps_type = len(node.outputs) == 1 and schema.outputs[0].type_str == schema.inputs[0].type_str
    if "tensor(bfloat16)" in types or "tensor(float)" not in types or not keeps_type:
        return []
    inputs = (build.cast(each, FLOAT) if each and each.dtype == BFLOAT16 else each for each in node.inputs)
    (wide,) = build.like(node, *inputs)
    result = build.op("Cast", wide, to=BFLOAT16.value)
    result.name, wide.name = wide.name, None
    build.replace(node.outputs[0], result)
    return upstream([result], set(operands(node)))
