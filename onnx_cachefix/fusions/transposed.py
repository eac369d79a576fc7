"""Mark the products with a transposed weight, such as a tied embedding, for FusedMatMul.

It keeps the leading axes, where the standard Gemm needs a Reshape that copies all the logits.
"""

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import (
    PLACEHOLDER,
    Flow,
    Program,
    dims,
    dtype,
    is_static,
    kind,
    operands,
    transposed_matrix,
)

# (x [..., inputs], weight [outputs, inputs]) -> [..., outputs]
TIMES_TRANSPOSED = f"{PLACEHOLDER}.TimesTransposed"


def mark_transposed_weights(program: Program) -> None:
    tokens = Flow.of(program).token
    for node in (node for node in program.nodes() if kind(node) == "MatMul"):
        (left, right), old = operands(node), node.outputs[0]
        if (weight := transposed_matrix(right)) is None or weight.const_value is None:
            continue
        # A CPU has the operator in float32 alone.
        if left in tokens and is_static(old) and dtype(old) == ir.DataType.FLOAT:
            build.replace(old, build.typed(build.op(TIMES_TRANSPOSED, left, weight), dtype(old), dims(old)))
