"""Follow each write forward to the attention that reads it: the key meets the query, the value meets the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph.fold import positions_from
from onnx_cachefix.graph.lower import lower_compounds, lower_einsums
from onnx_cachefix.graph.nodes import Flow, Program, describe, dims, downstream, kind, operand, operands, upstream
from onnx_cachefix.graph.region import Region
from onnx_cachefix.mixers.attention.writes import Write, as_write

# Where these meet scores and a cache, the cache only shifts or masks the scores.
BIASES = ("Add", "Sub", "Where")


@dataclass(frozen=True, eq=False)
class Site:
    """One attention layer. `product` multiplies the query by `keys`, and `mix` the weights by `values`."""

    product: ir.Node
    mix: ir.Node
    query: ir.Value
    keys: ir.Value
    values: ir.Value
    key_write: Write
    value_write: Write


@dataclass
class Trace:
    """Which values have an axis of cache slots, and why."""

    writes: list[Write] = field(default_factory=list)
    cached: dict[ir.Value, frozenset[Write]] = field(default_factory=dict)
    # The node that made the scores, with its query and its keys.
    scores: dict[ir.Value, tuple[ir.Node, ir.Value, ir.Value]] = field(default_factory=dict)
    sites: list[Site] = field(default_factory=list)

    def has_slots(self, value: ir.Value) -> bool:
        return value in self.cached or value in self.scores


def find_attention(program: Program) -> Trace:
    """The attention layers, in the order that they run."""
    lower_compounds(program)
    trace = _trace(program)
    if any(kind(node) == "Einsum" for site in trace.sites for node in (site.product, site.mix)):
        lower_einsums(program, trace.cached)
        trace = _trace(program)
    return trace


def refuse(problem: str) -> UnfixableError:
    return UnfixableError(
        f"{problem}. A fixed file would run and be wrong, so none was written. "
        "Export the model again with its state as inputs and outputs."
    )


def _trace(program: Program) -> Trace:
    flow, trace = Flow.of(program), Trace()
    for node in program.nodes():
        inputs = operands(node)
        caches = [value for value in inputs if value in trace.cached]
        scores = [value for value in inputs if value in trace.scores]
        fresh = [value for value in inputs if value in flow.token and not trace.has_slots(value)]
        writes = frozenset(write for value in caches for write in trace.cached[value])
        if scores and caches and kind(node) not in BIASES:
            _add_site(trace, program, flow, node, *trace.scores[scores[0]], caches[0])
        elif scores:
            trace.scores.update(dict.fromkeys(node.outputs, trace.scores[scores[0]]))
        elif write := as_write(node, flow, trace.cached):
            trace.writes.append(write)
            trace.cached[node.outputs[0]] = writes | {write}
        elif node.op_type.endswith("Attention") and fresh and set(node.inputs[1:3]) <= set(caches):
            _add_site(trace, program, flow, node, node, fresh[0], operand(node, 1), operand(node, 2))
        elif caches and fresh:
            trace.scores.update(dict.fromkeys(node.outputs, (node, fresh[0], caches[0])))
        elif caches:
            trace.cached.update(dict.fromkeys(node.outputs, writes))
    return trace


def _add_site(trace: Trace, program: Program, flow: Flow, mix: ir.Node, product: ir.Node, *sides: ir.Value) -> None:
    query, keys, values = sides
    writes = []
    for side in (keys, values):
        candidates = [write for write in reversed(trace.writes) if write in trace.cached[side]]
        found = next((w for w in candidates if len(candidates) == 1 or _reaches(w, side, program, flow)), None)
        if found is None:
            raise refuse(f"The attention at {describe(mix)} reads cache slots that no write fills")
        writes.append(found)
    trace.sites.append(Site(product, mix, query, keys, values, *writes))


def cone(outputs: Sequence[ir.Value], sources: Sequence[ir.Value], flow: Flow) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes between `sources` and `outputs`, and the other token data that they read."""
    nodes = upstream(outputs, set(sources))
    inside = downstream(nodes, *sources)
    nodes = [node for node in nodes if node.outputs[0] in inside]
    foreign = (value for node in nodes for value in operands(node) if value in flow.token and value not in inside)
    return nodes, list(dict.fromkeys(foreign))


def _reaches(write: Write, side: ir.Value, program: Program, flow: Flow) -> bool:
    """In one buffer for all layers, every earlier write is upstream. Only running it shows whose data is read."""
    _, foreign = cone([side], [write.update], flow)
    region = Region([write.update, program.position, *foreign], [side], program.opsets)
    rest = [positions_from(0, program), *(np.zeros(dims(value)) for value in foreign)]
    empty, filled = (region(np.full(dims(write.update), fill), *rest)[0] for fill in (0, 1))
    return not np.array_equal(empty, filled)
