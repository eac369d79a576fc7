"""The loss of a file on English text: the prose of the language reference that ships with Python."""

import re
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np
import peers
import timing

from onnx_cachefix.run.tokenizer import Tokenizer

ROWS, LENGTH = 8, 256


def tokens(model: str = peers.MODEL) -> np.ndarray:
    """Return `ROWS` passages of `LENGTH` tokens, spread evenly over the text."""
    paragraphs = (each for _, topic in sorted(topics.items()) for each in topic.split("\n\n"))
    prose = [" ".join(each.split()) for each in paragraphs if len(each) > 300 and not re.search(r"^\W", each, re.M)]
    encoded = Tokenizer(model).encode("\n".join(dict.fromkeys(prose)))
    return np.array(
        [encoded[start : start + LENGTH] for start in np.linspace(0, len(encoded) - LENGTH, ROWS, dtype=int)]
    )


def logits(session: timing.ort.InferenceSession, head_size: int, passage: np.ndarray) -> np.ndarray:
    """Return the prediction after each token. Serves our interface and the builder's."""
    work = timing.Work(0, tokens=LENGTH, cache=LENGTH, head_size=head_size)
    known = timing.feeds_for(work) | {"input_ids": passage[None]}
    feeds = {
        each.name: known[each.name] if each.name in known else np.zeros(timing.state_shape(each, work), np.float32)
        for each in session.get_inputs()
    }
    return session.run([session.get_outputs()[0].name], feeds)[0][0]


def log_probabilities(predict: Callable[[np.ndarray], np.ndarray], passages: np.ndarray) -> np.ndarray:
    """Return a row for each token of the passages. `predict` gives one passage's logits."""
    found = []
    for scores in map(predict, passages):
        scores -= scores.max(axis=1, keepdims=True)
        found.append(scores - np.log(np.exp(scores).sum(axis=1, keepdims=True)))
    return np.concatenate(found)


def loss(exact: np.ndarray, found: np.ndarray) -> tuple[float, float]:
    """Return the mean KL divergence, and the share of equal top tokens."""
    divergence = np.mean([np.exp(p) @ (p - q) for p, q in zip(exact, found, strict=True)])
    return float(divergence), float(np.mean(exact.argmax(axis=1) == found.argmax(axis=1)))
