"""Find the inputs that are extended by a Concat and come back as outputs."""

from dataclasses import dataclass

import onnx_ir as ir

from onnx_cachefix.files.read import Model
from onnx_cachefix.graph.nodes import attribute, kind, optional, upstream
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import constant, declared_shape
from onnx_cachefix.operators.table import MOVES
from onnx_cachefix.step.uses import Uses


@dataclass(frozen=True)
class Past:
    value: ir.Value
    present: ir.Value
    # The axis of its tokens, or None if no size of it is free.
    axis: int | None
    # A node that drops the oldest tokens from the present.
    cut: ir.Node | None


def find_pasts(model: Model) -> list[Past]:
    """The pasts that attention reads, in the order of the inputs."""
    uses = Uses(model.inputs, model.outputs)
    attended = {value for node in uses.attentions for value in uses.sources(uses.keys_of(node)[0])}
    candidates = {value for value in model.inputs if value.dtype in FLOATS and len(value.shape or ()) > 2}
    # For each value that is only moved from a candidate: which, by which Concat it was extended, and where it was cut.
    moved: dict[ir.Value, tuple[ir.Value, ir.Node | None, ir.Node | None]] = {v: (v, None, None) for v in candidates}
    for node in upstream(model.outputs):
        source = optional(node, 0) if kind(node) in MOVES else None
        if source is not None and source in moved:
            value, join, cut = moved[source]
            join = join or (node if kind(node) == "Concat" else None)
            drops = kind(node) == "Slice" and ((starts := constant(optional(node, 1))) is None or starts.any())
            moved.update(dict.fromkeys(node.outputs, (value, join, cut or (node if join and drops else None))))
    found = {
        value: Past(value, output, _axis(value, join), cut)
        for output, (value, join, cut) in ((each, moved[each]) for each in model.outputs if each in moved)
        if join is not None
    }
    return [] if attended.isdisjoint(found) else [found[value] for value in model.inputs if value in found]


def _axis(past: ir.Value, join: ir.Node) -> int | None:
    free = [axis for axis, dim in enumerate(declared_shape(past)) if not isinstance(dim, int)]
    if join.inputs[0] is past:
        return axis if (axis := attribute(join, "axis") % len(declared_shape(past))) in free else None
    return max(free, default=0) or None
