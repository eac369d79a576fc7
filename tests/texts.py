"""The decoders of `synthetic`, as exports that read a whole text or a growing past. Its forward pass is theirs too."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper
from synthetic import VOCABULARY, Graph

TABLE = 40
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


@dataclass(frozen=True)
class Form:
    name: str = "whole"
    # How the causal mask is spelt: compared "ranges", a "triangle" made by Trilu, or a "stored" one.
    mask: str = "ranges"
    # The positions are a "range", an "input", the running "sum" of the padding mask, or the rows of a "table".
    positions: str = "range"
    padding_mask: bool = False
    # The number of tokens and of rows, for an export with no dynamic axes.
    length: int | None = None
    rows: int = 1
    # How the last token's logits are taken alone: by "gather" or by "slice".
    last: str | None = None
    presents: bool = False


def count_of(g, value, axis=1):
    return g.Gather(g.Shape(value), axis)


def _seen(g, spec, form, first, total):
    """[queries, keys]"""
    keys, queries = g.Range(0, total, 1), g.Unsqueeze(g.Range(first, total, 1), [1])
    if form.mask == "ranges":
        seen = g.LessOrEqual(keys, queries)
    elif form.mask == "triangle":
        shape = g.Concat(g.Unsqueeze(g.Sub(total, first), [0]), g.Unsqueeze(total, [0]), axis=0)
        seen = g.Greater(g.Trilu(g.Expand(1.0, shape), first, upper=0), 0.0)
    else:
        starts = g.Concat(g.Unsqueeze(first, [0]), [0], axis=0)
        seen = g.Slice(np.tri(TABLE, dtype=bool), starts, g.Expand(total, [2]))
    if spec.window:
        seen = g.And(seen, g.Greater(keys, g.Sub(queries, spec.window)))
    if spec.chunk:
        seen = g.And(seen, g.Equal(g.Div(keys, spec.chunk), g.Div(queries, spec.chunk)))
    return spec.mask(g, seen, queries) if spec.mask else seen, g.Sub(keys, queries)


def _embedded_positions(g, form, frequencies, first, total):
    if form.positions == "table":
        table = np.sin(np.arange(TABLE)[:, None] * frequencies)
        return g.Slice(table, g.Unsqueeze(first, [0]), g.Unsqueeze(total, [0]))
    if form.positions == "sum":
        numbers = g.Slice(g.Sub(g.CumSum("mask", 1), 1), g.Unsqueeze(first, [0]), [2**40], [1])
    else:
        numbers = "positions" if form.positions == "input" else g.Range(first, total, 1)
    return g.Sin(g.Mul(g.Unsqueeze(g.Cast(numbers, to=FLOAT), [-1]), frequencies))


def _past_names(spec):
    return [f"{kind}{layer}" for layer in range(spec.layers) for kind in ("keys", "values")]


def _body(spec, form, *, has_past, prefix=""):
    """The nodes, and the names of the logits and the presents."""
    g, (embedding, frequencies, layers, head) = Graph(prefix), spec.weights()
    first = count_of(g, "past_keys0", 2) if has_past else g.Identity(0)
    total = g.Add(first, count_of(g, "ids"))
    seen, distances = _seen(g, spec, form, first, total)
    if form.padding_mask:
        seen = g.And(seen, g.Unsqueeze(g.Cast("mask", to=TensorProto.BOOL), [1, 2]))
    x = g.Add(g.Gather(embedding, "ids"), _embedded_positions(g, form, frequencies, first, total))
    x, names, presents = spec.changed("x", x, g), iter(_past_names(spec)), []

    def for_each_head(new):
        name = next(names)
        presents.append(g.Concat(f"past_{name}", new, axis=2, name=name) if has_past else g.Identity(new, name=name))
        grouped = g.Transpose(g.Tile(g.Unsqueeze(name, [2]), [1, 1, spec.groups, 1, 1]), perm=[0, 3, 1, 2, 4])
        return g.Transpose(g.Reshape(grouped, [0, 0, -1, spec.dim]), perm=[0, 2, 1, 3])

    for *projections, mixer in layers:
        q, k, v = (g.Transpose(g.Reshape(g.MatMul(x, w), [0, 0, -1, spec.dim]), perm=[0, 2, 1, 3]) for w in projections)
        keys, values = for_each_head(k), for_each_head(v)
        scores = g.Mul(g.MatMul(q, g.Transpose(keys, perm=[0, 1, 3, 2])), spec.scale)
        if spec.softcap:
            scores = g.Mul(g.Tanh(g.Div(scores, spec.softcap)), spec.softcap)
        if spec.alibi:
            counted = g.Unsqueeze(g.CumSum("mask", 1), [1, 2]) if form.positions == "sum" else distances
            scores = g.Add(scores, g.Mul(g.Cast(counted, to=FLOAT), spec.slopes()))
        weights = g.Softmax(g.Where(seen, spec.changed("scores", scores, g), -1e30), axis=-1)
        mixed = g.Transpose(g.MatMul(spec.changed("weights", weights, g), values), perm=[0, 2, 1, 3])
        x = g.Tanh(g.Add(x, g.MatMul(g.Reshape(mixed, [0, 0, -1]), mixer)))
    if form.last:
        x = g.Gather(x, -1, axis=1) if form.last == "gather" else g.Squeeze(g.Slice(x, [-1], [2**40], [1]), [1])
    return g, [g.MatMul(x, head, name="logits"), *presents]


def build(spec, form):
    rows, count = (form.rows, form.length) if form.length else ("rows", "tokens")
    has_past, declare = form.name != "whole", helper.make_tensor_value_info
    inputs = [declare("ids", INT64, [rows, count])]
    inputs += [declare("mask", INT64, [rows, "total" if has_past else count])] * form.padding_mask
    inputs += [declare("positions", INT64, [rows, count])] * (form.positions == "input")
    cache = [rows, spec.kv_heads, "past", spec.dim]
    inputs += [declare(f"past_{name}", FLOAT, cache) for name in _past_names(spec)] * has_past
    outputs = [declare("logits", FLOAT, [rows, *[count] * (not form.last), VOCABULARY])]
    cache[2] = "total" if has_past else count
    outputs += [declare(name, FLOAT, cache) for name in _past_names(spec)] * (has_past or form.presents)
    if form.name == "merged":
        g, bodies = Graph(), {"then_branch": True, "else_branch": False}
        for name, past in bodies.items():  # as in optimum's, the branches reuse the outer outputs' names
            inner, _ = _body(spec, form, has_past=past, prefix=name)
            bodies[name] = helper.make_graph(inner.nodes, name, [], outputs, inner.initializers)
        g.nodes.append(helper.make_node("If", ["has_past"], [each.name for each in outputs], **bodies))
        inputs.append(declare("has_past", TensorProto.BOOL, [1]))
    else:
        g, _ = _body(spec, form, has_past=has_past)
    graph = helper.make_graph(g.nodes, "text", inputs, outputs, g.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", spec.opset)], ir_version=10)
