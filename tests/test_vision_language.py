"""A decoder that takes embeddings, with the graphs that make them of tokens and of images."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from seeing import (
    GEMMA,
    IMAGE,
    IN_PARTS,
    LFM,
    QWEN,
    SMOLVLM,
    WIDTH,
    graph,
    weights,
    write_decoder,
    write_embeddings,
    write_merging,
    write_vision,
)
from support import FIXTURES, LLAMA, code_block, needs_batched_chunks, open_session, operators, run, save

import onnx_cachefix
from onnx_cachefix import Decoder, UnfixableError, UsageError, VerificationError
from onnx_cachefix.run.contents import contents_of

thorough = pytest.mark.thorough
GENAI = pytest.param("genai", marks=needs_batched_chunks)


@pytest.fixture
def source(tmp_path):
    return GEMMA.write(tmp_path / "source")


@pytest.fixture
def table(source):
    return write_decoder(source / "decoder.onnx")


def assert_gives_pytorchs_logits(fixed, slack=1):
    tokens, logits, tolerance = LLAMA.reference()
    found = Decoder(fixed, batch_size=3).feed(tokens[:, :20])
    np.testing.assert_allclose(found, logits[:, 19], rtol=0, atol=slack * tolerance)


def test_a_folders_graphs_come_along_and_decoder_takes_ids_and_embeddings(source, table, out):
    report, (tokens, logits, tolerance) = onnx_cachefix.fix(source, out), LLAMA.reference()

    decoder = Decoder(out)
    decoder.feed(tokens[:1, :3])
    decoder.feed(table[tokens[:1, 3:9]])

    np.testing.assert_allclose(decoder.feed(tokens[:1, 9:12]), logits[:1, 11], rtol=0, atol=tolerance)
    decoder.rewind(9)
    assert list(decoder.generate(tokens[0, 9:12], 1)) == [logits[0, 11].argmax()]
    assert decoder.generate_batch([tokens[0, :4], tokens[1, :7]], 1) == [
        [logits[0, 3].argmax()],
        [logits[1, 6].argmax()],
    ]
    assert report["embeddings"]["inputs"] == [
        {"name": "ids", "dtype": "int64", "shape": ["batch_size", "sequence_length"]}
    ]
    assert [note.split(" within ")[0] for note in report["verification"]["notes"][:2]] == [
        "the embeddings of 96 token ids are",
        "the vision encoder is",
    ]
    with pytest.raises(UsageError, match="outside the model's vocabulary of 96"):
        decoder.feed([[96]])


@thorough
@pytest.mark.parametrize(
    "flags",
    [
        {"batch_size": 1, "sequence_length": 4, "cache_length": 24},
        {"batch_size": 1, "prefill_length": 4, "cache_length": 24, "opset": 18},
        {"last_token_logits": True, "per_row_positions": True},
    ],
    ids=["pinned", "pair", "last"],
)
def test_the_pages_conversation_and_a_chat_equal_those_of_the_whole_model(flags, source, table, out, monkeypatch):
    onnx_cachefix.fix(source, out, **flags)
    onnx_cachefix.fix(LLAMA.model, whole := out.with_name("whole.onnx"), verify=False)
    monkeypatch.chdir(out.parent)
    names = {"onnx_cachefix": onnx_cachefix, "before_image": [5, 6], "features": table[7:10], "after_image": [10]}

    exec(code_block("docs/vision-language.md", "python", 2), names)

    assert names["answer"] == list(Decoder(whole).generate(range(5, 11), 16))
    assert {onnx.load(path).opset_import[0].version for path in out.parent.glob("fixed.*.onnx")} == {
        flags.get("opset", 20)
    }
    asked = "--tokenizer", source, "--prompt", "abc", "--max-new-tokens", 6
    assert run("generate", out, *asked).stdout == run("generate", whole, *asked).stdout != ""


@pytest.mark.parametrize(
    ("names", "members"),
    [
        (
            "onnx/decoder_model_merged.onnx embed_tokens_q4.onnx embed_tokens.onnx vision_encoder_fp16.onnx",
            {"embeddings": "embed_tokens.onnx", "vision": "vision_encoder_fp16.onnx"},
        ),
        (
            "model.onnx embedding.onnx image_encoder.onnx",
            {"embeddings": "embedding.onnx", "vision": "image_encoder.onnx"},
        ),
        ("model.onnx fixed.onnx fixed.vision.onnx fixed.embeddings.onnx", {}),
    ],
)
def test_the_graphs_are_found_by_their_names(names, members, tmp_path):
    (tmp_path / "onnx").mkdir()
    for name in names.split():
        (tmp_path / name).touch()

    assert {purpose.name: path.name for purpose, path in contents_of(tmp_path).members.items()} == members


@thorough
@pytest.mark.parametrize("target", ["transformers-js", GENAI])
@pytest.mark.parametrize("seer", [GEMMA, QWEN], ids=str)
def test_a_folder_is_verified_and_read_back(seer, target, tmp_path, out):
    source, folder, again = seer.write(tmp_path / "source"), tmp_path / "folder", tmp_path / "again"
    other = "genai" if target == "transformers-js" else "transformers-js"
    onnx_cachefix.fix(source, out, verify=False)

    report = onnx_cachefix.fix(source, folder, target=target)
    onnx_cachefix.fix(folder, again, target=other)

    assert seer.greedy(source, folder, 8) == seer.greedy(source, again, 8) == seer.greedy(source, out, 8)
    assert any("sees only those before it" in each for each in report["warnings"]) == (seer is GEMMA)
    assert onnx_cachefix.verify(source, again)["verified"] and onnx_cachefix.inspect(folder, target=other)["vision"]
    # The checker wants a number of axes for each input, and genai feeds Gemma's features with two or three.
    for path in set(folder.rglob("*.onnx")) - ({folder / "model.embeddings.onnx"} if seer is GEMMA else set()):
        onnx.checker.check_model(path, full_check=True)


@thorough
@pytest.mark.parametrize("target", ["onnx", "transformers-js", GENAI])
@pytest.mark.parametrize(
    "flags", [{"dtype": "float16"}, {"quantize": "int8"}, {"quantize": "int4", "dtype": "float16"}], ids=str
)
def test_all_three_are_converted_and_quantised(flags, target, source, tmp_path):
    report = onnx_cachefix.fix(source, out := tmp_path / "out" / "fixed", target=target, **flags)

    embeddings, vision = (next(out.parent.rglob(f"*{word}*.onnx")) for word in ("embed", "vision"))
    if "dtype" in flags:
        for path in (embeddings, vision):
            assert onnx.TensorProto.FLOAT16 in {each.data_type for each in onnx.load(path).graph.initializer}
    if "quantize" in flags:
        assert operators(embeddings)["GatherBlockQuantized"] == 1 and operators(vision)["MatMulNBits"] == 2
        assert report["verification"]["loss"] and not [each for each in report["warnings"] if "plainly" in each]
    if flags.get("quantize") != "int4":
        assert_gives_pytorchs_logits(out, slack=150)
    assert onnx_cachefix.fix(out, tmp_path / "again", last_token_logits=True)["vision"]


@thorough
def test_a_vision_encoder_gets_integer_products(source, tmp_path):
    onnx_cachefix.fix(source, out := tmp_path / "out" / "fixed", quantize="w8a8")

    assert operators(next(out.parent.rglob("*vision*.onnx")))["MatMulIntegerToFloat"] == 2
    assert_gives_pytorchs_logits(out, slack=150)


@thorough
def test_what_overflows_float16_in_the_vision_encoder_stays_float32(source, out):
    write_vision(source / "vision_encoder.onnx", gain=60000)

    assert onnx_cachefix.fix(source, out, dtype="float16")["verified"]


@thorough
@pytest.mark.parametrize("loud", ["tokens", "images"])
def test_the_decoders_ranges_are_measured_on_its_own_embeddings(loud, source, table, out):
    onnx_cachefix.fix(source, usual := out.with_name("usual.onnx"), dtype="float16", verify=False)
    if loud == "tokens":
        write_embeddings(source / "embed_tokens.onnx", table * np.float32(30000 / np.abs(table).max()))
    else:
        write_vision(source / "vision_encoder.onnx", loudness=30000)

    onnx_cachefix.fix(source, out, dtype="float16", verify=False)

    assert operators(out) != operators(usual)


@thorough
def test_embeddings_that_take_features_keep_them_in_a_file_and_lose_them_in_transformers_js(source, table, out):
    write_merging(source / "embed_tokens.onnx", table)
    onnx_cachefix.fix(source, out)
    onnx_cachefix.fix(source, folder := out.with_name("folder"), target="transformers-js")
    ids, features = np.array([[4, IMAGE, 5, IMAGE]]), weights(0, 2, WIDTH)

    (merged,) = open_session(out.with_name("fixed.embeddings.onnx")).run(None, {"ids": ids, "features": features})
    (plain,) = open_session(folder / "onnx" / "embed_tokens.onnx").run(None, {"input_ids": ids})

    np.testing.assert_array_equal(merged[0], [table[4], features[0], table[5], features[1]])
    np.testing.assert_array_equal(plain, table[ids])
    assert_gives_pytorchs_logits(out)


@thorough
@pytest.mark.parametrize(
    ("file", "words"), [("embed_tokens", "graph of embeddings"), ("vision_encoder", "vision encoder")]
)
def test_verify_sees_a_graph_that_differs_from_its_export(file, words, source, out):
    onnx_cachefix.fix(source, out, verify=False)
    model = onnx.load(path := source / f"{file}.onnx")
    matrix = next(each for each in model.graph.initializer if each.name in ("table", "w2"))
    matrix.raw_data = matrix.raw_data[:-4] + np.float32(1).tobytes()
    save(model, path)

    with pytest.raises(VerificationError, match=f"its {words} is off by"):
        onnx_cachefix.verify(source, out)
    assert "not checked" in onnx_cachefix.verify(source / "decoder.onnx", out)["verification"]["notes"][0]


def by_place(path, table):
    return write_embeddings(path, table, "rows = Gather(table, ids) embeds = CumSum(rows, one)")


def of_one_size(path, table):
    signature, body = (
        "(int64[1, 1] ids) => (float[1, 1, 32] embeds)",
        "rows = Gather(t, ids) embeds = Reshape(rows, one)",
    )
    return graph(path, signature, body, t=table, one=[1, 1, 32])


@pytest.mark.parametrize(
    ("flag", "write", "error", "words"),
    [
        ("embeddings", by_place, UnfixableError, "depends on its place"),
        ("embeddings", lambda p, t: write_merging(p, t, "embeds = Mul(merged, two)"), UnfixableError, "does more with"),
        ("embeddings", of_one_size, UsageError, "does not run on any number of tokens"),
        ("embeddings", lambda p, t: write_embeddings(p, t[:, :8]), UsageError, r"makes \[8\] numbers of a token"),
        ("embeddings", lambda p, t: write_embeddings(p, t[:40]), UsageError, "for 40 token ids, .* logits for 96"),
        ("embeddings", lambda p, _: write_vision(p), UsageError, "is no graph of token embeddings"),
        ("vision", lambda p, _: write_vision(p, width=48), UsageError, "the decoder takes a width of 32"),
        ("vision", write_embeddings, UsageError, "is no vision encoder"),
    ],
)
def test_a_graph_that_does_not_fit_is_refused(flag, write, error, words, source, table, out):
    with pytest.raises(error, match=words):
        onnx_cachefix.fix(source, out, verify=False, **{flag: write(source / "other", table)})


def test_a_decoder_of_token_ids_takes_neither(source):
    with pytest.raises(UsageError, match=r"--vision is for a decoder whose only data are embeddings.*'input_ids'"):
        onnx_cachefix.inspect(LLAMA.model, vision=source / "vision_encoder.onnx")


@thorough
@pytest.mark.parametrize(
    ("seer", "target", "words"),
    [
        (SMOLVLM, "genai", "are gemma3, qwen2_5_vl, and config.json says 'idefics3'"),
        (GEMMA, "optimum", "also needs 'states'"),
        (replace(SMOLVLM, tower="images"), "transformers-js", r"feeds pixels as \[rows, images, .*has 4 axes"),
        (replace(QWEN, decoder=LLAMA.model), "genai", "gives each position in 3 parts"),
        (replace(GEMMA, decoder=IN_PARTS), "genai", "gives each token one position"),
        (replace(GEMMA, decoder=LFM.decoder), "transformers-js", "has other state"),
    ],
    ids=str,
)
def test_a_runtime_that_would_feed_it_otherwise_is_refused(seer, target, words, tmp_path):
    with pytest.raises(UnfixableError, match=words):
        onnx_cachefix.fix(seer.write(tmp_path / "source"), tmp_path / "out", target=target, verify=False)


@thorough
def test_a_folder_needs_both_graphs_and_the_id_of_an_images_tokens(source, table, tmp_path):
    def assert_says(error, words):
        with pytest.raises(error, match=words):
            onnx_cachefix.fix(source, tmp_path / "out", target="transformers-js", verify=False)

    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"image_token_id": None}))
    assert_says(UsageError, "has no image_token_id")
    write_merging(source / "embed_tokens.onnx", table)
    (source / "config.json").write_text(json.dumps(config | {"image_token_id": 7}))
    assert_says(UsageError, "is 7, but .* has 95")
    (source / "vision_encoder.onnx").unlink()
    assert_says(UnfixableError, "so it needs --vision")


@thorough
def test_the_builders_decoder_of_embeddings_answers_as_with_its_table(tmp_path, out):
    whole = FIXTURES / "fused" / "genai-lfm2-fp32-cpu" / "model.onnx"
    table = write_embeddings(tmp_path / "table.onnx", write_decoder(tmp_path / "decoder.onnx", whole))
    onnx_cachefix.fix(whole, other := tmp_path / "whole.onnx", verify=False)

    onnx_cachefix.fix(tmp_path / "decoder.onnx", out, embeddings=table, strict=True)

    assert list(Decoder(out).generate([5, 6, 7], 8)) == list(Decoder(other).generate([5, 6, 7], 8))


@thorough
@needs_batched_chunks
@pytest.mark.parametrize(("seer", "first"), [(QWEN, "genai"), (GEMMA, "transformers-js")], ids=str)
def test_a_runtimes_folder_from_another_tool_is_a_source(seer, first, tmp_path, out):
    source, theirs, ours = seer.write(tmp_path / "source"), tmp_path / "theirs", tmp_path / "ours"
    onnx_cachefix.fix(source, out, verify=False)
    onnx_cachefix.fix(source, theirs, target=first, verify=False)
    for path in theirs.rglob("*.onnx"):
        model = onnx.load(path, load_external_data=False)
        del model.metadata_props[:]
        save(model, path)
    if first == "genai":
        (theirs / "config.json").unlink()

    onnx_cachefix.fix(theirs, ours, target="genai")

    assert seer.greedy(source, ours, 8) == seer.greedy(source, out, 8)
    answers = [run("generate", each, "--prompt", "abc", "--max-new-tokens", 6, "--quiet") for each in (theirs, ours)]
    assert answers[0].stdout == answers[1].stdout != "" and "changed nothing" not in answers[0].stderr
