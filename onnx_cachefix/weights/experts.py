"""Quantise the stacks of each mixture of experts, every expert by the tokens that went to it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.step.ops.experts import Mixture, Stack
from onnx_cachefix.weights.packing import packed_stack
from onnx_cachefix.weights.rounding import GROUP, Grid, block_for, group_moments, unit_rows

# An expert sees few tokens. With this many, its correlations count by half, and its inputs' mean squares do.
TOKENS_FOR_CORRELATIONS, TOKENS_FOR_SQUARES = 128, 4


@dataclass(frozen=True)
class Routed:
    """The tokens that a mixture met. They take less memory than each expert's moments would."""

    # [tokens, width]
    x: Array
    # [tokens, k]
    chosen: Array


def packed_stacks(mixture: Mixture, routed: Routed | None, bits: int, block_size: int | None) -> tuple[Stack, ...]:
    """Return the mixture's stacks with their weights packed, or none if no block divides their inputs."""
    # QMoE has one block size for both products.
    if (block := block_for(math.gcd(*(each.shape[1] for each in mixture.stacks)), block_size)) is None:
        return ()
    grid, stacks = Grid(bits, mixture.element, block), []
    for stack in mixture.stacks:
        experts = partial(_experts, mixture, stack, routed)
        packed = packed_stack(str(stack.weights.name), stack.shape, experts, grid)
        stacks.append(Stack(packed.levels, stack.bias, is_flipped=True, scales=packed.scales, bits=bits))
    return tuple(stacks)


def _experts(mixture: Mixture, stack: Stack, routed: Routed | None) -> Iterator[tuple[Array, Sequence[Array] | None]]:
    """Yield each expert's matrix in the stack, with the moments of its inputs."""
    if routed is None:
        return ((matrix, None) for matrix in stack.matrices())
    inputs: Iterator[Array] = (routed.x[(routed.chosen == number).any(axis=1)] for number in range(stack.shape[0]))
    *firsts, last = mixture.stacks
    if stack is last:
        activation, experts = mixture.activation.region(len(firsts)), (each.products() for each in firsts)
        inputs = (
            activation(*(each(x) for each in own))[0] if len(x) else x for x, *own in zip(inputs, *experts, strict=True)
        )
    return zip(stack.matrices(), map(shrunk_moments, inputs), strict=True)


def shrunk_moments(inputs: Array) -> list[Array] | None:
    """Return the second moments of each group of inputs, trusted by how many tokens there are. No token gives None."""
    count = len(unit := unit_rows(inputs))
    if not count:
        return None
    moments = list(group_moments(unit, GROUP))
    for total in moments:
        squares = np.diag(total) + np.diag(total).mean() * TOKENS_FOR_SQUARES / count
        total *= count / (count + TOKENS_FOR_CORRELATIONS)
        np.fill_diagonal(total, squares)
    return moments
