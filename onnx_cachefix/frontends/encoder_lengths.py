"""Find the lengths at which an encoder runs. A file states neither a least one nor where its position table ends."""

import contextlib
import math
from collections.abc import Iterable, Sequence

import numpy as np

from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import INDEX_TYPES, Array, load, shape_of
from onnx_cachefix.run.encoder import SAMPLE_LENGTH, Encoder, Evaluate

# How many states a long sample gives: more than float16 can count, unless the encoder is too large to wait for.
LONG, LONG_IF_LARGE, LARGE_WEIGHTS = 2112, 528, 50_000_000
# The most numbers in a row: of any sample, and of one that is made longer only to give more states.
MOST_NUMBERS, USUAL_NUMBERS = 1 << 21, 1 << 15
# The longest input that is searched, since one that fails may do so only after its attention. Raw audio is strided.
MOST_FRAMES, MOST_SAMPLES = 1 << 12, 1 << 19
SHORTEST, SHAPE_NUMBERS, STRIDES, FINE_STEPS = 8, 8, (1, 2, 4), 400


def usual_length(encoder: Encoder) -> int:
    """Return a short length at which the encoder runs and, if it can, gives `SAMPLE_LENGTH` states."""
    evaluate = encoder.widened()
    length, _, (states, *_) = first_run(encoder, _lengths_to_search(encoder), evaluate)
    longer, most = length, 8 * SAMPLE_LENGTH if encoder.takes_tokens else USUAL_NUMBERS
    while states.shape[1] < SAMPLE_LENGTH and _row_size(encoder, longer) < _row_size(encoder, 2 * longer) <= most:
        longer *= 2
        with contextlib.suppress(EvaluationError):
            if (more := encoder.encode(encoder.sample(1, 0, longer), evaluate)).shape[1] > states.shape[1]:
                length, states = longer, more
    return length


def long_lengths(encoder: Encoder) -> list[int]:
    """Return the lengths to try for a long sample, the longest first. There are none if the input has one size."""
    if not encoder.free_axes:
        return []
    is_large = sum(tensor.size for tensor in encoder.model.weights()) > LARGE_WEIGHTS
    usual, states = encoder.traits.length, encoder.encode(encoder.sample(1, seed=0)).shape[1]
    factor = (LONG_IF_LARGE if is_large else LONG) / max(states, SAMPLE_LENGTH)
    longest = usual * math.ceil(factor ** (1 / len(encoder.free_axes)))
    return sorted({usual, longest, *(each for each in _likely_lengths(encoder) if usual < each < longest)})[::-1]


def first_run(encoder: Encoder, lengths: Iterable[int], evaluate: Evaluate) -> tuple[int, list[Array], list[Array]]:
    """Return the first length that runs, with a row of inputs and its outputs. Or raise the first one's error."""
    errors: list[EvaluationError] = []
    for length in lengths:
        inputs = encoder.sample(1, 1, length)
        try:
            return length, inputs, encoder.run(inputs, evaluate)
        except EvaluationError as error:
            errors.append(error)
    raise errors[0]


def _lengths_to_search(encoder: Encoder) -> list[int]:
    """Return the likely lengths, the nearest to the usual first, and then those between them.

    An export that has kept its example's number of states takes only the lengths within a stride of that example's.
    """
    if not encoder.free_axes:
        return [SAMPLE_LENGTH]
    is_raw = not encoder.takes_tokens and len(encoder.row_shape(1)) == 1
    most = MOST_SAMPLES if is_raw else MOST_FRAMES
    likely = [each for each in _likely_lengths(encoder) if each <= most]
    between = np.geomspace(SHORTEST, most // 8, FINE_STEPS).round().astype(int).tolist()
    return list(dict.fromkeys([*sorted(likely, key=lambda each: abs(math.log(each / SAMPLE_LENGTH))), *between]))


def _likely_lengths(encoder: Encoder) -> Sequence[int]:
    """Return round lengths, for an encoder that stacks frames, and those that its tables and shapes would fit."""
    tensors = encoder.model.weights()
    shapes = (
        load(each).ravel().tolist() for each in tensors if each.dtype in INDEX_TYPES and each.size <= SHAPE_NUMBERS
    )
    stored = set[int]().union(*map(shape_of, tensors), *shapes)
    lengths = {size * stride for size in stored for stride in STRIDES}
    lengths |= {factor << power for factor in (1, 3, 7, 15) for power in range(MOST_NUMBERS.bit_length())}
    return sorted(each for each in lengths if each >= SHORTEST and _row_size(encoder, each) <= MOST_NUMBERS)


def _row_size(encoder: Encoder, length: int) -> int:
    return math.prod(encoder.row_shape(length))
