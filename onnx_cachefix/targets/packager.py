"""Write a fixed model's files out of sight, and put them in place once they are accepted."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import onnx

from onnx_cachefix.analysis.program import Analysis
from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.write import plan_data_files, write
from onnx_cachefix.options import Options, PathLike
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.configuration import Configuration
from onnx_cachefix.run.contents import Contents
from onnx_cachefix.run.metadata import EVIDENCE_KEY
from onnx_cachefix.run.purposes import RECORD, Purpose, file_names
from onnx_cachefix.step.ops.attention import Attend
from onnx_cachefix.targets.output import FileOutput, FolderOutput
from onnx_cachefix.targets.saved_slots import sign_slots, slots_file, slots_for, write_slots
from onnx_cachefix.targets.staging import at_rest, files_in, refuse_overwriting, staged

# How many files hold the weights of each graph.
ChunkCounts = Mapping[Purpose, int]


class Packager:
    """For a file. Names are relative to `root`."""

    is_folder: ClassVar[bool] = False
    # Whether the weights are split into files that a browser can load.
    is_chunked: ClassVar[bool] = False

    def __init__(self, output: PathLike, options: Options) -> None:
        self.output, self.options, self.configuration = output, options, Configuration({})
        try:
            str(Path(output).absolute()).encode()
        except UnicodeEncodeError:
            raise UsageError(
                f"The path '{output}' is not UTF-8, which onnxruntime needs. Choose another output."
            ) from None
        self.names = file_names(options.target)
        self.root, self.graph = self.locate(Path(output))
        self.place = (FolderOutput if self.is_folder else FileOutput)(self.root, self.graph)
        # The files that the run reads, and must not change.
        self.sources: list[Path] = [] if options.reference is None else [Path(options.reference)]
        self.warnings: list[str] = []
        # The size in bytes of each file that was put in place, by its path. The decoder is first.
        self.written: dict[str, int] = {}

    def locate(self, path: Path) -> tuple[Path, Path]:
        """Return the folder that receives the files, and the decoder's path in it."""
        if os.path.isdir(path) or not path.name or os.fspath(self.output).endswith(("/", os.sep)):  # noqa: PTH112
            raise UsageError(f"The output '{self.output}' is a folder. Name a file, such as '{path / 'fixed.onnx'}'.")
        return path.parent, Path(path.name)

    def claim_output(self, contents: Contents) -> None:
        """Refuse an output that would replace a file of the source's folder, unless an earlier run wrote it."""
        is_earlier = contents.files and self.place.owner.own_graph(self.graph) is not None
        stem = self.graph.name.removesuffix(".onnx")
        self.sources += [path for path in contents.files if not (is_earlier and f"{path.name}.".startswith(f"{stem}."))]
        with self.writing():
            refuse_overwriting([self.root / self.graph] if contents.files else [], self.sources)

    def companions(self, fixed: Bundle, layers: Sequence[Attend], chunks: ChunkCounts) -> dict[str, bytes]:
        """Return the other files that the runtime needs, by name."""
        return {}

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Report what the disk refuses as the output's fault."""
        try:
            yield
        except OSError as error:
            advice = "Check the free space, the path and its permissions"
            raise UsageError(f"Cannot write '{self.output}': {error.strerror or error}. {advice}.") from error

    @contextlib.contextmanager
    def staging(self, analysis: Analysis) -> Iterator[Path]:
        """Yield where to write the graph. If the block ends well, all that it wrote takes the old output's place."""
        for source in analysis.exports:
            self.sources += [source.path, *source.data_files, *filter(os.path.isfile, [slots_file(source.path)])]
        self.place.inputs += self.sources
        with self.writing(), staged(self.root, self.graph, beside=self.is_folder) as stage:
            yield stage.files / self.graph
            self.place.write_record(stage.files)
            names = sorted(set(files_in(stage.files)) - {RECORD}, key=lambda name: (name != self.graph, name))
            self.written = {str(self.root / name): (stage.files / name).stat().st_size for name in names}
            stage.commit(self.place.settle)
        self.warnings += self.place.warnings

    def write(self, fixed: Bundle, analysis: Analysis, path: Path) -> None:
        """Write all files, with the graph at `path`. Refuses those that could not be put in place."""
        # The graphs that read each data file, by their paths.
        groups: dict[str, dict[Path, Model]] = defaultdict(dict)
        for purpose, model in fixed.files.items():
            groups[self.names.data(path, purpose).name][self.names.graph(path, purpose)] = model
        plans = {data: plan_data_files(each.values(), data, chunked=self.is_chunked) for data, each in groups.items()}
        chunks = {purpose: len(plans[self.names.data(path, purpose).name]) for purpose in fixed.files}
        companions = self.companions(fixed, analysis.layers, chunks)
        beside = [name for data, each in groups.items() for name in (*(p.name for p in each), data, *plans[data])]
        if slots := slots_for(analysis, fixed):
            beside.append(slots_file(path).name)
        names = [*map(self.graph.with_name, beside), *map(Path, companions), *[RECORD] * self.is_folder]
        refuse_overwriting([self.root / name for name in names], self.sources)
        for data, graphs in groups.items():
            write(graphs, plans[data])
        if slots:
            write_slots(slots, path)
            filled, place = max(each.shape[2] for each in slots.values()), self.root / slots_file(self.graph)
            self.warnings.append(
                f"the export's caches held {filled} filled slots, which are saved in '{place}': "
                "the fixed file starts empty, so feed them to go on from there"
            )
        stage = path.parents[len(self.graph.parts) - 1]
        for name, content in companions.items():
            (stage / name).write_bytes(content)
        with at_rest(self.root):
            self.place.require_room_for(stage)

    def record_evidence(self, path: Path, evidence: str) -> None:
        """Add the evidence to the written graph's metadata. Protobuf merges messages that follow each other."""
        entry = onnx.StringStringEntryProto(key=EVIDENCE_KEY, value=evidence)
        with path.open("ab") as file:
            file.write(onnx.ModelProto(metadata_props=[entry]).SerializeToString())
        if slots_file(path).exists():
            sign_slots(path)
