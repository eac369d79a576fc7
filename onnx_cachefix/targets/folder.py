"""The files that a runtime needs beside the model. Sizes come from the graph, and the rest from the configuration."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from onnx_cachefix.errors import UnfixableError, UsageError
from onnx_cachefix.graph.tensors import BFLOAT16
from onnx_cachefix.options import Options, PathLike
from onnx_cachefix.run import hub
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.configuration import GENAI_CONFIG, Configuration, dump, is_strict
from onnx_cachefix.run.contents import Contents
from onnx_cachefix.run.purposes import DECODER, FOLDER_NAMES, VISION, FolderNames, given_purposes
from onnx_cachefix.step.ops.attention import Attend
from onnx_cachefix.step.uses import width
from onnx_cachefix.targets.packager import ChunkCounts, Packager
from onnx_cachefix.targets.staging import at_rest

TEMPLATE, PROCESSOR, EXTRACTOR = "chat_template.jinja", "processor_config.json", "preprocessor_config.json"
# Under this name a disguised configuration keeps its `model_type`.
ORIGINAL_TYPE = "original_model_type"
# The names that configurations give to each size.
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
DECODER_LAYERS = ("decoder_layers", "num_decoder_layers")
HEADS = ("decoder_attention_heads", "num_attention_heads", "n_head", "n_heads", "num_heads")


class FolderPackager(Packager):
    is_folder = True
    # The files whose content depends on the graph.
    described_by: ClassVar[Sequence[str]] = ()
    takes_bfloat16: ClassVar[bool] = False

    def __init__(self, output: PathLike, options: Options) -> None:
        super().__init__(output, options)
        if options.config is None:
            raise UsageError(
                f"--target {options.target} needs --config DIR_OR_ID, for the tokenizer and the special tokens."
            )
        files = hub.fetch(source := os.fspath(options.config), (*hub.COPIED_FILES, GENAI_CONFIG))
        config = Configuration(files).without_genai()
        if "config.json" not in config.files:
            raise UsageError(
                f"'{source}' has no config.json. Give --config the folder or the id of the exported model."
            )
        self.configuration, home = _undisguised(config), hub.local_folder(source)
        if (name := Path(output).name) in (self.graph.name, "config.json"):
            self.warnings.append(
                f"--target {options.target} writes a folder, so '{output}' is a folder called {name}. "
                "In a Makefile, make the rule for OUT/config.json, and pass -o $(@D)"
            )
        # Whether config.json had to be made from the runtime's own file.
        self.is_config_derived = "config.json" not in files
        read = (name for name in files if name != GENAI_CONFIG or self.is_config_derived)
        self.place.inputs += [home / name for name in read] if home else []
        self.copies = self.copied_files()

    def claim_output(self, contents: Contents) -> None:
        homes = [contents.home, contents.decoders[0].parent] if contents.home else []
        if os.path.isdir(self.root) and any(map(self.root.samefile, homes)):  # noqa: PTH112 - a name may be too long
            raise UsageError(f"Writing '{self.output}' would overwrite the source's folder. Choose another output.")
        self.sources += contents.files
        with self.writing(), at_rest(self.root):
            self.place.require_replaceable(self._due_names())

    def copied_files(self) -> dict[str, bytes]:
        """Return the files as plain UTF-8 and strict JSON, with the chat template and the preprocessor in sight."""
        config, copies = self.configuration, dict(self.configuration.files)
        for name in config.files:
            if name.endswith(".json"):
                settings, text = config.parse(name), config.text(name)
                copies[name] = text.encode() if is_strict(text) else dump(settings)
        # A runtime would prefer an empty file to the template in tokenizer_config.json.
        has_own_file = copies.pop(TEMPLATE, None) is not None or "chat_template.json" in copies
        if has_own_file and config.chat_template is not None:
            copies[TEMPLATE] = config.chat_template.encode()
        # transformers 5 keeps it inside the processor's file, where older readers do not look.
        processor = config.parse(PROCESSOR)
        if extractor := config.section(PROCESSOR, "feature_extractor"):
            copies.setdefault(EXTRACTOR, dump(extractor))
        if images := config.section(PROCESSOR, "image_processor"):
            copies.setdefault(EXTRACTOR, dump({"processor_class": processor.get("processor_class"), **images}))
        return copies

    def _due_names(self) -> list[Path]:
        """The files that the run is going to change, as far as that is known before any work."""
        purposes = [DECODER, *given_purposes(self.options)]
        graphs = (self.names.graph(self.graph, each) for each in purposes)
        weights = (self.names.data(self.graph, each) for each in purposes)
        copies = self.place.owner.existing(map(Path, self.copies))
        changed = (name for name in copies if (self.root / name).read_bytes() != self.copies[name.name])
        return list(dict.fromkeys((*graphs, *weights, *map(Path, self.described_by), *changed)))

    def locate(self, path: Path) -> tuple[Path, Path]:
        if os.path.isfile(path):  # noqa: PTH113 - it answers False for a name that is too long, where Path raises
            raise UsageError(
                f"--target {self.options.target} writes a folder, and '{path}' is a file. Choose another output."
            )
        return path, self.folder_names.decoder(is_alone=not given_purposes(self.options))

    @property
    def folder_names(self) -> FolderNames:
        return FOLDER_NAMES[str(self.options.target)]

    def companions(self, fixed: Bundle, layers: Sequence[Attend], chunks: ChunkCounts) -> dict[str, bytes]:
        if unnamed := [each.noun for each in fixed.files if each not in self.folder_names.names]:
            raise UnfixableError(f"--target {self.options.target} has no file for the {unnamed[0]}. Use --target onnx.")
        _refuse_contradictions(self.configuration, fixed, layers)
        if vocabulary := width(fixed.results[0]):
            self.configuration.require_tokenizer_for(vocabulary)
        if fixed.context_ports and not self.configuration.model.get("is_encoder_decoder"):
            raise UsageError(
                "config.json does not say is_encoder_decoder. Give --config the folder or the id of the whole model."
            )
        if "tokenizer.json" not in self.configuration.files:
            self.warnings.append("the configuration has no tokenizer.json, so the folder has no tokenizer")
        if VISION in fixed.files and not self.prepares_images:
            self.warnings.append(f"the configuration has no {EXTRACTOR}, so the runtime cannot prepare an image")
        if fixed.precision == BFLOAT16:
            target, advice = self.options.target, "--dtype float16 or float32"
            if not self.takes_bfloat16:
                raise UnfixableError(f"--target {target} cannot be written: its runtime has no bfloat16. Add {advice}.")
            self.warnings.append(f"{target} cannot run bfloat16 on a CPU: add {advice}")
        return dict(self.copies)

    @property
    def prepares_images(self) -> bool:
        return EXTRACTOR in self.copies

    def cache_shape(self, layers: Sequence[Attend]) -> tuple[int, int]:
        """Return the heads and the head size of every cache, or refuse."""
        shapes = {(each.record.kv_heads, n) for each in layers for n in (each.record.key_dim, each.record.value_dim)}
        if len(shapes) > 1:
            raise UnfixableError(
                f"{self.options.target} needs one shape for all caches, and this model has several. Use --target onnx."
            )
        return shapes.pop()


def _undisguised(config: Configuration) -> Configuration:
    """Return the configuration of a folder for transformers.js with the model's own type again."""
    settings = config.parse("config.json")
    disguised = [
        each for each in (settings, settings.get("text_config")) if isinstance(each, dict) and ORIGINAL_TYPE in each
    ]
    for section in disguised:
        section["model_type"] = section.pop(ORIGINAL_TYPE)
        section.pop("architectures", None)
    settings.pop("transformers.js_config", None)
    return Configuration({**config.files, "config.json": dump(settings)}) if disguised else config


def _refuse_contradictions(config: Configuration, fixed: Bundle, layers: Sequence[Attend]) -> None:
    records = [layer.record for layer in layers]
    seen: list[tuple[Sequence[str], set[object]]] = [
        # Only the layers with attention are counted.
        ((*DECODER_LAYERS, *LAYERS), set() if fixed.has_other_state else {len(layers)}),
        (HEADS, {record.heads for record in records}),
        (("num_key_value_heads",), {record.kv_heads for record in records}),
        (("vocab_size",), {width(fixed.results[0])}),
    ]
    if "qk_rope_head_dim" not in config.model:  # where it is, head_dim is only the rotated part
        seen.append((("head_dim",), {record.key_dim for record in records}))
    for names, in_graph in seen:
        stated = config.size(names)
        if stated is not None and in_graph and stated[1] not in in_graph:
            raise UsageError(
                f"config.json says {stated[0]} is {stated[1]}, but the graph has {min(map(str, in_graph))}. "
                "Give --config the folder or the id of the model that was exported."
            )
