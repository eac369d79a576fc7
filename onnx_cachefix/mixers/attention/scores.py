"""Run a layer's scores alone: from the query-key products to the Softmax's input, through scale, cap, bias and mask."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.bounds import clone_clamped
from onnx_cachefix.graph.nodes import Unsupported, kind, operand, operands, read_by, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import FLOAT, FLOATS, INDEX_TYPES, INT64, LINEAR_ERROR, Array
from onnx_cachefix.graph.values import constant, dims, dtype, is_static
from onnx_cachefix.operators.table import REDUCTIONS, TABLE_READS, VIEWS
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import CONTROL_ROLES
from onnx_cachefix.step.landmarks import landmarks, telling_positions


class ScoreProbe:
    """The constants that count along the slots are made to count from any slot, so it can look past the cache's end.

    The first `prefix` columns belong to learned keys. A caller neither gives nor gets them.
    """

    def __init__(self, products: ir.Value, softmax: ir.Node, step: Step, prefix: int = 0) -> None:
        self.softmax, self.step, self.products, self.prefix = softmax, step, products, prefix
        self.shape = (*dims(products)[:-1], dims(products)[-1] - prefix)
        self.logits = _before_stabilising(operand(softmax, 0))
        for count in dict.fromkeys((dims(products)[-1], self.shape[-1])):
            self.logits = _with_slots_unfolded(self.logits, products, count)
        self.nodes = upstream([self.logits], {products})
        read = set(read_by(self.nodes))
        self.inputs = [each for each in step.with_roles(CONTROL_ROLES) if each.value in read]
        from_products = reached(self.nodes, [products])
        masking = [node for node in self.nodes if node.outputs[0] not in from_products]
        self.landmarks, self.telling_positions = landmarks(masking), telling_positions(masking)

        # The number of the slot that each column of the scores stands for.
        self.columns = build.variable(INT64, (1, self.shape[-1]), "slots")
        shapes = Shapes(step.opsets)
        self.counting, tables = counting_constants(self.nodes, self.columns, shapes)
        if prefix:
            after = shapes.op("Add", self.columns, prefix)
            with_prefix = shapes.op("Concat", np.arange(prefix)[None], after, axis=1)
            counting, more_tables = counting_constants(self.nodes, with_prefix, shapes)
            self.counting, tables = self.counting | counting, tables or more_tables
        copies, excesses = clone_clamped(self.nodes, reached(masking, [*step.controls, *self.counting]), self.counting)
        # Whether the mask is stored and not computed, so that nothing shows how it goes on.
        self.reads_table = tables or any(self._has_slots(operand(node, 0)) for node in excesses)
        self.region = Region(
            [products, self.columns, *step.controls], [copies.get(self.logits, self.logits)], step.opsets
        )

    def _has_slots(self, table: ir.Value) -> bool:
        return dims(table)[-1] >= self.shape[-1]

    def __call__(
        self, products: Array, start: int, first_column: int = 0, masks: Mapping[str, Array] | None = None
    ) -> Array:
        """[scores, columns]. `masks` stand in for the causal ones that the mask inputs would hold."""
        columns = first_column + np.arange(self.shape[-1])[None]
        controls = zip(self.step.controls, self.step.controls_at(start, first_column), strict=True)
        given = ((masks or {}).get(str(value.name), array) for value, array in controls)
        products = products.reshape(self.shape)
        if self.prefix:
            products = np.insert(products, [0] * self.prefix, 0, axis=-1)
        (logits,) = self.region(products, columns, *given)
        logits = logits.reshape(-1, logits.shape[-1])
        if logits[:, : self.prefix].any():
            raise Unsupported(self.softmax, f"hides or shifts the scores of its learned keys (at position {start})")
        return logits[:, self.prefix :]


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
        if origin is None or node is None or not any(count in dims(each) for each in _data_of(node)):
            return value
        return build.clone([node], {each: unfolded(each) for each in _data_of(node)})[origin]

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
