"""Write the fallback: the source's step as it is, at its exported sizes."""

from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.analysis import Fallback
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import dims, dtype, is_static
from onnx_cachefix.mixers.attention.fallback import as_cache
from onnx_cachefix.options import Options
from onnx_cachefix.step.function import Kind, State, Step
from onnx_cachefix.step.inputs import BATCH, CACHE, CONTEXT_ROLES, SEQUENCE
from onnx_cachefix.targets.call import END, KINDS, cache_name, started_afresh, state_name
from onnx_cachefix.targets.model import Draft, Fixed, finish
from onnx_cachefix.targets.sizes import Bound, decide
from onnx_cachefix.weights.precision import convert


def emit_fallback(fallback: Fallback, options: Options) -> Fixed:
    step = fallback.source.step.copy()
    exported = {BATCH: step.rows, SEQUENCE: step.count, CACHE: fallback.length}
    sizes = decide(options, {name: Bound(size, fallback.reason) for name, size in exported.items() if size})
    if options.per_row_positions and len(dims(step.position)) < 2:
        raise UnfixableError(f"Rows cannot have positions of their own: {fallback.reason}. Drop --per-row-positions.")
    if options.split_context and step.with_roles(CONTEXT_ROLES):
        raise UnfixableError(f"The context cannot be split off: {fallback.reason}. Drop --split-context.")
    outputs = list(step.outputs)
    leads_with_tokens = is_static(outputs[0]) and dims(outputs[0])[:-1][:2] == (step.rows, step.count)
    if options.last_token_logits and step.count > 1 and leads_with_tokens:
        rows, _, *rest = dims(outputs[0])
        outputs[0] = build.typed(op("Slice", outputs[0], [-1], [END], [1]), dtype(outputs[0]), (rows, 1, *rest))
        outputs[0].name = step.outputs[0].name
    states = _named_states(fallback, step)
    for name, (past, present) in states.items():
        past.name = name
        outputs.append(build.typed(op("Identity", present), dtype(past), dims(past)))
        outputs[-1].name = f"present_{name}"
    if options.dtype is not None:
        convert(replace(step, outputs=tuple(outputs), states=()), options.dtype)
    results = {
        ir.Value(name=value.name, type=ir.TensorType(dtype(value)), shape=value.shape): value for value in outputs
    }
    pasts = [past for past, _ in states.values()]
    return finish(fallback.source, options, Draft(step.inputs, pasts, results, sizes, step.opsets, sizes.warnings))


def _named_states(fallback: Fallback, step: Step) -> dict[str, tuple[ir.Value, ir.Value]]:
    """Each state's input and its next value, in the contract's order. Rewires the step in place."""
    layouts = {layout.state: layout for layer in fallback.caches for layout in layer}
    by_state = {
        index: as_cache(state, layouts[index]) if state.kind is Kind.SLOTS else _with_rows(state, step)
        for index, state in enumerate(step.states)
    }
    named = {
        cache_name(number, kind): by_state.pop(layout.state)
        for number, layer in enumerate(fallback.caches)
        for kind, layout in zip(KINDS, layer, strict=False)
    }
    return named | {state_name(number): pair for number, pair in enumerate(by_state.values())}


def _with_rows(state: State, step: Step) -> tuple[ir.Value, ir.Value]:
    """A history or a recurrent state with an axis for the rows, which starts afresh at position 0."""
    own, element = dims(state.past), dtype(state.past)
    if own[:1] != (step.rows,) and step.rows > 1:
        raise UnfixableError(f"The state '{state.frozen and state.frozen.name}' is one for all rows. Export one row.")
    shape = own if own[:1] == (step.rows,) else (1, *own)
    past = build.variable(element, shape)
    slots = op("Reshape", step.position, [step.rows if len(dims(step.position)) == 2 else 1, -1])
    fresh = build.typed(started_afresh(past, build.cast(slots, ir.DataType.INT64), state.initial), element, shape)
    build.replace(state.past, build.reshape(fresh, own))
    return past, build.reshape(state.next, shape)
