"""Measure what quantising cost: the fixed file's predictions against the unrounded model's."""

import gc
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnx_cachefix import progress
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.backends import HOST
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import Engine, NativeEngine, WidenedEngine
from onnx_cachefix.verification.packed import unpack_products
from onnx_cachefix.verification.schema import Loss, Verification
from onnx_cachefix.weights.texts import (
    HELD_OUT,
    SampledCall,
    Texts,
    afford,
    for_rows,
    sample,
    sampled_context,
    sampling_obstacle,
)


def add_loss(
    verification: Verification, unrounded: Bundle, fixed: Bundle, vocabulary: int, sampled: Sequence[SampledCall]
) -> None:
    """Put the loss into the report, or a note that says why it was not measured.

    `sampled` are the held-out texts, if the unrounded model has written them already.
    """
    texts = afford(HELD_OUT, unrounded)
    fixed = fixed.borrowing(unrounded.members)
    obstacle = sampling_obstacle(unrounded, vocabulary, texts, 8 * texts.rows * texts.length * vocabulary)
    if obstacle is None and (fixed.sequence_length or 1) > texts.length:
        obstacle = f"the file takes more than {texts.length} tokens at a time"
    if obstacle is None:
        try:
            verification["loss"] = _measure(unrounded, fixed, vocabulary, texts, sampled, verification)
            return
        except EvaluationError as error:
            obstacle = f"the model does not run here: {error}"
    verification["notes"].append(f"what the rounding cost was not measured: {obstacle}")


def _measure(
    unrounded: Bundle,
    fixed: Bundle,
    vocabulary: int,
    texts: Texts,
    sampled: Sequence[SampledCall],
    verification: Verification,
) -> Loss:
    exact_context, context = (sampled_context(each, unrounded.encoder, texts) for each in (unrounded, fixed))
    steps = sampled or list(sample(unrounded, vocabulary, texts, "Sampling tokens to measure the loss", exact_context))
    by_position = [[step for step in steps if step.position == at] for at in range(steps[-1].position + 1)]
    tokens = np.stack([np.concatenate([step.tokens for step in each]) for each in by_position], axis=1)
    expected = [[row for step in each for row in step.logits] for each in by_position]
    gc.collect()  # the unrounded model's session

    checks = (*verification["checks"], *verification["inconclusive_checks"])
    streamed = all(check["streamed"] for check in checks if check["provider"] == HOST.name)
    if streamed:
        unpack_products(fixed.model)
    engine = WidenedEngine(fixed) if streamed else NativeEngine(fixed, HOST)
    divergences, agreements = [], []
    for row, position, logits in _predictions(fixed, engine, tokens, context):
        exact, found = _log_softmax(expected[position][row]), _log_softmax(logits)
        possible = np.isfinite(exact)
        divergences.append(np.sum(np.exp(exact[possible]) * (exact[possible] - found[possible])))
        agreements.append(exact.argmax() == found.argmax())
    return Loss(
        kl_divergence=float(np.nan_to_num(np.mean(divergences), nan=1e30, posinf=1e30)),
        top_token_agreement=float(np.mean(agreements)),
        tokens=len(agreements),
        widened=streamed,
    )


def _predictions(
    fixed: Bundle, engine: Engine, tokens: Array, context: Mapping[str, Array]
) -> Iterator[tuple[int, int, Array]]:
    """Yield the row, the position and the logits of each prediction that the file makes on `tokens`."""
    length = min(tokens.shape[1], fixed.cache_length or tokens.shape[1])
    batch = fixed.batch_size or len(tokens)
    # A call that passes a switch gives all its tokens other angles than they were sampled with.
    is_stepwise = fixed.metadata.logits == "last" or length > (fixed.metadata.switch_length or length)
    size = fixed.sequence_length or (1 if is_stepwise else length)
    for first in range(0, len(tokens), batch):
        rows = np.arange(first, first + batch)
        conversation = Conversation(fixed, engine, batch, length, context=for_rows(context, rows))
        for end in range(size, length + 1, size):
            progress.advance("Measuring the loss", (first + batch * end / length) / max(batch, len(tokens)))
            positions = np.tile(np.arange(end - size, end), (batch, 1))
            logits = conversation.feed(tokens[rows % len(tokens), end - size : end], positions)[0]
            for row, own in zip(rows[rows < len(tokens)], logits.reshape(batch, -1, logits.shape[-1]), strict=False):
                yield from ((row, position, each) for position, each in enumerate(own, end - len(own)))


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - float(logits.max())
    result: Array = shifted - np.log(np.exp(shifted).sum())
    return result
