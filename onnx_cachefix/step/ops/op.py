"""An Op is a piece of the one-token step that stays whole until a target lowers it. Its node holds it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, Self, TypeVar

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import PLACEHOLDER, attribute
from onnx_cachefix.graph.values import Dims, dims, dtype
from onnx_cachefix.operators.operator import Narrowing
from onnx_cachefix.step.function import Step

AnyOp = TypeVar("AnyOp", bound="Op")
ATTRIBUTE = "op"


class PortKind(StrEnum):
    KEYS = "key"
    VALUES = "value"
    # Something else with a slot for each token, such as a latent or a scale.
    SLOTS = "slots"
    OTHER = "other"


@dataclass(frozen=True)
class StateSpec:
    """A state that an Op keeps between calls."""

    kind: PortKind
    dtype: ir.DataType
    # One row's. The slots, if it has any, go between the first axis and the second.
    shape: Dims
    # The number of slots, where only the latest tokens have one.
    window: int | None = None
    # What it holds before the first token.
    initial: float = 0.0


@dataclass(frozen=True)
class Op:
    narrowing: ClassVar[Narrowing] = Narrowing.NEVER
    mixes_tokens: ClassVar[bool] = False

    def states(self, node: ir.Node) -> Sequence[StateSpec]:
        return ()

    def owner(self, node: ir.Node) -> Hashable:
        """Return a key that is equal for the nodes that share their states."""
        return node

    def needed_for_each_token(self, node: ir.Node) -> Sequence[ir.Value]:
        """Return the values to compute for every token, even where only the last one's outputs are wanted."""
        return node.outputs if self.states(node) else ()

    def converted(self, convert: Callable[[Step], Step]) -> Self:
        """Return the Op with each step that it holds passed through `convert`, unless that stays in float32."""
        return self

    def with_steps(self, change: Callable[[Step], Step]) -> Self:
        """Return the Op with a copy of each step that works on the tokens' data passed through `change`."""
        return self

    def place(self, *inputs: build.Operand, outputs: int = 1) -> Sequence[ir.Value]:
        """Return the outputs of a new node that holds this Op."""
        node = ir.Node(PLACEHOLDER, "", [build.as_value(each) for each in inputs], num_outputs=outputs)
        self.put_into(node)
        return node.outputs

    def put_into(self, node: ir.Node) -> None:
        node.op_type = type(self).__name__
        node.attributes[ATTRIBUTE] = ir.Attr(ATTRIBUTE, ir.AttributeType.UNDEFINED, self)

    def substitute(self, olds: Sequence[ir.Value], *inputs: build.Operand) -> None:
        """Make the readers of `olds` read the outputs of a new node that holds this Op."""
        for old, new in zip(olds, self.place(*inputs, outputs=len(olds)), strict=True):
            build.replace(old, build.typed(new, dtype(old), dims(old)))


def op_of(node: ir.Node | None) -> Op | None:
    found: Op | None = attribute(node, ATTRIBUTE) if node is not None and node.domain == PLACEHOLDER else None
    return found


def placed(step: Step, wanted: type[AnyOp]) -> dict[ir.Node, AnyOp]:
    """Return the step's Ops of a type by their nodes, in the order that they run."""
    return {node: found for node in step.nodes() if isinstance(found := op_of(node), wanted)}
