"""Check what a user gives a `Decoder` against what its file takes."""

from collections.abc import Iterable, Mapping
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph.nodes import declared_shape
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.run.interface import Interface
from onnx_cachefix.step.function import slot_input
from onnx_cachefix.step.inputs import BATCH, CONTEXT, CONTEXT_ROLES, DATA_ROLES, Input, Role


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


def token_list(given: object, what: str) -> list[int]:
    """Return one token id, several or none as a list."""
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if given is None:
        return []
    tokens = _as_array(list(given) if isinstance(given, Iterable) else [given], what)  # type: ignore[arg-type]
    if tokens.size and (tokens.ndim != 1 or tokens.dtype.kind not in "iu"):
        raise UsageError(f"{what} must be token ids: whole numbers, in one flat list.")
    return [int(token) for token in tokens.flat]


def require_drivable(fixed: Interface) -> None:
    for roles, what in ((DATA_ROLES, "data for each token"), ((Role.BOOL_MASK, Role.ADDITIVE_MASK), "masks")):
        if len(found := fixed.with_roles(roles)) > 1:
            raise UsageError(
                f"This file takes both '{found[0].name}' and '{found[1].name}' as {what}, and a Decoder cannot "
                "tell how they differ. Call it with onnxruntime."
            )


def token_shape(fixed: Interface) -> list[int]:
    """The shape of one token's data: none for an id, or an embedding's."""
    return [dim for dim in declared_shape(fixed.tokens)[2:] if isinstance(dim, int)]


def own_positions(fixed: Interface) -> list[Input]:
    """The inputs for positions that may differ from the slots."""
    return [
        each
        for each in fixed.with_roles((Role.ROW_POSITIONS, Role.ROTARY_POSITIONS))
        if each is not slot_input(fixed.inputs)
    ]


def padding_obstacle(fixed: Interface) -> str | None:
    """Why a call cannot be filled up with tokens that the next one overwrites, if it cannot."""
    if len(fixed.caches) < len(fixed.states):
        return "has state that padding would change"
    logits = declared_shape(fixed.results[0])
    has_each_token = len(logits) > 1 + (fixed.results[0].dtype in FLOATS) and logits[1] == fixed.sequence_length
    return None if has_each_token else "returns the last logits only"


def can_overwrite(fixed: Interface) -> bool:
    """Whether feeding an earlier position again undoes all that came after it."""
    return len(fixed.caches) == len(fixed.states) and not fixed.windows and fixed.mask is None


def checked_tokens(fixed: Interface, tokens: ArrayLike, rows: int) -> Array:
    given, rest = _as_array(tokens, "Tokens"), token_shape(fixed)
    is_suitable = given.dtype.kind in "iu" if fixed.takes_tokens else given.dtype.kind not in "iub"
    if (
        given.ndim != 2 + len(rest)
        or len(given) != rows
        or list(given.shape[2:]) != rest
        or not given.size
        or not is_suitable
    ):
        what = "Tokens must be integers" if fixed.takes_tokens else "This file takes embeddings: floats"
        raise UsageError(f"{what} of shape [{', '.join(map(str, (rows, 'n', *rest)))}], not {list(given.shape)}.")
    vocabulary = (fixed.results[0].shape or [None])[-1] if fixed.results[0].dtype in FLOATS else None
    if fixed.takes_tokens and (given.min() < 0 or (isinstance(vocabulary, int) and given.max() >= vocabulary)):
        raise UsageError(f"A token id lies outside the model's vocabulary of {vocabulary}. Is this its tokenizer?")
    return given


def checked_positions(fixed: Interface, positions: ArrayLike, shape: tuple[int, ...]) -> Array:
    """The positions as [parts, rows, tokens]."""
    if not own_positions(fixed):
        raise UsageError("This file has no input for positions that differ from its slots. Leave `positions` out.")
    given = _as_array(positions, "Positions")
    parts = {1, *(each.shape[0] for each in fixed.with_roles([Role.ROTARY_POSITIONS]))}
    if (
        given.shape[-2:] != shape
        or given.ndim > 3
        or given.dtype.kind not in "iu"
        or given.size // np.prod(shape) not in parts
    ):
        raise UsageError(
            f"Positions must be integers of shape {list(shape)}, or that for each part, not {list(given.shape)}."
        )
    return given.reshape(-1, *shape)


def checked_context(fixed: Interface, context: Mapping[str, ArrayLike], rows: int) -> dict[str, Array]:
    """The context by name. A mask that is left out shows all of it."""
    wanted = {each.name: each for each in fixed.with_roles(CONTEXT_ROLES)}
    needed = {each.name for each in fixed.with_roles([Role.CONTEXT])}
    if not isinstance(context, Mapping) or not needed <= context.keys() <= wanted.keys():
        names = ", ".join(f"'{name}'" for name in wanted)
        raise UsageError(f"The context must be a dictionary with {names}." if wanted else "This file takes no context.")
    arrays, sizes = {name: _as_array(array, f"'{name}'") for name, array in context.items()}, {BATCH: rows}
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


def _as_array(given: ArrayLike, what: str) -> Array:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError):
        array = None
    if array is None or array.dtype.kind in "OUS":
        raise UsageError(f"{what} must be numbers, in rows of one length.")
    return array
