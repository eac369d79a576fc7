"""Histories and recurrences in standard operators. Each starts afresh at position 0, whatever its buffer holds."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Dims, attribute, dims, downstream, dtype, operand, operands, upstream
from onnx_cachefix.graph.region import widened
from onnx_cachefix.graph.tensors import HALF
from onnx_cachefix.mixers.recurrence import CONVOLVE, RECALL, RECUR, Memory
from onnx_cachefix.options import Precision
from onnx_cachefix.targets.call import END, Cache, Call, count_to, extent, started_afresh
from onnx_cachefix.tokens.mapper import Batch, Mapped, Mapper, Rule
from onnx_cachefix.tokens.mapping import map_over_tokens
from onnx_cachefix.weights.precision import convert

SWAP_TOKENS_AND_CHANNELS = [0, 2, 1]


def narrowed(value: ir.Value, element: ir.DataType) -> ir.Value:
    return op("Cast", value, to=element.value) if element in HALF else value


class MemoryEmitter:
    """`inner` are the target's rules for the placeholders that a recurrence's body may hold."""

    def __init__(self, call: Call, memories: Sequence[Memory], inner: Mapping[str, Rule]) -> None:
        self.call, self.memories, self.inner = call, memories, inner

    def rules(self) -> dict[str, Rule]:
        return {RECALL: self.recall, CONVOLVE: self.convolve, RECUR: self.recur}

    def memory(self, node: ir.Node) -> Memory:
        return self.memories[int(attribute(node, "memory"))]

    def declare(self, node: ir.Node, shape: Dims | None = None) -> tuple[Cache, ir.Value]:
        """The node's state, and what that holds before this call's first token. `shape` lays it out anew."""
        memory = self.memory(node)
        state = self.call.declare_state(memory.dtype, shape or memory.shape)
        past = started_afresh(state.past, self.call.slots.value, memory.initial)
        return state, build.typed(past, memory.dtype, None)

    def wide(self, mapper: Mapper, node: ir.Node, value: ir.Value, shape: Dims) -> ir.Value:
        """An input of the node for every row and token, in float32 if it has half precision."""
        spread = mapper.spread(node, value, shape)
        return op("Cast", spread, to=ir.DataType.FLOAT.value) if dtype(value) in HALF else spread

    def recall(self, mapper: Mapper, node: ir.Node) -> None:
        _, channels, length = dims(node.outputs[0])
        windows = op("Add", op("Unsqueeze", count_to(self.call.batch.count), [1]), np.arange(length))
        by_channel = op("Gather", self._extended(mapper, node), windows, axis=2)
        mapper.define(node, op("Transpose", by_channel, perm=[0, 2, 1, 3]), (channels, length))

    def convolve(self, mapper: Mapper, node: ir.Node) -> None:
        channels = dims(node.outputs[0])[1]
        mapper.require_fixed(node, node.inputs[1:])
        by_channel = op(
            "Conv", build.cast(self._extended(mapper, node), dtype(operand(node, 1))), *node.inputs[1:], group=channels
        )
        mapper.define(node, op("Transpose", by_channel, perm=SWAP_TOKENS_AND_CHANNELS), (channels,))

    def _extended(self, mapper: Mapper, node: ir.Node) -> ir.Value:
        """The history with the new tokens after it: [rows, channels, length + tokens]."""
        (state, past), (channels, length) = self.declare(node), self.memory(node).shape
        new = op("Transpose", mapper.view(operand(node, 0), (channels,)), perm=SWAP_TOKENS_AND_CHANNELS)
        extended = op("Concat", past, new, axis=2)
        state.present = op("Slice", extended, [-length], [END], [2])
        return build.typed(extended, dtype(past), None)

    def recur(self, mapper: Mapper, node: ir.Node) -> None:
        """A Scan over the tokens, in whose body the rows are still a batch. Nothing in it has half precision."""
        memory, (state, past) = self.memory(node), self.declare(node)
        reads = [self.wide(mapper, node, value, (1, *dims(value))) for value in operands(node)]
        last, *results = build.multi_op(
            "Scan",
            1 + len(node.outputs),
            build.cast(past, widened(memory.dtype)),
            *reads,
            body=self._body(memory, f"recurrence_{attribute(node, 'memory')}"),
            num_scan_inputs=len(reads),
            scan_input_axes=[1] * len(reads),
            scan_output_axes=[1] * len(node.outputs),
        )
        state.present = narrowed(last, memory.dtype)
        for index, (old, new) in enumerate(zip(node.outputs, results, strict=True)):
            mapper.define(node, narrowed(new, dtype(old)), (1, *dims(old)), index)

    def _body(self, memory: Memory, name: str) -> ir.Graph:
        assert memory.body is not None
        step, batch_size = memory.body.copy(), self.call.sizes.batch
        convert(step, Precision.FLOAT32)
        past = build.variable(widened(memory.dtype), [batch_size, *memory.shape])
        others = {
            each.name: Mapped(
                build.variable(dtype(each.value), [batch_size, *dims(each.value)[1:]]),
                dims(each.value)[2:],
                per_row=True,
            )
            for each in step.inputs[1:]
        }
        inputs = [past, *(each.value for each in others.values())]
        others[step.inputs[0].name] = Mapped(op("Unsqueeze", past, [1]), memory.shape, per_row=True)
        unread = self.call.batch.positions
        mapper = map_over_tokens(
            step, Batch(extent(batch_size, past, 0), 1, past, unread, others=others), self.inner, ()
        )
        following, *results = step.outputs
        outputs = [
            build.typed(
                op("Squeeze", mapper.view(following, memory.shape), [1]), dtype(past), [batch_size, *memory.shape]
            )
        ]
        for value in results:
            outputs.append(
                build.typed(
                    op("Identity", mapper.view(value, dims(value))), dtype(value), [batch_size, 1, *dims(value)]
                )
            )
        # What is the same for every token stays outside.
        nodes = upstream(outputs)
        inside = downstream(nodes, *inputs)
        nodes = [node for node in nodes if node.outputs[0] in inside]
        for index, value in enumerate(
            [*inputs, *(value for node in nodes for value in node.outputs if value.name != "")]
        ):
            value.name = f"{name}_{index}"
            if value not in inputs and value not in outputs:
                value.type = value.shape = None
        for node in nodes:
            node.name = f"node_{node.outputs[0].name}"
        return ir.Graph(inputs, outputs, nodes=nodes, name=name)
