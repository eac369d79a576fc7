"""The constants from which cells and convolutions start, in a file that has no list of buffers to point them out."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.files.read import Model
from onnx_cachefix.frontends.frozen.cells import initial_states
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import kind, operand
from onnx_cachefix.graph.tensors import uniform_value, zeros
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import CELLS
from onnx_cachefix.step.uses import Uses


def stored_histories(uses: Uses) -> Iterator[ir.Value]:
    """Yield each constant that is put before the tokens of a convolution."""
    for node in (node for node in uses.nodes if kind(node) == "Conv"):
        join = operand(node, 0).producer()
        if join and kind(join) == "Concat" and (first := before_views(operand(join, 0))).const_value is not None:
            yield first


def with_empty_starts(model: Model, uses: Uses) -> tuple[Model, list[str]]:
    """Return the model with zeros for each start that holds data, and a warning if one did.

    Tracing leaves its example there. A learned start looks the same, so a reference has to decide.
    """
    cells = (before_views(each) for node in uses.nodes if kind(node) in CELLS for each in initial_states(node))
    starts = dict.fromkeys((*cells, *stored_histories(uses)))
    filled = [value for value in starts if value.const_value is not None and uniform_value(value.const_value) is None]
    if not filled:
        return model, []
    copies = build.clone(uses.nodes, {old: build.weight(zeros(dtype(old), dims(old)), old.name) for old in filled})
    warning = (
        f"{len(filled)} frozen states, such as '{filled[0].name}', held data, and the fixed file starts from zeros"
    )
    return replace(model, outputs=tuple(copies.get(value, value) for value in model.outputs)), [warning]
