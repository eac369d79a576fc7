"""Join the writes of a cache that is written row by row, as in `for row in rows: cache[row, :, slots[row]] = new[row]`.

Before: for each row, take the row from the buffer, scatter into it, and scatter the row back.
After: one ScatterND into the whole buffer.
"""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, kind, operand
from onnx_cachefix.graph.paths import permutation, readers
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import Array, load
from onnx_cachefix.graph.values import constant, dims, is_static
from onnx_cachefix.step.function import Step


def join_row_writes(step: Step) -> None:
    """Rewrites the nodes in place."""
    shapes = Shapes(step.opsets)
    if step.rows == 1:
        return
    for node in step.nodes():
        if kind(node) == "Gather" and not attribute(node, "axis", 0) and (row := constant(node.inputs[1])) is not None:
            _skip_other_rows(node, row)
    reading = readers(step.nodes())
    for node in step.nodes():
        # Layers, or keys and values, that share a buffer look like its rows. But each of those is read by itself.
        if (put := _row_put(node.outputs[0])) is None or (_row_put(put[0]) and len(reading[put[0]]) > 1):
            continue
        buffer, rows = _rows_put(node.outputs[0])
        has_all = sorted(rows) == list(range(step.rows)) and dims(node.outputs[0])[0] == step.rows
        if has_all and (joined := _as_one_write(buffer, rows, shapes)) is not None:
            build.replace(node.outputs[0], joined)


def _row_put(value: ir.Value) -> tuple[ir.Value, int, ir.Value] | None:
    """The buffer, the row and the row's new content, if `value` is a buffer with one whole row replaced."""
    node = value.producer()
    replaces = node and kind(node) == "ScatterElements" and attribute(node, "reduction", "none") == "none"
    if node is None or not replaces or attribute(node, "axis", 0):
        return None
    indices, content = constant(node.inputs[1]), operand(node, 2).producer()
    if indices is None or not is_static(value) or indices.shape != (1, *dims(value)[1:]) or np.ptp(indices):
        return None
    if content is None or kind(content) != "Unsqueeze":
        return None
    return operand(node, 0), int(indices.flat[0]), operand(content, 0)


def _skip_other_rows(gather: ir.Node, row: Array) -> None:
    while row.ndim == 0 and row >= 0 and (put := _row_put(operand(gather, 0))) is not None and 0 <= put[1] != row:
        gather.replace_input_with(0, put[0])


def _rows_put(value: ir.Value) -> tuple[ir.Value, dict[int, ir.Value]]:
    """The buffer that `value` began as, and the new content of its rows, in their order."""
    rows: dict[int, ir.Value] = {}
    while (put := _row_put(value)) is not None:
        value = put[0]
        rows.setdefault(put[1], put[2])
    return value, dict(sorted(rows.items()))


def _is_row(value: ir.Value, buffer: ir.Value, row: int, order: list[int]) -> bool:
    """Whether `value` is `buffer[row]` with its axes in that order. An optimiser may have made it a constant."""
    transpose = value.producer()
    if transpose is None:
        stored, whole = value.const_value, buffer.const_value
        if stored is None or whole is None:
            return False
        return np.array_equal(load(stored), load(whole)[row].transpose(order))
    gather = operand(transpose, 0).producer()
    if kind(transpose) != "Transpose" or permutation(transpose) != order or gather is None:
        return False
    takes_rows = kind(gather) == "Gather" and not attribute(gather, "axis", 0) and operand(gather, 0) is buffer
    return takes_rows and (taken := constant(gather.inputs[1])) is not None and np.array_equal(taken, row)


def _as_one_write(buffer: ir.Value, rows: dict[int, ir.Value], shapes: Shapes) -> ir.Value | None:
    """The rows as one ScatterND, if each is the same Transpose of a ScatterND into its own row of the buffer."""
    transposes = [node for row in rows.values() if (node := row.producer()) is not None and kind(node) == "Transpose"]
    writes = [
        node for each in transposes if (node := operand(each, 0).producer()) is not None and kind(node) == "ScatterND"
    ]
    if len(writes) < len(rows) or len({str(permutation(each)) for each in transposes}) > 1:
        return None
    forms = {
        (attribute(each, "reduction", "none"), *(str(operand(each, i).shape) for i in range(3))) for each in writes
    }
    if len(forms) > 1 or forms.pop()[0] != "none" or not is_static(operand(writes[0], 1)):
        return None
    order = np.argsort(permutation(transposes[0])).tolist()
    if not all(_is_row(operand(write, 0), buffer, row, order) for row, write in enumerate(writes)):
        return None
    buffers = shapes.op("Transpose", buffer, perm=[0, *(axis + 1 for axis in order)])
    slots, updates = (
        shapes.op("Concat", *(shapes.op("Unsqueeze", operand(each, index), [0]) for each in writes), axis=0)
        for index in (1, 2)
    )
    numbers = np.arange(len(rows)).reshape(-1, *[1] * (len(dims(slots)) - 1))
    indices = shapes.op("Concat", np.broadcast_to(numbers, (*dims(slots)[:-1], 1)).copy(), slots, axis=-1)
    written = shapes.op("ScatterND", buffers, indices, updates)
    written.name = writes[0].outputs[0].name
    return shapes.op("Transpose", written, perm=[0, *(axis + 1 for axis in permutation(transposes[0]))])
