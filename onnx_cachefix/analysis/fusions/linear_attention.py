"""Recognise the recurrences that are linear attention, with or without a decay and the delta rule."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import RESHAPES, kind, operand, operands
from onnx_cachefix.graph.paths import before_reshapes, stored_constants
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.graph.values import Dims, constant, dims, size
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.op import placed
from onnx_cachefix.step.ops.recurrence import Convolve, FusedConvolve, LinearAttend, Recur, linear_attention

# A body of these is a polynomial, so agreeing on random data it agrees on all. A Clip could hide from any sample.
POLYNOMIAL = RESHAPES | {"Add", "Sub", "Neg", "Mul", "MatMul", "Einsum", "ReduceSum", "Transpose", "Expand", "Cast"}
# Each list of roles that the operator can be given.
SIGNATURES = [("query", "key", "value", *extra) for extra in ((), ("decay",), ("rate",), ("decay", "rate"))]


@dataclass(frozen=True)
class _Layout:
    heads: int
    key_dim: int
    value_dim: int
    # Whether the source stores [heads, value_dim, key_dim].
    transposed: bool

    def state(self, stored: Array) -> Array:
        if self.transposed:
            return stored.reshape(self.heads, self.value_dim, self.key_dim).swapaxes(1, 2)
        return stored.reshape(self.heads, self.key_dim, self.value_dim)

    def suits(self, role: str, elements: int) -> bool:
        widths = {"value": [self.value_dim], "decay": [1, self.key_dim], "rate": [1]}.get(role, [self.key_dim])
        return any(elements == self.heads * width for width in widths)


def fuse_recurrences(step: Step) -> None:
    """Put `LinearAttend` in place of each recurrence that is confirmed to be one, and `FusedConvolve` of `Convolve`."""
    for node, convolve in placed(step, Convolve).items():
        FusedConvolve(replace(convolve.state, shape=convolve.state.shape[::-1])).put_into(node)
    for node, recur in placed(step, Recur).items():
        for layout, given in _confirmed(node, recur) if len(node.outputs) == 1 else ():
            if "decay" in given and (logarithm := _logarithm(given["decay"])) is None:
                continue
            inputs = (*map(given.get, SIGNATURES[0]), logarithm if "decay" in given else None, given.get("rate"))
            state = replace(recur.state, shape=(layout.heads, layout.key_dim, layout.value_dim))
            LinearAttend(state).substitute(node.outputs, *inputs)
            break


def _confirmed(node: ir.Node, recur: Recur) -> Iterator[tuple[_Layout, dict[str, ir.Value]]]:
    """Each layout, with a role for each of the node's inputs, in which the body computes `linear_attention`."""
    body = recur.body
    if not all(kind(each) in POLYNOMIAL and each.outputs[0].dtype in FLOATS[:3] for each in body.nodes()):
        return
    rng = np.random.default_rng(0)
    past, *samples = (rng.standard_normal(dims(each), np.float32) for each in body.arguments)
    following, result = Region(body.arguments, body.outputs, body.opsets)(past, *samples)
    for layout in _layouts(recur.state.shape):
        for given, data in _assignments(dict(zip(operands(node), samples, strict=True)), body, layout):
            state, mixed = linear_attention(layout.state(past).astype(np.float64), **data)
            if _agree(state, layout.state(following)) and _agree(mixed, result):
                yield layout, given


def _layouts(shape: Dims) -> list[_Layout]:
    extents = [extent for extent in shape if extent > 1]
    if len(extents) < 2:
        return []
    heads, (rows, columns) = int(np.prod(extents[:-2])), extents[-2:]
    return [_Layout(heads, rows, columns, transposed=False), _Layout(heads, columns, rows, transposed=True)]


def _assignments(
    reads: Mapping[ir.Value, Array], body: Step, layout: _Layout
) -> Iterator[tuple[dict[str, ir.Value], dict[str, Array]]]:
    """Each way to give the body's inputs and constants a role that suits their size: the values, and their samples."""
    samples = dict(reads)
    for value in stored_constants(body.outputs):
        if value.dtype in FLOATS and size(value) <= layout.heads * layout.key_dim:
            array = np.asarray(constant(value), np.float32).ravel()
            by_head = np.repeat(array, layout.heads) if array.size == 1 else array
            samples[build.literal(by_head)] = by_head
    for roles in (roles for roles in SIGNATURES if len(roles) == len(samples)):
        for values in permutations(samples):
            given = dict(zip(roles, values, strict=True))
            if all(layout.suits(role, size(value)) for role, value in given.items()):
                yield given, {role: samples[value].reshape(layout.heads, -1) for role, value in given.items()}


def _agree(expected: Array, found: Array) -> bool:
    if expected.size != found.size:
        return False
    return bool(np.abs(expected - found.reshape(expected.shape)).max() <= 1e-5 * np.abs(expected).max())


def _logarithm(decay: ir.Value) -> ir.Value | None:
    """The logarithm of a decay, where that is known to be finite."""
    if (array := constant(decay)) is not None:
        return build.literal(np.log(array)) if (array > 0).all() else None
    node = before_reshapes(decay).producer()
    if node is not None and kind(node) == "Cast":
        return _logarithm(operand(node, 0))
    return operand(node, 0) if node is not None and kind(node) == "Exp" else None
