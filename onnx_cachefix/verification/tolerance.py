"""How far a fixed file may be from the oracle. Nothing that the file says about itself has a part in that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import VerificationError
from onnx_cachefix.graph.tensors import FLOAT16, FLOATS, Array
from onnx_cachefix.graph.values import size
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.step.stepper import Part, Parts
from onnx_cachefix.verification.oracle import Expected
from onnx_cachefix.verification.plan import SourceFacts
from onnx_cachefix.weights.quantise import computed_scales

# A model with no vocabulary may give so few numbers for a token that they have no spread of their own.
FEW_NUMBERS = 16
# This many positions in a row are not off by chance.
STRETCH = 6
# A logit this many standard deviations below the others belongs to a banned token, and its size means nothing.
BANNED = 20


class Disagreement(VerificationError):
    """Says what differs, and not yet what to do."""


def failure(detail: str) -> Disagreement:
    return Disagreement(f"Verification failed: {detail}.")


@dataclass(frozen=True)
class Tolerance:
    """Errors are shares of the standard deviation of the oracle's output. A frozen cache is off by about 1."""

    metric: str
    limit: float
    # The share of a scenario's tokens that must be within the limit.
    quantile: float = 1.0

    def error(self, found: Array, wanted: Array, among: Array | None = None) -> float:
        """`among` are the numbers that give the standard deviation, if not the `wanted` alone."""
        if wanted.dtype.kind == "i":
            return 0.0 if np.array_equal(found, wanted) else 1.0
        with np.errstate(invalid="ignore", over="ignore"):
            spread, floor = _spread(wanted if among is None else among)
            is_same = (found == wanted) | (np.maximum(found, wanted) < floor)
            gaps = np.where(is_same, 0, np.abs(found - wanted)).astype(np.float64)
            gap = gaps.max(initial=0) if self.metric == "max" else np.sqrt(np.mean(gaps**2))
        return float(gap / spread) if np.isfinite(gap) else np.inf

    def error_of(self, part: Part, found: Array, expected: Expected) -> float:
        """The error of one part. An argmax is off by how far the oracle's score for its pick is below the best."""
        scores = expected.parts.get(part._replace(output=expected.scores.get(part.output, -1)))
        if scores is not None and found.size == 1:
            return pick_error(int(found[0]), scores)
        is_frame = part.output == 0 and found.size < FEW_NUMBERS
        return self.error(found, expected.parts[part], expected.first_output if is_frame else None)

    def worst(self, found: Parts, expected: Expected) -> float:
        return max((self.error_of(part, numbers, expected) for part, numbers in found.items()), default=0.0)

    def decisive(self, errors: list[tuple[float, int]]) -> tuple[float, int]:
        """Of errors, each with its position, the one that is held to the limit. A NaN anywhere is decisive.

        The tokens that may be off are scattered. Most of a stretch of positions is a fault that begins late.
        """
        errors = sorted(errors)
        if errors[-1][0] == np.inf or self.quantile == 1:
            return errors[-1]
        positions = sorted({position for _, position in errors})
        ends = zip(positions, positions[STRETCH - 1 :], strict=False)
        stretches = ([each for each in errors if first <= each[1] <= last] for first, last in ends)
        return max([errors[round((len(errors) - 1) * self.quantile)], *(own[(len(own) - 1) // 2] for own in stretches)])


def pick_error(pick: int, scores: Array) -> float:
    return float((scores.max() - scores[pick]) / _spread(scores)[0]) if 0 <= pick < scores.size else np.inf


def _spread(numbers: Array) -> tuple[float, float]:
    """Return the standard deviation of the logits that are not banned, and the number below which one is."""
    kept, floor = numbers[np.isfinite(numbers)].astype(np.float64), -np.inf
    while kept.size and (rest := kept[kept > kept.min()]).size >= FEW_NUMBERS // 2:
        if not (spread := rest.std()) or kept.min() > rest.min() - BANNED * spread:
            break
        kept, floor = rest, rest.min() - BANNED * spread
    return float(kept.std() if kept.size > 1 else 1.0) or 1.0, floor


EXACT = Tolerance("max", 2e-3)
# Weights that were rounded by --dtype.
ROUNDED = Tolerance("rms", 0.05)
# One flipped level of a quantised activation spreads through the later layers, by an amount that depends on the model.
# So the limit is this many times what such flips do to the source itself.
NOISE_MARGIN = 2
# Half-precision or 8-bit arithmetic can send a token to another expert. The widened check has seen every token already.
NARROW_ARITHMETIC = Tolerance("rms", 0.1, quantile=0.75)

# Among the thousands of choices of experts in a long prompt, one may be so close that float32 decides it either way.
ROUTED_QUANTILE = 0.9


def strictest(facts: SourceFacts, fixed: Bundle, expected: Expected) -> Tolerance:
    """The tolerance for a run in float32."""
    if facts.quantised_by:
        return replace(ROUNDED, limit=max(ROUNDED.limit, NOISE_MARGIN * ROUNDED.worst(expected.nudged, expected)))
    return ROUNDED if is_narrowed(facts, fixed) else EXACT


def is_narrowed(facts: SourceFacts, fixed: Bundle) -> bool:
    """Whether the file computes in float16, and its source does not."""
    half = FLOAT16
    gains_halves = _count(fixed.weights(), half) > 2 * _count(facts.weights, half)
    return (fixed.precision == half or gains_halves) and weight_type(facts) != half


def weight_type(facts: SourceFacts) -> ir.DataType:
    """The float type that most of the source's weights have."""
    scales = computed_scales(facts.step.nodes())
    return max(FLOATS, key=lambda to: _count(facts.weights, to) + sum(size(v) for v in scales if v.dtype == to))


def _count(weights: Sequence[ir.TensorProtocol], element: ir.DataType) -> int:
    return sum(tensor.size for tensor in weights if tensor.dtype == element)
