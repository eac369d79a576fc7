"""Pair an encoder with the source whose context it makes."""

from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.errors import UsageError
from onnx_cachefix.frontends.source import Source
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.run.encoder import Encoder, read_encoder
from onnx_cachefix.step.inputs import CONTEXT, Role


def paired_encoder(path: Path, source: Source) -> Encoder:
    """Return the encoder at `path`, unless its states do not fit any context of the source."""
    encoder = read_encoder(path)
    if not isinstance((encoder.states.shape or [None])[-1], int):
        encoder.states.shape = ir.Shape([None, None, _measured_width(encoder)])
    if encoder.context_among(source.step.inputs) is None:
        contexts = [
            f"'{each.name}' of the shape {_shown(each.shape)}" for each in source.step.with_roles([Role.CONTEXT])
        ]
        raise _misfit(encoder, " and ".join(contexts) or "no context")
    return encoder


def require_length(encoder: Encoder, name: str, shape: list[int | str]) -> None:
    """Refuse an encoder whose states never have the length of the fixed file's context, of this name and shape."""
    length = declared_shape(encoder.states)[1]
    if shape[1] != CONTEXT and isinstance(length, int) and length != shape[1]:
        raise _misfit(encoder, f"'{name}' of the shape {_shown(shape)}")


def _measured_width(encoder: Encoder) -> int:
    try:
        return int(encoder.encode(encoder.sample(1, seed=0)).shape[-1])
    except EvaluationError as error:
        raise UsageError(f"The encoder '{encoder.model.path}' does not run: {error}. Export it again.") from error


def _misfit(encoder: Encoder, taken: str) -> UsageError:
    return UsageError(
        f"'{encoder.model.path}' makes states of the shape {_shown(declared_shape(encoder.states))}, and the decoder "
        f"takes {taken}. Give --encoder the export of this model's own encoder."
    )


def _shown(shape: list[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"
