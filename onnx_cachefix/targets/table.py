"""The targets, by name."""

from dataclasses import replace
from pathlib import Path

from onnx_cachefix.analysis.program import Analysis, Program
from onnx_cachefix.errors import UnfixableError, UsageError
from onnx_cachefix.options import PINS, Options, choose, flag
from onnx_cachefix.run.configuration import Configuration
from onnx_cachefix.run.contents import has_configuration
from onnx_cachefix.step.ops.attention import CrossAttend
from onnx_cachefix.targets.conventions.call import Call
from onnx_cachefix.targets.conventions.declare import Sizes
from onnx_cachefix.targets.conventions.encoded import STATES, EncodedCall, KeptContextCall
from onnx_cachefix.targets.conventions.masked import ConvLayersCall, PairedStatesCall
from onnx_cachefix.targets.conventions.positions import PositionCall
from onnx_cachefix.targets.genai import GenaiPackager, genai_obstacle, keep_one_window
from onnx_cachefix.targets.image_forms import GENAI_FORMS, TRANSFORMERS_JS_FORMS
from onnx_cachefix.targets.lowering.attention import attend_to_kept_context
from onnx_cachefix.targets.lowering.microsoft import FUSED, needs_norm_operator
from onnx_cachefix.targets.lowering.standard import STANDARD, llm_opset_pays
from onnx_cachefix.targets.opset import require_known
from onnx_cachefix.targets.optimum import OptimumPackager, optimum_convention, optimum_obstacle
from onnx_cachefix.targets.passes import COMMON_PASSES, fuse, pack_for_float16, shorten_windows
from onnx_cachefix.targets.static import tabulate_angles
from onnx_cachefix.targets.target import EncoderForm, Target
from onnx_cachefix.targets.text_only import as_text_only, mask_as_the_encoder, require_one_cache_type
from onnx_cachefix.targets.transformers_js import TransformersJsPackager, transformers_js_obstacle

UNFUSED_REFUSALS = {"window_caches": ". Use onnxruntime or genai"}
FILE_REFUSALS = {"config": ", which writes no configuration"}
FOLDER_REFUSALS = {
    **dict.fromkeys(("prefill_length", *PINS), ": that runtime chooses the sizes"),
    "per_row_positions": ": that interface has no cache_position, and its position_ids are per row already",
    "split_context": ", which does the work on a context once in any case",
}
TIED = {"tie_weights": True}


def _by_position(program: Program, sizes: Sizes, options: Options, _: Configuration) -> Call:
    return PositionCall(program, sizes, per_row=options.per_row_positions)


_GROWING = Target(
    passes=(as_text_only, mask_as_the_encoder, *COMMON_PASSES, require_one_cache_type),
    convention=lambda program, sizes, *_: (KeptContextCall if program.attended else ConvLayersCall)(program, sizes),
    lowerings={**STANDARD, CrossAttend: attend_to_kept_context},
    encoder=EncoderForm(features="input_features", states="last_hidden_state"),
    needs_free_sizes=True,
    implies=TIED,
    refuses=FOLDER_REFUSALS | UNFUSED_REFUSALS,
)
TARGETS = {
    "onnx": Target(
        passes=(*COMMON_PASSES, pack_for_float16, tabulate_angles),
        convention=_by_position,
        lowerings=STANDARD,
        wants_llm_opset=llm_opset_pays,
        refuses=FILE_REFUSALS | UNFUSED_REFUSALS,
    ),
    "onnxruntime": Target(
        passes=(*COMMON_PASSES, fuse, shorten_windows),
        convention=_by_position,
        lowerings=FUSED,
        wants_llm_opset=needs_norm_operator,
        implies=TIED,
        refuses=FILE_REFUSALS,
    ),
    "genai": replace(
        _GROWING,
        passes=(*_GROWING.passes, fuse, shorten_windows, keep_one_window),
        convention=lambda program, sizes, *_: (EncodedCall if program.attended else PairedStatesCall)(program, sizes),
        encoder=EncoderForm(features="audio_features", states=STATES, holds_context=True),
        image_forms=GENAI_FORMS,
        obstacle=genai_obstacle,
        lowerings=FUSED,
        packager=GenaiPackager,
        wants_llm_opset=needs_norm_operator,
        refuses=FOLDER_REFUSALS,
    ),
    "optimum": replace(_GROWING, convention=optimum_convention, packager=OptimumPackager, obstacle=optimum_obstacle),
    "transformers-js": replace(
        _GROWING, image_forms=TRANSFORMERS_JS_FORMS, packager=TransformersJsPackager, obstacle=transformers_js_obstacle
    ),
}


def choose_target(options: Options, home: Path | None = None) -> tuple[Target, Options]:
    """Return the target that the options name, and the options with those that it and the source's folder imply."""
    options = replace(options, target=choose(TARGETS, "onnx" if options.target is None else options.target, "target"))
    target = TARGETS[str(options.target)]
    if target.packager.is_folder and options.config is None and home and has_configuration(home):
        options = replace(options, config=home)
    require_known(options.opset)
    for name, ending in target.refuses.items():
        if getattr(options, name) not in (None, False):
            raise UsageError(f"{flag(name)} cannot go with --target {options.target}{ending}.")
    return target, replace(options, **target.implies)


def require_runnable(analysis: Analysis, options: Options) -> None:
    """Refuse a program that the target's runtime cannot run, and name the targets that can."""
    if not isinstance(analysis, Program) or (obstacle := TARGETS[str(options.target)].obstacle(analysis)) is None:
        return
    obstacles = {name: target.obstacle(analysis) for name, target in TARGETS.items()}
    *others, last = (name for name, found in obstacles.items() if found is None)
    advice = [f"{', '.join(others)} or {last}"]
    cures = {name: found.cured_by for name, found in obstacles.items() if found and found.cured_by}
    for cure in dict.fromkeys(cures.values()):
        advice.append(f"with {cure} {' or '.join(name for name in cures if cures[name] == cure)}")
    raise UnfixableError(
        f"--target {options.target} cannot be written: {obstacle.reason}. Use --target {', or '.join(advice)}."
    )
