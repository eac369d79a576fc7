"""Find the histories and the recurrent states that an export takes beside its buffers."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnx_cachefix.frontends.paired.pairs import find_pasts, find_recurrences, history
from onnx_cachefix.graph.nodes import attribute, kind, operands
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.operators.table import PRODUCTS
from onnx_cachefix.step.function import State
from onnx_cachefix.step.uses import Uses, is_attention

HISTORY_RANK = 3


def pairs_beside(
    model: Model, uses: Uses, pairs: Mapping[ir.Value, ir.Value], named: Collection[str]
) -> dict[ir.Value, ir.Value]:
    """Return each input that is such a state, with its next value. Of `pairs`, some must be attention's buffers."""
    own = _attention_inputs(uses)
    if own.isdisjoint(pairs):
        return {}
    inputs = [each for each in model.inputs if each not in own and each.name not in {*named, *model.defaults}]
    found = {past: state.next for past, state in _histories(model).items() if past in inputs}
    taken = {*found.values(), *(present for past, present in pairs.items() if past in own)}
    outputs = [each for each in model.outputs[1:] if each not in taken]
    recurrences = find_recurrences([each for each in inputs if each not in found], outputs, uses)
    return found | {state.past: state.next for state in recurrences}


def states_named(names: Mapping[str, str], model: Model) -> tuple[State, ...]:
    """Return the states, given the name of each one's input and that of its output."""
    histories = _histories(model) if names else {}
    inputs, outputs = ({value.name: value for value in side} for side in (model.inputs, model.outputs))
    return tuple(histories.get(inputs[x]) or State.fed_back(inputs[x], outputs[y]) for x, y in names.items())


def _attention_inputs(uses: Uses) -> set[ir.Value]:
    """The inputs that reach some attention's result and not its queries. Other state reaches both, or neither."""
    found = set[ir.Value]()
    for node in uses.attentions:
        weights = reached(uses.nodes, node.outputs, lambda each: kind(each) not in (*PRODUCTS, "Shape"))
        products = (each for each in uses.nodes if kind(each) in PRODUCTS and not weights.isdisjoint(operands(each)))
        mix = node if is_attention(node) else next(products, node)
        found |= uses.sources(mix.outputs[0]) - uses.sources(uses.keys_of(node)[1])
    return found


def _histories(model: Model) -> dict[ir.Value, State]:
    """Those that lie as a convolution reads them. In another layout a history is stepped as a recurrence."""
    uses = Uses(model.inputs, model.outputs)
    return {
        past.value: state
        for past in find_pasts(model, must_be_attended=False)
        if len(shape := declared_shape(past.value)) == HISTORY_RANK and isinstance(shape[-1], int)
        if attribute(past.join, "axis") in (-1, HISTORY_RANK - 1) and (state := history(past, uses))
    }
