"""CUDA on a real card (`make test-gpu`). The numbers are held against PyTorch's, or against float32 on the CPU."""

from itertools import product

import numpy as np
import onnxruntime as ort
import pytest
from agreement import assert_agrees
from contract import Export
from heads import REAL
from mixtures import Spelling, llama_with
from pairs import BART, T5, WHISPER, greedy_by_decoder
from support import FIXTURES, LLAMA, WIDE, Case, operators, save, with_logits_far_from_zero
from synthetic import VOCABULARY, Spec, build
from test_exports import FREED
from test_rules import ANY_SIZE, ONE_TOKEN

import onnx_cachefix
from onnx_cachefix import Decoder

pytestmark = pytest.mark.gpu
CUDA = "CUDAExecutionProvider"
FUSED = {"target": "onnxruntime"}
ONE_ROW = {**FUSED, "batch_size": 1, "last_token_logits": True}
BUFFERED = {"default": {}, "fused": FUSED, "fused-one-row": ONE_ROW}
VARIANTS = {
    **BUFFERED,
    "fused-steps": {**FUSED, "sequence_length": 1, "per_row_positions": True},
    "genai": {"target": "genai"},
    "optimum": {"target": "optimum"},
}
SOME = ["tf5.27-llama", "tf4.52-qwen2-fp16", "tf4.57-qwen3-bf16", "tf4.52-gemma-bf16", "tf5.27-gemma2-softcap"]


def fix_on_card(source, out, **flags):
    """Returns the check that ran there."""
    if flags.get("target") in ("genai", "optimum"):
        (out.parent / "config.json").write_text('{"eos_token_id": 2}')
        flags["config"] = out.parent
    report = onnx_cachefix.fix(source, out, provider="cuda", assume_complete=True, **flags)
    check = report["verification"]["checks"][-1]
    assert check["provider"] == CUDA
    return check


def half_for(facts):
    return "float16" if facts["dtype"] == "float32" else None


def logits_after(decoder, tokens, sizes):
    """[rows, calls, vocabulary]: the next logits after each call."""
    calls = np.split(tokens[: decoder.batch_size], np.cumsum(sizes), axis=1)[:-1]
    return np.stack([decoder.feed(call) for call in calls], axis=1)


def assert_gives_pytorchs_logits(path, case, *, half, rows=3):
    tokens, logits, _ = case.reference()
    sizes = [9, 1, 1, 17, *[1] * 12, 3, *[1] * 12]
    found = logits_after(Decoder(path, batch_size=rows, cache_length=61, provider="cuda"), tokens, sizes)
    assert_agrees(found, logits[:rows, np.cumsum(sizes) - 1], half=half)


@pytest.mark.parametrize("variant", BUFFERED)
@pytest.mark.parametrize("case", FREED, ids=lambda case: case.name)
def test_each_export_gives_pytorchs_logits_in_half_precision(case, variant, out):
    check = fix_on_card(case.model, out, dtype=half_for(case.facts), **BUFFERED[variant])

    assert check["precision"] != "float32"
    assert_gives_pytorchs_logits(out, case, half=True, rows=BUFFERED[variant].get("batch_size", 3))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", SOME)
def test_each_target_runs_wholly_on_the_card(name, variant, out):
    dtype = "float16" if variant == "optimum" else half_for(Case(name).facts)

    assert fix_on_card(Case(name).model, out, dtype=dtype, **VARIANTS[variant])["arithmetic_on_cpu"] == []
    assert_gives_pytorchs_logits(out, Case(name), half=True, rows=1)


@pytest.mark.parametrize(("flags", "on_cpu"), [({}, []), (FUSED, ["GroupQueryAttention"])], ids=str)
def test_float32_is_exact_and_what_falls_to_the_cpu_is_named(flags, on_cpu, out):
    assert fix_on_card(LLAMA.model, out, **flags)["arithmetic_on_cpu"] == on_cpu
    assert_gives_pytorchs_logits(out, LLAMA, half=False)


@pytest.mark.parametrize("variant", BUFFERED)
def test_bfloat16s_own_rounding_is_no_disagreement(variant, tmp_path, out):
    check = fix_on_card(with_logits_far_from_zero(tmp_path / "source.onnx"), out, **BUFFERED[variant])

    assert 0.1 < check["error"] < check["tolerance"] < 2.5 * check["error"]


def assert_follows_the_cpu(source, path, rows, sizes):
    """Each token is held to the limit, since a kernel's fault may begin at one length and end at another."""
    onnx_cachefix.fix(source, exact := source.with_name("exact.onnx"), provider="cpu")
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(rows, sum(sizes)))
    found, expected = (
        logits_after(Decoder(each, batch_size=rows, provider=provider, threads=1), tokens, sizes)
        for each, provider in ((path, "cuda"), (exact, "cpu"))
    )
    assert np.sqrt(np.mean((found - expected) ** 2, axis=-1)).max() < 0.02 * expected.std()


LONG = [1, 1, 55, *[1] * 80, 115, *[1] * 8, 760, *[1] * 8, 2, 1]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("model", REAL)
def test_the_heads_of_real_models_follow_the_cpu_past_a_thousand_tokens(model, variant, tmp_path, out):
    source, flags = REAL[model].write(tmp_path / "source.onnx"), VARIANTS[variant]

    fix_on_card(source, out, dtype="float16", **flags)

    assert variant != "fused" or REAL[model].sinks or operators(out)["GroupQueryAttention"] == 2
    assert_follows_the_cpu(source, out, 1 if variant in ("fused-one-row", "genai") else 2, LONG)


@pytest.mark.parametrize("variant", ["fused", "fused-one-row"])
@pytest.mark.parametrize("model", [name for name, heads in REAL.items() if heads.window and not heads.sinks])
def test_window_sized_caches_follow_the_cpu(model, variant, tmp_path, out):
    source = REAL[model].write(tmp_path / "source.onnx")

    fix_on_card(source, out, dtype="float16", window_caches=True, **VARIANTS[variant])

    assert_follows_the_cpu(source, out, VARIANTS[variant].get("batch_size", 2), LONG)


@pytest.mark.parametrize("variant", ["default", "fused-one-row"])
@pytest.mark.parametrize(("quantize", "block_size"), [("int4", 32), ("int4", 64), ("int4", 128), ("int8", 32)])
@pytest.mark.parametrize("source", ["float32", "float16", "bfloat16", "wide", "gemma"])
def test_quantised_weights_are_verified(source, quantize, block_size, variant, tmp_path, out):
    path = {"bfloat16": Case("tf4.52-gemma-bf16").model, "wide": WIDE}.get(source, LLAMA.model)
    path = REAL["gemma"].write(tmp_path / "source.onnx") if source == "gemma" else path
    dtype = None if source in ("float32", "bfloat16") else "float16"

    check = fix_on_card(path, out, dtype=dtype, quantize=quantize, block_size=block_size, **VARIANTS[variant])

    assert "MatMulNBits" not in check["arithmetic_on_cpu"]


@pytest.mark.parametrize("quantize", [None, "int4", "int8"])
@pytest.mark.parametrize(
    "spelling",
    [{}, {"biases": True}, {"pairing": "neighbours"}, {"pairing": "none", "curve": "gelu"}, {"shares": "raw"}],
    ids=str,
)
def test_fused_experts_are_verified(spelling, quantize, tmp_path, out):
    source = llama_with(Spelling(width=128, inner=256, **spelling), tmp_path / "source.onnx")

    assert fix_on_card(source, out, dtype="float16", quantize=quantize, **FUSED)["arithmetic_on_cpu"] == []


@pytest.mark.parametrize("flags", [{}, FUSED], ids=str)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *product(["lfm2-merged", "mamba", "deepseek-v3", "granite-swa"], [None, "float16"]),
        *product(["qwen3.5", "qwen3.5-bf16"], [None]),
    ],
)
def test_other_states_are_verified(name, dtype, flags, out):
    export = Export("state", f"tf5.27-{name}")

    fix_on_card(export.model, out, dtype=dtype, reference=export.reference, **flags)


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("name", ["books-first", "frames", "frames-attention", "gru-time-first", "lstm", "prefix"])
def test_models_of_frames_and_recurrent_cells_are_verified(name, dtype, out):
    fix_on_card(FIXTURES / "speech" / name / "model.onnx", out, dtype=dtype)


@pytest.mark.parametrize("name", [*ANY_SIZE, *ONE_TOKEN])
def test_each_mapping_rule_is_verified(name, tmp_path, out):
    source = save(build(Spec(layers=1, extra=(ANY_SIZE | ONE_TOKEN)[name])), tmp_path / "source.onnx")

    fix_on_card(source, out)


@pytest.mark.parametrize(
    ("pair", "target"), [*product([T5, WHISPER], ["onnx", "onnxruntime"]), (BART, "optimum")], ids=str
)
def test_an_encoder_decoder_gives_pytorchs_tokens(pair, target, tmp_path):
    out, report = pair.fix(tmp_path, target, provider="cuda")
    inputs, tokens = pair.greedy()

    assert report["verification"]["provider"] == CUDA
    assert greedy_by_decoder(out, inputs, tokens[:, :1], tokens.shape[1] - 1) == tokens.tolist()


class Loop:
    """A user's own loop of single tokens, with everything bound on the card."""

    def __init__(self, path, length, *, captured):
        providers = [(CUDA, {"enable_cuda_graph": str(int(captured))})]
        self.session = ort.InferenceSession(path, providers=providers, enable_fallback=False)
        self.binding, self.held = self.session.io_binding(), {}
        sizes = {"batch_size": 1, "sequence_length": 1, "cache_length": length}
        for each in (*self.session.get_inputs(), *self.session.get_outputs()):
            zeros = np.zeros([sizes.get(dim, dim) for dim in each.shape], each.type[7:-1].replace("float16", "e"))
            name = each.name.removeprefix("present_")
            self.held.setdefault(name, ort.OrtValue.ortvalue_from_numpy(zeros, "cuda"))
        for each in self.session.get_inputs():
            self.binding.bind_ortvalue_input(each.name, self.held[each.name])
        for each in self.session.get_outputs():
            self.binding.bind_ortvalue_output(each.name, self.held[each.name.removeprefix("present_")])

    def __call__(self, token, position):
        ids, slots = (self.held[each.name] for each in self.session.get_inputs()[:2])
        ids.update_inplace(np.array([[token]]))
        slots.update_inplace(np.array([position]))
        self.session.run_with_iobinding(self.binding)
        return self.held[self.session.get_outputs()[0].name].numpy().astype(np.float32).ravel()


@pytest.mark.parametrize("variant", BUFFERED)
@pytest.mark.parametrize("model", ["smollm2", "llama2", "gemma", "gemma2", "gpt-oss", "phi3"])
def test_a_captured_step_follows_the_positions_and_gives_nan_past_the_end(model, variant, tmp_path, out):
    source, length = REAL[model].write(tmp_path / "source.onnx"), 600
    fix_on_card(source, out, dtype="float16", **BUFFERED[variant])
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=length)
    onnx_cachefix.fix(source, exact := tmp_path / "exact.onnx", verify=False)
    expected, loop = Decoder(exact, provider="cpu").feed([tokens], all_logits=True)[0], Loop(out, length, captured=True)

    found = np.array([loop(token, position) for position, token in enumerate(tokens)])

    assert np.sqrt(np.mean((found - expected) ** 2, axis=-1)).max() < 0.02 * expected.std()
    assert np.isnan(loop(1, length)).all() and np.isnan(loop(1, 3 * length)).all()


@pytest.mark.parametrize("flags", [{}, FUSED], ids=str)
def test_generating_gives_the_cpus_tokens(flags, out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False, per_row_positions=True, **flags)
    prompts = [[5, 6, 7], [9] * 20, [4]]

    def answers(provider):
        decoder = Decoder(out, provider=provider)
        first = list(decoder.generate(prompts[0], 140))  # the cache grows once
        other = decoder.fork()
        decoder.rewind(10)
        return first, list(decoder.generate([8], 9)), list(other.generate([8], 9)), decoder.generate_batch(prompts, 9)

    assert answers("cuda") == answers("cpu")
