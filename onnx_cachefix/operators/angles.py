"""Read the tables of angles that a fused operator is given, and turn its heads by them."""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, operand
from onnx_cachefix.graph.paths import before_reshapes, leaves
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import constant, sizes_of


def first_tables(cos: ir.Value, sin: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return the tables up to the row at which their angles begin again from zero, if they do.

    What follows is a second table, which some providers choose by a setting that the graph does not hold.
    """
    if (sines := constant(sin)) is None or (cosines := constant(cos)) is None or sines.ndim != 2:
        return cos, sin
    starts = np.flatnonzero(~sines.astype(bool).any(axis=1))
    if len(starts) != 2 or starts[0] != 0:
        return cos, sin
    return build.literal(cosines[: starts[1]], name=cos.name), build.literal(sines[: starts[1]], name=sin.name)


def table_rows(table: ir.Value, places: ir.Value) -> ir.Value:
    """Return a table's rows. A choice among stored tables becomes one among their rows."""
    if (by_token := _by_token(table, places)) is not None:
        return by_token
    node = table.producer()
    if node is not None and kind(node) == "ScatterND" and attribute(node, "reduction", "none") == "none":
        is_blank = kind(operand(node, 0).producer()) in ("Expand", "ConstantOfShape")
        if is_blank and leaves(operand(node, 1)):
            return _written_rows(node, places)
    if node is not None and kind(node) == "If":
        branches = (attribute(node, name).outputs[node.outputs.index(table)] for name in ("then_branch", "else_branch"))
        one, other = map(_stored, branches)
        if one is not None and other is not None:
            # The table that is not chosen may be too short.
            choice = operand(node, 0)
            chosen = table_rows(one, op("Where", choice, places, 0)), table_rows(other, op("Where", choice, 0, places))
            return op("Where", choice, *chosen)
    return op("Gather", table, places)


def _written_rows(write: ir.Node, places: ir.Value) -> ir.Value:
    """Return the rows that the call writes into a table. This is a valid graph only if it writes them at `places`."""
    indices, rows = operand(write, 1), operand(write, 2)
    distances = op("Abs", op("Sub", indices, op("Unsqueeze", op("Cast", places, to=INT64.value), [-1])))
    width = op("Add", op("Shape", rows, start=-1), op("ReduceSum", distances, keepdims=0))
    return op("Reshape", rows, op("Concat", op("Shape", distances, end=-1), width, axis=0))


def _by_token(table: ir.Value, places: ir.Value) -> ir.Value | None:
    """Return the rows of a table that is made for the call, with one row for each token and then perhaps padding."""
    numbers = before_reshapes(places).producer()
    if numbers is None or kind(numbers) != "Range" or [_number(operand(numbers, i)) for i in (0, 2)] != [0, 1]:
        return None
    node = table.producer()
    rows = operand(node, 0) if node and kind(node) == "Concat" and attribute(node, "axis") == 0 else table
    width = (sizes_of(rows) or [None])[-1]
    if kind(rows.producer()) != "Reshape" or width is None:
        return None
    # This is a valid graph only if there are just as many rows as places.
    by_token = op("Reshape", before_reshapes(rows), op("Concat", op("Shape", places), [width], axis=0))
    by_token.type, by_token.shape = rows.type, ir.Shape([None, None, width])
    return by_token


def _number(value: ir.Value) -> object:
    return None if (array := constant(value)) is None else array.tolist()


def _stored(result: ir.Value) -> ir.Value | None:
    """Return the constant that a branch gives, as one outside it."""
    while (node := result.producer()) is not None and kind(node) == "Identity":
        result = operand(node, 0)
    tensor = ir.convenience.get_const_tensor(result)
    return None if tensor is None else result if result.graph is None else build.weight(tensor, result.name)


def rotated(x: ir.Value, cos: ir.Value, sin: ir.Value, half: int, width: int, *, is_interleaved: bool) -> ir.Value:
    bounds = [(0, 2 * half, 2), (1, 2 * half, 2)] if is_interleaved else [(0, half, 1), (half, 2 * half, 1)]
    first, second = (op("Slice", x, [start], [end], [3], [step]) for start, end, step in bounds)
    parts = [
        op("Sub", op("Mul", first, cos), op("Mul", second, sin)),
        op("Add", op("Mul", second, cos), op("Mul", first, sin)),
    ]
    if is_interleaved:
        pairs = op("Concat", *(op("Unsqueeze", part, [4]) for part in parts), axis=4)
        parts = [op("Reshape", pairs, [0, 0, 0, 2 * half])]
    if 2 * half < width:
        parts.append(op("Slice", x, [2 * half], [width], [3]))
    return op("Concat", *parts, axis=3)
