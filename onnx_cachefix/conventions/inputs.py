"""Declare the source's own inputs with their sizes freed, and say how each lies over the rows and the tokens."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.conventions.sizes import Sizes
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.mapper import Extent, Mapped, shape_tensor
from onnx_cachefix.program import Program
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import BATCH, CACHE, CONTEXT, DATA_ROLES, SEQUENCE, Input, Role


def extent(declared: int | str, value: ir.Value, axis: int) -> Extent:
    return declared if isinstance(declared, int) else op("Shape", value, start=axis, end=axis + 1)


def freed_inputs(program: Program, sizes: Sizes) -> list[Input]:
    """The fixed file's input for each of the source's, in the type that the program now reads."""
    types = {each.name: each.value.dtype for each in program.step.inputs}
    return [
        _freed(each, types.get(each.name) or dtype(each.value), program, sizes) for each in program.source.step.inputs
    ]


def _freed(source: Input, element: ir.DataType, program: Program, sizes: Sizes) -> Input:
    exported, attended, length = program.source.step, program.attended, program.length
    shape: list[int | str] = list(dims(source.value))
    named = {BATCH: sizes.batch, SEQUENCE: sizes.sequence, CACHE: sizes.cache}
    is_unused = source.role is Role.UNUSED
    axes = _guessed_axes(source, exported, length) if is_unused else {name: source.axis(name) for name in named}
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


def mapped_inputs(program: Program, inputs: Mapping[str, Input], rows: Extent) -> dict[ir.Value, Mapped]:
    """How the fixed file's `inputs` stand for those of the same names in the one-token step. Masks go to the mixers."""
    mapped = {}
    for own, given in ((each, inputs[each.name]) for each in program.step.inputs if each.name in inputs):
        if own.name in program.source.model.defaults and given.role is Role.CONTEXT and given.shape[:1] == [BATCH]:
            # A default, made for one row, may have to serve several.
            by_row = op("Expand", given.value, shape_tensor(rows, *[1] * (given.rank - 1)))
            given = replace(given, value=build.typed(by_row, dtype(given.value), given.shape))
        if found := _mapped(given, own.value):
            mapped[own.value] = found
    return mapped


def _mapped(given: Input, one: ir.Value) -> Mapped | None:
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
