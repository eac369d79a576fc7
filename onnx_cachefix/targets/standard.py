"""Attention, norms and rotary embeddings in standard operators."""

import onnx_ir as ir

from onnx_cachefix.analysis import Understood
from onnx_cachefix.fusions.norm import RMS_NORM
from onnx_cachefix.fusions.rotary import ROTATE
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import Program, attribute, dims, dtype, kind, operands
from onnx_cachefix.graph.tensors import HALF
from onnx_cachefix.mixers.attention.cut import ATTEND
from onnx_cachefix.mixers.attention.layers import Layer
from onnx_cachefix.targets.call import Cache, Call
from onnx_cachefix.targets.scores import BroadcastScores, OperatorScores, Scores
from onnx_cachefix.tokens.mapper import Core, Mapper, Rule

FLOAT = ir.DataType.FLOAT
# The first opset with the Attention, RMSNormalization and RotaryEmbedding operators.
LLM_OPSET = 23
# Those whose Attention has a CUDA kernel.
ATTENTION_OPSETS = (23, 24)


def suits_rotary_operator(node: ir.Node) -> bool:
    """The operator wants an even head size."""
    return kind(node) == ROTATE and dtype(node.outputs[0]) in (FLOAT, *HALF) and dims(node.outputs[0])[1] % 2 == 0


def has_bfloat16(program: Program) -> bool:
    return any(value.dtype == ir.DataType.BFLOAT16 for node in program.nodes() for value in node.outputs)


class StandardEmitter:
    def __init__(self, call: Call, analysis: Understood, opset: int) -> None:
        self.call, self.analysis, self.opset = call, analysis, opset
        self._has_bfloat16 = has_bfloat16(analysis.program)

    def rules(self) -> dict[str, Rule]:
        return {ATTEND: self.attend, RMS_NORM: self.rms_norm, ROTATE: self.rotate}

    def min_onnxruntime(self) -> str | None:
        """What the emitted operators need, beyond their opset."""
        return None

    def layer(self, node: ir.Node) -> Layer:
        return self.analysis.layers[int(attribute(node, "layer"))]

    def declare_caches(self, node: ir.Node, key_type: ir.DataType, value_type: ir.DataType) -> tuple[Cache, Cache]:
        index, record = self.layer(node).cache, self.layer(node).record
        self.call.caches[index] = (
            self.call.declare_cache(index, "key", key_type, record.kv_heads, record.key_dim),
            self.call.declare_cache(index, "value", value_type, record.kv_heads, record.value_dim),
        )
        return self.call.caches[index]

    def attend(self, mapper: Mapper, node: ir.Node) -> None:
        layer, (query, *written), element = self.layer(node), operands(node), dtype(node.outputs[0])
        record = layer.record
        if layer.cache not in self.call.caches:
            for cache, new in zip(self.declare_caches(node, *map(dtype, written)), written, strict=True):
                cache.present = self.call.write(cache, mapper.shaped(mapper.mapped[new], dims(new)), *dims(new))
        keys, values = (
            # A source that computes in a wider type than it stores is followed in that.
            build.cast(build.typed(cache.present, dtype(cache.past), None), wanted)
            for cache, wanted in zip(self.call.caches[layer.cache], (dtype(query), element), strict=True)
            if cache.present is not None
        )
        is_plain = record.softcap is None and record.visibility.sinks is None and dtype(query) == element
        # TensorRT builds no Attention of a single head.
        form = OperatorScores if is_plain and record.kv_heads > 1 and self.opset in ATTENTION_OPSETS else Scores
        form = BroadcastScores if dtype(query) == FLOAT else form
        scores = form(record, self.call.places(last_only=mapper.last_only), dtype(query), element)
        mixed = scores.attend(mapper.view(query, (*scores.head_shape(), record.key_dim)), keys, values)
        mapper.define(node, mixed, (*scores.head_shape(), record.value_dim))

    def rms_norm(self, mapper: Mapper, node: ir.Node) -> None:
        source, weight = operands(node)
        shape, element, epsilon = Core(dims(source), [-1]).of(source), dtype(source), attribute(node, "epsilon")
        x = mapper.view(source, shape)
        # When it loads the file, onnxruntime fuses the spelling with Pow, and takes in a Cast before it. From
        # bfloat16, with a float32 weight as in Gemma, CUDA has no kernel for the result.
        must_not_fuse = element == FLOAT and self._has_bfloat16
        if must_not_fuse and self.opset >= LLM_OPSET:
            mapper.define(node, op("RMSNormalization", x, weight, epsilon=epsilon), shape)
            return
        wide = x if element == FLOAT else op("Cast", x, to=FLOAT.value)
        squares = op("Mul", wide, wide) if must_not_fuse else op("Pow", wide, build.literal(2, FLOAT))
        mean = op("ReduceMean", squares, [-1])
        unit = op("Div", wide, op("Sqrt", op("Add", mean, build.literal(epsilon, FLOAT))))
        mapper.define(node, op("Mul", build.cast(build.typed(unit, FLOAT, None), element), weight), shape)

    def rotate(self, mapper: Mapper, node: ir.Node) -> None:
        if self.opset < LLM_OPSET or not suits_rotary_operator(node):
            self._rotate_by_products(mapper, node)
            return
        source, *angles = operands(node)
        (heads, width), (pairs,) = dims(source), dims(angles[0])
        turned = op(
            "RotaryEmbedding",
            mapper.spread(node, source, (heads * width,)),
            *(mapper.spread(node, each, (pairs,)) for each in angles),
            interleaved=attribute(node, "interleaved"),
            num_heads=heads,
            rotary_embedding_dim=None if 2 * pairs == width else 2 * pairs,
        )
        mapper.define(node, turned, (heads * width,))

    def _rotate_by_products(self, mapper: Mapper, node: ir.Node) -> None:
        source, cos, sin = operands(node)
        (heads, width), (pairs,) = dims(source), dims(cos)
        # Along `axis` lie the two members of each pair.
        paired, angles, axis = (
            ((pairs, 2), (1, pairs, 1), 4) if attribute(node, "interleaved") else ((2, pairs), (1, 1, pairs), 3)
        )
        if 2 * pairs == width:
            x, rest = mapper.view(source, (heads, *paired)), None
        else:
            x, rest = build.multi_op(
                "Split", 2, mapper.view(source, (heads, width)), [2 * pairs, width - 2 * pairs], axis=3
            )
            x = op("Reshape", x, [0, 0, heads, *paired])
        signed = op("Concat", op("Neg", mapper.view(sin, angles)), mapper.view(sin, angles), axis=axis)
        turned = op(
            "Add", op("Mul", x, mapper.view(cos, angles)), op("Mul", op("Gather", x, [1, 0], axis=axis), signed)
        )
        if rest is None:
            mapper.define(node, turned, (heads, *paired))
        else:
            mapper.define(
                node, op("Concat", op("Reshape", turned, [0, 0, heads, 2 * pairs]), rest, axis=3), (heads, width)
            )
