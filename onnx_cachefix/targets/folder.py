"""The files that a runtime needs beside the model. Sizes come from the graph, and the rest from the configuration."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError, UsageError
from onnx_cachefix.files import hub
from onnx_cachefix.files.configuration import Configuration
from onnx_cachefix.files.write import exceeds_a_chunk
from onnx_cachefix.mixers.attention.layers import Layer
from onnx_cachefix.options import Target
from onnx_cachefix.run.interface import windows_in
from onnx_cachefix.targets.model import Fixed

COPIED_FILES = (
    *hub.CONFIG_FILES,
    *hub.TOKENIZER_FILES,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
)
# The names that configurations give to each size.
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length", "n_ctx")
DEFAULT_CONTEXT = 2048
# optimum-onnx 0.1 reads head_dim and num_key_value_heads for these model types alone, and guesses for the others.
OPTIMUM_READS_HEAD_DIM = {"gemma", "gemma3", "gemma3_text", "gpt_oss", "nemotron"}
OPTIMUM_READS_KV_HEADS = OPTIMUM_READS_HEAD_DIM | {
    *("arcee", "cohere", "deepseek_v3", "falcon", "glm", "gpt_bigcode", "granite", "helium", "llama", "mistral"),
    *("qwen2", "qwen3", "qwen3_moe", "smollm3", "stablelm"),
}


@dataclass(frozen=True)
class Layout:
    graph: Path
    data_name: str
    chunked: bool = False


def layout(target: Target) -> Layout:
    if target is Target.TRANSFORMERS_JS:
        return Layout(Path("onnx/model.onnx"), "model.onnx_data", chunked=True)
    return Layout(Path("model.onnx"), "model.onnx.data")


def load_configuration(source: str) -> dict[str, bytes]:
    files = hub.fetch(source, COPIED_FILES)
    if "config.json" not in files:
        raise UsageError(f"'{source}' has no config.json. Give --config the folder or the id of the exported model.")
    return files


def misjudges_cache(target: Target, files: Mapping[str, bytes], layers: Sequence[Layer]) -> bool:
    """Whether the runtime would build its first, empty cache in another shape than the model's."""
    config, record = Configuration(files), layers[0].record
    family, width = str(config.model.get("model_type")), config.size(("hidden_size", "n_embd", "d_model"))
    heads_right = family in OPTIMUM_READS_KV_HEADS or record.heads == record.kv_heads
    width_right = family in OPTIMUM_READS_HEAD_DIM or width is None or width[1] // record.heads == record.key_dim
    return target is Target.OPTIMUM and not (heads_right and width_right)


def companion_files(
    target: Target, files: Mapping[str, bytes], fixed: Fixed, layers: Sequence[Layer], data_files: int
) -> tuple[dict[str, bytes], list[str]]:
    """Return the files by name, and warnings."""
    config = Configuration(files)
    vocabulary = (fixed.model.graph.outputs[0].shape or [0])[-1]
    _refuse_contradictions(config, layers, vocabulary)
    result, warnings = _copies(config), []
    if "tokenizer.json" not in files:
        warnings.append("the configuration has no tokenizer.json, so the folder has no tokenizer")
    if any(value.dtype == ir.DataType.BFLOAT16 for value in fixed.model.graph.inputs):
        warnings.append(f"{target} cannot run bfloat16 on a CPU or in a browser: add --dtype float16 or float32")
    if target is Target.GENAI:
        context = _context_length(config, fixed)
        if context is None:
            warnings.append(
                f"config.json has no {CONTEXT[0]}, so conversations end at {DEFAULT_CONTEXT} tokens: "
                "add it there, or change context_length and max_length in genai_config.json"
            )
        result["genai_config.json"] = _dump(
            _genai_config(config, fixed, layers, vocabulary, context or DEFAULT_CONTEXT)
        )
    elif target is Target.OPTIMUM:
        _require_uniform(target, layers)
        if misjudges_cache(target, files, layers):
            warnings.append("optimum guesses this model's cache shape wrongly: on CUDA, pass it use_io_binding=False")
    else:
        result |= _transformers_js_files(config, data_files)
        warnings += [
            f"the weight '{name}' is too large for a browser to load, though Node can"
            for name in exceeds_a_chunk(fixed.model)
        ]
    return result, warnings


def _copies(config: Configuration) -> dict[str, bytes]:
    """Return the given files in the one form that each runtime reads: plain UTF-8, with the chat template in sight."""
    copies = dict(config.files)
    for name in config.files:
        if name.endswith(".json"):
            config.parse(name)
        if name.endswith((".json", ".jinja")):
            copies[name] = config.text(name).encode()
    if "chat_template.json" in copies and config.chat_template is not None:
        copies["chat_template.jinja"] = config.chat_template.encode()
    return copies


def _transformers_js_files(config: Configuration, data_files: int) -> dict[str, bytes]:
    own = {"dtype": "fp32", "use_external_data_format": data_files}  # fp32 names the file model.onnx
    files = {"config.json": _dump({**_without_multi_query(config.parse("config.json")), "transformers.js_config": own})}
    if config.chat_template is not None:
        inline = {**config.parse("tokenizer_config.json"), "chat_template": config.chat_template}
        files["tokenizer_config.json"] = _dump(inline)
    return files


def _without_multi_query(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings less `multi_query`, for which transformers.js would feed keys and values as one input."""
    return {
        name: _without_multi_query(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if name != "multi_query"
    }


def _dump(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _refuse_contradictions(config: Configuration, layers: Sequence[Layer], vocabulary: object) -> None:
    records = [layer.record for layer in layers]
    seen: list[tuple[Sequence[str], set[object]]] = [
        (LAYERS, {len(layers)}),
        (HEADS, {record.heads for record in records}),
        (("num_key_value_heads",), {record.kv_heads for record in records}),
        (("vocab_size",), {vocabulary}),
    ]
    if "qk_rope_head_dim" not in config.model:  # where it is, head_dim is only the rotated part
        seen.append((("head_dim",), {record.key_dim for record in records}))
    for names, in_graph in seen:
        stated = config.size(names)
        if stated is not None and stated[1] not in in_graph:
            raise UsageError(
                f"config.json says {stated[0]} is {stated[1]}, but the graph has {min(map(str, in_graph))}. "
                "Give --config the folder or the id of the model that was exported."
            )


def _require_uniform(target: Target, layers: Sequence[Layer]) -> tuple[int, int]:
    shapes = {
        (each.record.kv_heads, width) for each in layers for width in (each.record.key_dim, each.record.value_dim)
    }
    if len(shapes) > 1:
        raise UnfixableError(f"{target} needs one shape for all caches, and this model has several. Use --target onnx.")
    return shapes.pop()


def _context_length(config: Configuration, fixed: Fixed) -> int | None:
    stated = config.size(CONTEXT)
    return min(filter(None, (stated and stated[1], fixed.metadata.max_positions)), default=None)


def _genai_config(
    config: Configuration, fixed: Fixed, layers: Sequence[Layer], vocabulary: object, context: int
) -> dict[str, Any]:
    kv_heads, head_size = _require_uniform(Target.GENAI, layers)
    ends = config.token_ids("eos_token_id")
    if not ends:
        raise UsageError("The configuration has no eos_token_id, which onnxruntime-genai needs. Add it to config.json.")
    decoder: dict[str, Any] = {
        "filename": "model.onnx",
        "head_size": head_size,
        "num_attention_heads": layers[0].record.heads,
        "num_hidden_layers": len({layer.cache for layer in layers}),
        "num_key_value_heads": kv_heads,
    }
    if windows := windows_in(fixed.model.graph):
        decoder["sliding_window"] = {
            "window_size": max(windows.values()),
            "layers": sorted({int(str(past.name).split(".")[1]) for past in windows}),
            # GroupQueryAttention does the sliding.
            "slide_key_value_cache": False,
            "slide_inputs": False,
        }
    model = {
        "type": "decoder",
        "context_length": context,
        "vocab_size": vocabulary,
        "eos_token_id": ends[0] if len(ends) == 1 else ends,
        "pad_token_id": (config.token_ids("pad_token_id") or ends)[0],
        "decoder": decoder,
    }
    if starts := config.token_ids("bos_token_id"):
        model["bos_token_id"] = starts[0]
    return {"model": model, "search": {"past_present_share_buffer": True, "max_length": context}}
