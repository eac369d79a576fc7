"""Give an export with no cache a step, or say why no cache can be right."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx_cachefix.errors import NoCacheError
from onnx_cachefix.files.read import Model
from onnx_cachefix.frontends.frozen.signature import read_signature
from onnx_cachefix.frontends.layouts import find_layouts, with_usual_layouts
from onnx_cachefix.frontends.roles import Undecided, data_inputs
from onnx_cachefix.frontends.sizes import Extents, guesses, has_symbol
from onnx_cachefix.frontends.source import Hints, Source
from onnx_cachefix.frontends.whole.diagnosis import self_attention
from onnx_cachefix.frontends.whole.inputs import text_roles
from onnx_cachefix.frontends.whole.step import Rewritten, first_valid
from onnx_cachefix.frontends.whole.study import LENGTHS
from onnx_cachefix.frontends.whole.witnesses import KEEP, text_stepper, whole_texts
from onnx_cachefix.graph.nodes import Unknown, Unsupported, describe, kind, operand, upstream
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.operators.table import SCATTERS
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import CACHE
from onnx_cachefix.step.layout import TokenLayout
from onnx_cachefix.step.refusals import refusal
from onnx_cachefix.step.uses import Uses


def recover_whole(model: Model, hints: Hints) -> Source | None:
    """Returns None if the export has buffers for its keys, or no attention over the tokens of a call."""
    uses = Uses(model.inputs, model.outputs)
    if not uses.attentions or (changed_buffer(model, hints) and _has_buffer(uses)):
        return None
    if layouts := _unusual_layouts(model, uses, hints):
        source = _recover(with_usual_layouts(model, layouts), hints)
        return source and replace(source, layouts=layouts)
    return _recover(model, hints)


def _unusual_layouts(model: Model, uses: Uses, hints: Hints) -> dict[str, TokenLayout]:
    """Return no layouts unless the input's is unusual: otherwise an output with another is likely to be keys."""
    try:
        data = data_inputs(uses, hints.roles)
    except Undecided:
        return {}
    layouts = find_layouts(model, data) if len(data[0].shape or ()) > 2 else {}
    return layouts if data[0].name in layouts else {}


def _recover(model: Model, hints: Hints) -> Source | None:
    uses = Uses(model.inputs, model.outputs)
    try:
        export = Step(text_roles(uses, hints.roles), model.outputs, model.opsets)
        rewritten = rewrite_whole(export)
        require_no_buffers(model, hints)
    except (Undecided, Unsupported, InvalidNode, Unknown) as problem:
        layers = {} if _has_buffer(uses) else self_attention(model)
        if layers is None and isinstance(problem, InvalidNode) and has_symbol(export.tokens, 1):
            raise refusal(
                f"The export declares a free number of tokens, but tracing has fixed it inside: {problem}",
                "Export it again with dynamo=True, or with a fixed length",
            ) from problem
        if not layers:
            return None
        if not any(layers.values()):
            raise NoCacheError(
                f"'{model.path}' has no cache, and none could be right: at {describe(next(iter(layers)))} each token "
                "attends to later ones too, as in an encoder. If it is a decoder, export it with its causal mask."
            ) from None
        if isinstance(problem, Unsupported):
            raise refusal(str(problem), f"{KEEP}, and give it the whole text in each call") from problem
        raise
    shown = replace(export, outputs=tuple(export.outputs[index] for index in rewritten.kept))
    return rewritten.source("whole", model, whole_texts(text_stepper(shown, rewritten), rewritten))


def rewrite_whole(export: Step) -> Rewritten:
    return first_valid(export, _sizes(export))


def changed_buffer(model: Model, hints: Hints) -> str | None:
    """A buffer that torch's signature lists as changed, and that the user has not declared constant."""
    signature = read_signature(model)
    changed = (each.buffer for each in signature.mutations) if signature else ()
    return next((name for name in changed if name not in hints.constants), None)


def require_no_buffers(model: Model, hints: Hints) -> None:
    """The source is frozen in such a buffer too, so it could not be a witness against it."""
    if (name := changed_buffer(model, hints)) is not None:
        raise refusal(
            f"The model changes its buffer '{name}' in each call, and the export has frozen it",
            f"Pass --assume-constant {name} if no call reads what an earlier one left there",
        )


def _sizes(export: Step) -> Iterator[tuple[Extents, Sequence[int]]]:
    """Yield extents, with the lengths to study. Tracing may have fixed inside what the inputs declare to be free."""
    tried = guesses(export, Extents(unexplained=CACHE))
    if has_symbol(export.tokens, 1):
        yield from ((each, LENGTHS) for each in {(each.rows, each.unexplained): each for each in tried}.values())
    yield from ((each, [each.tokens]) for each in tried if each.tokens > 1)


def _has_buffer(uses: Uses) -> bool:
    """Whether the first attention's keys come out of a scatter of the inputs' data into a constant or an input."""
    scatters = (node for node in upstream(uses.keys_of(uses.attentions[0])[:1]) if kind(node) in SCATTERS)
    return any(uses.sources(node.outputs[0]) - uses.sources(operand(node, 0)) for node in scatters)
