"""Move a query's constant factor up to its product with the keys, where it becomes part of the layer's scale.

before:  (x @ W + b) * c  ->  Reshape  ->  Transpose  ->  MatMul
after:   x @ W + b  ->  Reshape  ->  Transpose  ->  * c  ->  MatMul

The three projections of BART and Whisper are then alike, and can be packed.
"""

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import kind, operand, operands
from onnx_cachefix.graph.paths import is_reshape
from onnx_cachefix.graph.values import dims, dtype, is_static
from onnx_cachefix.mixers.attention.probe import before_scaling
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.uses import Uses


def scale_queries_last(step: Step) -> None:
    """Works in place."""
    uses = Uses.of(step)
    for attention in uses.attentions:
        query = scaled = before_scaling(uses.keys_of(attention)[1])
        views: list[ir.Node] = []
        while (view := scaled.producer()) is not None and (is_reshape(view) or kind(view) == "Transpose"):
            views.insert(0, view)
            scaled = operand(view, 0)
        if not views or not is_static(query) or not is_static(scaled):
            continue
        source, scaling = before_scaling(scaled), scaled.producer()
        if scaling is None or source is scaled or source not in scaling.inputs:
            continue
        (factor,) = (value for value in operands(scaling) if value is not source)
        if dims(factor):
            continue
        moved = build.clone(views, {scaled: source})[query]
        result = build.op(kind(scaling), moved, factor)
        build.replace(query, build.typed(result, dtype(query), dims(query)))
