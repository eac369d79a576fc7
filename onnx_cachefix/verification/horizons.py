"""Check a window's edge that lies past the exported cache, where the oracle cannot go.

The fixed file is compared with itself: two equal rows, one of which has a mark in the windowed layers' first slot.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.interface.fixed import FixedModel
from onnx_cachefix.run import ram
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import Engine
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.verification.facts import SourceFacts

# A difference between the rows, in standard deviations of the logits, that rounding cannot explain.
NOTICEABLE = 1e-4


def far_horizons(facts: SourceFacts, fixed: FixedModel) -> list[int]:
    """The edges that this check can reach with the memory that is free now."""
    is_free = fixed.batch_size is None and fixed.cache_length is None and fixed.sequence_length in (None, 1)
    is_free &= fixed.takes_text and fixed.results[0].dtype in FLOATS
    is_free &= not (fixed.has_other_state or fixed.with_roles([Role.CONTEXT]))
    if facts.length is None or facts.quantised_by or fixed.padding or not is_free:
        return []
    # Two rows, before and after a call, and a copy to mark.
    affordable = ram.available_bytes() * facts.length // (8 * facts.state_bytes)
    limit = min(affordable, facts.max_positions or affordable)
    return [horizon for horizon, caches in facts.horizons.items() if facts.length <= horizon < limit and caches]


def misplaced_horizons(
    facts: SourceFacts, fixed: FixedModel, engine: Engine, horizons: Sequence[int], samples: Samples
) -> Iterator[int]:
    for horizon in horizons:
        conversation = Conversation(fixed, engine, 2, horizon + 1)
        caches = engine.get_states()
        for values in (values for index, values in enumerate(caches[1::2]) if index in facts.horizons[horizon]):
            # The slot gets one part in `horizon` of the attention, or less.
            values[1, :, 0] = 100 * horizon * np.random.default_rng(0).standard_normal(values[1, :, 0].shape)
        seen = []
        for position in (horizon - 1, horizon):
            engine.set_states(cache.copy() for cache in caches)
            logits = conversation.feed(
                np.full((2, 1), next(iter(samples.tables.values()))[0, 0]), np.full((2, 1), position)
            )[0]
            finite = logits.reshape(2, -1)[:, np.isfinite(logits[0]).ravel()]
            seen.append(bool(np.abs(finite[0] - finite[1]).max() > NOTICEABLE * finite[0].std()))
        if seen != [True, False]:
            yield horizon
