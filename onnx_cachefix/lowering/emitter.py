"""What the lowerings of one file share."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from onnx_cachefix.conventions.call import Call, started_afresh
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.interface.ports import Port
from onnx_cachefix.lowering.context import Context
from onnx_cachefix.operators.mapper import Mapper
from onnx_cachefix.ops.experts import WrittenExperts
from onnx_cachefix.ops.op import Op, op_of
from onnx_cachefix.ops.recurrence import Stateful
from onnx_cachefix.program import Program
from onnx_cachefix.step.function import Step

# Writes one node's Op for all rows and tokens, and defines its outputs in the mapper.
Lowering = Callable[["Emitter", Mapper, ir.Node, Any], None]
Lowerings = Mapping[type[Op], Lowering]


class Emitter:
    def __init__(self, program: Program, call: Call, lowerings: Lowerings, opset: int) -> None:
        self.program, self.call, self.opset, self._lowerings = program, call, opset, lowerings
        self.context = Context(program.step, call, self.lower)
        self.has_bfloat16 = has_bfloat16(program.step)
        # Each state's next value.
        self.presents: dict[Port, ir.Value] = {port: port.past for port in call.spare_ports}
        # The oldest onnxruntime that runs each thing written, beyond its opset.
        self.needs: set[str] = set()
        self.warnings: list[str] = []
        self.mixtures: list[WrittenExperts] = []

    def lower(self, mapper: Mapper, node: ir.Node) -> None:
        if (lowering := self._lowerings.get(type(held := op_of(node) or Op()))) is None:
            raise UnfixableError(f"The target has no lowering for {node.op_type}. Use another --target.")
        lowering(self, mapper, node, held)

    def fresh_state(self, node: ir.Node, held: Stateful) -> tuple[Port, ir.Value]:
        """The node's port, and what it holds before this call's first token: at position 0, its initial value."""
        (port,) = self.call.ports_of(node, held)
        past = started_afresh(port.past, self.call.slots.value, held.state.initial)
        return port, build.typed(past, held.state.dtype, None)


def has_bfloat16(step: Step) -> bool:
    return any(value.dtype == ir.DataType.BFLOAT16 for node in step.nodes() for value in node.outputs)
