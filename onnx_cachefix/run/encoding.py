"""Make a context from an encoder's inputs."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from onnx_cachefix.errors import UsageError, brief
from onnx_cachefix.graph.ort import ERRORS, quiet_options
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import declared_shape, dtype
from onnx_cachefix.run.arguments import as_array
from onnx_cachefix.run.backends import HOST, Backend, host_value
from onnx_cachefix.run.encoder import Encoder, Evaluate
from onnx_cachefix.run.ports import Interface
from onnx_cachefix.step.inputs import Role


def load_encoder(encoder: Encoder, backend: Backend, threads: int | None = None) -> Evaluate:
    """Return the written encoder as a user loads it."""
    return load_graph(replace(encoder.model, outputs=tuple(encoder.results)), backend, threads)


def load_graph(model: Model, backend: Backend, threads: int | None = None) -> Evaluate:
    """Return a written graph without state as a user loads it, or widened if the provider lacks its types."""
    if not backend.missing_types.isdisjoint(tensor.dtype for tensor in model.weights()):
        return Region(model.inputs, model.outputs, model.opsets, whole_model=True)
    options = quiet_options()
    options.intra_op_num_threads = threads or 0
    try:
        with backend.quiet():
            session = backend.open_session(str(model.path), options)
    except ERRORS as error:
        raise EvaluationError(brief(error)) from error

    def evaluate(*arrays: Array) -> list[Array]:
        typed = {
            value: np.require(array, dtype(value).numpy(), "C")
            for value, array in zip(model.inputs, arrays, strict=True)
        }
        try:
            with backend.quiet():
                feeds = {value.name: host_value(array, dtype(value)) for value, array in typed.items()}
                states, *shown = session.run_with_ort_values(model.output_names, feeds)
                states = HOST.download(states, dtype(model.outputs[0])).astype(np.float32)
                return [states, *(each.numpy() for each in shown)]
        except ERRORS as error:
            raise EvaluationError(brief(error)) from error

    return evaluate


class SharedEncoder:
    """Loads an encoder when it is first needed, and runs it for one thread at a time."""

    def __init__(self, encoder: Encoder, backend: Backend, threads: int | None) -> None:
        self._loaded, self._lock = cache(partial(load_encoder, encoder, backend, threads)), threading.Lock()

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        with self._lock:
            return self._loaded()(*arrays)


def shown_states(encoder: Encoder, inputs: Sequence[Array], results: Sequence[Array]) -> Array | None:
    """Return [rows, length], false for the states that are padding. Or None, if that is not known."""
    states, *own = results
    if all(map(np.array_equal, inputs[1:], encoder.unpadded(inputs[0])[1:])) and not own:
        return np.ones(states.shape[:2], bool)
    shown = own[0] if own else inputs[1] != 0 if encoder.traits.shares_mask else None
    return shown if shown is not None and shown.shape == states.shape[:2] else None


def context_from(encoder: Encoder, taker: Interface, states: Array, seen: Array | None) -> dict[str, Array]:
    """Return a decoder's context by name: the states, and where it has a mask, which of them are `seen`."""
    context = encoder.context_among(taker.inputs)
    assert context is not None
    if seen is None:
        raise UsageError(
            f"The encoder's graph does not show which of its states '{encoder.model.inputs[1].name}' makes padding. "
            f"Give it inputs without padding, or run it yourself and give the decoder '{context.name}'."
        )
    masks = taker.with_roles([Role.CONTEXT_MASK])
    if not masks and not seen.all():
        raise UsageError("The decoder takes no mask, so it would attend to the padding. Give it one text at a time.")
    spread = {each.name: each.encode(np.expand_dims(seen, tuple(range(1, each.rank - 1)))) for each in masks}
    return {context.name: states, **spread}


def is_for_encoder(encoder: Encoder | None, context: object) -> bool:
    return encoder is not None and isinstance(context, Mapping) and encoder.data.name in context


def checked_inputs(encoder: Encoder, given: Mapping[str, ArrayLike]) -> list[Array]:
    """Return the encoder's inputs from a user's context. A mask that is left out shows all."""
    name, declared = str(encoder.data.name), declared_shape(encoder.data)[1:]
    data = as_array(given[name], f"'{name}'")
    fits = all(size == dim for size, dim in zip(data.shape[1:], declared, strict=False) if isinstance(dim, int))
    if data.ndim != 1 + len(declared) or not (fits and data.size) or (data.dtype.kind in "iu") != encoder.takes_tokens:
        what, shape = "integers" if encoder.takes_tokens else "floats", ", ".join(map(str, ("rows", *declared)))
        raise UsageError(f"The encoder's '{name}' must be {what} of the shape [{shape}], not {list(data.shape)}.")
    if encoder.takes_tokens and not 0 <= data.min() <= data.max() < (encoder.vocabulary or np.inf):
        raise UsageError(f"A token id lies outside the encoder's vocabulary of {encoder.vocabulary}.")
    if encoder.mask is None or (name := str(encoder.mask.name)) not in given:
        return encoder.unpadded(data)
    mask, marking, usual = as_array(given[name], f"'{name}'"), encoder.traits.marking, encoder.unpadded(data)[1]
    ends = [(each.ndim, each.shape[:1], each.shape[-1:]) for each in (mask, usual)]
    if ends[0] != ends[1] or not marking.admits(mask, encoder.mask_length(data)):
        raise UsageError(f"The encoder's '{name}' must have the shape {list(usual.shape)}, and hold {marking.value}.")
    return [data, mask]
