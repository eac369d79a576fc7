"""Check a window's edge that lies past the exported cache, where the oracle cannot go.

The fixed file is compared with itself: two equal rows, one of which has a mark in the windowed layers' first slot.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.run import memory
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import Engine
from onnx_cachefix.run.interface import Interface
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.samples import Samples
from onnx_cachefix.verification.subject import Subject

# A difference between the rows, in standard deviations of the logits, that rounding cannot explain.
NOTICEABLE = 1e-4


def far_edges(subject: Subject, fixed: Interface) -> list[int]:
    """The edges that this check can reach with the memory that is free now."""
    is_free = fixed.batch_size is None and fixed.cache_length is None and fixed.sequence_length in (None, 1)
    is_free &= (
        fixed.takes_tokens
        and fixed.results[0].dtype in FLOATS
        and len(fixed.caches) == len(fixed.states)
        and not fixed.with_roles([Role.CONTEXT])
    )
    if subject.length is None or subject.quantised_by or fixed.mask is not None or not is_free:
        return []
    # Two rows, before and after a call, and a copy to mark.
    affordable = memory.available_bytes() * subject.length // (8 * subject.state_bytes)
    limit = min(affordable, subject.max_positions or affordable)
    return [edge for edge, caches in subject.edges.items() if subject.length <= edge < limit and caches]


def misplaced_edges(
    subject: Subject, fixed: Interface, engine: Engine, edges: Sequence[int], samples: Samples
) -> Iterator[int]:
    for edge in edges:
        conversation = Conversation(fixed, engine, 2, edge + 1)
        caches = engine.get_states()
        for values in (values for index, values in enumerate(caches[1::2]) if index in subject.edges[edge]):
            # The slot gets one part in `edge` of the attention, or less.
            values[1, :, 0] = 100 * edge * np.random.default_rng(0).standard_normal(values[1, :, 0].shape)
        seen = []
        for position in (edge - 1, edge):
            engine.set_states(cache.copy() for cache in caches)
            logits = conversation.feed(
                np.full((2, 1), next(iter(samples.tables.values()))[0, 0]), np.full((2, 1), position)
            )[0]
            finite = logits.reshape(2, -1)[:, np.isfinite(logits[0]).ravel()]
            seen.append(bool(np.abs(finite[0] - finite[1]).max() > NOTICEABLE * finite[0].std()))
        if seen != [True, False]:
            yield edge
