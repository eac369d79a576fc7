"""Undo what a target did: spell out its fused operators, and place the tokens by one input that names their slots."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import (
    MICROSOFT,
    RESHAPES,
    WAVES,
    Unsupported,
    attribute,
    kind,
    operand,
    operands,
    optional,
    upstream,
)
from onnx_cachefix.graph.paths import behind, leaves, permutation, readers
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import END, FLOAT, INT64
from onnx_cachefix.graph.values import dims, dtype, size
from onnx_cachefix.operators.fused import require_plain, rms_norm
from onnx_cachefix.operators.table import expand_compounds
from onnx_cachefix.step.function import Step, slot_input
from onnx_cachefix.step.inputs import ADDED_INPUT, Input, Role
from onnx_cachefix.step.ops.attention import BIAS, COS, GQA, HEAD_SINK, QUERY_SEQLENS, SIN
from onnx_cachefix.step.ops.experts import (
    EXPERTS,
    PACKED_EXPERTS,
    TILE,
    Activation,
    Curve,
    Mixture,
    Pairing,
    Stack,
    pairs,
    weighted_sum,
)

ROUNDED = "holds quantised experts, which cannot be taken apart again"


def by_position(step: Step, length: int, *, is_masked: bool) -> Step:
    """Return the step with positions that are the same for all rows, unless its export had others. Rewires it."""
    given = slot_input(step.inputs)
    if not is_masked and (given.role is not Role.POSITIONS or given.rank == 1):
        return step
    slots = build.variable(dtype(given.value), [step.count], ADDED_INPUT if is_masked else given.name)
    build.replace(given.value, op("Expand", slots, dims(given.value)))
    dropped = step.with_roles([Role.SLOT_MASK]) if is_masked else []
    for mask in dropped:
        _undo_mask(mask.value, op("Expand", slots, [1, 1]), length, step)
    inputs = (Input(slots, Role.POSITIONS) if each is given else each for each in step.inputs if each not in dropped)
    return replace(step, inputs=tuple(inputs))


def _undo_mask(mask: ir.Value, slot: ir.Value, length: int, step: Step) -> None:
    """Replace what the conventions compute from a mask, for one token after others with no padding among them."""
    nodes, replacements = step.nodes(), {mask: build.literal(np.ones((1, length)), dtype(mask))}
    reading = readers(nodes)

    def after(values: Sequence[ir.Value], name: str) -> list[ir.Value]:
        """Return what that operator makes of `values`, as its first input."""
        return [n.outputs[0] for value in values for n in reading[value] if kind(n) == name and n.inputs[0] is value]

    # `RightPaddedCall` counts the mask's tokens, and takes the new ones off.
    filled = after([mask], "ReduceSum")
    replacements |= dict.fromkeys(filled, op("Add", slot, 1))
    replacements |= dict.fromkeys(after(after(filled, "Sub"), "Max"), slot)
    # `GrowingCall` takes them off the mask's length, and counts along it for each slot's position.
    replacements |= dict.fromkeys(after(after([mask], "Shape"), "Sub"), op("Reshape", slot, [1]))
    replacements |= dict.fromkeys(after([mask], "CumSum"), op("Add", op("Unsqueeze", np.arange(length), [0]), 1))
    for node in (node for node in nodes if kind(node) == "GatherND" and attribute(node, "batch_dims")):
        if behind(operand(node, 1), lambda node: node.inputs)[-1] is mask:  # the last token is the only one
            replacements[node.outputs[0]] = build.handle(operand(node, 0))
    for old, new in replacements.items():
        build.replace(old, new)


def _slot_grid(step: Step) -> ir.Value:
    """Return each token's slot, as int64 [rows or 1, tokens]."""
    given, count = slot_input(step.inputs), step.count
    grid = op("Cast", op("Reshape", given.value, [dims(given.value)[0] if given.rank == 2 else 1, -1]), to=INT64.value)
    return op("Add", grid, np.arange(count)) if given.role is Role.START else grid


def write_slots(buffer: ir.Value, new: ir.Value, step: Step) -> ir.Value:
    """Return the buffer with `new`, which is [rows, heads, tokens, dim], in the tokens' slots."""
    rows, heads, _, width = dims(buffer)
    places = op("Expand", op("Unsqueeze", _slot_grid(step), [1, 3]), [rows, heads, step.count, width])
    return op("ScatterElements", buffer, places, new, axis=2)


def take_rotary_rows(step: Step) -> None:
    """Give each GroupQueryAttention the angles of the call's own tokens, in place of tables for every slot."""

    @cache
    def rows_of(table: ir.Value) -> ir.Value:
        node, slots = table.producer(), _slot_grid(step)
        if node is not None and kind(node) == "ScatterND":
            return operand(node, 2)
        if node is not None and kind(node) == "Concat" and attribute(node, "axis") == 0:
            return rows_of(operand(node, 0))
        counts = [each.outputs[0] for each in upstream([table]) if kind(each) == "Range"]
        if not counts:
            return op("Gather", table, slots)
        return build.clone(upstream([table], counts), dict.fromkeys(counts, op("Reshape", slots, [-1])))[table]

    for node in (node for node in step.nodes() if kind(node) == GQA and attribute(node, "do_rotary")):
        for index in (COS, SIN):
            node.replace_input_with(index, rows_of(operand(node, index)))


def take_tabled_rows(step: Step) -> None:
    """Compute the angles of the call's own positions, where a pinned file reads them from a table that it computes."""
    for node in (node for node in step.nodes() if kind(node) == "Gather" and kind(operand(node, 0).producer())):
        table, positions = operands(node)
        if kind(behind(table, lambda each: kind(each) in RESHAPES)[-1].producer()) in WAVES and not leaves(table):
            nodes = upstream([table])
            own = {each.outputs[0]: op("Reshape", positions, [-1]) for each in nodes if kind(each) == "Range"}
            if len(own) == 1:
                rows = build.clone(upstream([table], own), own)[table]
                build.replace(node.outputs[0], op("Reshape", rows, op("Concat", op("Shape", positions), [-1], axis=0)))


class Speller:
    """Given a node whose inputs have their shapes, returns what takes the place of its first outputs, if anything."""

    def __init__(self, step: Step, length: int) -> None:
        self._step, self._length, self._op = step, length, Shapes(step.opsets).op
        self._rules: dict[str, Callable[[ir.Node], Sequence[ir.Value | None]]] = {
            GQA: self._attention,
            "Scan": self._scan,
            "Transpose": _keys_on_the_right,
            "SimplifiedLayerNormalization": lambda node: [_rms_norm(node, *operands(node))],
            f"{MICROSOFT}.SkipSimplifiedLayerNormalization": self._skip_norm,
            f"{MICROSOFT}.SkipLayerNormalization": self._skip_norm,
            f"{MICROSOFT}.RotaryEmbedding": self._own_rotation,
            f"{MICROSOFT}.CausalConvWithState": self._convolution,
            f"{MICROSOFT}.LinearAttention": self._linear_attention,
        }

    def __call__(self, node: ir.Node) -> Sequence[ir.Value | None]:
        return self._rules[kind(node)](node) if kind(node) in self._rules else ()

    def _attention(self, node: ir.Node) -> list[ir.Value]:
        rows, kv_heads, _, width = dims(operand(node, 3))
        heads, count, element = attribute(node, "num_heads"), self._step.count, dtype(operand(node, 0))
        if any(node.inputs[HEAD_SINK + 1 : QUERY_SEQLENS]) or attribute(node, "smooth_softmax", 0) > 0:
            raise Unsupported(node, "has inputs that this tool never writes")
        data = operands(node)[:3]
        if optional(node, 1) is None:
            sizes = [n * width for n in (heads, kv_heads, kv_heads)]
            parts = build.multi_op("Split", 3, operand(node, 0), sizes, axis=2)
            data = [build.typed(part, element, (rows, count, n)) for part, n in zip(parts, sizes, strict=True)]
        if attribute(node, "do_rotary"):
            angles, interleaved = (operand(node, COS), operand(node, SIN)), attribute(node, "rotary_interleaved")
            data[:2] = [self._rotated(x, angles, size(x) // (rows * count * width), interleaved) for x in data[:2]]
        query, *new = (op("Transpose", op("Reshape", x, [rows, count, -1, width]), perm=[0, 2, 1, 3]) for x in data)
        keys, values = (write_slots(operand(node, 3 + index), each, self._step) for index, each in enumerate(new))

        grouped = op("Reshape", query, [rows, kv_heads, -1, width])
        products = op("MatMul", grouped, op("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = op("Reshape", products, [rows, heads, count, self._length])
        scores = op("Mul", scores, build.number(attribute(node, "scale") or width**-0.5, element))
        if cap := attribute(node, "softcap"):
            scores = op("Mul", op("Tanh", op("Div", scores, build.number(cap, element))), build.number(cap, element))
        if (bias := optional(node, BIAS)) is not None:
            scores = op("Add", scores, bias)
        weights = self._softmax(op("Where", self._seen(node), scores, build.literal(-np.inf, element)), node)
        mixed = op("MatMul", op("Reshape", weights, [rows, kv_heads, -1, self._length]), values)
        by_token = op("Transpose", op("Reshape", mixed, [rows, heads, count, width]), perm=[0, 2, 1, 3])
        return [op("Reshape", by_token, [rows, count, -1]), keys, values]

    def _seen(self, node: ir.Node) -> ir.Value:
        own, every = op("Unsqueeze", _slot_grid(self._step), [1, 3]), build.literal(np.arange(self._length))
        seen, window = op("LessOrEqual", every, own), attribute(node, "local_window_size", -1)
        return op("And", seen, op("Greater", every, op("Sub", own, window))) if window > 0 else seen

    def _softmax(self, scores: ir.Value, node: ir.Node) -> ir.Value:
        if (sinks := optional(node, HEAD_SINK)) is None:
            return op("Softmax", scores, axis=-1)
        column = op("Expand", op("Reshape", sinks, [-1, 1, 1]), [self._step.rows, size(sinks), self._step.count, 1])
        return op("Slice", op("Softmax", op("Concat", scores, column, axis=-1), axis=-1), [0], [-1], [-1])

    def _rotated(self, x: ir.Value, angles: Sequence[ir.Value], heads: int, interleaved: int | None) -> ir.Value:
        count = self._step.count
        cos, sin = (
            build.reshape(each, (size(each) // (count * dims(each)[-1]), count, dims(each)[-1])) for each in angles
        )
        holder = op("Identity", op("RotaryEmbedding", x, cos, sin, num_heads=heads, interleaved=interleaved))
        expand_compounds(upstream([holder], (x, cos, sin)), self._step.opsets)
        return holder

    def _own_rotation(self, node: ir.Node) -> list[ir.Value]:
        """Our tables hold the call's own tokens. A stored table is read as in any export."""
        x, _, *angles = operands(node)
        if angles[0].const_value is not None:
            return []
        return [self._rotated(x, angles, attribute(node, "num_heads"), attribute(node, "interleaved"))]

    def _skip_norm(self, node: ir.Node) -> list[ir.Value | None]:
        is_rms = "Simplified" in node.op_type
        branch, bias = operand(node, 1), optional(node, 3 if is_rms else 4)
        total = self._op("Add", operand(node, 0), branch if bias is None else self._op("Add", branch, bias))
        if is_rms:
            normed = _rms_norm(node, total, operand(node, 2))
        else:
            normed = op("LayerNormalization", total, *node.inputs[2:4], epsilon=attribute(node, "epsilon"))
        return [normed, None, None, total]

    def _scan(self, node: ir.Node) -> list[ir.Value]:
        """For one token, the body runs once."""
        body, axes = attribute(node, "body"), attribute(node, "scan_input_axes", ())
        if self._step.count > 1 or set(axes) != {1}:
            raise Unsupported(node, "updates a state for several tokens at once")
        states = operands(node)[: len(body.inputs) - len(axes)]
        reads = (op("Squeeze", each, [1]) for each in node.inputs[len(states) :])
        copies = build.clone(list(body), dict(zip(body.inputs, (*states, *reads), strict=True)))
        results = [copies[value] for value in body.outputs]
        return [*results[: len(states)], *(op("Unsqueeze", each, [1]) for each in results[len(states) :])]

    def _convolution(self, node: ir.Node) -> list[ir.Value]:
        """Also gives the state its channels first again."""
        new, weight, past = _before_cast(operand(node, 0)), operand(node, 1), _before_cast(operand(node, 3))
        rows, length, channels = dims(past)
        past.shape = ir.Shape([rows, channels, length])
        window = self._op("Concat", past, self._op("Transpose", new, perm=[0, 2, 1]), axis=2)
        result = op("Conv", build.cast(window, dtype(weight)), weight, optional(node, 2), group=channels)
        return [op("Transpose", result, perm=[0, 2, 1]), op("Slice", window, [-length], [END], [2])]

    def _linear_attention(self, node: ir.Node) -> list[ir.Value]:
        state = operand(node, 3)
        (rows, heads, _, _), rule = dims(state), attribute(node, "update_rule")
        if self._step.count > 1:
            raise Unsupported(node, "updates a state for several tokens at once")

        def by_head(index: int, *shape: int) -> ir.Value:
            return op("Reshape", operand(node, index), [rows, heads, *shape])

        value = by_head(2, 1, -1)
        if "gated" in rule:
            state = op("Mul", state, op("Exp", by_head(4, -1, 1)))
        if "delta" in rule:
            value = op("Mul", by_head(5, 1, 1), op("Sub", value, op("MatMul", by_head(1, 1, -1), state)))
        state = op("Add", state, op("Mul", by_head(1, -1, 1), value))
        return [op("Reshape", op("MatMul", by_head(0, 1, -1), state), [rows, 1, -1]), state]


def _rms_norm(node: ir.Node, x: ir.Value, weight: ir.Value) -> ir.Value:
    return rms_norm(x, weight, attribute(node, "epsilon", 1e-5), dtype(weight))


def _keys_on_the_right(node: ir.Node) -> list[ir.Value]:
    """`(keys @ queries.T).T` as `queries @ keys.T`."""
    product, swap = operand(node, 0).producer(), [0, 1, 3, 2]
    inner = operand(product, 1).producer() if product and kind(product) == "MatMul" else None
    if not product or not inner or kind(inner) != "Transpose" or not permutation(node) == permutation(inner) == swap:
        return []
    return [op("MatMul", operand(inner, 0), op("Transpose", operand(product, 0), perm=swap))]


def _before_cast(value: ir.Value) -> ir.Value:
    return operand(node, 0) if (node := value.producer()) is not None and kind(node) == "Cast" else value


def spell_experts(step: Step) -> None:
    """Rewrite each mixture of experts as exporters spell it, in place."""
    for node in step.nodes():
        if kind(node) == PACKED_EXPERTS:
            raise Unsupported(node, ROUNDED)
        if kind(node) == EXPERTS:
            build.replace(node.outputs[0], _from_operator(node))
        loop = operand(node, 0).producer() if kind(node) == "Slice" else None
        if loop and kind(loop) == "Loop" and (body := attribute(loop, "body")).name == TILE:
            build.replace(node.outputs[0], _from_tiles(loop, body))


def _from_operator(node: ir.Node) -> ir.Value:
    form = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    known = "k activation_alpha activation_beta swiglu_limit"
    require_plain(node, range(6), known, use_sparse_mixer=0, swiglu_limit_after_activation=0, **form)
    for name in sorted(form.keys() - node.attributes.keys()):
        raise Unsupported(node, f"lacks {name}={form[name]}, without which this tool cannot spell it out")
    stacks = tuple(Stack(operand(node, index), optional(node, index + 1), is_flipped=True) for index in (2, 4))
    k, element, x = attribute(node, "k"), dtype(stacks[0].weights), operand(node, 0)
    logits, chosen = build.multi_op("TopK", 2, op("Cast", operand(node, 1), to=FLOAT.value), [k])
    activation = Activation(
        Curve.SWISH,
        Pairing.NEIGHBOURS,
        alpha=attribute(node, "activation_alpha", 1.0),
        beta=attribute(node, "activation_beta", 0.0),
        limit=attribute(node, "swiglu_limit"),
    )
    rows = op("Reshape", x, [-1, stacks[0].shape[1]])
    mixture = Mixture(rows, chosen, op("Softmax", logits), stacks, activation, k, element)
    return op("Reshape", op("Cast", mixture.by_gathering(), to=element.value), op("Shape", x))


def _from_tiles(loop: ir.Node, body: ir.Graph) -> ir.Value:
    """The body reads a tile's rows, computes one expert on them, and weighs the result."""
    if any(node.domain for node in body):
        raise Unsupported(loop, ROUNDED)
    inside = list(body)
    reading = next(node for node in inside if kind(node) == "GatherND" and operand(node, 0) not in body.inputs)
    adding = _producer(operand(_producer(body.outputs[1]), 2))
    weighing = _producer(operand(_producer(operand(adding, 1)), 1))
    # The last scatter before the Loop lays out each token's shares by expert.
    shares_by_tile = upstream([operand(weighing, 1)])
    laying = _producer(operand(next(node for node in reversed(shares_by_tile) if kind(node) == "GatherElements"), 0))
    chosen, shares = (operand(_producer(value), 0) for value in operands(laying)[1:])
    nodes = [node for node in upstream([operand(weighing, 0)], reading.outputs) if node in inside]
    stacks = {node: _stack(node) for node in nodes if kind(node) == "Gemm"}
    rows, numbers = pairs(operand(_producer(operand(reading, 0)), 0), chosen, next(iter(stacks.values())).shape[1])
    copies = {reading.outputs[0]: rows}
    for node in (node for node in nodes if not copies.keys().isdisjoint(operands(node))):
        if node in stacks:
            copies[node.outputs[0]] = stacks[node].gathered_product(copies[operand(node, 0)], numbers)
        else:
            copies = build.clone([node], copies)
    return weighted_sum(copies[operand(weighing, 0)], shares)


def _stack(gemm: ir.Node) -> Stack:
    weights, *bias = (operand(_producer(value), 0) for value in operands(gemm)[1:])
    return Stack(weights, next(iter(bias), None), bool(attribute(gemm, "transB")))


def _producer(value: ir.Value) -> ir.Node:
    if (node := value.producer()) is None:
        raise Unsupported(None, f"its experts read '{value.name}' in a way that this tool never writes")
    return node
