"""Attention, norms and rotary embeddings in onnxruntime's fused operators, so that work follows the filled length."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_cachefix.analysis import Understood
from onnx_cachefix.fusions.attention import FUSED_ATTEND
from onnx_cachefix.fusions.norm import ADD_RMS_NORM
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import MICROSOFT, attribute, dims, dtype, operands, size
from onnx_cachefix.mixers.recurrence import Memory
from onnx_cachefix.targets.call import Cache, Call, RightPaddedCall, count_to
from onnx_cachefix.targets.fused_memories import MEMORIES_VERSION, FusedMemoryEmitter
from onnx_cachefix.targets.standard import StandardEmitter
from onnx_cachefix.targets.tables import rotary_tables
from onnx_cachefix.tokens.mapper import Mapper, Rule, shape_tensor

INT32 = ir.DataType.INT32
# From here `local_window_size` counts the query's own position.
GQA_VERSION = "1.24.4"
# From here `query_seqlens` allows several tokens after a past in a batch of several rows.
CHUNKS_VERSION = "1.32.0"
# From here a cache that holds only its window is known to take calls of any length.
WINDOWS_VERSION = "1.32.0"
# Where GroupQueryAttention takes its optional inputs.
COS, SIN, HEAD_SINK, QUERY_SEQLENS = 7, 8, 11, 16


class FusedEmitter(StandardEmitter):
    def __init__(
        self, call: Call, analysis: Understood, opset: int, memories: Sequence[Memory], windows: Mapping[int, int]
    ) -> None:
        """`windows` has the length of each cache that holds only its window."""
        super().__init__(call, analysis, opset, memories)
        self._has_fused, self._windows = False, windows
        self._has_full_cache = any(layer.cache not in windows for layer in analysis.layers)
        self._inner[ADD_RMS_NORM] = self.add_rms_norm
        self._remembering = FusedMemoryEmitter(call, memories, self._inner)

    def rules(self) -> dict[str, Rule]:
        return {**super().rules(), **self._remembering.rules(), FUSED_ATTEND: self.fused_attend}

    def min_onnxruntime(self) -> str | None:
        if self._windows:
            return WINDOWS_VERSION
        if self._remembering.has_fused:
            return MEMORIES_VERSION
        return CHUNKS_VERSION if self._has_fused and self._batches_chunks() else GQA_VERSION

    def _batches_chunks(self) -> bool:
        sizes = self.call.sizes
        return not isinstance(self.call, RightPaddedCall) and 1 not in (sizes.batch, sizes.sequence)

    def size_caches(self, node: ir.Node, caches: Sequence[Cache]) -> None:
        window = self._windows.get(self.layer(node).cache)
        if window is None:
            super().size_caches(node, caches)
            return
        # onnxruntime-genai chooses the length itself: on a CPU a little more than the window, to evict less often.
        length = "window_length" if isinstance(self.call, RightPaddedCall) else window
        for value in (value for cache in caches for value in (cache.past, cache.declared)):
            value.shape = ir.Shape([length if axis == 2 else dim for axis, dim in enumerate(value.shape or ())])

    def fused_attend(self, mapper: Mapper, node: ir.Node) -> None:
        record, element, batch = self.layer(node).record, dtype(node.outputs[0]), self.call.batch
        key, value = self.declare_caches(node, [(element, record.kv_heads, record.key_dim)] * 2)
        is_window = self.layer(node).cache in self._windows
        newest, total = self._lengths()
        data = [each and mapper.view(each, (size(each),)) for each in node.inputs[:3]]
        lengths = (build.cast(op("Squeeze", each, [-1]), INT32) for each in (newest, total))
        inputs = dict(enumerate([*data, key.past, value.past, *lengths]))
        if angles := [each for each in node.inputs[3:] if each is not None]:
            inputs[COS], inputs[SIN] = rotary_tables(self.call, self.analysis, angles, total)
        if record.visibility.sinks is not None:
            inputs[HEAD_SINK] = build.number(record.visibility.sinks, element)
        if self._batches_chunks():
            inputs[QUERY_SEQLENS] = op("Expand", build.cast(self.call.count_on_device, INT32), shape_tensor(batch.rows))
        elif is_window and isinstance(self.call, RightPaddedCall):  # padding must not push tokens out
            own = op("Min", self.call.filled, self.call.count_on_device)
            inputs[QUERY_SEQLENS] = build.cast(op("Squeeze", own, [-1]), INT32)
        mixed, key.present, value.present = build.multi_op(
            f"{MICROSOFT}.GroupQueryAttention",
            3,
            *map(inputs.get, range(max(inputs) + 1)),
            num_heads=record.heads,
            kv_num_heads=record.kv_heads,
            scale=record.scale,
            softcap=record.softcap,
            local_window_size=record.visibility.window,
            sliding_window_cache=1 if is_window else None,
            do_rotary=1 if angles else None,
            rotary_interleaved=attribute(node, "interleaved"),
        )
        self.remember(node, (key, value))
        self._has_fused = True
        mapper.define(node, mixed, (size(node.outputs[0]),))

    def _lengths(self) -> tuple[ir.Value, ir.Value]:
        """Each row's newest slot as [rows, 1], and a bound on the filled length as [1].

        The bound never exceeds the buffer's length, so a write past the end is an error instead of a longer present.
        """
        call = self.call
        if isinstance(call, RightPaddedCall):
            return op("Sub", call.filled, 1), call.total
        newest = op("Expand", call.take_last(call.slots).value, shape_tensor(call.batch.rows, 1))
        if not self._has_full_cache:
            return newest, op("Add", op("ReduceMax", newest, [0], keepdims=0), 1)
        # CUDA reads the bound on the host, where a shape is known without waiting.
        return newest, shape_tensor(call.cache_length)

    def add_rms_norm(self, mapper: Mapper, node: ir.Node) -> None:
        *sides, weight = operands(node)
        normed, mean, spread, total = build.multi_op(
            f"{MICROSOFT}.SkipSimplifiedLayerNormalization",
            4,
            *(mapper.spread(node, side, dims(weight)) for side in sides),
            weight,
            epsilon=attribute(node, "epsilon"),
        )
        mean.name = spread.name = ""
        mapper.define(node, normed, dims(weight))
        mapper.define(node, total, dims(weight), 1)

    def rotate(self, mapper: Mapper, node: ir.Node) -> None:
        """For a rotation that GroupQueryAttention has not taken in. The tables hold the call's own tokens."""
        source, cos, sin = operands(node)
        (heads, width), (pairs,) = dims(source), dims(cos)
        x, angles = mapper.view(source, (heads * width,)), mapper.get(cos)
        if angles.per_row:
            lead = mapper.lead(per_row=True, last_only=mapper.last_only)
            rows = op("Reshape", count_to(op("Mul", *map(shape_tensor, lead))), shape_tensor(*lead))
        else:
            rows = build.literal([0], ir.DataType.INT64)  # one number is an offset for all rows
        turned = op(
            f"{MICROSOFT}.RotaryEmbedding",
            x,
            rows,
            *(op("Reshape", mapper.get(table).value, [-1, pairs]) for table in (cos, sin)),
            interleaved=attribute(node, "interleaved"),
            num_heads=heads,
            rotary_embedding_dim=None if 2 * pairs == width else 2 * pairs,
        )
        mapper.define(node, turned, (heads * width,))
