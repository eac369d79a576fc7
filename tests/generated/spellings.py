"""The ways in which exporters write one and the same thing."""

import ast
import random

import numpy as np
from onnx import TensorProto
from synthetic import Graph

from generated.cases import WIDTH, Capacity, Convolution, Mean, Shift, stored_bits

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
END = 2**63 - 1
PLAIN_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.BitAnd: "And", ast.BitOr: "Or"}
PLAIN_OPERATORS |= {ast.BitXor: "Xor"}
# Each comparison, the same with its operands swapped, and its opposite.
COMPARISONS = {
    ast.Lt: ("Less", "Greater", "GreaterOrEqual"),
    ast.LtE: ("LessOrEqual", "GreaterOrEqual", "Greater"),
    ast.Gt: ("Greater", "Less", "LessOrEqual"),
    ast.GtE: ("GreaterOrEqual", "LessOrEqual", "Less"),
}


class Speller:
    """Adds nodes to `g`. A subclass gives the formulas' symbols as attributes."""

    def __init__(self, model):
        self.model, self.g, self.weights = model, Graph(), model.weights()

    def choose(self, topic, *options):
        """One of the options. Each topic has its own draw, so that dropping a trait respells no other."""
        return random.Random(f"{self.model.seed} {topic}").choice(options)

    def spell(self, topic, *ways):
        return self.choose(topic, *ways)()

    def real(self, value):
        return self.g.Cast(value, to=FLOAT)

    def whole(self, value):
        return self.g.Cast(value, to=INT64)

    def size(self, value, axis):
        g = self.g
        return self.spell(
            "size", lambda: g.Gather(g.Shape(value), axis), lambda: g.Squeeze(g.Shape(value, start=axis, end=axis + 1))
        )

    def listed(self, *numbers):
        return self.g.Concat(*(self.g.Reshape(number, [1]) for number in numbers), axis=0)

    # Formulas

    def formula(self, text):
        return self._term(ast.parse(text, mode="eval").body)

    def _term(self, tree):
        g, term = self.g, self._term
        match tree:
            case ast.Constant(number):
                return number
            case ast.Name(name):
                return getattr(self, name)
            case ast.Call(ast.Name(name), arguments):
                return getattr(self, name)(*map(term, arguments))
            case ast.UnaryOp(ast.Invert(), operand):
                return g.Not(term(operand))
            case ast.BinOp(left, ast.FloorDiv(), right):
                return self._quotient(term(left), term(right))
            case ast.BinOp(left, ast.Mod(), right):
                return self._remainder(term(left), term(right))
            case ast.BinOp(left, operator, right):
                return getattr(g, PLAIN_OPERATORS[type(operator)])(term(left), term(right))
            case ast.Compare(left, [ast.Eq()], [right]):
                return g.Equal(term(left), term(right))
            case ast.Compare(left, [operator], [right]):
                same, swapped, opposite = (getattr(g, name) for name in COMPARISONS[type(operator)])
                a, b = term(left), term(right)
                ways = lambda: same(a, b), lambda: swapped(b, a), lambda: g.Not(opposite(a, b))
                return self.spell(ast.unparse(tree), *ways)
        raise ValueError(f"no spelling for {ast.unparse(tree)}")

    # These spellings differ below zero. A formula gets there only for a key that is hidden anyway.

    def _quotient(self, a, b):
        g = self.g

        def as_torch_does():
            inexact = g.And(g.Xor(g.Less(a, 0), g.Less(b, 0)), g.Cast(g.Mod(a, b), to=BOOL))
            return g.Sub(g.Div(a, b), self.whole(inexact))

        def in_floats():
            return self.whole(g.Floor(g.Div(self.real(a), self.real(b))))

        return self.spell("quotient", lambda: g.Div(a, b), as_torch_does, in_floats)

    def _remainder(self, a, b):
        g = self.g
        return self.spell(
            "remainder", lambda: g.Mod(a, b), lambda: g.Mod(a, b, fmod=1), lambda: g.Sub(a, g.Mul(g.Div(a, b), b))
        )

    def minimum(self, a, b):
        g = self.g
        return self.spell("minimum", lambda: g.Min(a, b), lambda: g.Where(g.Less(a, b), a, b), lambda: g.Clip(a, "", b))

    def per_head(self, *numbers):
        return self.g.constant(np.reshape(numbers[: self.model.heads], (-1, 1, 1)))

    def cyclic(self, seed, size, at):
        return self._looked_up(stored_bits(seed, size), self._remainder(at, size))

    def blocks(self, seed, size, *at):
        g, count = self.g, -(-self.model.reach // size)
        table, indices = stored_bits(seed, *[count] * len(at)), [self._quotient(each, size) for each in at]
        if len(at) == 1:
            return self._looked_up(table, *indices)
        return self.spell(
            "grid",
            lambda: self._looked_up(table.ravel(), g.Add(g.Mul(indices[0], count), indices[1])),
            lambda: g.Gather(g.Gather(table, g.Reshape(indices[0], [-1])), g.Reshape(indices[1], [-1]), axis=1),
        )

    def _looked_up(self, bits, index):
        g = self.g
        return self.spell("bits", lambda: g.Gather(bits, index), lambda: g.Greater(g.Gather(1.0 * bits, index), 0.5))

    # Mixers, on [rows, tokens, width]

    def mixed(self, mixer, x):
        g = self.g
        match mixer:
            case Convolution():
                return g.Transpose(self._convolved(mixer, g.Transpose(x, perm=[0, 2, 1])), perm=[0, 2, 1])
            case Shift(back):
                return g.Mul(self._shifted(x, back), 0.5)
            case Mean(running=True):
                return self._running_mean(x)
            case Mean():
                return self.spell(
                    "mean",
                    lambda: g.ReduceMean(x, [1]),
                    lambda: g.Div(g.ReduceSum(x, [1]), self.real(self.size(x, 1))),
                )
            case Capacity(tokens):
                chosen = self.whole(g.Equal(g.ArgMax(g.MatMul(x, self.weights.router), axis=-1), [0, 1]))
                served = g.Mul(chosen, self.whole(g.LessOrEqual(g.CumSum(chosen, 1), tokens)))
                return g.MatMul(self.real(served), self.weights.experts)

    def _convolved(self, mixer, x):
        g, span = self.g, (mixer.taps - 1) * mixer.dilation

        def convolve(padded, **padding):
            taps = self.weights.taps[:, None, : mixer.taps]
            return g.Conv(padded, taps, group=WIDTH, dilations=[mixer.dilation], kernel_shape=[mixer.taps], **padding)

        before = mixer.taps // 2 * mixer.dilation if mixer.centred else span
        ways = [
            lambda: convolve(x, pads=[before, span - before]),
            lambda: convolve(g.Pad(x, [0, 0, before, 0, 0, span - before])),
            lambda: convolve(g.Pad(x, [0, 0, before, 0, 0, span - before]), auto_pad="VALID"),
        ]
        if not mixer.centred:
            ways.append(lambda: g.Slice(convolve(x, pads=[span, span]), [0], self.listed(self.size(x, 2)), [2]))
        elif mixer.dilation == 1:
            ways.append(lambda: convolve(x, auto_pad="SAME_LOWER"))
        return self.spell("convolution", *ways)

    def _shifted(self, x, back):
        g = self.g
        if back < 0:
            return g.Slice(g.Pad(x, [0, 0, 0, 0, -back, 0]), [-back], [END], [1])

        def joined():
            zeros = g.Expand(0.0, self.listed(self.size(x, 0), back, WIDTH))
            return g.Slice(g.Concat(zeros, x, axis=1), [0], self.listed(self.size(x, 1)), [1])

        return self.spell("shift", joined, lambda: g.Slice(g.Pad(x, [0, back, 0, 0, 0, 0]), [0], [-back], [1]))

    def _running_mean(self, x):
        g, count = self.g, self.size(x, 1)
        sums = self.spell(
            "running sum",
            lambda: g.CumSum(x, 1),
            lambda: g.MatMul(g.Trilu(g.Expand(1.0, self.listed(count, count)), upper=0), x),
        )
        return g.Div(sums, g.Unsqueeze(self.real(g.Add(g.Range(0, count, 1), 1)), [1]))
