"""LongRoPE: a call chooses its angles by how long it makes the text, in a fixed file as in its source."""

import numpy as np
import onnx
import pytest
from contract import Export
from onnx import TensorProto, helper, numpy_helper
from support import open_session, save, write_configuration

import onnx_cachefix
from onnx_cachefix import Decoder, UsageError
from onnx_cachefix.run import feeder

PHI3, SWITCH = Export("fused", "genai-phi3-long-fp32-cpu"), 32
TOKENS = PHI3.arrays()["tokens"][:1]
thorough = pytest.mark.thorough


def source_logits(*ends):
    """The source's logits, from calls that end at these positions."""
    session, found = open_session(PHI3.model), []
    pasts = {each.name: np.zeros((1, 2, 0, 16), np.float32) for each in session.get_inputs() if "past" in each.name}
    for start, end in zip([0, *ends], ends, strict=False):
        feeds = {"input_ids": TOKENS[:, start:end], "attention_mask": np.ones((1, end), np.int64), **pasts}
        logits, *presents = session.run(["logits", *(n.replace("past_key_values", "present") for n in pasts)], feeds)
        pasts = dict(zip(pasts, presents, strict=True))
        found.append(logits)
    return np.concatenate(found, axis=1)


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=PHI3.tolerance())


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("switch") / "fixed.onnx"
    assert onnx_cachefix.fix(PHI3.model, path, strict=True, verify=False)["max_positions"] == 128
    return path


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(feeder, "CHUNK_TOKENS", 8)


def test_the_choice_matters():
    assert np.abs(source_logits(50) - source_logits(SWITCH, 50))[:, -1].max() > 100 * PHI3.tolerance()


@pytest.mark.parametrize("ends", [(50,), (SWITCH, 50), (SWITCH + 1, 50), (20, 45, 50)], ids=str)
def test_each_feed_is_one_call_of_the_source(ends, fixed):
    decoder = Decoder(fixed)
    found = [decoder.feed(TOKENS[:, decoder.position : end], all_logits=True) for end in ends]

    assert_close(np.concatenate(found, axis=1), source_logits(*ends))


def test_a_long_prompt_that_is_rewound_becomes_a_short_one(fixed):
    decoder = Decoder(fixed)
    decoder.feed(TOKENS[:, :50])
    decoder.rewind(20)

    assert_close(decoder.feed(TOKENS[:, 20:25]), source_logits(25)[:, -1])


def test_a_batch_answers_each_prompt_as_alone_and_leaves_the_conversation(fixed):
    prompts, decoder = [TOKENS[0, :length].tolist() for length in (25, 30, 36)], Decoder(fixed)
    decoder.feed(TOKENS[:, :20])
    decoder.feed(TOKENS[:, 20:40])

    assert decoder.generate_batch(prompts, 12) == [list(Decoder(fixed).generate(each, 12)) for each in prompts]
    assert_close(decoder.feed(TOKENS[:, 40:41]), source_logits(20, 40, 41)[:, -1])


def test_a_chat_feeds_its_first_long_prompt_whole(fixed, tmp_path):
    chat = onnx_cachefix.Chat(fixed, write_configuration(tmp_path), template=False)
    answers = []
    for text in ("a" * 10, "b" * 5, "c" * 20, "d"):
        answers.append(chat.ask(text, 1))
        list(answers[-1])

    assert [len(each.prompt_tokens) > SWITCH for each in answers] == [False, False, True, True]
    assert [each.cached_tokens > 0 for each in answers] == [False, True, False, True]


@thorough
def test_fixing_again_keeps_the_choice(fixed, out):
    assert onnx_cachefix.fix(fixed, out, last_token_logits=True, strict=True)["max_positions"] == 128

    assert_close(Decoder(out).feed(TOKENS[:, :50]), source_logits(50)[:, -1])
    with pytest.raises(UsageError, match="one by one"):
        Decoder(out).feed(TOKENS[:, :50], all_logits=True)


@thorough
def test_fused_attention_keeps_the_choice(out):
    onnx_cachefix.fix(PHI3.model, out, target="onnxruntime", strict=True)

    assert_close(Decoder(out).feed(TOKENS[:, :50], all_logits=True), source_logits(50))


@thorough
def test_calls_of_one_size_stop_at_the_switch(out):
    assert onnx_cachefix.fix(PHI3.model, out, sequence_length=4, verify=False)["max_positions"] == SWITCH


@thorough
def test_a_choice_by_the_highest_position_is_kept(out):
    """The builder's files for DirectML choose so."""
    model = onnx.load(PHI3.model)
    graph = model.graph
    graph.input.append(helper.make_tensor_value_info("places", TensorProto.INT64, ["batch_size", "sequence_length"]))
    graph.initializer.append(numpy_helper.from_array(np.array(SWITCH), "switch"))
    index, choice = next(each for each in enumerate(graph.node) if each[1].op_type == "Greater")
    choice.CopyFrom(helper.make_node("GreaterOrEqual", ["highest", "switch"], choice.output))
    graph.node.insert(index, helper.make_node("ReduceMax", ["places"], ["highest"], keepdims=0))
    for node in (node for node in graph.node if node.op_type == "GroupQueryAttention"):
        node.input[9] = "places"
    onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, strict=True, verify=False)

    assert_close(Decoder(out).feed(TOKENS[:, :50], all_logits=True), source_logits(50))


@thorough
def test_a_choice_that_changes_the_scores_is_refused(out):
    model = onnx.load(PHI3.model)
    graph = model.graph
    index, choice = next(each for each in enumerate(graph.node) if each[1].op_type == "Greater")
    numbers = {"zero": np.array(0), "one": np.array(1), "axes": np.array([0, 1, 2])}
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in numbers.items())
    nodes = [
        helper.make_node("Range", ["zero", choice.input[0], "one"], ["slots"]),
        helper.make_node("Where", [choice.output[0], "slots", "zero"], ["slope"]),
        helper.make_node("Unsqueeze", ["slope", "axes"], ["row"]),
        helper.make_node("Cast", ["row"], ["bias"], to=TensorProto.FLOAT),
    ]
    for node in reversed(nodes):
        graph.node.insert(index + 1, node)
    for node in (node for node in graph.node if node.op_type == "GroupQueryAttention"):
        node.input[10] = "bias"

    with pytest.raises(onnx_cachefix.UnfixableError, match="length of the text"):
        onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=False)


@pytest.mark.thorough
def test_the_loss_is_measured_with_the_angles_that_its_texts_were_sampled_with(out):
    report = onnx_cachefix.fix(PHI3.model, out, quantize="int8", target="onnxruntime")

    assert report["verification"]["loss"]["kl_divergence"] < 0.01
