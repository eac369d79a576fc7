"""Find what an earlier run left at the output and the new one does not need, and tell it from the user's files."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from onnx_cachefix.errors import UsageError
from onnx_cachefix.files import hub
from onnx_cachefix.files.configuration import Configuration, dump
from onnx_cachefix.files.write import PRODUCER
from onnx_cachefix.interface.fixed import ENCODER_MODEL, MERGED_DECODER, context_file, encoder_file
from onnx_cachefix.interface.metadata import CONTEXT_DIGEST, ENCODER_DIGEST, Metadata
from onnx_cachefix.targets.genai_config import GENAI_CONFIG, genai_config
from onnx_cachefix.targets.whisper_config import AUDIO_CONFIG

# In a folder: the SHA-256 of each file that we wrote, by its name.
RECORD = Path(".onnx-cachefix.json")
# Each place of a folder's graph, with the name of its data file.
DATA_NAMES = {
    **{Path(name): f"{name}.data" for name in ("model.onnx", "model.encoder.onnx", MERGED_DECODER, ENCODER_MODEL)},
    **{Path("onnx", name): f"{name}_data" for name in ("model.onnx", MERGED_DECODER, ENCODER_MODEL)},
}
COMPANIONS = [Path(name) for name in (GENAI_CONFIG, AUDIO_CONFIG, *hub.COPIED_FILES)]
# What a release that kept no record wrote.
OLD_FOLDER_TARGETS = ("genai", "optimum", "transformers-js")
OLD_DECODER_KEYS = (
    "filename",
    "head_size",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "sliding_window",
)


@dataclass(frozen=True)
class Output:
    """Where a run writes. All names are relative to `root`."""

    root: Path
    graph: Path
    is_folder: bool
    # What the run reads: the source's files and the configuration's.
    inputs: Collection[Path]

    def write_record(self, staged: Path) -> None:
        """Note a folder's files as ours, except those that are the configuration's own."""
        if self.is_folder:
            names = sorted(path.relative_to(staged) for path in staged.rglob("*") if path.is_file())
            digests = {name.as_posix(): _digest(staged / name) for name in names if not self._is_input(name)}
            (staged / RECORD).write_bytes(dump(digests))

    def leftovers(self, written: Collection[Path]) -> list[Path]:
        """Return our files that `written` does not replace, with each graph before its weights."""
        groups = self._folder_groups(written) if self.is_folder else self._file_groups(written)
        return [name for group in groups if not any(map(self._is_users, group)) for name in group]

    def warnings(self, written: Collection[Path]) -> list[str]:
        """Return a warning for the files that stayed, if a runtime may prefer them to ours."""
        stayed = [f"'{name}'" for name in self._existing([*DATA_NAMES, *COMPANIONS], written) if self.is_folder]
        advice = "they may be yours, so they were kept, but a runtime may prefer them to the new ones"
        return [f"the folder has files that this run did not write ({', '.join(stayed)}): {advice}"] if stayed else []

    def _file_groups(self, written: Collection[Path]) -> list[list[Path]]:
        """The parts that the old graph names, which are of no use without it."""
        parts = {context_file(self.graph): CONTEXT_DIGEST, encoder_file(self.graph): ENCODER_DIGEST}
        data = {name: name.with_name(f"{name.name}.data") for name in (self.graph, *parts)}
        if not self._existing([*parts, *data.values()], written) or (old := self._ours(self.graph)) is None:
            return []
        groups = [self._existing(self._weights(old, self.graph, [data[self.graph]]), written)]
        for part, key in parts.items():
            if (model := self._part_of(self.graph, part, key)) is not None and not self._is_shared(part, key):
                groups.append(self._existing([part, *self._weights(model, part, [data[part]])], written))
        return groups

    def _part_of(self, graph: Path, part: Path, key: str) -> onnx.ModelProto | None:
        """The context file or the encoder at `part`, if it was written with `graph`: both hold a digest under `key`."""
        main, model = self._ours(graph), self._ours(part)
        if main is None or model is None or not (key in _properties(main) or _metadata(main).context):
            return None
        is_encoder = ENCODER_DIGEST in _properties(model)
        is_same = _properties(main).get(key) == _properties(model).get(key)
        return model if is_same and is_encoder == (key == ENCODER_DIGEST) else None

    def _is_shared(self, part: Path, key: str) -> bool:
        """Whether a file of another suffix reads it too, as `m` and `m.onnx` can."""
        stem = part.name.rsplit(".", 2)[0]
        others = {Path(path.name) for path in self.root.iterdir() if stem in (path.name, path.stem)} - {self.graph}
        return any(self._part_of(other, part, key) is not None for other in others)

    def _folder_groups(self, written: Collection[Path]) -> list[list[Path]]:
        """A graph and its weights go or stay together."""
        groups = [self._existing([graph, *self._data_names(graph)], written) for graph in DATA_NAMES]
        groups += [[name] for name in self._existing(COMPANIONS, written)]
        if not any(groups):
            return []
        if not (self.root / RECORD).exists():
            ours = self._unrecorded()
            return [group for group in groups if ours.issuperset(group)]
        record = _json_object(self.root / RECORD)
        return [
            group for group in groups if all(record.get(name.as_posix()) == _digest(self.root / name) for name in group)
        ]

    def _unrecorded(self) -> set[Path]:
        """Our files in a folder from a release that kept no record. Its copies cannot be told from the user's."""
        ours = set()
        for graph in DATA_NAMES:
            if (old := self._ours(graph)) is not None and (metadata := _metadata(old)).target in OLD_FOLDER_TARGETS:
                ours |= {graph, *self._weights(old, graph, self._data_names(graph))}
                if metadata.target == "genai" and self._has_unedited_genai_config(metadata):
                    ours.add(Path(GENAI_CONFIG))
        return ours

    def _has_unedited_genai_config(self, metadata: Metadata) -> bool:
        """Whether it is what the configuration beside it gives, for the sizes that it states."""
        path = self.root / GENAI_CONFIG
        try:
            config, model = Configuration(hub.fetch(str(self.root), hub.CONFIG_FILES)), _json_object(path)["model"]
            decoder = {name: value for name, value in model["decoder"].items() if name in OLD_DECODER_KEYS}
            return path.read_bytes() == genai_config(config, metadata, decoder, model["vocab_size"])
        except (UsageError, OSError, KeyError, TypeError, AttributeError):
            return False

    def _data_names(self, graph: Path) -> list[Path]:
        """The files beside a folder's graph that are named as its weights would be."""
        stem = DATA_NAMES[graph]
        found = sorted(path.name for path in (self.root / graph.parent).glob(f"{stem}*"))
        return [graph.with_name(name) for name in found if re.fullmatch(r"(_\d+)?", name.removeprefix(stem))]

    def _weights(self, model: onnx.ModelProto, graph: Path, names: Iterable[Path]) -> list[Path]:
        """Those of `names` that end where the last tensor that `model` keeps in them does."""
        ends = set()
        for tensor in model.graph.initializer:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if entries.get("offset", "").isdecimal() and entries.get("length", "").isdecimal():
                ends.add((graph.parent / entries.get("location", ""), int(entries["offset"]) + int(entries["length"])))
        return [name for name in self._existing(names, ()) if (name, (self.root / name).stat().st_size) in ends]

    def _ours(self, graph: Path) -> onnx.ModelProto | None:
        """The graph, if it says that we wrote it."""
        if not (path := self.root / graph).is_file() or path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            return None
        try:
            model = onnx.load_model_from_string(path.read_bytes())
            _metadata(model)
        except (OSError, DecodeError, UnicodeDecodeError, UsageError):
            return None
        return model if model.producer_name == PRODUCER else None

    def _existing(self, names: Iterable[Path], written: Collection[Path]) -> list[Path]:
        return [name for name in names if name not in written and os.path.isfile(self.root / name)]  # noqa: PTH113

    def _is_users(self, name: Path) -> bool:
        return (self.root / name).is_symlink() or self._is_input(name)

    def _is_input(self, name: Path) -> bool:
        return (self.root / name).exists() and any(map((self.root / name).samefile, self.inputs))


def _properties(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _metadata(model: onnx.ModelProto) -> Metadata:
    return Metadata.from_props(_properties(model))


def _digest(path: Path) -> str:
    """Return the file's SHA-256, or for one that cannot be read a text that no record holds."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except PermissionError:
        return "unreadable"


def _json_object(path: Path) -> dict[str, Any]:
    """Return the file's object, or an empty one if it has none."""
    try:
        parsed = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}
