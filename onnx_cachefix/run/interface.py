"""Read from a fixed file how to call it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.errors import UsageError
from onnx_cachefix.files.read import Model, read
from onnx_cachefix.graph.nodes import attribute, upstream
from onnx_cachefix.metadata import Metadata
from onnx_cachefix.options import Target
from onnx_cachefix.step.source import tokens_first

FOLDER_MODELS = ("model.onnx", "onnx/model.onnx")


class NotFixed(UsageError):
    """The file lacks the interface of a fixed model."""


@dataclass(frozen=True)
class Interface:
    model: Model
    metadata: Metadata
    tokens: ir.Value
    position: ir.Value
    mask: ir.Value | None
    # Inputs that nothing reads, kept from the source.
    unused: tuple[ir.Value, ...]
    # Each cache input with its present output.
    caches: tuple[tuple[ir.Value, ir.Value], ...]
    # The logits, and the source's other outputs.
    results: tuple[ir.Value, ...]

    @property
    def grows(self) -> bool:
        return self.mask is not None and self.metadata.target != Target.GENAI

    @property
    def per_row(self) -> bool:
        return len(self.position.shape or ()) == 2

    @property
    def batch_size(self) -> int | None:
        return _pinned(self.tokens, 0)

    @property
    def sequence_length(self) -> int | None:
        return _pinned(self.tokens, 1)

    @property
    def cache_length(self) -> int | None:
        lengths = (_pinned(past, 2) for past, _ in self.caches if past not in self.windows)
        return min(filter(None, lengths), default=None)

    @cached_property
    def windows(self) -> Mapping[ir.Value, int]:
        return windows_in(upstream(self.model.outputs))

    @property
    def precision(self) -> ir.DataType:
        """The narrowest float type among the caches and the logits."""
        types = {value.dtype for value in (self.results[0], *(past for past, _ in self.caches))}
        return next((each for each in (ir.DataType.BFLOAT16, ir.DataType.FLOAT16) if each in types), ir.DataType.FLOAT)


def windows_in(nodes: Iterable[ir.Node]) -> dict[ir.Value, int]:
    """Return the length of each cache input that holds only its layer's window, the oldest position first."""
    evicting = (node for node in nodes if attribute(node, "sliding_window_cache"))
    return {past: attribute(node, "local_window_size") for node in evicting for past in node.inputs[3:5] if past}


def _pinned(value: ir.Value, axis: int) -> int | None:
    dim = (value.shape or ())[axis]
    return dim if isinstance(dim, int) else None


def model_in(path: Path) -> Path:
    """The graph of a folder written for a runtime, or `path` itself."""
    return next((path / name for name in FOLDER_MODELS if (path / name).is_file()), path)


def open_fixed(path: Path) -> Interface:
    return interface_of(read(model_in(path)), path)


def interface_of(model: Model, path: Path) -> Interface:
    """`path` is the file or the folder that an error should name."""
    outputs = {str(value.name): value for value in model.outputs}
    pairs = {}
    for value in model.inputs:
        name = str(value.name)
        present = outputs.get(f"present_{name}") or outputs.get(name.replace("past_key_values.", "present.", 1))
        if present is not None and len(value.shape or ()) == 4:
            pairs[value] = present
    used = model.used_values()
    mask = next((value for value in model.inputs if value.name == "attention_mask" and value in used), None)
    others = [value for value in model.inputs if value not in pairs and value is not mask]
    driving = [value for value in others if value in used or (mask is not None and value.name == "position_ids")]
    results = tuple(value for value in model.outputs if value not in pairs.values())
    if not pairs or not results or len(driving) != 2 or any(value.shape is None for value in model.inputs):
        raise NotFixed(
            f"'{path}' is not a fixed model: it lacks token ids, positions, or caches with their present outputs. "
            "Make one with `onnx-cachefix MODEL -o OUT`."
        )
    tokens, position = tokens_first(driving)
    unused = tuple(value for value in others if value not in driving)
    metadata = Metadata.from_props(model.metadata)
    return Interface(model, metadata, tokens, position, mask, unused, tuple(pairs.items()), results)
