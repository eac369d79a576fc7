"""The content of genai_config.json."""

from collections.abc import Mapping
from typing import Any

from onnx_cachefix.errors import UsageError
from onnx_cachefix.files.configuration import LENGTH_SETTINGS, Configuration, dump
from onnx_cachefix.interface.metadata import Metadata

GENAI_CONFIG = "genai_config.json"
DEFAULT_LENGTH = 2048


def genai_config(
    config: Configuration,
    metadata: Metadata,
    decoder: Mapping[str, Any],
    vocabulary: int,
    whisper: Mapping[str, Any],
) -> bytes:
    """`whisper` has the settings that differ for a speech model, whose caches grow."""
    ends = [token for token in config.end_tokens if token < vocabulary]
    model = _model_section(config, metadata, decoder, vocabulary, ends, config.trained_length) | dict(whisper)
    search = {"past_present_share_buffer": not whisper, "max_length": model["context_length"], **config.sampling}
    # The runtime refuses more, and takes 0, which means no limit to transformers, for greedy.
    if not 0 < search.get("top_k", 1) <= vocabulary:
        search["top_k"] = vocabulary
    return dump({"model": model, "search": search})


def unrecorded_genai_config(
    config: Configuration, metadata: Metadata, decoder: Mapping[str, Any], vocabulary: int
) -> bytes:
    """Return what formats 1 and 2 wrote. These bytes are how their file is told from an edited one."""
    ends, stated = config.token_ids("eos_token_id"), config.size(LENGTH_SETTINGS)
    model = _model_section(config, metadata, decoder, vocabulary, ends, stated[1] if stated else None)
    return dump({"model": model, "search": {"past_present_share_buffer": True, "max_length": model["context_length"]}})


def _model_section(
    config: Configuration,
    metadata: Metadata,
    decoder: Mapping[str, Any],
    vocabulary: int,
    ends: list[int],
    length: int | None,
) -> dict[str, Any]:
    if not ends:
        raise UsageError("The configuration has no eos_token_id, which onnxruntime-genai needs. Add it to config.json.")
    model = {
        "type": "decoder",
        "context_length": min(filter(None, (length, metadata.max_positions)), default=DEFAULT_LENGTH),
        "vocab_size": vocabulary,
        "eos_token_id": ends[0] if len(ends) == 1 else ends,
        "pad_token_id": (config.token_ids("pad_token_id") or ends)[0],
        "decoder": decoder,
    }
    if starts := config.token_ids("bos_token_id"):
        model["bos_token_id"] = starts[0]
    return model
