"""A mixture of experts, without its router."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import MICROSOFT, operand
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import END, FLOAT, Array, matrices_of
from onnx_cachefix.graph.values import constant, dims
from onnx_cachefix.operators.operator import Narrowing
from onnx_cachefix.step.ops.op import Op

# The name of the body of the Loop that standard operators compute a mixture with.
TILE = "tile"
EXPERTS, PACKED_EXPERTS = f"{MICROSOFT}.MoE", f"{MICROSOFT}.QMoE"


class Curve(Enum):
    # x * sigmoid(alpha * x), which is SiLU where alpha is 1.
    SWISH = auto()
    GELU = auto()
    GELU_BY_TANH = auto()
    RELU = auto()
    SQUARED_RELU = auto()


class Pairing(Enum):
    """Where the gate and the linear part lie among the outputs of the first products."""

    # There is only the gate.
    NONE = auto()
    HALVES = auto()
    NEIGHBOURS = auto()


@dataclass(frozen=True)
class Activation:
    """(gate, linear) -> curve(min(gate, limit)) * (clip(linear, -limit, limit) + beta)"""

    curve: Curve
    pairing: Pairing
    gate_first: bool = True
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None

    def apply(self, results: Sequence[ir.Value], element: ir.DataType) -> ir.Value:
        """Return the activation of the first products' results, each [tokens, outputs]. Two are the two halves."""

        def number(value: float) -> ir.Value:
            return build.number(value, element)

        sides = list(results)
        if len(sides) == 1 and self.pairing is Pairing.HALVES:
            sides = list(build.multi_op("Split", 2, sides[0], axis=1, num_outputs=2))
        elif self.pairing is Pairing.NEIGHBOURS:
            sides = [op("Slice", sides[0], [start], [END], [1], [2]) for start in (0, 1)]
        gate, *others = sides if self.gate_first else reversed(sides)
        if self.limit is not None:
            gate = op("Min", gate, number(self.limit))
            others = [op("Max", op("Min", each, number(self.limit)), number(-self.limit)) for each in others]
        result = _curve(self, gate, element)
        for linear in others:
            result = op("Mul", result, op("Add", linear, number(self.beta)) if self.beta else linear)
        return result

    def region(self, products: int) -> Region:
        """Return `apply` for arrays."""
        results = [build.variable(FLOAT, None) for _ in range(products)]
        return Region(results, [self.apply(results, FLOAT)], {"": 18})


def _curve(activation: Activation, x: ir.Value, element: ir.DataType) -> ir.Value:
    def times(value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else op("Mul", value, build.number(factor, element))

    match activation.curve:
        case Curve.SWISH:
            return op("Mul", x, op("Sigmoid", times(x, activation.alpha)))
        case Curve.RELU:
            return op("Relu", x)
        case Curve.SQUARED_RELU:
            return op("Mul", positive := op("Relu", x), positive)
        case Curve.GELU:
            sign = op("Erf", times(x, math.sqrt(0.5)))
        case Curve.GELU_BY_TANH:
            cubic = op("Add", x, times(op("Mul", x, op("Mul", x, x)), 0.044715))
            sign = op("Tanh", times(cubic, math.sqrt(2 / math.pi)))
    return op("Mul", times(x, 0.5), op("Add", sign, build.number(1, element)))


@dataclass(frozen=True)
class Stack:
    """One product's constants for all experts."""

    # [experts, inputs, outputs], or [experts, outputs, inputs] if `is_flipped`.
    weights: ir.Value
    # [experts, outputs]
    bias: ir.Value | None
    is_flipped: bool
    # [experts, outputs, blocks], once it is quantised. `weights` then holds each output's packed levels.
    scales: ir.Value | None = None
    bits: int | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """Experts, inputs and outputs."""
        experts, rows, columns = dims(self.weights)
        columns = columns * 8 // self.bits if self.bits else columns
        return (experts, columns, rows) if self.is_flipped else (experts, rows, columns)

    @property
    def block(self) -> int | None:
        """How many inputs share a scale."""
        return None if self.scales is None else self.shape[1] // dims(self.scales)[2]

    def gathered_product(self, x: ir.Value, numbers: ir.Value) -> ir.Value:
        """Return each row of `x` times the matrix of the expert with that row's number, plus its bias."""
        weights, axis = op("Gather", self.weights, numbers), [2 if self.is_flipped else 1]
        sides = (weights, op("Unsqueeze", x, axis))[:: 1 if self.is_flipped else -1]
        result = op("Squeeze", op("MatMul", *sides), axis)
        return result if self.bias is None else op("Add", result, op("Gather", self.bias, numbers))

    def matrices(self) -> Iterator[Array]:
        """Yield each expert's float matrix as [inputs, outputs], in its own type."""
        assert self.weights.const_value is not None
        return (each.T if self.is_flipped else each for each in matrices_of(self.weights.const_value))

    def products(self) -> Iterator[Callable[[Array], Array]]:
        """Yield each expert's product with its bias, in float32."""
        biases = constant(self.bias)
        for index, matrix in enumerate(self.matrices()):
            wide, bias = matrix.astype(np.float32, copy=False), 0 if biases is None else biases[index].astype("f")
            yield lambda x, wide=wide, bias=bias: x @ wide + bias  # type: ignore[misc]


@dataclass(frozen=True)
class Mixture:
    """The operands of `Experts`, for any number of tokens."""

    # [tokens, width]
    x: ir.Value
    # Both [tokens, k]. A token chooses no expert twice.
    chosen: ir.Value
    shares: ir.Value
    # The first products, one or two, and then the last.
    stacks: tuple[Stack, ...]
    activation: Activation
    k: int
    element: ir.DataType

    def expert(self, x: ir.Value, product: Callable[[Stack, ir.Value], ir.Value]) -> ir.Value:
        """Return in float32 what an expert makes of `x`. `product` multiplies by its part of a stack."""
        *firsts, last = self.stacks
        return self.widened(product(last, self.activation.apply([product(each, x) for each in firsts], self.element)))

    def widened(self, value: ir.Value) -> ir.Value:
        return value if self.element == FLOAT else op("Cast", value, to=FLOAT.value)

    def by_gathering(self) -> ir.Value:
        """Return the result as exporters spell it: each token copies its experts' matrices."""
        rows, numbers = pairs(self.x, self.chosen, self.stacks[0].shape[1])
        results = self.expert(rows, lambda stack, x: stack.gathered_product(x, numbers))
        return weighted_sum(results, self.shares)


def pairs(x: ir.Value, chosen: ir.Value, width: int) -> tuple[ir.Value, ir.Value]:
    """Return a row of `x` and an expert's number for each choice that a token made."""
    repeated = op("Expand", op("Unsqueeze", x, [1]), op("Concat", op("Shape", chosen), [1], axis=0))
    return op("Reshape", repeated, [-1, width]), op("Reshape", chosen, [-1])


def weighted_sum(results: ir.Value, shares: ir.Value) -> ir.Value:
    """Return each token's sum of the results for its `pairs`."""
    by_token = op("Reshape", results, op("Concat", op("Shape", shares), [-1], axis=0))
    return op("ReduceSum", op("Mul", by_token, op("Unsqueeze", shares, [2])), [1], keepdims=0)


@dataclass(frozen=True)
class WrittenExperts:
    """A lowered mixture, with what lets the quantiser write it again from packed stacks."""

    name: str
    mixture: Mixture
    # In float32, in which the experts' results are summed. It is what `write` made of `mixture`.
    result: ir.Value
    write: Callable[[Mixture], ir.Value]


@dataclass(frozen=True)
class Experts(Op):
    """(x, chosen [k], shares [k], weights, bias, weights, bias, ...) -> the sum over j of shares[j] * expert(chosen[j])

    An expert is `last(activation(first(x)))`, with one or two first products. Each product has a stack and a bias.
    """

    narrowing = Narrowing.ALWAYS
    # That of the source's last stack, which is the same in every target.
    name: str
    activation: Activation
    flipped: tuple[bool, ...]
    # Whether the router's operators show that no share is negative.
    has_positive_shares: bool
    # The names of the source's values that it took the place of.
    replaced: frozenset[str]

    def stacks(self, node: ir.Node) -> tuple[Stack, ...]:
        return tuple(
            Stack(operand(node, 3 + 2 * index), node.inputs[4 + 2 * index], is_flipped)
            for index, is_flipped in enumerate(self.flipped)
        )


@dataclass(frozen=True)
class FusedExperts(Experts):
    """A mixture that onnxruntime's MoE computes rightly."""
