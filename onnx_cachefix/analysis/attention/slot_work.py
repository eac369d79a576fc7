"""Work on each slot between the writes and attention: a latent's expansion, dequantising, a late rotary embedding.

Such work gives the same whenever it is done. So the layer is measured as if it came before the write, and the fixed
file does it after the write again, where the cache stays as small as the source's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.analysis.attention.fallback import cache_layout
from onnx_cachefix.analysis.attention.find import Site
from onnx_cachefix.analysis.attention.probe import counting_constants
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, made_by, operand, operands, upstream
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import FLOAT, FLOATS, INT64, uniform_value
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.operators.table import ELEMENTWISE, VIEWS
from onnx_cachefix.step.function import Dependence, Kind, State, Step, slot_input
from onnx_cachefix.step.ops.attention import Attend
from onnx_cachefix.step.ops.op import Op, op_of, placed
from onnx_cachefix.step.shrink import shrink_slots


@dataclass(frozen=True)
class Stored(Op):
    """(new data [heads, dim]) -> the same. It marks what a layer's cache number `part` stores."""

    part: int


def with_work_before_writes(step: Step, site: Site) -> Step:
    """The step in which the site's caches hold keys and values as attention reads them. Rewires the nodes in place."""
    if (step.rows, step.count) != (1, 1) or any(state.frozen is None for state in site.states):
        raise Unsupported(site.mix, "works on each slot of its caches, in an export of several rows or tokens")
    dependence, shapes = Dependence.of(step), Shapes(step.opsets)
    states = list(dict.fromkeys(site.states))
    written = [state.written for state in states]
    results = list(dict.fromkeys(_before_moves(side, written) for side in (site.product.keys, site.values)))
    nodes = upstream(results, set(written))
    for node in nodes:
        if any(value.producer() is None and dependence.varies(value) for value in operands(node)):
            raise Unsupported(node, "works on cache slots in a way that changes from call to call")
    layouts = [cache_layout(state, step) for state in states]
    length = layouts[0].shape[2]
    if any(layout.shape[2] != length for layout in layouts):
        raise Unsupported(site.mix, "reads caches of several lengths")

    columns = build.variable(INT64, (1, length), "slots")
    counting, _ = counting_constants(
        [node for node in nodes if kind(node) in ELEMENTWISE or not dependence.varies(node.outputs[0])],
        columns,
        shapes,
    )
    tables = _tables_by_slot(nodes, columns, set(counting), shapes)
    caches = [build.variable(dtype(value), dims(value)) for value in written]
    copies = build.clone(nodes, {**counting, **tables, **dict(zip(written, caches, strict=True))})
    axes = {columns: 1, **{cache: layout.order[-2] for cache, layout in zip(caches, layouts, strict=True)}}
    work = Step((), tuple(copies[value] for value in results), step.opsets, arguments=(columns, *caches))
    one, slot_axes = shrink_slots(work, axes, length)

    slot = build.cast(build.reshape(step.position, (1, 1)), INT64)
    given = {one.arguments[0]: slot}
    for part, (state, layout, each) in enumerate(zip(states, layouts, one.arguments[1:], strict=True)):
        _require_stored_as_given(state, layout.order[-2], step)
        new = build.reshape(state.update, layout.shape[1::2])
        given[each] = build.reshape(build.typed(Stored(part).place(new)[0], dtype(new), dims(new)), dims(each))
    spliced = build.clone(one.nodes(), given)
    _compute_tables(upstream([spliced[value] for value in one.outputs], set(given.values())), slot, step, length)
    new_states = [
        _as_state(old, spliced[new], axis, slot, shapes)
        for old, new, axis in zip(results, one.outputs, slot_axes, strict=True)
    ]
    at = step.states.index(min(states, key=step.states.index))
    kept = [state for state in step.states if state not in states]
    return replace(step, states=(*kept[:at], *new_states, *kept[at:]))


def _before_moves(value: ir.Value, written: Sequence[ir.Value]) -> ir.Value:
    """The value before it is scaled, and laid out for its product."""
    while value not in written and (node := value.producer()) is not None:
        sides = [each for each in operands(node) if not is_static(each) or size(each) > 1]
        if kind(node) in ("Mul", "Div") and len(sides) == 1:
            value = sides[0]
        elif kind(node) in VIEWS:
            value = operand(node, 0)
        else:
            break
    return value


def _tables_by_slot(
    nodes: Sequence[ir.Node], columns: ir.Value, done: set[ir.Value], shapes: Shapes
) -> dict[ir.Value, ir.Value]:
    """Each stored table with a row for each slot, read at `columns`."""
    length, tables = dims(columns)[1], {}
    for value in (value for node in nodes if kind(node) in ELEMENTWISE for value in operands(node)):
        tensor = value.const_value
        if tensor is None or value in done or dims(value)[-2:-1] != (length,) or uniform_value(tensor) is not None:
            continue
        tables[value] = shapes.op("Gather", value, build.reshape(columns, (length,)), axis=-2)
    return tables


def _compute_tables(nodes: Sequence[ir.Node], slot: ir.Value, step: Step, length: int) -> None:
    """Replace each read of such a table by a value that the step computes from the position, if one equals it.

    An optimiser folds the angles of all slots into a table, and leaves those of the query as they were.
    """
    dependence = Dependence.of(step)
    computed = [v for v in made_by(step.nodes()) if v in dependence.position and v.dtype in FLOATS and is_static(v)]
    reads = [n for n in nodes if kind(n) == "Gather" and attribute(n, "axis") == -2 and operand(n, 0).const_value]
    for node in reads:
        table, result = constant(node.inputs[0]), node.outputs[0]
        assert table is not None
        candidates = [value for value in computed if size(value) == size(result)]
        region = step.region(candidates)
        runs = [region(*step.controls_at(position)) for position in range(length)] if candidates else []
        rows = np.moveaxis(table.astype(np.float32), -2, 0).reshape(length, -1)
        rounding = 1e-5 if result.dtype == FLOAT else 0.0
        by_position = ([run[index].ravel() for run in runs] for index in range(len(candidates)))
        equal = (value for value in candidates if np.allclose(next(by_position), rows, 0, rounding))
        if (value := next(equal, None)) is not None:
            build.replace(result, build.cast(build.reshape(value, dims(result)), dtype(result)))
        else:
            node.replace_input_with(1, build.reshape(slot, (1,)))


def _require_stored_as_given(state: State, axis: int, step: Step) -> None:
    """The write must put the new data into its slot in the order that it comes in, and must not wrap round."""
    new = np.random.default_rng(0).integers(1, 100, dims(state.update))
    (written,) = step.region([state.next], state.update, state.past)(new, state.blank(), *step.controls_at(0))
    counts_straight = not any(
        kind(node) in ("Mod", "Min", "Clip", "Where") for node in upstream(operands(state.write)[1:2], {state.update})
    )
    if not counts_straight or not np.array_equal(np.take(written, 0, axis).ravel(), new.ravel()):
        raise Unsupported(state.write, "rolls or reorders a cache whose slots are worked on before attention")


def _as_state(old: ir.Value, new: ir.Value, axis: int, slot: ir.Value, shapes: Shapes) -> State:
    past, update = build.variable(dtype(old), dims(old)), shapes.op("Identity", new)
    written = shapes.op(
        "ScatterElements", past, shapes.op("Expand", build.reshape(slot, ()), dims(new)), update, axis=axis
    )
    written.name = old.name
    build.replace(old, written)
    return State(Kind.SLOTS, past, written, written, update, frozen=past)


def take_out_slot_work(step: Step) -> None:
    """Move the work on each layer's slots into its Op, whose node then takes the query and what is stored."""
    cuts = set(made_by(placed(step, Op)))
    for node, layer in placed(step, Attend).items():
        results = operands(node)[1:]
        producers = (value.producer() for each in (node, *upstream(results, cuts)) for value in operands(each))
        parts = {found.part: mark for mark in producers if mark and isinstance(found := op_of(mark), Stored)}
        if not (marks := [mark for _, mark in sorted(parts.items())]):
            continue
        node.resize_inputs(1 + len(marks))
        caches, given = [], {}
        for index, mark in enumerate(marks, start=1):
            node.replace_input_with(index, stored := operand(mark, 0))
            caches.append(build.variable(dtype(stored), (1, 1, *dims(stored))))
            given[mark.outputs[0]] = build.reshape(caches[-1], dims(mark.outputs[0]))
        copies = build.clone(upstream(results, set(given)), given)
        outputs = tuple(build.handle(copies[value]) for value in results)
        work = Step((slot_input(step.inputs),), outputs, step.opsets, arguments=tuple(caches))
        replace(layer, slot_work=work.copy()).put_into(node)
