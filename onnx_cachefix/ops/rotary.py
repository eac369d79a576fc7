"""The rotary position embedding."""

from dataclasses import dataclass

from onnx_cachefix.operators.operator import Narrowing
from onnx_cachefix.ops.op import Op


@dataclass(frozen=True)
class Rotate(Op):
    """(x [heads, dim], cos [pairs], sin [pairs]) -> x with its first `pairs` pairs rotated."""

    narrowing = Narrowing.WITH_ITS_DATA
    # Whether a pair is two neighbours. If not, its elements lie `pairs` apart.
    interleaved: bool
