"""The inputs of the step for one token, and the parts of the export's inputs that they stand for."""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.whole.numbers import PositionAlgebra
from onnx_cachefix.frontends.whole.picks import Index, Picks, along, on_axis, picked_dims
from onnx_cachefix.frontends.whole.study import Study
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.graph.paths import leaves
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import dims, dtype, size
from onnx_cachefix.step.inputs import ADDED_INPUT, CACHE, MASK_ROLES, POSITION_ROLES, SEQUENCE, Input, Role


class Inputs:
    """`given` maps each input of the study to the step's, in which a text's axis is the token or the slots."""

    def __init__(self, study: Study, algebra: PositionAlgebra, own: list[Input]) -> None:
        self._study, self._algebra = study, algebra
        self.picks = {each.value: self._kept_part(each) for each in own}
        self.given = {
            each.value: Input(
                build.variable(dtype(each.value), picked_dims(each.value, self.picks[each.value]), each.name), each.role
            )
            for each in own
        }
        # The names of the inputs whose earlier positions a mask reads.
        self.counting: dict[str, None] = {}

    def _kept_part(self, given: Input) -> Picks:
        algebra, value = self._algebra, given.value
        axes = {given.axis(SEQUENCE): algebra.position, given.axis(CACHE): algebra.slots}
        if given.role is Role.UNUSED and given.rank and dims(value)[-1] == self._study.length:
            axes[given.rank - 1] = algebra.slots if given.rank > 1 else algebra.position
        return frozenset(
            along(value, axis, Index(base)) for axis, base in axes.items() if axis is not None and dims(value)[axis] > 1
        )

    def of_step(self) -> tuple[tuple[Input, ...], ir.Value]:
        """The step's inputs, with one for the slots if the export has none, and the token's position as int64 [1]."""
        inputs = list(self.given.values())
        slots = next((each for each in inputs if each.role in (Role.POSITIONS, Role.START)), None)
        if slots is None:
            slots = Input(build.variable(INT64, (1,), ADDED_INPUT), Role.POSITIONS)
            inputs.append(slots)
        return tuple(inputs), build.cast(build.reshape(slots.value, (1,)), INT64)

    def part(self, node: ir.Node, value: ir.Value, picks: Picks, *, in_mask: bool) -> ir.Value:
        """The picked part of an input, for the sake of `node`."""
        given, kept, algebra = self.given[value], self.picks[value], self._algebra
        if given.role in (Role.POSITIONS, Role.START) or (in_mask and given.role in POSITION_ROLES):
            return self._counted(value, picks)
        if picks == kept:
            return given.value
        if given.role in MASK_ROLES:
            slots = len(dims(value)) - 1
            pick = on_axis(picks, slots)
            looks_back = pick is not None and pick.index.base is algebra.position and pick.index.offset <= 0
            if picks - {pick} == kept - {on_axis(kept, slots)} and (in_mask or looks_back):
                if pick is None:
                    return given.value
                if pick.is_whole_axis_of(value):
                    return algebra.op("Gather", given.value, algebra.value_of(pick.index), axis=slots)
        raise Unsupported(node, f"depends on what '{given.name}' holds for other tokens")

    def _counted(self, value: ir.Value, picks: Picks) -> ir.Value:
        """Positions that are taken to be the slots."""
        given, algebra = self.given[value], self._algebra
        if given.role not in (Role.POSITIONS, Role.START):
            self.counting[given.name] = None
        pick, shape = on_axis(picks, len(dims(value)) - 1), picked_dims(value, picks)
        if pick is not None:
            places = algebra.value_of(pick.index)
        else:
            places = build.literal(np.arange(shape[-1])) if self.picks[value] else algebra.position
        places = build.cast(places, dtype(value))
        return build.reshape(places, shape) if size(places) == np.prod(shape) else algebra.op("Expand", places, shape)

    def decide_causality(self, scores: ir.Value) -> bool:
        """Whether the scores take a mask with a row for each token, which is honoured as it is given."""
        masks = {each.value for each in self.given.values() if each.role in (Role.BOOL_MASK, Role.ADDITIVE_MASK)}
        return bool(masks) and not masks.isdisjoint(leaves(scores))
