"""Undo the sort by which an export hands each expert its tokens, since it hides that each token is computed alone.

Before: `ids, order = sort(chosen)`, `Concat(rows[start_e:end_e] @ weights[e] for each e)`, and `result[order] = rows`.
After: `rows @ weights[chosen]`. The two are equal if every other node between them treats each row by itself.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import RESHAPES, Opsets, attribute, kind, operand, operands, optional, upstream
from onnx_cachefix.graph.paths import behind, leaves, reached
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.values import constant, declared_shape
from onnx_cachefix.operators.table import ELEMENTWISE, MOVES
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.uses import data_operands


@dataclass(frozen=True)
class _Grouped:
    """One product for each expert, on a run of the sorted rows."""

    join: ir.Node
    # The Gather of the first expert's rows.
    first: ir.Node
    # [experts, inputs, outputs]
    weights: ir.Value
    # The start and the end of each run.
    bounds: Sequence[ir.Value]


def with_unsorted_experts(model: Model) -> Model | None:
    """Return an equal model that gathers each token's experts instead, or None if it has no such sort."""
    if not any(map(_is_sort, upstream(model.outputs))):
        return None
    step = Step.without_roles(model).copy()
    undone = [_unsort(node, step) for node in step.nodes() if _is_sort(node)]
    return replace(model, inputs=tuple(e.value for e in step.inputs), outputs=step.outputs) if any(undone) else None


def _is_sort(node: ir.Node) -> bool:
    """Whether the node puts all of a vector in rising order."""
    if kind(node) != "TopK" or attribute(node, "largest", 1) or not attribute(node, "sorted", 1):
        return False
    vector, count = operand(node, 0), operand(node, 1)
    shape = behind(count, lambda each: kind(each) in (*RESHAPES, "Gather"))[-1].producer()
    if shape is not None and kind(shape) == "Shape":
        return _rank(vector) == 1 and shape.inputs[0] is vector
    return _rank(vector) == 1 and _numbers(node, 1) == declared_shape(vector)


def _unsort(sort: ir.Node, step: Step) -> bool:
    """Rewrite one mixture, if it was shown to stay equal. Returns whether it was."""
    chosen, (ids, order), nodes = operand(sort, 0), sort.outputs, step.nodes()
    end = next((node for node in nodes if _puts_back(node, order)), None)
    if end is None:
        return False
    inside = reached(nodes, sort.outputs, lambda node: data_operands(node) and node is not end)
    rows, products = set(sort.outputs), []
    for node in (node for node in nodes if node.outputs[0] in inside and node is not sort):
        grouped = _grouped(node, rows, inside)
        if grouped and _has_own_runs(grouped, sort, rows, step.opsets):
            products.append(grouped)
        elif not _keeps_rows_apart(node, rows, inside):
            continue
        rows.update(node.outputs)
    measured = {operand(node, 0) for node in nodes if not data_operands(node) and operands(node)}
    if operand(end, 2) not in rows or not inside.isdisjoint(step.outputs) or inside & measured - rows:
        return False
    for each in products:
        own = op("MatMul", op("Unsqueeze", operand(each.first, 0), [1]), op("Gather", each.weights, chosen))
        build.replace(each.join.outputs[0], op("Squeeze", own, [1]))
    build.replace(end.outputs[0], operand(end, 2))
    build.replace(ids, chosen)
    build.replace(order, op("Range", 0, op("Squeeze", op("Shape", chosen)), 1))
    return True


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def _numbers(node: ir.Node, index: int) -> list[int]:
    """Those of a constant input, or none."""
    array = constant(optional(node, index))
    return [] if array is None else [int(each) for each in array.flat]


def _made_by(value: ir.Value, name: str) -> ir.Node | None:
    return node if kind(node := value.producer()) == name else None


def _puts_back(node: ir.Node, order: ir.Value) -> bool:
    """Whether the node is `result[order] = rows`, and has no other rows."""
    if kind(node) != "ScatterND" or attribute(node, "reduction", "none") != "none":
        return False
    column, (base, rows) = _made_by(operand(node, 1), "Unsqueeze"), (declared_shape(operand(node, n)) for n in (0, 2))
    is_full = len(base) == 2 and base == rows and base[0] != str(ir.SymbolicDim(None))
    return is_full and column is not None and column.inputs[0] is order and _numbers(column, 1) in ([1], [-1])


def _keeps_rows_apart(node: ir.Node, rows: Collection[ir.Value], inside: Collection[ir.Value]) -> bool:
    """Whether each row of the result comes from that row of `rows` alone, in the same way for all of them."""
    name, rank, read = kind(node), _rank(node.outputs[0]), data_operands(node)
    if not rank or any(value in inside and value not in rows for value in read):
        return False
    if name in ELEMENTWISE or name == "Cast":
        return all(_rank(value) == rank if value in rows else _is_one_row(value, rank) for value in read)
    if name in ("Gather", "GatherND"):
        is_by_row = _rank(read[1]) == 2 if name == "GatherND" else attribute(node, "axis", 0) == 0
        return read[0] not in rows and is_by_row and not attribute(node, "batch_dims", 0)
    given = {"Slice": 3, "Unsqueeze": 1}
    axes = _numbers(node, given[name]) if name in given else [attribute(node, "axis", 0)] * (name == "Split")
    keeps_first = all(axis % rank for axis in axes) if axes else name == "Reshape" and rank == _rank(read[0]) == 1
    return keeps_first and not any(value in rows for value in read[1:])


def _is_one_row(value: ir.Value, rank: int) -> bool:
    """Whether a value broadcasts along the first of so many axes."""
    return value.shape is not None and (len(value.shape) < rank or value.shape[0] == 1)


def _grouped(join: ir.Node, rows: Collection[ir.Value], inside: Collection[ir.Value]) -> _Grouped | None:
    """The products that a Concat joins, if they read runs of one value, and the matrices of one stack in order."""
    if kind(join) != "Concat" or attribute(join, "axis") != 0:
        return None
    picks, matrices, bounds = [], [], []
    for product in (_made_by(value, "MatMul") for value in operands(join)):
        pick = product and _made_by(operand(product, 0), "Gather")
        run = pick and _made_by(operand(pick, 1), "Range")
        if not (product and pick and run) or attribute(pick, "axis", 0) or _numbers(run, 2) != [1]:
            return None
        picks.append(pick)
        matrices.append(behind(operand(product, 1), lambda node: kind(node) == "Squeeze")[-1])
        bounds += operands(run)[:2]
    split, data = _made_by(matrices[0], "Split"), operand(picks[0], 0)
    if split is None or list(split.outputs) != matrices or attribute(split, "axis", 0) or len(operands(split)) > 1:
        return None
    weights = operand(split, 0)
    is_stack = weights not in inside and _rank(weights) == 3 and declared_shape(weights)[0] == len(matrices)
    is_one_value = data in rows and _rank(data) == 2 and all(pick.inputs[0] is data for pick in picks)
    return _Grouped(join, picks[0], weights, bounds) if is_stack and is_one_value else None


def _has_own_runs(grouped: _Grouped, sort: ir.Node, rows: Collection[ir.Value], opsets: Opsets) -> bool:
    """Whether each expert's run is that of its id: the bounds are running sums of how often each id was chosen."""
    experts, ids = len(grouped.bounds) // 2, sort.outputs[0]
    origin = behind(operand(sort, 0), lambda node: kind(node) in RESHAPES)[-1]
    router = _made_by(origin, "TopK")
    if router is None or origin is not router.outputs[1] or attribute(router, "axis", -1) != -1:
        return False
    counts = behind(grouped.bounds[-1], lambda node: kind(node) != "ScatterElements" and operands(node))[-1]
    tally = _made_by(counts, "ScatterElements")
    if tally is None or declared_shape(operand(router, 0))[-1:] != [experts] or not _counts_once(tally):
        return False
    bins, sums = operand(tally, 1), upstream(grouped.bounds, [counts])
    # Sums of the counts, and nothing else, are shown by one sample.
    only_sums = all(kind(n) in (*MOVES, "Cast", "CumSum") and not any(map(leaves, operands(n)[1:])) for n in sums)
    if bins not in rows or leaves(bins, [ids]) or not only_sums or any(leaves(b, [counts]) for b in grouped.bounds):
        return False
    every, sample = np.arange(experts), np.random.default_rng(0).integers(1, 10_000, experts)
    edges = np.cumsum([0, *sample])
    found = np.ravel(Region([counts], grouped.bounds, opsets)(sample))
    (binned,) = Region([build.typed(ids, ir.DataType.INT64, ["rows"])], [bins], opsets)(every)
    return np.array_equal(binned, every) and np.array_equal(found, np.repeat(edges, 2)[1:-1])


def _counts_once(tally: ir.Node) -> bool:
    """Whether a ScatterElements adds a one for each index to zeros."""
    zeros, ones = (constant(behind(operand(tally, n), lambda node: kind(node) == "Expand")[-1]) for n in (0, 2))
    adds = attribute(tally, "reduction", "none") == "add"
    return adds and zeros is not None and ones is not None and not zeros.any() and bool((ones == 1).all())
