"""How runtimes call the decoder of an encoder-decoder: with no mask and no positions, since the past is all tokens."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from onnx_cachefix.analysis.program import Program
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import operands
from onnx_cachefix.graph.tensors import END, INT64
from onnx_cachefix.graph.values import declared_shape, dtype
from onnx_cachefix.operators.mapper import Mapped, shape_tensor
from onnx_cachefix.run.ports import Padding, Port
from onnx_cachefix.step.inputs import CONTEXT, Input, Role
from onnx_cachefix.step.ops.attention import CrossAttend
from onnx_cachefix.step.ops.op import PortKind, StateSpec, placed
from onnx_cachefix.targets.conventions.call import Call, count_to, swap_tokens_and_heads
from onnx_cachefix.targets.conventions.declare import Sizes, extent, freed_inputs

STATES, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
PAST, TOTAL = "past_sequence_length", "total_sequence_length"


class EncodedCall(Call):
    """The caches grow, and the length of the first says where a call's tokens lie."""

    padding = Padding.NONE

    def __init__(self, program: Program, sizes: Sizes) -> None:
        step, self._first_past = program.step, ir.Value()
        tokens = build.variable(INT64, [sizes.batch, sizes.sequence], "input_ids")
        (context,) = (each for each in freed_inputs(program, sizes) if each.role is Role.CONTEXT)
        self._context_name, self._states = context.name, Input(context.value, Role.CONTEXT)
        context.value.name = STATES
        inputs = [Input(tokens, Role.TOKENS), self._states]
        if any(layer.record.visibility.masks for layer in placed(step, CrossAttend).values()):
            inputs.append(Input(build.variable(INT64, [sizes.batch, CONTEXT], ENCODER_MASK), Role.CONTEXT_MASK))
        self._past_length, count = op("Shape", self._first_past, start=2, end=3), extent(sizes.sequence, tokens, 1)
        self._slots = build.typed(op("Unsqueeze", op("Add", self._past_length, count_to(count)), [0]), INT64, None)
        mapped = {
            step.tokens: Mapped(build.cast(tokens, dtype(step.tokens)), (), per_row=True),
            step.position: Mapped(build.cast(self._slots, dtype(step.position)), (), per_row=False),
        }
        super().__init__(program, sizes, inputs, mapped)

    def input_named(self, name: str) -> Input:
        return self._states if name == self._context_name else super().input_named(name)

    def port(self, spec: StateSpec, number: int) -> Port:
        past = self._first_past if (spec.kind, number) == (PortKind.KEYS, 0) else ir.Value()
        return self._growing(spec, f"{number}.decoder", past, (PAST, TOTAL))

    def _growing(self, spec: StateSpec, layer: str, past: ir.Value, lengths: Sequence[str]) -> Port:
        before, after = ([self.sizes.batch, spec.shape[0], length, spec.shape[1]] for length in lengths)
        past.name = f"past_key_values.{layer}.{spec.kind}"
        present = build.variable(spec.dtype, after, f"present.{layer}.{spec.kind}")
        return Port(spec.kind, build.typed(past, spec.dtype, before), present, in_place=False)

    @cached_property
    def cache_length(self) -> ir.Value:
        return op("Add", self._past_length, shape_tensor(self.axes.count))

    @property
    def slots(self) -> Mapped:
        return Mapped(self._slots, (), per_row=False)

    def write(self, past: ir.Value, new: ir.Value, heads: int, width: int) -> ir.Value:
        return op("Concat", self.shaped(past, heads, width), swap_tokens_and_heads(new), axis=2)

    def shaped(self, past: ir.Value, heads: int, width: int) -> ir.Value:
        """Return a past in its true shape. The first is empty, and a runtime may have guessed its other sizes."""
        return op("Reshape", past, shape_tensor(self.axes.rows, heads, 0, width))


class KeptContextCall(EncodedCall):
    """The runtime keeps the keys and values that the first call makes of the context, and feeds them to the others.

    A call works on the elements of the context that its past lacks: all of them at first, and then none. So the graph
    needs no branch, and copies nothing.
    """

    def __init__(self, program: Program, sizes: Sizes) -> None:
        super().__init__(program, sizes)
        self.context_ports = {
            node: [self._growing(spec, f"{number}.encoder", ir.Value(), ("kept", "new")) for spec in _kept(node, layer)]
            for number, (node, layer) in enumerate(placed(program.step, CrossAttend).items())
        }
        ports = tuple(port for pair in self.context_ports.values() for port in pair)
        self.interface = replace(self.interface, context_ports=ports)
        for port in self.interface.all_ports:
            port.past.shape = ir.Shape([sizes.batch, "kv_heads", declared_shape(port.past)[2], "head_dim"])
        unseen = op("Slice", self._states.value, op("Shape", ports[0].past, start=2, end=3), [END], [1])
        self._states = Input(build.typed(unseen, dtype(self._states.value), self._states.shape), Role.CONTEXT)


def _kept(node: ir.Node, layer: CrossAttend) -> list[StateSpec]:
    record, (_, keys, values) = layer.record, operands(node)
    return [
        StateSpec(PortKind.KEYS, dtype(keys), (record.kv_heads, record.key_dim)),
        StateSpec(PortKind.VALUES, dtype(values), (record.kv_heads, record.value_dim)),
    ]
