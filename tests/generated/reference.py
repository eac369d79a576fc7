"""What a generated decoder computes, in numpy and with no cache. It shares only the weights with the export."""

from dataclasses import dataclass, replace

import numpy as np

from generated.cases import (
    HEAD_SIZE,
    LONG_FACTOR,
    PADDING_ID,
    SCALE,
    Capacity,
    Convolution,
    Mean,
    Shift,
    stored_bits,
)


@dataclass(frozen=True)
class Text:
    """The first three are [rows, length], and `prefix` is [rows]."""

    ids: np.ndarray
    real: np.ndarray
    positions: np.ndarray
    prefix: np.ndarray

    def until(self, end):
        return replace(self, ids=self.ids[:, :end], real=self.real[:, :end], positions=self.positions[:, :end])


def logits(model, text, calls):
    """The logits of each token, if the text arrives in these ranges of slots. Those of padding mean nothing."""
    weights = model.weights()
    if model.form == "whole":  # each call reads all of the text so far
        parts = [_forward(model, weights, text.until(call.stop), [range(call.stop)], call) for call in calls]
        return np.concatenate(parts, axis=1)
    every = range(calls[-1].stop)
    if model.tokens == 1:
        calls = [range(slot, slot + 1) for slot in every]
    return _forward(model, weights, text, calls, every)


def _forward(model, weights, text, calls, wanted):
    positions = _positions(model, text, calls)
    angles = positions[..., None] * weights.rates
    if model.long_after:
        angles = angles * np.where(_last_in_call(model, positions, calls) >= model.long_after, LONG_FACTOR, 1)
    x = weights.embedding[text.ids]
    if model.encoding != "rotary":
        x = x + (weights.table[positions] if model.encoding == "table" else np.sin(angles))
    for mixer in model.mixers:
        x = x + np.concatenate([_mixed(mixer, weights, x[:, call]) for call in calls], axis=1)

    queries, keys, values = (
        (x @ matrix).reshape(*x.shape[:2], -1, HEAD_SIZE).swapaxes(1, 2)
        for matrix in (weights.query, weights.key, weights.value)
    )
    if model.encoding == "rotary":
        queries, keys = _rotated(queries, angles), _rotated(keys, angles)
    symbols = _symbols(model, text, calls, wanted)
    scores = (SCALE * queries[:, :, wanted]) @ keys.repeat(model.groups, 1).swapaxes(2, 3)
    if model.bias:
        scores += weights.slopes * eval(model.bias, symbols)
    shares = np.exp(scores - scores.max(-1, keepdims=True)) * _seen(model, text, symbols)
    attended = shares @ values.repeat(model.groups, 1) / shares.sum(-1, keepdims=True)
    return (x[:, wanted] + attended.swapaxes(1, 2).reshape(len(x), len(wanted), -1) @ weights.output) @ weights.head


def _positions(model, text, calls):
    if model.positions == "input":
        return text.positions
    if model.positions == "sum":
        return np.maximum(text.real.cumsum(1) - 1, 0)
    if model.positions == "skipping":
        counts = text.ids != PADDING_ID
        return counts * np.concatenate([call.start + counts[:, call].cumsum(1) for call in calls], axis=1)
    return np.broadcast_to(np.arange(text.ids.shape[1]), text.ids.shape)


def _last_in_call(model, positions, calls):
    """For each token, the largest position that the export was given along with it."""
    largest = np.maximum.reduceat(positions, [call.start for call in calls], axis=1)
    if model.rows != 1:
        largest = largest.max(0, keepdims=True)
    return largest.repeat([len(call) for call in calls], axis=1)[..., None]


def _delayed(x, by):
    origins = np.arange(x.shape[1]) - by
    inside = (origins >= 0) & (origins < x.shape[1])
    return x[:, origins * inside] * inside[:, None]


def _mixed(mixer, weights, x):
    match mixer:
        case Convolution(taps, dilation, centred):
            present = taps // 2 if centred else taps - 1
            return sum(weights.taps[:, tap] * _delayed(x, (present - tap) * dilation) for tap in range(taps))
        case Shift(back):
            return _delayed(x, back) / 2
        case Mean(running=True):
            return x.cumsum(1) / np.arange(1, x.shape[1] + 1)[:, None]
        case Mean():
            return np.broadcast_to(x.mean(1, keepdims=True), x.shape)
        case Capacity(tokens):
            chosen = np.eye(2)[(x @ weights.router).argmax(-1)]
            return (chosen * (chosen.cumsum(1) <= tokens)) @ weights.experts


def _rotated(x, angles):
    half = HEAD_SIZE // 2
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles[:, None, :, :half])
    return np.concatenate([turned.real, turned.imag], axis=-1)


def _symbols(model, text, calls, wanted):
    """What a formula may read, each as it broadcasts to [rows, heads, queries, keys]."""
    slots = np.arange(text.ids.shape[1])[None]
    counts = {"": slots, "p": text.positions, "c": text.real.cumsum(1) - 1, "r": slots - (~text.real).sum(1)[:, None]}
    ends = np.repeat([call.stop for call in calls], [len(call) for call in calls])
    return {
        **{f"q{name}": count[:, None, wanted, None] for name, count in counts.items()},
        **{f"k{name}": count[:, None, None, :] for name, count in counts.items()},
        "h": np.arange(model.heads).reshape(-1, 1, 1),
        "n": ends[wanted, None],
        "prefix": text.prefix.reshape(-1, 1, 1, 1),
        "minimum": np.minimum,
        "per_head": lambda *numbers: np.reshape(numbers[: model.heads], (-1, 1, 1)),
        "cyclic": lambda seed, size, at: stored_bits(seed, size)[at % size],
        "blocks": lambda seed, size, *at: stored_bits(seed, *[-(-model.reach // size)] * len(at))[
            tuple(each // size for each in at)
        ],
    }


def _seen(model, text, symbols):
    q, k = symbols["q"], symbols["k"]
    seen = k <= q
    if model.window:
        seen = seen & (q - k < model.window)
    if model.chunk:
        seen = seen & (q // model.chunk == k // model.chunk)
    if model.rule:
        seen = seen & eval(model.rule, symbols)
    if model.ahead:
        seen = seen | (eval(model.ahead, symbols) & (k < symbols["n"]))
    return (seen & text.real[:, None, None, :]) | (k == q)
