"""Freeze the caches that are inputs already but have their sizes baked in, so that they are freed like any others."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import NoCacheError
from onnx_cachefix.files.read import Model
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import dims, dtype, is_static, kind, operands, upstream
from onnx_cachefix.graph.operators import SCATTERS, VIEWS
from onnx_cachefix.graph.tensors import FLOATS, Derived
from onnx_cachefix.metadata import marks_fixed_file
from onnx_cachefix.step.signature import Mutation, Signature, read_signature
from onnx_cachefix.step.uses import Uses, is_attention

CACHE_RANK = 4


def with_frozen_caches(model: Model) -> tuple[Model, Signature | None]:
    """The model without inputs and outputs for state, and its signature with that state listed as changed.

    Raises `NoCacheError` if its caches need no repair.
    """
    if marks_fixed_file(model.metadata):
        raise NoCacheError(
            f"The caches of '{model.path}' are inputs already: onnx-cachefix wrote it. "
            "Use it as it is, or start from the original export."
        )
    uses, signature = Uses(model.inputs, model.outputs), read_signature(model)
    caches = [value for value in model.inputs if _is_cache(value, uses)]
    if not caches:
        return model, signature
    pairs = _pairs(model, uses)
    if unpaired := [value for value in caches if value not in pairs]:
        raise NoCacheError(
            f"The caches of '{model.path}' are inputs already ('{unpaired[0].name}' is one). Use it as it is."
        )
    outputs = [value for value in model.outputs if value not in pairs.values()]
    copies = build.clone(upstream(outputs), {value: _zeros_like(value) for value in pairs})
    inputs = tuple(value for value in model.inputs if value not in pairs)
    frozen = replace(model, inputs=inputs, outputs=tuple(copies[value] for value in outputs))
    if signature is None:
        return frozen, None
    changed = (Mutation(str(past.name), str(present.name)) for past, present in pairs.items())
    return frozen, replace(signature, mutations=(*signature.mutations, *changed))


def _is_cache(value: ir.Value, uses: Uses) -> bool:
    """Whether the input is extended or written to, as a cache is and an image or a mask is not."""
    if len(value.shape or ()) < CACHE_RANK or not uses.is_read(value) or uses.attentions_masked_by(value):
        return False
    views = {value}
    for node in uses.nodes:
        if views.isdisjoint(operands(node)):
            continue
        if kind(node) in (*SCATTERS, "Concat") or (is_attention(node) and views.isdisjoint(node.inputs[:3])):
            return True
        if kind(node) in (*VIEWS, "Cast"):
            views.update(node.outputs)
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


def _zeros_like(value: ir.Value) -> ir.Value:
    shape, element = dims(value), dtype(value)
    rows = Derived(lambda: (np.zeros(shape[1:], element.numpy()) for _ in range(shape[0])), element, shape)
    return build.weight(rows, value.name)
