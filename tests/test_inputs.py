"""Inputs beyond token ids and positions, and outputs for the last token alone."""

import json

import numpy as np
import onnx
import pytest
import synthetic
from contract import Export, assert_equals_pytorch, exports
from support import FIXTURES, FUSED, assert_refused, dimensions, run, save, write_configuration
from synthetic import Effect, Spec

import onnx_cachefix
from onnx_cachefix import Decoder, UnfixableError, UsageError, VerificationError

ROW_BY_ROW = Export("inputs", "litgpt-rowpos-b2")
FREED = [each for each in exports("inputs") if each != ROW_BY_ROW]
T5, WHISPER, VISION = (Export("inputs", f"tf5.27-{name}") for name in ("t5", "whisper", "qwen2-vl-mrope"))
MASKED, TORCHTUNE = Export("inputs", "wrapper-tf4.52-mask2d"), Export("inputs", "torchtune")
START, ARGMAX, SLICES = (Export("inputs", name) for name in ("executorch-start", "own-argmax", "own-start-slices"))


@pytest.mark.parametrize("export", FREED, ids=str)
def test_every_size_is_freed_and_every_input_is_kept(export, out):
    report = onnx_cachefix.fix(export.model, out, strict=True)

    found = {
        name: role.removesuffix("_mask") if role == "context_mask" else role for name, role in report["roles"].items()
    }
    assert list(found.items())[: len(export.roles)] == list(export.roles.items())
    assert onnx_cachefix.inspect(out)["roles"] == report["roles"]
    assert report["verification"]["evidence"] == "signature"
    onnx.checker.check_model(out, full_check=True)
    assert_equals_pytorch(out, export)
    if any(role.endswith("_mask") for role in export.roles.values()):
        assert_equals_pytorch(out, export, padding=3)
    if "logits_other" in export.arrays():
        assert_equals_pytorch(out, export, suffix="_other")


@pytest.mark.thorough
@pytest.mark.parametrize("export", [VISION, MASKED, START, WHISPER], ids=str)
@pytest.mark.parametrize("target", [FUSED])
def test_the_fused_target_with_the_flags(export, target, out):
    onnx_cachefix.fix(export.model, out, target=target, last_token_logits=True, cache_length=37, dtype="float16")

    padding = 3 * (export == MASKED)
    assert_equals_pytorch(out, export, length=37, padding=padding, tolerance=50 * export.tolerance())


def test_a_write_for_each_row_works_at_the_exported_sizes(out):
    report = onnx_cachefix.fix(ROW_BY_ROW.model, out)

    assert report["dimensions"] == {"batch_size": 2, "sequence_length": 1, "cache_length": 40}
    assert_equals_pytorch(out, ROW_BY_ROW, batch=2, length=40, chunks=[1])


def test_a_position_that_was_folded_away_is_refused(out):
    result = run(FIXTURES / "refused" / "wrapper-tf5.27-two" / "model.onnx", "-o", out)

    assert_refused(result, 4, "'cache_position' is never read", "optimize=False")


def test_a_mask_that_is_not_honoured_is_caught(out):
    onnx_cachefix.fix(MASKED.model, out, verify=False)
    model, g = onnx.load(out), synthetic.Graph("all_")
    reader = next(node for node in model.graph.node if "attention_mask" in node.input)
    reader.input[0] = g.Max("attention_mask", 1)

    with pytest.raises(VerificationError, match="is off by"):
        onnx_cachefix.verify(MASKED.model, save(g.insert(model, before=reader), out))


@pytest.mark.parametrize("export", [T5, WHISPER], ids=str)
def test_split_context_runs_the_context_once(export, out):
    report = onnx_cachefix.fix(export.model, out, split_context=True)

    main, first = onnx.load(out).graph, onnx.load(out.with_name("fixed.context.onnx")).graph
    assert [value.name for value in first.input] == ["encoder_hidden_states"]
    assert "encoder_hidden_states" not in [value.name for value in main.input]
    assert [each["name"] for each in report["context"]["outputs"]] == [value.name for value in main.input][2:6]
    assert all("context_length" in dimensions(value) for value in first.output)
    assert_equals_pytorch(out, export, suffix="_other")


def test_the_context_file_is_verified_and_protected(tmp_path, out):
    onnx_cachefix.fix(T5.model, out, split_context=True, verify=False)
    second = out.with_name("fixed.context.onnx")
    model = onnx.load(second)
    keys, values = [node for node in model.graph.node if node.op_type == "MatMul"][:2]
    keys.input[1], values.input[1] = values.input[1], keys.input[1]
    save(model, second)

    with pytest.raises(VerificationError, match="is off by"):
        onnx_cachefix.verify(T5.model, out)
    source = save(onnx.load(T5.model), tmp_path / "other.context.onnx")
    assert_refused(run(source, "-o", tmp_path / "other.onnx", "--split-context"), 2, "would overwrite")


def test_each_output_has_its_own_context_file_and_knows_it(tmp_path):
    retrained = onnx.load(T5.model)
    for weight in (each for each in retrained.graph.initializer if list(each.dims) == [32, 32]):
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 2, weight.name))
    for source, name in ((T5.model, "m.v1"), (save(retrained, tmp_path / "retrained.onnx"), "m.v2")):
        onnx_cachefix.fix(source, tmp_path / name, split_context=True, verify=False)
    assert onnx_cachefix.verify(T5.model, tmp_path / "m.v1")["verified"]

    (tmp_path / "m.v2.context.onnx").replace(tmp_path / "m.v1.context.onnx")

    with pytest.raises(UsageError, match="context file of another model"):
        Decoder(tmp_path / "m.v1")


@pytest.mark.parametrize("export", [Export("inputs", "own-temperature"), ROW_BY_ROW], ids=["freed", "as exported"])
def test_split_context_says_when_there_is_nothing_to_split(export, out):
    report = onnx_cachefix.fix(export.model, out, split_context=True, verify=False)

    assert "changed nothing" in report["warnings"][-1] and list(out.parent.iterdir()) == [out]


def with_style():
    """A decoder that adds a projected input of one vector, which could be for each token or for the conversation."""
    style = Effect("x", lambda g, x, _: g.Add(x, g.Tanh(g.MatMul("style", np.eye(16)[::-1].copy()))), None)
    model = synthetic.build(Spec(effects=(style,)))
    model.graph.input.append(onnx.helper.make_tensor_value_info("style", onnx.TensorProto.FLOAT, [1, 1, 16]))
    return model


@pytest.mark.parametrize(
    ("role", "shape"), [("embeds", ["batch_size", "sequence_length", 16]), ("context", ["batch_size", 1, 16])]
)
def test_where_use_does_not_decide_the_user_does(role, shape, out):
    source = save(with_style(), out.with_name("model.onnx"))
    assert_refused(run(source, "-o", out), 4, "--role style=embeds or --role style=context")

    report = json.loads(run(source, "-o", out, "--role", f"style={role}", "--assume-complete", "--json").stdout)

    assert report["verified"] and report["after"]["inputs"][2]["shape"] == shape


def test_work_on_a_context_that_is_not_attended_to_is_split_off_too(out):
    source = save(with_style(), out.with_name("model.onnx"))

    report = onnx_cachefix.fix(source, out, role={"style": "context"}, split_context=True, assume_complete=True)

    assert [each["name"] for each in report["context"]["inputs"]] == ["style"]
    assert "style" not in [each["name"] for each in report["after"]["inputs"]]


@pytest.mark.parametrize(
    ("role", "word"),
    [("style", "NAME=ROLE"), ("x=context", "no input"), ("style=tokens", "It could be"), ("style=loud", "no role")],
)
def test_a_role_that_cannot_be(role, word, out):
    with pytest.raises(UsageError, match=word):
        onnx_cachefix.fix(save(with_style(), out.with_name("model.onnx")), out, role=role)


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_start_counts_on_for_any_number_of_tokens(tokens, out):
    spec = Spec(tokens=tokens)
    model, g = synthetic.build(spec), synthetic.Graph("start_")
    g.Add("start", np.arange(tokens), name="position")
    model.graph.input[1].CopyFrom(onnx.helper.make_tensor_value_info("start", onnx.TensorProto.INT64, []))

    onnx_cachefix.fix(
        save(g.insert(model, before=model.graph.node[0]), out.with_name("model.onnx")),
        out,
        strict=True,
        assume_complete=True,
    )

    ids, logits, tolerance = synthetic.reference(spec, 20)
    np.testing.assert_allclose(Decoder(out, batch_size=3).feed(ids), logits[:, -1], atol=tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize("export", [TORCHTUNE, MASKED, START, SLICES], ids=str)
@pytest.mark.parametrize("target", ["genai", "optimum"])
def test_what_comes_down_to_tokens_and_positions_suits_a_runtime(export, target, tmp_path):
    config = write_configuration(tmp_path / "config", head_dim=16 if export in (MASKED, SLICES) else 8)
    onnx_cachefix.fix(export.model, tmp_path / "out", target=target, config=config)

    arrays = export.arrays()
    found = Decoder(tmp_path / "out", batch_size=3).feed(arrays["tokens"][:, :30])
    np.testing.assert_allclose(found, arrays["logits"][:, 29], atol=export.tolerance())


@pytest.mark.parametrize(
    ("export", "word"), [(T5, "encoder_hidden_states"), (VISION, "inputs_embeds"), (ARGMAX, "needs logits")], ids=str
)
def test_a_runtime_that_cannot_feed_the_model_is_refused(export, word, config, tmp_path):
    with pytest.raises(UnfixableError, match=word):
        onnx_cachefix.fix(export.model, tmp_path / "out", target="genai", config=config)


@pytest.mark.parametrize("export", [TORCHTUNE, MASKED, START, ARGMAX], ids=str)
def test_the_decoder_builds_masks_and_positions(export, out):
    onnx_cachefix.fix(export.model, out, verify=False)
    arrays = export.arrays()

    assert next(Decoder(out).generate(arrays["tokens"][0, :30].tolist(), 1)) == arrays["logits"][0, 29].argmax()


@pytest.mark.parametrize("split_context", [False, True])
def test_the_decoder_takes_a_context(split_context, out):
    onnx_cachefix.fix(T5.model, out, verify=False, split_context=split_context)
    arrays, decoder = T5.arrays(), Decoder(out, batch_size=3)
    with pytest.raises(UsageError, match="needs a context"):
        decoder.feed(arrays["tokens"])
    with pytest.raises(UsageError, match="must have the shape"):
        decoder.reset({"encoder_hidden_states": np.zeros((2, 5, 32))})

    for suffix in ("", "_other"):
        decoder.reset({"encoder_hidden_states": arrays["encoder_hidden_states" + suffix]})
        decoder.feed(arrays["tokens"][:, :50])
        np.testing.assert_allclose(
            decoder.feed(arrays["tokens"][:, 50:]), arrays["logits" + suffix][:, -1], atol=T5.tolerance()
        )


def test_the_decoder_takes_embeddings_and_their_positions(out):
    onnx_cachefix.fix(VISION.model, out, verify=False)
    arrays, decoder = VISION.arrays(), Decoder(out, batch_size=3)

    found = decoder.feed(arrays["embeds"], positions=arrays["position_ids"])

    np.testing.assert_allclose(found, arrays["logits"][:, -1], atol=VISION.tolerance())
    with pytest.raises(UsageError, match="takes embeddings"):
        decoder.feed(arrays["tokens"])


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("last_token_logits", [False, True])
def test_logits_for_the_last_token_alone_stay_so(tokens, last_token_logits, out):
    spec = Spec(tokens=tokens)
    model = synthetic.build(spec)
    model.graph.node[-1].output[0] = "all_logits"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(-1), "last"))
    model.graph.node.append(onnx.helper.make_node("Gather", ["all_logits", "last"], ["logits"], axis=1))
    del model.graph.output[0].type.tensor_type.shape.dim[1]

    report = onnx_cachefix.fix(
        save(model, out.with_name("model.onnx")),
        out,
        last_token_logits=last_token_logits,
        strict=True,
        assume_complete=True,
    )

    assert report["after"]["outputs"][0]["shape"] == ["batch_size", synthetic.VOCABULARY]
    ids, logits, tolerance = synthetic.reference(spec, 20)
    np.testing.assert_allclose(Decoder(out, batch_size=3).feed(ids), logits[:, -1], atol=tolerance)
