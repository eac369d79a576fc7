"""Run one attention layer of the source alone, with a memory and with chosen inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.fold import positions_from
from onnx_cachefix.graph.nodes import (
    Flow,
    Program,
    Unsupported,
    attribute,
    constant,
    describe,
    dims,
    is_static,
    kind,
    operand,
    operands,
    size,
    upstream,
)
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.mixers.attention.find import Site, cone
from onnx_cachefix.mixers.attention.state import by_name, make_feedable

# Eight times a cache of 128k positions with 8 heads of 128.
MAX_PROBED_ELEMENTS = 1 << 30


@dataclass(frozen=True)
class Step:
    output: Array
    query: Array
    keys: Array
    values: Array
    states: list[Array]


class Probe:
    """The layer from its query and its two writes to its output. It is a copy: the program may change afterwards."""

    def __init__(self, site: Site, program: Program, flow: Flow) -> None:
        self.site, self.program = site, program
        self.query = _before_scaling(site.query)
        self.writes = list(dict.fromkeys((site.key_write, site.value_write)))
        self.data = list(dict.fromkeys((self.query, site.key_write.update, site.value_write.update)))
        outputs = [site.mix.outputs[0], site.query, site.keys, site.values]
        _, self._foreign = cone(outputs, self.data, flow)
        inputs = [*self.data, program.position, *self._foreign]
        nodes = upstream(outputs, set(inputs))
        _check_size(nodes)
        copies = _clone_clamped(nodes, flow)
        outputs = [copies.get(value, value) for value in outputs]
        named = by_name(upstream(outputs, set(inputs)))
        pasts, presents = zip(*(make_feedable(write.state, named) for write in self.writes), strict=True)
        self.region = Region([*inputs, *pasts], [*outputs, *presents], program.opsets)

    def memory(self, rng: np.random.Generator | None = None) -> list[Array]:
        """What the layer remembers before its first call: zeros, or the noise of an earlier conversation."""

        def fill(blank: Array) -> Array:
            return blank if rng is None else blank + 3 * rng.standard_normal(blank.shape, np.float32)

        others = [np.zeros(dims(value), np.float32) for value in self._foreign]
        return [fill(blank) for blank in (*others, *(write.state.blank() for write in self.writes))]

    def step(self, data: Sequence[Array], start: int, memory: list[Array]) -> Step:
        """`data` holds an array for each value in `self.data`."""
        others, states = memory[: len(self._foreign)], memory[len(self._foreign) :]
        position = positions_from(start, self.program)
        output, query, keys, values, *states = self.region(*data, position, *others, *states)
        return Step(output, query, keys, values, [*others, *states])


class ScoreProbe:
    """From the query-key products and the position to the Softmax's input: scale, cap, bias and mask."""

    def __init__(self, site: Site, program: Program, flow: Flow) -> None:
        products = site.product.outputs[0]
        between, _ = cone([operand(site.mix, 0)], [products], flow)
        softmaxes = [node for node in between if kind(node) == "Softmax"]
        if len(softmaxes) != 1:
            raise Unsupported(site.mix, "does not follow exactly one Softmax")
        self.softmax, self.program, self.shape = softmaxes[0], program, dims(products)
        logits = _before_stabilising(operand(self.softmax, 0))
        if attribute(self.softmax, "axis", -1) not in (-1, len(dims(logits)) - 1):
            raise Unsupported(self.softmax, "does not run over its last axis")
        nodes = upstream([logits], {products})
        self.reads_table = any(_reads_table(node, flow) for node in nodes)
        self.slices_table = any(kind(node) == "Slice" and node.inputs[1] in flow.position for node in nodes)
        self.landmarks = _landmarks(nodes)
        result = _clone_clamped(nodes, flow).get(logits, logits)
        self.region = Region([products, program.position], [result], program.opsets)

    def __call__(self, products: Array, start: int) -> Array:
        (logits,) = self.region(products.reshape(self.shape), positions_from(start, self.program))
        return logits.reshape(-1, logits.shape[-1])


def _before_scaling(query: ir.Value) -> ir.Value:
    """A constant factor on the query belongs to the layer's scale."""
    while (node := query.producer()) is not None and kind(node) in ("Mul", "Div"):
        left, right = operands(node)
        if kind(node) == "Mul" and _is_fixed_scalar(left):
            left, right = right, left
        if not _is_fixed_scalar(right) or not is_static(left) or dims(left) != dims(query):
            break
        query = left
    return query


def _is_fixed_scalar(value: ir.Value) -> bool:
    for _ in range(4):  # a half-precision root is left unfolded
        node = value.producer()
        if node is not None and kind(node) in ("Sqrt", "Cast"):
            value = operand(node, 0)
    return value.const_value is not None and size(value) == 1


def _before_stabilising(logits: ir.Value) -> ir.Value:
    """`x - max(x)` would make a row with every slot hidden look like one with none hidden."""
    node = logits.producer()
    if node is not None and kind(node) == "Cast":
        return _before_stabilising(operand(node, 0))
    if node is not None and kind(node) == "Sub":
        largest = operand(node, 1).producer()
        if largest is not None and kind(largest) == "ReduceMax" and largest.inputs[0] is node.inputs[0]:
            return operand(node, 0)
    return logits


def _landmarks(nodes: Sequence[ir.Node]) -> list[int]:
    """Positions where the mask might change: around each whole number that it is computed from."""
    scalars = (
        constant(value)
        for node in nodes
        for value in operands(node)
        if value.const_value is not None and size(value) == 1
    )
    numbers = {abs(float(scalar.item())) for scalar in scalars if scalar is not None}
    return sorted({int(number) + step for number in numbers if number.is_integer() for step in (0, 1)})


def _reads_table(node: ir.Node, flow: Flow) -> bool:
    return kind(node) in ("Gather", "GatherElements", "GatherND") and node.inputs[1] in flow.position


def _clone_clamped(nodes: Sequence[ir.Node], flow: Flow) -> dict[ir.Value, ir.Value]:
    """A window wider than the cache shows only at positions past it, where tables have no rows."""
    copies = build.clone(nodes, {})
    for node in (node for node in nodes if _reads_table(node, flow)):
        table, indices = dims(operand(node, 0)), operand(node, 1)
        first = attribute(node, "batch_dims", 0)
        extent = (
            table[first : first + dims(indices)[-1]] if kind(node) == "GatherND" else table[attribute(node, "axis", 0)]
        )
        copy = copies[node.outputs[0]].producer()
        assert copy is not None
        copy.replace_input_with(1, build.op("Min", copy.inputs[1], build.literal(np.array(extent) - 1, indices.dtype)))
    return copies


def _check_size(nodes: Sequence[ir.Node]) -> None:
    for node in nodes:
        if any(is_static(value) and size(value) > MAX_PROBED_ELEMENTS for value in (*operands(node), *node.outputs)):
            raise UnfixableError(
                f"{describe(node)} is past the limit of {MAX_PROBED_ELEMENTS:,} elements for a tensor in attention. "
                "Export with a shorter cache: the fixed file takes any length."
            )
