"""The Ops that work on each token alone: RMS norms, and the rotary position embedding."""

from dataclasses import dataclass

from onnx_cachefix.operators.operator import Narrowing
from onnx_cachefix.step.ops.op import Op


@dataclass(frozen=True)
class RmsNorm(Op):
    """(x, weight) -> x / sqrt(mean(x^2) + epsilon) over the last axis, computed in float32, then times the weight."""

    narrowing = Narrowing.WITH_ITS_DATA
    epsilon: float
    # Whether the mean square, or epsilon, is known to lie outside float16's range.
    needs_wide_sum: bool = False


@dataclass(frozen=True)
class AddRmsNorm(RmsNorm):
    """(a, b, weight) -> (the norm of a + b, a + b)"""


@dataclass(frozen=True)
class Rotate(Op):
    """(x [heads, dim], cos [pairs], sin [pairs]) -> x with its first `pairs` pairs rotated."""

    narrowing = Narrowing.WITH_ITS_DATA
    # Whether a pair is two neighbours. If not, its elements lie `pairs` apart.
    interleaved: bool
