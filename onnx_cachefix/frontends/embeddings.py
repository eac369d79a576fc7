"""Pair a graph of token embeddings with the source that takes them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UsageError, refusal
from onnx_cachefix.frontends.source import Source
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.read import Model, read
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import FLOATS, INDEX_TYPES, Array
from onnx_cachefix.graph.values import declared_shape, dims
from onnx_cachefix.run.embeddings import Embeddings
from onnx_cachefix.step.inputs import BATCH, DATA_ROLES, SEQUENCE, Role

# The axes of features before their width. The first may be missing.
FEATURE_AXES = ("images", "image_tokens")
TRIAL_SHAPE = (3, 7)
ADVICE = "Export the model's table of token embeddings alone, with free rows and tokens"


def embedding_width(source: Source, flag: str) -> int:
    """Return the width of the embeddings that are all of the source's data, or refuse the flag."""
    data = source.step.with_roles(DATA_ROLES)
    if [each.role for each in data] != [Role.EMBEDS] or data[0].rank != 3 or data[0].name in source.layouts:
        names = " and ".join(f"'{each.name}' as {each.role}" for each in data)
        raise UsageError(
            f"{flag} is for a decoder whose only data are embeddings of the shape [rows, tokens, width], and "
            f"'{source.model.path}' takes {names}. Drop the flag, or name that file in place of its folder."
        )
    return dims(data[0].value)[2]


def read_feeder(path: Path) -> Model:
    """Return an export with its defaults as constants, and without the inputs that it never reads."""
    model = read(path)
    model = model.with_constants(model.defaults)
    used = model.used_values()
    return replace(model, inputs=tuple(value for value in model.inputs if value in used), defaults={}, metadata={})


def paired_embeddings(path: Path, source: Source) -> Embeddings:
    """Return the graph at `path` for any rows and tokens, if it looks up each token alone in a table that fits."""
    width, embeddings = embedding_width(source, "--embeddings"), read_embeddings(path)
    ids = text_ids(embeddings, np.random.default_rng(0).integers(embeddings.vocabulary, size=TRIAL_SHAPE))
    try:
        look_up = embeddings.look_up()
        together, apart = look_up(ids), np.stack([look_up(each) for each in ids.reshape(-1, 1, 1)])
    except EvaluationError as error:
        raise UsageError(f"'{path}' does not run on any number of tokens: {error}. {ADVICE}.") from error
    if together.shape != (*ids.shape, width):
        raise UsageError(
            f"'{path}' makes {list(together.shape[2:])} numbers of a token, and the decoder takes [{width}]. "
            "Give --embeddings the export of this model's own."
        )
    # A decoder without a head returns states as wide as its embeddings.
    if embeddings.vocabulary < source.vocabulary != width:
        raise UsageError(
            f"'{path}' has embeddings for {embeddings.vocabulary} token ids, and the decoder has logits for "
            f"{source.vocabulary}. Give --embeddings the export of this model's own."
        )
    if not _agree(apart.reshape(together.shape), together):
        raise refusal(f"In '{path}' a token's embedding depends on its place, which no runtime tells it", ADVICE)
    if embeddings.features is not None and image_token(embeddings) is None:
        raise refusal(
            f"'{path}' does more with '{embeddings.features.name}' than put them in the place of one id's tokens",
            ADVICE,
        )
    return embeddings


def text_ids(embeddings: Embeddings, ids: Array) -> Array:
    """Return `ids` with another in the place of each that may stand for an image."""
    special = embeddings.compared_ids if embeddings.features else []
    return np.where(np.isin(ids, special), min(set(range(len(special) + 1)).difference(special)), ids)


def image_token(embeddings: Embeddings) -> int | None:
    """Return the id whose tokens the graph replaces with its features, in their order, if that is all it does."""
    return next(_image_tokens(embeddings), None) if embeddings.features else None


def _image_tokens(embeddings: Embeddings) -> Iterator[int]:
    rng = np.random.default_rng(1)
    ids = text_ids(embeddings, rng.integers(embeddings.vocabulary, size=TRIAL_SHAPE))
    wanted, is_image = embeddings.look_up()(ids), rng.random(TRIAL_SHAPE) < 0.5
    # Whole numbers pass through any float type as they are.
    wanted[is_image] = features = rng.integers(-8, 8, wanted[is_image].shape)
    whole = Region(embeddings.model.inputs, embeddings.model.outputs, embeddings.model.opsets, whole_model=True)
    for token in embeddings.compared_ids:
        try:
            if _agree(whole(*embeddings.inputs_for(np.where(is_image, token, ids), features))[0], wanted):
                yield token
        except EvaluationError:
            continue


def _agree(found: Array, wanted: Array) -> bool:
    return found.shape == wanted.shape and np.allclose(found, wanted, 0, 1e-5 * np.nanstd(wanted), equal_nan=True)


def read_embeddings(path: Path) -> Embeddings:
    """Return an export with its ids first, and with free sizes."""
    model = read_feeder(path)
    inputs = sorted(model.inputs, key=lambda value: value.dtype in FLOATS)
    kinds = [(value.dtype in INDEX_TYPES, value.dtype in FLOATS, len(declared_shape(value))) for value in inputs]
    embeddings = Embeddings(replace(model, inputs=tuple(inputs)))
    takes_ids = kinds[:1] == [(True, False, 2)] and kinds[1:] in ([], *([(False, True, rank)] for rank in (0, 2, 3)))
    if not (takes_ids and len(model.outputs) == 1 and model.outputs[0].dtype in FLOATS and embeddings.vocabulary):
        taken, given = (", ".join(map(repr, side)) or "nothing" for side in (model.input_names, model.output_names))
        raise UsageError(
            f"'{path}' is no graph of token embeddings: it takes {taken} and returns {given}. Such a graph looks up "
            "token ids in a table, may take the features of images too, and has one output."
        )
    _free_sizes(embeddings)
    return embeddings


def _free_sizes(embeddings: Embeddings) -> None:
    """An export of a lookup often has its example's sizes, on which none of its nodes depends."""
    varying = reached(upstream(embeddings.model.outputs), embeddings.model.inputs)
    for value in varying.difference(embeddings.model.inputs):
        value.shape = None
    embeddings.ids.shape = ir.Shape([BATCH, SEQUENCE])
    if (features := embeddings.features) is not None and features.shape:
        features.shape = ir.Shape([*FEATURE_AXES[1 - len(declared_shape(features)) :], declared_shape(features)[-1]])
