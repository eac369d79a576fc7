"""How each runtime feeds the vision-language models that it knows, by their `model_type`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnx_cachefix.analysis.program import Analysis
from onnx_cachefix.errors import UnfixableError, UsageError
from onnx_cachefix.frontends.embeddings import image_token
from onnx_cachefix.frontends.vision import Vision, is_grid
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.run.configuration import Configuration
from onnx_cachefix.step.function import Kind
from onnx_cachefix.step.inputs import Role

IDS, EMBEDS, PIXELS, FEATURES = "input_ids", "inputs_embeds", "pixel_values", "image_features"
ROTARY_PARTS = 3


@dataclass(frozen=True, kw_only=True)
class ImageForm:
    # What the axes of the pixels are.
    axes: tuple[str, ...] = ("images", "channels", "height", "width")
    # The names of the pixels' mask and of each image's size, if it feeds those.
    mask: str | None = None
    grid: str | None = None
    # Whether a token's position has a part for the time, the height and the width.
    has_parts: bool = False
    # Whether the features keep an axis for the images.
    by_image: bool = False
    # Whether it leaves it to the graph of embeddings to put the features among the tokens.
    merges_in_graph: bool = False
    # Whether it feeds states other than keys and values.
    takes_other_state: bool = False
    # Whether the model was trained with an image's tokens seeing each other, which no runtime's mask can say.
    sees_whole_image: bool = False
    # The id of the tokens that stand for features. The configuration gives it.
    token: int | None = None

    def names_for(self, vision: Vision) -> list[str | None]:
        """Return the runtime's name for each of the encoder's inputs, or None for one that it does not feed."""
        return [PIXELS, *(self.grid if is_grid(value) else self.mask for value in vision.model.inputs[1:])]


_TILES = ImageForm(axes=("rows", "images", "channels", "height", "width"), mask="pixel_attention_mask")
_PATCHES = ImageForm(axes=("patches", "numbers"), grid="image_grid_thw", has_parts=True)
TRANSFORMERS_JS_FORMS = {
    **dict.fromkeys(("idefics3", "smolvlm"), _TILES),
    **dict.fromkeys(("llava", "mistral3", "lighton_ocr"), ImageForm()),
    "gemma3": ImageForm(sees_whole_image=True),
    "lfm2_vl": ImageForm(
        axes=("images", "patches", "numbers"),
        mask="pixel_attention_mask",
        grid="spatial_shapes",
        takes_other_state=True,
    ),
    "qwen2_vl": replace(_PATCHES, grid="grid_thw"),
    "qwen2_5_vl": _PATCHES,
}
GENAI_FORMS = {
    "gemma3": ImageForm(by_image=True, merges_in_graph=True, sees_whole_image=True),
    "qwen2_5_vl": replace(_PATCHES, merges_in_graph=True),
}


def image_form(
    analysis: Analysis, forms: Mapping[str, ImageForm], config: Configuration, target: str | None
) -> ImageForm | None:
    """Return how the target's runtime feeds this model, or refuse. A file, or no configuration, gives None."""
    if not (forms and config.files and analysis.vision and analysis.embeddings):
        return None
    if (family := config.family) not in forms:
        known = f"the vision-language models that it is written for are {', '.join(forms)}"
        raise _refusal(target, f"{known}, and config.json says '{family}'", "Use another target")
    form = forms[family]
    if reason := _misfit(analysis, analysis.vision, form):
        raise _refusal(target, f"for '{family}' its runtime {reason}", "Export the model so, or use --target onnx")
    token, own = config.image_token, image_token(analysis.embeddings)
    if token is None and (own is None or not form.merges_in_graph):
        raise UsageError("config.json has no image_token_id. Give --config the folder or the id of the whole model.")
    if None not in (token, own) and token != own:
        raise UsageError(
            f"config.json says the id of an image's tokens is {token}, but '{analysis.embeddings.model.path}' has "
            f"{own}. Give --config the folder or the id of the model that was exported."
        )
    return replace(form, token=own if token is None else token)


def _misfit(analysis: Analysis, vision: Vision, form: ImageForm) -> str | None:
    step, names = analysis.source.step, form.names_for(vision)
    if len(shape := declared_shape(vision.pixels)) != len(form.axes):
        return f"feeds pixels as [{', '.join(form.axes)}], and '{vision.pixels.name}' has {len(shape)} axes"
    for index, name in enumerate(names):
        if name is None or name in names[:index]:
            return f"feeds nothing like the vision encoder's '{vision.model.inputs[index].name}'"
    parts = step.with_roles([Role.ROTARY_POSITIONS])
    if form.has_parts and [each.shape[0] for each in parts] != [ROTARY_PARTS]:
        return (
            f"gives each position in {ROTARY_PARTS} parts, and the decoder has no input of the shape [3, rows, tokens]"
        )
    if parts and not form.has_parts:
        return f"gives each token one position, and '{parts[0].name}' takes it in parts"
    if step.states_of(Kind.HISTORY, Kind.RECURRENT) and not form.takes_other_state:
        return "keeps only keys and values between calls, and this model has other state"
    return None


def _refusal(target: str | None, reason: str, advice: str) -> UnfixableError:
    return UnfixableError(f"--target {target} cannot be written: {reason}. {advice}.")
