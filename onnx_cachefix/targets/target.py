"""All that tells one target from another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx_cachefix.analysis.program import Program
from onnx_cachefix.options import Options
from onnx_cachefix.run.configuration import Configuration
from onnx_cachefix.step.function import Step
from onnx_cachefix.targets.conventions.call import Call
from onnx_cachefix.targets.conventions.declare import Sizes
from onnx_cachefix.targets.image_forms import ImageForm
from onnx_cachefix.targets.lowering.emitter import Lowerings
from onnx_cachefix.targets.packager import Packager

# Rewrites the program's step in place, and returns the program.
Pass = Callable[[Program, Options], Program]
Convention = Callable[[Program, Sizes, Options, Configuration], Call]


@dataclass(frozen=True)
class Obstacle:
    """Why a target's runtime cannot run a program."""

    reason: str
    # The flag with which it could, if one is known.
    cured_by: str | None = None


@dataclass(frozen=True)
class EncoderForm:
    """What a runtime calls an encoder's inputs and its states."""

    features: str
    states: str
    tokens: str = "input_ids"
    mask: str = "attention_mask"
    # Whether the encoder also computes cross-attention's keys and values.
    holds_context: bool = False


@dataclass(frozen=True, kw_only=True)
class Target:
    passes: Sequence[Pass]
    convention: Convention
    lowerings: Lowerings
    packager: type[Packager] = Packager
    obstacle: Callable[[Program], Obstacle | None] = lambda _: None
    # What its runtime calls an encoder's values, if it has names for them.
    encoder: EncoderForm | None = None
    # How its runtime feeds each type of vision-language model, by the type's name.
    image_forms: Mapping[str, ImageForm] = field(default_factory=dict)
    # Whether a step gains by `LLM_OPSET`.
    wants_llm_opset: Callable[[Step], bool] = lambda _: False
    needs_free_sizes: bool = False
    # The options that it sets itself, and those that it refuses, each with the end of the sentence that says so.
    implies: Mapping[str, Any] = field(default_factory=dict)
    refuses: Mapping[str, str] = field(default_factory=dict)
