"""Give an export with no cache a step, or say why no cache can be right."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import NoCacheError, refusal
from onnx_cachefix.frontends.frozen.signature import read_signature
from onnx_cachefix.frontends.layouts import find_layouts, with_usual_layouts
from onnx_cachefix.frontends.paired.pairs import without_idle_pairs
from onnx_cachefix.frontends.roles import PlacedBy, Undecided, data_inputs, text_roles
from onnx_cachefix.frontends.sizes import Extents, guesses, has_symbol
from onnx_cachefix.frontends.source import Hints, Source
from onnx_cachefix.frontends.whole.step import SLOTS, Rewritten, first_valid
from onnx_cachefix.frontends.whole.study import LENGTHS, Folded
from onnx_cachefix.frontends.whole.witnesses import KEEP, text_stepper, whole_texts
from onnx_cachefix.graph.nodes import Unknown, Unsupported, describe, kind, operand, operands, upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import Dims, dims, is_static
from onnx_cachefix.operators.table import PRODUCTS, SCATTERS
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import CACHE, TokenLayout
from onnx_cachefix.step.ops.attention import HIDDEN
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
    busy = without_idle_pairs(model)
    uses = Uses(busy.inputs, busy.outputs)
    try:
        export = Step(text_roles(uses, hints.roles, PlacedBy.TEXT), busy.outputs, model.opsets)
        rewritten = rewrite_whole(export)
        require_no_buffers(model, hints, returned=len(model.inputs) - len(busy.inputs))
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


def changed_buffer(model: Model, hints: Hints, returned: int = 0) -> str | None:
    """A buffer that torch's signature lists as changed, and that the user has not declared constant.

    `returned` is the number of inputs that may come back changed.
    """
    if (signature := read_signature(model)) is None:
        return None
    known = signature.returned if len(signature.returned) <= returned else ()
    changed = (each.buffer for each in signature.mutations if each not in known)
    return next((name for name in changed if name not in hints.constants), None)


def require_no_buffers(model: Model, hints: Hints, returned: int) -> None:
    """The source is frozen in such a buffer too, so it could not be a witness against it."""
    if (name := changed_buffer(model, hints, returned)) is not None:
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


def self_attention(model: Model) -> dict[ir.Node, bool] | None:
    """Each Softmax in which a call's tokens attend to each other and no more, with whether it is causal anywhere.

    The text is the longest that works, since a prefix may see both ways. Returns None if no length does.
    """
    export = Step.without_roles(model)
    declared = [each.shape[1] for each in export.inputs if each.rank in (2, 3)]
    fixed = [dim for dim in declared if isinstance(dim, int)]
    for length in fixed[:1] if fixed == declared else (SLOTS, SLOTS // 2, SLOTS // 4, *LENGTHS):
        with contextlib.suppress(InvalidNode, Unknown, EvaluationError):
            return _measure(Folded.at(export, Extents(unexplained=CACHE).of_text(length)).step) if length > 1 else {}
    return None


def _measure(step: Step) -> dict[ir.Node, bool]:
    uses = Uses.of(step)
    products = {node.outputs[0] for node in uses.nodes if kind(node) in PRODUCTS and uses.sources(node.outputs[0])}
    found = {}
    for node in (node for node in uses.attentions if kind(node) == "Softmax"):
        logits, (keys, queries) = operand(node, 0), map(uses.sources, uses.keys_of(node))
        *_, count, slots = (0, 0, *dims(logits)) if is_static(logits) else (0, 0)
        if count < 2 or slots not in (count, count + 1) or not keys <= queries:  # one more may be a sink
            continue
        read = dict.fromkeys([logits, *(value for each in upstream([logits], products) for value in operands(each))])
        given = [value for value in read if value in products or value in uses.inputs]
        region = Region(given, [logits], step.opsets)
        # Ones show every token in a mask, but as positions they would begin a new text each.
        runs = (
            region(*(np.zeros(dims(v)) if v in products else fill(dims(v)) for v in given))
            for fill in (np.ones, _counts)
        )
        found[node] = any(_hides_a_next_token(run[0][..., :count]) for run in runs)
    return found


def _counts(shape: Dims) -> Array:
    return np.broadcast_to(np.arange(shape[-1]), shape) if shape else np.array(0)


def _hides_a_next_token(logits: Array) -> bool:
    seen = logits > logits.max(axis=-1, keepdims=True) - HIDDEN
    back, ahead = (np.diagonal(seen, offset, -2, -1) for offset in (-1, 1))
    return bool((back & ~ahead).any())
