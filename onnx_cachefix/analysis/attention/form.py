"""Check that a layer has the form of a record, so that cutting it out deletes nothing that the record does not hold.

Running a layer shows what it does at some positions. That it does the same at all others follows from its form: the
position reaches it only through its writes, and through what is added to or hides its scores.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_cachefix.analysis.attention.find import Site, cone
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands
from onnx_cachefix.graph.paths import largest_constant, reached
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOATS, uniform_value
from onnx_cachefix.graph.values import dims, is_blank, is_static, require_static, size
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import ELEMENTWISE, MOVES, SCATTERS, VIEWS
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.moves import unexplained_change
from onnx_cachefix.step.ops.attention import HIDDEN

# From the products to the Softmax. A Concat adds sinks, and a ReduceMax keeps the exponentials small.
ON_SCORES = MOVES | {"Add", "Sub", "Mul", "Div", "Where", "Tanh", "Max", "Clip", "ReduceMax"}
# From the Softmax to the values. An exporter replaces the NaN of a row that sees nothing.
ON_WEIGHTS = MOVES | {"IsNaN", "Where", "Mul", "Div"}


def softmax_of(site: Site, dependence: Dependence) -> ir.Node:
    """The layer's one Softmax. Raises `Unsupported` unless the layer is two MatMuls around it, in a record's form."""
    product = site.product
    for node, cache in ((product.node, product.keys), (site.mix, site.values)):
        require_static(node, [*operands(node), *node.outputs])
        if kind(node) != "MatMul" or node.inputs[1] is not cache or min(len(dims(v)) for v in operands(node)) < 2:
            raise Unsupported(node, "is attention in a form other than a MatMul with the cache on its right")
    rows = {size(value) // dims(value)[-1] for value in (product.query, *product.node.outputs, *site.mix.outputs)}
    if len(rows) != 1 or dims(product.keys)[-1] != dims(site.values)[-2]:
        raise Unsupported(site.mix, "does not give one output for each head of the query")
    between, _ = cone([operand(site.mix, 0)], product.node.outputs, dependence)
    softmaxes = [node for node in between if kind(node) == "Softmax"]
    if len(softmaxes) != 1:
        raise Unsupported(site.mix, "does not follow exactly one Softmax")
    softmax = softmaxes[0]
    require_static(softmax, softmax.outputs)
    if attribute(softmax, "axis", -1) not in (-1, len(dims(softmax.outputs[0])) - 1):
        raise Unsupported(softmax, "does not run over its last axis")
    weights = reached(between, [softmax.outputs[0]])
    _check_scores([node for node in between if node.outputs[0] not in weights], product.node.outputs[0], dependence)
    on_weights = [node for node in between if node.outputs[0] in weights and node is not softmax]
    _check_alike(on_weights, ON_WEIGHTS, weights, dependence)
    return softmax


def require_plain_writes(site: Site, step: Step, dependence: Dependence) -> None:
    """Raise `Unsupported` if more happens to the layer's old slots than a record's write does."""
    for state in site.states:
        write = state.next.producer()
        assert write is not None
        if node := unexplained_change(state.next, [state.past], write, state.update, step, dependence):
            raise Unsupported(node, "changes what a cache holds from earlier calls")


def works_on_slots(site: Site, step: Step, dependence: Dependence) -> bool:
    """Whether more happens to the keys or the values between their writes and their products than a constant factor."""
    written = [state.written for state in site.states]
    nodes, _ = cone([site.product.keys, site.values], written, dependence)
    allowed = MOVES - {"Concat"} | {"Mul", "Div", "Add"}
    inside = reached(nodes, written)
    # In one buffer for all layers, the later writes lie on the way.
    shared = [state for state in step.states if state.frozen is None]
    writing = {state.write for state in shared} | {reader for state in shared for reader, _ in state.past.uses()}
    writing |= prefix_joins(site, dependence).keys()
    others = (node for node in nodes if node not in writing and not _puts_back(node, inside, dependence))
    own = [node for node in others if not _adds_nothing(node, inside, step, dependence)]
    try:
        _check_alike(own, allowed, inside, dependence)
    except Unsupported:
        return True
    return len(written) > 2 or any(value.dtype not in FLOATS for value in written)


def _puts_back(node: ir.Node, inside: set[ir.Value], dependence: Dependence) -> bool:
    """Whether the node puts a written cache into a larger buffer, at a fixed place."""
    if kind(node) not in ("ScatterElements", "ScatterND") or attribute(node, "reduction", "none") != "none":
        return False
    return not dependence.varies(operand(node, 1)) and not inside.isdisjoint(operands(node))


def _check_scores(nodes: Sequence[ir.Node], products: ir.Value, dependence: Dependence) -> None:
    inside = reached(nodes, [products])
    shifted: set[ir.Value] = set()
    for node in nodes:
        name, sides = kind(node), [value for value in operands(node) if value not in inside]
        if name not in ON_SCORES:
            raise Unsupported(node, "changes the scores in a way that is no scale, soft cap, bias or mask")
        is_shifted = not shifted.isdisjoint(operands(node))
        if name == "Tanh" and is_shifted:
            raise Unsupported(node, "caps the scores after a bias or a mask")
        if name in ("Add", "Sub", "Where") and not all(_is_alike(value, dependence) for value in sides):
            is_shifted = True
        elif name not in ("Add", "Sub", "Where", "Concat"):
            _check_alike([node], ON_SCORES, inside, dependence)
        if name == "Where" and (node.inputs[0] in inside or len(sides) < 2 or not _hides(sides[1], dependence)):
            raise Unsupported(node, "chooses among scores in a way that is no mask")
        if any(value in dependence.token or value in dependence.state for value in sides):
            raise Unsupported(node, "shifts the scores by other data than the query and the keys")
        if is_shifted:
            shifted.update(node.outputs)


def _hides(filler: ir.Value, dependence: Dependence) -> bool:
    """Whether a value is one number, so low that a slot with that score has no weight."""
    tensor = largest_constant(before_views(filler)).const_value
    return _is_alike(filler, dependence) and tensor is not None and (uniform_value(tensor) or 0) < -HIDDEN


def _check_alike(
    nodes: Sequence[ir.Node], allowed: frozenset[str], inside: set[ir.Value], dependence: Dependence
) -> None:
    """The nodes must treat every slot alike, at every position."""
    for node in nodes:
        if kind(node) not in allowed:
            raise Unsupported(node, "does work inside attention that no record holds")
        for value in (value for value in operands(node) if value not in inside):
            is_needed_alike = dependence.varies(value) or kind(node) in ELEMENTWISE
            if is_needed_alike and not _is_alike(value, dependence):
                raise Unsupported(node, "makes attention depend on the position or the slot, beyond a bias or a mask")


def _is_alike(value: ir.Value, dependence: Dependence) -> bool:
    """Whether a value is one constant number, repeated or not."""
    node = value.producer()
    if dependence.varies(value):
        return False
    if size(value) == 1 or kind(node) == "ConstantOfShape":
        return True
    if node is None:
        return is_blank(value)
    if kind(node) in VIEWS:
        return _is_alike(operand(node, 0), dependence)
    return kind(node) in ELEMENTWISE and all(_is_alike(each, dependence) for each in operands(node))


def _adds_nothing(node: ir.Node, inside: set[ir.Value], step: Step, dependence: Dependence) -> bool:
    """Whether the node adds a blank buffer in which the position has cleared a slot, as `index_fill_` leaves it."""
    cleared = next((value.producer() for value in operands(node) if value not in inside), None)
    if kind(node) != "Add" or cleared is None or kind(cleared) not in SCATTERS:
        return False
    parts = operands(cleared)[::2]
    if not all(_is_alike(part, dependence) for part in parts):
        return False
    return not any(array.any() for array in Region([], parts, step.opsets)())


def prefix_joins(site: Site, dependence: Dependence) -> dict[ir.Node, int]:
    """Return the nodes that put constant slots before the keys and before the values, each with how many."""
    written, joins = [state.written for state in site.states], {}
    for side in (site.product.keys, site.values):
        for node in cone([side], written, dependence)[0]:
            if kind(node) == "Concat" and len(node.inputs) == 2 and all(map(is_static, (site.values, *operands(node)))):
                (first, _), axis = operands(node), attribute(node, "axis")
                if not dependence.varies(first) and dims(node.outputs[0])[axis] == dims(site.values)[-2]:
                    joins[node] = dims(first)[axis]
    return joins if len(joins) == 2 and len(set(joins.values())) == 1 else {}


def prefix_length(site: Site, dependence: Dependence) -> int:
    return max(prefix_joins(site, dependence).values(), default=0)
