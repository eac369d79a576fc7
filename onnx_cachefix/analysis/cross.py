"""Cross-attention: a query for each token meets keys and values that come from the context alone, at any length."""

from collections.abc import Hashable
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from onnx_cachefix.analysis.attention.find import ScoreProduct, Site
from onnx_cachefix.analysis.attention.form import softmax_of
from onnx_cachefix.analysis.attention.measure import slope_and_cap
from onnx_cachefix.analysis.attention.probe import before_scaling
from onnx_cachefix.analysis.attention.spellings import mask_instead_of_slicing
from onnx_cachefix.graph.nodes import Unsupported, kind, operand, operands, read_by, subgraphs, upstream
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.shapes import attributes_key
from onnx_cachefix.graph.tensors import Array, raw_bytes
from onnx_cachefix.graph.values import dims, size
from onnx_cachefix.operators.expansions import lower_einsums
from onnx_cachefix.operators.table import expand_compounds
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.inputs import Input, Role
from onnx_cachefix.step.ops.attention import Attention, CrossAttend, Visibility
from onnx_cachefix.step.ops.op import placed
from onnx_cachefix.step.shrink import shrink_context

TOLERANCE = 2e-3


def cut_cross_attention(step: Step) -> None:
    """Put an Op where each cross-attention layer is, in place, once its record is confirmed."""
    if not step.with_roles([Role.CONTEXT]):
        return
    lower_einsums(step.nodes(), step.opsets, Dependence.of(step).context)
    dependence = Dependence.of(step)
    known: dict[bytes, Attention] = {}
    for site in _sites(step, dependence):
        softmax_of(site, dependence)
        data = [before_scaling(site.product.query), before_scaling(site.product.keys), site.values]
        CrossAttend(_measure(site, data, step, dependence, known)).substitute(site.mix.outputs, *data)


def attended_inputs(step: Step) -> list[ir.Value]:
    """The inputs that the keys and the values of cross-attention come from."""
    layers = placed(step, CrossAttend)
    if not layers:
        return []
    sides = [value for layer in layers for value in operands(layer)[1:]]
    behind = {*sides, *read_by(upstream(sides))}
    masks = {each.value for each in step.with_roles([Role.CONTEXT_MASK])}
    for node in step.nodes():
        if not masks.isdisjoint(operands(node)):
            raise Unsupported(node, "reads the context's mask outside cross-attention")
    return [each.value for each in step.with_roles([Role.CONTEXT]) if each.value in behind and each.rank > 2]


def _sites(step: Step, dependence: Dependence) -> list[Site]:
    sites = []
    scores: dict[ir.Value, ScoreProduct] = {}
    for node in step.nodes():
        if kind(node) == "MatMul" and node.inputs[0] in dependence.token and node.inputs[1] in dependence.context:
            left, right = operands(node)
            if left in scores:
                sites.append(Site(scores[left], node, right, ()))
            else:
                scores[node.outputs[0]] = ScoreProduct(node, left, right)
        elif kind(node) != "MatMul" and (found := [scores[value] for value in operands(node) if value in scores]):
            scores.update(dict.fromkeys(node.outputs, found[0]))
    return sites


def _measure(
    site: Site, data: list[ir.Value], step: Step, dependence: Dependence, known: dict[bytes, Attention]
) -> Attention:
    output = site.mix.outputs[0]
    masks = step.with_roles([Role.CONTEXT_MASK])
    nodes = upstream([output], set(data))
    read = {value for value in read_by(nodes) if value.producer() is None and value.const_value is None}
    masks = [each for each in masks if each.value in read]
    if read - {*data, *(each.value for each in masks)}:
        raise Unsupported(site.mix, "attends to the context in a way that depends on more than its query and a mask")
    results = [output, site.product.node.outputs[0], operand(_softmax(nodes), 0)]
    region = Region([*data, *(each.value for each in masks)], results, step.opsets)
    if region.fingerprint not in known:
        known[region.fingerprint] = _confirmed(site, data, masks, region, step)
    return known[region.fingerprint]


def _softmax(nodes: list[ir.Node]) -> ir.Node:
    return next(node for node in nodes if kind(node) == "Softmax")


def _confirmed(site: Site, data: list[ir.Value], masks: list[Input], region: Region, step: Step) -> Attention:
    """The record, if the layer computes its formula on [rows, heads, tokens, dim] in that order."""
    rng = np.random.default_rng(0)
    (key_dim, length), value_dim = dims(data[1])[-2:], dims(data[2])[-1]
    heads, kv_heads = (
        size(data[0]) // (step.rows * step.count * key_dim),
        size(data[1]) // (step.rows * length * key_dim),
    )
    odd = Unsupported(site.mix, "does not compute plain attention over the context")
    if not heads or not kv_heads or heads % kv_heads or size(data[2]) != step.rows * kv_heads * length * value_dim:
        raise odd
    seen = (rng.random((step.rows, length)) < 0.7) | (np.arange(length) == 0) | (not masks)
    given = [_as_mask(each, seen) for each in masks]
    ones = [np.ones(dims(value)) for value in data]

    def logit(product: float) -> float:
        return float(region(product / key_dim * ones[0], *ones[1:], *given)[2].flat[0])

    scale, softcap = slope_and_cap(logit, site.mix)
    visibility = Visibility(masks=tuple(each.name for each in masks))
    record = Attention(heads, kv_heads, key_dim, value_dim, float(np.float32(scale)), softcap, visibility)
    # Scores of a few units show the weights, and large ones a soft cap.
    for spread in (1, 30):
        query, keys, values = (rng.standard_normal(dims(value), np.float32) for value in data)
        query *= np.float32(spread / (scale * key_dim**0.5))
        found = region(query, keys, values, *given)[0].reshape(step.rows, heads, step.count, value_dim)
        query = query.reshape(step.rows, heads, step.count, key_dim)
        keys, values = (
            keys.reshape(step.rows, kv_heads, key_dim, length).swapaxes(2, 3),
            values.reshape(step.rows, kv_heads, length, value_dim),
        )
        for row, token in np.ndindex(step.rows, step.count):
            expected = record.apply(query[row, :, token], keys[row], values[row], 0, np.where(seen[row], 0, -1))
            if not np.abs(found[row, :, token] - expected).max() <= TOLERANCE:
                raise odd
    return record


def _as_mask(mask: Input, seen: Array) -> Array:
    shape = dims(mask.value)
    if set(shape[1:-1]) - {1} or shape[-1] != seen.shape[1]:
        raise Unsupported(None, f"the mask '{mask.name}' has more than one value for each element of the context")
    return mask.encode(seen[: shape[0]].reshape(shape))


# Account for what an export with a symbolic context does with the context's length. It is studied at one short length,
# where a cut after 512 elements is no cut and a division by the length is a constant. So it is also made for a long
# context, and both must come down to the same work on one element.


def account_for_context_length(short: Step, long: Step) -> None:
    """Raise `Unsupported` unless the length of the context matters to cross-attention alone."""
    steps = _for_one_element(short), _for_one_element(long)
    twins = {one.value: other.value for one, other in zip(*(step.inputs for step in steps), strict=True)}
    for one, other in zip_longest(*(step.nodes() for step in steps)):
        if one is None or other is None or not _is_same(one, other, twins):
            raise Unsupported(one or other, "depends on the context's length")
        twins.update(zip(one.outputs, other.outputs, strict=True))


def _for_one_element(step: Step) -> Step:
    step = step.copy()
    mask_instead_of_slicing(step)
    expand_compounds(step.nodes(), step.opsets)
    cut_cross_attention(step)
    attended = attended_inputs(step)
    return shrink_context(step, attended) if attended else step


def _is_same(one: ir.Node, other: ir.Node, twins: dict[ir.Value, ir.Value]) -> bool:
    return _operation(one) == _operation(other) and all(
        _holds_same(left, right, twins) for left, right in zip(operands(one), operands(other), strict=True)
    )


def _operation(node: ir.Node) -> Hashable:
    """What a node does with its operands. A subgraph is never folded, so the length can only reach it through them."""
    return kind(node), len(operands(node)), len(node.outputs), None if subgraphs(node) else attributes_key(node)


def _holds_same(left: ir.Value, right: ir.Value, twins: dict[ir.Value, ir.Value]) -> bool:
    if left.shape != right.shape:
        return False
    if left.const_value is None or right.const_value is None:
        # What has no twin and no producer is a state's past.
        return twins.setdefault(left, right) is right and left.const_value is right.const_value
    return left.const_value is right.const_value or raw_bytes(left.const_value) == raw_bytes(right.const_value)
