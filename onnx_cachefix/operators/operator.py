"""A row of the table: all that the stages need to know about an operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, Flag, auto

import onnx_ir as ir

from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.operators.axes import AxisMap
from onnx_cachefix.operators.mapper import Rule

# Returns a node's first output in plainer operators, or None if it has no such spelling.
Expansion = Callable[[ir.Node, Shapes], ir.Value | None]


class Narrowing(Enum):
    """When a node of a float32 model is converted to float16."""

    ALWAYS = auto()
    WITH_ITS_DATA = auto()
    NEVER = auto()


class Family(Flag):
    """The operators that a stage may ask for together. `table.py` has the names of each family's members."""

    NONE = 0
    ELEMENTWISE = auto()
    COMPARISON = auto()
    # Gives elements of its first input, and computes nothing.
    VIEW = auto()
    # Gives elements of its inputs at places that its shapes and parameters decide, perhaps in another type.
    MOVE = auto()
    REDUCTION = auto()
    NORM = auto()
    SKIP_NORM = auto()
    PRODUCT = auto()
    # Takes whole rows of a table, as an embedding does.
    GATHER = auto()
    TABLE_READ = auto()
    SCATTER = auto()
    # Its last output holds the indices that it chose.
    CHOICE = auto()
    # Loops over its first axis, with a state for each further output.
    CELL = auto()


@dataclass(frozen=True)
class Operator:
    axes: Callable[[ir.Node], AxisMap]
    # The numbers of the inputs whose elements it only passes on. Its other inputs say which, and where to.
    data: Callable[[ir.Node], Sequence[int]]
    # How it works on many tokens, if it can.
    vmap: Rule | None
    half: Narrowing
    family: Family
    expand: Expansion | None = None


def passing_on(*indices: int) -> Callable[[ir.Node], Sequence[int]]:
    """Return a `data` that is the same for every node, but for the optional inputs that it lacks."""
    return lambda node: [index for index in indices if index < len(node.inputs) and node.inputs[index] is not None]


# The `data` of an operator that makes new numbers.
COMPUTES = passing_on()
