"""Attention, norms and rotary embeddings in standard operators."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_cachefix.analysis import Understood
from onnx_cachefix.fusions.norm import RMS_NORM
from onnx_cachefix.fusions.rotary import ROTATE
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, dims, dtype, kind, operand, operands
from onnx_cachefix.graph.tensors import HALF
from onnx_cachefix.mixers.attention.cut import ATTEND
from onnx_cachefix.mixers.attention.layers import Layer
from onnx_cachefix.mixers.attention.record import Attention
from onnx_cachefix.mixers.cross import CROSS_ATTEND, record_of
from onnx_cachefix.mixers.recurrence import Memory
from onnx_cachefix.step.function import Step
from onnx_cachefix.targets.call import KINDS, SWAP_TOKENS_AND_HEADS, Cache, Call, count_to
from onnx_cachefix.targets.context import Context
from onnx_cachefix.targets.masks import Mask, attention_mask
from onnx_cachefix.targets.memories import MemoryEmitter
from onnx_cachefix.targets.model import LLM_OPSET
from onnx_cachefix.targets.scores import BroadcastScores, OperatorScores, Scores
from onnx_cachefix.tokens.mapper import Batch, Core, Mapped, Mapper, Rule
from onnx_cachefix.tokens.mapping import map_over_tokens

FLOAT = ir.DataType.FLOAT
# Those whose Attention has a CUDA kernel.
ATTENTION_OPSETS = (23, 24)


def suits_rotary_operator(node: ir.Node) -> bool:
    """The operator wants an even head size."""
    return kind(node) == ROTATE and dtype(node.outputs[0]) in (FLOAT, *HALF) and dims(node.outputs[0])[1] % 2 == 0


def has_bfloat16(step: Step) -> bool:
    return any(value.dtype == ir.DataType.BFLOAT16 for node in step.nodes() for value in node.outputs)


class StandardEmitter:
    def __init__(self, call: Call, analysis: Understood, opset: int, memories: Sequence[Memory]) -> None:
        self.call, self.analysis, self.opset, self.memories = call, analysis, opset, memories
        self._has_bfloat16 = has_bfloat16(analysis.step)
        self._inner: dict[str, Rule] = {RMS_NORM: self.rms_norm, ROTATE: self.rotate}
        self.context = Context(analysis.step, call, self._inner)
        # By the number of a layer's cache: its keys and values after the write.
        self._written: dict[int, list[ir.Value]] = {}

    def rules(self) -> dict[str, Rule]:
        remembering = MemoryEmitter(self.call, self.memories, self._inner).rules()
        return {ATTEND: self.attend, CROSS_ATTEND: self.cross_attend, **remembering, **self._inner}

    def min_onnxruntime(self) -> str | None:
        """What the emitted operators need, beyond their opset."""
        return None

    def layer(self, node: ir.Node) -> Layer:
        return self.analysis.layers[int(attribute(node, "layer"))]

    def declare_caches(self, node: ir.Node, forms: Sequence[tuple[ir.DataType, int, int]]) -> list[Cache]:
        """A cache for each type, number of heads and width. The first two are the layer's keys and values."""
        call, pair = self.call, forms[:2] if len(forms) > 1 else ()
        number = len(call.caches) // 2
        caches = [call.declare_cache(number, kind, *form) for kind, form in zip(KINDS, pair, strict=False)]
        call.caches += caches
        caches += [
            call.declare_state(element, (heads, call.sizes.cache, width))
            for element, heads, width in forms[len(pair) :]
        ]
        self.size_caches(node, caches)
        return caches

    def size_caches(self, node: ir.Node, caches: Sequence[Cache]) -> None:
        self.call.take_length_from(caches[0])

    def attend(self, mapper: Mapper, node: ir.Node) -> None:
        layer, (_, *stored) = self.layer(node), operands(node)
        if layer.cache not in self._written:
            caches = self.declare_caches(node, [(dtype(new), dims(new)[0], dims(new)[1]) for new in stored])
            for cache, new in zip(caches, stored, strict=True):
                cache.present = self.call.write(cache, mapper.shaped(mapper.mapped[new], dims(new)), *dims(new))
            self.remember(node, caches)
        written = self._written[layer.cache]
        keys, values = written if layer.slot_work is None else self._over_slots(layer.slot_work, written)
        mask = attention_mask(layer.record.visibility, self.call, last_only=mapper.last_only)
        self._weigh(mapper, node, layer.record, keys, values, mask)

    def remember(self, node: ir.Node, caches: Sequence[Cache]) -> None:
        """Note the written caches, which later layers may read too."""
        written = [build.typed(cache.present, dtype(cache.past), None) for cache in caches if cache.present is not None]
        self._written[self.layer(node).cache] = written

    def _over_slots(self, work: Step, caches: Sequence[ir.Value]) -> list[ir.Value]:
        """The keys and the values of all slots, from what the caches store. A slot is mapped as a token is."""
        call, limit = self.call, self.analysis.limit
        stored = {
            each.name: Mapped(
                build.cast(
                    build.typed(op("Transpose", cache, perm=SWAP_TOKENS_AND_HEADS), dtype(cache), None),
                    dtype(each.value),
                ),
                dims(each.value)[2:],
                per_row=True,
            )
            for each, cache in zip(work.inputs, caches, strict=False)
        }
        slots = op("Unsqueeze", count_to(call.cache_length), [0])
        # A slot that no token uses may lie past the source's own table.
        slots = slots if limit is None else op("Min", slots, limit.count - 1)
        positions = Mapped(build.cast(slots, dtype(work.position)), (), per_row=False)
        mapper = map_over_tokens(
            work, Batch(call.batch.rows, call.cache_length, caches[0], positions, others=stored), self._inner, ()
        )
        return [
            build.typed(op("Transpose", mapper.view(each, dims(each)), perm=SWAP_TOKENS_AND_HEADS), dtype(each), None)
            for each in work.outputs
        ]

    def cross_attend(self, mapper: Mapper, node: ir.Node) -> None:
        keys, values = self.context.keys_and_values(node)
        self._weigh(mapper, node, record_of(node), keys, values, self.context.mask(node))

    def _weigh(
        self, mapper: Mapper, node: ir.Node, record: Attention, keys: ir.Value, values: ir.Value, mask: Mask | None
    ) -> None:
        query, element = operand(node, 0), dtype(node.outputs[0])
        is_plain = record.softcap is None and record.visibility.sinks is None and dtype(query) == element
        # The operator wants a mask with a row for each query. TensorRT builds none of a single head.
        suits_operator = is_plain and (mask is None or kind(node) == ATTEND) and record.kv_heads > 1
        form = OperatorScores if suits_operator and self.opset in ATTENTION_OPSETS else Scores
        form = BroadcastScores if dtype(query) == FLOAT else form
        scores = form(record, mask, dtype(query), element)
        by_head = mapper.view(query, (*scores.head_shape(), record.key_dim))
        # A source that computes in a wider type than it stores is followed in that.
        mixed = scores.attend(by_head, build.cast(keys, dtype(query)), build.cast(values, element))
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
