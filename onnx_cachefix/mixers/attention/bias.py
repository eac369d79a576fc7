"""Keep the nodes of a mask or a bias that fits no closed form, as a function of one position and one slot."""

import numpy as np

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.mixers.attention.view import View
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import MASK_ROLES, Input, Role
from onnx_cachefix.tokens.shrink import shrink_slots


class KeptBias:
    """What the source adds to the scores, at any position. `step` gives each head's, for a position and a slot."""

    def __init__(self, view: View, head_order: Array) -> None:
        self._view, self._head_order = view, head_order
        self.step = _for_one_slot(view, head_order)

    def __call__(self, position: int, others: Array) -> Array:
        """[heads, others], by the source's own nodes."""
        start = position // self._view.tokens * self._view.tokens
        picked: Array = self._view.logits(start)[0, position - start][self._head_order][:, others]
        return picked


def _for_one_slot(view: View, head_order: Array) -> Step:
    scores, source = view.scores, view.scores.step
    shapes = Shapes(source.opsets)
    if scores.reads_table or dims(scores.logits)[-1] != view.slot_count:
        raise Unsupported(scores.softmax, "has a stored mask or bias that is not causal, windowed, chunked or linear")
    # The query is the first token of a call, and no input hides a slot from it.
    position = build.variable(dtype(source.position), (1,), "position")
    offsets = np.broadcast_to(source.controls_at(0)[source.controls.index(source.position)], dims(source.position))
    call = shapes.op("Add", build.reshape(position, ()), build.literal(offsets, dtype(position)))
    given = {
        each.value: build.literal(each.encode(np.ones(dims(each.value), bool)), dtype(each.value))
        for each in source.with_roles(MASK_ROLES)
    }
    given[source.position] = (
        call if offsets.any() or offsets.size > 1 else build.reshape(position, dims(source.position))
    )
    given[scores.products] = shapes.op("Expand", build.literal(0, dtype(scores.products)), scores.shape)
    logits = build.clone(scores.nodes, {**scores.counting, **given})[scores.logits]
    by_head = build.reshape(logits, (int(np.prod(dims(logits)[:-1])), view.slot_count))
    rows = view.head_rows[0, 0][head_order]
    if not np.array_equal(rows, np.arange(dims(by_head)[0])):
        by_head = shapes.op("Gather", by_head, rows, axis=0)
    bias = Step((Input(position, Role.START),), (by_head,), source.opsets, arguments=(scores.columns,))
    return shrink_slots(bias, {scores.columns: 1}, view.slot_count)[0].copy()
