"""Run one attention layer on chosen inputs, and read its scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from onnx_cachefix.analysis.attention.find import Site, cone
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.bounds import clone_clamped
from onnx_cachefix.graph.nodes import Unsupported, describe, kind, operand, operands, read_by, upstream
from onnx_cachefix.graph.paths import leaves, reached
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import FLOAT, FLOATS, INDEX_TYPES, INT64, LINEAR_ERROR, Array
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.operators.table import GATHERS, REDUCTIONS, SCATTERS, TABLE_READS, VIEWS
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.inputs import CONTROL_ROLES
from onnx_cachefix.step.moves import turning_points

# Eight times a cache of 128k positions with 8 heads of 128.
MAX_PROBED_ELEMENTS = 1 << 30


@dataclass(frozen=True)
class Reading:
    """What one call of a probe gives."""

    output: Array
    # The operands of the two products.
    query: Array
    keys: Array
    values: Array
    caches: list[Array]
    # Whether a write aimed past the end of its cache.
    overflows: bool


class Probe:
    """The layer from its query and its two writes to its output. It is a copy: the step may change afterwards."""

    def __init__(self, site: Site, step: Step, dependence: Dependence) -> None:
        self.site, self.step = site, step
        self.query = before_scaling(site.product.query)
        self.states = list(dict.fromkeys(site.states))
        self.data = list(dict.fromkeys((self.query, *(state.update for state in site.states))))
        self.turning_points = {point for state in self.states for point in turning_points(state.write, dependence)}
        pasts = [state.past for state in self.states]
        outputs = [site.mix.outputs[0], site.product.query, site.product.keys, site.values]
        outputs += [state.next for state in self.states]
        _, self._others = cone(outputs, [*self.data, *pasts], dependence)
        inputs = [*self.data, *self._others, *pasts]
        self.nodes = upstream(outputs, set(inputs))
        _check_size(self.nodes)
        copies, excesses = clone_clamped(self.nodes, dependence.position, {})
        past_the_end = [
            excess for node, excess in excesses.items() if kind(node) in SCATTERS or _picks_slots(node, self)
        ]
        self.region = step.region([*(copies.get(value, value) for value in outputs), *past_the_end], *inputs)

    def caches(self, rng: np.random.Generator | None = None) -> list[Array]:
        """What the layer remembers before its first call: zeros, or the noise of an earlier conversation."""

        def fill(blank: Array) -> Array:
            return blank if rng is None else blank + 3 * rng.standard_normal(blank.shape, np.float32)

        others = [np.zeros(dims(value), np.float32) for value in self._others]
        return [fill(blank) for blank in (*others, *(state.blank() for state in self.states))]

    def __call__(self, data: Sequence[Array], start: int, caches: list[Array]) -> Reading:
        """`data` holds an array for each value in `self.data`."""
        output, query, keys, values, *rest = self.region(*data, *caches, *self.step.controls_at(start))
        states, excesses = rest[: len(self.states)], rest[len(self.states) :]
        caches = [*caches[: len(self._others)], *states]
        return Reading(output, query, keys, values, caches, overflows=any(excess.any() for excess in excesses))


def _picks_slots(node: ir.Node, probe: Probe) -> bool:
    """Whether a table read gives a write its slots, as `arange(length)[start:end]` does."""
    inputs = {*probe.data, *(state.past for state in probe.states)}
    indices = [value for state in probe.states for value in operands(state.write)[1:] if value.dtype == INT64]
    return node in upstream(indices, inputs)


def before_scaling(query: ir.Value) -> ir.Value:
    """The query without its constant factors, which belong to the layer's scale."""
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


def _check_size(nodes: Sequence[ir.Node]) -> None:
    for node in nodes:
        if any(is_static(value) and size(value) > MAX_PROBED_ELEMENTS for value in (*operands(node), *node.outputs)):
            raise UnfixableError(
                f"{describe(node)} is past the limit of {MAX_PROBED_ELEMENTS:,} elements for a tensor in attention. "
                "Export with a shorter cache: the fixed file takes any length."
            )


class ScoreProbe:
    """The first `prefix` columns belong to learned keys. A caller neither gives nor gets them."""

    def __init__(self, products: ir.Value, softmax: ir.Node, step: Step, prefix: int = 0) -> None:
        # Later stages rewrite the step's controls in place.
        twins = {each: build.twin(each) for each in step.controls}
        step = step.on(twins)
        self.softmax, self.step, self.products, self.prefix = softmax, step, products, prefix
        self.shape = (*dims(products)[:-1], dims(products)[-1] - prefix)
        self.logits = _before_stabilising(operand(softmax, 0))
        for count in dict.fromkeys((dims(products)[-1], self.shape[-1])):
            self.logits = _with_slots_unfolded(self.logits, products, count)
        self.logits = build.clone(upstream([self.logits], {products}), twins).get(self.logits, self.logits)
        self.nodes = upstream([self.logits], {products})
        if others := sorted(str(each.name) for each in leaves(self.logits, {products}) - {products, *step.controls}):
            raise Unsupported(softmax, f"has a mask or a bias that depends on '{others[0]}'")
        read = set(read_by(self.nodes))
        self.inputs = [each for each in step.with_roles(CONTROL_ROLES) if each.value in read]
        copies, excesses = clone_clamped(self.nodes, reached(self.nodes, step.controls), {})
        # Whether the position picks the mask from a stored one, so that nothing shows how it goes on.
        self.reads_table = any(dims(operand(node, 0))[-1] >= self.shape[-1] for node in excesses)
        self.region = step.region([copies.get(self.logits, self.logits)], products)

    def __call__(self, products: Array, start: int) -> Array:
        """[scores, columns]"""
        products = np.insert(products.reshape(self.shape), [0] * self.prefix, 0, axis=-1)
        (logits,) = self.region(products, *self.step.controls_at(start))
        return logits.reshape(-1, logits.shape[-1])[:, self.prefix :]


def _before_stabilising(logits: ir.Value) -> ir.Value:
    """The logits before their maximum is taken off, which would make a wholly hidden row look like any other."""
    node = logits.producer()
    if node is not None and kind(node) == "Cast":
        return _before_stabilising(operand(node, 0))
    if node is not None and kind(node) == "Sub":
        largest = operand(node, 1).producer()
        if largest is not None and kind(largest) == "ReduceMax" and largest.inputs[0] is node.inputs[0]:
            return operand(node, 0)
    return logits


def _with_slots_unfolded(logits: ir.Value, products: ir.Value, count: int) -> ir.Value:
    """The logits with nodes for what was folded from the slots' numbers: `slots == 50` is all false in 40 slots."""

    @cache
    def unfolded(value: ir.Value) -> ir.Value:
        origin: ir.Value | None = value.meta.get(build.FOLDED_FROM) if value.const_value is not None else None
        node = None if origin is None or count not in dims(value) else origin.producer()
        if origin is None or node is None:
            return value
        sources = operands(node) if kind(node) in GATHERS else _data_of(node)
        if not any(count in dims(each) for each in sources):
            return value
        return build.clone([node], {each: unfolded(each) for each in sources})[origin]

    nodes = upstream([logits], {products})
    replaced = {value: unfolded(value) for node in nodes for value in _data_of(node) if unfolded(value) is not value}
    return build.clone(nodes, replaced)[logits] if replaced else logits


def counting_constants(
    nodes: Sequence[ir.Node], columns: ir.Value, shapes: Shapes
) -> tuple[dict[ir.Value, ir.Value], bool]:
    """Each constant that rises evenly along the slots, as computed from `columns`, and whether others vary there."""
    count, counting, has_table = dims(columns)[1], {}, False
    for value in dict.fromkeys(value for node in nodes for value in _data_of(node)):
        if value.const_value is None or not is_static(value) or (axis := _slot_axis(value, count)) is None:
            continue
        numbers = constant(value)
        assert numbers is not None
        wide = numbers.astype(np.float64)
        base, last = (np.take(wide, [index], axis) for index in (0, -1))
        if (wide == base).all():
            continue
        shape = [count if each == axis else 1 for each in range(wide.ndim)]
        with np.errstate(invalid="ignore"):
            step = (last - base) / (count - 1)
            is_linear = np.allclose(wide, base + step * np.arange(count).reshape(shape), LINEAR_ERROR, 0)
        if not is_linear or value.dtype not in (*INDEX_TYPES, *FLOATS):
            has_table = True
            continue
        element = INT64 if value.dtype in INDEX_TYPES else FLOAT
        slots = build.cast(build.reshape(columns, tuple(shape)), element)
        if (step != 1).any():
            slots = shapes.op("Mul", slots, build.literal(step, element))
        if base.any() or dims(slots) != dims(value):
            slots = shapes.op("Add", slots, build.literal(base, element))
        counting[value] = build.cast(slots, dtype(value))
    return counting, has_table


def _data_of(node: ir.Node) -> list[ir.Value]:
    """The operands that are no shapes, axes or places."""
    if kind(node) in ("ScatterND", "ScatterElements"):
        return operands(node)[::2]
    has_parameters = kind(node) in VIEWS | TABLE_READS | REDUCTIONS | {"ConstantOfShape"}
    return operands(node)[: 1 if has_parameters else None]


def _slot_axis(value: ir.Value, count: int) -> int | None:
    """A constant's last axis if it is as long as the cache. A row of whole numbers may lie along any."""
    shape = dims(value)
    if shape[-1:] == (count,):
        return len(shape) - 1
    is_row = value.dtype in INDEX_TYPES and sorted(shape)[-1:] == [count] and np.prod(shape) == count
    return shape.index(count) if is_row else None
