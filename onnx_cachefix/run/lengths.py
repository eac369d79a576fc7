"""How long a conversation may get."""

from typing import NamedTuple

from onnx_cachefix.files.configuration import Configuration
from onnx_cachefix.interface.fixed import FixedModel

LENGTH_SETTINGS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "n_ctx",
    "max_target_positions",
)
# These stretch the positions by a factor that the stated length may leave out. Llama 3's and LongRoPE's include
# theirs, and an export cannot follow dynamic scaling past the stated length.
STRETCHING = ("linear", "yarn")


class Limit(NamedTuple):
    positions: int
    # Completes "the N positions that ...".
    reason: str
    advice: str = "Shorten them"


def trained_length(config: Configuration) -> int | None:
    """Return how many positions the model was made for, if its configuration says."""
    if (stated := config.size(LENGTH_SETTINGS)) is None or stated[1] < 1:
        return None
    length, scaling = stated[1], config.model.get("rope_parameters") or config.model.get("rope_scaling")
    if isinstance(scaling, dict) and scaling.get("rope_type", scaling.get("type")) in STRETCHING:
        original, factor = scaling.get("original_max_position_embeddings") or length, scaling.get("factor")
        if isinstance(original, int) and isinstance(factor, int | float) and 1 < factor < 2**31:
            return max(length, int(original * factor))
    return length


def conversation_limit(fixed: FixedModel, config: Configuration, capacity: int, *, is_chosen: bool) -> Limit:
    """Return the tightest limit. A cache length that the user has chosen overrules the configuration."""
    if not is_chosen and (trained := trained_length(config)) and trained < capacity:
        advice = f"Shorten them, or go past that with --cache-length {fixed.cache_length or 'N'}"
        return Limit(trained, "the model was trained for", advice)
    return Limit(capacity, "the model has" if capacity == fixed.metadata.max_positions else "the cache has")
