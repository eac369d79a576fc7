"""Open a fixed file or folder: its graphs, with the interface that they store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.errors import UsageError
from onnx_cachefix.files.read import Model, read
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import operand, upstream
from onnx_cachefix.interface.encoder import Encoder
from onnx_cachefix.interface.legacy import guess_interface, legacy_context_file
from onnx_cachefix.interface.metadata import CONTEXT_DIGEST, ENCODER_DIGEST, Metadata
from onnx_cachefix.interface.ports import Interface, Padding
from onnx_cachefix.step.inputs import DATA_ROLES, POSITION_ROLES, Role

# What optimum and transformers.js call the two halves of an encoder-decoder.
MERGED_DECODER, ENCODER_MODEL = "decoder_model_merged.onnx", "encoder_model.onnx"
FOLDER_MODELS = ("model.onnx", "onnx/model.onnx", MERGED_DECODER, f"onnx/{MERGED_DECODER}")


class NotFixed(UsageError):
    """The file lacks the interface of a fixed model."""


@dataclass(frozen=True, kw_only=True)
class FixedModel(Interface):
    """An interface with the graphs behind it, which have been read or are still to be written."""

    model: Model
    metadata: Metadata
    # The model that runs once for each conversation. Its outputs are inputs of `model`.
    context: Model | None = None
    encoder: Encoder | None = None

    @property
    def has_context_file(self) -> bool:
        """If not, any `context` is a part of the encoder."""
        return self.metadata.context == "split"

    @property
    def models(self) -> list[Model]:
        return [self.model] if self.context is None else [self.model, self.context]

    @property
    def defaults(self) -> Mapping[str, ir.TensorProtocol]:
        return {name: tensor for model in self.models for name, tensor in model.defaults.items()}

    def weights(self) -> list[ir.TensorProtocol]:
        return [tensor for model in self.models for tensor in model.weights()]


def model_in(path: Path) -> Path:
    """The graph of a folder written for a runtime, or `path` itself."""
    return next((path / name for name in FOLDER_MODELS if (path / name).is_file()), path)


def context_file(path: Path) -> Path:
    """Where --split-context puts the second file: `fixed.context.onnx` beside `fixed.onnx` or `fixed`."""
    return path.with_name(f"{path.name.removesuffix('.onnx')}.context.onnx")


def encoder_file(path: Path) -> Path:
    """Where --encoder puts its file: `fixed.encoder.onnx` beside `fixed.onnx`."""
    return path.with_name(f"{path.name.removesuffix('.onnx')}.encoder.onnx")


def open_fixed(path: Path) -> FixedModel:
    return as_fixed(read(model_in(path)))


def as_fixed(model: Model, context: Model | None = None) -> FixedModel:
    """A context file is read unless it is given."""
    metadata = Metadata.from_props(model.metadata)
    encoder = _read_encoder(model.path, metadata)
    if encoder and metadata.context == "encoder":
        context = _after_states(encoder.model)
    if context is None and metadata.context:
        context = read((context_file if metadata.interface else legacy_context_file)(model.path))
        if context.metadata.get(CONTEXT_DIGEST) != metadata.context_digest:
            raise UsageError(
                f"'{context.path}' is the context file of another model than '{model.path}'. Fix the export again."
            )
    values = {str(v.name): v for v in (*(context.inputs if context else ()), *model.inputs, *model.outputs)}
    try:
        stored = metadata.interface
        found = Interface.bind(stored, values) if stored else guess_interface(model, metadata, context)
        if _is_complete(found, model, context):
            return FixedModel(**vars(found), model=model, metadata=metadata, context=context, encoder=encoder)
    except (LookupError, ValueError, TypeError):
        pass
    raise NotFixed(
        f"'{model.path}' is not a fixed model: it lacks token ids, positions, or caches with their present outputs. "
        "Make one with `onnx-cachefix MODEL -o OUT`."
    )


def encoder_path(path: Path, metadata: Metadata) -> Path:
    """The encoder of the graph at `path`. The runtimes that keep a context's keys have a name for it."""
    is_named = "context_states" in (metadata.interface or ())
    return path.with_name(ENCODER_MODEL) if is_named else encoder_file(path)


def _read_encoder(path: Path, metadata: Metadata) -> Encoder | None:
    if metadata.encoder_digest is None:
        return None
    model = read(encoder_path(path, metadata))
    if model.metadata.get(ENCODER_DIGEST) != metadata.encoder_digest:
        raise UsageError(f"'{model.path}' is the encoder of another model than '{path}'. Fix the export again.")
    return Encoder(model)


def _after_states(encoder: Model) -> Model:
    """The part of an encoder that works on its own states."""
    states, *others = encoder.outputs
    inner, given = operand(upstream([states])[-1], 0), build.twin(states)
    copies = build.clone(upstream(others, {inner}), {inner: given})
    return replace(encoder, inputs=(given,), outputs=tuple(copies[value] for value in others))


def _is_complete(found: Interface, model: Model, context: Model | None) -> bool:
    """Whether the interface can drive the model, and leaves none of its inputs unfed."""
    handed_on, taken = ({value.name for value in side} for side in (context.outputs if context else (), model.inputs))
    fed = {*(each.name for each in found.inputs), *(port.past.name for port in found.all_ports), *handed_on}
    is_placed = found.padding is Padding.NONE or found.with_roles(POSITION_ROLES - {Role.ROTARY_POSITIONS})
    is_driven = found.with_roles(DATA_ROLES) and is_placed
    has_shapes = all(value.shape is not None for value in model.inputs)
    return bool(found.ports and found.results and is_driven and has_shapes) and handed_on <= taken <= fed
