"""Small frozen-cache decoders built node by node, each with a numpy forward pass that knows no cache."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

VOCABULARY = 24


class Graph:
    """`g.Add(a, b)` appends a node and returns its output's name. Arrays, lists and numbers become initializers."""

    def __init__(self, prefix=""):
        self.prefix, self.nodes, self.initializers = prefix, [], []
        # Each changed buffer, with the name of its next value.
        self.mutations = []

    def buffer(self, name, value, next_value=None):
        self.mutations += [(name, next_value)] if next_value else []
        return self.constant(value, name)

    def constant(self, value, name=None):
        array = np.asarray(value)
        name = name or f"{self.prefix}c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array.astype("f") if array.dtype == float else array, name))
        return name

    def insert(self, model, before):
        """Into another model. The prefix keeps the names apart."""
        at = list(model.graph.node).index(before)
        for node in reversed(self.nodes):
            model.graph.node.insert(at, node)
        model.graph.initializer.extend(self.initializers)
        return model

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, name=None, **attributes):
            names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
            results = [name or f"{self.prefix}v{len(self.nodes)}_{index}" for index in range(outputs)]
            self.nodes.append(
                helper.make_node(operator, names, results, f"{self.prefix}n{len(self.nodes)}", **attributes)
            )
            return results[0] if outputs == 1 else results

        return add


@dataclass(frozen=True)
class Effect:
    """A change to the embedding "x", to what is "seen", or to each layer's "queries", "scores" or "weights".

    Its "old values", before their write, and its "written values" can be changed in the graph alone.
    """

    where: str
    # (g, value, spec) -> value
    graph: Callable
    # The same in numpy, on all tokens at once.
    twin: Callable | None


@dataclass(frozen=True)
class Spec:
    batch: int = 1
    tokens: int = 1
    length: int = 12
    kv_heads: int = 2
    groups: int = 2
    dim: int = 8
    width: int = 16
    layers: int = 2
    layout: str = "BHLD"
    write: str = "rows"
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    alibi: bool = False
    scale: float = 0.3
    opset: int = 20
    seed: int = 0
    # Applied to the embedding [batch, tokens, width] in the graph alone, with the position input.
    extra: Callable | None = None
    # Changes the boolean mask [tokens, length] in the graph alone, given the queries' positions [tokens, 1].
    mask: Callable | None = None
    # Writes in place of `write`: (g, spec, layer, new keys, new values) -> both caches as [batch, heads, length, dim].
    store: Callable | None = None
    reduction: str = "none"
    # What tracing left in the first slot of a buffer that is written by adding.
    leftover: float = 0.0
    effects: tuple[Effect, ...] = ()
    # Whether the file lists its changed buffers as torch does, and whether it takes any number of tokens.
    signature: bool = False
    symbolic: bool = False

    def changed(self, where, value, g=None):
        for effect in (each for each in self.effects if each.where == where):
            value = effect.graph(g, value, self) if g else effect.twin(value)
        return value

    @property
    def heads(self):
        return self.kv_heads * self.groups

    def weights(self):
        rng = np.random.default_rng(self.seed)

        def matrix(rows, columns):
            return rng.standard_normal((rows, columns)) / rows**0.5

        sizes = [self.heads * self.dim, *[self.kv_heads * self.dim] * 2]
        layers = [[*(matrix(self.width, n) for n in sizes), matrix(sizes[0], self.width)] for _ in range(self.layers)]
        return (
            rng.standard_normal((VOCABULARY, self.width)),
            rng.random(self.width),
            layers,
            matrix(self.width, VOCABULARY),
        )

    def slopes(self):
        return 0.5 ** np.arange(1, self.heads + 1)[:, None, None]


def forward(spec, tokens):
    embedding, frequencies, layers, head = spec.weights()
    rows, count = tokens.shape
    query_at, key_at = np.arange(count)[:, None], np.arange(count)
    seen = (key_at <= query_at) & (key_at > query_at - (spec.window or count))
    seen &= key_at // (spec.chunk or count) == query_at // (spec.chunk or count)
    seen = spec.changed("seen", seen)
    x = spec.changed("x", embedding[tokens] + np.sin(query_at * frequencies))
    for *projections, mixer in layers:
        q, k, v = ((x @ w).reshape(rows, count, -1, spec.dim).swapaxes(1, 2) for w in projections)
        scores = spec.changed("queries", q) @ k.repeat(spec.groups, 1).swapaxes(2, 3) * spec.scale
        if spec.softcap:
            scores = spec.softcap * np.tanh(scores / spec.softcap)
        if spec.alibi:
            scores = scores + spec.slopes() * (key_at - query_at)
        scores = spec.changed("scores", scores)
        weights = np.where(seen, np.exp(scores - np.where(seen, scores, -np.inf).max(-1, keepdims=True)), 0)
        mixed = spec.changed("weights", weights / weights.sum(-1, keepdims=True)) @ v.repeat(spec.groups, 1)
        x = np.tanh(x + mixed.swapaxes(1, 2).reshape(rows, count, -1) @ mixer)
    return x @ head


def _write(g, spec, new, what):
    """`new` is [batch, tokens, heads, dim]. Returns the written cache as [batch, heads, length, dim]."""
    layout = "L" + spec.layout.replace("L", "") if spec.write == "rows" else spec.layout
    sizes = {"B": spec.batch, "H": spec.kv_heads, "L": spec.length, "D": spec.dim}
    zeros, axis = np.zeros([sizes[letter] for letter in layout]), layout.index("L")
    new = g.Transpose(new, perm=["BLHD".index(letter) for letter in layout])
    along = [-1 if letter == "L" else 1 for letter in layout]
    old = spec.changed(f"old {what}", zeros, g)
    if spec.write == "rows":
        cache = g.ScatterND(old, g.Unsqueeze("position", [1]), new, reduction=spec.reduction)
    elif spec.write == "elements":
        cache = g.ScatterElements(zeros, g.Expand(g.Reshape("position", along), g.Shape(new)), new, axis=axis)
    elif spec.write in ("added", "incremented"):
        buffer, places = zeros.copy(), g.Expand(g.Reshape("position", along), g.Shape(new))
        np.moveaxis(buffer, axis, 0)[0] = spec.leftover
        buffer = g.constant(buffer)
        if spec.write == "added":  # index_fill_, then index_add_
            cleared = g.ScatterElements(buffer, places, g.Expand(0.0, g.Shape(new)), axis=axis)
            cache = g.Add(cleared, g.ScatterElements(zeros, places, new, axis=axis))
        else:  # cache[position] += new
            cache = g.ScatterElements(buffer, places, g.Add(g.Gather(buffer, "position", axis=axis), new), axis=axis)
    elif spec.write == "where":
        cache = g.Where(g.Reshape(g.Equal(np.arange(spec.length), "position"), along), new, old)
    elif spec.write == "product":  # for layouts that end in LD
        one_hot = g.Cast(g.Equal(np.arange(spec.length)[:, None], "position"), to=TensorProto.FLOAT)
        cache = g.Add(g.Mul(old, g.Sub(1.0, g.ReduceSum(one_hot, [1]))), g.MatMul(one_hot, new))
    elif spec.write == "tensor":
        cache = g.TensorScatter(zeros, new, g.Expand(g.Slice("position", [0], [1]), [spec.batch]), axis=axis)
    else:
        cache = g.Concat(g.Slice(old, [1], [spec.length], [axis]), new, axis=axis)
    written = f"index_put_{len(g.nodes)}"
    g.mutations.append((f"cache_{len(g.nodes)}", written))
    cache = spec.changed(f"written {what}", cache, g)
    return g.Transpose(cache, perm=[layout.index(letter) for letter in "BHLD"], name=written)


def _store(g, spec, _, keys, values):
    return _write(g, spec, keys, "keys"), _write(g, spec, values, "values")


def build(spec):
    g, (embedding, frequencies, layers, head) = Graph(), spec.weights()
    lead = [spec.batch, 0 if spec.symbolic else spec.tokens]
    query_at, key_at = g.Unsqueeze("position", [1]), np.arange(spec.length)
    if spec.write == "shift":
        key_at = g.Add(key_at - spec.length + 1, query_at)
    seen = g.And(g.LessOrEqual(key_at, query_at), g.GreaterOrEqual(key_at, 0))
    if spec.window:
        seen = g.And(seen, g.Greater(key_at, g.Sub(query_at, spec.window)))
    if spec.chunk:
        seen = g.And(seen, g.Equal(g.Div(key_at, spec.chunk), g.Div(query_at, spec.chunk)))
    if spec.mask:
        seen = spec.mask(g, seen, query_at)
    x = g.Add(g.Gather(embedding, "ids"), g.Sin(g.Mul(g.Cast(query_at, to=TensorProto.FLOAT), frequencies)))
    if spec.extra:
        x = g.Add(x, g.Reshape(spec.extra(g, x), [*lead, spec.width]))
    seen, x = spec.changed("seen", seen, g), spec.changed("x", x, g)
    for layer, (*projections, mixer) in enumerate(layers):
        q, k, v = (g.Reshape(g.MatMul(x, w), [*lead, -1, spec.dim]) for w in projections)
        grouped = [spec.batch, spec.kv_heads, spec.groups, spec.length, spec.dim]
        keys, values = (
            g.Reshape(g.Expand(g.Unsqueeze(cache, [2]), grouped), [spec.batch, -1, spec.length, spec.dim])
            for cache in (spec.store or _store)(g, spec, layer, k, v)
        )
        queries = spec.changed("queries", g.Transpose(q, perm=[0, 2, 1, 3]), g)
        scores = g.Mul(g.MatMul(queries, g.Transpose(keys, perm=[0, 1, 3, 2])), spec.scale)
        if spec.softcap:
            scores = g.Mul(g.Tanh(g.Div(scores, spec.softcap)), spec.softcap)
        if spec.alibi:
            scores = g.Add(scores, g.Mul(g.Cast(g.Sub(key_at, query_at), to=TensorProto.FLOAT), spec.slopes()))
        weights = g.Softmax(g.Where(seen, spec.changed("scores", scores, g), -1e30), axis=-1)
        mixed = g.MatMul(spec.changed("weights", weights, g), values)
        x = g.Tanh(g.Add(x, g.MatMul(g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [*lead, -1]), mixer)))
    g.nodes.append(helper.make_node("MatMul", [x, g.constant(head)], ["logits"]))
    lead = [spec.batch, "tokens" if spec.symbolic else spec.tokens]
    inputs = [
        helper.make_tensor_value_info(n, TensorProto.INT64, s) for n, s in (("ids", lead), ("position", lead[1:]))
    ]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [*lead, VOCABULARY])
    graph = helper.make_graph(g.nodes, "synthetic", inputs, [logits], g.initializers)
    if spec.signature:
        lines = (f"{value}: BUFFER_MUTATION target='{buffer}'" for buffer, value in g.mutations)
        graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value="\n".join(lines))
    imports = [helper.make_opsetid("", spec.opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def reference(spec, count):
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=(3, count))
    logits = forward(spec, tokens)
    return tokens, logits, 1e-3 * logits.std()
