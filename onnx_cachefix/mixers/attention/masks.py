"""Learn how a layer uses the masks that are inputs, by hiding slots with them."""

import dataclasses

import numpy as np

from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims
from onnx_cachefix.mixers.attention.slots import Policy, Slots
from onnx_cachefix.mixers.attention.view import View
from onnx_cachefix.ops.attention import HIDDEN, Visibility
from onnx_cachefix.step.inputs import HIDDEN_SCORE, MASK_ROLES, Input, Role


def with_input_masks(view: View, slots: Slots, visibility: Visibility) -> Visibility:
    """`visibility`, which was measured under causal masks, with the inputs that the layer honours on top of it."""
    scores = view.scores
    masks = [each for each in scores.inputs if each.role in MASK_ROLES]
    for each in scores.inputs:
        if each not in masks and each.value is not scores.step.position:
            raise Unsupported(
                scores.softmax, f"is masked by '{each.name}', which does not say where the tokens are written"
            )
    if not masks:
        return visibility
    if slots.policy is not Policy.PLAIN or any(set(dims(each.value)[1:-2]) - {1} for each in masks):
        raise Unsupported(scores.softmax, "takes a mask for each head, or for a cache that rolls")
    may_skip = visibility.slopes is not None and [each.role for each in masks] == [Role.SLOT_MASK]
    for skips_padding in (False, True)[: 1 + may_skip]:
        if (causal := _hides_later_slots(view, slots, masks, skips_padding=skips_padding)) is not None:
            is_given = any(each.role is not Role.SLOT_MASK for each in masks)
            names = tuple(each.name for each in masks)
            return dataclasses.replace(
                visibility, masks=names, causal=causal or not is_given, skips_padding=skips_padding
            )
    raise Unsupported(scores.softmax, f"does more with '{masks[0].name}' than hide or shift its scores")


def _hides_later_slots(view: View, slots: Slots, masks: list[Input], *, skips_padding: bool) -> bool | None:
    """Whether the layer is causal whatever the masks say. None if it does more with them than a record would."""
    open_masks = {each.name: each.encode(np.ones(dims(each.value), bool)) for each in masks}
    rng, causal, last = np.random.default_rng(0), set(), slots.count - view.tokens
    for start in {0, last // 2, last}:
        usual, unmasked = (view.logits(start, masks=given)[..., : slots.count] for given in (None, open_masks))
        later = np.arange(slots.count) > start + np.arange(view.tokens)[:, None, None]
        causal |= set((unmasked[np.broadcast_to(later, unmasked.shape)] < -HIDDEN).tolist())
        is_honoured = _same(np.where(later, -np.inf, unmasked), usual)
        for mask in masks:
            given, shift = _random_mask(mask, view, rng)
            masked = view.logits(start, masks={**open_masks, mask.name: given})[..., : slots.count]
            expected = unmasked + shift
            if skips_padding:
                slopes = np.diff(view.logits(last, masks=open_masks)[..., last - 1 : last + 1])
                expected = expected - slopes * np.cumsum(shift < 0, axis=-1)
                # A Softmax ignores what is added to a whole row.
                gaps = np.where(expected > -HIDDEN, masked - expected, -np.inf).max(axis=-1, keepdims=True)
                masked = masked - np.where(np.isfinite(gaps), gaps, 0)
            is_honoured &= _same(masked, expected)
        if not is_honoured or len(causal) > 1:
            return None
    return True in causal


def _random_mask(mask: Input, view: View, rng: np.random.Generator) -> tuple[Array, Array]:
    """A mask, and what it should add to scores of [rows, tokens, heads, slots]. The first slot stays visible."""
    shape = dims(mask.value)
    seen = (rng.random(shape) < 0.7) | (np.arange(shape[-1]) == 0)
    shift = np.where(seen, rng.standard_normal(shape) if mask.is_additive else 0, HIDDEN_SCORE)
    return shift if mask.is_additive else seen, shift.reshape(shape[0], -1, 1, view.slot_count)


def _same(found: Array, expected: Array) -> bool:
    """Whether two sets of logits hide the same slots and agree on the others. A blind row may do anything."""
    visible = expected > -HIDDEN
    agree = np.where(visible, np.abs(found - expected) < 1e-3, found < -HIDDEN)
    return bool((agree | ~visible.any(axis=-1, keepdims=True)).all())
