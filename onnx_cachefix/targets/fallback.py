"""Write the fallback: the source's step as it is, at its exported sizes."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.analysis.attention.fallback import as_cache
from onnx_cachefix.analysis.program import Bound, Fallback
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import kind
from onnx_cachefix.graph.tensors import END, INT64
from onnx_cachefix.graph.values import dims, dtype, is_static, size
from onnx_cachefix.operators.table import SCATTERS
from onnx_cachefix.options import Options
from onnx_cachefix.run.ports import Interface
from onnx_cachefix.step.function import Dependence, State, Step, slot_input
from onnx_cachefix.step.inputs import BATCH, CACHE, CONTEXT_ROLES, SEQUENCE, Role
from onnx_cachefix.step.moves import turning_points
from onnx_cachefix.step.ops.guard import can_spoil, spoiled_unless
from onnx_cachefix.step.ops.op import PortKind
from onnx_cachefix.targets.conventions.call import buffer_port, numbered, started_afresh
from onnx_cachefix.targets.conventions.declare import Sizes
from onnx_cachefix.targets.finish import Draft
from onnx_cachefix.targets.opset import at_opset
from onnx_cachefix.weights.precision import convert, keep_in_float32
from onnx_cachefix.weights.ranges import measure_ranges


def fallback_bounds(fallback: Fallback) -> dict[str, Bound]:
    exported = {BATCH: fallback.source.step.rows, SEQUENCE: fallback.source.step.count, CACHE: fallback.length}
    return {name: Bound(size, fallback.reason) for name, size in exported.items() if size}


def draft_fallback(fallback: Fallback, sizes: Sizes, options: Options) -> Draft:
    step = fallback.source.step.copy()
    if options.per_row_positions and len(dims(step.position)) < 2:
        raise UnfixableError(f"Rows cannot have positions of their own: {fallback.reason}. Drop --per-row-positions.")
    if options.split_context and step.with_roles(CONTEXT_ROLES):
        raise UnfixableError(f"The context cannot be split off: {fallback.reason}. Drop --split-context.")
    ranges = measure_ranges(fallback.source.step, fallback.length, options.precision, fallback.likely_embeddings)
    step = at_opset(keep_in_float32(step, ranges.large), options.opset)
    outputs = list(step.outputs)
    leads_with_tokens = is_static(outputs[0]) and dims(outputs[0])[:-1][:2] == (step.rows, step.count)
    if options.last_token_logits and step.count > 1 and leads_with_tokens:
        rows, _, *rest = dims(outputs[0])
        outputs[0] = build.typed(op("Slice", outputs[0], [-1], [END], [1]), dtype(outputs[0]), (rows, 1, *rest))
        outputs[0].name = step.outputs[0].name
    states = _states(fallback, step)
    presents = [build.typed(op("Identity", present), dtype(past), dims(past)) for _, past, present in states]
    if options.precision is not None:
        convert(replace(step, outputs=(*outputs, *presents), states=()), options.precision)
    outputs = _guarded(outputs, step, fallback)
    numbers = numbered(held for held, *_ in states)
    ports = tuple(buffer_port(held, next(numbers), past) for held, past, _ in states)
    results = tuple(ir.Value(name=value.name, type=ir.TensorType(dtype(value)), shape=value.shape) for value in outputs)
    interface = Interface(inputs=step.inputs, results=results, ports=ports, cache_length=sizes.pinned_cache)
    computed = zip((*results, *(port.present for port in ports)), (*outputs, *presents), strict=True)
    return Draft(interface, dict(computed), step.opsets, warnings=[*sizes.warnings, *ranges.warnings])


def _guarded(outputs: Sequence[ir.Value], step: Step, fallback: Fallback) -> list[ir.Value]:
    """Return the outputs, spoiled for a call that goes past the end of a cache which neither wraps nor rolls."""
    source = fallback.source.step
    dependence = Dependence.of(source)
    writes = {source.states[layer[0].state].write: layer[0].shape[2] for layer in fallback.caches}
    ends = [end for node, end in writes.items() if kind(node) in SCATTERS and not turning_points(node, dependence)]
    if not ends:
        return list(outputs)
    slots = op("Reshape", build.cast(step.position, INT64), [-1])
    newest = op("ReduceMax", slots, keepdims=0) if size(step.position) > 1 else op("Squeeze", slots)
    is_inside = op("Less", newest, min(ends) - (step.count - 1) * (slot_input(step.inputs).role is Role.START))

    def guarded(value: ir.Value) -> ir.Value:
        result = build.typed(spoiled_unless(is_inside, value, dtype(value)), dtype(value), dims(value))
        result.name, value.name = value.name, None
        return result

    return [guarded(value) if can_spoil(value) else value for value in outputs]


def _states(fallback: Fallback, step: Step) -> list[tuple[PortKind, ir.Value, ir.Value]]:
    """Each state's kind, its input and its next value, in the contract's order. Rewires the step in place."""
    layouts = [layout for layer in fallback.caches for layout in layer]
    by_state = {layout.state: (PortKind.SLOTS, *as_cache(step.states[layout.state], layout)) for layout in layouts}
    by_state |= {
        n: (PortKind.OTHER, *_with_rows(each, step)) for n, each in enumerate(step.states) if n not in by_state
    }
    pairs = (zip((PortKind.KEYS, PortKind.VALUES), layer, strict=False) for layer in fallback.caches)
    return [
        *((held, *by_state.pop(layout.state)[1:]) for pair in pairs for held, layout in pair),
        *(by_state[n] for n in sorted(by_state)),
    ]


def _with_rows(state: State, step: Step) -> tuple[ir.Value, ir.Value]:
    """A history or a recurrent state with an axis for the rows, which starts afresh at position 0."""
    own, element = dims(state.past), dtype(state.past)
    if own[:1] != (step.rows,) and step.rows > 1:
        raise UnfixableError(f"The state '{state.frozen and state.frozen.name}' is one for all rows. Export one row.")
    shape = own if own[:1] == (step.rows,) else (1, *own)
    past = build.variable(element, shape)
    slots = op("Reshape", step.position, [step.rows if len(dims(step.position)) == 2 else 1, -1])
    fresh = build.typed(started_afresh(past, build.cast(slots, INT64), state.initial), element, shape)
    build.replace(state.past, build.reshape(fresh, own))
    return past, build.reshape(state.next, shape)
