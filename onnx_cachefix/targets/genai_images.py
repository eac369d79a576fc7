"""What onnxruntime-genai needs to know of a vision-language model, and of how its images are prepared."""

from collections.abc import Mapping
from typing import Any

from onnx_cachefix.errors import UsageError
from onnx_cachefix.run.configuration import IMAGE_TOKEN_SETTINGS, Configuration, dump
from onnx_cachefix.run.purposes import EMBEDDINGS, VISION, FolderNames

# The runtime's own name for this file is that of another of transformers'.
IMAGE_CONFIG, USUAL_IMAGE_CONFIG = "image_processor_config.json", "processor_config.json"
GRID_SETTINGS = ("spatial_merge_size", "tokens_per_second", "patch_size")
# What the runtime calls each of Pillow's ways to resample.
INTERPOLATIONS = {0: "NEAREST", 1: "LANCZOS", 2: "LINEAR", 3: "CUBIC"}


def vision_language_settings(
    config: Configuration, names: FolderNames, decoder: Mapping[str, Any], width: int
) -> dict[str, Any]:
    """Return what differs from a decoder's `model` section. The graphs' inputs and outputs have its default names."""
    settings, vision = {}, {"filename": names.names[VISION], "config_filename": IMAGE_CONFIG}
    if config.family == "qwen2_5_vl":  # the runtime works out each token's place in its image
        stated = config.model | config.section("config.json", "vision_config")
        if missing := [name for name in (*IMAGE_TOKEN_SETTINGS, GRID_SETTINGS[0]) if stated.get(name) is None]:
            raise UsageError(f"config.json has no {missing[0]}. Give --config the folder or the id of the whole model.")
        settings = {name: stated[name] for name in IMAGE_TOKEN_SETTINGS}
        vision |= {name: stated[name] for name in GRID_SETTINGS if name in stated}
    return settings | {
        "type": config.family,
        "decoder": {**decoder, "hidden_size": width},
        "embedding": {"filename": names.names[EMBEDDINGS]},
        "vision": vision,
    }


def image_steps(config: Configuration) -> bytes | None:
    """Return the steps from an image's file to the encoder's pixels, unless the configuration does not give them."""
    if "transforms" in config.section(USUAL_IMAGE_CONFIG, "processor"):
        return config.files[USUAL_IMAGE_CONFIG]
    if not (given := config.parse("preprocessor_config.json")):
        return None
    try:
        steps = (_patch_steps if config.family == "qwen2_5_vl" else _square_steps)(given)
    except (KeyError, TypeError) as error:
        raise UsageError(
            f"preprocessor_config.json does not give {error} as the runtime needs it. Copy it from the model again."
        ) from error
    transforms = [{"operation": {"name": name, "type": name, "attrs": attrs}} for name, attrs in steps.items()]
    return dump({"processor": {"name": "image_processor", "transforms": transforms}})


def _square_steps(given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    size = {name: given["size"][name] for name in ("height", "width")}
    return _scaled(given, size, resample=2) | {"Permute3D": {"dims": [2, 0, 1]}}


def _patch_steps(given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    patches = {name: given[name] for name in ("patch_size", "merge_size")}
    limits = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    size = {name: given.get(name) or given["size"][other] for name, other in limits.items()}
    steps = _scaled(given, {"smart_resize": 1, "height": 1, "width": 1, **size, **patches}, resample=3)
    return steps | {"PatchImage": {**patches, "temporal_patch_size": given["temporal_patch_size"]}}


def _scaled(given: Mapping[str, Any], size: Mapping[str, Any], resample: int) -> dict[str, dict[str, Any]]:
    rescales, normalises = given.get("do_rescale", True), given.get("do_normalize", True)
    mean, spread = (given["image_mean"], given["image_std"]) if normalises else ([0.0] * 3, [1.0] * 3)
    return {
        "DecodeImage": {"color_space": "RGB"},
        "Resize": {**size, "interpolation": INTERPOLATIONS[given.get("resample", resample)], "keep_aspect_ratio": 0},
        "Rescale": {"rescale_factor": given.get("rescale_factor", 1 / 255) if rescales else 1.0},
        "Normalize": {"mean": mean, "std": spread},
    }
