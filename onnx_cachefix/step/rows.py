"""Join the writes of a cache that is written row by row, as in `for row in rows: cache[row, :, slots[row]] = new[row]`.

Before: for each row, take the row from the buffer, scatter into it, and scatter the row back.
After: one ScatterND into the stacked rows.
"""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, constant, dims, is_static, kind, operand, permutation
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.step.function import Step


def join_row_writes(step: Step) -> None:
    """Rewrites the nodes in place."""
    shapes = Shapes(step.opsets)
    if step.rows == 1:
        return
    for node in step.nodes():
        if kind(node) == "Gather" and not attribute(node, "axis", 0) and (row := constant(node.inputs[1])) is not None:
            _skip_other_rows(node, row)
    for node in step.nodes():
        rows = _rows_put(node.outputs[0])
        has_all = sorted(rows) == list(range(step.rows)) and dims(node.outputs[0])[0] == step.rows
        if has_all and (joined := _as_one_write([rows[row] for row in sorted(rows)], shapes)) is not None:
            build.replace(node.outputs[0], joined)


def _row_put(value: ir.Value) -> tuple[ir.Value, int, ir.Value] | None:
    """The buffer, the row and the row's new content, if `value` is a buffer with one whole row replaced."""
    node = value.producer()
    if (
        node is None
        or kind(node) != "ScatterElements"
        or attribute(node, "axis", 0)
        or attribute(node, "reduction", "none") != "none"
    ):
        return None
    indices, content = constant(node.inputs[1]), operand(node, 2).producer()
    if indices is None or not is_static(value) or indices.shape != (1, *dims(value)[1:]) or np.ptp(indices):
        return None
    if content is None or kind(content) != "Unsqueeze":
        return None
    return operand(node, 0), int(indices.flat[0]), operand(content, 0)


def _skip_other_rows(gather: ir.Node, row: np.ndarray[tuple[int, ...], np.dtype[np.int64]]) -> None:
    while row.ndim == 0 and row >= 0 and (put := _row_put(operand(gather, 0))) is not None and 0 <= put[1] != row:
        gather.replace_input_with(0, put[0])


def _rows_put(value: ir.Value) -> dict[int, ir.Value]:
    rows: dict[int, ir.Value] = {}
    while (put := _row_put(value)) is not None:
        value = put[0]
        rows.setdefault(put[1], put[2])
    return rows


def _as_one_write(rows: list[ir.Value], shapes: Shapes) -> ir.Value | None:
    """The stacked rows as one ScatterND, if each is the same Transpose of a ScatterND."""
    transposes = [node for row in rows if (node := row.producer()) is not None and kind(node) == "Transpose"]
    writes = [
        node for each in transposes if (node := operand(each, 0).producer()) is not None and kind(node) == "ScatterND"
    ]
    if len(writes) < len(rows) or len({(str(permutation(each))) for each in transposes}) > 1:
        return None
    forms = {
        (attribute(each, "reduction", "none"), *(str(operand(each, i).shape) for i in range(3))) for each in writes
    }
    if len(forms) > 1 or forms.pop()[0] != "none" or not is_static(operand(writes[0], 1)):
        return None
    buffers, slots, updates = (
        shapes.op("Concat", *(shapes.op("Unsqueeze", operand(each, index), [0]) for each in writes), axis=0)
        for index in range(3)
    )
    numbers = np.arange(len(rows)).reshape(-1, *[1] * (len(dims(slots)) - 1))
    indices = shapes.op("Concat", np.broadcast_to(numbers, (*dims(slots)[:-1], 1)).copy(), slots, axis=-1)
    written = shapes.op("ScatterND", buffers, indices, updates)
    written.name = writes[0].outputs[0].name
    return shapes.op("Transpose", written, perm=[0, *(axis + 1 for axis in permutation(transposes[0]))])
