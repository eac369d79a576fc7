"""A folder for transformers.js."""

from collections.abc import Mapping, Sequence

from onnx_cachefix.analysis.program import Program
from onnx_cachefix.graph.write import exceeds_a_chunk
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.configuration import Configuration, dump
from onnx_cachefix.run.purposes import DECODER
from onnx_cachefix.step.ops.attention import Attend
from onnx_cachefix.targets.folder import ORIGINAL_TYPE, FolderPackager
from onnx_cachefix.targets.packager import ChunkCounts
from onnx_cachefix.targets.target import Obstacle
from onnx_cachefix.targets.text_only import encoded_obstacle, is_encoded, vision_language_obstacle


def transformers_js_obstacle(program: Program) -> Obstacle | None:
    if is_encoded(program):
        return encoded_obstacle(program)
    if not program.layers:
        return Obstacle("its runtime counts the tokens so far by a cache of keys, and this model has none")
    return vision_language_obstacle(program)


class TransformersJsPackager(FolderPackager):
    is_chunked = True
    described_by = ("config.json",)

    def companions(self, fixed: Bundle, layers: Sequence[Attend], chunks: ChunkCounts) -> dict[str, bytes]:
        """Return files that say where the weights lie, and by which type of model to feed the graph."""
        files, config = super().companions(fixed, layers, chunks), self.configuration
        settings = config.parse("config.json")
        settings.pop("multi_query", None)  # it would feed keys and values as one input
        counts: int | dict[str, int] = chunks[DECODER]
        if fixed.members:
            counts = {self.folder_names.names[purpose]: count for purpose, count in chunks.items()}
        if fixed.embeddings:
            settings |= _vision_language_settings(config, _disguise(fixed, len(layers)))
        elif not fixed.members:
            settings |= _disguise(fixed, len(layers)) | {ORIGINAL_TYPE: settings.get("model_type")}
        # fp32 means that the graphs' names have no suffix.
        settings["transformers.js_config"] = {"dtype": "fp32", "use_external_data_format": counts}
        files["config.json"] = dump(settings)
        if config.chat_template is not None:
            tokenizer = config.parse("tokenizer_config.json")
            files["tokenizer_config.json"] = dump(tokenizer | {"chat_template": config.chat_template})
        for name in (name for model in fixed.files.values() for name in exceeds_a_chunk(model)):
            self.warnings.append(f"the weight '{name}' is too large for a browser to load, though Node can")
        return files


def _vision_language_settings(config: Configuration, disguise: Mapping[str, object]) -> dict[str, object]:
    """Settings that disguise the language model alone, since the whole model's type says how images are fed."""
    text = config.section("config.json", "text_config")
    settings = {"text_config": text | dict(disguise) | {ORIGINAL_TYPE: text.get("model_type")}}
    if config.family == "gemma3":  # it is fed as a LLaVA is, but its positions would count from 1
        return {**settings, "model_type": "llava", ORIGINAL_TYPE: config.family}
    return {**settings, "num_hidden_layers": disguise["num_hidden_layers"]}


def _disguise(fixed: Bundle, layers: int) -> dict[str, object]:
    """Settings that pass a decoder off as a Llama or an LFM2, which transformers.js feeds as our interface asks.

    By the model's own type it might refuse the folder, look for other graphs, feed other states or count from 1.
    """
    if not fixed.has_other_state:
        return {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": layers}
    kinds = ["full_attention"] * (len(fixed.caches) // 2) + ["conv"] * (len(fixed.ports) - len(fixed.caches))
    return {
        "model_type": "lfm2",
        "architectures": ["Lfm2ForCausalLM"],
        "num_hidden_layers": len(kinds),
        "layer_types": kinds,
    }
