"""What onnxruntime's real CUDA provider does with our files. It runs over the stand-in, so no number is checked."""

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest
from contract import Export
from launches import is_captured, take_trace, trace_step
from support import LLAMA, WIDE, Case, operators, save, wide_and_tied
from test_fused_attention import rotary_model

import onnx_cachefix
from onnx_cachefix.run.bundle import model_in, open_fixed
from onnx_cachefix.run.choice import choose_backend
from onnx_cachefix.run.engines import NativeEngine

pytestmark = pytest.mark.devices
GEMMA = "tf4.52-gemma-bf16"
BF16_DELTA = "tf5.27-qwen3.5-bf16"
# Each case, and the type to convert it to.
HALF = [
    (GEMMA, None),
    (GEMMA, "float16"),
    ("tf4.57-qwen3-bf16", None),
    ("tf5.27-phi3-unoptimized", None),
    ("tf4.52-qwen2-fp16", None),
    ("tf5.27-gemma2-softcap", "float16"),
    ("tf5.27-gpt2", "float16"),
    ("hand-alibi", "float16"),
    ("hand-interleaved", "float16"),
    ("hand-sinks", "float16"),
]
BFLOAT16 = (GEMMA, "tf4.57-qwen3-bf16", "tf5.27-phi3-unoptimized")
SINGLE = [(GEMMA, "float32"), (LLAMA.name, None)]
PINNED = {"batch_size": 1, "sequence_length": 1, "cache_length": 1024}
FLAGS = {"last_token_logits": True, "per_row_positions": True}
BUFFERED = {
    "onnx": {},
    "onnx-flags": FLAGS,
    "onnx-pinned": PINNED,
    "onnxruntime": {"target": "onnxruntime"},
    "onnxruntime-flags": {"target": "onnxruntime", **FLAGS},
    "onnxruntime-pinned": {"target": "onnxruntime", **PINNED},
    "genai": {"target": "genai"},
    "genai-flags": {"target": "genai", "last_token_logits": True},
}
GROWING = {
    "optimum": {"target": "optimum"},
    "transformers-js-flags": {"target": "transformers-js", "last_token_logits": True},
}
VARIANTS = BUFFERED | GROWING
# The kernel that repeats a cache for each head of a group.
EXPANSION = "Ungroup"


@pytest.fixture
def fixed(tmp_path):
    def make(name, dtype, variant, **flags):
        options, output = VARIANTS[variant] | flags, tmp_path / "fixed"
        if not variant.startswith("onnx"):
            (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
            options["config"] = tmp_path
        if variant in GROWING and name in BFLOAT16:  # those runtimes have no bfloat16
            dtype = dtype or "float16"
        onnx_cachefix.fix(Case(name).model, output, verify=False, dtype=dtype, **options)
        return model_in(output)

    return make


def assert_decodes(path):
    """A prompt and a step, in a batch if the file allows."""
    decoder = onnx_cachefix.Decoder(path, batch_size=open_fixed(path).batch_size or 2, provider="cuda")
    for count in (5, 1):
        assert decoder.feed(np.ones((decoder.batch_size, count), int)).shape == (decoder.batch_size, 96)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("name", "dtype"), HALF)
def test_a_half_precision_file_runs_wholly_on_the_device(name, dtype, variant, fixed):
    path = fixed(name, dtype, variant)

    assert_decodes(path)
    assert NativeEngine(open_fixed(path), choose_backend("cuda", None).backend).arithmetic_on_cpu() == []
    if variant in BUFFERED:
        # Whether the length divides by 8 decides the attention kernel.
        short, long = (trace_step(path, length=length) for length in (64, 123))
        assert short.upload + short.download == [] and is_captured(path)
        assert not [kernel for kernel in short.launch + long.launch if EXPANSION in kernel]
        assert sum(long.copy) == sum(short.copy)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("name", "dtype"), SINGLE)
def test_a_float32_file_runs(name, dtype, variant, fixed):
    assert_decodes(fixed(name, dtype, variant))


@pytest.mark.parametrize("flags", [{}, {"quantize": "int4"}], ids=str)
@pytest.mark.parametrize("head", [8, 16, 24])
def test_rotations_that_we_left_outside_attention_stay_there(head, flags, tmp_path, out):
    """Folded in, heads of 8 and 24 would fail, and those of 16 would be turned by their slots."""
    source = save(rotary_model(head, own_positions=head == 16), tmp_path / "source.onnx")
    onnx_cachefix.fix(source, out, verify=False, dtype="float16", target="onnxruntime", **flags)
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")

    choose_backend("cuda", None).backend.open_session(str(out), options)

    assert operators(tmp_path / "optimised.onnx")["RotaryEmbedding"] == 2
    assert [kernel for kernel in trace_step(out).launch if "Rotary" in kernel]


@pytest.mark.parametrize("name", ["hand-bucket-bias", "hand-moe", "hand-ring", "hand-shared", "post-int8"])
def test_fallbacks_and_unusual_layers_run(name, fixed):
    assert_decodes(fixed(name, None, "onnx"))


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("flags", [{"quantize": "int4"}, {"quantize": "int8"}, {"tie_weights": True}], ids=str)
@pytest.mark.parametrize("name", [GEMMA, "tf4.52-qwen2-fp16", LLAMA.name])
def test_quantised_and_tied_weights_run(name, flags, target, out):
    onnx_cachefix.fix(Case(name).model, out, verify=False, target=target, **flags)

    assert_decodes(out)


def test_integer_products_are_left_to_the_cpu(out):
    verification = onnx_cachefix.fix(LLAMA.model, out, quantize="w8a8")["verification"]

    assert verification["provider"] == onnx_cachefix.Decoder(out).provider == "CPUExecutionProvider"
    with pytest.raises(onnx_cachefix.CannotVerifyError, match="w8a8"):
        onnx_cachefix.Decoder(out, provider="cuda")


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_scales_that_are_bytes_cost_no_launch(dtype, is_tied, tmp_path, monkeypatch):
    source = wide_and_tied(tmp_path) if is_tied else WIDE
    flags = {"verify": False, "quantize": "int4", "dtype": dtype, "batch_size": 1}
    onnx_cachefix.fix(source, compact := tmp_path / "compact.onnx", **flags)
    monkeypatch.setattr("onnx_cachefix.weights.quantise.compact_matrix", lambda *_: None)
    onnx_cachefix.fix(source, plain := tmp_path / "plain.onnx", **flags)

    assert operators(compact)["Mul"] > operators(plain)["Mul"]
    assert len(trace_step(compact).launch) == len(trace_step(plain).launch)
    assert NativeEngine(open_fixed(compact), choose_backend("cuda", None).backend).arithmetic_on_cpu() == []


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("tf5.27-lfm2-merged", "float16"), ("tf5.27-mamba", "float16"), ("tf5.27-qwen3.5", "float16"), (BF16_DELTA, None)],
)
def test_half_precision_histories_and_recurrences_load_on_the_device(name, dtype, target, out):
    onnx_cachefix.fix(Export("state", name).model, out, verify=False, dtype=dtype, target=target)

    assert NativeEngine(open_fixed(out), choose_backend("cuda", None).backend).arithmetic_on_cpu() == []
    if target == "onnxruntime":  # a Conv runs in cuDNN, whose convolutions the stand-in lacks
        assert_decodes(out)


@pytest.mark.parametrize("flags", [{}, {"batch_size": 1}], ids=str)
def test_window_sized_caches_run(flags, out):
    source = Case("tf5.27-gemma3-window12").model
    onnx_cachefix.fix(source, out, verify=False, dtype="float16", target="onnxruntime", window_caches=True, **flags)

    assert_decodes(out)
    assert is_captured(out)


def test_the_stand_in_shows_an_expansion_and_a_copy_from_the_host(out):
    """Both faults, written by hand, so that the checks above are known to see them."""
    model = onnx.parser.parse_model("""
        <ir_version: 11, opset_import: ["": 23]>
        g (float16[1, 4, 1, 16] q, float16[1, 2, n, 16] k, float16[1, 1, 1, n] mask, int64[1] at)
          => (float16[1, 4, 1, 16] y, int64[4] z) {
            y = Attention(q, k, k, mask)
            shape = Shape(k)
            z = Sub(at, shape)
        }""")
    step = trace_step(save(model, out))

    assert any(EXPANSION in kernel for kernel in step.launch) and step.upload and not is_captured(out)


@pytest.mark.parametrize(("variant", "limit"), [("onnx", 26 + 2 * 19), ("onnxruntime", 9 + 2 * 9)])
def test_a_model_far_from_float16s_limit_takes_few_launches(variant, limit, out):
    """Some for the step, and some for each of the two layers: with thirty, that is 596 and 279.

    Taking a start as well as each token's position costs one more, which naming the role saves.
    """
    flags = {"batch_size": 1, "last_token_logits": True} if variant == "onnxruntime" else {}
    for role, more in (("cache_position=positions", 0), ((), 1)):
        onnx_cachefix.fix(LLAMA.model, out, verify=False, dtype="float16", target=variant, role=role, **flags)

        assert len(trace_step(out).launch) <= limit + more


@pytest.mark.parametrize("variant", ["onnx", "genai", "optimum"])
def test_the_decoder_keeps_its_caches_on_the_device(variant, fixed):
    decoder = onnx_cachefix.Decoder(fixed(GEMMA, None, variant), provider="cuda")
    decoder.feed(np.ones((1, 100), int))
    take_trace()

    decoder.feed([[1]])

    step, mask_bytes, logits_bytes = take_trace(), 8 * 101, 2 * 96
    assert sum(step.upload) <= mask_bytes + 64 and sum(step.download) == logits_bytes


@pytest.mark.parametrize("variant", ["onnxruntime", "genai"])
def test_caches_that_the_cpu_reads_are_fetched_for_each_call(variant, fixed):
    """A float32 GroupQueryAttention runs on the CPU, where a cache that was bound once would stay as it was then."""
    # The stand-in computes nothing, so positions worked out from a start would be stale memory, which the CPU checks.
    path = fixed(LLAMA.name, None, variant, role=["cache_position=positions"])
    decoder = onnx_cachefix.Decoder(path, cache_length=50, provider="cuda")
    decoder.feed([[1]])
    take_trace()

    decoder.feed([[1]])

    cache_bytes = 2 * 50 * 16 * 4
    assert take_trace().download.count(cache_bytes) == 4
