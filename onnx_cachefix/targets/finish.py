"""The fixed model around its nodes: its inputs, their layouts, its versions and its metadata."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.frontends.source import Source
from onnx_cachefix.graph.assemble import assemble
from onnx_cachefix.graph.build import like, op
from onnx_cachefix.graph.fold import MAX_ELEMENTS
from onnx_cachefix.graph.nodes import Opsets, kind, operand, operands, upstream
from onnx_cachefix.graph.ort import ir_version_needing, version_tuple
from onnx_cachefix.graph.paths import readers
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import load, shape_of
from onnx_cachefix.graph.values import declared_shape, dtype
from onnx_cachefix.options import Options
from onnx_cachefix.run.bundle import Bundle, Member, as_fixed
from onnx_cachefix.run.metadata import FORMAT_VERSION, Metadata
from onnx_cachefix.run.ports import Interface
from onnx_cachefix.run.purposes import CONTEXT_WORK
from onnx_cachefix.step.inputs import BATCH, CONTEXT, CONTEXT_ROLES, Role, TokenLayout
from onnx_cachefix.step.ops.experts import WrittenExperts
from onnx_cachefix.targets.layouts import as_in_file
from onnx_cachefix.targets.lowering.emitter import ContextPart
from onnx_cachefix.targets.lowering.standard import LLM_OPSET
from onnx_cachefix.targets.opset import ir_version_of, restate
from onnx_cachefix.version import __version__
from onnx_cachefix.weights.quantise import PACKED_VERSION

# The first onnxruntime that loads each opset, from the first that was not widely supported.
OPSET_VERSIONS = {23: "1.23.2", 24: "1.24.4", 25: "1.24.4", 26: "1.25.1"}
LATER_OPSETS_VERSION = "1.32.0"
LLM_IR_VERSION = 11


@dataclass(frozen=True)
class Draft:
    """A fixed model's interface and nodes, before they are assembled."""

    interface: Interface
    # Each declared output, with the value that computes it.
    computed: Mapping[ir.Value, ir.Value]
    opsets: Opsets
    warnings: Sequence[str]
    max_positions: int | None = None
    switch_length: int | None = None
    max_cache_length: int | None = None
    # The oldest onnxruntime that has each of its operators, beyond their opset.
    needs: Collection[str] = ()
    context: ContextPart | None = None
    mixtures: Sequence[WrittenExperts] = ()


def finish(source: Source, options: Options, draft: Draft) -> Bundle:
    if source.layouts and draft.interface.padding is None:
        draft = _with_layouts(draft, source.layouts)
    interface, part, opset = draft.interface, draft.context, draft.opsets[""]
    _cast_before_transposing(upstream(draft.computed.values()))
    if options.opset is not None:
        restate(draft.computed.values(), source.step.opsets[""], opset)
    defaults, lost = _defaults(source, interface)
    needs = [*draft.needs, *([OPSET_VERSIONS.get(opset, LATER_OPSETS_VERSION)] if opset >= LLM_OPSET else [])]
    needs += [PACKED_VERSION] if source.inherited.quantized_to else []
    oldest = max(needs, key=version_tuple, default=None)
    # A source that we wrote may have a higher one, for the sake of operators that are gone now.
    version = min(source.model.ir_version, LLM_IR_VERSION) if options.opset is None else ir_version_of(opset)
    version = max(version, ir_version_needing(oldest))

    def assembled(inputs: Sequence[ir.Value], computed: Mapping[ir.Value, ir.Value]) -> Model:
        own = {name: defaults[name] for value in inputs if (name := str(value.name)) in defaults}
        path, files, outputs = source.model.path, source.model.data_files, assemble(inputs, computed)
        return Model(path, tuple(inputs), outputs, draft.opsets, version, data_files=files, defaults=own)

    members = [Member(CONTEXT_WORK, assembled([each.value for each in part.inputs], part.results))] if part else []
    main = assembled(_inputs(draft), _in_source_order(draft, source))
    metadata = Metadata(
        format_version=FORMAT_VERSION,
        version=__version__,
        target=str(options.target),
        logits="last" if options.last_token_logits else "all",
        converted_to=options.precision or source.inherited.converted_to,
        quantized_to=source.inherited.quantized_to,
        opset=options.opset,
        max_positions=draft.max_positions,
        switch_length=draft.switch_length,
        max_cache_length=draft.max_cache_length,
        min_onnxruntime=oldest,
        roles=interface.describe()["inputs"],
        cache_length=interface.cache_length,
        context="split" if part else None,
        warnings=list(dict.fromkeys([*source.warnings, *draft.warnings, *_idle_flags(draft, options), *lost])),
        interface=interface.describe(),
    )
    fixed = as_fixed(replace(main, metadata={**source.model.metadata, **metadata.to_props()}), members)
    for member in members:
        fixed = fixed.with_member(member)
    return fixed


def _with_layouts(draft: Draft, layouts: Mapping[str, TokenLayout]) -> Draft:
    """Return the draft with its rows and tokens where the source has them. Rewires the inputs' readers in place."""
    interface, computed, moved = draft.interface, dict(draft.computed), {}
    inputs = [each.value for each in interface.inputs]
    for old in (value for value in (*inputs, *interface.results) if value.name in layouts):
        layout = layouts[str(old.name)]
        moved[old] = as_in_file(old, layout)
        if old not in inputs:
            computed[old] = op("Transpose", computed[old], perm=layout.from_step(len(declared_shape(old))))
    if (part := draft.context) is not None:
        own = (replace(e, value=as_in_file(e.value, layouts[e.name])) if e.name in layouts else e for e in part.inputs)
        draft = replace(draft, context=replace(part, inputs=list(own)))
    interface = replace(
        interface,
        inputs=tuple(replace(each, value=moved.get(each.value, each.value)) for each in interface.inputs),
        results=tuple(moved.get(value, value) for value in interface.results),
        layouts=layouts,
    )
    return replace(draft, interface=interface, computed={moved.get(old, old): new for old, new in computed.items()})


def _cast_before_transposing(nodes: Sequence[ir.Node]) -> None:
    """Swap each Transpose and Cast before a MatMul. On CUDA onnxruntime does that itself, and may break the graph."""
    for product in (node for node in nodes if kind(node) == "MatMul"):
        for index, side in enumerate(operands(product)):
            cast = side.producer()
            turn = operand(cast, 0).producer() if cast and kind(cast) == "Cast" else None
            if cast and turn and kind(turn) == "Transpose" and operand(turn, 0).const_value is None:
                product.replace_input_with(index, like(turn, *like(cast, operand(turn, 0)))[0])


def _inputs(draft: Draft) -> list[ir.Value]:
    """The main graph's inputs. Refuses those that cannot be."""
    inputs, pasts = [each.value for each in draft.interface.inputs], [port.past for port in draft.interface.all_ports]
    if draft.context is not None:
        moved, read = {each.name for each in draft.context.inputs}, readers(upstream(draft.computed.values()))
        inputs = [*(value for value in inputs if value in read or value.name not in moved), *draft.context.handed_on]
    names = Counter(value.name for value in (*inputs, *pasts, *draft.computed))
    if clash := next((name for name, count in names.items() if count > 1), None):
        raise UnfixableError(
            f"The name '{clash}' would stand twice among the inputs and outputs. Rename it in the export."
        )
    for past in pasts:
        if (elements := math.prod(dim for dim in declared_shape(past) if isinstance(dim, int))) > MAX_ELEMENTS:
            raise UnfixableError(
                f"'{past.name}' would hold {elements:,} numbers, which no runtime can allocate. Pin smaller sizes."
            )
    return [*inputs, *pasts]


def _in_source_order(draft: Draft, source: Source) -> Mapping[ir.Value, ir.Value]:
    """The outputs, with the logits back in their place, unless a runtime places the tokens and wants them first."""
    results = {value.name: value for value in draft.interface.results if draft.interface.padding is None}
    own = (results[value.name] for value in source.model.outputs if value.name in results)
    return {**{value: draft.computed[value] for value in own}, **draft.computed}


def _idle_flags(draft: Draft, options: Options) -> Iterator[str]:
    if options.window_caches and not any(port.window for port in draft.interface.ports):
        yield "--window-caches changed nothing: no fused layer has a window shorter than its own cache"
    if options.split_context and draft.context is None:
        yield "--split-context changed nothing: no work depends on a context alone"


def _defaults(source: Source, interface: Interface) -> tuple[dict[str, ir.TensorProtocol], list[str]]:
    """The defaults that stay, in their inputs' types, and a warning for each that cannot."""
    kept: dict[str, ir.TensorProtocol] = {}
    given = {each: source.model.defaults[each.name] for each in interface.inputs if each.name in source.model.defaults}
    for each, tensor in given.items():
        sizes = zip(each.shape, shape_of(tensor), strict=False)
        fits = all(dim in (size, CONTEXT) or (dim, size) == (BATCH, 1) for dim, size in sizes)
        if each.role is Role.UNUSED or (fits and each.role in CONTEXT_ROLES):
            kept[each.name] = ir.Tensor(load(tensor).astype(dtype(each.value).numpy()))
    lost = (each.name for each in given if each.name not in kept)
    return kept, [f"the input '{name}' must now be fed: its default suits the exported sizes alone" for name in lost]
