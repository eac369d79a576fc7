"""Follow each state forward to the attention that reads it: the key meets the query, the value meets the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import EXPORT_AGAIN, refusal, unless_constant
from onnx_cachefix.graph.nodes import describe, kind, operand, operands, read_by, subgraphs, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.values import dims, is_static, size
from onnx_cachefix.operators.expansions import lower_einsums
from onnx_cachefix.operators.table import REDUCTIONS, SCATTERS, expand_compounds
from onnx_cachefix.step.function import Dependence, Kind, State, Step
from onnx_cachefix.step.uses import Uses, is_attention

# Where these meet scores and a cache, the cache only shifts or masks the scores.
BIASES = ("Add", "Sub", "Where")


@dataclass(frozen=True)
class ScoreProduct:
    """The node that multiplies a query by keys."""

    node: ir.Node
    query: ir.Value
    keys: ir.Value


@dataclass(frozen=True, eq=False)
class Site:
    """The nodes of one attention layer: `mix` multiplies the weights that come of `product` by `values`."""

    product: ScoreProduct
    mix: ir.Node
    values: ir.Value
    # The states that the keys and the values come from, and any more that they need. Cross-attention has none.
    states: tuple[State, ...]


@dataclass
class Sites:
    """The attention layers in the order that they run, and the values that have an axis of slots."""

    layers: list[Site] = field(default_factory=list)
    cached: dict[ir.Value, frozenset[State]] = field(default_factory=dict)
    scores: dict[ir.Value, ScoreProduct] = field(default_factory=dict)

    def has_slots(self, value: ir.Value) -> bool:
        return value in self.cached or value in self.scores


def find_attention(step: Step) -> Sites:
    """Find the attention over the step's states. Spells out compound operators in place, so give it a copy."""
    expand_compounds(step.nodes(), step.opsets)
    sites = _trace(step)
    if any(kind(node) == "Einsum" for site in sites.layers for node in (site.product.node, site.mix)):
        lower_einsums(step.nodes(), step.opsets, sites.cached)
        sites = _trace(step)
    _refuse_unmatched(step, sites)
    return sites


def _trace(step: Step) -> Sites:
    dependence, sites = Dependence.of(step), Sites()
    written = {state.written: state for state in step.states_of(Kind.SLOTS)}
    for node in upstream(step.outputs):
        inputs = operands(node)
        caches = [value for value in inputs if value in sites.cached]
        scores = [value for value in inputs if value in sites.scores]
        fresh = [value for value in inputs if value in dependence.token and not sites.has_slots(value)]
        states = frozenset(state for value in caches for state in sites.cached[value])
        if node.outputs[0] in written:
            sites.cached[node.outputs[0]] = states | {written[node.outputs[0]]}
        elif scores and caches and kind(node) not in BIASES:
            sites.layers.append(_site(step, dependence, sites, sites.scores[scores[0]], node, caches[0]))
        elif scores:
            if not _drops_slots(node, scores[0]):
                sites.scores.update(dict.fromkeys(node.outputs, sites.scores[scores[0]]))
        elif is_attention(node) and fresh and set(node.inputs[1:3]) <= set(caches):
            product = ScoreProduct(node, fresh[0], operand(node, 1))
            sites.layers.append(_site(step, dependence, sites, product, node, operand(node, 2)))
        elif caches and fresh:
            sites.scores.update(dict.fromkeys(node.outputs, ScoreProduct(node, fresh[0], caches[0])))
        elif caches:
            sites.cached.update(dict.fromkeys(node.outputs, states))
    return sites


def _drops_slots(node: ir.Node, scores: ir.Value) -> bool:
    """Whether the node reduces scores to a summary. The sum that ends a product of a query with keys does not."""
    if kind(node) not in REDUCTIONS or not is_static(scores) or size(node.outputs[0]) == size(scores):
        return False
    return not (kind(node) == "ReduceSum" and kind(scores.producer()) == "Mul")


def _site(
    step: Step, dependence: Dependence, sites: Sites, product: ScoreProduct, mix: ir.Node, values: ir.Value
) -> Site:
    key, value = ([state for state in step.states if state in sites.cached[side]] for side in (product.keys, values))
    on_the_way = upstream([product.keys, values], {state.written for state in step.states})
    is_put_back = any(kind(node) in SCATTERS and node.outputs[0] in sites.cached for node in on_the_way)
    if not is_put_back and all(state.frozen is not None for state in (*key, *value)):
        return Site(product, mix, values, _keys_and_values_first(key, value))
    # In one buffer for several layers, the earlier layers' writes lie behind each side too.
    states = []
    for side, candidates in ((product.keys, key), (values, value)):
        found = next((each for each in reversed(candidates) if _reaches(each, side, step, dependence)), None)
        if found is None:
            raise refusal(f"The attention at {describe(mix)} reads cache slots that no write fills")
        states.append(found)
    return Site(product, mix, values, tuple(states))


def _keys_and_values_first(behind_keys: Sequence[State], behind_values: Sequence[State]) -> tuple[State, ...]:
    """The largest state behind each side, then the others, such as scales. A latent is behind both sides."""
    key = max(behind_keys, key=lambda state: size(state.past))
    others = [state for state in dict.fromkeys((*behind_values, *behind_keys)) if state is not key]
    value = max(others, key=lambda state: (state in behind_values, size(state.past)), default=key)
    return (key, value, *(state for state in others if state is not value))


def cone(
    outputs: Sequence[ir.Value], sources: Sequence[ir.Value], dependence: Dependence
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes between `sources` and `outputs`, and the other data that they read."""
    nodes = upstream(outputs, set(sources))
    inside = reached(nodes, sources)
    nodes = [node for node in nodes if node.outputs[0] in inside]
    read = (value for value in read_by(nodes) if value not in inside)
    return nodes, list(dict.fromkeys(value for value in read if dependence.is_data(value) or value in dependence.state))


def _reaches(state: State, side: ir.Value, step: Step, dependence: Dependence) -> bool:
    """Whether `side` holds what the state's write stores.

    In one buffer for all layers every earlier write is upstream, so only running it shows whose data is read.
    """
    pasts = {each.past: each.blank() for each in step.states}
    _, others = cone([side], [state.update], dependence)
    region = step.region([side], state.update, *others)
    rest = [*(pasts.get(value, np.zeros(dims(value))) for value in others), *step.controls_at(0)]
    empty, filled = (region(np.full(dims(state.update), fill), *rest)[0] for fill in (0, 1))
    return not np.array_equal(empty, filled, equal_nan=True)


def _refuse_unmatched(step: Step, sites: Sites) -> None:
    """Each state must be the keys or the values of a layer, and each attention over slots must have its states."""
    nodes, dependence = step.nodes(), Dependence.of(step)
    for node in nodes:
        for inner in (inner for graph in subgraphs(node) for inner in graph.all_nodes()):
            if inner.op_type in ("Softmax", "Attention", *SCATTERS):
                raise refusal(f"{describe(node)} may hide a cache in a subgraph, at {describe(inner)}")
    uses = Uses.of(step)
    for node in uses.attentions:
        is_cached = any(map(sites.has_slots, operands(node)))
        if is_cached or not dependence.token.issuperset(uses.keys_of(node)):
            continue
        # An encoder attends to the tokens of the call, and to nothing else.
        if sites.layers or (
            is_static(node.outputs[0]) and kind(node) == "Softmax" and dims(node.outputs[0])[-1] > step.count
        ):
            raise refusal(f"The attention at {describe(node)} reads cache slots, but is matched to no write")
    read = {state for site in sites.layers for state in site.states}
    # An encoder may scatter its tokens into zeros too, but no query ever meets them.
    is_attended = bool(sites.layers) or any(kind(value.producer()) == "Softmax" for value in sites.scores)
    for state in step.states_of(Kind.SLOTS):
        if is_attended and state not in read:
            raise refusal(
                f"{describe(state.write)} writes a frozen buffer that is neither the keys nor the values of a layer",
                unless_constant(state.frozen.name) if state.frozen else EXPORT_AGAIN,
            )
