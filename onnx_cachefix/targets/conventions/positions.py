"""Our own convention: the source's inputs, whose positions name the slots, and a buffer for each state."""

from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from onnx_cachefix.analysis.padding import count_names
from onnx_cachefix.analysis.program import Program
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import declared_shape, dtype
from onnx_cachefix.operators.mapper import Extent, Mapped, shape_tensor
from onnx_cachefix.step.function import main_input
from onnx_cachefix.step.inputs import POSITION_ROLES, SEQUENCE, Input, Role
from onnx_cachefix.targets.conventions.call import Call, count_to
from onnx_cachefix.targets.conventions.declare import Sizes, extent, freed_inputs, mapped_inputs


class PositionCall(Call):
    def __init__(self, program: Program, sizes: Sizes, *, per_row: bool = False) -> None:
        inputs = {each.name: each for each in freed_inputs(program, sizes)}
        tokens, slots = main_input(list(inputs.values())).value, inputs[str(program.step.position.name)]
        starts = set(program.source.possible_starts if sizes.sequence == SEQUENCE else ())
        if per_row:
            starts.discard(slots.name)
        if per_row and slots.rank < 2:
            by_row = build.variable(dtype(slots.value), [sizes.batch, sizes.sequence], slots.name)
            inputs[slots.name] = Input(by_row, Role.POSITIONS)
        count = extent(sizes.sequence, tokens, 1)
        read = inputs | {name: replace(inputs[name], value=_counted_on(inputs[name].value, count)) for name in starts}
        slots = read.pop(slots.name)
        grid = slots.value if slots.rank == 2 else op("Reshape", slots.value, [1, -1])
        if slots.role is Role.START:
            grid = op("Add", grid, op("Cast", count_to(count), to=dtype(slots.value).value))
        grid.type = slots.value.type
        positions = Mapped(grid, (), per_row=slots.rank == 2)
        mapped = {each.value: positions for each in program.step.with_roles(POSITION_ROLES)}
        mapped |= mapped_inputs(program, read, extent(sizes.batch, tokens, 0))
        for mask in program.step.with_roles([Role.SLOT_MASK]):
            before, up_to = (shown_up_to(inputs[mask.name].value, grid, with_own=own) for own in (False, True))
            counts = dict(zip(count_names(mask), (before, op("Sub", up_to, 1)), strict=True))
            for each in (each for each in program.step.inputs if each.name in counts):
                mapped[each.value] = Mapped(counts[each.name], (), per_row=True)
        super().__init__(program, sizes, list(inputs.values()), mapped)

    @cached_property
    def slots(self) -> Mapped:
        return replace(self.positions, value=build.cast(self.positions.value, INT64))


def running_count(mask: ir.Value, *, with_own: bool = True) -> ir.Value:
    """[rows, slots]: how many slots a slot mask shows up to each."""
    shown = op("Cast", op("Cast", mask, to=ir.DataType.BOOL.value), to=INT64.value)
    return op("CumSum", shown, 1, exclusive=None if with_own else 1)


def shown_up_to(mask: ir.Value, slots: ir.Value, *, with_own: bool = True) -> ir.Value:
    """[rows, tokens]: `running_count` at `slots`, which are [rows or 1, tokens]."""
    by_row = op("Expand", slots, shape_tensor(op("Shape", mask, end=1), 1))
    return op("GatherElements", running_count(mask, with_own=with_own), by_row, axis=1)


def _counted_on(positions: ir.Value, count: Extent) -> ir.Value:
    """The position of each of `count` tokens, from an input that holds either all of them or only the first."""
    given, wanted = op("Shape", positions, start=-1), shape_tensor(count)
    # Where it holds all of them, these tensors are empty, and a device launches nothing for them.
    steps = build.typed(op("Range", 1, op("Squeeze", op("Add", op("Sub", wanted, given), 1)), 1), INT64, None)
    last = op("Slice", positions, op("Sub", given, 1), op("Sub", wanted, 1), [-1])
    counted = op("Concat", positions, op("Add", last, build.cast(steps, dtype(positions))), axis=-1)
    # This fails on more positions than tokens.
    shape = shape_tensor(*[0] * (len(declared_shape(positions)) - 1), count)
    return build.typed(op("Reshape", counted, shape), dtype(positions), declared_shape(positions))
