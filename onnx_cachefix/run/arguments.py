"""Check what a user gives a `Decoder` against what its file takes."""

import math
import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph.tensors import Array, load
from onnx_cachefix.run.bundle import Bundle, open_fixed
from onnx_cachefix.step.inputs import BATCH, CONTEXT, CONTEXT_ROLES, DATA_ROLES, Role


def as_array(given: ArrayLike, what: str) -> Array:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError):
        array = None
    if array is None or array.dtype.kind in "OUS":
        raise UsageError(f"{what} must be numbers, in rows of one length.")
    return array


def whole_number(given: object, what: str, *, least: int, most: int | None = None) -> int:
    if isinstance(given, Integral) and not isinstance(given, bool):
        number = int(given)
        if least <= number and (most is None or number <= most):
            return number
    limits = f"from {least}" if most is None else f"from {least} to {most}"
    raise UsageError(f"{what} must be a whole number {limits}, not {given!r}.")


def checked_size(given: object, what: str, pinned: int | None, most: int | None = None) -> int | None:
    """Return the size that was asked for, or else the one that the file pins."""
    if given is None:
        return pinned
    size = whole_number(given, f"The {what}", least=1, most=most)
    if pinned not in (None, size):
        raise UsageError(f"A {what} of {size} does not suit this file, which is pinned to {pinned}. Leave it out.")
    return size


def opened(path: object, taker: str) -> Bundle:
    if isinstance(path, Bundle):
        return path
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A {taker} takes the path of a fixed file or folder, not {type(path).__name__}.")
    return open_fixed(Path(path))


def token_list(given: object, what: str) -> list[int]:
    """Return one token id, several or none as a list."""
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if given is None:
        return []
    tokens = as_array(list(given) if isinstance(given, Iterable) else [given], what)  # type: ignore[arg-type]
    if tokens.size and (tokens.ndim != 1 or tokens.dtype.kind not in "iu"):
        raise UsageError(f"{what} must be token ids: whole numbers, in one flat list.")
    return [int(token) for token in tokens.flat]


def require_drivable(fixed: Bundle) -> None:
    for roles, what in ((DATA_ROLES, "data for each token"), ((Role.BOOL_MASK, Role.ADDITIVE_MASK), "masks")):
        if len(found := fixed.with_roles(roles)) > 1:
            raise UsageError(
                f"This file takes both '{found[0].name}' and '{found[1].name}' as {what}, and a Decoder cannot "
                "tell how they differ. Call it with onnxruntime."
            )


def require_generating(fixed: Bundle, *, needs_logits: bool) -> None:
    if not (fixed.takes_tokens or fixed.embeddings):
        raise UsageError(
            "This file takes embeddings, and cannot look up the tokens that it yields. "
            "Fix it again with --embeddings FILE, or use Decoder.feed."
        )
    if not fixed.accepts_text:
        raise UsageError("This file takes an id for each of several codebooks. Use Decoder.feed.")
    if fixed.picks_its_token and needs_logits:
        raise UsageError("This file picks its token itself, so the temperature must be 0, with no penalty.")


def padded_count(fixed: Bundle, start: int, count: int, capacity: int) -> int:
    """Return `count`, rounded up to whole calls. A pinned call is filled up with what the next one overwrites."""
    size = fixed.call_size
    padded = math.ceil(count / size) * size
    if (needed := max(start + count, size)) > capacity:
        raise UsageError(f"{needed} positions do not fit: there is room for {capacity}.")
    if padded > count and (obstacle := fixed.padding_obstacle):
        raise UsageError(f"This file takes {size} tokens in each call and {obstacle}, so it cannot take {count}.")
    return padded


def checked_tokens(fixed: Bundle, tokens: ArrayLike, rows: int) -> Array:
    """The tokens, which come in the file's layout, with the rows and the tokens first."""
    array, rest, layout = as_array(tokens, "Tokens"), fixed.token_shape, fixed.layout_of(fixed.tokens)
    are_ids, vocabulary = fixed.takes_tokens, fixed.vocabulary
    if fixed.embeddings and array.ndim < 3:
        are_ids, vocabulary, rest = True, fixed.embeddings.vocabulary, []
    given = layout.array_in_step(array) if array.ndim == 2 + len(rest) else array
    is_suitable = given.dtype.kind in "iu" if are_ids else given.dtype.kind not in "iub"
    has_shape = given.ndim == 2 + len(rest) and len(given) == rows and list(given.shape[2:]) == rest
    if not (has_shape and given.size and is_suitable):
        what = "Tokens must be integers" if are_ids else "This file takes embeddings: floats"
        shape = ", ".join(layout.shape_in_file([str(rows), "n", *map(str, rest)]))
        raise UsageError(f"{what} of shape [{shape}], not {list(array.shape)}.")
    if are_ids and (given.min() < 0 or (vocabulary is not None and given.max() >= vocabulary)):
        raise UsageError(f"A token id lies outside the model's vocabulary of {vocabulary}. Is this its tokenizer?")
    return given


def checked_prompts(fixed: Bundle, prompts: object, capacity: int, new_tokens: int) -> list[list[int]]:
    """Return the prompts, if each fits with the `new_tokens` that are sure to follow. The last needs no slot."""
    listed = list(prompts) if isinstance(prompts, Iterable) else None
    if listed is None or not all(isinstance(prompt, Iterable) for prompt in listed):
        raise UsageError("The prompts must be a list of prompts, each a list of token ids.")
    checked = [token_list(prompt, "Each prompt") for prompt in listed]
    for number, prompt in enumerate(checked):
        if not prompt:
            raise UsageError(f"Prompt {number} is empty. Give it a token to go on from.")
        checked_tokens(fixed, fixed.layout_of(fixed.tokens).array_in_file(np.array([prompt])), 1)
        if len(prompt) + new_tokens - 1 > capacity:
            raise UsageError(
                f"Prompt {number} has {len(prompt)} tokens, which with {new_tokens} new ones do not fit: there is room "
                f"for {capacity}. Shorten them, or pass a larger cache_length."
            )
        padded_count(fixed, 0, len(prompt), capacity)
    return checked


def checked_positions(fixed: Bundle, positions: ArrayLike, shape: tuple[int, ...]) -> Array:
    """The positions as [parts, rows, tokens]."""
    if not fixed.own_positions:
        raise UsageError("This file has no input for positions that differ from its slots. Leave `positions` out.")
    given, parts = as_array(positions, "Positions"), fixed.position_parts
    has_shape = given.shape[-2:] == shape and given.ndim <= 3 and given.size // np.prod(shape) in parts
    if not has_shape or given.dtype.kind not in "iu":
        raise UsageError(
            f"Positions must be integers of shape {list(shape)}, or that for each part, not {list(given.shape)}."
        )
    return given.reshape(-1, *shape)


def checked_context(fixed: Bundle, context: Mapping[str, ArrayLike], rows: int) -> dict[str, Array]:
    """The context by name. An input that is left out has its default, and a mask without one shows all."""
    wanted = {each.name: each for each in fixed.with_roles(CONTEXT_ROLES)}
    needed = {each.name for each in fixed.needed_context}
    if not isinstance(context, Mapping) or not needed <= context.keys() <= wanted.keys():
        names = ", ".join(f"'{name}'" for name in wanted)
        if fixed.encoder:
            names = f"""{", ".join(f"'{each}'" for each in fixed.encoder.model.input_names)}, or else with {names}"""
        raise UsageError(f"The context must be a dictionary with {names}." if wanted else "This file takes no context.")
    arrays, sizes = {name: as_array(array, f"'{name}'") for name, array in context.items()}, {BATCH: rows}
    for name in fixed.defaults.keys() & wanted.keys() - arrays.keys():
        default = load(fixed.defaults[name])
        arrays[name] = default.repeat(rows, 0) if wanted[name].shape[:1] == [BATCH] else default
    for name, array in arrays.items():
        declared = wanted[name].shape
        pairs = zip(declared, array.shape, strict=False)
        expected = [dim if isinstance(dim, int) else sizes.setdefault(str(dim), size) for dim, size in pairs]
        if array.ndim != len(declared) or list(array.shape) != expected or not array.size:
            shape = ", ".join(str(sizes.get(str(dim), dim)) for dim in declared)
            raise UsageError(f"'{name}' must have the shape [{shape}], not {list(array.shape)}.")
    for mask in (each for name, each in wanted.items() if name not in arrays):
        size = [
            dim if isinstance(dim, int) else sizes.get(str(dim), sizes.get(CONTEXT, 1))
            for dim in mask.value.shape or ()
        ]
        arrays[mask.name] = mask.encode(np.ones(size, bool))
    return arrays
