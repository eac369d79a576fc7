"""The lowerings to onnxruntime's fused operators, whose work follows the filled length."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import MICROSOFT, kind, operand, operands, optional
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import FLOAT, FLOAT16, HALF, INT64
from onnx_cachefix.graph.values import dims, dtype, size
from onnx_cachefix.operators.mapper import Core, Extent, Mapped, Mapper, shape_tensor
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.attention import BIAS, COS, GQA, HEAD_SINK, QUERY_SEQLENS, SIN, FusedAttend
from onnx_cachefix.step.ops.experts import FusedExperts
from onnx_cachefix.step.ops.op import placed
from onnx_cachefix.step.ops.recurrence import FusedConvolve, LinearAttend
from onnx_cachefix.step.ops.tokenwise import AddRmsNorm, RmsNorm, Rotate
from onnx_cachefix.step.vmap import vmap
from onnx_cachefix.targets.conventions.call import count_to
from onnx_cachefix.targets.lowering.emitter import Emitter, Lowerings, has_bfloat16
from onnx_cachefix.targets.lowering.experts import fused_experts
from onnx_cachefix.targets.lowering.masks import input_mask
from onnx_cachefix.targets.lowering.recurrence import before_padding, history_input, narrowed, spread_in_float32
from onnx_cachefix.targets.lowering.standard import LLM_OPSET, STANDARD, declare_norm, rms_norm, rotary_operator

# Of a cache whose length is free, this many rows are constants. They cost a megabyte or two.
CONSTANT_ROWS = 4096
INT32 = ir.DataType.INT32
ROTARY_EMBEDDING = f"{MICROSOFT}.RotaryEmbedding"
# From here `local_window_size` counts the query's own position. Nothing older was tried.
GQA_VERSION = "1.24.4"
# The oldest on which its bias was tried.
BIAS_VERSION = "1.25.1"
# From here there is `query_seqlens`, a cache that holds only its window takes calls of any length, and the
# convolution takes `channels_last`.
LATEST_VERSION = "1.32.0"
# By whether there is a decay, and whether there is a rate.
UPDATE_RULES = {(False, False): "linear", (True, False): "gated", (False, True): "delta", (True, True): "gated_delta"}
NO_SOFT_CAP = "on WebGPU, GroupQueryAttention ignores this model's soft cap: use --target onnx there"


class _RotaryTables:
    """A table by slot for each of `angles`, which depend on the position alone."""

    def __init__(self, emitter: Emitter, angles: Sequence[ir.Value]) -> None:
        self._emitter, self._call, self._angles = emitter, emitter.call, angles
        self._step = replace(emitter.program.step, outputs=tuple(angles))

    def covering(self, total: ir.Value) -> list[ir.Value]:
        """Return the tables, each of at least `total` rows."""
        if dtype(self._angles[0]) in HALF:
            if isinstance(self._call.sizes.cache, int):
                return self._span(0, self._call.sizes.cache)
            if self._can_be_empty():
                return self._constant_first(total)
        return self._own_rows(total)

    def _own_rows(self, total: ir.Value) -> list[ir.Value]:
        """For a CPU, where arithmetic counts: zeros, but for the rows that this call reads."""
        slots = self._call.slots
        zeros = (op("Expand", build.number(0, dtype(each)), shape_tensor(total, size(each))) for each in self._angles)
        indices = op("Unsqueeze", slots.value, [2])
        return [op("ScatterND", next(zeros), indices, rows) for rows in self._at(slots, self._call.axes.count)]

    def _constant_first(self, total: ir.Value) -> list[ir.Value]:
        """For a GPU, where launches count: rows that onnxruntime folds when it loads the file, then any further ones.

        Mostly there are none, and an operator on an empty tensor launches nothing.
        """
        parts = zip(self._span(0, CONSTANT_ROWS), self._span(CONSTANT_ROWS, op("Squeeze", total)), strict=True)
        return [op("Concat", first, rest, axis=0) for first, rest in parts]

    def _can_be_empty(self) -> bool:
        """Whether a span of no rows runs. A Reshape, for one, may read its zero as another size."""
        end = build.variable(INT64, [])
        try:
            return not any(map(len, Region([end], self._span(0, end), self._step.opsets)(np.array(0))))
        except EvaluationError:
            return False

    def _span(self, start: int, end: int | ir.Value) -> list[ir.Value]:
        """The rows from `start` up to `end`."""
        positions = op("Range", start, end, 1)
        count = end - start if isinstance(end, int) else op("Shape", positions)
        slots = Mapped(op("Unsqueeze", positions, [0]), (), per_row=False)
        return [op("Squeeze", rows, [0]) for rows in self._at(slots, count)]

    def _at(self, slots: Mapped, count: Extent) -> list[ir.Value]:
        grid = replace(slots, value=build.cast(self._emitter.within_table(slots.value), dtype(self._step.position)))
        mapper = vmap(self._step, replace(self._call.axes, count=count, inputs={self._step.position: grid}))
        return [mapper.view(each, (size(each),)) for each in self._angles]


def _attend(emitter: Emitter, mapper: Mapper, node: ir.Node, layer: FusedAttend) -> None:
    call, record, element = emitter.call, layer.record, dtype(node.outputs[0])
    (key, value), (newest, total) = call.ports_of(node, layer), call.lengths()
    data = [each and mapper.view(each, (size(each),)) for each in node.inputs[:3]]
    if (query := data[0]) and kind(query.producer()) == ROTARY_EMBEDDING:
        # On CUDA, onnxruntime would fold the rotations in if the values came straight from a product. It then
        # drops their positions, their pairing and our optional inputs. This Reshape launches nothing.
        data[2] = op("Reshape", data[2], [0, 0, -1])
    lengths = (build.cast(op("Squeeze", each, [-1]), INT32) for each in (newest, total))
    inputs = dict(enumerate([*data, key.past, value.past, *lengths]))
    if angles := [each for each in node.inputs[3:] if each is not None]:
        inputs[COS], inputs[SIN] = _RotaryTables(emitter, angles).covering(total)
    for name in record.visibility.masks:
        inputs[BIAS] = op("Expand", input_mask(call.input_named(name)), shape_tensor(call.axes.count, 1))
        emitter.needs.add(BIAS_VERSION)
    if record.visibility.sinks is not None:
        inputs[HEAD_SINK] = build.number(record.visibility.sinks, element)
    emitter.warnings += [NO_SOFT_CAP] if record.softcap else []
    if call.takes_batched_chunks and 1 not in (call.sizes.batch, call.sizes.sequence):
        inputs[QUERY_SEQLENS] = op("Expand", build.cast(call.count_on_device, INT32), shape_tensor(call.axes.rows))
    elif layer.evicts and (counts := call.unpadded_counts()):  # padding must not push tokens out
        inputs[QUERY_SEQLENS] = build.cast(op("Squeeze", counts, [-1]), INT32)
    mixed, emitter.presents[key], emitter.presents[value] = build.multi_op(
        GQA,
        3,
        *map(inputs.get, range(max(inputs) + 1)),
        num_heads=record.heads,
        kv_num_heads=record.kv_heads,
        scale=record.scale,
        softcap=record.softcap,
        local_window_size=record.visibility.window,
        sliding_window_cache=1 if layer.evicts else None,
        do_rotary=1 if angles else None,
        rotary_interleaved=None if layer.interleaved is None else int(layer.interleaved),
    )
    emitter.needs.add(LATEST_VERSION if layer.evicts or QUERY_SEQLENS in inputs else GQA_VERSION)
    mapper.define(node, mixed, (size(node.outputs[0]),))


def needs_norm_operator(step: Step) -> bool:
    return has_bfloat16(step) or any(map(_is_float32_by_head, placed(step, RmsNorm)))


def _is_float32_by_head(node: ir.Node) -> bool:
    return dtype(node.outputs[0]) == FLOAT and size(node.outputs[0]) > dims(node.outputs[0])[-1]


def _norm_by_head(emitter: Emitter, mapper: Mapper, node: ir.Node, norm: RmsNorm) -> None:
    """Half precision stays spelled out, since CUDA folds only that spelling into GroupQueryAttention."""
    if emitter.opset < LLM_OPSET or not _is_float32_by_head(node):
        rms_norm(emitter, mapper, node, norm)
        return
    source, weight = operands(node)
    shape = Core(dims(source), [-1]).of(source)
    mapper.define(node, op("RMSNormalization", mapper.view(source, shape), weight, epsilon=norm.epsilon), shape)


def _add_rms_norm(emitter: Emitter, mapper: Mapper, node: ir.Node, norm: AddRmsNorm) -> None:
    *sides, weight = operands(node)
    spread = (mapper.spread(node, side, dims(weight)) for side in sides)
    normed, mean, deviation, total = build.multi_op(
        f"{MICROSOFT}.SkipSimplifiedLayerNormalization", 4, *spread, weight, epsilon=norm.epsilon
    )
    mean.name = deviation.name = ""
    mapper.define(node, normed, dims(weight))
    mapper.define(node, total, dims(weight), 1)
    declare_norm(emitter, mapper, node)
    # CUDA's kernel once summed the squares in float16, and gave zeros when they overflowed.
    emitter.needs.add(LATEST_VERSION if norm.needs_wide_sum and dtype(node.outputs[0]) == FLOAT16 else GQA_VERSION)


def _rotate(emitter: Emitter, mapper: Mapper, node: ir.Node, rotate: Rotate) -> None:
    """For a rotation that GroupQueryAttention has not taken in. The tables hold the call's own tokens."""
    source, *angles = operands(node)
    if mapper.get(angles[0]).per_row:
        lead = mapper.lead(per_row=True, last_only=mapper.last_only)
        rows = op("Reshape", count_to(op("Mul", *map(shape_tensor, lead))), shape_tensor(*lead))
    else:
        rows = build.literal([0], INT64)  # one number is an offset for all rows
    tables = (op("Reshape", mapper.get(each).value, [-1, size(each)]) for each in angles)
    rotary_operator(ROTARY_EMBEDDING, mapper, node, rotate, mapper.view(source, (size(source),)), rows, *tables)
    emitter.needs.add(GQA_VERSION)


def _convolve(emitter: Emitter, mapper: Mapper, node: ir.Node, history: FusedConvolve) -> None:
    mapper.require_fixed(node, node.inputs[1:])
    (port, past), (length, channels) = emitter.fresh_state(node, history), history.state.shape
    new, weight = history_input(emitter, mapper, node, history, channels), operand(node, 1)
    if dtype(weight) != dtype(past):
        new, past = (op("Cast", each, to=dtype(weight).value) for each in (new, past))
    result, last = build.multi_op(
        f"{MICROSOFT}.CausalConvWithState", 2, new, weight, optional(node, 2), past, channels_last=1
    )
    if (counts := emitter.call.unpadded_counts()) is not None:
        last = before_padding(op("Concat", past, new, axis=1), counts, length)
    emitter.presents[port] = build.cast(build.typed(last, dtype(weight), None), history.state.dtype)
    emitter.needs.add(LATEST_VERSION)
    mapper.define(node, result, (channels,))


def _linear_attend(emitter: Emitter, mapper: Mapper, node: ir.Node, layer: LinearAttend) -> None:
    """In float32, as a Scan's body is."""
    (port, past), (heads, _, value_dim) = emitter.fresh_state(node, layer), layer.state.shape
    *data, decay, rate = (each and spread_in_float32(mapper, node, each, (size(each),)) for each in node.inputs)
    # With no key and no decay, padding leaves the state as it is.
    key, decay = (each and emitter.call.ignoring_padding(each, build.literal(0, FLOAT)) for each in (data[1], decay))
    inputs = data[0], key, data[2], build.cast(past, FLOAT), decay, rate
    form = {"q_num_heads": heads, "kv_num_heads": heads, "scale": 1.0}
    rule = UPDATE_RULES[decay is not None, rate is not None]
    result, last = build.multi_op(f"{MICROSOFT}.LinearAttention", 2, *inputs, **form, update_rule=rule)
    emitter.presents[port] = narrowed(last, layer.state.dtype)
    emitter.needs.add(LATEST_VERSION)
    mapper.define(node, narrowed(result, dtype(node.outputs[0])), (heads * value_dim,))


FUSED: Lowerings = {
    **STANDARD,
    FusedAttend: _attend,
    RmsNorm: _norm_by_head,
    AddRmsNorm: _add_rms_norm,
    Rotate: _rotate,
    FusedConvolve: _convolve,
    LinearAttend: _linear_attend,
    FusedExperts: fused_experts,
}
