"""Ops with a state of a fixed size: histories of the latest tokens, and recurrences."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.op import Op, StateSpec


@dataclass(frozen=True)
class Stateful(Op):
    mixes_tokens = True
    state: StateSpec

    def states(self, node: ir.Node) -> Sequence[StateSpec]:
        return [self.state]


class LatestTokens(Stateful):
    """(new [1, channels, 1]) -> the latest tokens' data [1, channels, length], the new token's last."""


class Convolve(Stateful):
    """(new [1, channels, 1], weight [channels, 1, length], bias) -> their weighted sum, in the weight's type."""


class FusedConvolve(Stateful):
    """As `Convolve`, with a state that has its channels last, as the products before and after it have them."""


@dataclass(frozen=True)
class Recur(Stateful):
    """(what the body reads of each token) -> what the rest reads of the body."""

    # (past, *inputs) -> (next, *outputs), each argument with axes for one row and one token.
    body: Step
    # Unique in the step.
    name: str

    def with_steps(self, change: Callable[[Step], Step]) -> Self:
        return replace(self, body=change(self.body.copy()))


@dataclass(frozen=True)
class Cell(Op):
    """(new [1, 1, width], the operator's weights W, R, B and P) -> the hidden state after it, [1, 1, 1, hidden]."""

    mixes_tokens = True
    # LSTM, GRU or RNN, whose definition in ONNX is the formula.
    operator: str
    attributes: Mapping[str, ir.Attr]
    specs: tuple[StateSpec, ...]

    def states(self, node: ir.Node) -> Sequence[StateSpec]:
        return self.specs


class LinearAttend(Stateful):
    """(query, key, value, the decay's logarithm or None, rate or None) -> the result of `linear_attention`."""


def linear_attention(
    state: Array, query: Array, key: Array, value: Array, decay: Array | None = None, rate: Array | None = None
) -> tuple[Array, Array]:
    """The next state [heads, key_dim, value_dim] and the result, for one token. The others are [heads, width]."""
    if decay is not None:
        state = state * decay[:, :, None]
    if rate is not None:
        value = rate * (value - np.einsum("hk,hkv->hv", key, state))
    state = state + key[:, :, None] * value[:, None, :]
    return state, np.einsum("hk,hkv->hv", query, state)
