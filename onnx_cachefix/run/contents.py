"""Find the decoder and what feeds it in a folder that any exporter wrote. Names only choose a file: it is then read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph.write import names_us_as_producer
from onnx_cachefix.run.configuration import GENAI_CONFIG, Configuration
from onnx_cachefix.run.hub import fetch
from onnx_cachefix.run.purposes import (
    CONTEXT_WORK,
    DECODER,
    EMBEDDINGS,
    ENCODER,
    PREFILL,
    RECORD,
    VISION,
    FileNames,
    Purpose,
)

# Where a repository keeps its graphs, if not beside its configuration.
SUBFOLDER = "onnx"
# The words for each form of a decoder. Of two forms, the earlier shows more.
FORMS = (
    {"model"},
    {"decoder", "merged"},
    {"decoder"},
    {"decode"},
    {"prefill"},
    {"decoder", "with", "past"},
)
FORM_WORDS = {word for form in FORMS for word in form}
# The words for each precision, from the one that has lost least.
PRECISIONS = ("fp32", "b?fp?16", r"q?u?int8|q8(f16)?|quant(i[sz]ed)?", r"(q?u?int|q|bnb)4(f16)?", r"q\d(f16)?")
# The words for each graph that feeds a decoder. The first that a name has decides, as in `vision_encoder`.
PURPOSE_WORDS = {
    VISION: {"vision", "visual", "image"},
    EMBEDDINGS: {"embed", "embedding", "embeddings"},
    ENCODER: {"encoder"},
    CONTEXT_WORK: {"context"},
}
COMMON_WORDS = FORM_WORDS.union({"tokens"}, *PURPOSE_WORDS.values())
# The section of genai_config.json that names each graph's file.
GENAI_SECTIONS = {DECODER: "decoder", ENCODER: "encoder", VISION: "vision", EMBEDDINGS: "embedding"}


@dataclass(frozen=True)
class GraphFile:
    path: Path

    @property
    def words(self) -> list[str]:
        return re.split(r"[-_.]", self.path.stem.lower())

    @property
    def loss(self) -> int:
        return max(_loss(word) or 0 for word in self.words)

    @property
    def family(self) -> tuple[str, ...]:
        """The words that say which model it belongs to, such as `tiny` in `tiny-decoder.int8.onnx`."""
        return tuple(word for word in self.words if word not in COMMON_WORDS and _loss(word) is None)

    @property
    def purpose(self) -> Purpose:
        return next((each for each, words in PURPOSE_WORDS.items() if words.intersection(self.words)), DECODER)

    @property
    def form(self) -> int:
        words = FORM_WORDS.intersection(self.words)
        words = words - {"model"} or words
        return FORMS.index(words) if words in FORMS else len(FORMS)

    @property
    def rank(self) -> tuple[int, int, int, Path]:
        return self.loss, self.form, len(self.path.parts), self.path


@dataclass(frozen=True)
class Contents:
    """What a source holds. A file is only its decoder."""

    # The one that shows most, and then the others of that precision.
    decoders: Sequence[Path]
    # Those that have lost more of their precision.
    rounded: Sequence[Path] = ()
    # The exports that feed it.
    members: Mapping[Purpose, Path] = field(default_factory=dict)
    # The folder of the configuration and the tokenizer.
    home: Path | None = None
    # All that lies there and beside the graphs.
    files: Sequence[Path] = ()

    def passed_over(self, taken: Path) -> list[str]:
        return [str(path) for path in (*self.decoders, *self.rounded) if path != taken]


def contents_of(source: Path) -> Contents:
    try:
        return _in_folder(source) if source.is_dir() else Contents([source])
    except OSError as error:
        raise UsageError(f"Cannot read '{error.filename or source}': {error.strerror}. Check the path.") from error


def _in_folder(folder: Path) -> Contents:
    is_inner = folder.resolve().name == SUBFOLDER and not has_configuration(folder)
    home = folder.resolve().parent if is_inner and has_configuration(folder.resolve().parent) else folder
    entries = _entries(folder, folder / SUBFOLDER)
    graphs = [GraphFile(path) for path in entries if path.suffix == ".onnx" and not path.name.startswith(".")]
    prefills = {FileNames().graph(each.path, PREFILL) for each in graphs}
    graphs = [each for each in graphs if each.path not in prefills]  # a static pair goes by its one-token graph
    exports = [each for each in graphs if not names_us_as_producer(each.path)]
    if any(each.purpose is DECODER for each in exports) and not (home / RECORD).exists():
        graphs = exports  # what an earlier run wrote beside them may be rounded, whatever its name
    graphs.sort(key=lambda each: each.rank)
    stated = _stated_files(folder)
    best, *others = [GraphFile(stated.pop(DECODER))] if DECODER in stated else _decoders(folder, graphs)
    feeders = (each for each in reversed(graphs) if each.purpose in (ENCODER, VISION, EMBEDDINGS))
    return Contents(
        decoders=[best.path, *(each.path for each in others if each.loss == best.loss)],
        rounded=[each.path for each in others if each.loss != best.loss],
        members={each.purpose: each.path for each in feeders if each.family == best.family} | stated,
        home=home,
        files=[path for path in {*entries, *_entries(home)} if path.is_file()],
    )


def has_configuration(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", GENAI_CONFIG))


def _entries(*folders: Path) -> list[Path]:
    return [path for folder in folders if folder.is_dir() for path in folder.iterdir() if not path.is_dir()]


def _stated_files(folder: Path) -> dict[Purpose, Path]:
    """Return the graphs that the folder's configuration names."""
    config, stated = Configuration(fetch(str(folder), [GENAI_CONFIG])), {}
    for purpose, section in GENAI_SECTIONS.items():
        if not (name := config.genai_section(section).get("filename")) or not isinstance(name, str):
            continue
        if Path(name).anchor or ".." in Path(name).parts or "\0" in name:
            raise UsageError(f"'{folder / GENAI_CONFIG}' names a graph outside its folder, '{name}'. Name that file.")
        if purpose is DECODER and not (folder / name).exists():
            raise UsageError(
                f"'{folder}' has no decoder: its {GENAI_CONFIG} names '{name}', which is missing. Put that file there."
            )
        stated[purpose] = folder / name
    return stated


def _decoders(folder: Path, graphs: Sequence[GraphFile]) -> list[GraphFile]:
    """Return the decoders of the folder's one model, in the order of `graphs`."""
    possible = [each for each in graphs if each.purpose is DECODER]
    named = [each for each in possible if each.form < len(FORMS)]
    found = [each for each in named if not each.family] or named or possible
    if not found:
        raise _no_decoder(folder, graphs)
    if len({each.family for each in found}) > 1:
        raise UsageError(f"'{folder}' may hold several models: {_listed(folder, found)}. Name the file that you mean.")
    return found


def _no_decoder(folder: Path, graphs: Sequence[GraphFile]) -> UsageError:
    if graphs:
        cause = f"it has only {_listed(folder, graphs)}. Put the decoder's file there, or name it"
    elif deeper := next((path for depth in (1, 2) for path in sorted(folder.glob("*/" * depth + "*.onnx"))), None):
        cause = f"no .onnx file lies in it. Name a folder that has one, such as '{deeper.parent}'"
    else:
        cause = "no .onnx file lies in it. Export the model first, or check the path"
    return UsageError(f"'{folder}' is a folder with no decoder: {cause}.")


def _listed(folder: Path, graphs: Sequence[GraphFile]) -> str:
    return ", ".join(f"'{each.path.relative_to(folder)}'" for each in graphs)


def _loss(word: str) -> int | None:
    return next((loss for loss, pattern in enumerate(PRECISIONS) if re.fullmatch(pattern, word)), None)
