"""A folder for onnxruntime-genai."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from onnx_cachefix.analysis.program import Program
from onnx_cachefix.graph.nodes import kind
from onnx_cachefix.graph.values import dims
from onnx_cachefix.options import Options
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.configuration import GENAI_CONFIG, LENGTH_SETTINGS, Configuration
from onnx_cachefix.run.purposes import ENCODER
from onnx_cachefix.step.ops.attention import GQA, Attend, FusedAttend
from onnx_cachefix.step.ops.op import placed
from onnx_cachefix.step.uses import width
from onnx_cachefix.targets.conventions.masked import UNPAIRED, fit_a_pair
from onnx_cachefix.targets.folder import FolderPackager
from onnx_cachefix.targets.genai_config import (
    AUDIO_CONFIG,
    DEFAULT_LENGTH,
    FRAMES,
    audio_config,
    genai_config,
    is_whisper,
    whisper_settings,
)
from onnx_cachefix.targets.genai_images import IMAGE_CONFIG, image_steps, vision_language_settings
from onnx_cachefix.targets.packager import ChunkCounts
from onnx_cachefix.targets.target import Obstacle
from onnx_cachefix.targets.text_only import encoded_obstacle, is_encoded, vision_language_obstacle


def genai_obstacle(program: Program) -> Obstacle | None:
    if is_encoded(program):
        if program.encoder and not is_whisper(program.encoder):
            return Obstacle(f"the only encoder that its runtime runs is Whisper's, of {FRAMES} frames of audio")
        if any(layer.record.visibility.window for layer in program.layers):
            return Obstacle("its runtime has no windows in a decoder that follows an encoder")
        if (obstacle := encoded_obstacle(program)) and obstacle.cured_by:
            return Obstacle(f"{obstacle.reason}, and takes only Whisper's")  # so the flag may be no cure
        return obstacle
    forms = {(state.kind, dims(state.past), state.past.dtype) for state in program.step.states}
    if not fit_a_pair([len(shape) - (shape[:1] == (1,)) for _, shape, _ in forms]):
        return Obstacle(UNPAIRED)
    return vision_language_obstacle(program)


def keep_one_window(program: Program, options: Options) -> Program:
    """The configuration has one window, so caches of any other than the commonest keep their full length."""
    evicting = {node: layer for node, layer in placed(program.step, FusedAttend).items() if layer.evicts}
    windows = Counter(layer.record.visibility.window for layer in evicting.values())
    for node, layer in evicting.items():
        replace(layer, evicts=layer.record.visibility.window == windows.most_common(1)[0][0]).put_into(node)
    return program


class GenaiPackager(FolderPackager):
    described_by = (GENAI_CONFIG,)
    takes_bfloat16 = True

    @property
    def prepares_images(self) -> bool:
        return self._image_steps is not None

    @cached_property
    def _image_steps(self) -> bytes | None:
        return image_steps(Configuration(self.copies))

    def companions(self, fixed: Bundle, layers: Sequence[Attend], chunks: ChunkCounts) -> dict[str, bytes]:
        files = super().companions(fixed, layers, chunks)
        kv_heads, head_size = self.cache_shape(layers) if layers else (1, 1)
        decoder: dict[str, Any] = {
            "filename": self.graph.name,
            "head_size": head_size,
            "num_attention_heads": layers[0].record.heads if layers else 1,
            "num_hidden_layers": len(fixed.caches) // 2,
            "num_key_value_heads": kv_heads,
        }
        if windows := {number: port.window for number, port in enumerate(fixed.caches[::2]) if port.window}:
            decoder["sliding_window"] = {
                "window_size": max(windows.values()),
                "layers": list(windows),
                # GroupQueryAttention does the sliding.
                "slide_key_value_cache": False,
                "slide_inputs": False,
            }
        if not (self.configuration.trained_length or fixed.metadata.max_positions):
            self.warnings.append(
                f"config.json has no {LENGTH_SETTINGS[0]}, so conversations end at {DEFAULT_LENGTH} tokens: "
                "add it there, or change context_length and max_length in genai_config.json"
            )
        # For beam search, the runtime shares no buffers and starts with an empty past.
        if fixed.has_other_state:
            self.warnings.append("beam search fails in genai, which would not reorder this model's other states")
        elif fixed.in_place and (windows or any(kind(port.present.producer()) != GQA for port in fixed.caches)):
            self.warnings.append("beam search fails in genai with window caches or a layer in standard operators")
        more: dict[str, Any] = {}
        if fixed.encoder is not None:
            more = whisper_settings(fixed.encoder, self.folder_names.names[ENCODER], decoder)
            files[AUDIO_CONFIG] = audio_config(fixed.encoder)
        if fixed.embeddings is not None:
            more = vision_language_settings(self.configuration, self.folder_names, decoder, fixed.token_shape[0])
            files |= {IMAGE_CONFIG: steps} if (steps := self._image_steps) else {}
        settings = genai_config(self.configuration, fixed.metadata, decoder, width(fixed.results[0]), more)
        return files | {GENAI_CONFIG: settings}
