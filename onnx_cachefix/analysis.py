"""Understand an export: find its attention, cut it out, and shrink the rest to one token."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx_cachefix.files.read import Model, read
from onnx_cachefix.graph.nodes import Flow, Program, Unsupported, dims, operands
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.mixers.attention.cut import cut, wire
from onnx_cachefix.mixers.attention.fallback import OpenCache, open_caches
from onnx_cachefix.mixers.attention.find import Trace, find_attention, refuse
from onnx_cachefix.mixers.attention.layers import Layer, describe_layers, exported_length
from onnx_cachefix.mixers.attention.leftovers import refuse_leftovers
from onnx_cachefix.mixers.attention.probe import Probe, ScoreProbe
from onnx_cachefix.mixers.attention.state import State
from onnx_cachefix.mixers.attention.view import View, require_products
from onnx_cachefix.step.source import Source, no_cache, open_source
from onnx_cachefix.tokens.positions import PositionLimit, position_limit, replace_counting
from onnx_cachefix.tokens.shrink import shrink


@dataclass(frozen=True)
class Understood:
    """A one-token program with a placeholder for each attention layer, and the layers' records."""

    source: Source
    states: tuple[State, ...]
    program: Program
    layers: tuple[Layer, ...]
    limit: PositionLimit | None

    @property
    def length(self) -> int | None:
        return exported_length([layer.slots for layer in self.layers])


@dataclass(frozen=True)
class Opened:
    """The source as it is, at its exported sizes, with each cache an input."""

    source: Source
    states: tuple[State, ...]
    caches: Sequence[tuple[OpenCache, OpenCache]]
    # Why it was not understood.
    reason: str
    # No layer has a record.
    layers: tuple[Layer, ...] = ()

    @property
    def length(self) -> int:
        return min(dims(key.past)[2] for key, _ in self.caches)


Analysis = Understood | Opened


def analyse(model: Model) -> Analysis:
    """Consumes the model: its nodes are rewritten in place."""
    source, trace = _find(model)
    try:
        return _understand(source, trace)
    except Unsupported as reason:
        return open_only(model.path, str(reason))


def open_only(path: Path, reason: str) -> Opened:
    """Starts from the file again, since the attempt to understand it has rewritten the graph."""
    source, trace = _find(read(path))
    try:
        caches = open_caches(source.program, trace.sites)
    except Unsupported as problem:
        raise refuse(reason if str(problem) == reason else f"{reason}, and {problem}") from problem
    return Opened(source, tuple(write.state for write in trace.writes), caches, reason)


def _find(model: Model) -> tuple[Source, Trace]:
    source = open_source(model)
    try:
        trace = find_attention(source.program)
        refuse_leftovers(source.program, trace, source.model.graph_metadata)
    except (Unsupported, EvaluationError) as problem:
        raise refuse(f"The cache writes cannot be followed: {problem}") from problem
    if not trace.sites:
        raise no_cache(model.path)
    return source, trace


def _understand(source: Source, trace: Trace) -> Understood:
    program, flow = source.program, Flow.of(source.program)
    views = []
    for site in trace.sites:
        try:
            probe = Probe(site, program, flow)
            require_products(probe)
            views.append((probe, ScoreProbe(site, program, flow)))
        except EvaluationError as error:
            raise Unsupported(site.mix, f"cannot be run alone: {error}") from error
    probes = [probe for probe, _ in views]
    cut(probes)
    for node in program.nodes():
        if any(map(trace.has_slots, operands(node))):
            raise Unsupported(node, "reads cache slots outside attention")
    replace_counting(program)
    program, owned = shrink(program, list(dict.fromkeys(value for probe in probes for value in probe.data)))
    layers = describe_layers([View(probe, scores, owned) for probe, scores in views])
    wire(program, layers)
    limit = position_limit(program, exported_length([layer.slots for layer in layers]) or 0)
    return Understood(source, tuple(write.state for write in trace.writes), program, tuple(layers), limit)
