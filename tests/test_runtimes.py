"""The real runtimes load the folders made from tiny exports (`make test-runtimes`)."""

import json
import shlex
import subprocess
from functools import partial

import onnx
import pytest
from browser import greedy_in_browser
from outside import SCRIPTS, greedy, greedy_here, output_of, with_scripts
from peers import python
from support import LLAMA, WIDE, Case, code_block, run, save_external, write_configuration

import onnx_cachefix

pytestmark = pytest.mark.runtimes
TARGETS = ["genai", "optimum", "transformers-js"]
PROMPTS = [[5, 9, 33, 70, 41, 8, 17, 64, 12], [44, 7], [90, 23, 51, 6, 30]]
# With no setting but a length and a seed.
ANSWER = """
import json, sys, onnxruntime_genai as og
model, prompt = og.Model(sys.argv[1]), json.loads(sys.argv[2])
og.Tokenizer(model)
params = og.GeneratorParams(model)
params.set_search_options(max_length=len(prompt) + 16, random_seed=0)
generator = og.Generator(model, params)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
print(generator.get_sequence(0)[len(prompt) :].tolist())
"""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("tf5.27-llama", False),
        ("tf4.52-gemma3-hybrid", True),
        ("tf5.27-gpt2", True),
        ("hand-alibi", False),
        ("tf5.27-gpt-oss", True),
    ],
)
def test_a_padded_batch_gives_each_prompts_own_tokens(target, name, last, tmp_path, out):
    case = Case(name)
    source = save_external(onnx.load(case.model), tmp_path / "model.onnx")
    config = write_configuration(tmp_path / "config", case)
    onnx_cachefix.fix(source, out, assume_complete=True)  # test_exports.py holds this file to PyTorch's logits
    onnx_cachefix.fix(
        source, tmp_path / "folder", target=target, config=config, last_token_logits=last, assume_complete=True
    )

    assert greedy(target, tmp_path / "folder", PROMPTS) == [greedy_here(out, [prompt])[0] for prompt in PROMPTS]


@pytest.mark.parametrize("target", TARGETS)
def test_a_converted_bfloat16_export_runs(target, tmp_path):
    folder, config = tmp_path / "folder", write_configuration(tmp_path / "config")
    onnx_cachefix.fix(Case("tf4.57-qwen3-bf16").model, folder, target=target, config=config, dtype="float16")

    assert greedy(target, folder, PROMPTS[:1])[0][:4] == greedy_here(folder, PROMPTS[:1])[0][:4]


@pytest.mark.parametrize(("name", "last"), [("tf5.27-gpt2", False), ("tf5.27-gpt2", True), (LLAMA.name, False)])
def test_optimum_binds_its_buffers_unless_a_warning_says_that_it_cannot(name, last, tmp_path):
    folder, config = tmp_path / "folder", write_configuration(tmp_path / "config", Case(name))
    report = onnx_cachefix.fix(Case(name).model, folder, target="optimum", config=config, last_token_logits=last)
    command = [python("optimum"), SCRIPTS / "run_transformers.py", "optimum", folder, str(PROMPTS[:1]), "32", "bind"]

    bound = subprocess.run(command, capture_output=True, text=True)

    is_warned = any("use_io_binding=False" in warning for warning in report["warnings"])
    assert is_warned == (name == LLAMA.name) == (bound.returncode != 0)
    assert is_warned or json.loads(bound.stdout.splitlines()[-1]) == greedy_here(folder, PROMPTS[:1])


def test_optimum_reads_a_tokenizer_that_transformers_5_saved(tmp_path, config):
    saved = {"tokenizer_class": "TokenizersBackend", "eos_token": "</s>", "extra_special_tokens": ["<s>"]}
    (config / "tokenizer_config.json").write_text(json.dumps(saved))
    onnx_cachefix.fix(LLAMA.model, tmp_path / "folder", target="optimum", config=config, verify=False)
    script = "import transformers; print(transformers.AutoTokenizer.from_pretrained('folder').all_special_tokens)"

    assert output_of(python("optimum"), "-c", script, cwd=tmp_path).strip() == "['</s>', '<s>']"


def test_genai_heeds_the_tokenizers_end_token_and_the_checkpoints_sampling(tmp_path, config):
    def answer():
        onnx_cachefix.fix(LLAMA.model, tmp_path / "folder", target="genai", config=config, verify=False)
        return json.loads(output_of(python("genai"), "-c", ANSWER, tmp_path / "folder", PROMPTS[0]))

    best = answer()
    (config / "generation_config.json").write_text('{"do_sample": true, "temperature": 50, "top_k": 1000}')
    drawn = answer()
    (config / "generation_config.json").unlink()
    end = next(token for token in best if token not in (best[0], 3))
    saved = {"tokenizer_class": "TokenizersBackend", "eos_token": chr(29 + end)}
    (config / "tokenizer_config.json").write_text(json.dumps(saved))

    assert drawn != best and len(best) == 16
    assert [token for token in answer() if token != end] == best[: best.index(end)]


def test_transformers_js_feeds_a_multi_query_model(tmp_path):
    case, folder = Case("tf4.52-gemma-bf16"), tmp_path / "folder"
    config = write_configuration(tmp_path / "config", model_type="falcon", multi_query=True, num_key_value_heads=None)
    onnx_cachefix.fix(case.model, folder, target="transformers-js", config=config, dtype="float32")

    assert greedy("transformers-js", folder, PROMPTS[:1]) == greedy_here(folder, PROMPTS[:1])


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]},
        {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": {}},
        {"model_type": "gemma3_text"},  # its positions would start at 1
    ],
    ids=lambda settings: settings["model_type"],
)
def test_transformers_js_runs_any_model_type(settings, tmp_path):
    case, folder = Case("tf5.27-gpt2"), tmp_path / "folder"
    config = write_configuration(tmp_path / "config", case, **settings)
    onnx_cachefix.fix(case.model, folder, target="transformers-js", config=config, verify=False)

    assert greedy("transformers-js", folder, PROMPTS[:1]) == greedy_here(folder, PROMPTS[:1])


@pytest.mark.parametrize(
    ("name", "windows"), [(LLAMA.name, False), ("hand-alibi", False), ("tf4.52-gemma3-hybrid", True)]
)
def test_genai_searches_beams_unless_a_warning_says_that_it_cannot(name, windows, tmp_path, config):
    folder = tmp_path / "folder"
    report = onnx_cachefix.fix(
        Case(name).model, folder, target="genai", config=config, window_caches=windows, assume_complete=True
    )

    search = [python("genai"), SCRIPTS / "run_genai.py", folder, str(PROMPTS[:1]), "8", "3"]
    has_failed = subprocess.run(search, capture_output=True).returncode != 0

    assert has_failed == any("beam search" in warning for warning in report["warnings"]) == (name != LLAMA.name)


@pytest.mark.parametrize("generate", [greedy_in_browser, partial(greedy, "transformers-js")], ids=["chromium", "node"])
def test_transformers_js_reads_weights_in_chunks(generate, tmp_path, config, out, monkeypatch):
    monkeypatch.setattr("onnx_cachefix.graph.write.CHUNK_BYTES", 13_000)
    source = save_external(onnx.load(LLAMA.model), tmp_path / "model.onnx")
    onnx_cachefix.fix(source, out)
    onnx_cachefix.fix(source, tmp_path / "folder", target="transformers-js", config=config)

    assert (tmp_path / "folder" / "onnx" / "model.onnx_data_3").exists()
    assert generate(tmp_path / "folder", PROMPTS) == [greedy_here(out, [prompt])[0] for prompt in PROMPTS]


@pytest.mark.parametrize("target", TARGETS)
def test_the_runtimes_page(target, tmp_path):
    """The page's command and script, with the tiny model's configuration under the real one's name."""
    page = "docs/runtimes.md#" + {"genai": "onnxruntime-genai", "transformers-js": "transformersjs"}.get(target, target)
    command = next(line for line in code_block(page, "sh").splitlines() if line.startswith("onnx-cachefix"))
    arguments = shlex.split(command)[1:]
    write_configuration(tmp_path / arguments[arguments.index("--config") + 1])
    save_external(onnx.load(LLAMA.model), tmp_path / "model.onnx")
    assert run(*arguments, cwd=tmp_path).returncode == 0
    is_node = target == "transformers-js"
    script = (with_scripts(tmp_path) if is_node else tmp_path) / ("chat.mjs" if is_node else "chat.py")
    script.write_text(code_block(page, "js" if is_node else "python"))

    printed = output_of("node" if is_node else python(target), script, cwd=tmp_path)

    folder = tmp_path / arguments[arguments.index("-o") + 1]
    expected = run("generate", folder, "--prompt", "Why is the sky blue?", "--max-new-tokens", 16).stdout.strip()
    assert len(expected) > 8 and expected in printed


@pytest.mark.parametrize("target", ["genai", "transformers-js"])
@pytest.mark.parametrize(("name", "quantize"), [("tf5.27-llama", "int4"), ("tf5.27-gpt2", "int8")])
def test_a_quantised_folder_generates(target, name, quantize, tmp_path):
    case, folder = Case(name), tmp_path / "folder"
    source = save_external(onnx.load(case.model), tmp_path / "model.onnx")
    config = write_configuration(tmp_path / "config", case)
    onnx_cachefix.fix(source, folder, target=target, config=config, quantize=quantize)

    # Further on, one flipped level of an activation can send two runtimes different ways.
    found = [tokens[:8] for tokens in greedy(target, folder, PROMPTS)]
    assert found == [greedy_here(folder, [prompt])[0][:8] for prompt in PROMPTS]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("quantize", ["int4", "w8a8"])
def test_a_folder_with_a_wider_quantised_table_generates(target, quantize, tmp_path):
    folder, config = tmp_path / "folder", write_configuration(tmp_path / "config", hidden_size=64)
    onnx_cachefix.fix(WIDE, folder, target=target, config=config, quantize=quantize)

    assert greedy(target, folder, PROMPTS[:1])[0][:8] == greedy_here(folder, PROMPTS[:1])[0][:8]


@pytest.mark.parametrize("name", ["tf4.52-gemma3-hybrid", "tf4.52-mistral-window48"])
def test_genai_slides_window_caches(name, tmp_path, out):
    case, folder = Case(name), tmp_path / "folder"
    onnx_cachefix.fix(case.model, out)
    config = write_configuration(tmp_path / "config", case)
    onnx_cachefix.fix(case.model, folder, target="genai", config=config, window_caches=True)

    # One prompt is longer than either window, and the last crosses the edge at 48 as it goes on.
    for prompts in ([PROMPTS[0] * 6, *PROMPTS[1:]], [PROMPTS[0] * 3]):
        assert greedy("genai", folder, prompts) == [greedy_here(out, [prompt])[0] for prompt in prompts]
