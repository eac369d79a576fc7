"""Pair an encoder with the source whose context it makes."""

from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.errors import UsageError, refusal
from onnx_cachefix.frontends.encoder_lengths import usual_length
from onnx_cachefix.frontends.encoder_padding import readings, unusual_masks, with_measured_mask
from onnx_cachefix.frontends.source import Source
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.values import declared_shape, is_static
from onnx_cachefix.run.encoder import Encoder, read_encoder
from onnx_cachefix.step.inputs import CONTEXT, Role


def paired_encoder(path: Path, source: Source) -> Encoder:
    """Return the encoder at `path`, unless its states do not fit any context of the source."""
    encoder = read_encoder(path)
    if encoder.mask or encoder.free_axes or not is_static(encoder.states):
        encoder = _with_measured_sizes(encoder)
    if (context := encoder.context_among(source.step.inputs)) is None:
        contexts = [
            f"'{each.name}' of the shape {_shown(each.shape)}" for each in source.step.with_roles([Role.CONTEXT])
        ]
        raise _misfit(encoder, " and ".join(contexts) or "no context")
    if source.step.with_roles([Role.CONTEXT_MASK]) and (masks := unusual_masks(source.step, context)):
        raise refusal(
            f"The decoder's '{masks[0].name}' does not hide the states that it marks as padding in the usual way",
            "Export the decoder with a mask that is 1 for each state and 0 for padding",
        )
    return with_measured_mask(encoder)


def require_length(encoder: Encoder, name: str, shape: list[int | str]) -> None:
    """Refuse an encoder whose states never have the length of the fixed file's context, of this name and shape."""
    length = declared_shape(encoder.states)[1]
    if shape[1] != CONTEXT and isinstance(length, int) and length != shape[1]:
        raise _misfit(encoder, f"'{name}' of the shape {_shown(shape)}")


def _with_measured_sizes(encoder: Encoder) -> Encoder:
    """Return the encoder with a length at which it runs, and with the width of its states."""
    errors, rows = [], encoder.pinned(0) or (2 if encoder.mask or encoder.free_axes else 1)
    for reading in readings(encoder):
        try:
            encoder = reading.with_traits(length=usual_length(reading))
            (states,) = encoder.widened()(*encoder.sample(rows, seed=0))
        except EvaluationError as error:
            errors.append(error)
            continue
        if not isinstance((encoder.states.shape or [None])[-1], int):
            encoder.states.shape = ir.Shape([None, None, states.shape[-1]])
        if states.ndim != 3 or len(states) != rows:
            raise _misfit(encoder, "the rows first")
        return encoder
    raise UsageError(
        f"The encoder '{encoder.model.path}' does not run at any length that was tried: {errors[0]}. "
        "Export it with fixed sizes."
    ) from errors[0]


def _misfit(encoder: Encoder, taken: str) -> UsageError:
    return UsageError(
        f"'{encoder.model.path}' makes states of the shape {_shown(declared_shape(encoder.states))}, and the decoder "
        f"takes {taken}. Give --encoder the export of this model's own encoder."
    )


def _shown(shape: list[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"
