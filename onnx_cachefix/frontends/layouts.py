"""Find where a source has its tokens, and bring them to the second axis. `targets/finish.py` puts them back.

The layout that is found here is a proposal. If it is wrong, the step does not shrink to one token, and keeps its sizes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.sizes import Extents, at_extents
from onnx_cachefix.graph import build
from onnx_cachefix.graph.fold import fold
from onnx_cachefix.graph.nodes import kind, operand, upstream
from onnx_cachefix.graph.paths import before_casts
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.tensors import INDEX_TYPES
from onnx_cachefix.graph.values import declared_shape, dims, is_static, size
from onnx_cachefix.operators.follow import Place, follow_axis
from onnx_cachefix.operators.table import CELLS
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import USUAL, TokenLayout
from onnx_cachefix.step.uses import Uses


def find_layouts(model: Model, data: Sequence[ir.Value]) -> dict[str, TokenLayout]:
    """Return the unusual layouts by name, among the outputs and the inputs that hold `data`, the main one first."""
    if _is_plainly_usual(model, data):
        return {}
    try:
        step = at_extents(Step.without_roles(model), Extents())
        inputs = {each.name: each.value for each in step.inputs}
        numbers = [value for value in inputs.values() if value.dtype in INDEX_TYPES and size(value) == 1]
        fold(step.outputs, step.opsets, {value: [np.zeros(dims(value))] for value in numbers})
    except InvalidNode:
        return {}
    uses = Uses(list(inputs.values()), step.outputs)
    found = {name: _of_input(inputs[name], declared_shape(each), uses) for each in data if (name := str(each.name))}
    main, own = inputs[str(data[0].name)], found[str(data[0].name)]
    places = follow_axis(uses.nodes, main, own.tokens)
    for value in filter(is_static, step.outputs):
        found[str(value.name)] = _of_output(value, places.get(value), main, own)
    return {name: layout for name, layout in found.items() if layout != USUAL}


def with_usual_layouts(model: Model, layouts: Mapping[str, TokenLayout]) -> Model:
    """Return a model with the same names, whose inputs and outputs begin with the rows and the tokens."""
    if not layouts:
        return model
    step, moved = Step.without_roles(model).copy(), {}
    for old in (each.value for each in step.inputs if each.name in layouts):
        moved[old] = new = _in_step(build.twin(old), old, layout := layouts[str(old.name)])
        own = build.op("Transpose", new, perm=layout.from_step(len(declared_shape(old))))
        own.name, own.type, own.shape = f"{old.name}_as_exported", old.type, old.shape
        build.replace(old, own)
    for old in (value for value in step.outputs if value.name in layouts):
        layout = layouts[str(old.name)]
        moved[old] = _in_step(build.op("Transpose", old, perm=layout.to_step(len(declared_shape(old)))), old, layout)
        old.name = f"{old.name}_as_exported"
    step = step.on(moved)
    return replace(model, inputs=tuple(each.value for each in step.inputs), outputs=step.outputs)


def _in_step(new: ir.Value, old: ir.Value, layout: TokenLayout) -> ir.Value:
    new.name, new.type, new.shape = old.name, old.type, ir.Shape(layout.shape_in_step(list(old.shape or ())))
    return new


def _is_plainly_usual(model: Model, data: Sequence[ir.Value]) -> bool:
    """Whether the declared shapes leave no doubt, as those of a model of text do."""
    if any(value.shape is None for value in (*data, *model.outputs)):
        return True
    lead = declared_shape(data[0])[:2]
    are_alike = all(len(shape := declared_shape(value)) < 3 or shape[:2] == lead for value in model.outputs)
    has_cell = any(kind(node) in CELLS for node in upstream(model.outputs))
    return are_alike and not has_cell and all(len(declared_shape(value)) == 2 for value in data)


def _of_input(value: ir.Value, declared: Sequence[int | str], uses: Uses) -> TokenLayout:
    """The tokens lie on the axis along which the model remembers. An axis of size 1 is the last to be believed."""
    for axis in sorted([*range(1, len(declared)), 0], key=lambda axis: declared[axis] == 1):
        places = follow_axis(uses.nodes, value, axis)
        in_time = (_is_time(node, places, uses) for node in uses.nodes if axis or kind(node) in CELLS)
        if any(in_time):
            return TokenLayout(int(axis == 0), axis)
    return USUAL


def _is_time(node: ir.Node, places: Mapping[ir.Value, Place], uses: Uses) -> bool:
    """Whether the followed axis is a recurrent operator's steps, an attention's queries, or goes on from a history."""
    if not node.inputs or (place := places.get(node.inputs[0])) is None:  # type: ignore[arg-type]
        return False
    source = operand(node, 0)
    if kind(node) in CELLS:
        return place.axis == 0
    if kind(node) == "Conv":
        before = before_casts(source).producer()
        return place.axis == 2 and before is not None and kind(before) == "Concat" and before.inputs[0] not in places
    return node in uses.attentions and (place.axis == len(dims(source)) - 2 or dims(source)[place.axis] == 1)


def _of_output(output: ir.Value, place: Place | None, main: ir.Value, own: TokenLayout) -> TokenLayout:
    shape, (rows, count) = dims(output), own.shape_in_step(dims(main))[:2]
    if count > 1:
        candidates = [TokenLayout(int(place.axis == 0), place.axis)] if place else []
    else:
        candidates = [own, *(TokenLayout(0, axis) for axis in range(1, len(shape)))] if len(shape) > 2 else []
    fitting = (each for each in candidates if max(each) < len(shape) and each.shape_in_step(shape)[:2] == [rows, count])
    return next(fitting, USUAL)
