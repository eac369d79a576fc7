"""Freeze the caches that are inputs already but have their sizes baked in, so that they are freed like any others."""

from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.errors import NoCacheError
from onnx_cachefix.frontends.frozen.recover import recover_frozen
from onnx_cachefix.frontends.frozen.signature import Mutation, read_signature
from onnx_cachefix.frontends.source import Hints, Source
from onnx_cachefix.frontends.witness import SOURCE, Witness
from onnx_cachefix.graph.nodes import kind, operands
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import FLOATS, zeros
from onnx_cachefix.graph.values import dims, dtype, is_static
from onnx_cachefix.operators.table import SCATTERS, VIEWS
from onnx_cachefix.step.function import State, Step
from onnx_cachefix.step.inputs import CACHE_RANK
from onnx_cachefix.step.stepper import Rollout, Stepper
from onnx_cachefix.step.uses import Uses, is_attention


def recover_given(model: Model, hints: Hints) -> Source | None:
    """Raises `NoCacheError` if the caches need no repair."""
    uses, signature = Uses(model.inputs, model.outputs), read_signature(model)
    caches = [value for value in model.inputs if _is_cache(value, uses)]
    if not caches:
        return None
    pairs = _pairs(model, uses)
    if unpaired := [value for value in caches if value not in pairs and value.name not in model.defaults]:
        raise NoCacheError(
            f"The caches of '{model.path}' are inputs already ('{unpaired[0].name}' is one). Use it as it is."
        )
    outputs = tuple(value for value in model.outputs if value not in pairs.values())
    buffers = {name: model.defaults[name] for value in caches if (name := str(value.name)) in model.defaults}
    frozen = replace(model, outputs=outputs).with_constants(
        buffers | {str(v.name): zeros(dtype(v), dims(v)) for v in pairs}
    )
    changed = (Mutation(str(past.name), str(present.name)) for past, present in pairs.items())
    source = recover_frozen(frozen, hints, signature and replace(signature, mutations=(*signature.mutations, *changed)))
    if source is None:
        return None
    # If the step has more states than that, some were frozen, and the file as it is has no memory of those.
    if len(source.step.states) == len(pairs) and len(source.step.inputs) == len(frozen.inputs):
        own = {value.name: value for value in model.inputs}
        inputs = tuple(replace(each, value=own[each.name]) for each in source.step.inputs)
        states = tuple(State.fed_back(past, new) for past, new in pairs.items())
        # The outputs may be paired otherwise than by shape and order, so a difference is no complaint.
        stepped = Witness(
            stepper=Stepper(Step(inputs, outputs, model.opsets, states), exported=source.step),
            rollouts=lambda trial: [Rollout.of(trial.step, trial.positions)],
            evidence=SOURCE,
        )
        source = replace(source, witnesses=(stepped, *source.witnesses))
    return replace(source, form="given")


def _is_cache(value: ir.Value, uses: Uses) -> bool:
    """Whether the input is extended or written to, as a cache is and an image or a mask is not."""
    if len(value.shape or ()) < CACHE_RANK or not uses.is_read(value) or uses.attentions_masked_by(value):
        return False
    views = reached(uses.nodes, [value], lambda node: kind(node) in (*VIEWS, "Cast"))
    for node in (node for node in uses.nodes if not views.isdisjoint(operands(node))):
        if kind(node) in (*SCATTERS, "Concat") or (is_attention(node) and views.isdisjoint(node.inputs[:3])):
            return True
    return any(output.shape == value.shape for output in uses.outputs)


def _pairs(model: Model, uses: Uses) -> dict[ir.Value, ir.Value]:
    """Each input of a static shape with the first output of that shape, after the logits, that depends on it."""
    pairs: dict[ir.Value, ir.Value] = {}
    for value in (value for value in model.inputs if is_static(value) and len(dims(value)) > 2):
        free = (output for output in model.outputs[1:] if output not in pairs.values() and output.dtype == value.dtype)
        found = next((each for each in free if each.shape == value.shape and value in uses.sources(each)), None)
        if found is not None and (value.dtype in FLOATS or len(dims(value)) >= CACHE_RANK):
            pairs[value] = found
    return pairs
