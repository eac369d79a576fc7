"""Turn attention over the filled part of a cache into attention over all of it, with a mask.

Before: `softmax(query @ keys[begin:end].T) @ values[begin:end]`, whose shapes depend on the position.
After: `softmax(where(begin <= slots < end, query @ keys.T, -inf)) @ values`.
"""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Unsupported, kind, operand, optional, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import constant, dims, dtype, is_static
from onnx_cachefix.step.dependence import Dependence
from onnx_cachefix.step.function import Step


def mask_instead_of_slicing(step: Step) -> None:
    """Rewrites the nodes in place. The shapes after one layer's slices may be unknown until those are gone."""
    while cuts := _cuts(step):
        nodes = step.nodes()
        softmaxes: dict[ir.Node, ir.Node] = {}
        for cut in cuts:
            after = reached(nodes, [cut.outputs[0]])
            readers = (node for node in nodes if kind(node) in ("Softmax", "MatMul") and node.outputs[0] in after)
            first = next(filter(_is_scored, readers), None)
            if first is None:
                raise Unsupported(cut, "cuts a cache at the position, outside attention")
            softmax = first if kind(first) == "Softmax" else _softmax_before(first)
            if _bounds(softmaxes.setdefault(softmax, cut), step) != _bounds(cut, step):
                raise Unsupported(cut, "cuts a cache at other slots than the rest of its layer")
        for softmax, cut in softmaxes.items():
            _hide_outside(softmax, cut)
        for cut in cuts:
            build.replace(cut.outputs[0], operand(cut, 0))
        try:
            step.fold()
        except InvalidNode as problem:
            raise Unsupported(
                cuts[0], f"cuts a cache at the position, and more depends on that: {problem}"
            ) from problem


def _cuts(step: Step) -> list[ir.Node]:
    """The slices along one axis of a known shape whose length depends on the position."""
    position = Dependence.of(step).position
    moving = (node for node in step.nodes() if kind(node) == "Slice" and not position.isdisjoint(node.inputs[1:3]))
    return [n for n in moving if not is_static(n.outputs[0]) and is_static(operand(n, 0)) and _axis(n) is not None]


def _axis(cut: ir.Node) -> int | None:
    axes, steps = constant(optional(cut, 3)), constant(optional(cut, 4))
    has_unit_step = optional(cut, 4) is None or (steps is not None and steps.tolist() == [1])
    return int(axes[0]) if axes is not None and axes.size == 1 and has_unit_step else None


def _is_scored(node: ir.Node) -> bool:
    return kind(node) == "Softmax" or any(kind(each) == "Softmax" for each in _just_before(node))


def _just_before(product: ir.Node) -> list[ir.Node]:
    """The nodes between a product's left side and the products before it."""
    nodes = upstream([operand(product, 0)])
    return upstream([operand(product, 0)], {node.outputs[0] for node in nodes if kind(node) == "MatMul"})


def _softmax_before(product: ir.Node) -> ir.Node:
    return next(node for node in _just_before(product) if kind(node) == "Softmax")


def _bounds(cut: ir.Node, step: Step) -> list[list[int]]:
    """The first slot and the end, at each of the cache's positions."""
    region, count = step.region([operand(cut, 1), operand(cut, 2)]), dims(operand(cut, 0))[_axis(cut) or 0]
    starts = np.unique(np.linspace(0, count - step.count, 64).astype(int)).tolist()
    return [[int(bound.item()) for bound in region(*step.controls_at(start))] for start in starts]


def _hide_outside(softmax: ir.Node, cut: ir.Node) -> None:
    scores, slots = operand(softmax, 0), build.literal(np.arange(dims(operand(cut, 0))[_axis(cut) or 0]))
    begin, end = (build.cast(operand(cut, index), INT64) for index in (1, 2))
    inside = op("And", op("GreaterOrEqual", slots, begin), op("Less", slots, end))
    softmax.replace_input_with(0, op("Where", inside, scores, build.literal(-np.inf, dtype(scores))))
