"""Static pairs on Qualcomm's compiler for its NPU, and on the emulator that comes with it."""

import json
import shlex
import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from agreement import assert_agrees
from support import LLAMA, Case, assert_refused, code_block, run

import onnx_cachefix
from onnx_cachefix.run.backends import QNN

pytestmark = pytest.mark.devices
SIZES = {"batch_size": 1, "cache_length": 16, "prefill_length": 8}
MODELS = [
    (LLAMA, {}),
    (LLAMA, {"dtype": "float16", "last_token_logits": True}),
    (LLAMA, {"opset": 18}),
    (Case("tf4.57-qwen3-bf16"), {"dtype": "float16"}),
    (Case("tf5.27-gemma3-window12"), {}),
    (Case("tf5.27-gpt2"), {}),
    (Case("../state/tf5.27-lfm2-merged"), {}),
]


def session_on_qnn(model):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return QNN.open_session(model if isinstance(model, bytes) else str(model), options)


@pytest.mark.parametrize(("case", "options"), MODELS)
def test_each_graph_is_one_partition_and_gives_pytorchs_logits(case, options, out):
    report = onnx_cachefix.fix(case.model, out, provider="qnn", **SIZES, **options)
    (tokens, logits, _), decoder = case.reference(), onnx_cachefix.Decoder(out, provider="qnn")

    found = [decoder.feed(tokens[:1, start:end]) for start, end in ((0, 1), (1, 9), (9, 10), (10, 12))]

    assert_agrees(np.vstack(found), logits[0, [0, 8, 9, 11]], half=True)
    check = report["verification"]["checks"][-1]
    assert (check["provider"], check["precision"], check["arithmetic_on_cpu"]) == (QNN.name, "float16", [])
    assert any("emulator" in note for note in report["verification"]["notes"])
    for graph in (out, out.with_suffix(".prefill.onnx")):
        assert [part.ep_name for part in session_on_qnn(graph).get_provider_graph_assignment_info()] == [QNN.name]


def test_the_npu_still_gets_the_square_of_minus_zero_wrong():
    """Why a pinned file has no Pow in its norms. A level of 0 times a negative scale is -0."""
    text = """<ir_version: 10, opset_import: ["": 18]>
    square (float[1, 8, 32] x) => (float[1, 8, 32] y) <float two = {2}> { y = Pow(x, two) }"""
    session = session_on_qnn(onnx.parser.parse_model(text).SerializeToString())

    assert session.run(None, {"x": np.full((1, 8, 32), -0.0, np.float32)})[0] == pytest.approx(-4, abs=0.01)


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"quantize": "int4", "opset": 18}, {"quantize": "int8"}])
def test_quantised_weights_are_computed_rightly(options, out):
    check = onnx_cachefix.fix(LLAMA.model, out, provider="qnn", **SIZES, **options)["verification"]["checks"][-1]

    assert check["provider"] == QNN.name and check["error"] < 0.02
    assert check["arithmetic_on_cpu"] == ["GatherBlockQuantized"]


@pytest.mark.parametrize("case", [LLAMA, Case("../inputs/wrapper-tf5.27-mask4d")])
def test_far_positions_keep_their_angles(case, out):
    onnx_cachefix.fix(case.model, out, verify=False, **SIZES | {"cache_length": 3072})
    sessions, rng = (session_on_qnn(out), ort.InferenceSession(out)), np.random.default_rng(0)

    def given(declared):
        if declared.type == "tensor(int64)":
            return np.full(declared.shape, 5 if declared.name == "input_ids" else 3001)
        return rng.standard_normal(declared.shape, np.float32) * ("cache" in declared.name)

    feeds = {each.name: given(each) for each in sessions[1].get_inputs()}
    found, expected = (session.run(["present_key_cache_0"], feeds)[0][:, :, 3001] for session in sessions)

    assert np.abs(found - expected).max() < 0.02 * expected.std()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "only static shapes"),
        ("--batch-size 1 --cache-length 16 --prefill-length 8 --target onnxruntime", "--target onnx"),
    ],
)
def test_what_it_would_get_wrong_or_leave_to_the_cpu_is_refused(flags, words, out):
    assert_refused(run(LLAMA.model, "-o", out, "--provider", "qnn", *flags.split(), env={}), 5, words)


def test_the_manual(tmp_path, monkeypatch):
    shutil.copy(LLAMA.model, tmp_path)
    monkeypatch.chdir(tmp_path)
    lines = code_block("docs/npus.md", "sh").splitlines()[0], code_block("docs/npus.md", "sh", 2).splitlines()[-1]

    results = [run(*shlex.split(line, comments=True)[1:], "--json", env={}) for line in lines]

    assert json.loads(results[1].stdout)["verification"]["provider"] == QNN.name
