"""Verification catches each way for a fixed file to be wrong, and says what it checked."""

import dataclasses
import json
import resource

import numpy as np
import onnx
import pytest
import synthetic
from onnx import helper, numpy_helper
from support import FUSED, LLAMA, Case, assert_refused, pack_with_onnxruntime, run, save, snapshot, write_configuration
from synthetic import Spec

import onnx_cachefix
from onnx_cachefix import CannotVerifyError, VerificationError
from onnx_cachefix.analysis.attention import layers
from onnx_cachefix.run import ram
from onnx_cachefix.run.backends import HOST
from onnx_cachefix.run.choice import Choice
from onnx_cachefix.verification import compare, verdict
from onnx_cachefix.verification import plan as script


def nodes(model, operator):
    return [node for node in model.graph.node if node.op_type == operator]


def set_constant(model, node, index, value):
    """Gives the node a constant of its own: equal ones are shared."""
    old = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[index])
    node.input[index] = f"{node.name}_changed"
    model.graph.initializer.append(numpy_helper.from_array(value(numpy_helper.to_array(old)), node.input[index]))


def swap_key_and_value(model):
    key, value = nodes(model, "ScatterND")[:2]
    key.input[2], value.input[2] = value.input[2], key.input[2]


def mask_sees_one_more(model):
    comparison = nodes(model, "LessOrEqual")[0]
    model.graph.initializer.append(numpy_helper.from_array(np.array(1), "one"))
    model.graph.node.insert(0, helper.make_node("Add", [comparison.input[1], "one"], ["later"]))
    comparison.input[1] = "later"


def drop_window(model):
    set_constant(model, nodes(model, "Sub")[-1], 1, lambda window: window + 10**6)


def widen_window(model):
    set_constant(model, nodes(model, "Sub")[-1], 1, lambda window: window + 1)


def freeze_a_cache(model):
    write = nodes(model, "ScatterND")[-1]
    model.graph.node.insert(0, helper.make_node("Sub", [write.input[0]] * 2, ["frozen"]))
    write.input[0] = "frozen"


def change_scale(model):
    scales = {tensor.name for tensor in model.graph.initializer if np.array_equal(numpy_helper.to_array(tensor), 0.25)}
    node = next(node for node in nodes(model, "Mul") if node.input[1] in scales)
    set_constant(model, node, 1, lambda scale: (scale * 1.05).astype(scale.dtype))


def mix_rows(model):
    write = nodes(model, "ScatterND")[0]
    for name, value in (("last", -1), ("first", -99), ("rows", 0)):
        model.graph.initializer.append(numpy_helper.from_array(np.array([value]), name))
    model.graph.node.insert(
        0, helper.make_node("Slice", [write.input[2], "last", "first", "rows", "last"], ["flipped"])
    )
    write.input[2] = "flipped"


def spoil(path, fault):
    model = onnx.load(path)
    fault(model)
    return save(model, path)


@pytest.mark.parametrize(
    "fault", [swap_key_and_value, mask_sees_one_more, drop_window, widen_window, freeze_a_cache, change_scale, mix_rows]
)
@pytest.mark.parametrize("budget", ["small model", "large model"])
def test_catches(fault, budget, out, monkeypatch):
    if budget == "large model":  # five positions in a row, so the window's edge is reached by a jump
        monkeypatch.setattr(script, "BUDGETS", script.BUDGETS[-1:])
    source = Case("tf5.27-gemma3-window12").model
    onnx_cachefix.fix(source, out)

    with pytest.raises(VerificationError, match="is off by"):
        onnx_cachefix.verify(source, spoil(out, fault))


@pytest.mark.thorough
@pytest.mark.parametrize("fault", [swap_key_and_value, freeze_a_cache, mask_sees_one_more, mix_rows])
@pytest.mark.parametrize("name", ["tf4.57-qwen3-bf16", "post-int8"])
def test_catches_in_other_precisions(fault, name, out):
    onnx_cachefix.fix(Case(name).model, out, verify=False)

    with pytest.raises(VerificationError, match="is off by"):
        onnx_cachefix.verify(Case(name).model, spoil(out, fault))


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["onnx", FUSED])
@pytest.mark.parametrize("name", ["tf4.52-gemma3-hybrid", "hand-ring", "hand-stacked", "tf5.27-llama-seq4"])
def test_a_large_models_budget_passes_a_right_file(name, target, out, monkeypatch):
    monkeypatch.setattr(script, "BUDGETS", script.BUDGETS[-1:])

    positions = onnx_cachefix.fix(Case(name).model, out, target=target, assume_complete=True)["verification"][
        "positions"
    ]

    assert len(positions) > 1


def test_a_wrong_edge_far_into_the_cache_is_caught(out):
    source = save(synthetic.build(Spec(length=400, window=300)), out.with_name("model.onnx"))
    assert onnx_cachefix.fix(source, out, assume_complete=True)["verification"]["positions"] == [
        [0, 63],
        [299, 300],
        [399, 399],
    ]

    with pytest.raises(VerificationError, match="at position"):
        onnx_cachefix.verify(source, spoil(out, widen_window))


@pytest.mark.thorough
@pytest.mark.parametrize("fault", [drop_window, widen_window])
@pytest.mark.parametrize("name", ["tf4.52-mistral-window48", "tf5.27-gemma2-softcap"])
def test_catches_a_wrong_window_past_the_exported_cache(name, fault, out):
    onnx_cachefix.fix(Case(name).model, out)

    with pytest.raises(VerificationError, match="does not end at 48"):
        onnx_cachefix.verify(Case(name).model, spoil(out, fault))


@pytest.mark.parametrize("reached", [[48], []])
def test_a_far_edge_is_reported_only_if_it_was_checked(reached, out, monkeypatch):
    # Once the session is gone there is more free memory, and asking again would give another answer.
    answers = iter([reached, [48]])
    monkeypatch.setattr("onnx_cachefix.verification.compare.far_horizons", lambda *_: next(answers))

    notes = onnx_cachefix.fix(Case("tf4.52-mistral-window48").model, out, provider="cpu")["verification"]["notes"]

    assert sum("edge at 48 was checked" in note for note in notes) == len(reached)


def test_a_card_with_a_known_flaw_is_left_for_the_cpu_unless_it_was_asked_for(out, monkeypatch):
    card = dataclasses.replace(HOST, name="Card", flaw=lambda *_: "is known to be wrong")
    monkeypatch.setattr(verdict, "choose_backend", lambda provider, _: Choice(card, demanded=provider != "auto"))

    with pytest.raises(CannotVerifyError, match="is known to be wrong"):
        onnx_cachefix.fix(LLAMA.model, out, provider="cuda")
    found = onnx_cachefix.fix(LLAMA.model, out, provider="auto")["verification"]

    assert found["provider"] == HOST.name and found["notes"][0].endswith("known to be wrong, so the CPU was used")


def test_a_runtime_that_is_too_old_for_the_file_verifies_nothing(out, monkeypatch):
    monkeypatch.setattr("onnx_cachefix.run.choice.VERSION", (1, 0, 0))

    with pytest.raises(CannotVerifyError, match=r"The fixed file needs onnxruntime .* or fix with --no-verify"):
        onnx_cachefix.fix(LLAMA.model, out, target="onnxruntime", batch_size=1, provider="cpu")


def test_a_failed_verification_leaves_the_target_as_it_was(out, monkeypatch):
    describe = layers._describe

    def misdescribe(*arguments):
        record, *rest = describe(*arguments)
        return dataclasses.replace(record, scale=2 * record.scale), *rest

    monkeypatch.setattr(layers, "_describe", misdescribe)
    out.write_text("old")

    with pytest.raises(VerificationError):
        onnx_cachefix.fix(LLAMA.model, out)
    assert snapshot(out.parent) == {"fixed.onnx": b"old"}


def test_the_command_fails_with_status_1(out):
    onnx_cachefix.fix(Case("tf4.52-qwen2-fp16").model, out, verify=False)

    assert_refused(run("verify", LLAMA.model, out), 1, "Verification failed")
    assert_refused(run("verify", LLAMA.model, LLAMA.model), 1, "not a fixed model")


def with_argmax(model):
    model.graph.node.append(helper.make_node("ArgMax", [model.graph.output[0].name], ["best"], axis=-1, keepdims=0))
    model.graph.output.append(helper.make_tensor_value_info("best", onnx.TensorProto.INT64, [1, 1]))
    return model


def pick_the_worst(model):
    nodes(model, "ArgMax")[0].op_type = "ArgMin"


def drop_the_argmax(model):
    model.graph.output.remove(next(output for output in model.graph.output if output.name == "best"))


@pytest.mark.parametrize(("fault", "words"), [(pick_the_worst, "is off by"), (drop_the_argmax, "logits, best")])
def test_an_integer_output_must_be_there_and_right(fault, words, out):
    source = save(with_argmax(synthetic.build(Spec(layers=1))), out.with_name("model.onnx"))
    onnx_cachefix.fix(source, out, assume_complete=True)

    with pytest.raises(VerificationError, match=words):
        onnx_cachefix.verify(source, spoil(out, fault))


def test_a_file_cannot_ask_for_a_wider_limit(out):
    def claim_half_precision(model):
        model.metadata_props.add(key="onnx_cachefix.converted_to", value="float16")
        change_scale(model)

    source = Case("tf5.27-gemma3-window12").model
    onnx_cachefix.fix(source, out, verify=False)

    with pytest.raises(VerificationError, match=r"the limit is 0.002\b"):
        onnx_cachefix.verify(source, spoil(out, claim_half_precision))


def test_says_what_was_checked(out):
    source = Case("tf4.57-qwen3-bf16").model
    onnx_cachefix.fix(source, out, verify=False)

    found = json.loads(run("verify", source, out, "--json", "--provider", "cpu").stdout)["verification"]

    assert found["positions"] == [[0, 39]]
    assert found["batch_sizes"] == [1, 3]
    assert max(found["cache_lengths"]) > 40
    (check,) = found["checks"]
    assert (check["provider"], check["precision"], check["widened"]) == ("CPUExecutionProvider", "float32", True)
    assert check["error"] < 1e-4 and found["frozen_error"] > 1


def test_float16_is_checked_widened_and_as_it_is(out):
    checks = onnx_cachefix.fix(Case("tf4.52-qwen2-fp16").model, out, provider="cpu")["verification"]["checks"]

    assert [check["precision"] for check in checks] == ["float32", "float16"]


def test_a_source_whose_products_round_activations_is_held_to_the_strict_limit(out):
    source = pack_with_onnxruntime(LLAMA.model, out.with_name("model.onnx"))

    strict, as_it_is = onnx_cachefix.fix(source, out, provider="cpu")["verification"]["checks"]

    assert strict["error"] < 1e-4 < as_it_is["error"]
    with pytest.raises(VerificationError, match="is off by"):
        onnx_cachefix.verify(source, spoil(out, change_scale))


def test_a_check_that_could_not_fail_is_no_verification(out):
    model = synthetic.build(Spec(layers=1))
    set_constant(model, nodes(model, "MatMul")[-2], 1, np.zeros_like)  # attention no longer reaches the logits

    with pytest.raises(CannotVerifyError, match="prove nothing"):
        onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, assume_complete=True)


def nan_for(is_bad, **sizes):
    """A decoder whose activations are 0/0 wherever `is_bad` holds, which broadcasts as [batch, tokens]."""

    def spoiled(g, x):
        good = g.Unsqueeze(g.Cast(g.Not(is_bad(g)), to=onnx.TensorProto.FLOAT), [-1])
        return g.Mul(x, g.Div(good, good))

    return synthetic.build(Spec(extra=spoiled, **sizes))


@pytest.mark.parametrize("sizes", [{}, {"batch": 2, "tokens": 2}, {"window": 20}])
def test_a_token_that_gives_nan_in_the_source_is_left_out(sizes, out):
    source = save(nan_for(lambda g: g.Equal("ids", 0), **sizes), out.with_name("model.onnx"))

    notes = onnx_cachefix.fix(source, out, assume_complete=True)["verification"]["notes"]

    assert any("left out: [0" in note for note in notes)
    with pytest.raises(VerificationError, match="is off by"):
        onnx_cachefix.verify(source, spoil(out, freeze_a_cache))


def test_nan_at_a_position_cannot_be_avoided(out):
    source = save(nan_for(lambda g: g.Equal("position", 5)), out.with_name("model.onnx"))

    assert_refused(run(source, "-o", out, "--assume-complete"), 5, "source itself gives NaN")


def test_a_runtime_that_pads_cannot_avoid_a_token(tmp_path):
    source = save(nan_for(lambda g: g.Equal("ids", 0)), tmp_path / "model.onnx")
    config = write_configuration(tmp_path / "config", vocab_size=synthetic.VOCABULARY, head_dim=8)
    (config / "tokenizer.json").unlink()  # it has more tokens than this model

    with pytest.raises(CannotVerifyError, match="token id 0"):
        onnx_cachefix.fix(source, tmp_path / "out", target="optimum", config=config, assume_complete=True)


def test_short_memory_is_said_before_starting(out):
    source = save(synthetic.build(Spec(length=2**14, layers=1, kv_heads=1, groups=1)), out.with_name("model.onnx"))
    model = onnx.load(source)
    # 3 GB of weights that the first token never reads, in a sparse file.
    table = model.graph.initializer[[t.dims for t in model.graph.initializer].index([24, 16])]
    table.dims[0] = 48_000_000
    table.ClearField("raw_data")
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    out.with_name("model.onnx").write_bytes(model.SerializeToString())
    with out.with_name("table.bin").open("wb") as file:
        file.truncate(48_000_000 * 16 * 4)

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))

    flags = "--provider", "cpu", "--assume-complete"
    result = run(source, "-o", out, *flags, preexec_fn=limit, env={"OPENBLAS_NUM_THREADS": "1"})
    assert_refused(result, 5, "GB of memory", "--no-verify")
    assert sorted(path.name for path in out.parent.iterdir()) == ["model.onnx", "table.bin"]


def test_weights_are_streamed_when_an_ordinary_session_would_not_fit(out, monkeypatch):
    monkeypatch.setattr(ram, "loaded_bytes", lambda *_: np.inf)

    found = onnx_cachefix.fix(LLAMA.model, out, provider="cpu")["verification"]

    assert any("streamed" in note for note in found["notes"])


def test_a_check_that_a_frozen_cache_would_pass_is_not_counted(out, monkeypatch):
    monkeypatch.setattr(compare.Comparison, "_noise", lambda *_: 0.95)

    report = onnx_cachefix.fix(LLAMA.model, out, quantize="int8", provider="cpu")

    (counted,), (uncounted,) = (report["verification"][key] for key in ("checks", "inconclusive_checks"))
    assert (counted["tolerance"], uncounted["tolerance"]) == (0.002, 1.9)
    assert report["verified"] and not report["verification"]["loss"]["widened"]
    assert "could not tell a right file from a frozen cache" in list(verdict.warnings_of(report["verification"]))[-1]
