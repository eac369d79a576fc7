"""Find the inputs that are cross-attention's keys and values, and bring their rows and elements to the front.

As in `layouts.py`, a layout is a proposal: the analysis frees a context's length only if the products run over it.
"""

from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.frontends.layouts import with_usual_layouts
from onnx_cachefix.frontends.roles import Undecided, data_inputs
from onnx_cachefix.frontends.source import Hints
from onnx_cachefix.graph.paths import before_reshapes
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.step.inputs import CACHE_RANK, USUAL, TokenLayout
from onnx_cachefix.step.uses import Uses


def with_usual_contexts(model: Model, hints: Hints) -> tuple[Model, dict[str, TokenLayout]]:
    """Return the model, without the outputs that only hand such an input back, and the layouts that it had."""
    uses = Uses(model.inputs, model.outputs)
    able = (each for each in model.inputs if each.dtype in FLOATS and each.name not in model.defaults)
    candidates = [each for each in able if len(each.shape or ()) >= CACHE_RANK and uses.is_read(each)]
    try:
        tokens = data_inputs(uses, hints.roles)[0] if candidates else None
    except Undecided:
        return model, {}
    given = [each for each in candidates if tokens and each is not tokens and uses.is_only_attended(each, tokens)]
    if tokens is None or not given:
        return model, {}
    outputs = tuple(each for each in model.outputs if before_reshapes(each) not in given)
    found = {str(each.name): _layout(each, declared_shape(tokens)[0]) for each in given}
    layouts = {name: layout for name, layout in found.items() if layout != USUAL}
    return with_usual_layouts(replace(model, outputs=outputs), layouts), layouts


def _layout(context: ir.Value, rows: int | str) -> TokenLayout:
    """The elements lie along its last free size, or else before its width. Layers may be stacked before the rows."""
    shape = declared_shape(context)
    free = [axis for axis, dim in enumerate(shape) if isinstance(dim, str) and dim != rows]
    by_row = shape.index(rows) if rows in shape[:-1] else free.pop(0) if len(free) > 1 else 0
    elements = max((axis for axis in free if axis != by_row), default=len(shape) - 2)
    return USUAL if by_row == elements else TokenLayout(by_row, elements)
