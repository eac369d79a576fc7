"""Bring along the two graphs that feed a decoder of embeddings, in the form that the target's runtime wants."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.analysis.program import Analysis
from onnx_cachefix.frontends.embeddings import FEATURE_AXES, image_token
from onnx_cachefix.frontends.vision import Vision, is_grid
from onnx_cachefix.graph import build
from onnx_cachefix.graph.assemble import assemble
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.digest import model_digest
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import FLOAT, INT64
from onnx_cachefix.graph.values import declared_shape, dtype
from onnx_cachefix.options import Options
from onnx_cachefix.run.bundle import Bundle, Member
from onnx_cachefix.run.embeddings import Embeddings
from onnx_cachefix.run.purposes import EMBEDDINGS, VISION, Purpose
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import BATCH, SEQUENCE
from onnx_cachefix.targets.image_forms import EMBEDS, FEATURES, IDS, PIXELS, ImageForm
from onnx_cachefix.targets.members import member_step
from onnx_cachefix.targets.opset import ir_version_of
from onnx_cachefix.weights.calibrate import calibrate_on
from onnx_cachefix.weights.encoder_precision import Float32Needs, float32_needs_on
from onnx_cachefix.weights.quantise import Calibration

CALIBRATION_IMAGES = 4
CAUSAL_IMAGES = (
    "in this runtime each token of an image sees only those before it, and the model was trained to see the whole "
    "image: its answers can differ from PyTorch's with token_type_ids"
)


def with_feeders(fixed: Bundle, analysis: Analysis, form: ImageForm | None, options: Options) -> Bundle:
    """Return the model with its embeddings and its vision encoder. Without a `form`, they keep their own names."""
    if analysis.embeddings is not None:
        fixed = _with_embeddings(fixed, analysis.embeddings, form, options)
    return fixed if analysis.vision is None else _with_vision(fixed, analysis.vision, form, options)


def _with_embeddings(fixed: Bundle, source: Embeddings, form: ImageForm | None, options: Options) -> Bundle:
    text = replace(source.model, inputs=(source.ids,), outputs=(source.of_text,))
    step, warnings = member_step(
        EMBEDDINGS, text, options, lambda _: Float32Needs(set(), []), lambda: Calibration({}), source.vocabulary
    )
    element, width = dtype(fixed.tokens), fixed.token_shape[0]
    ids = build.variable(INT64 if form else dtype(source.ids), [BATCH, SEQUENCE], IDS if form else source.ids.name)
    inputs, embeds, looked_up = [ids], op("Cast", step.outputs[0], to=element.value), ids
    if form and form.merges_in_graph:
        # Features by image have that axis only if the prompt has an image.
        inputs.append(build.variable(element, None if form.by_image else [FEATURE_AXES[1], width], FEATURES))
    elif form is None and source.features is not None:
        inputs.append(build.variable(element, declared_shape(source.features) or None, source.features.name))
    if inputs[1:]:
        token = form.token if form else image_token(source)
        assert token is not None
        is_image = op("Equal", ids, build.literal(token, dtype(ids)))
        embeds = _merged(embeds, is_image, op("Reshape", inputs[1], [-1, width]))
        if token >= source.vocabulary:
            looked_up = op("Where", is_image, build.literal(0, dtype(ids)), ids)
    build.replace(step.arguments[0], build.cast(looked_up, dtype(source.ids)))
    declared = build.variable(element, [BATCH, SEQUENCE, width], EMBEDS if form else source.model.outputs[0].name)
    return _with(fixed, EMBEDDINGS, source.model, step, inputs, {declared: embeds}, warnings)


def _merged(embeds: ir.Value, is_image: ir.Value, features: ir.Value) -> ir.Value:
    """Return the embeddings with `features` at the image's tokens. It fails unless there are none, or one for each."""
    places = op("NonZero", op("And", is_image, op("Greater", op("Size", features), 0)))
    return op("ScatterND", embeds, op("Transpose", places, perm=[1, 0]), features)


def _with_vision(fixed: Bundle, source: Vision, form: ImageForm | None, options: Options) -> Bundle:
    step, warnings = member_step(
        VISION,
        source.model,
        options,
        lambda model: float32_needs_on(model, source.sample(seed=0)),
        lambda: calibrate_on(source.model, map(source.sample, range(CALIBRATION_IMAGES))),
    )
    element, width = dtype(fixed.tokens), fixed.token_shape[0]
    features = op("Cast", step.outputs[0], to=element.value)
    if form is None:
        declared = build.variable(element, None, source.features.name)
        declared.shape = source.features.shape
        return _with(fixed, VISION, source.model, step, step.arguments, {declared: features}, warnings)
    inputs = list(map(_as_fed, step.arguments, form.names_for(source)))
    images = [op("Gather", op("Shape", inputs[0]), [0])] * form.by_image
    features = op("Reshape", features, op("Concat", *images, [-1, width], axis=0))
    declared = build.variable(element, [*FEATURE_AXES[not form.by_image :], width], FEATURES)
    sizes = zip(form.axes, declared_shape(source.pixels), strict=True)
    warnings += [
        f"the vision encoder was exported for a fixed number of {axis}, {size}, and takes no other"
        for axis, size in sizes
        if axis in ("rows", "images", form.axes[0]) and isinstance(size, int)
    ]
    warnings += [CAUSAL_IMAGES] * form.sees_whole_image
    return _with(fixed, VISION, source.model, step, inputs, {declared: features}, warnings)


def _as_fed(own: ir.Value, name: str | None) -> ir.Value:
    """Return the input that stands for `own`, in the type that a runtime feeds."""
    # The mask of an image is boolean, and that of a list of patches is a number.
    is_boolean = not is_grid(own) and len(declared_shape(own)) > 2
    fed = build.variable(FLOAT if name == PIXELS else ir.DataType.BOOL if is_boolean else INT64, None, name)
    fed.shape = own.shape
    build.replace(own, build.cast(fed, dtype(own)))
    return fed


def _with(
    fixed: Bundle,
    purpose: Purpose,
    source: Model,
    step: Step,
    inputs: Sequence[ir.Value],
    results: Mapping[ir.Value, ir.Value],
    warnings: Sequence[str],
) -> Bundle:
    digest, opsets = model_digest(source), dict(step.opsets)
    version = source.ir_version if opsets[""] == source.opsets[""] else ir_version_of(opsets[""])
    model = replace(source, inputs=tuple(inputs), outputs=assemble(inputs, results), opsets=opsets, ir_version=version)
    fixed = fixed.with_metadata(replace(fixed.metadata, warnings=(*fixed.metadata.warnings, *warnings)))
    return fixed.with_member(Member(purpose, model), digest)
