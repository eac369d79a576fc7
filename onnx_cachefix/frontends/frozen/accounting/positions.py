"""Account for what a counter decided before the optimiser folded it to 0."""

from collections.abc import Collection
from itertools import permutations

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph.nodes import describe, kind, operands
from onnx_cachefix.graph.paths import before_reshapes, largest_constant
from onnx_cachefix.graph.region import Region
from onnx_cachefix.step.dependence import Dependence
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import POSITION_ROLES, Role
from onnx_cachefix.step.refusals import EXPORT_UNOPTIMISED, refusal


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
