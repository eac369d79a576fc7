"""Decide each dimension, and declare the source's own inputs and outputs with those sizes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_cachefix.analysis.program import Bound, Program
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.values import dims, dtype, is_static
from onnx_cachefix.operators.mapper import Extent, Mapped, Mapper, shape_tensor
from onnx_cachefix.options import Options, flag
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.inputs import BATCH, CACHE, CONTEXT, DATA_ROLES, SEQUENCE, Input, Role
from onnx_cachefix.step.ops.op import Op, placed


@dataclass(frozen=True)
class Sizes:
    """Each is an integer, or the dimension's name where it is free."""

    batch: int | str
    sequence: int | str
    cache: int | str
    # Why some are not free.
    warnings: tuple[str, ...]

    @property
    def are_static(self) -> bool:
        return all(isinstance(size, int) for size in (self.batch, self.sequence, self.cache))

    @property
    def pinned_cache(self) -> int | None:
        return self.cache if isinstance(self.cache, int) else None


def decide(options: Options, bounds: Mapping[str, Bound]) -> Sizes:
    sizes: list[int | str] = []
    stuck: dict[str, list[str]] = {}
    for name, pin in options.pins.items():
        bound = bounds.get(name)
        if bound is not None and pin is None:
            stuck.setdefault(bound.reason, []).append(f"{name} stays {bound.size}")
        elif bound is not None and pin is not None and (pin > bound.size if bound.at_most else pin != bound.size):
            raise UnfixableError(f"{name} cannot be {pin}: {bound.reason}. Use {flag(name)} {bound.size}.")
        sizes.append(pin or (name if bound is None else bound.size))
    warnings = tuple(f"{', '.join(facts)}: {reason}" for reason, facts in stuck.items())
    batch, sequence, cache = sizes
    if isinstance(sequence, int) and isinstance(cache, int) and sequence > cache:
        raise UnfixableError(f"A call of {sequence} tokens does not fit a cache of {cache}. Pin other sizes.")
    return Sizes(batch, sequence, cache, warnings)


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
    if given.role in DATA_ROLES or given.role is Role.ROW_POSITIONS:
        return Mapped(given.value, dims(one)[2:], per_row=True)
    if given.role is Role.ROTARY_POSITIONS:
        return Mapped(op("Transpose", given.value, perm=[1, 2, 0]), dims(one)[:1], per_row=True)
    if given.role is Role.POSITIONS:
        return Mapped(op("Unsqueeze", given.value, [0]), (), per_row=False)
    if given.role is not Role.CONTEXT or CONTEXT in given.shape:
        return None
    # A context is one for all tokens, as if it held the last token's value alone.
    if dims(one)[:1] == (1,):
        return Mapped(op("Unsqueeze", given.value, [1]), dims(one)[1:], per_row=True, last_only=True)
    return Mapped(op("Unsqueeze", given.value, [0, 1]), dims(one), per_row=False, last_only=True)


def _leading_axes(step: Step, index: int, dependence: Dependence) -> int:
    """How many of an output's first axes are the rows and the tokens, in a step for one token of one row."""
    value = step.outputs[index]
    if value not in dependence.token or not is_static(value):
        return 0
    if dims(value)[:2] == (1, 1):
        return 2
    return int(dims(value)[:1] == (1,) and index in step.last_token_outputs)


def output_bounds(step: Step) -> dict[str, Bound]:
    dependence = Dependence.of(step)
    bounds: dict[str, Bound] = {}
    for index, value in enumerate(step.outputs):
        if dependence.varies(value) and not _leading_axes(step, index, dependence):
            reason = f"the output '{value.name}' does not begin with an axis for the rows and one for the tokens"
            bounds |= dict.fromkeys((BATCH, SEQUENCE), Bound(1, reason))
    return bounds


def declare_outputs(step: Step, sizes: Sizes) -> tuple[ir.Value, ...]:
    dependence, declared = Dependence.of(step), []
    for index, value in enumerate(step.outputs):
        lead = _leading_axes(step, index, dependence)
        tokens = 1 if index in step.last_token_outputs else sizes.sequence
        shape = [sizes.batch, tokens][:lead] + list(value.shape or ())[lead:]
        declared.append(build.variable(dtype(value), None if value.shape is None else shape, value.name))  # type: ignore[arg-type]
    return tuple(declared)


def mapped_outputs(step: Step, mapper: Mapper) -> Iterator[ir.Value]:
    """Yield what computes each output, in its declared shape."""
    dependence = Dependence.of(step)
    for index, value in enumerate(step.outputs):
        if (lead := _leading_axes(step, index, dependence)) == 2:
            yield mapper.view(value, dims(value)[2:])
        elif mapper.varies(value) and is_static(value):
            shape = shape_tensor(*[mapper.axes.rows][:lead], *dims(value)[lead:])
            yield op("Reshape", mapper.mapped[value].value, shape)
        else:
            yield mapper.mapped[value].value if mapper.varies(value) else value


def last_token_nodes(step: Step) -> Collection[ir.Node]:
    """The nodes that only the last token's outputs need."""
    if not step.last_token_outputs:
        return ()
    whole = [value for index, value in enumerate(step.outputs) if index not in step.last_token_outputs]
    whole += [value for node, held in placed(step, Op).items() for value in held.needed_for_each_token(node)]
    return set(step.nodes()).difference(upstream(whole))
