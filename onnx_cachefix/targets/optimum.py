"""A folder for optimum-onnx."""

from collections.abc import Sequence

from onnx_cachefix.analysis.program import Program
from onnx_cachefix.errors import UsageError
from onnx_cachefix.options import Options, PathLike
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.configuration import GENAI_CONFIG, Configuration, dump
from onnx_cachefix.step.ops.attention import Attend, Attention
from onnx_cachefix.targets.conventions.call import Call
from onnx_cachefix.targets.conventions.declare import Sizes
from onnx_cachefix.targets.conventions.encoded import KeptContextCall
from onnx_cachefix.targets.conventions.masked import AnyFirstPastCall, GrowingCall
from onnx_cachefix.targets.folder import HEADS, FolderPackager
from onnx_cachefix.targets.packager import ChunkCounts
from onnx_cachefix.targets.target import Obstacle
from onnx_cachefix.targets.text_only import encoded_obstacle, is_encoded, text_only_obstacle

# optimum-onnx 0.1 reads head_dim and num_key_value_heads for these model types alone, and guesses for the others.
READS_HEAD_DIM = {"gemma", "gemma3", "gemma3_text", "gpt_oss", "nemotron"}
READS_KV_HEADS = READS_HEAD_DIM | {
    *("arcee", "cohere", "deepseek_v3", "falcon", "glm", "gpt_bigcode", "granite", "helium", "llama", "mistral"),
    *("qwen2", "qwen3", "qwen3_moe", "smollm3", "stablelm"),
}


def optimum_obstacle(program: Program) -> Obstacle | None:
    if is_encoded(program):
        return encoded_obstacle(program)
    if (obstacle := text_only_obstacle(program)) is None and program.step.states:
        return Obstacle("its runtime keeps only keys and values between calls, and this model has other state")
    return obstacle


def optimum_convention(program: Program, sizes: Sizes, options: Options, config: Configuration) -> Call:
    if program.attended:
        return KeptContextCall(program, sizes)
    return (AnyFirstPastCall if _misjudges_cache(config, program.layers[0].record) else GrowingCall)(program, sizes)


class OptimumPackager(FolderPackager):
    def __init__(self, output: PathLike, options: Options) -> None:
        if options.encoder is not None and options.last_token_logits:
            raise UsageError(
                "--last-token-logits cannot go with --target optimum for an encoder-decoder: on CUDA its runtime "
                "takes logits for every token."
            )
        super().__init__(output, options)

    def copied_files(self) -> dict[str, bytes]:
        """Return them with the tokenizer's settings as transformers 4 reads them, which optimum pins."""
        files, saved = super().copied_files(), self.configuration.parse("tokenizer_config.json")
        settings = dict(saved)
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        return files if settings == saved else files | {"tokenizer_config.json": dump(settings)}

    def companions(self, fixed: Bundle, layers: Sequence[Attend], chunks: ChunkCounts) -> dict[str, bytes]:
        files, (heads, width) = super().companions(fixed, layers, chunks), self.cache_shape(layers)
        if self.is_config_derived:
            family = self.configuration.model.get("model_type")
            self.warnings.append(
                f"config.json was made from {GENAI_CONFIG}, with the model_type '{family}': "
                "if transformers knows the model by another, pass --config"
            )
        if fixed.context_ports:
            files |= _stating_cache_shape(self.configuration, heads, width)
        elif _misjudges_cache(self.configuration, layers[0].record):
            self.warnings.append(
                "optimum guesses this model's cache shape wrongly: on CUDA, pass it use_io_binding=False"
            )
        return files


def _stating_cache_shape(config: Configuration, heads: int, width: int) -> dict[str, bytes]:
    """Return config.json with the sizes from which the runtime allocates an encoder-decoder's caches, if it lacks them.

    It takes a head to be `hidden_size` over `num_attention_heads`, which transformers reads as the encoder's sizes.
    """
    wanted = {"hidden_size": heads * width, "num_attention_heads": heads}
    stated = config.size(("hidden_size", "d_model")), config.size(("encoder_attention_heads", *HEADS))
    if [each and each[1] for each in stated] == [*wanted.values()]:
        return {}
    return {"config.json": dump(config.parse("config.json") | wanted)}


def _misjudges_cache(config: Configuration, record: Attention) -> bool:
    """Whether the runtime would build its first, empty cache in another shape than the model's."""
    family, hidden = str(config.model.get("model_type")), config.size(("hidden_size", "n_embd", "d_model"))
    heads_right = family in READS_KV_HEADS or record.heads == record.kv_heads
    width_right = family in READS_HEAD_DIM or hidden is None or hidden[1] // record.heads == record.key_dim
    return not (heads_right and width_right)
