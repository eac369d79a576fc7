"""What the user asked for."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from onnx_cachefix.errors import UsageError

Chosen = TypeVar("Chosen", bound=str)
PathLike = str | os.PathLike[str]
Names = str | Sequence[str]
# How many inputs of a quantised matrix can share a scale. The first is the default.
BLOCK_SIZES = (32, 64, 128)
# The rules and the lowerings are written for this opset and later ones.
BASE_OPSET = 18
PINS = ("batch_size", "sequence_length", "cache_length")


class Provider(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"
    WEBGPU = "webgpu"
    QNN = "qnn"


class Precision(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"


class Quantization(StrEnum):
    INT4 = "int4"
    INT8 = "int8"
    # Weights and activations in 8 bits, for CPUs.
    W8A8 = "w8a8"

    @property
    def bits(self) -> int:
        return 4 if self is Quantization.INT4 else 8


def choose(choices: Iterable[Chosen], given: str, what: str) -> Chosen:
    if (found := next((each for each in choices if each == given), None)) is None:
        raise UsageError(f"'{given}' is no {what}. Use one of: {', '.join(choices)}.")
    return found


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """How to read a source. Each is the command's flag, as a keyword."""

    # By name, or written as on the command line: NAME=ROLE.
    role: Mapping[str, str] | Names = ()
    assume_constant: Names = ()
    encoder: PathLike | None = None
    embeddings: PathLike | None = None
    vision: PathLike | None = None


@dataclass(frozen=True, kw_only=True)
class InspectOptions(SourceOptions):
    target: str | None = None


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(SourceOptions):
    provider: str = "auto"
    device: int | None = None
    reference: PathLike | None = None
    # Declares that the export shows all of the model's state, where nothing else can.
    assume_complete: bool = False


@dataclass(frozen=True, kw_only=True)
class Options(VerifyOptions):
    verify: bool = True
    batch_size: int | None = None
    sequence_length: int | None = None
    cache_length: int | None = None
    # How many tokens a second graph takes, beside the one that then takes one.
    prefill_length: int | None = None
    strict: bool = False
    opset: int | None = None
    # By default "onnx", or the source's own if this tool wrote it.
    target: str | None = None
    config: PathLike | None = None
    last_token_logits: bool = False
    per_row_positions: bool = False
    dtype: str | None = None
    quantize: str | None = None
    block_size: int | None = None
    tie_weights: bool = False
    window_caches: bool = False
    split_context: bool = False

    def __post_init__(self) -> None:
        _ = self.precision, self.quantization  # each refuses a name that it does not know
        for name in (*PINS, "prefill_length"):
            size = getattr(self, name)
            if size is not None and not (isinstance(size, int) and 0 < size < 2**31):
                raise UsageError(f"{flag(name)} must be a whole number from 1 to {2**31 - 1}, not {size!r}.")
        if self.sequence_length and self.cache_length and self.sequence_length > self.cache_length:
            raise UsageError("--sequence-length cannot exceed --cache-length: each token of a call needs a slot.")
        self._check_pair()
        if self.opset is not None and not (isinstance(self.opset, int) and BASE_OPSET <= self.opset < 2**31):
            raise UsageError(f"--opset must be a whole number from {BASE_OPSET}, not {self.opset!r}.")
        if self.window_caches and self.sequence_length not in (None, 1):
            raise UsageError(
                "--window-caches cannot go with a --sequence-length above 1: "
                "the padding of a call would push tokens out of the window."
            )
        if self.block_size is not None:
            if not isinstance(self.block_size, int) or self.block_size not in BLOCK_SIZES:
                sizes = ", ".join(map(str, BLOCK_SIZES))
                raise UsageError(f"--block-size must be one of {sizes}, not {self.block_size!r}.")
            if self.quantize is None:
                raise UsageError("--block-size sets the blocks of --quantize. Add that flag, or drop this one.")
        self._check_integers()
        if self.reference is not None and not self.verify:
            raise UsageError("--reference is a part of verification, so it cannot go with --no-verify.")

    def _check_integers(self) -> None:
        if self.quantization is not Quantization.W8A8:
            return
        if self.provider not in (Provider.AUTO, Provider.CPU) and self.provider in list(Provider):
            raise UsageError(f"--quantize w8a8 is for CPUs, and cannot go with --provider {self.provider}. Use int8.")
        if self.precision is Precision.FLOAT16:
            raise UsageError("--quantize w8a8 cannot go with --dtype float16: its products give float32. Use int8.")
        if self.block_size is not None:
            raise UsageError("--quantize w8a8 cannot go with --block-size: it has one scale for each output.")

    def _check_pair(self) -> None:
        if self.prefill_length is None:
            return
        if self.batch_size is None or self.cache_length is None:
            raise UsageError("--prefill-length needs --batch-size and --cache-length: a static pair has no free size.")
        if not 1 < self.prefill_length <= self.cache_length:
            raise UsageError(f"--prefill-length must be from 2 to the --cache-length, not {self.prefill_length}.")
        if self.sequence_length not in (None, 1):
            raise UsageError("--prefill-length cannot go with a --sequence-length above 1: OUT then takes one token.")
        if self.split_context:
            raise UsageError("--prefill-length cannot go with --split-context: a static pair is two graphs.")

    @property
    def precision(self) -> Precision | None:
        return None if self.dtype is None else choose(Precision, self.dtype, "type to convert to")

    @property
    def quantization(self) -> Quantization | None:
        return None if self.quantize is None else choose(Quantization, self.quantize, "type to quantise to")

    @property
    def keeps_weights(self) -> bool:
        """Whether each weight matrix stays where it is and as it lies."""
        return self.quantize is None and not self.tie_weights

    @property
    def pins(self) -> dict[str, int | None]:
        """The sizes of OUT, which in a pair takes one token."""
        return {name: getattr(self, name) for name in PINS} | ({"sequence_length": 1} if self.prefill_length else {})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
