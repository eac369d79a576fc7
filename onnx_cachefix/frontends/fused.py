"""Show the front ends a fused export in plain operators, and give their witnesses the operators that it really has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.frontends.paired.spell import spell_experts
from onnx_cachefix.frontends.roles import data_inputs, fits
from onnx_cachefix.frontends.source import Hints, Source
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.inference import Inference
from onnx_cachefix.graph.nodes import Unsupported, attribute, kind, operand, operands, optional, upstream
from onnx_cachefix.graph.paths import behind, reached
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.values import constant, declared_shape, dtype
from onnx_cachefix.operators.fused import GROUPED, PASTS, SPELLINGS, count, head_width, length
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import Input, Role
from onnx_cachefix.step.stepper import Stepper
from onnx_cachefix.step.uses import Uses

UNFUSED = "Export the model again without that fusion"


@dataclass(frozen=True)
class Expansion:
    """Two models with one interface."""

    fused: Model
    plain: Model

    @classmethod
    def of(cls, model: Model, hints: Hints) -> "Expansion":
        try:
            fused = _without_padding(_copy(model), hints)
            _size_pasts(fused)
            _keep_every_slot(fused)
            return cls(fused, _copy(_spelled(_copy(fused))))  # in a copy, no replaced node still reads a past
        except (InvalidNode, Unsupported) as problem:
            raise refusal(str(problem), UNFUSED) from problem

    def witnessed(self, source: Source) -> Source:
        """Return a source that was read from `plain`, with witnesses that run `fused` if this machine can."""
        steppers = {each.stepper: self._with_fused(each.stepper) for each in source.witnesses if each.stepper}
        if problem := next(filter(None, map(_failure, steppers.values())), None):
            return replace(source, expanded_because=problem)
        witnesses = (replace(each, stepper=each.stepper and steppers[each.stepper]) for each in source.witnesses)
        return replace(source, witnesses=tuple(witnesses))

    def _with_fused(self, stepper: Stepper) -> Stepper | None:
        """Return the stepper with the fused nodes between its inputs and its outputs, if it has them all."""
        step = stepper.step.copy()
        given = {each.name: each for each in (*(each.value for each in step.inputs), *(s.past for s in step.states))}
        if stepper.first or not given.keys() >= set(self.fused.input_names):
            return None
        copies = build.clone(upstream(self.fused.outputs), {value: given[value.name] for value in self.fused.inputs})
        results = {value.name: copies[value] for value in self.fused.outputs}
        ends = [node.outputs[0] for node in step.nodes() if node.outputs[0].name in results]
        for value in ends:
            build.replace(value, results[value.name])
        return replace(stepper, step=step.on({value: results[value.name] for value in ends})) if ends else None


def _failure(stepper: Stepper | None) -> str | None:
    """Return why the stepper cannot make a first call, if it cannot."""
    if stepper is None:
        return "it cannot be stepped as it is"
    step = stepper.step
    inputs = [*step.inputs, *(Input(state.past, Role.UNUSED) for state in step.states)]
    shapes = (stepper.shape_in(each, range(1)) if stepper.shape_in else each.shape for each in inputs)
    try:
        step.whole(step.outputs)(*(np.ones([dim if isinstance(dim, int) else 1 for dim in each]) for each in shapes))
    except EvaluationError as error:
        return f"onnxruntime cannot run it as it is on a CPU: {error}"
    return None


def _copy(model: Model) -> Model:
    step = Step.without_roles(model).copy()
    return replace(model, inputs=tuple(each.value for each in step.inputs), outputs=step.outputs)


def _spelled(model: Model) -> Model:
    """Return the model, edited."""
    spell_experts(Step.without_roles(model))
    typed, nodes = Inference(model.opsets), upstream(model.outputs)
    live = {value for node in nodes for value in operands(node)}
    for node in (node for node in nodes if kind(node) in SPELLINGS):
        spelled = dict(zip(node.outputs, SPELLINGS[kind(node)](node, typed), strict=False))
        for old in (old for old in node.outputs if spelled and old in live):
            if (new := spelled.get(old)) is None:
                raise Unsupported(node, f"gives '{old.name}', which this tool cannot spell out")
            if old.shape and old.dtype:
                new.type, new.shape = old.type, old.shape
            new.name = new.name or (None if old.name in model.output_names else old.name)
            build.replace(old, new)
    return model


def _grouped(model: Model) -> list[ir.Node]:
    return [node for node in upstream(model.outputs) if kind(node) == GROUPED]


def _size_pasts(model: Model) -> None:
    """Declare the heads of each past and present of a GroupQueryAttention, which a file may leave as symbols."""
    typed = Inference(model.opsets)
    for node in _grouped(model):
        presents = (value for value in model.outputs if _source(value) in node.outputs[1:3])
        for value in (*filter(None, node.inputs[3:5]), *node.outputs[1:3], *presents):
            if len(shape := declared_shape(value)) == 4:
                value.shape = ir.Shape([shape[0], attribute(node, "kv_num_heads"), shape[2], head_width(node, typed)])


def _keep_every_slot(model: Model) -> None:
    """Let each past grow that is kept at its window's size. The window hides what the operator would evict."""
    for node in _grouped(model):
        if attribute(node, "sliding_window_cache") == 1 and attribute(node, "local_window_size", -1) > 0:
            del node.attributes["sliding_window_cache"]


def _source(value: ir.Value) -> ir.Value:
    return behind(value, lambda node: kind(node) in ("Identity", "Cast"))[-1]


def _without_padding(model: Model, hints: Hints) -> Model:
    """Return the model, edited, for rows with no padding: GroupQueryAttention only counts a mask's ones.

    Such a mask says how full the past is, and so do the positions beside it. Both now follow from the shapes.
    """
    uses, layers = Uses(model.inputs, model.outputs), _grouped(model)
    lengths = [operand(node, index) for node in layers for index in (5, 6)]
    masks = {_source(operand(node, 0)) for node in upstream(lengths) if _sums_rows(node)} & set(model.inputs)
    if masks:
        pasts = {_source(past) for node in upstream(model.outputs) for past in node.inputs[3:5] if past is not None}
        others = [value for value in model.inputs if value not in masks and (value not in pasts or _is_ids(value))]
        roles = {value.name: hints.roles[value.name] for value in others if value.name and value.name in hints.roles}
        tokens = data_inputs(Uses(others, model.outputs[:1]), roles)[0]
        unnamed = (value for value in others if value is not tokens and value.name not in roles)
        rotary = [value for value in unnamed if _is_ids(value) and _only_rotates(value, uses)]
        positions = rotary if len(rotary) == 1 else []
        _count_from_shapes(uses.nodes, tokens, optional(layers[0], 3), list(masks), positions)
        model = replace(model, inputs=tuple(value for value in model.inputs if value not in {*masks, *positions}))
    uses = Uses(model.inputs, model.outputs)
    for node in layers:
        for value in uses.sources(operand(node, 5)) | uses.sources(operand(node, 6)):
            raise Unsupported(node, f"takes its lengths from '{value.name}', and not from a mask or from its past")
        if (past := optional(node, 3)) is not None and not uses.sources(past):
            raise Unsupported(node, "has a constant for its past")
    return model


def _is_ids(value: ir.Value) -> bool:
    return fits(value, Role.ROW_POSITIONS)


def _only_rotates(value: ir.Value, uses: Uses) -> bool:
    """Whether an input gives angles to attention alone. Other numbers, such as times, may be embedded by angles too."""
    outside = reached(uses.nodes, [value], lambda node: kind(node) not in (*PASTS, "Shape", "Size"))
    return uses.gives_angles(value) and uses.outputs[0] not in outside


def _sums_rows(node: ir.Node) -> bool:
    axes = constant(optional(node, 1)) if kind(node) == "ReduceSum" else None
    return axes is not None and axes.tolist() in ([1], [-1]) and fits(_source(operand(node, 0)), Role.SLOT_MASK)


def _count_from_shapes(
    nodes: Sequence[ir.Node],
    tokens: ir.Value,
    past: ir.Value | None,
    masks: Sequence[ir.Value],
    positions: Sequence[ir.Value],
) -> None:
    rows, before = length(tokens, 0), build.literal([0]) if past is None else length(past, 2)
    total = op("Add", before, length(tokens, 1))
    for node in (node for node in nodes if _sums_rows(node) and _source(operand(node, 0)) in masks):
        summed = operand(node, 0)
        element = attribute(cast, "to") if (cast := summed.producer()) and kind(cast) == "Cast" else dtype(summed).value
        shape = op("Concat", rows, [1], axis=0) if attribute(node, "keepdims", 1) else rows
        build.replace(node.outputs[0], op("Expand", op("Cast", total, to=element), shape))
    for mask in masks:
        build.replace(mask, op("Expand", build.literal(1, dtype(mask)), op("Concat", rows, total, axis=0)))
    for value in positions:
        own = build.cast(count(before, total), dtype(value))
        build.replace(value, op("Expand", own, op("Shape", tokens, end=2)))
