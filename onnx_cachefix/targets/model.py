"""The fixed model around its nodes: interface, versions and metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph.assemble import assemble
from onnx_cachefix.graph.nodes import Opsets, operands, upstream
from onnx_cachefix.graph.ort import version_tuple
from onnx_cachefix.metadata import Metadata
from onnx_cachefix.options import Options
from onnx_cachefix.step.inputs import Input, Role
from onnx_cachefix.step.source import Source
from onnx_cachefix.targets.sizes import Sizes
from onnx_cachefix.version import __version__

# The first opset with the Attention, RMSNormalization and RotaryEmbedding operators.
LLM_OPSET = 23
# The first onnxruntime that loads each opset, from the first that was not widely supported.
OPSET_VERSIONS = {23: "1.23.2", 24: "1.24.4", 25: "1.24.4", 26: "1.25.1"}
LATER_OPSETS_VERSION = "1.32.0"


@dataclass(frozen=True)
class ContextPart:
    """The work that the context alone decides, for a file of its own."""

    inputs: Sequence[Input]
    # Each declared output, with the value that computes it.
    results: Mapping[ir.Value, ir.Value]
    # The same as inputs of the main graph.
    handed_on: Sequence[ir.Value]


@dataclass(frozen=True)
class Draft:
    """A fixed model's nodes and interface, before they are put into a graph."""

    inputs: Sequence[Input]
    states: Sequence[ir.Value]
    # Each declared output, with the value that computes it.
    results: Mapping[ir.Value, ir.Value]
    sizes: Sizes
    opsets: Opsets
    warnings: Sequence[str]
    max_positions: int | None = None
    # The oldest onnxruntime that has its operators, beyond their opset.
    operators_need: str | None = None
    context: ContextPart | None = None


@dataclass(frozen=True)
class Fixed:
    model: ir.Model
    sizes: Sizes
    metadata: Metadata
    # With --split-context, the model that runs once for each conversation.
    context: ir.Model | None = None


def finish(source: Source, options: Options, draft: Draft) -> Fixed:
    """Put the draft's nodes into graphs."""
    context, opset = draft.context, draft.opsets[""]
    inputs = [each.value for each in draft.inputs]
    if context is not None:
        moved = {each.name for each in context.inputs}
        read = {value for node in upstream(draft.results.values()) for value in operands(node)}
        inputs = [*(value for value in inputs if value in read or value.name not in moved), *context.handed_on]
    inputs += draft.states
    names = [value.name for value in (*inputs, *draft.results)]
    if clash := next((name for index, name in enumerate(names) if name in names[:index]), None):
        raise UnfixableError(
            f"The name '{clash}' would stand twice among the inputs and outputs. Rename it in the export."
        )
    opset_needs = OPSET_VERSIONS.get(opset, LATER_OPSETS_VERSION) if opset >= min(OPSET_VERSIONS) else None
    roles = {each.name: str(each.role) for each in draft.inputs}
    warnings = [*source.warnings, *draft.warnings]
    if options.split_context and context is None:
        warnings.append("--split-context changed nothing: no work depends on a context alone")
    metadata = Metadata(
        target=options.target,
        last_token_logits=options.last_token_logits,
        converted_to=options.dtype,
        max_positions=draft.max_positions,
        min_onnxruntime=max(filter(None, (draft.operators_need, opset_needs)), key=version_tuple, default=None),
        warnings=tuple(warnings),
        roles=roles,
        cache_length=draft.sizes.cache if isinstance(draft.sizes.cache, int) else None,
        has_context_file=context is not None,
        format_version=1 if _suits_format_1(draft, options) else 2,
    )

    def model(graph: ir.Graph, props: Mapping[str, str]) -> ir.Model:
        version = max(source.model.ir_version, 11 if opset >= LLM_OPSET else 8)
        return ir.Model(
            graph,
            ir_version=version,
            producer_name="onnx-cachefix",
            producer_version=__version__,
            metadata_props=dict(props),
        )

    main = model(assemble(inputs, draft.results, draft.opsets), {**source.model.metadata, **metadata.to_props()})
    if context is None:
        return Fixed(main, draft.sizes, metadata)
    first = assemble([each.value for each in context.inputs], context.results, draft.opsets)
    return Fixed(main, draft.sizes, metadata, model(first, {}))


def _suits_format_1(draft: Draft, options: Options) -> bool:
    """Whether a reader that knows only token ids, positions and full caches can drive the file."""
    roles = [each.role for each in draft.inputs if each.role is not Role.UNUSED]
    has_plain_inputs = options.target.is_folder or (
        len(roles) == 2 and set(roles) <= {Role.TOKENS, Role.POSITIONS, Role.ROW_POSITIONS}
    )
    has_other_state = any(str(state.name).startswith("state_") for state in draft.states)
    return has_plain_inputs and not (has_other_state or options.window_caches or options.quantize)
