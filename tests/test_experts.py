"""Mixtures of experts: what is recognised, what is written, and that verification sees into the stacks."""

import numpy as np
import onnx
import pytest
from mixtures import Spelling, llama_with
from onnx import numpy_helper
from support import FUSED, Case, Driver, assert_matches, needs_batched_chunks, operators, save

import onnx_cachefix
from onnx_cachefix.graph.tensors import FLOAT
from onnx_cachefix.weights.experts import shrunk_moments
from onnx_cachefix.weights.rounding import Feedback, Grid, round_group

thorough = pytest.mark.thorough
GPT_OSS = Case("tf5.27-gpt-oss")
SWIGLU = [
    pytest.param(Spelling("separate", "two stacks", biases=True), id="a matrix for each expert"),
    pytest.param(Spelling("masked", "reversed halves", biases=True), id="all computed", marks=thorough),
    pytest.param(Spelling("gathered", "two stacks", flipped=True), id="square and flipped", marks=thorough),
    pytest.param(Spelling("separate", "neighbours", flipped=True), id="neighbours", marks=thorough),
]


@pytest.fixture
def fix(tmp_path, out):
    """Returns the file's operators, and the warnings about experts."""

    def run(spelling, **options):
        report = onnx_cachefix.fix(llama_with(spelling, tmp_path / "source.onnx"), out, **options)
        return operators(out), [each for each in report["warnings"] if "experts" in each or "weights stay" in each]

    return run


@pytest.mark.parametrize("quantize", [None, pytest.param("int4", marks=thorough)])
@pytest.mark.parametrize("target", [pytest.param("onnx", marks=thorough), FUSED])
@pytest.mark.parametrize("spelling", SWIGLU)
def test_each_spelling_becomes_one_operator_or_one_loop(spelling, target, quantize, fix):
    counts, warnings = fix(spelling, target=target, quantize=quantize)

    assert counts["Loop" if target == "onnx" else "QMoE" if quantize else "MoE"] == 1 and not warnings


@thorough
@needs_batched_chunks
@pytest.mark.parametrize(
    ("spelling", "options", "reason"),
    [
        (Spelling(curve="gelu"), {}, "another activation"),
        (Spelling(pairing="none", curve="relu"), {"quantize": "int8"}, "another activation"),
        (Spelling(shares="raw"), {}, "negative share"),
        (Spelling(inner=20), {}, "divide by 8"),
        (Spelling(), {"dtype": "float16", "quantize": "int4"}, "divide by 64"),
    ],
)
def test_what_the_kernels_cannot_do_keeps_standard_operators(spelling, options, reason, fix):
    counts, warnings = fix(spelling, target="onnxruntime", **options)

    assert counts["Loop"] == 1 and len(warnings) == 1 and reason in warnings[0]


@pytest.mark.parametrize(
    "spelling",
    [Spelling(curve="tanh"), Spelling(curve="capped"), Spelling(odd_one=1.01), Spelling("separate", odd_one=1.01)],
    ids=["another curve", "a cap that no trial reaches", "one gathered expert differs", "one separate expert differs"],
)
def test_a_look_alike_keeps_the_sources_operators(spelling, fix):
    counts, warnings = fix(spelling, verify=False)

    assert not counts["Loop"] and "keep the source's operators" in warnings[0]


def test_a_prompt_whose_tokens_all_choose_the_same_experts_takes_several_tiles(out):
    onnx_cachefix.fix(GPT_OSS.model, out, verify=False)
    tokens = np.full((3, 23), 7)

    at_once, one_by_one = Driver(out, 3, 23)(tokens, np.arange(23)), Driver(out, 3, 23)

    for position in range(23):
        np.testing.assert_allclose(one_by_one(tokens[:, :1], [position])[:, 0], at_once[:, position], atol=1e-4)


def test_a_file_for_one_token_has_no_loop(out):
    onnx_cachefix.fix(GPT_OSS.model, out, verify=False, batch_size=1, sequence_length=1)

    assert not operators(out)["Loop"]
    assert_matches(out, GPT_OSS, batch=1, length=8, chunks=[1])


@thorough
def test_experts_that_would_overflow_float16_stay_in_float32(fix, out):
    fix(Spelling(gain=300), dtype="float16")

    stacks = [tensor for tensor in onnx.load(out).graph.initializer if len(tensor.dims) == 3 and tensor.dims[0] == 5]
    assert {tensor.data_type for tensor in stacks} == {onnx.TensorProto.FLOAT}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    path = tmp_path_factory.mktemp("experts") / "fixed.onnx"
    onnx_cachefix.fix(GPT_OSS.model, path, target="onnxruntime", quantize="int8", verify=False)
    return path


def swap_two_experts(tensors, node):
    for name in node.input[5:7]:
        tensors[name] = tensors[name][[0, 1, 2, 4, 3]]


def flip_the_last_level(tensors, node):
    tensors[node.input[2]][-1, -1, -1] ^= 0x80


def nudge_alpha(tensors, node):
    next(each for each in node.attribute if each.name == "activation_alpha").f *= 1.02


@thorough
@needs_batched_chunks
@pytest.mark.parametrize(
    ("fault", "message"),
    [(swap_two_experts, "rounding step"), (flip_the_last_level, "rounding step"), (nudge_alpha, "limit is 0.002")],
)
def test_a_fault_in_quantised_experts_is_caught(fault, message, packed, out):
    model = onnx.load(packed)
    tensors = {each.name: numpy_helper.to_array(each).copy() for each in model.graph.initializer}
    fault(tensors, next(node for node in model.graph.node if node.op_type == "QMoE"))
    for each in model.graph.initializer:
        each.CopyFrom(numpy_helper.from_array(tensors[each.name], each.name))

    with pytest.raises(onnx_cachefix.VerificationError, match=message):
        onnx_cachefix.verify(GPT_OSS.model, save(model, out))


@needs_batched_chunks
def test_quantised_experts_are_verified_strictly(packed):
    report = onnx_cachefix.verify(GPT_OSS.model, packed)

    assert operators(packed)["QMoE"] == 2 and report["min_onnxruntime"] == "1.32.0"
    assert (
        report["verification"]["checks"][0]["error"] < 1e-4 and report["verification"]["loss"]["kl_divergence"] < 0.02
    )


@pytest.mark.parametrize(("tokens", "gain"), [(2, 1.02), (16, 0.9), (256, 0.6)])
def test_few_tokens_do_not_mislead_the_rounding(tokens, gain):
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((32, 256)) * rng.lognormal(size=256) / 6
    seen, unseen = (rng.standard_normal((n, 32)) @ mixing + rng.standard_normal((n, 256)) for n in (tokens, 1000))
    weights = rng.standard_normal((256, 64), np.float32)

    def error(feedback):
        levels, scales, _ = round_group(weights, feedback, Grid(4, FLOAT))
        return np.mean((unseen @ (levels * np.repeat(scales, 32, axis=0) - weights)) ** 2)

    assert error(Feedback.of(shrunk_moments(seen)[0], 32)) < gain * error(None)
    assert shrunk_moments(seen[:0]) is None
