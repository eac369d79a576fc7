"""The content of genai_config.json. Its bytes are how a folder of an earlier release is recognised, so they stay."""

from collections.abc import Mapping
from typing import Any

from onnx_cachefix.errors import UsageError
from onnx_cachefix.files.configuration import Configuration, dump
from onnx_cachefix.interface.metadata import Metadata

GENAI_CONFIG = "genai_config.json"
LENGTH_SETTINGS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "n_ctx",
    "max_target_positions",
)
DEFAULT_LENGTH = 2048


def conversation_length(config: Configuration, metadata: Metadata) -> int | None:
    stated = config.size(LENGTH_SETTINGS)
    return min(filter(None, (stated and stated[1], metadata.max_positions)), default=None)


def genai_config(
    config: Configuration,
    metadata: Metadata,
    decoder: Mapping[str, Any],
    vocabulary: object,
    whisper: Mapping[str, Any] | None = None,
) -> bytes:
    """`whisper` has the settings that differ for a speech model, whose caches grow."""
    if not (ends := config.token_ids("eos_token_id")):
        raise UsageError("The configuration has no eos_token_id, which onnxruntime-genai needs. Add it to config.json.")
    length = conversation_length(config, metadata) or DEFAULT_LENGTH
    model = {
        "type": "decoder",
        "context_length": length,
        "vocab_size": vocabulary,
        "eos_token_id": ends[0] if len(ends) == 1 else ends,
        "pad_token_id": (config.token_ids("pad_token_id") or ends)[0],
        "decoder": decoder,
        **(whisper or {}),
    }
    if starts := config.token_ids("bos_token_id"):
        model["bos_token_id"] = starts[0]
    return dump({"model": model, "search": {"past_present_share_buffer": not whisper, "max_length": length}})
