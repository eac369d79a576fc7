"""Hold each present to its past: fed back, it must give attention the very tokens that attention has just read.

The step is made from the logits alone, and keeps what attention reads. Only nodes that move elements lie between that
and a present, so one run on noise shows what they do with any data.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.paired.pairs import Past, before_copies
from onnx_cachefix.frontends.sizes import Extents
from onnx_cachefix.frontends.whole.study import Study, unfolded
from onnx_cachefix.graph.nodes import Opsets, Unsupported, attribute, kind, operand, operands, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.graph.values import dims, integers
from onnx_cachefix.operators.table import MOVES, VIEWS, passed_on
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.positions import FARTHEST
from onnx_cachefix.step.uses import data_operands


def require_continued(export: Step, pasts: Sequence[Past], extents: Extents, lengths: Sequence[int]) -> None:
    """Raise `Unsupported` unless each present is its past with the new token. `export` lacks the presents."""
    if not (doubtful := [past for past in pasts if not _is_plain(past)]):
        return
    outputs = (export.outputs[0], *(past.present for past in doubtful))
    study = Study(replace(export, outputs=outputs), [extents.of_text(length) for length in lengths])
    logits, *presents = study.step.outputs
    inputs, read, done = {each.name: each.value for each in study.step.inputs}, upstream([logits]), set[bytes]()
    for past, present in zip(doubtful, presents, strict=True):
        own = replace(past, value=inputs[str(past.value.name)], present=present)
        _require_no_other_cut(own, study)
        way = _WayBack(own, read, export.opsets)
        if way.region.fingerprint not in done and not way.holds():
            raise Unsupported(
                None,
                f"The output '{past.present.name}' is not '{past.value.name}' with the tokens that attention reads",
            )
        done.add(way.region.fingerprint)


def _is_plain(past: Past) -> bool:
    """Whether the present is the one join that reads the past."""
    readers = {node for node in past.value.consumers() if past.value in data_operands(node)}
    return readers == {past.join} and len(past.join.inputs) == 2 and before_copies(past.present) in past.join.outputs


def _require_no_other_cut(past: Past, study: Study) -> None:
    """A cut along the tokens may begin to drop some at any length, so only the one that is understood may be there."""
    nodes = upstream([past.present], _origins([past.present]))
    for node in (node for node in nodes if any(study.growth(operand(node, 0))[axis] for axis in _cut_axes(node))):
        follows_join = kind(before_copies(operand(node, 0)).producer()) == "Concat"
        if not (follows_join and (past.kept or past.is_kept_by_caller)) and not _takes_all(node, study):
            raise Unsupported(node, f"may drop tokens from '{past.present.name}' in a longer text")


def _cut_axes(node: ir.Node) -> Sequence[int]:
    if kind(node) == "Slice":
        return integers(node, 3) or range(dims(operand(node, 1))[0])
    return [attribute(node, "axis", 0)] if kind(node) in ("Gather", "Split") else []


def _takes_all(node: ir.Node, study: Study) -> bool:
    """Whether the node is a Slice that ends, at every length, where the tokens do."""
    if kind(node) != "Slice" or study.varies(operand(node, 1)) or any(integers(node, 1) or ()):
        return False
    data, end, result = operand(node, 0), operand(node, 2), node.outputs[0]
    if not study.varies(end):
        return min(integers(node, 2) or [0]) >= FARTHEST
    while (step := unfolded(end).producer()) is not None and kind(step) in VIEWS:
        end = operand(step, 0)
    return kind(step) == "Shape" and (dims(result), study.growth(result)) == (dims(data), study.growth(data))


def _origins(values: Collection[ir.Value]) -> list[ir.Value]:
    """Return the variables whose elements reach `values` by moves that no input steers."""
    seen, origins = list(values), []
    for value in seen:
        node = value.producer()
        data = passed_on(node) if node is not None and kind(node) in MOVES else []
        steering = set(operands(node)) - set(data) if node is not None else ()
        if data and data[0].dtype in FLOATS and all(each.const_value is not None for each in steering):
            seen += [each for each in data if each not in seen]
        elif value.const_value is None:
            origins.append(value)
    return origins


class _WayBack:
    """The moves from a past and the call's token to the present, and to each join that the logits read."""

    def __init__(self, past: Past, read: Sequence[ir.Node], opsets: Opsets) -> None:
        old = reached(read, [past.value], lambda node: kind(node) in (*VIEWS, "Cast"))
        self._past, self._joins = past, [node for node in read if kind(node) == "Concat" and node.inputs[0] in old]
        results = [past.present, *(join.outputs[0] for join in self._joins)]
        self._others = [value for value in _origins(results) if value is not past.value]
        self.region = Region([past.value, *self._others], results, opsets)
        self._random = np.random.default_rng(0)

    def holds(self) -> bool:
        past, axis = self._past, self._past.axis or 0
        given, others = self._noise(past.value), [self._noise(value) for value in self._others]
        present, *joined = self.region(given, *others)
        length = given.shape[axis]
        count = 1 if past.is_kept_by_caller else min(length + 1, past.kept or FARTHEST)
        if present.shape != (*given.shape[:axis], count, *given.shape[axis + 1 :]):
            return False
        # One token later, at the same length. Those that a short present has dropped are put back.
        earlier = np.take(given, range(length + 1 - count), axis)
        following = np.delete(np.concatenate([earlier, present], axis), 0, axis)
        _, *again = self.region(following, *others)
        for join, first, second in zip(self._joins, joined, again, strict=True):
            along = attribute(join, "axis")
            if not np.array_equal(np.delete(first, 0, along), np.delete(second, -1, along)):
                return False
        return True

    def _noise(self, value: ir.Value) -> Array:
        """Numbers that half precision holds exactly, and that whole numbers and 8-bit floats do not."""
        shape = dims(value)
        return np.ldexp(self._random.integers(129, 256, shape), self._random.integers(-14, 0, shape)).astype(np.float32)
