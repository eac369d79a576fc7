"""Make a model that counts its own positions read them from an input."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.frozen.signature import Signature
from onnx_cachefix.frontends.frozen.writes import BUFFER_RANK, SCATTER_INPUTS
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, operand
from onnx_cachefix.graph.paths import stored_constants
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import INDEX_TYPES
from onnx_cachefix.graph.values import constant, dims, dtype, is_static
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import SCATTERS
from onnx_cachefix.step.dependence import Dependence
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.uses import Uses


def drive_counters(step: Step, signature: Signature | None) -> list[str]:
    """Add the first position to each counter that an unoptimised export still holds, in place. Returns their names.

    A counter is a changed buffer of whole numbers that says where a scatter writes. It holds 0, or 0, 1, 2 and so on.
    """
    if signature is None or not signature.mutations:
        return []
    stored = {str(value.name): value for value in stored_constants(step.outputs)}
    # An optimiser merges equal constants, and a name then says nothing about a use.
    if not all(each.buffer in stored for each in signature.mutations):
        return []
    uses, counters = Uses([], step.outputs), []
    for value in (stored[each.buffer] for each in signature.mutations):
        numbers = constant(value) if value.dtype in INDEX_TYPES else None
        if numbers is not None and np.array_equal(numbers.ravel(), np.arange(numbers.size)) and uses.picks_slots(value):
            counters.append(value)
    for value in counters:
        build.replace(value, op("Add", value, op("Cast", _first_position(step), to=dtype(value).value)))
    return [str(value.name) for value in counters]


def drive_folded_writes(step: Step) -> bool:
    """Move each write whose counter was folded to 0 to the position, in place. Returns whether there was one."""
    dependence, nodes, shapes = Dependence.of(step), step.nodes(), Shapes(step.opsets)
    scatters = [node for node in nodes if kind(node) in SCATTERS and len(node.inputs) == 3]
    # Code that fills a new tensor piece by piece scatters into it again.
    refilled = {before_views(operand(node, 0)) for node in scatters}
    moved = False
    for node in scatters:
        update, index = SCATTER_INPUTS[kind(node)]
        if dependence.varies(operand(node, 0)) or node.inputs[update] not in dependence.token:
            continue
        if node.outputs[0] in refilled or dependence.varies(operand(node, index)):
            continue
        if (along := _slot_component(node, step.count)) is not None:
            indices = operand(node, index)
            first = build.cast(build.typed(_first_position(step), dtype(step.position), ()), dtype(indices))
            offset = shapes.op("Mul", first, build.literal(along, dtype(indices)))
            node.replace_input_with(index, shapes.op("Add", indices, offset))
            moved = True
    return moved


def _first_position(step: Step) -> ir.Value:
    flat = build.reshape(step.position, (int(np.prod(dims(step.position))),))
    return build.typed(op("Gather", flat, 0), dtype(step.position), ())


def _slot_component(node: ir.Node, count: int) -> Sequence[int] | None:
    """For a scatter that fills the first `count` of more slots along one axis: 1 for that part of an index, else 0."""
    buffer, indices = operand(node, 0), constant(node.inputs[SCATTER_INPUTS[kind(node)][1]])
    if indices is None or not is_static(buffer) or len(dims(buffer)) < BUFFER_RANK:
        return None
    if kind(node) == "TensorScatter":
        return None if indices.any() else [1]
    if kind(node) == "ScatterND":
        columns = list(zip(indices.reshape(-1, indices.shape[-1]).T, dims(buffer), strict=False))
    else:
        columns = [(indices.ravel(), dims(buffer)[attribute(node, "axis", 0)])]
    partial = [len(set(column.tolist())) < extent for column, extent in columns]
    if sum(partial) != 1 or set(columns[partial.index(True)][0].tolist()) != set(range(count)):
        return None
    return [int(each) for each in partial]
