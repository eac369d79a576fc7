"""A folder for optimum-onnx."""

from collections.abc import Sequence
from pathlib import Path

from onnx_cachefix.conventions.call import Call
from onnx_cachefix.conventions.encoded import KeptContextCall
from onnx_cachefix.conventions.masked import AnyFirstPastCall, GrowingCall
from onnx_cachefix.conventions.sizes import Sizes
from onnx_cachefix.files.configuration import Configuration
from onnx_cachefix.interface.fixed import MERGED_DECODER, FixedModel
from onnx_cachefix.ops.attention import Attend, Attention
from onnx_cachefix.options import Options
from onnx_cachefix.program import Program
from onnx_cachefix.targets.encoded import encoded_obstacle, is_encoded
from onnx_cachefix.targets.folder import FolderPackager
from onnx_cachefix.targets.text_only import text_only_obstacle

# optimum-onnx 0.1 reads head_dim and num_key_value_heads for these model types alone, and guesses for the others.
READS_HEAD_DIM = {"gemma", "gemma3", "gemma3_text", "gpt_oss", "nemotron"}
READS_KV_HEADS = READS_HEAD_DIM | {
    *("arcee", "cohere", "deepseek_v3", "falcon", "glm", "gpt_bigcode", "granite", "helium", "llama", "mistral"),
    *("qwen2", "qwen3", "qwen3_moe", "smollm3", "stablelm"),
}


def optimum_obstacle(program: Program) -> str | None:
    if is_encoded(program):
        return encoded_obstacle(program)
    if (obstacle := text_only_obstacle(program)) is None and program.step.states:
        return "its runtime keeps only keys and values between calls, and this model has other state"
    return obstacle


def optimum_convention(program: Program, sizes: Sizes, options: Options, config: Configuration) -> Call:
    if program.attended:
        return KeptContextCall(program, sizes)
    return (AnyFirstPastCall if _misjudges_cache(config, program.layers[0].record) else GrowingCall)(program, sizes)


class OptimumPackager(FolderPackager):
    decoder_graph = Path(MERGED_DECODER)

    def companions(self, fixed: FixedModel, layers: Sequence[Attend], data_files: int) -> dict[str, bytes]:
        files = super().companions(fixed, layers, data_files)
        self.cache_shape(layers)
        if _misjudges_cache(self.configuration, layers[0].record):
            self.warnings.append(
                "optimum guesses this model's cache shape wrongly: on CUDA, pass it use_io_binding=False"
            )
        return files


def _misjudges_cache(config: Configuration, record: Attention) -> bool:
    """Whether the runtime would build its first, empty cache in another shape than the model's."""
    family, hidden = str(config.model.get("model_type")), config.size(("hidden_size", "n_embd", "d_model"))
    heads_right = family in READS_KV_HEADS or record.heads == record.kv_heads
    width_right = family in READS_HEAD_DIM or hidden is None or hidden[1] // record.heads == record.key_dim
    return not (heads_right and width_right)
