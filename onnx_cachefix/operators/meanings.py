"""What the elementwise operators mean, as z3 terms. Floats are exact real numbers here.

An operator without a meaning is a function of which nothing is known but that equal inputs give equal results.
"""

import operator as python
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import onnx_ir as ir
import z3

from onnx_cachefix.graph.nodes import attribute, kind
from onnx_cachefix.graph.shapes import attributes_key
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import dtype

Formula = Any
# Stands for infinity. It is more than any float32.
HUGE = 10**39
# In 8 or 16 bits, these wrap around well within a text's length.
_OVERFLOWING = ("Cast", "Add", "Sub", "Mul", "Neg", "Abs")


def sort_of(element: ir.DataType, context: z3.Context) -> Any:
    return (z3.BoolSort if element == ir.DataType.BOOL else z3.RealSort if element in FLOATS else z3.IntSort)(context)


def numeral(number: Any, sort: Any) -> Formula:
    if sort.kind() == z3.Z3_BOOL_SORT:
        return z3.BoolVal(bool(number), sort.ctx)
    if sort.kind() == z3.Z3_INT_SORT:
        return z3.IntVal(int(number), sort.ctx)
    if (number := float(number)) != number:
        return z3.Real("not a number", sort.ctx)
    return z3.RealVal(Fraction(max(-HUGE, min(HUGE, number))), sort.ctx)


def meaning(node: ir.Node, inputs: Sequence[Formula | None]) -> Formula:
    """Return one element of an elementwise node's result, from those of its inputs."""
    result, element = _unbounded(node, inputs), dtype(node.outputs[0])
    is_narrow = z3.is_int(result) and element.bitwidth < 32
    if not is_narrow or kind(node) not in _OVERFLOWING or z3.is_bool(inputs[0]):
        return result
    return (result - int(element.min)) % 2**element.bitwidth + int(element.min)


def _unbounded(node: ir.Node, inputs: Sequence[Formula | None]) -> Formula:
    given = [each for each in inputs if each is not None]
    sort = sort_of(dtype(node.outputs[0]), given[0].ctx)
    if kind(node) == "Cast":
        return converted(given[0], sort)
    if kind(node) == "Mod":
        return given[0] - given[1] * _quotient(*given, to_zero=bool(attribute(node, "fmod")))
    if kind(node) == "Clip":
        return clamped(*inputs)
    if known := _MEANINGS.get(kind(node)):
        return known(*given)
    unknown = z3.Function(f"{kind(node)} {attributes_key(node)}", *(each.sort() for each in given), sort)(*given)
    return _BOUNDS[kind(node)](unknown, *given) if kind(node) in _BOUNDS else unknown


def converted(x: Formula, sort: Any) -> Formula:
    if x.sort() == sort:
        return x
    if z3.is_bool(x):
        return z3.If(x, numeral(1, sort), numeral(0, sort))
    if sort.kind() == z3.Z3_BOOL_SORT:
        return x != 0
    return z3.ToReal(x) if z3.is_int(x) else z3.If(x < 0, -z3.ToInt(-x), z3.ToInt(x))


def clamped(x: Formula, low: Formula | None = None, high: Formula | None = None) -> Formula:
    x = x if low is None else z3.If(x < low, low, x)
    return x if high is None else z3.If(x > high, high, x)


def magnitude(x: Formula) -> Formula:
    return z3.If(x < 0, -x, x)


def _times(x: Formula, y: Formula) -> Formula:
    """Return the product. One with a mask of zeros and ones stays linear, which z3 can decide."""
    for one, other in ((x, y), (y, x)):
        one = z3.simplify(one)
        if z3.is_app_of(one, z3.Z3_OP_ITE) and all(map(_is_numeral, one.children()[1:])):
            return z3.If(one.arg(0), one.arg(1) * other, one.arg(2) * other)
    return x * y


def _is_numeral(x: Formula) -> bool:
    return bool(z3.is_int_value(x) or z3.is_rational_value(x))


def _quotient(x: Formula, y: Formula, *, to_zero: bool) -> Formula:
    """Return the whole quotient, rounded down or towards 0. z3's own leaves a remainder that is never negative."""
    if z3.is_real(x):
        return z3.ToReal(converted(x / y, z3.IntSort(x.ctx)) if to_zero else z3.ToInt(x / y))
    if to_zero:
        return z3.If(x < 0, -(-x / y), x / y)
    return z3.If(y < 0, -x / -y, x / y)


def _logical(combine: Callable[..., Formula]) -> Callable[..., Formula]:
    """Exporters write the bitwise operators on truth values too. On numbers they have no meaning here."""

    def known(*inputs: Formula) -> Formula:
        if z3.is_bool(inputs[0]):
            return combine(*inputs)
        return z3.Function(f"bitwise {combine.__name__}", *(each.sort() for each in inputs), inputs[0].sort())(*inputs)

    return known


_MEANINGS: dict[str, Callable[..., Formula]] = {
    "Add": python.add,
    "Sub": python.sub,
    "Mul": _times,
    "Div": lambda x, y: x / y if z3.is_real(x) else _quotient(x, y, to_zero=True),
    "Sum": lambda *inputs: reduce(python.add, inputs),
    "Neg": python.neg,
    "Abs": magnitude,
    "Sign": lambda x: converted(x > 0, x.sort()) - converted(x < 0, x.sort()),
    "Min": lambda *inputs: reduce(lambda x, y: clamped(x, None, y), inputs),
    "Max": lambda *inputs: reduce(clamped, inputs),
    "Relu": lambda x: clamped(x, numeral(0, x.sort())),
    "Floor": lambda x: z3.ToReal(z3.ToInt(x)),
    "Ceil": lambda x: -z3.ToReal(z3.ToInt(-x)),
    "Equal": python.eq,
    "Less": python.lt,
    "LessOrEqual": python.le,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
    "Where": z3.If,
    **dict.fromkeys(("And", "BitwiseAnd"), _logical(z3.And)),
    **dict.fromkeys(("Or", "BitwiseOr"), _logical(z3.Or)),
    **dict.fromkeys(("Xor", "BitwiseXor"), _logical(z3.Xor)),
    **dict.fromkeys(("Not", "BitwiseNot"), _logical(z3.Not)),
}
# What is known of some other functions. Each takes the unknown result, and then the inputs.
_BOUNDS: dict[str, Callable[..., Formula]] = {
    **dict.fromkeys(("Tanh", "Sigmoid", "Sin", "Cos", "Erf"), lambda result, _: clamped(result, -1, 1)),
    "Log": lambda result, x: z3.If(x == 0, -HUGE, z3.If(x == 1, 0, clamped(result, -104, 89))),
    "Sqrt": lambda result, x: clamped(result, 0, magnitude(x) + 1),
    "Exp": lambda result, x: z3.If(x <= 0, clamped(result, 0, 1), result),
    "Pow": lambda result, x, power: z3.If(z3.And(x == 0, power > 0), 0, result),
}
