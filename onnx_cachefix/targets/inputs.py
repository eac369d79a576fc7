"""Declare the source's own inputs with their sizes freed, and say how each lies over the rows and the tokens."""

from collections.abc import Collection

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import dims
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import BATCH, CACHE, CONTEXT, DATA_ROLES, SEQUENCE, Input, Role
from onnx_cachefix.targets.sizes import Sizes
from onnx_cachefix.tokens.mapper import Mapped


def freed(
    source: Input, element: ir.DataType, exported: Step, sizes: Sizes, attended: Collection[str], length: int | None
) -> Input:
    """The fixed file's input for one of the `exported` step's. `length` is the exported cache's."""
    shape: list[int | str] = list(dims(source.value))
    named = {BATCH: sizes.batch, SEQUENCE: sizes.sequence, CACHE: sizes.cache}
    axes = (
        _guessed_axes(source, exported, length)
        if source.role is Role.UNUSED
        else {name: source.axis(name) for name in named}
    )
    for name, axis in axes.items():
        if axis is not None and (source.role is not Role.CONTEXT or shape[axis] == exported.rows):
            shape[axis] = named[name]
    if source.name in attended or (attended and source.role is Role.CONTEXT_MASK):
        shape[1 if source.role is Role.CONTEXT else -1] = CONTEXT
    return Input(build.variable(element, shape, source.name), source.role)


def _guessed_axes(unused: Input, exported: Step, length: int | None) -> dict[str, int | None]:
    """An input that nothing reads has no role. Sizes like a mask's or the positions' are freed all the same."""
    shape = dims(unused.value)
    is_mask = len(shape) > 1 and shape[-1] == length
    sequence = len(shape) - 1 - is_mask
    has_sequence = bool(shape) and shape[sequence] == exported.count and (sequence > 0 or len(shape) == 1)
    has_rows = len(shape) > 1 and shape[0] == exported.rows
    return {
        BATCH: 0 if has_rows else None,
        SEQUENCE: sequence if has_sequence else None,
        CACHE: -1 if is_mask else None,
    }


def mapped_input(given: Input, one: ir.Value) -> Mapped | None:
    """How a fixed file's input stands for `one`, the same input of the one-token step. Masks go to the mixers."""
    shape = given.value.shape or ()
    if given.role in DATA_ROLES or given.role is Role.ROW_POSITIONS:
        return Mapped(given.value, dims(one)[2:], per_row=True)
    if given.role is Role.ROTARY_POSITIONS:
        return Mapped(op("Transpose", given.value, perm=[1, 2, 0]), dims(one)[:1], per_row=True)
    if given.role is Role.POSITIONS:
        return Mapped(op("Unsqueeze", given.value, [0]), (), per_row=False)
    if given.role is not Role.CONTEXT or CONTEXT in map(str, shape):
        return None
    # A context is one for all tokens, as if it held the last token's value alone.
    if dims(one)[:1] == (1,):
        return Mapped(op("Unsqueeze", given.value, [1]), dims(one)[1:], per_row=True, last_only=True)
    return Mapped(op("Unsqueeze", given.value, [0, 1]), dims(one), per_row=False, last_only=True)
