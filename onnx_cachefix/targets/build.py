"""Build a target's model: run its passes, declare its interface, and lower each Op."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnx_cachefix.analysis.analyse import fall_back
from onnx_cachefix.analysis.program import Analysis, Bound, Fallback, Program
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph.nodes import Unsupported, upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.options import Options
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.configuration import Configuration
from onnx_cachefix.step.inputs import BATCH, CACHE, SEQUENCE
from onnx_cachefix.step.ops.experts import WrittenExperts
from onnx_cachefix.step.ops.guard import guard_outputs
from onnx_cachefix.step.ops.stages import show_stage
from onnx_cachefix.step.vmap import vmap
from onnx_cachefix.targets.conventions.call import Call
from onnx_cachefix.targets.conventions.declare import Sizes, decide, last_token_nodes, mapped_outputs, output_bounds
from onnx_cachefix.targets.fallback import draft_fallback, fallback_bounds
from onnx_cachefix.targets.finish import Draft, finish
from onnx_cachefix.targets.lowering.emitter import Emitter
from onnx_cachefix.targets.lowering.standard import LLM_OPSET
from onnx_cachefix.targets.opset import REDEFINED, move_to_opset
from onnx_cachefix.targets.pair import no_pair, require_pair
from onnx_cachefix.targets.target import Target


@dataclass(frozen=True)
class Built:
    """A model whose weights are still as the source has them."""

    fixed: Bundle
    # What was written. A program that cannot be mapped over tokens gives way to its source's fallback.
    analysis: Analysis
    # Those in the decoder and in the prefill graph.
    mixtures: Sequence[WrittenExperts] = ()
    # The second graph of a static pair, which joins the bundle once the weights of both are stored.
    prefill: Model | None = None


def build_model(analysis: Analysis, target: Target, options: Options, configuration: Configuration) -> Built:
    if isinstance(analysis, Program):
        try:
            drafts = _drafts(analysis, target, options, configuration)
            fixed, *others = graphs = [finish(analysis.source, options, draft) for draft in drafts]
            nodes = set(upstream(value for each in graphs for value in each.model.outputs))
            mixtures = [each for draft in drafts for each in draft.mixtures if each.result.producer() in nodes]
            return Built(fixed, analysis, mixtures, others[0].model if others else None)
        except Unsupported as problem:
            fallback = fall_back(analysis.source, str(problem))
            analysis = replace(
                fallback, encoder=analysis.encoder, embeddings=analysis.embeddings, vision=analysis.vision
            )
    assert isinstance(analysis, Fallback)
    if options.prefill_length:
        raise no_pair(f"the sizes stay as exported, since {analysis.reason}")
    sizes = _sizes(fallback_bounds(analysis), target, options)
    return Built(finish(analysis.source, options, draft_fallback(analysis, sizes, options)), analysis)


def _sizes(bounds: Mapping[str, Bound], target: Target, options: Options) -> Sizes:
    sizes = decide(options, bounds)
    if sizes.warnings and target.needs_free_sizes:
        raise UnfixableError(f"--target {options.target} needs free sizes, but {sizes.warnings[0]}. Use --target onnx.")
    if sizes.warnings and options.strict:
        raise UnfixableError(f"{sizes.warnings[0]}. Pin that size, or drop --strict.")
    return sizes


def _drafts(program: Program, target: Target, options: Options, configuration: Configuration) -> list[Draft]:
    """Return the decoder, and then the prefill graph of a pair."""
    if program.context_bound is not None:
        if options.strict:
            raise UnfixableError(f"The context keeps its exported length: {program.context_bound}. Drop --strict.")
        program = replace(program, warnings=(f"the context keeps its exported length: {program.context_bound}",))
    if program.beyond and not options.pins[SEQUENCE]:
        with contextlib.suppress(Unsupported):
            return _drafts(program.past_switch(), target, options, configuration)
    program = replace(program, step=program.step.copy())
    for rewrite in (*target.passes, move_to_opset):
        program = rewrite(program, options)
    show_stage("fused", program.step)
    program = replace(program, step=guard_outputs(program.step))

    bounds = {**output_bounds(program.step), **program.bounds}

    def lower(sizes: Sizes) -> Draft:
        return _lower(program, target, target.convention(program, sizes, options, configuration), options)

    if length := options.prefill_length:
        require_pair(program, bounds, length)
        sizes = _sizes(bounds, target, options)
        one, many = lower(sizes), lower(replace(sizes, sequence=length))
        return [replace(one, needs={*one.needs, *many.needs}), many]
    try:
        return [lower(_sizes(bounds, target, options))]
    except Unsupported as problem:
        if (program.source.step.rows, program.source.step.count) != (1, 1):
            raise
        # For one token any operator can stay as it is. The cache length lives only inside attention, so it stays free.
        return [lower(_sizes(bounds | dict.fromkeys((BATCH, SEQUENCE), Bound(1, str(problem))), target, options))]


def _lower(program: Program, target: Target, call: Call, options: Options) -> Draft:
    step, limit, interface = program.step, program.limit, call.interface
    if program.switch_length and isinstance(call.sizes.sequence, int):
        raise Unsupported(None, "Calls of one size cut or pad a prompt, which changes the choice by its length")
    may_move = options.opset is None and not any(node.op_type in REDEFINED for node in step.nodes())
    moves = may_move and target.wants_llm_opset(step)
    emitter = Emitter(program, call, target.lowerings, max(step.opsets[""], LLM_OPSET if moves else 0))
    mapper = vmap(step, call.axes, emitter.lower, last_token_nodes(step))
    computed = dict(zip(interface.results, mapped_outputs(step, mapper), strict=True))
    splits = options.split_context or bool(program.attended and target.encoder and target.encoder.holds_context)
    limited = [f"positions must stay below {limit.count}: {limit.reason}"] if limit else []
    return Draft(
        interface,
        computed | {port.present: emitter.presents[port] for port in interface.all_ports},
        {**step.opsets, "": emitter.opset},
        warnings=[*call.sizes.warnings, *limited, *program.warnings, *emitter.warnings],
        max_positions=program.max_positions,
        switch_length=program.switch_length,
        max_cache_length=program.bounds[CACHE].size if CACHE in program.bounds else None,
        needs=emitter.needs,
        context=emitter.context.split(mapper) if splits else None,
        mixtures=emitter.mixtures,
    )
