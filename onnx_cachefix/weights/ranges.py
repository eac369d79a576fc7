"""Find the activations that come near float16's limit, by running the source in float32 on a few short texts.

All calls pass through the model together, one large product after another. So each weight is read once, in blocks.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.graph.nodes import attribute, kind, made_by, operand, operands, optional, read_by, upstream
from onnx_cachefix.graph.paths import readers
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import BLOCK_ELEMENTS, FLOATS, Array, blocks
from onnx_cachefix.graph.values import constant, dims, size
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.table import ELEMENTWISE, PRODUCTS, VIEWS
from onnx_cachefix.options import Precision
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.samples import Samples, vocabulary
from onnx_cachefix.weights.layout import Product, products_in

FLOAT16_MAX = 65504.0
# Other texts than the few that are measured give larger values.
NEAR_LIMIT = FLOAT16_MAX / 4
TEXTS, CALLS = 8, 4
# Each call does all the work on its context again.
TEXTS_WITH_CONTEXT = 2
# A product with a larger weight is computed here, block by block.
STREAMED_ELEMENTS = 1 << 19
# For each call of each text.
Arrays = list[Array]


# Returns so many texts of so many tokens in the model's own embeddings, if those are at hand.
Embedded = Callable[[int, int], Array | None]


class Level(NamedTuple):
    """The largest element that a value had, and its root mean square in each call."""

    peak: float = 0.0
    rms: tuple[float, ...] = ()

    def after(self, sizes: Array) -> "Level":
        finite = sizes[np.isfinite(sizes)].astype(np.float64)
        rms = math.sqrt(finite @ finite / max(1, finite.size))
        return Level(max(self.peak, float(finite.max(initial=0))), (*self.rms, rms))


@dataclass(frozen=True)
class Ranges:
    # The names of the source's values that must stay in float32.
    large: frozenset[str] = frozenset()
    levels: Mapping[str, Level] = field(default_factory=dict)
    # Why nothing was measured.
    obstacle: str | None = None

    @property
    def warnings(self) -> list[str]:
        return [f"an overflow of float16 cannot be ruled out: {self.obstacle}"] if self.obstacle else []


def measure_ranges(
    step: Step, length: int | None, precision: Precision | None, embedded: Embedded = lambda *_: None
) -> Ranges:
    """Return which values are too large for `precision`. The step works for `length` positions."""
    if precision is not Precision.FLOAT16:
        return Ranges()
    nodes, dependence = step.nodes(), Dependence.of(step)
    scores, levels = _scores(nodes), defaultdict[ir.Value, Level](Level)
    try:
        for value, array in _Run(step, length, embedded).values():
            if value.dtype in FLOATS and dependence.is_data(value) and before_views(value) is value:
                # A mask makes scores very negative on purpose.
                levels[value] = levels[value].after(array if value in scores else np.abs(array))
    except EvaluationError as error:
        return Ranges(obstacle=f"the source does not run here: {error}")
    large = {value for value, level in levels.items() if level.peak > NEAR_LIMIT}
    # Attention computes its scores in the type of its queries and keys.
    products = (node for node in nodes if kind(node) in PRODUCTS)
    projected = {node.outputs[0] for node in products if not all(map(dependence.varies, operands(node)))}
    overflowing = large.intersection(before_views(operand(node, 0)) for node in nodes if kind(node) == "Softmax")
    large.update(v for v in read_by(upstream(overflowing, projected)) if dependence.is_data(v))
    named = {value.name: level for value, level in levels.items() if value.name}
    return Ranges(frozenset(value.name for value in large if value.name), named)


def _scores(nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """Return the values that only a Softmax reads, directly or through work on each element."""
    reading, scores = readers(nodes), set[ir.Value]()
    passing = ELEMENTWISE | VIEWS | {"Concat", "ReduceMax"}
    for value in (value for value in made_by(reversed(nodes)) if reading[value]):
        if all(kind(n) == "Softmax" or (kind(n) in passing and n.outputs[0] in scores) for n in reading[value]):
            scores.add(value)
    return scores


class _Run:
    def __init__(self, step: Step, length: int | None, embedded: Embedded) -> None:
        self._step, self._nodes, self._varies = step, step.nodes(), Dependence.of(step).varies
        self._reading, self._pending = readers(self._nodes), set(self._nodes)
        self._streamed = {each.node: each for each in products_in(self._nodes) if _is_streamed(each)}
        texts = TEXTS_WITH_CONTEXT if step.with_roles([Role.CONTEXT]) else TEXTS
        samples = Samples.draw(step, texts * step.rows, unpadded=True)
        for each in step.with_roles([Role.TOKENS]):
            # The largest values come with the token that begins a text, which is often among the first ids.
            starts = samples.tables[each.name][: texts // 2, 0]
            starts.T[:] = np.arange(len(starts)) % vocabulary(step, each)
        for each in step.with_roles([Role.EMBEDS]):
            if (own := embedded(*samples.tables[each.name].shape[:2])) is not None:
                samples.tables[each.name] = own
        self._calls = max(1, min(CALLS, (length or CALLS * step.count) // step.count))
        feeds = [
            samples.feeds(step, text * step.rows, call * step.count) for text, call in np.ndindex(texts, self._calls)
        ]
        self._count = len(feeds)
        self._known = {each.value: [call[index] for call in feeds] for index, each in enumerate(step.inputs)}

    def values(self) -> Iterator[tuple[ir.Value, Array]]:
        """Yield each value that the step computes, with what it holds in each call."""
        for done, (node, product) in enumerate(self._streamed.items()):
            progress.advance("Measuring the activations", done / len(self._streamed))
            yield from self._compute([product.source])
            results = self._known[node.outputs[0]] = _multiply(product, self._known[product.source])
            self._pending.discard(node)
            yield from ((node.outputs[0], result) for result in results)
        ends = (*self._step.outputs, *(state.next for state in self._step.states))
        yield from self._compute([value for value in ends if value.producer() in self._pending])

    def _compute(self, wanted: Sequence[ir.Value]) -> Iterator[tuple[ir.Value, Array]]:
        """Run the nodes that `wanted` still needs. A state whose update needs a later product stays blank."""
        known, states = self._known, self._step.states
        read = readers(upstream(wanted, known))
        pending = (state for state in states if state.past in read and state.next.producer() in self._pending)
        carried = [state for state in pending if self._streamed.keys().isdisjoint(upstream([state.next], known))]
        if not (nodes := upstream([*wanted, *(state.next for state in carried)], known)):
            return
        read = readers(nodes)
        self._pending.difference_update(nodes)
        inputs, states = [value for value in known if value in read], tuple(s for s in states if s.past in read)
        # A view or a constant is computed again by whatever reads it later.
        own = (v for node in nodes if kind(node) not in VIEWS for v in node.outputs if v.name != "")
        results = list(dict.fromkeys([*filter(self._varies, own), *wanted, *(state.next for state in carried)]))
        kept: dict[ir.Value, Arrays] = {value: [] for value in results if value in wanted or self._is_needed(value)}
        region = Region([*inputs, *(state.past for state in states)], results, self._step.opsets)
        for index in range(self._count):
            if index % self._calls == 0:
                held = {state: state.blank() for state in states}
            found = dict(zip(results, region(*(known[v][index] for v in inputs), *held.values()), strict=True))
            held |= {state: found[state.next] for state in carried}
            for value, arrays in kept.items():
                arrays.append(found[value])
            yield from found.items()
        region.release()
        self._known = {value: arrays for value, arrays in known.items() if self._is_needed(value)} | kept

    def _is_needed(self, value: ir.Value) -> bool:
        """Whether something that is still to be computed reads the value, or a view of it."""
        return any(
            node in self._pending or (kind(node) in VIEWS and any(map(self._is_needed, node.outputs)))
            for node in self._reading[value]
        )


def _is_streamed(product: Product) -> bool:
    bias = optional(product.node, 2)
    return size(product.weight) > STREAMED_ELEMENTS and (bias is None or bias.const_value is not None)


def _multiply(product: Product, sources: Arrays) -> Arrays:
    node, tensor, (rows, columns) = product.node, product.weight.const_value, dims(product.weight)
    assert tensor is not None
    stacked, count = np.stack(sources), max(1, BLOCK_ELEMENTS // columns)
    inputs = stacked.reshape(-1, stacked.shape[-1])
    outputs = np.zeros((len(inputs), rows if product.is_flipped else columns), np.float32)
    with np.errstate(all="ignore"):
        for index, block in enumerate(blocks(tensor, count * columns)):
            part, weights = np.s_[:, index * count : (index + 1) * count], block.astype("f").reshape(-1, columns)
            if product.is_flipped:
                outputs[part] = inputs @ weights.T
            else:
                outputs += inputs[part] @ weights
    outputs = outputs.reshape(*stacked.shape[:-1], -1)
    outputs *= attribute(node, "alpha", 1.0)
    if (bias := constant(optional(node, 2))) is not None:
        outputs += attribute(node, "beta", 1.0) * bias.astype(np.float32)
    return list(outputs)
