"""Spell fused operators in plain ones while their sizes are still symbols, so that a front end sees an ordinary export.

Each spelling reads the rows, the tokens and the past's length with Shape, and raises `Unsupported` for any input or
attribute that it does not spell.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import MICROSOFT, Unsupported, attribute, kind, operand, optional, upstream
from onnx_cachefix.graph.tensors import END, FLOAT, INT64
from onnx_cachefix.graph.values import dtype
from onnx_cachefix.operators.angles import first_tables, rotated, table_rows

GROUPED = f"{MICROSOFT}.GroupQueryAttention"
HEADS_FIRST = [0, 2, 1, 3]
# Returns a value with a known type and rank in place of the given one. Its constant sizes are known too.
Typed = Callable[[ir.Value], ir.Value]
# Returns what takes the place of each of the node's first outputs, or None for one that it does not spell.
Spelling = Callable[[ir.Node, Typed], Sequence[ir.Value | None]]


def require_plain(node: ir.Node, inputs: Collection[int], attributes: str, **defaults: object) -> None:
    """Raise unless the node has only these inputs and attributes, and others only at their `defaults`."""
    for index, value in enumerate(node.inputs):
        if value is not None and index not in inputs:
            raise Unsupported(node, f"has '{value.name}' as its input {index}, which this tool cannot spell out")
    for name in sorted(node.attributes.keys() - set(attributes.split())):
        if name not in defaults or attribute(node, name) != defaults[name]:
            raise Unsupported(node, f"has {name}={attribute(node, name)}, which this tool cannot spell out")


def _rank(value: ir.Value, typed: Typed) -> int:
    return len(typed(value).shape or ())


def _size(node: ir.Node, value: ir.Value, axis: int, typed: Typed) -> int:
    shape = typed(value).shape
    if not shape or not isinstance(extent := shape[axis], int):
        what = f"'{value.name}'" if value.name else "a tensor"
        raise Unsupported(node, f"reads {what}, whose size along axis {axis} the file does not show")
    return extent


def length(value: ir.Value, axis: int) -> ir.Value:
    """Return the size of an axis, as int64 [1]."""
    return op("Shape", value, start=axis, end=axis + 1)


def count(start: ir.Value | int, stop: ir.Value) -> ir.Value:
    return op("Range", start if isinstance(start, int) else op("Squeeze", start), op("Squeeze", stop), 1)


def _by_head(node: ir.Node, value: ir.Value, heads: int, typed: Typed) -> ir.Value:
    """Return [rows, heads, tokens, width]."""
    return value if _rank(value, typed) == 4 else _split_heads(value, heads, _size(node, value, -1, typed) // heads)


def _split_heads(value: ir.Value, heads: int, width: int) -> ir.Value:
    return op("Transpose", op("Reshape", value, [0, 0, heads, width]), perm=HEADS_FIRST)


def _merge_heads(value: ir.Value) -> ir.Value:
    return op("Reshape", op("Transpose", value, perm=HEADS_FIRST), [0, 0, -1])


def _after(past: ir.Value | None, new: ir.Value) -> ir.Value:
    return new if past is None else op("Concat", past, new, axis=2)


def _plus(value: ir.Value, bias: ir.Value | None) -> ir.Value:
    return value if bias is None else op("Add", value, bias)


@dataclass(frozen=True)
class _Heads:
    """Attention on [rows, heads, tokens, width]. The queries are those of the last keys' tokens."""

    node: ir.Node
    query: ir.Value
    keys: ir.Value
    values: ir.Value
    element: ir.DataType
    width: int
    # How many query heads share one of keys and values.
    group: int = 1

    def scores(self) -> ir.Value:
        scores = op("MatMul", self.query, op("Transpose", self._repeated(self.keys), perm=[0, 1, 3, 2]))
        scores = op("Mul", scores, build.number(attribute(self.node, "scale") or self.width**-0.5, self.element))
        if cap := attribute(self.node, "softcap"):
            limit = build.number(cap, self.element)
            return op("Mul", op("Tanh", op("Div", scores, limit)), limit)
        return scores

    def causal(self, scores: ir.Value, first: ir.Value | int) -> ir.Value:
        """Hide from each query the slots after its own. The first query has the slot `first`."""
        tokens = length(self.query, 2)
        own = count(first, tokens if isinstance(first, int) else op("Add", first, tokens))
        return self.within(scores, own, count(0, length(self.keys, 2)))

    def within(self, scores: ir.Value, own: ir.Value, slots: ir.Value, window: int = 0) -> ir.Value:
        own = op("Unsqueeze", own, [1])
        seen = op("LessOrEqual", slots, own)
        if window > 0:
            seen = op("And", seen, op("Greater", slots, op("Sub", own, window)))
        return op("Where", seen, scores, build.literal(-np.inf, self.element))

    def hidden(self, score: float = -np.inf) -> ir.Value:
        """Return a mask's score. It is finite, since a padding token sees no slot and must not leave NaN in one."""
        return build.literal(max(score, float(self.element.min)), self.element)

    def mixed(self, scores: ir.Value, sinks: ir.Value | None = None) -> ir.Value:
        if sinks is None:
            return op("MatMul", op("Softmax", scores, axis=-1), self._repeated(self.values))
        shape = op("Concat", op("Shape", self.query, end=3), [1], axis=0)
        joined = op("Concat", scores, op("Expand", op("Reshape", sinks, [1, -1, 1, 1]), shape), axis=-1)
        return op("MatMul", op("Slice", op("Softmax", joined, axis=-1), [0], [-1], [-1]), self._repeated(self.values))

    def _repeated(self, value: ir.Value) -> ir.Value:
        if self.group == 1:
            return value
        copies = op("Expand", op("Unsqueeze", value, [2]), [1, 1, self.group, 1, 1])
        return op("Reshape", copies, op("Concat", length(value, 0), [-1], op("Shape", value, start=2), axis=0))


def _standard_attention(node: ir.Node, typed: Typed) -> list[ir.Value]:
    if (past := optional(node, 4)) is None:
        return []
    known = "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision"
    require_plain(node, range(6), known, left_window_size=-1, right_window_size=-1)
    first, is_split = operand(node, 0), _rank(operand(node, 0), typed) == 4
    heads = _size(node, first, 1, typed) if is_split else attribute(node, "q_num_heads")
    kv_heads = _size(node, operand(node, 1), 1, typed) if is_split else attribute(node, "kv_num_heads")
    query, key, value = (_by_head(node, operand(node, i), n, typed) for i, n in enumerate((heads, kv_heads, kv_heads)))
    keys, values, width = _after(past, key), _after(operand(node, 5), value), _size(node, query, -1, typed)
    layer = _Heads(node, query, keys, values, dtype(typed(first)), width, heads // kv_heads)
    scores = layer.scores()
    if (mask := optional(node, 3)) is not None:
        is_flag = typed(mask).dtype == ir.DataType.BOOL
        scores = op("Where", mask, scores, layer.hidden()) if is_flag else op("Add", scores, mask)
    mixed = layer.mixed(layer.causal(scores, length(past, 2)) if attribute(node, "is_causal") else scores)
    return [mixed if is_split else _merge_heads(mixed), keys, values]


def _padded_attention(layer: _Heads, past: ir.Value | None, mask: ir.Value | None, typed: Typed) -> ir.Value:
    """Return the result of onnxruntime's Attention or MultiHeadAttention, which treat their masks alike."""
    node, scores = layer.node, _plus(layer.scores(), optional(layer.node, 5))
    if mask is not None:
        if (rank := _rank(mask, typed)) not in (2, 3):
            raise Unsupported(node, "has a mask of lengths or of four axes, which this tool cannot spell out")
        seen = op("Unsqueeze", op("Greater", mask, build.literal(0, dtype(typed(mask)))), [1, 2][: 4 - rank])
        hidden = layer.hidden(attribute(node, "mask_filter_value", -10000.0))
        scores = op("Add", scores, op("Where", seen, build.literal(0, layer.element), hidden))
    if attribute(node, "unidirectional"):
        scores = layer.causal(scores, 0 if past is None else length(past, 2))
    return _merge_heads(layer.mixed(scores))


def _projecting_attention(node: ir.Node, typed: Typed) -> list[ir.Value]:
    known = "num_heads unidirectional qkv_hidden_sizes scale mask_filter_value"
    require_plain(node, range(6), known, do_rotary=0, rotary_embedding_dim=0, past_present_share_buffer=0)
    heads, weights, past = attribute(node, "num_heads"), operand(node, 1), optional(node, 4)
    sizes = list(attribute(node, "qkv_hidden_sizes") or [_size(node, weights, -1, typed) // 3] * 3)
    packed = _plus(op("MatMul", operand(node, 0), weights), optional(node, 2))
    parts = zip(build.multi_op("Split", 3, packed, sizes, axis=2), sizes, strict=True)
    query, *new = (_split_heads(part, heads, size // heads) for part, size in parts)
    old = [past and op("Gather", past, index, axis=0) for index in (0, 1)]
    keys, values = map(_after, old, new)
    layer = _Heads(node, query, keys, values, dtype(typed(weights)), sizes[0] // heads)
    present = op("Concat", op("Unsqueeze", keys, [0]), op("Unsqueeze", values, [0]), axis=0)
    return [_padded_attention(layer, old[0], optional(node, 3), typed), present]


def _multi_head_attention(node: ir.Node, typed: Typed) -> list[ir.Value]:
    require_plain(node, range(8), "num_heads unidirectional scale mask_filter_value")
    data, heads = [optional(node, index) for index in range(3)], attribute(node, "num_heads")
    given = [each for each in data if each is not None]
    if len(given) < 3:
        raise Unsupported(node, "packs its keys with its values, which this tool cannot spell out")
    is_split = _rank(given[1], typed) == 4
    if is_split and optional(node, 6) is not None:
        raise Unsupported(node, "has a past beside keys that are split into heads, which this tool cannot spell out")
    start, bias = 0, optional(node, 3)
    for index, value in enumerate(given[: 1 if is_split else 3] if bias is not None else ()):
        stop = start + _size(node, value, -1, typed)
        given[index], start = op("Add", value, op("Slice", bias, [start], [stop])), stop
    query, key, value = (_by_head(node, each, heads, typed) for each in given)
    keys, values = _after(optional(node, 6), key), _after(optional(node, 7), value)
    layer = _Heads(node, query, keys, values, dtype(typed(query)), _size(node, query, -1, typed))
    return [_padded_attention(layer, optional(node, 6), optional(node, 4), typed), keys, values]


def head_width(node: ir.Node, typed: Typed) -> int:
    """Return the size of a GroupQueryAttention's heads."""
    packed = 2 * attribute(node, "kv_num_heads") if optional(node, 1) is None else 0
    return int(_size(node, operand(node, 0), -1, typed) // (attribute(node, "num_heads") + packed))


def _grouped_attention(node: ir.Node, typed: Typed) -> list[ir.Value]:
    """Its lengths must follow from shapes alone. The spelling is a valid graph only if they are those of the keys."""
    known = "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved qk_norm_epsilon"
    defaults = {"smooth_softmax": min(attribute(node, "smooth_softmax", 0), 0), "qk_output": 0, "causal": 1}
    unrounded = {"k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0}
    require_plain(node, [*range(12), 14, 15], known, sliding_window_cache=0, **defaults, **unrounded)
    if attribute(node, "local_window_size") == 0:
        raise Unsupported(node, "has local_window_size=0, which hides every token")
    heads, kv_heads, width = attribute(node, "num_heads"), attribute(node, "kv_num_heads"), head_width(node, typed)
    counts, first = (heads, kv_heads, kv_heads), operand(node, 0)
    if optional(node, 1) is None:
        data = build.multi_op("Split", 3, first, [each * width for each in counts], axis=2)
    else:
        data = [operand(node, index) for index in range(3)]
    data = [op("Reshape", value, [0, 0, each, width]) for value, each in zip(data, counts, strict=True)]
    for index in (0, 1):
        if (weight := optional(node, 14 + index)) is not None:
            data[index] = rms_norm(data[index], weight, attribute(node, "qk_norm_epsilon", 1e-6), dtype(typed(weight)))
    query, key, value = (op("Transpose", each, perm=HEADS_FIRST) for each in data)

    tokens, past = length(first, 1), optional(node, 3)
    last, total = (op("Slice", op("Reshape", build.cast(operand(node, i), INT64), [-1]), [0], [1]) for i in (5, 6))
    own = op("Reshape", count(op("Sub", op("Add", last, 1), tokens), total), tokens)
    slots = op("Reshape", count(0, total), tokens if past is None else op("Add", length(past, 2), tokens))
    if attribute(node, "do_rotary"):
        places = _rotary_positions(node, own, tokens)
        tables = first_tables(operand(node, 7), operand(node, 8))
        cos, sin = (op("Unsqueeze", table_rows(table, places), [1]) for table in tables)
        half, is_interleaved = _size(node, cos, -1, typed), bool(attribute(node, "rotary_interleaved"))
        query, key = (rotated(each, cos, sin, half, width, is_interleaved=is_interleaved) for each in (query, key))
    keys, values = _after(past, key), _after(optional(node, 4), value)
    layer = _Heads(node, query, keys, values, dtype(typed(first)), width, heads // kv_heads)
    scores = _plus(layer.scores(), optional(node, 10))
    scores = layer.within(scores, own, slots, attribute(node, "local_window_size", -1))
    return [_merge_heads(layer.mixed(scores, optional(node, 11))), keys, values]


def _rotary_positions(node: ir.Node, own: ir.Value, tokens: ir.Value) -> ir.Value:
    """Return int64 [rows or 1, tokens]."""
    given = optional(node, 9)
    return op("Unsqueeze", own, [0]) if given is None else op("Reshape", given, op("Concat", [-1], tokens, axis=0))


def _rotation(node: ir.Node, _: Typed) -> list[ir.Value]:
    """It is only checked here, since its row of the table spells it once its sizes are known."""
    require_plain(node, range(4), "interleaved num_heads rotary_embedding_dim", scale=1.0, is_packed_batching=0)
    return []


def _convolution(node: ir.Node, typed: Typed) -> list[ir.Value]:
    require_plain(node, range(4), "activation", ndim=1, state_window=0, channels_last=0, dilation=1)
    new, weight, activation = operand(node, 0), operand(node, 1), attribute(node, "activation", "none")
    if activation not in ("none", "silu", "swish"):
        raise Unsupported(node, f"has activation={activation}, which this tool cannot spell out")
    channels, reach = _size(node, weight, 0, typed), _size(node, weight, -1, typed) - 1
    past = optional(node, 3)
    window = op("Pad", new, [0, 0, reach, 0, 0, 0]) if past is None else _after(past, new)
    result = op("Conv", window, weight, optional(node, 2), group=channels)
    result = result if activation == "none" else op("Mul", result, op("Sigmoid", result))
    return [result, op("Slice", window, [-reach], [END], [2])]


def rms_norm(x: ir.Value, weight: ir.Value, epsilon: float, element: ir.DataType) -> ir.Value:
    wide = build.cast(x, FLOAT)
    mean = op("ReduceMean", op("Pow", wide, build.literal(2, FLOAT)), [-1])
    unit = build.typed(op("Div", wide, op("Sqrt", op("Add", mean, build.literal(epsilon, FLOAT)))), FLOAT, None)
    return op("Mul", build.cast(unit, element), weight)


def _simplified_norm(node: ir.Node, typed: Typed) -> list[ir.Value]:
    require_plain(node, range(2), "axis epsilon stash_type")
    x, weight = operand(node, 0), operand(node, 1)
    if (axis := attribute(node, "axis", -1)) != -1 and axis != _rank(x, typed) - 1:
        return []
    return [rms_norm(x, weight, attribute(node, "epsilon", 1e-5), dtype(typed(weight)))]


def _skip_norm(node: ir.Node, typed: Typed) -> list[ir.Value | None]:
    is_rms, weight, epsilon = "Simplified" in node.op_type, operand(node, 2), attribute(node, "epsilon", 1e-12)
    require_plain(node, range(4 if is_rms else 5), "epsilon")
    total = op("Add", operand(node, 0), _plus(operand(node, 1), optional(node, 3 if is_rms else 4)))
    if is_rms:
        return [rms_norm(total, weight, epsilon, dtype(typed(weight))), None, None, total]
    return [op("LayerNormalization", total, weight, optional(node, 3), epsilon=epsilon), None, None, total]


def _embedding_norm(node: ir.Node, _: Typed) -> list[ir.Value | None]:
    require_plain(node, range(9), "epsilon mask_index_type")
    ids, positions = operand(node, 0), optional(node, 8)
    positions = count(0, length(ids, 1)) if positions is None else positions
    total = op("Add", op("Gather", operand(node, 2), ids), op("Gather", operand(node, 3), positions))
    if (segments := optional(node, 1)) is not None:
        total = op("Add", total, op("Gather", operand(node, 4), segments))
    return [op("LayerNormalization", total, *node.inputs[5:7], epsilon=attribute(node, "epsilon", 1e-12)), None, total]


SPELLINGS: dict[str, Spelling] = {
    "Attention": _standard_attention,
    GROUPED: _grouped_attention,
    f"{MICROSOFT}.Attention": _projecting_attention,
    f"{MICROSOFT}.MultiHeadAttention": _multi_head_attention,
    f"{MICROSOFT}.CausalConvWithState": _convolution,
    "RotaryEmbedding": _rotation,
    f"{MICROSOFT}.RotaryEmbedding": _rotation,
    "SimplifiedLayerNormalization": _simplified_norm,
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization": _skip_norm,
    f"{MICROSOFT}.SkipLayerNormalization": _skip_norm,
    f"{MICROSOFT}.EmbedLayerNormalization": _embedding_norm,
}
# The index of the input that holds each attention operator's past.
PASTS = {"Attention": 4, GROUPED: 3, f"{MICROSOFT}.Attention": 4, f"{MICROSOFT}.MultiHeadAttention": 6}


def is_fused_decoder(outputs: Sequence[ir.Value]) -> bool:
    """Whether an operator hides what makes the graph a decoder: a past, or which tokens see which."""
    return any(
        kind(node) == GROUPED or optional(node, PASTS[kind(node)]) is not None or attribute(node, "unidirectional")
        for node in upstream(outputs)
        if kind(node) in PASTS
    )
