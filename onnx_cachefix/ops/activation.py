"""What an expert does between its products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import END, FLOAT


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
