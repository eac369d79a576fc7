"""What the lowerings of one file share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import onnx_ir as ir

from onnx_cachefix.analysis.program import Program
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import operands, read_by, upstream
from onnx_cachefix.graph.paths import leaves
from onnx_cachefix.graph.tensors import BFLOAT16, FLOAT
from onnx_cachefix.graph.values import dims, dtype
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.operators.mapper import Mapped, Mapper, Rule
from onnx_cachefix.run.ports import Port
from onnx_cachefix.step.function import Dependence, Step
from onnx_cachefix.step.inputs import CONTEXT, CONTEXT_ROLES, Input, Role
from onnx_cachefix.step.ops.attention import Attention, CrossAttend
from onnx_cachefix.step.ops.experts import WrittenExperts
from onnx_cachefix.step.ops.op import Op, op_of, placed
from onnx_cachefix.step.ops.recurrence import Stateful
from onnx_cachefix.step.vmap import vmap
from onnx_cachefix.targets.conventions.call import Call, started_afresh, swap_tokens_and_heads
from onnx_cachefix.targets.conventions.declare import extent
from onnx_cachefix.targets.lowering.masks import Mask, input_mask

# Writes one node's Op for all rows and tokens, and defines its outputs in the mapper.
Lowering = Callable[["Emitter", Mapper, ir.Node, Any], None]
Lowerings = Mapping[type[Op], Lowering]


@dataclass(frozen=True)
class ContextPart:
    """The work that the context alone decides, for a file of its own."""

    inputs: Sequence[Input]
    # Each declared output, with the value that computes it.
    results: Mapping[ir.Value, ir.Value]
    # The same as inputs of the main graph.
    handed_on: Sequence[ir.Value]


class Context:
    """What cross-attention reads. `lower` is the rule for the Ops in the work on the context."""

    def __init__(self, step: Step, call: Call, lower: Rule) -> None:
        self._step, self._call, self._lower, self._layers = step, call, lower, list(placed(step, CrossAttend))
        # Each value that the context alone decides and the tokens' work reads, with how it would be declared.
        self._shared: dict[ir.Value, ir.Value] = {}
        self._biases: dict[str, ir.Value] = {}

    def keys_and_values(self, node: ir.Node, record: Attention) -> list[ir.Value]:
        """Each is [rows, kv_heads, context, dim]."""
        number, found = self._layers.index(node), []
        widths = {"key": record.key_dim, "value": record.value_dim}
        for one, (kind, width) in zip(operands(node)[1:], widths.items(), strict=True):
            by_head = swap_tokens_and_heads(self._mapper.view(one, (record.kv_heads, width)))
            shape = [self._call.sizes.batch, record.kv_heads, CONTEXT, width]
            self._shared[by_head] = build.variable(dtype(one), shape, f"context_{kind}_{number}")
            found.append(build.typed(by_head, dtype(one), None))
        return found

    def mask(self, record: Attention) -> Mask | None:
        names = record.visibility.masks
        return Mask(build.typed(reduce(partial(op, "Add"), map(self._bias, names)), FLOAT, None)) if names else None

    def _bias(self, name: str) -> ir.Value:
        if name not in self._biases:
            bias = self._biases[name] = build.typed(input_mask(self._call.input_named(name)), FLOAT, None)
            self._shared[bias] = build.variable(FLOAT, [self._call.sizes.batch, 1, 1, CONTEXT], f"context_bias_{name}")
        return self._biases[name]

    @cached_property
    def _mapper(self) -> Mapper:
        """The work on the context, mapped over its elements as the rest is over tokens."""
        step, axes = self._step, self._call.axes
        sides = tuple(value for node in self._layers for value in operands(node)[1:])
        attended = {
            each.value: Mapped(given.value, dims(each.value)[2:], per_row=True)
            for each in step.with_roles([Role.CONTEXT])
            if CONTEXT in (given := self._call.input_named(each.name)).shape
        }
        first = next(iter(attended.values())).value
        rows, length = extent(self._call.sizes.batch, first, 0), extent(CONTEXT, first, 1)
        elements = replace(axes, rows=rows, count=length, inputs={**axes.inputs, **attended})
        return vmap(replace(step, outputs=sides), elements, self._lower)

    def split(self, mapper: Mapper) -> ContextPart | None:
        """Cut the context's work out of the mapped graph, in place. Returns it, unless there is none."""
        inputs = self._call.interface.with_roles(CONTEXT_ROLES)
        shared = {**self._shared, **self._other_shared(mapper, {each.value for each in inputs})}
        if not shared:
            return None
        nodes = upstream(shared)
        twins = {value: build.twin(value) for node in nodes for value in operands(node) if value.producer() is None}
        copies = build.clone(nodes, twins)
        for value, declared in shared.items():
            build.replace(value, declared)
        own = [replace(each, value=twins[each.value]) for each in inputs if each.value in twins]
        results = {build.twin(declared): copies[value] for value, declared in shared.items()}
        return ContextPart(own, results, list(shared.values()))

    def _other_shared(self, mapper: Mapper, inputs: set[ir.Value]) -> dict[ir.Value, ir.Value]:
        """The results of work on a context that is not attended to, such as a speaker's embedding."""
        dependence = Dependence.of(self._step)
        shared: dict[ir.Value, ir.Value] = {}
        meeting = (node for node in self._step.nodes() if node.outputs[0] in dependence.token)
        for one in (value for value in read_by(meeting) if value in dependence.context):
            found = mapper.mapped.get(one)
            if found is None or found.stored is None or not found.per_row or before_views(one).producer() is None:
                continue
            if leaves(found.value) <= inputs:
                shape = [self._call.sizes.batch, 1, *found.stored]
                shared[found.value] = build.variable(dtype(one), shape, f"context_{len(shared)}")
        return shared


class Emitter:
    def __init__(self, program: Program, call: Call, lowerings: Lowerings, opset: int) -> None:
        self.program, self.call, self.opset, self._lowerings = program, call, opset, lowerings
        self.context = Context(program.step, call, self.lower)
        self.has_bfloat16 = has_bfloat16(program.step)
        # Each state's next value.
        self.presents: dict[Port, ir.Value] = {port: port.past for port in call.spare_ports}
        # The oldest onnxruntime that runs each thing written, beyond its opset.
        self.needs: set[str] = set()
        self.warnings: list[str] = []
        self.mixtures: list[WrittenExperts] = []

    def lower(self, mapper: Mapper, node: ir.Node) -> None:
        if (lowering := self._lowerings.get(type(held := op_of(node) or Op()))) is None:
            raise UnfixableError(f"The target has no lowering for {node.op_type}. Use another --target.")
        lowering(self, mapper, node, held)

    def within_table(self, slots: ir.Value) -> ir.Value:
        """Return slots at which to read the source's own table of positions. One that no token uses may lie past it."""
        return slots if (limit := self.program.limit) is None else op("Min", slots, limit.count - 1)

    def fresh_state(self, node: ir.Node, held: Stateful) -> tuple[Port, ir.Value]:
        """The node's port, and what it holds before this call's first token: at position 0, its initial value."""
        (port,) = self.call.ports_of(node, held)
        past = started_afresh(port.past, self.call.slots.value, held.state.initial)
        return port, build.typed(past, held.state.dtype, None)


def has_bfloat16(step: Step) -> bool:
    return any(value.dtype == BFLOAT16 for node in step.nodes() for value in node.outputs)
