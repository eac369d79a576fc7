"""Short convolutions and linear attention in onnxruntime's fused operators, which take a whole prompt at once."""

import onnx_ir as ir

from onnx_cachefix.fusions.linear_attention import LINEAR_ATTEND
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import MICROSOFT, dtype, operand, optional, size
from onnx_cachefix.targets.memories import MemoryEmitter, narrowed
from onnx_cachefix.tokens.mapper import Mapper, Rule

FLOAT = ir.DataType.FLOAT
# From here the convolution takes `channels_last`.
MEMORIES_VERSION = "1.32.0"
# By whether there is a decay, and whether there is a rate.
UPDATE_RULES = {(False, False): "linear", (True, False): "gated", (False, True): "delta", (True, True): "gated_delta"}


class FusedMemoryEmitter(MemoryEmitter):
    has_fused = False

    def rules(self) -> dict[str, Rule]:
        return {**super().rules(), LINEAR_ATTEND: self.linear_attend}

    def convolve(self, mapper: Mapper, node: ir.Node) -> None:
        """With the channels last, as the products before and after have them."""
        channels, length = self.memory(node).shape
        mapper.require_fixed(node, node.inputs[1:])
        state, past = self.declare(node, (length, channels))
        new, weight = mapper.view(operand(node, 0), (channels,)), operand(node, 1)
        if dtype(weight) != dtype(past):
            new, past = (build.op("Cast", each, to=dtype(weight).value) for each in (new, past))
        result, last = build.multi_op(
            f"{MICROSOFT}.CausalConvWithState", 2, new, weight, optional(node, 2), past, channels_last=1
        )
        state.present = build.cast(build.typed(last, dtype(weight), None), dtype(state.past))
        self.has_fused = True
        mapper.define(node, result, (channels,))

    def linear_attend(self, mapper: Mapper, node: ir.Node) -> None:
        """In float32, as a Scan's body is."""
        memory, (state, past) = self.memory(node), self.declare(node)
        heads, _, value_dim = memory.shape
        query, key, value, decay, rate = (each and self.wide(mapper, node, each, (size(each),)) for each in node.inputs)
        result, last = build.multi_op(
            f"{MICROSOFT}.LinearAttention",
            2,
            *(query, key, value, build.cast(past, FLOAT), decay, rate),
            q_num_heads=heads,
            kv_num_heads=heads,
            scale=1.0,
            update_rule=UPDATE_RULES[decay is not None, rate is not None],
        )
        state.present = narrowed(last, memory.dtype)
        self.has_fused = True
        mapper.define(node, narrowed(result, dtype(node.outputs[0])), (heads * value_dim,))
