"""A generated decoder as an ONNX export. All arithmetic stays as nodes, so that the file shows each edge of a mask."""

from functools import cached_property, reduce

import numpy as np
from onnx import helper

from generated.cases import HEAD_SIZE, LONG_FACTOR, PADDING_ID, SCALE, VOCABULARY
from generated.spellings import BOOL, END, FLOAT, INT64, Speller

# A growing export takes "past_X" and returns "present_X". In a frozen one, the first is a constant and the second lost.
STATES = ("keys", "values")
LOWEST = float(np.finfo(np.float32).min)


class Export(Speller):
    def proto(self):
        model, g, declare = self.model, self.g, helper.make_tensor_value_info
        self._logits()
        lead = [model.rows or "rows", model.tokens or "tokens"]
        total = {"frozen": model.slots, "whole": lead[1], "growing": "total"}[model.form]
        shapes = {"input_ids": lead}
        if model.form == "frozen":
            shapes["cache_position"] = lead[1:]
        if model.has_mask:
            shapes["attention_mask"] = [lead[0], total]
        if model.has_position_ids:
            shapes["position_ids"] = lead
        if model.mentions("prefix"):
            shapes["prefix_length"] = lead[:1] + self.prefix_axes
        inputs = [declare(name, INT64, shape) for name, shape in shapes.items()]
        outputs = [declare("logits", FLOAT, [*lead, VOCABULARY])]
        if model.form == "growing":
            inputs += [declare(f"past_{name}", FLOAT, [lead[0], model.kv_heads, "past", HEAD_SIZE]) for name in STATES]
            outputs += [
                declare(f"present_{name}", FLOAT, [lead[0], model.kv_heads, total, HEAD_SIZE]) for name in STATES
            ]
        graph = helper.make_graph(g.nodes, "generated", inputs, outputs, g.initializers)
        if model.form == "frozen":
            lines = (f"present_{name}: BUFFER_MUTATION target='past_{name}'" for name in STATES)
            graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value="\n".join(lines))
        opset = helper.make_opsetid("", self.choose("opset", 18, 20, 21))
        return helper.make_model(graph, opset_imports=[opset], ir_version=10)

    def _logits(self):
        model, g, weights = self.model, self.g, self.weights
        x = g.Gather(weights.embedding, "input_ids")
        if model.encoding != "rotary":
            x = g.Add(x, self._table_rows() if model.encoding == "table" else g.Sin(self._angles(weights.rates)))
        for mixer in model.mixers:
            x = g.Add(x, self.mixed(mixer, x))

        queries, keys, values = (
            g.Transpose(g.Reshape(g.MatMul(x, matrix), [0, 0, -1, HEAD_SIZE]), perm=[0, 2, 1, 3])
            for matrix in (weights.query, weights.key, weights.value)
        )
        if model.encoding == "rotary":
            queries, keys = self._rotated(queries, keys)
        keys, values = self._for_each_head(self._kept("keys", keys)), self._for_each_head(self._kept("values", values))
        scores = self.spell(
            "scores",
            lambda: g.Mul(g.MatMul(queries, g.Transpose(keys, perm=[0, 1, 3, 2])), SCALE),
            lambda: g.MatMul(g.Mul(queries, SCALE**0.5), g.Mul(g.Transpose(keys, perm=[0, 1, 3, 2]), SCALE**0.5)),
            lambda: g.Div(g.Einsum(queries, keys, equation="bhqd,bhkd->bhqk"), 1 / SCALE),
        )
        if model.bias:
            scores = g.Add(scores, g.Mul(self.real(self.formula(model.bias)), weights.slopes))
        attended = g.Transpose(g.MatMul(g.Softmax(self._hidden(scores), axis=-1), values), perm=[0, 2, 1, 3])
        g.MatMul(g.Add(x, g.MatMul(g.Reshape(attended, [0, 0, -1]), weights.output)), weights.head, name="logits")

    # The cache

    def _kept(self, name, new):
        """All keys or values so far, as [rows, kv_heads, slots, head size]."""
        model, g, past, present = self.model, self.g, f"past_{name}", f"present_{name}"
        if model.form == "whole":
            return new
        if model.form == "growing":
            return g.Concat(past, new, axis=2, name=present)
        g.constant(np.zeros([model.rows, model.kv_heads, model.slots, HEAD_SIZE]), past)

        def by_rows():
            old, rows = (g.Transpose(each, perm=[2, 1, 0, 3]) for each in (past, new))
            written = g.ScatterND(old, g.Unsqueeze("cache_position", [1]), rows)
            return g.Transpose(written, perm=[2, 1, 0, 3], name=present)

        def by_elements():
            places = g.Expand(g.Reshape("cache_position", [1, 1, -1, 1]), g.Shape(new))
            return g.ScatterElements(past, places, new, axis=2, name=present)

        def by_choice():
            return g.Where(g.Unsqueeze(g.Equal(self.key_slots, "cache_position"), [1]), new, past, name=present)

        return self.spell("write", by_rows, by_elements, *[by_choice] * (model.tokens == 1))

    def _for_each_head(self, cache):
        model, g = self.model, self.g
        if model.groups == 1:
            return cache
        shape = self.listed(self.size(cache, 0), model.heads, self.size(cache, 2), HEAD_SIZE)
        return g.Reshape(g.Expand(g.Unsqueeze(cache, [2]), [1, 1, model.groups, 1, 1]), shape)

    # Where the call lies

    @cached_property
    def start(self):
        if self.model.form == "frozen":
            return self.g.Gather("cache_position", 0)
        return self.size("past_keys", 2) if self.model.form == "growing" else self.g.constant(0)

    @cached_property
    def n(self):
        count = self.size("input_ids", 1)
        return count if self.model.form == "whole" else self.g.Add(self.start, count)

    @cached_property
    def query_slots(self):
        g = self.g
        if self.model.form == "frozen":
            return "cache_position"
        return self.spell(
            "queries",
            lambda: g.Range(self.start, self.n, 1),
            lambda: g.Add(g.Range(0, self.size("input_ids", 1), 1), self.start),
        )

    @cached_property
    def key_slots(self):
        g, slots = self.g, self.model.slots
        if not slots:
            return g.Range(0, self.n, 1)
        return self.spell("keys", lambda: g.constant(np.arange(slots)), lambda: g.Range(0, slots, 1))

    def _at_queries(self, by_slot):
        """[rows, slots] -> [rows, tokens]"""
        g, form = self.g, self.model.form
        if form == "whole":
            return by_slot
        ways = [lambda: g.Gather(by_slot, self.query_slots, axis=1)]
        ways += [lambda: g.Slice(by_slot, self.listed(self.start), [END], [1])] * (form == "growing")
        return self.spell("at queries", *ways)

    # Positions

    @cached_property
    def counted(self):
        return self.g.Sub(self.g.CumSum("attention_mask", 1), 1)

    @cached_property
    def positions(self):
        """[rows or 1, tokens]"""
        g, scheme = self.g, self.model.positions
        if scheme == "sum":
            return self._at_queries(
                self.spell(
                    "sum",
                    lambda: g.Max(self.counted, 0),
                    lambda: g.Mul(self.counted, "attention_mask"),
                    lambda: g.Where(g.Equal("attention_mask", 0), 0, self.counted),
                )
            )
        if scheme == "skipping":
            counts = self.whole(g.Not(g.Equal("input_ids", PADDING_ID)))
            return g.Mul(g.Add(g.CumSum(counts, 1), self.start), counts)
        return "position_ids" if scheme == "input" else g.Unsqueeze(self.query_slots, [0])

    def _table_rows(self):
        g, table = self.g, self.weights.table
        ways = [lambda: g.Gather(table, self.positions)]
        if self.model.positions == "slots" and self.model.form != "frozen":
            ways.append(lambda: g.Slice(table, self.listed(self.start), self.listed(self.n)))
        return self.spell("table", *ways)

    def _angles(self, rates):
        model, g = self.model, self.g
        if model.long_after:
            ways = [lambda: g.Add(g.ReduceMax(self.positions, keepdims=0), 1)]
            ways += [lambda: self.n] * (model.positions == "slots")
            rates = g.Where(g.Greater(self.spell("length", *ways), model.long_after), rates * LONG_FACTOR, rates)
        column = g.Unsqueeze(self.real(self.positions), [-1])
        return self.spell("angles", lambda: g.Mul(column, rates), lambda: g.MatMul(column, g.Unsqueeze(rates, [0])))

    def _rotated(self, *operands):
        g, half = self.g, HEAD_SIZE // 2
        angles = self._angles(self.weights.rates[:half])
        angles = g.Unsqueeze(g.Concat(angles, angles, axis=-1), [1])
        cos, sin = g.Cos(angles), g.Sin(angles)
        for x in operands:
            turned = g.Concat(g.Neg(g.Slice(x, [half], [END], [3])), g.Slice(x, [0], [half], [3]), axis=-1)
            yield g.Add(g.Mul(x, cos), g.Mul(turned, sin))

    # The formulas' symbols, each as it broadcasts to [rows, heads, queries, keys]

    @cached_property
    def q(self):
        return self.g.Unsqueeze(self.query_slots, self.choose("rank", [1], [0, 1, 3]))

    @cached_property
    def k(self):
        return self.g.Unsqueeze(self.key_slots, self.choose("rank", [0], [0, 1, 2]))

    @cached_property
    def qp(self):
        return self.g.Unsqueeze("position_ids", [1, 3])

    @cached_property
    def kp(self):
        if self.model.form == "whole":
            return self.g.Unsqueeze("position_ids", [1, 2])
        return self.g.Add(self.k, self.g.Sub(self.qp, self.q))

    @cached_property
    def qc(self):
        return self.g.Unsqueeze(self._at_queries(self.counted), [1, 3])

    @cached_property
    def kc(self):
        return self.g.Unsqueeze(self.counted, [1, 2])

    @cached_property
    def first_real(self):
        g = self.g

        def leading_zeros():
            return g.ReduceSum(self.whole(g.Equal(g.CumSum("attention_mask", 1), 0)), [1])

        ways = *[leading_zeros] * 3, lambda: g.ArgMax(self.real("attention_mask"), axis=1)
        return g.Unsqueeze(self.spell("first real token", *ways), [2, 3])

    @cached_property
    def qr(self):
        return self.g.Sub(self.q, self.first_real)

    @cached_property
    def kr(self):
        return self.g.Sub(self.k, self.first_real)

    @cached_property
    def h(self):
        return self.g.Reshape(self.g.Range(0, self.model.heads, 1), [-1, 1, 1])

    @cached_property
    def prefix(self):
        g, axes = self.g, [1, 2, 3][len(self.prefix_axes) :]
        return self.spell(
            "prefix", lambda: g.Unsqueeze("prefix_length", axes), lambda: g.Reshape("prefix_length", [-1, 1, 1, 1])
        )

    @cached_property
    def prefix_axes(self):
        """Those after the rows."""
        return self.choose("prefix axes", [], [], [1])

    # The mask

    def _causal(self):
        model, g = self.model, self.g
        if model.stored_triangle and model.form == "frozen":
            return g.Gather(np.tri(model.reach, model.slots, dtype=bool), "cache_position")
        if model.stored_triangle:
            return g.Slice(np.tri(model.reach, dtype=bool), self.listed(self.start, 0), self.listed(self.n, self.n))

        def triangle():
            ones = g.Expand(1.0, self.listed(self.size("input_ids", 1), self.n))
            return g.Greater(g.Trilu(ones, self.start, upper=0), 0.0)

        def compared():
            return self.formula(self.choose("comparison", "k <= q", "k < q + 1", "q - k >= 0"))

        return self.spell("causal", compared, *[triangle] * (model.form != "frozen"))

    def _pattern(self):
        model, g, seen = self.model, self.g, self._causal()
        if size := model.window:
            seen = g.And(seen, self.formula(self.choose("window", f"q - k < {size}", f"k > q - {size}")))
        if size := model.chunk:
            ways = f"q // {size} == k // {size}", f"k >= q - q % {size}", f"k >= q // {size} * {size}"
            seen = g.And(seen, self.formula(self.choose("chunk", *ways)))
        if model.rule:
            seen = g.And(seen, self.formula(f"({model.rule}) | (k == q)"))
        if model.ahead:
            seen = g.Or(seen, self.formula(f"({model.ahead}) & (k < n)" if model.slots else model.ahead))
        return seen

    def _hidden(self, scores):
        model, g, masks = self.model, self.g, [self._pattern()]
        if model.has_mask:
            real = self.spell(
                "padding",
                lambda: g.Cast("attention_mask", to=BOOL),
                lambda: g.Not(g.Equal("attention_mask", 0)),
                lambda: g.Greater("attention_mask", 0),
            )
            masks.append(g.Unsqueeze(real, [1, 2]))
            if model.padding == "both":
                masks.append(g.Unsqueeze(self._at_queries(real), [1, 3]))
        if model.blended:
            seen = self.real(reduce(g.And, masks))
            return g.Sub(g.Mul(scores, seen), g.Mul(g.Sub(1.0, seen), 1e4))
        fill = self.choose("fill", LOWEST, -np.inf, -1e9)
        return self.spell(
            "hiding",
            lambda: g.Where(reduce(g.And, masks), scores, fill),
            lambda: g.Add(scores, g.Where(reduce(g.And, masks), 0.0, fill)),
            lambda: reduce(g.Add, (g.Where(each, 0.0, fill) for each in masks), scores),
        )
