"""A vision encoder: the graph that makes embeddings of images. It has no state, so it is only run, never analysed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UsageError
from onnx_cachefix.frontends.embeddings import embedding_width, read_feeder
from onnx_cachefix.frontends.source import Source
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import FLOATS, INDEX_TYPES, Array
from onnx_cachefix.graph.values import declared_shape, sizes_of

# Where an image's size is free, these sides are tried: in pixels, and in patches.
PIXEL_SIDES = (224, 256, 336, 384, 448, 512, 768, 896, 1024, 64, 56, 32, 28, 16, 8)
PATCH_SIDES = (16, 24, 32, 8, 4, 2)
# A sample is noise at each of these scales, in pixels, since a picture has both areas and edges.
GRAINS = (1, 4, 16, 64)
SPREAD = 0.25


@dataclass(frozen=True, eq=False)
class Vision:
    """Its model takes pixels, and then perhaps their mask and each image's size. Its one output is the features.

    Pixels are images, [..., channels, height, width], or with fewer than four axes patches, [..., patches, numbers].
    """

    model: Model
    # A height and a width at which it runs, in pixels or in patches.
    size: tuple[int, int] = (0, 0)
    # What it made of a sample, as [tokens, width].
    example: Array | None = None

    @property
    def pixels(self) -> ir.Value:
        return self.model.inputs[0]

    @property
    def features(self) -> ir.Value:
        return self.model.outputs[0]

    @property
    def takes_patches(self) -> bool:
        return len(declared_shape(self.pixels)) < 4

    def sample(self, seed: int) -> list[Array]:
        """Return inputs for one random image, or for as many as it must take. No pixel is padding."""
        free = (math.prod(self.size), 1) if self.takes_patches else self.size
        shape = _filled(self.pixels, free)
        pixels = _picture(shape, np.random.default_rng(seed))
        others = []
        for value in self.model.inputs[1:]:
            if is_grid(value):
                sizes = _filled(value, ())
                others.append(np.broadcast_to([1, *self.size][-sizes[-1] :], sizes))
            else:
                others.append(np.ones(_filled(value, shape[-2:-1] if self.takes_patches else shape[-2:])))
        return [pixels, *others]

    def widened(self, outputs: Sequence[ir.Value] = ()) -> Region:
        return Region(self.model.inputs, outputs or self.model.outputs, self.model.opsets, whole_model=True)


def is_grid(value: ir.Value) -> bool:
    """Return whether an input has each image's height and width, perhaps after its number of frames."""
    shape = declared_shape(value)
    return value.dtype in INDEX_TYPES and len(shape) <= 2 and shape[-1:] in ([2], [3])


def _filled(value: ir.Value, last: Sequence[int]) -> list[int]:
    """Return the value's shape, with `last` for the free axes at its end and 1 for the others."""
    sizes = sizes_of(value) or []
    spare = ([1] * len(sizes) + list(last))[len(last) :]
    return [size or other for size, other in zip(sizes, spare, strict=True)]


def _picture(shape: Sequence[int], rng: np.random.Generator) -> Array:
    *leading, height, width = shape
    total = np.zeros(shape, np.float32)
    for grain in GRAINS:
        coarse = rng.standard_normal((*leading, height // grain + 1, width // grain + 1), np.float32)
        total += coarse.repeat(grain, -2).repeat(grain, -1)[..., :height, :width]
    return SPREAD * total


def paired_vision(path: Path, source: Source) -> Vision:
    """Return the graph at `path` with a size at which it runs, unless it makes no features that the source takes."""
    width, vision = embedding_width(source, "--vision"), read_vision(path, None)
    vision, outputs = _first_run(vision)
    for value, array in zip(vision.model.outputs, outputs, strict=True):
        if array.ndim > 1 and array.shape[-1] == width:
            found = read_vision(path, value.name)
            leading = list(value.shape or [None] * array.ndim)[:-1]
            found.features.shape = ir.Shape([*leading, width])
            return replace(found, size=vision.size, example=array.reshape(-1, width))
    raise UsageError(
        f"'{path}' makes features of the shape {list(outputs[0].shape)}, and the decoder takes a width of {width}. "
        "Give --vision the export of this model's own vision encoder, with its projection."
    )


def read_vision(path: Path, features: str | None) -> Vision:
    """Return an export with its pixels first, and with the output of that name or else with all that are floats."""
    model = read_feeder(path)
    outputs = [value for value in model.outputs if value.dtype in FLOATS and features in (None, value.name)]
    model = replace(model, outputs=tuple(outputs))
    used = model.used_values()
    inputs = [value for value in model.inputs if value in used]
    inputs.sort(key=lambda value: (value.dtype in FLOATS, len(declared_shape(value))), reverse=True)
    if not (outputs and inputs and inputs[0].dtype in FLOATS and len(declared_shape(inputs[0])) > 1):
        names = ", ".join(map(repr, model.input_names)) or "nothing"
        raise UsageError(
            f"'{path}' is no vision encoder: it takes {names}. One takes pixels as floats, and perhaps their mask or "
            "each image's size, and returns features."
        )
    return Vision(replace(model, inputs=tuple(inputs)))


def _first_run(vision: Vision) -> tuple[Vision, list[Array]]:
    region, errors = vision.widened(), []
    for sized in (replace(vision, size=size) for size in _sizes(vision)):
        try:
            return sized, region(*sized.sample(seed=0))
        except EvaluationError as error:
            errors.append(error)
    raise UsageError(
        f"The vision encoder '{vision.model.path}' does not run on any image that was tried: {errors[0]}. "
        "Export it for images of one size."
    ) from errors[0]


def _sizes(vision: Vision) -> Iterator[tuple[int, int]]:
    """Yield the heights and widths that its declared shape allows, the likeliest first."""
    before_last, last = (sizes_of(vision.pixels) or [])[-2:]
    if not vision.takes_patches:
        yield from dict.fromkeys((before_last or side, last or side) for side in PIXEL_SIDES)
    elif before_last is None:
        yield from ((side, side) for side in PATCH_SIDES)
    else:
        heights = (height for height in range(math.isqrt(before_last), 0, -1) if before_last % height == 0)
        yield from ((height, before_last // height) for height in heights)
