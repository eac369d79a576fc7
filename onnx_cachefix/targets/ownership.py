"""Tell the files that we wrote from the user's: by a folder's record, or else by what they say of themselves."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph.digest import file_digest
from onnx_cachefix.graph.write import PRODUCER
from onnx_cachefix.run import hub
from onnx_cachefix.run.configuration import GENAI_CONFIG, Configuration
from onnx_cachefix.run.metadata import Metadata
from onnx_cachefix.run.purposes import DECODER, FOLDER_NAMES, RECORD
from onnx_cachefix.targets.genai_config import AUDIO_CONFIG, unrecorded_genai_config
from onnx_cachefix.targets.genai_images import IMAGE_CONFIG
from onnx_cachefix.targets.saved_slots import has_own_slots, slots_file

COMPANIONS = [Path(name) for name in (GENAI_CONFIG, AUDIO_CONFIG, IMAGE_CONFIG, *hub.COPIED_FILES)]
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


def folder_places() -> dict[Path, Path]:
    """Return each place that a graph has in any target's folder, with its data file."""
    places = {}
    for names in FOLDER_NAMES.values():
        places[names.alone], decoder = names.data(names.alone, DECODER), names.decoder(is_alone=False)
        places |= {names.graph(decoder, purpose): names.data(decoder, purpose) for purpose in names.names}
    return places


class Ownership:
    """All names are relative to `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._digests: dict[tuple[int, ...], str] = {}

    def digest(self, path: Path) -> str:
        """Return the file's SHA-256. Weights are large, so a file that has not changed is read once."""
        found = path.stat()
        if (key := (found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns)) not in self._digests:
            self._digests[key] = file_digest(path)
        return self._digests[key]

    def record(self) -> dict[Path, Any]:
        """Return the folder's record, which is empty if it is missing or damaged."""
        return {Path(name): digest for name, digest in _json_object(self.root / RECORD).items()}

    def ours_in_folder(self, names: Iterable[Path]) -> set[Path]:
        """Return those of these existing files that are as we wrote them."""
        record, asked = self.record(), set(names)
        ours = {name for name in asked & record.keys() if record[name] == self.digest(self.root / name)}
        return ours | (asked - record.keys()) & self._unrecorded() if asked - record.keys() else ours

    def has_lost_track(self) -> bool:
        """Whether the folder is ours and has no record, as formats 1 and 2 kept none. Its copies may be anyone's."""
        return not self.record() and any(self._folder_graphs())

    def _folder_graphs(self) -> dict[Path, onnx.ModelProto]:
        found = {graph: model for graph in folder_places() if (model := self.own_graph(graph)) is not None}
        return {graph: model for graph, model in found.items() if metadata_of(model).target in OLD_FOLDER_TARGETS}

    def _unrecorded(self) -> set[Path]:
        """The files of a folder that show by themselves that they are ours."""
        ours = set()
        for graph, model in self._folder_graphs().items():
            ours |= {graph, *self.side_files(model, graph, self.data_names(graph))}
            if (metadata := metadata_of(model)).target == "genai" and self._has_unedited_genai_config(metadata):
                ours.add(Path(GENAI_CONFIG))
        return ours

    def _has_unedited_genai_config(self, metadata: Metadata) -> bool:
        """Whether it is what the configuration beside it gives, for the sizes that it states."""
        path = self.root / GENAI_CONFIG
        try:
            config, model = Configuration(hub.fetch(str(self.root), hub.CONFIG_FILES)), _json_object(path)["model"]
            decoder = {name: value for name, value in model["decoder"].items() if name in OLD_DECODER_KEYS}
            return path.read_bytes() == unrecorded_genai_config(config, metadata, decoder, model["vocab_size"])
        except (UsageError, OSError, KeyError, TypeError, AttributeError):
            return False

    def data_names(self, graph: Path) -> list[Path]:
        """The files beside a folder's graph that are named as its weights would be."""
        stem = folder_places()[graph].name
        found = sorted(path.name for path in (self.root / graph.parent).glob(f"{stem}*"))
        return [graph.with_name(name) for name in found if re.fullmatch(r"(_\d+)?", name.removeprefix(stem))]

    def side_files(self, model: onnx.ModelProto, graph: Path, data_names: Iterable[Path]) -> list[Path]:
        """The graph's saved slots, and those of `data_names` that end where its last tensor in them does."""
        ends = set()
        for tensor in model.graph.initializer:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if entries.get("offset", "").isdecimal() and entries.get("length", "").isdecimal():
                ends.add((graph.parent / entries.get("location", ""), int(entries["offset"]) + int(entries["length"])))
        weights = [name for name in self.existing(data_names) if (name, (self.root / name).stat().st_size) in ends]
        return [*weights, *[slots_file(graph)] * has_own_slots(self.root / graph)]

    def any_graph(self, graph: Path) -> onnx.ModelProto | None:
        if not self.existing([graph]) or (path := self.root / graph).stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            return None
        try:
            return onnx.load_model_from_string(path.read_bytes())
        except (OSError, DecodeError, UnicodeDecodeError):
            return None

    def own_graph(self, graph: Path) -> onnx.ModelProto | None:
        """The graph, if it says that we wrote it."""
        if (model := self.any_graph(graph)) is None or model.producer_name != PRODUCER:
            return None
        try:
            metadata_of(model)
        except (UnicodeDecodeError, UsageError):
            return None
        return model

    def existing(self, names: Iterable[Path]) -> list[Path]:
        return [name for name in names if os.path.isfile(self.root / name)]  # noqa: PTH113 - a name may be too long


def metadata_of(model: onnx.ModelProto) -> Metadata:
    return Metadata.from_props({entry.key: entry.value for entry in model.metadata_props})


def _json_object(path: Path) -> dict[str, Any]:
    """Return the file's object, or an empty one if it has none."""
    try:
        parsed = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}
