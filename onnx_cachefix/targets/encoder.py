"""Bring an encoder along with a fixed model, under the names that the target's runtime wants."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnx_cachefix.frontends.encoder import require_length
from onnx_cachefix.graph import build
from onnx_cachefix.graph.assemble import assemble
from onnx_cachefix.graph.digest import model_digest
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.tensors import FLOAT, FLOATS, HALF, INT64
from onnx_cachefix.graph.values import declared_shape, dtype
from onnx_cachefix.options import Options
from onnx_cachefix.run.bundle import Bundle, Member
from onnx_cachefix.run.encoder import Encoder
from onnx_cachefix.run.purposes import CONTEXT_WORK, ENCODER
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import BATCH, CONTEXT
from onnx_cachefix.targets.members import member_step
from onnx_cachefix.targets.opset import ir_version_of
from onnx_cachefix.targets.target import EncoderForm, Target
from onnx_cachefix.weights.calibrate import calibrate_encoder
from onnx_cachefix.weights.encoder_precision import float32_needs

STATES_MASK = "states_mask"


def encoder_step(encoder: Encoder, options: Options) -> tuple[Step, list[str]]:
    """Return a copy of the encoder's nodes, with its weights as the options ask, and warnings."""
    model, calibration = replace(encoder.model, outputs=tuple(encoder.results)), partial(calibrate_encoder, encoder)
    return member_step(
        ENCODER, model, options, lambda copy: float32_needs(Encoder(copy)), calibration, encoder.vocabulary
    )


def with_encoder(fixed: Bundle, source: Encoder | None, target: Target, options: Options) -> Bundle:
    """Return the model with the encoder to write beside it. That keeps its own names, unless the target has any."""
    if source is None:
        return fixed
    context = source.context_among(fixed.inputs)
    assert context is not None
    require_length(source, context.name, context.shape)
    (step, warnings), form = encoder_step(source, options), target.encoder
    names = (form.tokens if source.takes_tokens else form.features, form.mask) if form else (None, None)
    symbols = (BATCH, CONTEXT) if source.takes_tokens else (BATCH,)
    inputs = [_declared(value, name, symbols) for value, name in zip(step.arguments, names, strict=False)]
    shape = declared_shape(source.states)
    if form and form.holds_context:
        shape = [BATCH, CONTEXT, context.shape[2]]
    elif form:  # optimum allocates the states, and finds their sizes among the inputs' by name
        shape = [*declared_shape(inputs[0])[: len(symbols)], *shape[len(symbols) : 2], context.shape[2]]
    states = build.cast(step.outputs[0], dtype(context.value))
    results = {build.variable(dtype(context.value), shape, form.states if form else source.states.name): states}
    results |= {build.variable(ir.DataType.BOOL, shape[:2], STATES_MASK): shown for shown in step.outputs[1:]}
    metadata, opsets, version = fixed.metadata, dict(step.opsets), source.model.ir_version
    if options.opset is not None:
        version = ir_version_of(options.opset)
    if form and form.holds_context and (first := fixed.graph_for(CONTEXT_WORK)):
        copies = build.clone(upstream(first.outputs), {first.inputs[0]: states})
        results |= {build.twin(value): copies[value] for value in first.outputs}
        opsets[""], version = max(opsets[""], first.opsets[""]), max(version, first.ir_version)
        metadata = replace(metadata, context=ENCODER.name)
    if form:
        pinned = {"rows": source.pinned(0), "tokens": source.takes_tokens and source.pinned(1)}
        warnings += [
            f"the encoder was exported for a fixed number of {what}, {size}, and takes no other"
            for what, size in pinned.items()
            if size
        ]
    digest, outputs = model_digest(replace(source.model, outputs=(source.states,))), assemble(inputs, results)
    encoder = replace(source.model, inputs=tuple(inputs), outputs=outputs, opsets=opsets, ir_version=version)
    fixed = fixed.with_metadata(replace(metadata, warnings=(*metadata.warnings, *warnings)))
    return fixed.with_member(Member(ENCODER, encoder), digest)


def _declared(own: ir.Value, name: str | None, symbols: Sequence[str]) -> ir.Value:
    """The input that stands for `own`. A runtime feeds int64 or float32. `symbols` name its first axes, if free."""
    if name is None:
        return own
    element = (
        INT64 if name == EncoderForm.mask or own.dtype not in FLOATS else FLOAT if own.dtype in HALF else dtype(own)
    )
    declared, sizes = build.variable(element, None, name), list(own.shape or ())
    named = [size if isinstance(size, int) else symbol for size, symbol in zip(sizes, symbols, strict=False)]
    declared.shape = ir.Shape([*named, *sizes[len(named) :]])
    build.replace(own, build.cast(declared, dtype(own)))
    return declared
