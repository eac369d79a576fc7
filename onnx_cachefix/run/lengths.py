"""How long a conversation may get."""

from typing import NamedTuple

from onnx_cachefix.files.configuration import Configuration
from onnx_cachefix.interface.fixed import Bundle


class Limit(NamedTuple):
    positions: int
    # Completes "the N positions that ...".
    reason: str
    advice: str = "Shorten them"


def conversation_limit(fixed: Bundle, config: Configuration, capacity: int, *, is_chosen: bool) -> Limit:
    """Return the tightest limit. A cache length that the user has chosen overrules the configuration."""
    if not is_chosen and (trained := config.trained_length) and trained < capacity:
        advice = f"Shorten them, or go past that with --cache-length {fixed.cache_length or 'N'}"
        return Limit(trained, "the model was trained for", advice)
    return Limit(capacity, "the model has" if capacity == fixed.metadata.max_positions else "the cache has")
