"""What the user asked for."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from onnx_cachefix.errors import UsageError

Choice = TypeVar("Choice", bound=StrEnum)


class Target(StrEnum):
    ONNX = "onnx"
    ONNXRUNTIME = "onnxruntime"
    GENAI = "genai"
    OPTIMUM = "optimum"
    TRANSFORMERS_JS = "transformers-js"

    @property
    def is_folder(self) -> bool:
        return self not in (Target.ONNX, Target.ONNXRUNTIME)

    @property
    def is_fused(self) -> bool:
        return self in (Target.ONNXRUNTIME, Target.GENAI)

    @property
    def grows_cache(self) -> bool:
        return self in (Target.OPTIMUM, Target.TRANSFORMERS_JS)


class Provider(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"
    WEBGPU = "webgpu"


class Precision(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"


class Quantization(StrEnum):
    INT4 = "int4"
    INT8 = "int8"

    @property
    def bits(self) -> int:
        return int(self.removeprefix("int"))


def choose(choices: type[Choice], given: str, what: str) -> Choice:
    try:
        return choices(given)
    except ValueError:
        raise UsageError(f"'{given}' is no {what}. Use one of: {', '.join(choices)}.") from None


@dataclass(frozen=True)
class Options:
    target: Target = Target.ONNX
    batch_size: int | None = None
    sequence_length: int | None = None
    cache_length: int | None = None
    strict: bool = False
    last_token_logits: bool = False
    per_row_positions: bool = False
    dtype: Precision | None = None
    quantize: Quantization | None = None
    tie_weights: bool = False
    window_caches: bool = False
    split_context: bool = False

    def __post_init__(self) -> None:
        for name, size in self.pins.items():
            if size is not None and not (isinstance(size, int) and 0 < size < 2**31):
                raise UsageError(f"{flag(name)} must be a whole number from 1 to {2**31 - 1}, not {size!r}.")
            if size is not None and self.target.is_folder:
                raise UsageError(f"{flag(name)} cannot go with --target {self.target}: that runtime chooses the sizes.")
        if self.sequence_length and self.cache_length and self.sequence_length > self.cache_length:
            raise UsageError("--sequence-length cannot exceed --cache-length: each token of a call needs a slot.")
        if self.per_row_positions and self.target.is_folder:
            raise UsageError(
                f"--per-row-positions cannot go with --target {self.target}: "
                "that interface has no cache_position, and its position_ids are per row already."
            )
        if self.split_context and self.target.is_folder:
            raise UsageError(f"--split-context cannot go with --target {self.target}, whose runtime feeds no context.")
        if self.window_caches and not self.target.is_fused:
            raise UsageError(f"--window-caches cannot go with --target {self.target}. Use onnxruntime or genai.")
        if self.window_caches and self.sequence_length not in (None, 1):
            raise UsageError(
                "--window-caches cannot go with a --sequence-length above 1: "
                "the padding of a call would push tokens out of the window."
            )

    @property
    def keeps_weights(self) -> bool:
        """Whether each weight matrix stays where it is and as it lies."""
        return self.target is Target.ONNX and self.quantize is None and not self.tie_weights

    @property
    def pins(self) -> dict[str, int | None]:
        return {
            "batch_size": self.batch_size,
            "sequence_length": self.sequence_length,
            "cache_length": self.cache_length,
        }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
