"""Do for a source what its caller does between two calls, so that it can be stepped with its own past."""

from collections.abc import Sequence
from dataclasses import replace

from onnx_cachefix.frontends.paired.pairs import Past
from onnx_cachefix.graph import build
from onnx_cachefix.graph.values import declared_shape, dtype
from onnx_cachefix.step.function import State, Step
from onnx_cachefix.step.inputs import CACHE, HIDDEN_SCORE, Input
from onnx_cachefix.step.positions import FARTHEST


def fed_back(past: Past) -> State:
    """The state whose next value is the past of the next call."""
    following = past.present
    if past.is_kept_by_caller:
        following = build.op("Concat", past.value, following, axis=past.axis)
    if past.mask is not None and past.cut is None:
        following = build.op("Slice", following, [1], [FARTHEST], [past.axis or 0])
    if following is not past.present:
        build.typed(following, dtype(past.value), None)
    return State.fed_back(past.value, following)


def with_padded_masks(step: Step, pasts: Sequence[Past]) -> Step:
    """The step that takes each mask for the text so far, and pads it on the left as its pasts are."""
    if not (names := {past.mask.name for past in pasts if past.mask}):
        return step
    step = step.copy()
    return replace(step, inputs=tuple(_padded(each) if each.name in names else each for each in step.inputs))


def _padded(mask: Input) -> Input:
    *others, slots = declared_shape(mask.value)
    short = build.variable(dtype(mask.value), [*others, CACHE], mask.name)
    hidden = build.literal(HIDDEN_SCORE * mask.is_additive, dtype(short))
    longer = build.op("Pad", short, [int(slots), 0], hidden, [-1])
    padded = build.op("Slice", longer, [-int(slots)], [FARTHEST], [-1])
    build.replace(mask.value, build.typed(padded, dtype(short), declared_shape(mask.value)))
    return replace(mask, value=short)
