"""Turn what a step reads of a slot mask outside attention into positions that skip padding.

OPT numbers its tokens by the mask's running sum, and LFM2 clears the padding before its convolutions. Both follow from
two counts for each token, which without padding are just its position.
"""

from dataclasses import replace
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import RESHAPES, kind, operands, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import dims, dtype, is_static, size
from onnx_cachefix.operators.table import ELEMENTWISE
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.inputs import Input, Role
from onnx_cachefix.step.positions import landmarks

READS = ("Gather", "GatherElements", "ReduceSum")
ON_THE_WAY = ELEMENTWISE | RESHAPES | {"CumSum", "Expand", *READS}
MAX_POSITIONS = 64


class MaskRead(Enum):
    """What a node reads of a mask: its sum before the token's slot, its sum up to it, or that slot."""

    BEFORE = auto()
    UP_TO = auto()
    OWN = auto()


def count_names(mask: Input) -> tuple[str, str]:
    """The step's inputs for how many slots a mask shows before the token's own, and for one less than up to it."""
    return f"{mask.name}: shown before", f"{mask.name}: shown up to"


def count_instead_of_reading(step: Step) -> Step:
    """The step with inputs for the counts, if it needs them. Rewires the nodes in place."""
    shapes, dependence = Shapes(step.opsets), Dependence.of(step)
    for mask in step.with_roles([Role.SLOT_MASK]) if step.count == 1 else ():
        nodes = step.nodes()
        masked = reached(nodes, [mask.value]) & dependence.position
        reads = [node.outputs[0] for node in nodes if kind(node) in READS and operands(node)[0] in masked]
        found = {value: read for value in reads if (read := _what_is_read(value, mask, step))}
        if not found:
            continue
        before, up_to = inputs = [build.variable(INT64, (step.rows, 1), name) for name in count_names(mask)]
        total = shapes.op("Add", up_to, 1)
        numbers = {MaskRead.BEFORE: before, MaskRead.UP_TO: total, MaskRead.OWN: shapes.op("Sub", total, before)}
        for value, read in found.items():
            build.replace(value, build.cast(build.reshape(numbers[read], dims(value)), dtype(value)))
        step = replace(step, inputs=(*step.inputs, *(Input(value, Role.ROW_POSITIONS) for value in inputs)))
    return step


def _what_is_read(value: ir.Value, mask: Input, step: Step) -> MaskRead | None:
    nodes, length = upstream([value]), dims(mask.value)[1]
    is_plain = all(kind(node) in ON_THE_WAY for node in nodes) and max(landmarks(nodes), default=0) <= 1
    others = set(step.controls) - {mask.value, step.position}
    if not is_plain or not is_static(value) or size(value) != step.rows or value in reached(nodes, others):
        return None
    region, rng, fits = step.region([value]), np.random.default_rng(0), set(MaskRead)
    for position in range(0, length, -(-length // MAX_POSITIONS)):
        shown = rng.integers(2, size=dims(mask.value))
        controls = zip(step.controls, step.controls_at(position), strict=True)
        read = region(*(shown if control is mask.value else array for control, array in controls))[0].ravel()
        before, own = shown[:, :position].sum(axis=1), shown[:, position]
        wanted = {MaskRead.BEFORE: before, MaskRead.UP_TO: before + own, MaskRead.OWN: own}
        fits = {each for each in fits if np.array_equal(read, wanted[each])}
    return fits.pop() if len(fits) == 1 else None
