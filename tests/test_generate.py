"""`generate` and the Decoder class."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import FUSED, LLAMA, Case, assert_refused, code_block, run, save

import onnx_cachefix
from onnx_cachefix import Decoder, UsageError
from onnx_cachefix.run.backends import HOST
from onnx_cachefix.run.bundle import open_fixed
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import NativeEngine
from onnx_cachefix.run.sampling import Sampling


@pytest.fixture
def generate(out, config):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)

    def call(*flags, path=out):
        return run("generate", path, "--tokenizer", config, "--prompt", "Hi you", "--provider", "cpu", *flags)

    return call


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tf5.27-llama", {}),
        ("tf4.57-qwen3-bf16", {}),
        ("tf4.52-qwen2-fp16", {}),
        ("tf5.27-llama", {"batch_size": 1, "sequence_length": 1, "cache_length": 40}),
        ("tf5.27-llama", {"sequence_length": 4}),
        ("tf5.27-llama", {"per_row_positions": True, "last_token_logits": True}),
        ("tf5.27-llama", {"target": "genai"}),
        ("tf5.27-llama", {"target": "optimum"}),
    ],
)
def test_the_decoder_gives_pytorchs_logits(name, options, out, config):
    onnx_cachefix.fix(Case(name).model, out, verify=False, config=config if "target" in options else None, **options)
    tokens, logits, tolerance = Case(name).reference()
    decoder = Decoder(out, cache_length=40, provider="cpu")

    for _ in range(2):
        for start, end in ((0, 9), (9, 10), (10, 11), (11, 16)):
            np.testing.assert_allclose(decoder.feed(tokens[:1, start:end]), logits[:1, end - 1], atol=tolerance)
        decoder.reset()


@pytest.mark.parametrize("target", ["onnx", FUSED])
def test_the_decoder_refuses_to_run_past_the_cache_or_a_limit(target, out):
    onnx_cachefix.fix(Case("tf5.27-gpt2").model, out, target=target, verify=False)

    for length, capacity in ((10, 10), (500, 128)):
        decoder = Decoder(out, batch_size=2, cache_length=length)
        decoder.feed(np.ones((2, capacity), int))
        with pytest.raises(UsageError, match=f"room for {capacity}"):
            decoder.feed([[1], [1]])


def test_a_file_for_a_later_onnxruntime_is_refused_though_it_would_load(out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)
    model = onnx.load(out)
    stored = {each.key: each.value for each in model.metadata_props}
    helper.set_model_props(model, stored | {"onnx_cachefix.min_onnxruntime": "9.0.0"})

    with pytest.raises(onnx_cachefix.CannotVerifyError, match=r"needs onnxruntime 9\.0\.0"):
        Decoder(save(model, out))


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_no_token_is_chosen_from_logits_that_overflowed(broken, temperature):
    sampling, rng = Sampling(temperature=temperature), np.random.default_rng(0)

    assert sampling.choose(np.array([-np.inf, 1.0]), np.array([0]), rng) == 1
    with pytest.raises(UsageError, match="not numbers"):
        sampling.choose(np.array([1.0, broken]), np.array([0]), rng)


def test_the_decoder_refuses_bad_tokens(out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)

    for tokens in ([1, 2], [[]], [[0.5]], [[-1]], [[96]]):
        with pytest.raises(UsageError):
            Decoder(out, cache_length=8).feed(tokens)


def test_bfloat16_buffers_are_bound_in_place(out):
    """The path that CUDA takes, on the few bfloat16 kernels that a CPU has."""
    table = np.arange(12).reshape(3, 4).astype(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        g (int64[1, 1] ids, int64[1] at, bfloat16[1, 1, 2, 4] key_cache_0)
          => (bfloat16[1, 1, 8] logits, bfloat16[1, 1, 2, 4] present_key_cache_0)
          <int64[2] zeros = {0, 0}, int64[3] lead = {1, 1, -1}> {
            new = Gather(table, ids)
            flat = Concat<axis = 0>(zeros, at)
            index = Reshape(flat, lead)
            present_key_cache_0 = ScatterND(key_cache_0, index, new)
            logits = Reshape(present_key_cache_0, lead)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    fixed = open_fixed(save(model, out))
    conversation = Conversation(fixed, NativeEngine(fixed, HOST), 1, 2)

    conversation.feed(np.array([[2]]), np.array([[0]]))
    (logits,) = conversation.feed(np.array([[1]]), np.array([[1]]))

    assert logits.ravel().tolist() == [8, 9, 10, 11, 4, 5, 6, 7]


def test_text_is_streamed_and_the_speed_follows(generate, out):
    result, details = generate("--max-new-tokens", 12), json.loads(generate("--max-new-tokens", 12, "--json").stdout)

    assert result.stdout == details["text"] + "\n" and len(details["text"]) > 6
    assert "12 tokens" in result.stderr and "tokens/s on CPUExecutionProvider" in result.stderr
    assert details["tokens"] == list(Decoder(out).generate(details["prompt_tokens"], 12))


def test_the_chat_template_is_used_unless_declined(generate):
    chat, plain = (json.loads(generate("--json", "--max-new-tokens", 1, *f).stdout) for f in ([], ["--no-chat"]))

    assert plain["prompt_tokens"] == [43, 76, 3, 92, 82, 88]
    assert chat["prompt_tokens"] == [1, *plain["prompt_tokens"], 29]


def test_end_of_text_stops_it(generate, config):
    tokens = json.loads(generate("--json", "--max-new-tokens", 8).stdout)["tokens"]
    (config / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, tokens[5]]}))

    stopped = json.loads(generate("--json").stdout)

    assert (stopped["tokens"], stopped["stopped"]) == (tokens[: tokens.index(tokens[5])], "end_of_text")


def test_a_seed_makes_sampling_repeatable(generate, out):
    def sample(seed):
        return list(Decoder(out).generate([43, 76], 16, temperature=1.0, seed=seed))

    assert sample(1) == sample(1) != sample(2)
    flags = "--temperature", 1, "--seed", 1, "--max-new-tokens", 16
    assert generate(*flags).stdout == generate(*flags).stdout != generate(*flags[4:]).stdout


def test_it_does_not_run_past_the_cache(generate):
    assert_refused(generate("--cache-length", 10, "--max-new-tokens", 4), 2, "do not fit the 10 positions")
    result = generate("--cache-length", 10, "--json")
    assert len(json.loads(result.stdout)["tokens"]) == 3 and "no room" in result.stderr


def test_it_needs_a_fixed_file_and_a_tokenizer(generate, out, config):
    assert_refused(generate(path=LLAMA.model), 2, "not a fixed model")
    assert_refused(run("generate", out, "--prompt", "Hi"), 2, "--tokenizer")
    (config / "tokenizer.json").write_text("{}")
    assert_refused(generate(), 2, "tokenizer.json")


def test_a_folder_brings_its_tokenizer(generate, tmp_path, config):
    onnx_cachefix.fix(LLAMA.model, tmp_path / "folder", target="transformers-js", config=config, verify=False)

    assert run("generate", tmp_path / "folder", "--prompt", "Hi you").stdout == generate().stdout


def test_the_manuals_example(out, monkeypatch):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)
    monkeypatch.chdir(out.parent)
    scope = {}

    exec(code_block("docs/generating.md", "python", 2), scope)

    assert scope["second"] == list(Decoder(out).generate([1, 43, 76, *scope["first"], 1, 92, 82], 16, stop=2)) != []
    assert scope["logits"].shape == (1, 3, 96) and scope["answers"][0] == scope["first"]


def test_the_references_example(tmp_path, monkeypatch, capsys):
    save(onnx.load(LLAMA.model), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)

    exec(code_block("docs/reference.md", "python"), {})

    assert len(json.loads(capsys.readouterr().out)) == 16
