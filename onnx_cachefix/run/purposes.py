"""What each graph of a bundle is for, and what its files are called."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx_cachefix.options import SourceOptions

# In a folder written for a runtime: the SHA-256 of each file that we wrote, by its name.
RECORD = Path(".onnx-cachefix.json")


@dataclass(frozen=True)
class Purpose:
    # Names its file, its digest and its key in a report, and the flag that gives its export, if one does.
    name: str
    # What a message calls it.
    noun: str
    # Whether each of its outputs feeds a later graph's input of the same name. If not, its caller runs it.
    is_linked: bool = True
    # Whether its weights lie in the decoder's data file.
    shares_weights: bool = False


DECODER = Purpose("decoder", "decoder", is_linked=False)
ENCODER = Purpose("encoder", "encoder", is_linked=False)
VISION = Purpose("vision", "vision encoder", is_linked=False)
EMBEDDINGS = Purpose("embeddings", "graph of embeddings", is_linked=False)
CONTEXT_WORK = Purpose("context", "context file")
PREFILL = Purpose("prefill", "prefill graph", is_linked=False, shares_weights=True)
# Those beside the decoder, in the order that they run.
PURPOSES = [ENCODER, VISION, EMBEDDINGS, CONTEXT_WORK, PREFILL]


def given_purposes(options: SourceOptions) -> list[Purpose]:
    """Return the purposes for which the user named an export."""
    return [each for each in PURPOSES if getattr(options, each.name, None) is not None]


class FileNames:
    """For a file, all names follow from the decoder's: `fixed.context.onnx` lies beside `fixed.onnx` or `fixed`."""

    data_suffix = ".data"

    def graph(self, decoder: Path, purpose: Purpose) -> Path:
        stem = decoder.name.removesuffix(".onnx")
        return decoder if purpose is DECODER else decoder.with_name(f"{stem}.{purpose.name}.onnx")

    def data(self, decoder: Path, purpose: Purpose) -> Path:
        owner = decoder if purpose.shares_weights else self.graph(decoder, purpose)
        return owner.with_name(owner.name + self.data_suffix)


@dataclass(frozen=True)
class FolderNames(FileNames):
    """For a folder, the runtime has chosen them."""

    names: Mapping[Purpose, str]
    # The decoder's place in the folder if it is the only graph. The others lie beside that.
    alone: Path = Path("model.onnx")
    data_suffix: str = ".data"

    def decoder(self, *, is_alone: bool) -> Path:
        return self.alone if is_alone else self.alone.with_name(self.names[DECODER])

    def graph(self, decoder: Path, purpose: Purpose) -> Path:
        is_named = purpose is not DECODER and purpose in self.names
        return decoder.with_name(self.names[purpose]) if is_named else super().graph(decoder, purpose)


HUB_NAMES = {
    DECODER: "decoder_model_merged.onnx",
    ENCODER: "encoder_model.onnx",
    VISION: "vision_encoder.onnx",
    EMBEDDINGS: "embed_tokens.onnx",
}
GENAI_NAMES = {DECODER: "model.onnx"} | {each: f"model.{each.name}.onnx" for each in (ENCODER, VISION, EMBEDDINGS)}
# By the target's name.
FOLDER_NAMES = {
    "genai": FolderNames(GENAI_NAMES),
    "optimum": FolderNames(HUB_NAMES),
    "transformers-js": FolderNames(HUB_NAMES, Path("onnx/model.onnx"), "_data"),
}


def file_names(target: str | None) -> FileNames:
    return FOLDER_NAMES.get(str(target), FileNames())
