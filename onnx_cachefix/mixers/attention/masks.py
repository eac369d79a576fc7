"""Learn how a layer uses the masks that are inputs, by hiding slots with them."""

import dataclasses

import numpy as np

from onnx_cachefix.graph.nodes import Unsupported, dims
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.mixers.attention.record import HIDDEN, Visibility
from onnx_cachefix.mixers.attention.slots import Policy, Slots
from onnx_cachefix.mixers.attention.view import View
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
    open_masks = {each.name: each.encode(np.ones(dims(each.value), bool)) for each in masks}
    rng, causal = np.random.default_rng(0), set()
    for start in {0, (slots.count - view.tokens) // 2, slots.count - view.tokens}:
        plain, unmasked = (view.logits(start, masks=given)[..., : slots.count] for given in (None, open_masks))
        later = np.arange(slots.count) > start + np.arange(view.tokens)[:, None, None]
        causal |= set((unmasked[np.broadcast_to(later, unmasked.shape)] < -HIDDEN).tolist())
        is_honoured = _same(np.where(later, -np.inf, unmasked), plain)
        for mask in masks:
            given, shift = _random_mask(mask, view, rng)
            masked = view.logits(start, masks={**open_masks, mask.name: given})[..., : slots.count]
            is_honoured &= _same(masked, unmasked + shift)
        if not is_honoured or len(causal) > 1:
            raise Unsupported(scores.softmax, f"does more with '{masks[0].name}' than hide or shift its scores")
    is_given = any(each.role is not Role.SLOT_MASK for each in masks)
    return dataclasses.replace(
        visibility, masks=tuple(each.name for each in masks), causal=True in causal or not is_given
    )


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
