"""Find where the tokens lie in a node's result, or that the node lets them meet outside attention."""

from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.frontends.whole.axes import COMBINED, SUMMED, is_known, terms
from onnx_cachefix.frontends.whole.flow import Flow, ScoreStage
from onnx_cachefix.frontends.whole.picks import ALL, Index, Pick, Picks, along, in_order, reshaped
from onnx_cachefix.frontends.whole.reader import MIXES
from onnx_cachefix.graph.nodes import RESHAPES, Unsupported, kind, operand, operands
from onnx_cachefix.graph.values import constant, dims

# These may change how many elements an axis of tokens has.
RESIZING = ("Slice", "Pad", "Concat", "Conv")


def follow(node: ir.Node, flow: Flow) -> Picks:
    """The picks of the node's result, and of a product's sum. Where two axes of tokens meet, the later is slots."""
    if not any(flow.picks.get(value) for value in operands(node)):
        return ALL
    if kind(node) in RESHAPES:
        return reshaped(node, flow.picks.get(operand(node, 0), ALL), operand(node, 0), node.outputs[0])
    if not is_known(node):
        raise Unsupported(node, "is not known to treat each token by itself")
    found: dict[tuple[int, int], Pick] = {}
    for value, term in ((value, term) for value, term in zip(node.inputs, terms(node), strict=True) if value):
        for pick in in_order(flow.picks.get(value, ALL)):
            moved = _moved(node, value, pick, term[pick.axis], flow)
            if found.setdefault((moved.axis, moved.inner), moved).extent != moved.extent:
                raise Unsupported(node, MIXES)
    picks = in_order(frozenset(found.values()))
    queries = [pick for pick in picks if flow.is_query(pick)]
    if len(queries) == len(picks) == 2 and kind(node) in ("MatMul", "Einsum"):
        picks[-1] = replace(picks[-1], index=Index(flow.numbers.slots))
        is_sound = all(pick.extent == flow.study.length for pick in picks)
    else:
        is_sound = len(queries) < 2 and all(pick.axis >= 0 or _is_weighted(node, pick.axis, flow) for pick in picks)
    if not is_sound:
        raise Unsupported(node, MIXES)
    return frozenset(picks)


def _moved(node: ir.Node, value: ir.Value, pick: Pick, axis: int, flow: Flow) -> Pick:
    """An input's pick on the result's `axis`."""
    result = node.outputs[0]
    if axis == COMBINED and kind(node) in ("Gather", "GatherND") and value is node.inputs[0]:
        return _own_rows(node, pick)
    if axis == COMBINED and kind(node) == "ScatterND" and len(dims(value)) == len(dims(result)):
        axis = pick.axis  # its rule checks that
    if axis <= SUMMED:
        return replace(pick, axis=axis, index=Index(flow.numbers.slots))
    if axis != COMBINED and dims(result)[axis] == dims(value)[pick.axis]:
        return replace(pick, axis=axis)
    if axis == COMBINED or kind(node) not in RESIZING or not pick.is_whole_axis_of(value):
        raise Unsupported(node, MIXES)
    if not flow.is_query(pick):
        raise Unsupported(node, "changes which tokens attention reads")
    return along(result, axis, pick.index)


def _own_rows(node: ir.Node, pick: Pick) -> Pick:
    """The pick after a read along the tokens, if each repeats its own row, as experts are fed with [0, 0, 1, 1]."""
    indices, result = constant(node.inputs[1]), node.outputs[0]
    axes = [] if indices is None else [a for a in terms(node)[1] if a >= 0 and dims(result)[a] % pick.extent == 0]
    if not axes or pick.inner > 1:
        raise Unsupported(node, MIXES)
    return replace(pick, axis=axes[0], inner=dims(result)[axes[0]] // pick.extent)


def _is_weighted(node: ir.Node, summed: int, flow: Flow) -> bool:
    """Whether a product's sum over the tokens takes its weights from a Softmax over the slots."""
    return any(
        flow.stages.get(value) is ScoreStage.WEIGHTS and (slots := flow.slots_in(value)) and term[slots.axis] == summed
        for value, term in zip(operands(node), terms(node), strict=False)
    )
