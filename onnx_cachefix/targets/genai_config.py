"""The content of genai_config.json, for a model of text and for a Whisper."""

from collections.abc import Iterable, Mapping
from typing import Any

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.run.configuration import LENGTH_SETTINGS, Configuration, dump
from onnx_cachefix.run.encoder import Encoder
from onnx_cachefix.run.metadata import Metadata
from onnx_cachefix.targets.conventions.encoded import STATES

DEFAULT_LENGTH = 2048
AUDIO_CONFIG = "audio_processor_config.json"
# The runtime takes thirty seconds of features, and expects a state for every second one.
SECONDS, FRAMES, HOP, WINDOW = 30, 3000, 160, 400


def genai_config(
    config: Configuration, metadata: Metadata, decoder: Mapping[str, Any], vocabulary: int, more: Mapping[str, Any]
) -> bytes:
    """`more` has the settings that differ from those of a model of text. After an encoder, the caches grow."""
    ends = [token for token in config.end_tokens if token < vocabulary]
    limits = config.trained_length, metadata.max_positions
    model = _model_section(config, decoder, vocabulary, ends, limits) | dict(more)
    search = {
        "past_present_share_buffer": "encoder" not in more,
        "max_length": model["context_length"],
        **config.sampling,
    }
    search.pop("min_p", None)  # the runtime has none, and refuses a key that it does not know
    # The runtime refuses more, and takes 0, which means no limit to transformers, for greedy.
    if not 0 < search.get("top_k", 1) <= vocabulary:
        search["top_k"] = vocabulary
    return dump({"model": model, "search": search})


def unrecorded_genai_config(
    config: Configuration, metadata: Metadata, decoder: Mapping[str, Any], vocabulary: int
) -> bytes:
    """Return what formats 1 and 2 wrote. These bytes are how their file is told from an edited one."""
    ends, stated = config.token_ids("eos_token_id"), config.size(LENGTH_SETTINGS)
    model = _model_section(config, decoder, vocabulary, ends, (stated[1] if stated else None, metadata.max_positions))
    return dump({"model": model, "search": {"past_present_share_buffer": True, "max_length": model["context_length"]}})


def _model_section(
    config: Configuration, decoder: Mapping[str, Any], vocabulary: int, ends: list[int], limits: Iterable[int | None]
) -> dict[str, Any]:
    if not ends:
        raise UsageError("The configuration has no eos_token_id, which onnxruntime-genai needs. Add it to config.json.")
    model = {
        "type": "decoder",
        "context_length": min(filter(None, limits), default=DEFAULT_LENGTH),
        "vocab_size": vocabulary,
        "eos_token_id": ends[0] if len(ends) == 1 else ends,
        "pad_token_id": (config.token_ids("pad_token_id") or ends)[0],
        "decoder": decoder,
    }
    if starts := config.token_ids("bos_token_id"):
        model["bos_token_id"] = starts[0]
    return model


def is_whisper(encoder: Encoder) -> bool:
    frames, states = declared_shape(encoder.data)[2:], declared_shape(encoder.states)[1]
    return frames == [FRAMES] and isinstance(encoder.pinned(1), int) and states == FRAMES // 2


def whisper_settings(encoder: Encoder, filename: str, decoder: Mapping[str, Any]) -> dict[str, Any]:
    """Return what differs from a decoder's `model` section. The names are those of the interface."""

    def names(prefix: str, template: str) -> dict[str, str]:
        return {f"{prefix}_{kind}_names": template.format(kind) for kind in ("key", "value")}

    inputs = names("past", "past_key_values.%d.decoder.{}") | names("cross_past", "context_{}_%d")
    width = {"hidden_size": declared_shape(encoder.states)[2]}
    return {
        "type": "whisper",
        "decoder": {**decoder, **width, "inputs": inputs, "outputs": names("present", "present.%d.decoder.{}")},
        "encoder": {
            **decoder,
            **width,
            "filename": filename,
            "outputs": {"encoder_hidden_states": STATES, **names("cross_present", "context_{}_%d")},
        },
    }


def audio_config(encoder: Encoder) -> bytes:
    """Return the steps from a recording to the encoder's features."""
    frames = {"n_fft": WINDOW, "hop_length": HOP}
    steps = [
        {"name": "audio_decoder", "type": "AudioDecoder"},
        {"name": "STFT", "type": "STFTNorm", "attrs": {**frames, "frame_length": WINDOW}},
        {
            "name": "log_mel",
            "type": "LogMelSpectrum",
            "attrs": {**frames, "chunk_size": SECONDS, "n_mel": encoder.pinned(1)},
        },
    ]
    return dump({"feature_extraction": {"sequence": [{"operation": step} for step in steps]}})
