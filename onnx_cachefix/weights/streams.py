"""Bring a large residual stream into float16's range by a power of two, which the norms that read it do not see.

The weights that write to the stream take the factor, and each norm's epsilon takes its square.
"""

import math
import statistics
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import attribute, kind, operand, operands, optional
from onnx_cachefix.graph.paths import behind, readers
from onnx_cachefix.graph.tensors import FLOATS, Derived, blocks, shape_of
from onnx_cachefix.graph.values import dims, dtype, is_static
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import VIEWS
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.op import op_of, placed
from onnx_cachefix.step.ops.tokenwise import RmsNorm
from onnx_cachefix.weights import ranges
from onnx_cachefix.weights.layout import is_lookup, products_in
from onnx_cachefix.weights.ranges import Ranges

# A stream is halved at most this often, or its writers' weights would lose bits among the subnormal numbers.
MOST_HALVINGS = 6
# Halvings beyond those that the measured texts need, where there is room for them.
SPARE_HALVINGS = 2
# Below this root mean square the stream itself would lose bits.
QUIETEST = 2.0**-10
LINEAR = (VIEWS - {"Gather"}) | {"Add", "Sub", "Cast"}


@dataclass
class _Stream:
    """Values that can all be scaled together."""

    values: set[ir.Value] = field(default_factory=set)
    norms: set[ir.Node] = field(default_factory=set)
    # Stored matrices that nothing else reads, but for a tied table's projection.
    matrices: set[ir.Value] = field(default_factory=set)
    # The inputs of nodes that must be scaled where they are read: small constants, and values from elsewhere.
    entries: set[tuple[ir.Node, int]] = field(default_factory=set)
    # The constants before such a projection, which take the inverse factor.
    exits: set[tuple[ir.Node, int]] = field(default_factory=set)


def scale_streams(step: Step, measured: Ranges) -> frozenset[str]:
    """Scale each stream that holds a large value, where that is possible. Returns the names that are still large."""
    walk, large, tried = _Walk(step), set(measured.large), set[ir.Value]()
    for value in (value for node in step.nodes() for value in node.outputs if value.name in measured.large):
        if value in tried:
            continue
        stream, is_closed = walk.stream_of(value)
        tried |= stream.values
        if is_closed and (halvings := _halvings(stream, measured)):
            large -= {each.name for each in stream.values}
            _scale(stream, 2.0**-halvings)
    return frozenset(large)


def mark_loud_norms(step: Step, measured: Ranges) -> None:
    """Mark each norm whose input's mean square may come near float16's limit."""
    for node, norm in placed(step, RmsNorm).items():
        if (level := measured.levels.get(str(before_views(operand(node, 0)).name))) is not None:
            replace(norm, needs_wide_sum=max(level.rms) ** 2 > ranges.NEAR_LIMIT).put_into(node)


class _Walk:
    def __init__(self, step: Step) -> None:
        nodes = step.nodes()
        self._reading, self._products = readers(nodes), {each.node: each for each in products_in(nodes)}
        self._ends = {*step.outputs, *(state.next for state in step.states)}

    def stream_of(self, start: ir.Value) -> tuple[_Stream, bool]:
        """Return all that must be scaled with `start`, and whether nothing but norms would notice."""
        stream, waiting, is_closed = _Stream(), [start], self._can_give(start.producer())
        while waiting and is_closed:
            if (value := waiting.pop()) in stream.values:
                continue
            stream.values.add(value)
            waiting += self._writers(value, stream)
            is_closed = value not in self._ends
            for node in self._reading[value]:
                if _is_norm(node) and value not in node.inputs[1:]:
                    stream.norms.add(node)
                elif _is_linear(node):
                    waiting += node.outputs
                else:
                    is_closed = False
        return stream, is_closed

    def _can_give(self, node: ir.Node | None) -> bool:
        """Whether the node can give a scaled result at no cost."""
        if node is None:
            return False
        return _is_linear(node) or _factor(node) is not None or self._owns_matrix(node) or bool(self._tied_exit(node))

    def _tied_exit(self, lookup: ir.Node) -> tuple[ir.Node, int] | None:
        """Return the constant that can undo a factor on the lookup's table, where one projection shares that."""
        table = lookup.inputs[0] if is_lookup(lookup) else None
        product = next((each for each in self._products.values() if each.weight is table), None)
        if product is None or len(self._reading[product.weight]) != 2:
            return None
        path = behind(product.source, lambda node: kind(node) in VIEWS)
        if any(
            len(self._reading[each]) > 1 or each in self._ends for each in {operand(product.node, 1), *path} - {table}
        ):
            return None
        before = path[-1].producer()
        return None if before is None or (index := _factor(before)) is None else (before, index)

    def _owns_matrix(self, node: ir.Node) -> bool:
        product = self._products.get(node)
        return product is not None and all(len(self._reading[each]) == 1 for each in (product.weight, operand(node, 1)))

    def _writers(self, value: ir.Value, stream: _Stream) -> list[ir.Value]:
        """Note how the value's node takes the factor, and return its operands that join the stream."""
        node = value.producer()
        assert node is not None
        if (index := _factor(node)) is not None:
            stream.entries.add((node, index))
            return []
        if self._owns_matrix(node):
            stream.matrices.add(self._products[node].weight)
            stream.entries.update([(node, 2)] if optional(node, 2) is not None else [])
            return []
        if tied := self._tied_exit(node):
            stream.matrices.add(operand(node, 0))
            stream.exits.add(tied)
            return []
        terms = {index: each for index, each in enumerate(node.inputs) if each and each.dtype in FLOATS}
        joining = {index for index, each in terms.items() if self._can_give(each.producer())}
        stream.entries.update((node, index) for index in terms.keys() - joining)
        return [terms[index] for index in joining]


def _is_linear(node: ir.Node) -> bool:
    return kind(node) in LINEAR and operand(node, 0).dtype in FLOATS and node.outputs[0].dtype in FLOATS


def _is_norm(node: ir.Node) -> bool:
    is_layer_norm = kind(node) == "LayerNormalization" and not any(value.uses() for value in node.outputs[1:])
    return is_layer_norm or isinstance(op_of(node), RmsNorm)


def _factor(node: ir.Node) -> int | None:
    """Return which input is a constant that the whole result is multiplied by, if one is."""
    places = [1] if isinstance(op_of(node), RmsNorm) else [0, 1] if kind(node) == "Mul" else []
    return next((index for index in places if operand(node, index).const_value is not None), None)


def _halvings(stream: _Stream, measured: Ranges) -> int:
    """Return how often to halve the stream, or 0 if its range is too wide for float16 at any scale."""

    def levels(values: set[ir.Value]) -> list[ranges.Level]:
        return [measured.levels[name] for each in values if (name := str(before_views(each).name)) in measured.levels]

    entering = {operand(node, index) for node, index in stream.entries}
    heard = levels({operand(node, 0) for node in stream.norms})
    is_too_large = any(level.peak > ranges.NEAR_LIMIT for level in levels(entering))
    if not heard or is_too_large or not all(map(is_static, entering)):
        return 0
    needed = math.ceil(math.log2(max(level.peak for level in levels(stream.values)) / ranges.NEAR_LIMIT))
    # The median, since a padding token's embedding may be zero.
    quietest = max(QUIETEST, min(statistics.median(level.rms) for level in heard))
    room = min(MOST_HALVINGS, math.floor(math.log2(quietest / QUIETEST)))
    for level in levels({node.outputs[0] for node, _ in stream.exits}):
        room = min(room, math.floor(math.log2(ranges.NEAR_LIMIT / max(level.peak, 1))))
    return min(room, needed + SPARE_HALVINGS) if needed <= room else 0


def _scale(stream: _Stream, factor: float) -> None:
    for matrix in stream.matrices:
        assert matrix.const_value is not None
        matrix.const_value = _times(matrix.const_value, factor)
    for places, own in ((stream.entries, factor), (stream.exits, 1 / factor)):
        for node, index in places:
            node.replace_input_with(index, _scaled(operands(node)[index], own))
    for node in stream.norms:
        if isinstance(norm := op_of(node), RmsNorm):
            replace(norm, epsilon=norm.epsilon * factor**2, needs_wide_sum=True).put_into(node)
        else:
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", attribute(node, "epsilon", 1e-5) * factor**2)


def _scaled(value: ir.Value, factor: float) -> ir.Value:
    if value.const_value is not None:
        return build.literal(_times(value.const_value, factor).numpy(), dtype(value))
    return build.typed(build.op("Mul", value, build.number(factor, dtype(value))), dtype(value), dims(value))


def _times(tensor: ir.TensorProtocol, factor: float) -> Derived:
    element = tensor.dtype
    return Derived(
        lambda: ((block.astype(np.float32) * factor).astype(element.numpy()) for block in blocks(tensor)),
        element,
        shape_of(tensor),
    )
