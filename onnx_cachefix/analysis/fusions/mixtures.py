"""Find what has the shape of a mixture: a choice of k, and two layers of products that it selects among.

The stacks may be gathered, or all experts computed and masked, from stacks or from a matrix for each.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_cachefix.graph.nodes import kind, made_by, operand, operands, optional, read_by, upstream
from onnx_cachefix.graph.paths import before_reshapes, behind, is_reshape, readers
from onnx_cachefix.graph.tensors import FLOAT, HALF
from onnx_cachefix.graph.values import dims, is_static, size
from onnx_cachefix.operators.table import CHOICES, VIEWS
from onnx_cachefix.step.ops.op import op_of

Readers = Mapping[ir.Value, Sequence[ir.Node]]


@dataclass(frozen=True)
class Weighted:
    """A product of `data` with a stored matrix, or with those of a stack."""

    result: ir.Value
    data: ir.Value
    weights: ir.Value
    bias: ir.Value | None


@dataclass(frozen=True)
class Candidate:
    x: ir.Value
    chosen: ir.Value
    result: ir.Value
    # How many experts there are to choose among.
    count: int
    # The first products and then the last: once for stacks, and otherwise once for each expert.
    chains: Sequence[tuple[Weighted, ...]]


def find_candidates(nodes: Sequence[ir.Node]) -> Iterator[Candidate]:
    choices = [(index, node) for index, node in enumerate(nodes) if kind(node) in CHOICES]
    if not choices:
        return
    reading = readers(nodes)
    products = {found.result: found for node in nodes if (found := _as_weighted(node, reading))}
    for index, choice in choices:
        if not all(map(is_static, (operand(choice, 0), choice.outputs[-1]))):
            continue
        # The router's products come before the choice, and no expert's does.
        before = set(made_by(upstream(choice.outputs)))
        for result in _bottlenecks(choice, nodes[index + 1 :], reading):
            lasts = _nearest(result, products, before)
            chains = [(*_nearest(last.data, products, before), last) for last in lasts]
            if candidate := _as_candidate(choice, result, chains):
                yield candidate
                break


def _as_candidate(choice: ir.Node, result: ir.Value, chains: Sequence[tuple[Weighted, ...]]) -> Candidate | None:
    is_stacked = len(chains) == 1 and len(dims(chains[0][-1].weights)) == 3
    if not (is_stacked or len(chains) > 1) or not is_static(result):
        return None
    sources = {_before_copies(first.data, size(result)) for chain in chains for first in chain[:-1]}
    if len(sources) != 1 or size(x := sources.pop()) != size(result):
        return None
    # Each product's own width, lest the results of all experts be taken for their sum.
    if any(size(result) not in dims(each.weights)[-2:] for chain in chains for each in chain):
        return None
    return Candidate(x, choice.outputs[-1], result, size(operand(choice, 0)), chains)


def _bottlenecks(choice: ir.Node, later: Sequence[ir.Node], reading: Readers) -> Iterator[ir.Value]:
    """Yield each value through which alone the choice reaches what follows, up to the next choice or mixer."""
    waiting = {value: set(reading[value]) for value in choice.outputs if reading[value]}
    for node in later:
        if not (read := waiting.keys() & operands(node)):
            continue
        if op_of(node) or kind(node) in CHOICES:
            return
        for value in read:
            waiting[value].remove(node)
            if not waiting[value]:
                del waiting[value]
        waiting |= {value: set(reading[value]) for value in node.outputs if reading[value]}
        if len(waiting) == 1:
            yield from waiting


def _nearest(value: ir.Value, products: Mapping[ir.Value, Weighted], ignored: set[ir.Value]) -> list[Weighted]:
    """Return the products that reach `value` through no other."""
    read = (*read_by(upstream([value], products)), value)
    return [products[each] for each in read if each in products and each not in ignored]


def _before_copies(value: ir.Value, width: int) -> ir.Value:
    """Return the vector that `value` repeats for several experts."""
    value, copying = before_reshapes(value), {*VIEWS, "GatherND"}
    while size(value) > width and (node := value.producer()) and kind(node) in copying and is_static(operand(node, 0)):
        value = before_reshapes(operand(node, 0))
    return value


def _stored(value: ir.Value | None) -> ir.Value | None:
    """Return the float constant that `value` takes its elements from."""
    value = value and behind(value, lambda node: kind(node) in {*VIEWS, "GatherND", "Cast"})[-1]
    return value if value is not None and value.const_value is not None and value.dtype in (FLOAT, *HALF) else None


def _as_weighted(node: ir.Node, reading: Readers) -> Weighted | None:
    if kind(node) not in ("MatMul", "Gemm", "Einsum") or len(sides := operands(node)[:2]) != 2:
        return None
    if not all(map(is_static, (*sides, node.outputs[0]))):
        return None
    for data, other in (sides, reversed(sides)):
        if (weights := _stored(other)) and len(dims(weights)) in (2, 3) and not _stored(data):
            bias = _stored(optional(node, 2)) or _added_to(node.outputs[0], reading)
            return Weighted(node.outputs[0], data, weights, bias)
    return None


def _added_to(value: ir.Value, reading: Readers) -> ir.Value | None:
    """Return the stored vectors that are added to a product's result before anything else reads it."""
    while len(reading[value]) == 1 and is_reshape(node := reading[value][0]):
        value = node.outputs[0]
    if len(reading[value]) != 1 or kind(node := reading[value][0]) != "Add":
        return None
    return next((found for found in map(_stored, node.inputs) if found and size(found) > 1), None)
