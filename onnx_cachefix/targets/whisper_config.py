"""What onnxruntime-genai needs to know of a speech model, which it runs only as a Whisper."""

from collections.abc import Mapping
from typing import Any

from onnx_cachefix.conventions.encoded import STATES
from onnx_cachefix.files.configuration import dump
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.interface.encoder import Encoder

AUDIO_CONFIG = "audio_processor_config.json"
# The runtime takes thirty seconds of features, and expects a state for every second one.
SECONDS, FRAMES, HOP, WINDOW = 30, 3000, 160, 400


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
