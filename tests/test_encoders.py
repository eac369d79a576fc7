"""--encoder: beside a file and in a folder, converted, quantised, verified and run."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from pairs import BART, T5, WHISPER, greedy_by_decoder, greedy_by_runtime
from support import FIXTURES, LLAMA, assert_refused, needs_batched_chunks, open_session, run, save, save_external

import onnx_cachefix
from onnx_cachefix import Chat, Decoder, UsageError, VerificationError

thorough = pytest.mark.thorough
IN_RUNTIMES = [(pair, target) for pair in (T5, BART, WHISPER) for target in ("optimum", "transformers-js")]
IN_RUNTIMES += [(WHISPER, "genai")]


def name_of(value):
    return getattr(value, "name", None)


def assert_gives_pytorchs_tokens(pair, path, target="onnx"):
    inputs, tokens = pair.greedy()
    if target == "genai":
        inputs = {"audio_features": inputs["input_features"]}
    assert greedy_by_decoder(path, inputs, tokens[:, :1], tokens.shape[1] - 1) == tokens.tolist()


@pytest.mark.parametrize(
    ("pair", "target"),
    [
        (T5, "onnx"),
        (T5, "optimum"),
        pytest.param(WHISPER, "onnxruntime", marks=[thorough, needs_batched_chunks]),
        *(pytest.param(*each, marks=thorough) for each in IN_RUNTIMES[1:]),
    ],
    ids=name_of,
)
def test_the_decoder_runs_the_encoder_and_gives_pytorchs_tokens(pair, target, tmp_path):
    out, report = pair.fix(tmp_path, target)

    assert any("came from the encoder" in note for note in report["verification"]["notes"])
    assert_gives_pytorchs_tokens(pair, out, target)


@pytest.mark.runtimes
@pytest.mark.parametrize(("pair", "target"), IN_RUNTIMES, ids=name_of)
def test_the_runtime_gives_pytorchs_tokens(pair, target, tmp_path):
    (inputs, tokens), encoder = pair.greedy(), save_external(onnx.load(pair.encoder), tmp_path / "encoder.onnx")
    out, _ = pair.fix(tmp_path, target, encoder=encoder)
    # transformers.js drops a BART's `decoder_input_ids`.
    start = 1 if (pair.name, target) == ("bart", "transformers-js") else 2

    assert greedy_by_runtime(target, out, inputs, tokens[:, :start], tokens.shape[1] - start) == tokens.tolist()


@pytest.mark.runtimes
@pytest.mark.parametrize("flags", [{"quantize": "int8"}, {"quantize": "int4"}, {"dtype": "float16"}], ids=str)
@pytest.mark.parametrize(
    ("pair", "target"), [(T5, "optimum"), (T5, "transformers-js"), (WHISPER, "genai")], ids=name_of
)
def test_the_runtime_runs_a_rounded_folder(pair, target, flags, tmp_path):
    flags = flags | {"last_token_logits": "dtype" in flags and target != "optimum"}
    (inputs, tokens), (out, _) = pair.greedy(), pair.fix(tmp_path, target, **flags)

    own = {"audio_features": inputs["input_features"]} if target == "genai" else inputs
    assert greedy_by_runtime(target, out, inputs, tokens[:, :1], 3) == greedy_by_decoder(out, own, tokens[:, :1], 3)


def test_optimum_refuses_last_token_logits_after_an_encoder(tmp_path):
    with pytest.raises(UsageError, match="--last-token-logits cannot go with --target optimum"):
        T5.fix(tmp_path, "optimum", last_token_logits=True)


def test_only_the_first_call_works_on_the_context(tmp_path):
    out, _ = T5.fix(tmp_path, "optimum", verify=False)
    session, rng = open_session(out / "decoder_model_merged.onnx"), np.random.default_rng(0)
    names = [each.name for each in session.get_outputs()]
    feeds = {each.name: np.zeros((1, 3, 0, 10), np.float32) for each in session.get_inputs()[3:]}
    feeds |= {"input_ids": np.array([[5]]), "encoder_attention_mask": np.ones((1, 7), np.int64)}
    feeds["encoder_hidden_states"] = rng.standard_normal((1, 7, 32), np.float32)

    first = dict(zip(names, session.run(None, feeds), strict=True))
    feeds |= {name.replace("present", "past_key_values"): first[name] for name in names[1:]}
    logits, *_ = session.run(None, feeds)
    feeds["encoder_hidden_states"] *= np.nan
    second = dict(zip(names, session.run(None, feeds), strict=True))

    assert [call["present.1.encoder.key"].shape for call in (first, second)] == [(1, 3, 7, 16), (1, 3, 0, 16)]
    np.testing.assert_array_equal(second["logits"], logits)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("pair", "target", "flags"),
    [
        (T5, "onnx", {}),
        pytest.param(T5, "onnx", {"split_context": True, "dtype": "float16"}, marks=thorough),
        pytest.param(BART, "transformers-js", {}, marks=thorough),
        pytest.param(WHISPER, "genai", {}, marks=thorough),
    ],
    ids=name_of,
)
@pytest.mark.parametrize(("quantize", "most_loss"), [("int8", 0.05), ("int4", 0.5)])
def test_quantising_takes_in_the_encoder_and_is_calibrated_and_measured(
    pair, target, flags, quantize, most_loss, tmp_path
):
    _, report = pair.fix(tmp_path, target, quantize=quantize, **flags)

    (encoder,) = tmp_path.rglob("*encoder*.onnx")
    operators = {node.op_type for node in onnx.load(encoder).graph.node}
    assert "MatMulNBits" in operators and ("GatherBlockQuantized" in operators) == (pair != WHISPER)
    assert not [warning for warning in report["warnings"] if "plainly" in warning]
    assert 0 < report["verification"]["loss"]["kl_divergence"] < most_loss


def changed_encoder(path, change):
    """The encoder with `change` applied to the first of its square matrices."""
    model = onnx.load(path)
    tensor = next(each for each in model.graph.initializer if list(each.dims) == [32, 32])
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), tensor.name))
    return model


@thorough
def test_what_would_overflow_float16_in_the_encoder_stays_in_float32(tmp_path):
    large = save(changed_encoder(T5.encoder, lambda weight: weight * 50_000), tmp_path / "large.onnx")

    out, report = T5.fix(tmp_path, dtype="float16", encoder=large)

    types = [each.data_type for each in onnx.load(out.with_suffix(".encoder.onnx")).graph.initializer if each.dims[1:]]
    assert report["verified"] and types.count(onnx.TensorProto.FLOAT16) > types.count(onnx.TensorProto.FLOAT) > 0


@thorough
def test_verify_finds_a_damaged_encoder_and_says_when_it_did_not_look(tmp_path):
    out, _ = T5.fix(tmp_path, "optimum", verify=False)
    save(changed_encoder(out / "encoder_model.onnx", np.negative), out / "encoder_model.onnx")

    with pytest.raises(VerificationError, match="its encoder is off"):
        onnx_cachefix.verify(T5.model, out, encoder=T5.encoder)
    assert "the encoder was not checked" in str(onnx_cachefix.verify(T5.model, out)["verification"]["notes"])


def test_an_encoder_that_does_not_fit_is_refused_with_both_shapes(out):
    result = run(LLAMA.model, "-o", out, "--encoder", T5.encoder)

    assert_refused(result, 2, "[rows, length, 32]", "no context")
    assert not list(out.parent.glob("fixed*"))


@thorough
def test_other_misfits_are_refused(tmp_path, out):
    model = onnx.load(T5.encoder)
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 48
    with pytest.raises(
        UsageError, match=re.escape("48], and the decoder takes 'encoder_hidden_states' of the shape [1, 10, 32]")
    ):
        T5.fix(tmp_path, encoder=save(model, tmp_path / "wide.onnx"))
    with pytest.raises(UsageError, match="is no encoder"):
        T5.fix(tmp_path, encoder=T5.model)
    with pytest.raises(UsageError, match="would overwrite"):
        T5.fix(tmp_path, encoder=shutil.copy(T5.encoder, tmp_path / "fixed.encoder.onnx"))


@thorough
def test_an_encoder_belongs_to_its_file_and_goes_with_it(tmp_path):
    (out, _), (other, _) = T5.fix(tmp_path / "a", verify=False), BART.fix(tmp_path / "b", verify=False)
    onnx_cachefix.fix(out, tmp_path / "again.onnx", split_context=True)
    assert_gives_pytorchs_tokens(T5, tmp_path / "again.onnx")
    shutil.copy(out.with_suffix(".encoder.onnx"), other.parent)
    with pytest.raises(UsageError, match="encoder of another model"):
        Decoder(other)

    T5.fix(tmp_path / "a", verify=False, encoder=None)

    assert [path.name for path in out.parent.iterdir()] == ["fixed.onnx"]


@thorough
def test_the_decoder_checks_what_it_gives_the_encoder(tmp_path):
    out, _ = BART.fix(tmp_path, verify=False)
    for context, words in [
        ({"input_ids": [5, 6]}, "of the shape"),
        ({"input_ids": [[5, 96]]}, "vocabulary of 96"),
        ({"input_ids": [[5, 0]], "attention_mask": [[1, 0]]}, "takes no mask"),
        ({"input_ids": [[5] * 100]}, "encoder does not run"),
    ]:
        with pytest.raises(UsageError, match=words):
            Decoder(out, context=context)


@pytest.mark.parametrize("target", ["onnx", pytest.param("transformers-js", marks=thorough)])
def test_generate_translates(target, tmp_path):
    (out, _), (inputs, tokens) = T5.fix(tmp_path, target, verify=False), T5.greedy()
    # The tokenizer has a token for each character from "!" on.
    texts = ["".join(chr(29 + n) if n > 3 else " " for n in row if n) for row in inputs["input_ids"]]
    words = T5.configuration(tmp_path / "words")

    answer = json.loads(
        run("generate", out, "--tokenizer", words, "--prompt", texts[0], "--max-new-tokens", 4, "--json").stdout
    )
    chat = Chat(out, words)
    answers = ["".join(chat.ask(text, 4)) for text in (texts[1], texts[0])]

    assert (answer["prompt_tokens"], answer["tokens"]) == (inputs["input_ids"][0].tolist(), tokens[0, 1:5].tolist())
    assert answers[1] == answer["text"]


@thorough
def test_generate_says_what_a_model_lacks(tmp_path):
    words = T5.configuration(tmp_path / "words")
    for pair, flags, remedy in [(WHISPER, {}, "no text"), (T5, {"encoder": None}, "--encoder")]:
        out, _ = pair.fix(tmp_path, verify=False, **flags)
        assert_refused(run("generate", out, "--tokenizer", words, "--prompt", "a"), 2, remedy)


@thorough
@pytest.mark.parametrize(
    ("pair", "first", "second"),
    [(T5, "optimum", "onnx"), (BART, "transformers-js", "optimum"), (WHISPER, "genai", "transformers-js")],
    ids=str,
)
def test_such_a_folder_is_read_back(pair, first, second, tmp_path):
    (folder, _), (inputs, tokens) = pair.fix(tmp_path, first, verify=False), pair.greedy()

    report = onnx_cachefix.fix(folder, again := tmp_path / "again", target=second, strict=True)

    assert report["verified"] and greedy_by_decoder(again, inputs, tokens[:, :2], 4) == tokens[:, :6].tolist()


@thorough
def test_a_reference_calibrates_a_decoder_that_takes_embeddings(tmp_path, out):
    case = FIXTURES / "inputs" / "tf5.27-qwen2-vl-mrope"

    plain, calibrated = (
        onnx_cachefix.fix(case / "model.onnx", tmp_path / f"{index}.onnx", quantize="int4", reference=reference)
        for index, reference in enumerate([None, case / "reference.npz"])
    )

    assert "rounded plainly" in str(plain["warnings"]) and "rounded plainly" not in str(calibrated["warnings"])
    assert (tmp_path / "0.onnx").read_bytes()[:50_000] != (tmp_path / "1.onnx").read_bytes()[:50_000]
