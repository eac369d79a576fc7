"""Say which positions show what a part of a step does at all the others."""

from collections.abc import Iterable
from itertools import combinations_with_replacement

import onnx_ir as ir

from onnx_cachefix.graph.nodes import read_by
from onnx_cachefix.graph.values import constant, size

# The last position that is ever probed. float32 counts exactly up to here.
FARTHEST = 1 << 24
MAX_LANDMARKS = 8


def landmarks(nodes: Iterable[ir.Node]) -> list[int]:
    """The positions at which arithmetic on the position can change its course: the numbers that it is computed from."""
    scalars = (constant(value) for value in read_by(nodes) if value.const_value is not None and size(value) == 1)
    numbers = {abs(float(scalar.item())) for scalar in scalars if scalar is not None}
    # A division may have become a product with the reciprocal.
    numbers |= {1 / number for number in numbers if 0 < number < 1}
    return sorted({round(number) for number in numbers if 1 <= number < FARTHEST})


def telling_positions(nodes: Iterable[ir.Node]) -> list[int]:
    """Positions that show what `nodes` do at all others: near landmarks, their sums and products, and doublings."""
    marks = landmarks(nodes)[-MAX_LANDMARKS:]
    pairs = list(combinations_with_replacement(marks, 2))
    centres = {*marks, *(a + b for a, b in pairs), *(a * b for a, b in pairs)}
    doublings = (1 << power for power in range(FARTHEST.bit_length() - 1))
    near = {centre + step for centre in centres for step in (-1, 0, 1)}
    return sorted(position for position in {0, *near, *doublings} if position < FARTHEST // 2)
