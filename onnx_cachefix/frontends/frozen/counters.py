"""Make a model that counts its own positions read them from an input, and account for what the count decided."""

from collections.abc import Collection, Sequence
from itertools import permutations

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import EXPORT_UNOPTIMISED, UnfixableError, refusal
from onnx_cachefix.frontends.frozen.signature import Signature
from onnx_cachefix.frontends.frozen.writes import BUFFER_RANK, SCATTER_INPUTS
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, describe, kind, operand, operands
from onnx_cachefix.graph.paths import before_reshapes, largest_constant, stored_constants
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import INDEX_TYPES
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import SCATTERS
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.inputs import POSITION_ROLES, Role
from onnx_cachefix.step.uses import Uses


def drive_counters(step: Step, signature: Signature | None) -> list[str]:
    """Add the first position to each counter that an unoptimised export still holds, in place. Returns their names.

    A counter is a changed buffer of whole numbers that says where a scatter writes. It holds 0, or 0, 1, 2 and so on.
    """
    if signature is None or not signature.mutations:
        return []
    stored = {str(value.name): value for value in stored_constants(step.outputs)}
    # An optimiser merges equal constants, and a name then says nothing about a use.
    if not signature.changed <= stored.keys():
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
            first = build.cast(_first_position(step), dtype(indices))
            offset = shapes.op("Mul", first, build.literal(along, dtype(indices)))
            node.replace_input_with(index, shapes.op("Add", indices, offset))
            moved = True
    return moved


def _first_position(step: Step) -> ir.Value:
    flat = build.reshape(step.position, (size(step.position),))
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


def account_for_folded_counter(step: Step, untouched: Step) -> None:
    """Refuse unless the export has positions from an input. If not, its counter gave them, and they are lost."""
    if step.states and not untouched.with_roles(POSITION_ROLES):
        raise position_folded_away(untouched)


def account_for_rotations(step: Step, assumed: Collection[str]) -> None:
    """Refuse a rotary embedding whose sines are 0 in every call: its positions were counted from 0, and folded."""
    dependence = Dependence.of(step)
    for node in (node for node in step.nodes() if kind(node) == "Mul"):
        for data, sines in permutations(operands(node)):
            if data not in dependence.token or dependence.varies(sines) or not _is_quarter_turn(data):
                continue
            name = largest_constant(sines).name
            if name not in assumed and not Region([], [sines], step.opsets)()[0].any():
                raise refusal(
                    f"{describe(node)} is part of a rotary embedding that stays at position 0 in every call",
                    f"Export it again with position_ids as an argument, or pass --assume-constant {name}",
                )


def _is_quarter_turn(value: ir.Value) -> bool:
    """Whether it is `Concat(-second, first)`, which a rotation multiplies by its sines."""
    join = before_reshapes(value).producer()
    if join is None or kind(join) != "Concat":
        return False
    return [kind(before_reshapes(part).producer()) == "Neg" for part in operands(join)] == [True, False]


def position_folded_away(untouched: Step) -> UnfixableError:
    unread = [f"'{each.name}'" for each in untouched.with_roles([Role.UNUSED])]
    return refusal(
        "The model counts its positions itself, and the exporter's optimiser has folded that count into its mask or "
        "its position embedding for good" + (f" (the input {', '.join(unread)} is never read)" if unread else ""),
        EXPORT_UNOPTIMISED,
    )
