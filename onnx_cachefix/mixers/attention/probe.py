"""Run one attention layer of the source alone, with its caches and with chosen inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph.bounds import clone_clamped
from onnx_cachefix.graph.nodes import describe, kind, operand, operands, upstream
from onnx_cachefix.graph.tensors import INT64, Array
from onnx_cachefix.graph.values import dims, is_static, size
from onnx_cachefix.mixers.attention.find import Site, cone
from onnx_cachefix.operators.table import SCATTERS
from onnx_cachefix.step.dependence import Dependence
from onnx_cachefix.step.function import Step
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
