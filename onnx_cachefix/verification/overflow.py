"""Make a widened run overflow where float16 does. A CPU computes float16 in float32, so it never shows that."""

from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.files.read import Model
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, read_by, subgraphs, upstream
from onnx_cachefix.graph.tensors import FLOAT, FLOAT16
from onnx_cachefix.interface.fixed import FixedModel, open_fixed
from onnx_cachefix.operators.table import COMPARISONS, NORMS, PRODUCTS, REDUCTIONS, SKIP_NORMS

# float32 overflows at 2**128, and float16 at 2**16. Scaling by a power of two rounds nothing.
HEADROOM = 2.0**112
NO_FLOATS = COMPARISONS | {"Shape", "Size", "ArgMax", "ArgMin", "IsNaN", "IsInf", "NonZero", "QuantizeLinear"}
MAY_GROW = (
    PRODUCTS | NORMS | REDUCTIONS | {"Add", "Sub", "Mul", "Div", "Sum", "Pow", "Exp", "Reciprocal", "Cast", "CumSum"}
)


def overflowing(fixed: FixedModel) -> FixedModel:
    """Return the file, read again, with an infinity for each float16 result that is out of that type's range."""
    fixed = open_fixed(fixed.model.path)
    for model in filter(None, (fixed.model, fixed.context)):
        overflow_inside(model)
    return replace(fixed, results=tuple(map(_overflowed_output, fixed.results)))


def overflow_inside(model: Model) -> None:
    """Edit the model, to give an infinity for each float16 value that is out of that type's range."""
    nodes = upstream(model.outputs)
    halves = _float16_values(nodes)
    for node in (node for node in nodes if node.outputs[0] in halves):
        if kind(node) in SKIP_NORMS:
            # The sum overflows inside the operator, whether or not it is an output.
            total = op("Add", operand(node, 0), operand(node, 1))
            node.replace_input_with(0, op("Add", operand(node, 0), op("Sub", _overflowed(total), total)))
        elif kind(node) in MAY_GROW:
            uses, result = tuple(node.outputs[0].uses()), _overflowed(node.outputs[0])
            for reader, index in uses:
                reader.replace_input_with(index, result)


def _overflowed_output(value: ir.Value) -> ir.Value:
    if value.dtype != FLOAT16:
        return value
    result = _overflowed(value)
    result.name, result.type, result.shape = value.name, value.type, value.shape
    return result


def _overflowed(value: ir.Value) -> ir.Value:
    return op("Mul", op("Mul", value, build.literal(HEADROOM, FLOAT)), build.literal(1 / HEADROOM, FLOAT))


def _float16_values(nodes: list[ir.Node]) -> set[ir.Value]:
    """A fixed file declares few types, and onnx cannot infer them past onnxruntime's own operators."""
    halves = {value for value in read_by(nodes) if value.dtype == FLOAT16}
    for node in nodes:
        if kind(node) == "Cast":
            halves.update(node.outputs if attribute(node, "to") == FLOAT16 else ())
        elif kind(node) not in NO_FLOATS and not subgraphs(node) and not halves.isdisjoint(operands(node)):
            halves.update(node.outputs[:1] if kind(node) == "TopK" else node.outputs)
    return halves
