"""A fault of the machine is never blamed on the file. The stand-in plays each machine."""

import ctypes
import gc
import json
import os

import numpy as np
import onnx
import pytest
from launches import take_trace
from onnx import helper
from support import LLAMA, Case, assert_refused, run, save

import onnx_cachefix
from onnx_cachefix.run import backends

pytestmark = pytest.mark.devices
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# For each fault: the stand-in's settings, and the words that must reach the user.
FAULTS = {
    "old driver": ({"STANDIN_DRIVER_ERROR": "35"}, "CUDA driver version is insufficient"),
    "full card": ({"STANDIN_MEMORY_MB": "0"}, "Memory ran out"),
    "no libraries": ({"LD_LIBRARY_PATH": ""}, "installed but cannot load"),
    "no cuDNN": (
        {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "").replace("/cudnn", "/lib")},
        "cuDNN is unavailable",
    ),
}


def with_tail(source, path, *nodes):
    """The model with `nodes` after its logits, which they read as `before` and write as `after`."""
    model = onnx.load(source)
    logits = model.graph.output[0].name
    for node in model.graph.node:
        node.output[:] = ["before" if name == logits else name for name in node.output]
    model.graph.node.extend([*nodes, helper.make_node("Identity", ["after"], [logits])])
    return save(model, path)


@pytest.fixture
def needs_cudnn(tmp_path):
    smallest = helper.make_node("ReduceMin", ["before", "last"], ["smallest"])
    last = helper.make_node("Constant", [], ["last"], value_ints=[-1])
    shifted = helper.make_node("Sub", ["before", "smallest"], ["after"])
    return with_tail(LLAMA.model, tmp_path / "source" / "model.onnx", last, smallest, shifted)


def assert_plain(message):
    assert not [noise for noise in (".cc:", ".h:", "onnxruntime::", "hostname", "or later") if noise in message]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_status_5_when_cuda_was_asked_for(fault, needs_cudnn, out):
    settings, words = FAULTS[fault]

    result = run(needs_cudnn, "-o", out, "--provider", "cuda", env=settings)

    assert_refused(result, 5, words, CUDA, "--provider cpu")
    assert_plain(result.stderr)
    assert not out.exists()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_a_note_and_a_cpu_check_under_auto(fault, needs_cudnn, out):
    settings, words = FAULTS[fault]

    result = run(needs_cudnn, "-o", out, "--json", "--quiet", env=settings)

    found = json.loads(result.stdout)["verification"]
    assert (result.stderr, found["provider"]) == ("", CPU) and words in found["notes"][0]
    assert_plain(found["notes"][0])


@pytest.mark.parametrize("fault", FAULTS)
def test_generate_treats_faults_alike(fault, needs_cudnn, out, config):
    settings, words = FAULTS[fault]
    onnx_cachefix.fix(needs_cudnn, out, verify=False)
    arguments = "generate", out, "--tokenizer", config, "--prompt", "a", "--max-new-tokens", 2

    assert_refused(run(*arguments, "--provider", "cuda", env=settings), 5, words)
    result = run(*arguments, env=settings)
    assert result.returncode == 0 and words in result.stderr and f"on {CPU}" in result.stderr


def test_caches_that_do_not_fit_the_card_do_not_blame_the_runtimes_version(out, monkeypatch):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)
    monkeypatch.setenv("STANDIN_MEMORY_MB", "16")
    assert onnx_cachefix.Decoder(out).provider == CUDA
    with pytest.raises(onnx_cachefix.CannotVerifyError, match="Memory ran out") as raised:
        onnx_cachefix.Decoder(out, batch_size=1024, provider="cuda")
    assert_plain(str(raised.value))
    assert "Memory ran out" in onnx_cachefix.Decoder(out, batch_size=1024).note


@pytest.mark.parametrize(("source_too", "status"), [(False, 1), (True, 5)])
def test_a_file_that_does_not_load_is_a_failure_only_if_its_source_loads(source_too, status, out):
    """No provider has Floor in bfloat16, but a widened run does."""
    source = Case("tf4.57-qwen3-bf16").model
    onnx_cachefix.fix(source, out, verify=False)
    tail = [
        helper.make_node("Neg", ["before"], ["negative"]),
        helper.make_node("Add", ["before", "negative"], ["zeros"]),
        helper.make_node("Floor", ["zeros"], ["floored"]),
        helper.make_node("Add", ["before", "floored"], ["after"]),
    ]
    if source_too:
        source = with_tail(source, out.with_name("source.onnx"), *tail)

    result = run("verify", source, with_tail(out, out, *tail), "--provider", "cuda")

    assert_refused(result, status, "Floor", "nor its source" if source_too else "does not run")
    assert_plain(result.stderr)


def test_wrong_numbers_are_a_failure_under_auto_too_and_nothing_else_is_printed(out):
    result = run(Case("tf4.52-gemma-bf16").model, "-o", out, "--quiet")

    assert_refused(result, 1, f"in bfloat16 on {CUDA} it ", "at position")
    assert result.stdout == "" and not out.exists()


def test_generate_is_quiet(out, config):
    onnx_cachefix.fix(LLAMA.model, out, verify=False)

    result = run("generate", out, "--tokenizer", config, "--prompt", "a", "--provider", "cuda", "--quiet")

    assert (result.returncode, result.stderr) == (0, "")


def test_all_memory_lies_on_the_card_that_was_chosen(out, monkeypatch):
    monkeypatch.setenv("STANDIN_CARDS", "3")
    onnx_cachefix.fix(LLAMA.model, out, verify=False)
    take_trace()

    onnx_cachefix.Decoder(out, provider="cuda", device=2).feed([[1, 2]])

    assert set(take_trace().allocate) == {2}


def test_an_old_card_runs_a_fused_file(out, config):
    arguments = "generate", out, "--tokenizer", config, "--prompt", "a", "--max-new-tokens", 1, "--json"
    onnx_cachefix.fix(LLAMA.model, out, verify=False, target="onnxruntime", dtype="float16")

    assert json.loads(run(*arguments, env={"STANDIN_CAPABILITY": "75"}).stdout)["provider"] == CUDA


def test_an_old_provider_is_not_given_fused_experts(out, monkeypatch):
    onnx_cachefix.fix(Case("tf5.27-qwen3-moe-bf16").model, out, verify=False, target="onnxruntime", dtype="float16")
    assert onnx_cachefix.Decoder(out).provider == CUDA
    monkeypatch.setattr(backends, "VERSION", (1, 26, 0))

    with pytest.raises(onnx_cachefix.CannotVerifyError, match="MoE can take the wrong activation"):
        onnx_cachefix.Decoder(out, provider="cuda")
    assert onnx_cachefix.Decoder(out).provider == CPU


def used_bytes():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ctypes.CDLL("libcudart.so.13").cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


def test_the_memory_of_an_outgrown_cache_goes_back_to_the_card(out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False, target="onnxruntime", dtype="float16")
    rows, slots = 64, 2048
    cache_bytes = 4 * rows * 2 * slots * 16 * 2
    gc.collect()
    before = used_bytes()
    decoder = onnx_cachefix.Decoder(out, batch_size=rows, cache_length=slots, provider="cuda")
    loaded = used_bytes()

    decoder.feed(np.ones((rows, slots), int))
    grown = used_bytes()
    decoder.reset()
    emptied = used_bytes()
    del decoder
    gc.collect()

    assert grown - loaded < 1.25 * cache_bytes and grown - emptied > 0.9 * cache_bytes
    assert used_bytes() - before < 0.1 * cache_bytes


def test_a_card_that_is_not_there_is_status_5(out):
    assert_refused(run(LLAMA.model, "-o", out, "--provider", "cuda", "--device", 1), 5, "device 1")
