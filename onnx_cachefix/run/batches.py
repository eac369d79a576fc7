"""Generate from prompts of different lengths in shared calls.

Where each row has its own positions, the prompts are padded on the right, and the answers overwrite the padding.
Elsewhere the rows go in step: one that still has prompt left reads it while the others answer.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.feeder import CHUNK_TOKENS, Feeder
from onnx_cachefix.run.pair import TOKENS_PER_STEP
from onnx_cachefix.run.sampling import Sampling
from onnx_cachefix.run.spans import Text
from onnx_cachefix.step.inputs import BATCH, CONTEXT_ROLES, CONTROL_ROLES

# Each row has a cache of its own, and more rows than this gain little.
SHARED_ROWS = 16
# The most tokens in one call, for a file that takes all of a batch's prompts at once.
UNCHUNKED_TOKENS = 1024


def _takes_ragged_rows(fixed: Bundle) -> bool:
    """Whether each row can be at a position of its own, and padding leaves no trace."""
    rows, controls = fixed.batch_size or BATCH, fixed.with_roles(CONTROL_ROLES)
    has_rows = all(each.rank > 1 and each.shape[each.axis(BATCH) or 0] == rows for each in controls)
    can_pad = fixed.call_size == 1 or fixed.padding_obstacle is None
    return fixed.per_row and has_rows and can_pad and fixed.padding is None and fixed.can_go_back


def grouped(fixed: Bundle, lengths: Sequence[int], count: int, rows: int) -> list[list[int]]:
    """Return the numbers of prompts whose lengths are near enough for shared calls to save time.

    The longest come first: if an answer runs out of room or memory, little work is lost.
    """
    spread = max(CHUNK_TOKENS, TOKENS_PER_STEP * count) if _takes_ragged_rows(fixed) else count
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        most = fixed.batch_size or max(rows, SHARED_ROWS)
        if not fixed.takes_batched_chunks:
            most = min(most, UNCHUNKED_TOKENS // lengths[index])
        # The longest row of a call chooses the angles of all.
        switches = lengths[index] + count > (fixed.metadata.switch_length or math.inf)
        if (
            not groups
            or len(groups[-1]) >= most
            or lengths[index] - lengths[groups[-1][0]] > (0 if switches else spread)
        ):
            groups.append([])
        groups[-1].append(index)
    return groups[::-1]


def differs_by_row(fixed: Bundle, context: Mapping[str, Array]) -> bool:
    axes = _row_axes(fixed, fixed.batch_size or BATCH)
    return any((context[name] != context[name].take([0], axis)).any() for name, axis in axes.items())


def context_for(fixed: Bundle, context: Mapping[str, Array], rows: int) -> dict[str, Array]:
    """Return a context whose rows are all alike, for another number of rows."""
    return {**context, **{name: context[name].take([0] * rows, axis) for name, axis in _row_axes(fixed, BATCH).items()}}


def _row_axes(fixed: Bundle, rows: int | str) -> dict[str, int]:
    """By name, the axis of each context that declares these `rows` there."""
    axes = ((each, fixed.layout_of(each.value).rows) for each in fixed.with_roles(CONTEXT_ROLES))
    return {each.name: axis for each, axis in axes if each.shape[axis : axis + 1] == [rows]}


def answer_together(
    feeder: Feeder, prompts: Sequence[list[int]], count: int, stops: Collection[int], sampling: Sampling
) -> list[list[int]]:
    """Return each prompt's answer. The feeder may have more rows than there are prompts."""
    given = [prompts[row % len(prompts)] for row in range(feeder.rows)]
    texts = [Text(prompt) for prompt in given]
    lengths, is_live = np.array([len(prompt) for prompt in given]), np.arange(feeder.rows) < len(prompts)
    rngs = [np.random.default_rng(sampling.seed) for _ in prompts]
    is_ragged = lengths.min() < lengths.max() and _takes_ragged_rows(feeder.fixed)
    # How many tokens of each row have been fed.
    fed = lengths - 1 if is_ragged else np.full(feeder.rows, lengths.min())
    output = feeder.run(np.array([(prompt + [0] * fed.max())[: fed.max()] for prompt in given]), 0)
    while True:
        for row in np.flatnonzero(is_live):
            if fed[row] == len((text := texts[row]).tokens):
                if (token := sampling.choose(output[row], text.tokens, rngs[row])) not in stops:
                    text.append(token)
                is_live[row] = token not in stops and len(text.tokens) < lengths[row] + count
        if not is_live.any():
            return [text.tokens[len(prompt) :].tolist() for text, prompt in zip(texts, prompts, strict=False)]
        tokens = np.array([[text.tokens[fed[row]] if is_live[row] else 0] for row, text in enumerate(texts)])
        # A row that has ended must not be the one to run out of room.
        output = feeder.run(tokens, fed * is_live if is_ragged else fed)
        fed += 1
