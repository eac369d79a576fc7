"""Folders as sources, laid out as each exporter leaves them."""

import json
import shutil

import onnx
import pytest
from pairs import T5, greedy_by_decoder
from support import FIXTURES, LLAMA, assert_refused, needs_batched_chunks, run, save, save_external, snapshot
from test_bad_input import LFS_POINTER

import onnx_cachefix
from onnx_cachefix import UsageError
from onnx_cachefix.run.contents import contents_of
from onnx_cachefix.run.purposes import ENCODER

thorough = pytest.mark.thorough
GENAI = {
    "model": {
        "type": "llama",
        "context_length": 777,
        "vocab_size": 96,
        "bos_token_id": 1,
        "eos_token_id": [2, 5],
        "decoder": {"filename": "llama.onnx", "head_size": 16, "num_hidden_layers": 2, "num_key_value_heads": 2},
    },
    "search": {"temperature": 0.5, "max_length": 777},
}


def with_files(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture
def llama(config):
    shutil.copy(LLAMA.model, config)
    return config


@pytest.fixture
def genai_alone(llama):
    """It has no config.json, and its decoder has a name of its own."""
    (llama / "config.json").unlink()
    (llama / "model.onnx").rename(llama / "llama.onnx")
    (llama / "genai_config.json").write_text(json.dumps(GENAI))
    return with_files(llama, "model.onnx")


@pytest.mark.parametrize(
    ("names", "decoder", "encoder"),
    [
        (
            "decoder_with_past_model.onnx decoder_model.onnx decoder_model_merged.onnx encoder_model.onnx",
            "decoder_model_merged.onnx",
            "encoder_model.onnx",
        ),
        ("decoder_with_past_model.onnx decoder_model.onnx", "decoder_model.onnx", None),
        ("decoder_model_merged_quantized.onnx decoder_model.onnx", "decoder_model.onnx", None),
        ("onnx/model_q4.onnx onnx/model_fp16.onnx onnx/model_int8.onnx", "onnx/model_fp16.onnx", None),
        ("onnx/model_q4f16.onnx onnx/model_bnb4.onnx onnx/model_uint8.onnx", "onnx/model_uint8.onnx", None),
        ("decoder_model_merged.onnx embed_tokens.onnx vision_encoder.onnx", "decoder_model_merged.onnx", None),
        ("prefill.onnx decode.onnx ._decode.onnx", "decode.onnx", None),
        ("a-decoder.int8.onnx a-encoder.int8.onnx a-encoder.onnx", "a-decoder.int8.onnx", "a-encoder.onnx"),
        ("model.onnx fixed.onnx fixed.encoder.onnx", "model.onnx", None),
        ("llama.onnx", "llama.onnx", None),
    ],
)
def test_the_decoder_that_shows_most_is_taken_with_its_encoder(names, decoder, encoder, tmp_path):
    found = contents_of(with_files(tmp_path, names))

    assert (found.decoders[0], found.members.get(ENCODER)) == (tmp_path / decoder, encoder and tmp_path / encoder)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("config.json", "no decoder: no .onnx file"),
        ("encoder_model.onnx embed_tokens.onnx", "no decoder: it has only .*'encoder_model.onnx'"),
        ("cpu/int4/model.onnx", "no decoder: .*such as '.*int4'"),
        ("a.onnx b.onnx", "several models: 'a.onnx', 'b.onnx'"),
    ],
)
def test_a_folder_without_one_decoder(names, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        onnx_cachefix.inspect(with_files(tmp_path, names))


def test_a_damaged_folder_names_the_file_and_the_cause(genai_alone, out):
    def assert_says(words):
        with pytest.raises(UsageError, match=words):
            onnx_cachefix.fix(genai_alone, out)

    decoder = save_external(onnx.load(LLAMA.model), genai_alone / "llama.onnx")
    (genai_alone / "weights.bin").write_bytes(LFS_POINTER)
    assert_says(r"'weights\.bin', which is a Git LFS pointer")
    (genai_alone / "weights.bin").unlink()
    assert_says(r"llama\.onnx' keeps weights in 'weights\.bin', which is missing")
    decoder.write_bytes(LFS_POINTER)
    assert_says(r"llama\.onnx' is a Git LFS pointer")
    decoder.unlink()
    assert_says(r"genai_config\.json names 'llama\.onnx', which is missing")


@pytest.mark.parametrize(
    ("name", "target"),
    [(".", "genai"), (".", "transformers-js"), ("tokenizer.json", "onnx"), ("model_q4.onnx", "onnx")],
)
def test_no_file_of_the_folder_is_written_over(name, target, llama):
    before = snapshot(with_files(llama, "model_q4.onnx"))

    with pytest.raises(UsageError, match="would overwrite the source's"):
        onnx_cachefix.fix(llama, llama / name, target=target, verify=False)

    assert snapshot(llama) == before


@thorough
def test_a_new_file_may_lie_in_the_folder_and_be_written_again(llama):
    before = snapshot(llama)

    for size in (1, 2):
        report = onnx_cachefix.fix(llama, llama / "fixed.onnx", batch_size=size, verify=False)

    assert report["dimensions"]["batch_size"] == 2 and before.items() < snapshot(llama).items()


@pytest.mark.parametrize(("decoder", "output"), [("model", "decoder"), ("decoder", "model"), ("t5", "fixed")])
def test_an_earlier_output_is_not_taken_for_a_part_of_the_export(decoder, output, tmp_path):
    shutil.copy(T5.model, tmp_path / f"{decoder}.onnx")
    shutil.copy(
        T5.model.with_name("encoder.onnx"), tmp_path / ("t5-encoder.onnx" if decoder == "t5" else "encoder.onnx")
    )
    before = contents_of(tmp_path)

    onnx_cachefix.fix(tmp_path, tmp_path / f"{output}.onnx", verify=False)

    after = contents_of(tmp_path)
    assert (after.decoders, after.members) == (before.decoders, before.members) and before.members


def test_genai_config_alone_is_a_configuration(genai_alone, tmp_path):
    onnx_cachefix.fix(genai_alone, out := tmp_path / "out", target="genai", verify=False)

    written = json.loads((out / "genai_config.json").read_text())
    assert (written["model"]["context_length"], written["model"]["eos_token_id"]) == (777, [2, 5])
    assert written["search"]["temperature"] == 0.5 and (out / "tokenizer.json").is_file()
    assert json.loads((out / "config.json").read_text())["head_dim"] == 16


@thorough
def test_flags_override_the_folder(tmp_path):
    folder = with_files(T5.configuration(tmp_path / "source"), "encoder_model.onnx")
    shutil.copy(T5.model, folder / "decoder_model.onnx")
    (folder / "config.json").write_text("{}")
    flags = {"encoder": T5.encoder, "config": T5.configuration(tmp_path / "other")}

    assert onnx_cachefix.fix(folder, tmp_path / "out", target="optimum", verify=False, **flags)["encoder"]


@thorough
@pytest.mark.parametrize("named", [".", "onnx"])
def test_a_repository_brings_its_encoder_and_its_configuration(named, tmp_path):
    folder, out = with_files(T5.configuration(tmp_path / "source"), "onnx/decoder_model_q4.onnx"), tmp_path / "out"
    shutil.copy(T5.model, folder / "onnx" / "decoder_model_merged.onnx")
    shutil.copy(T5.encoder, folder / "onnx" / "encoder_model.onnx")
    before, (inputs, tokens) = snapshot(folder), T5.greedy()

    result = run(folder / named, "-o", out, "--target", "optimum")

    assert "decoder_model_merged.onnx, in preference to decoder_model_q4.onnx" in result.stdout
    assert greedy_by_decoder(out, inputs, tokens[:, :1], 4) == tokens[:, :5].tolist() and snapshot(folder) == before
    assert onnx_cachefix.verify(folder, out)["verified"] and onnx_cachefix.inspect(folder)["encoder"]
    assert run("generate", folder, "--prompt", "a").stdout == run("generate", out, "--prompt", "a").stdout != ""


def test_a_decoder_does_not_stand_in_without_its_encoder(tmp_path):
    for name, path in (("model", T5.encoder), ("encoder", T5.encoder), ("decoder", T5.model)):
        shutil.copy(path, tmp_path / f"{name}.onnx")

    with pytest.raises(onnx_cachefix.NoCacheError, match=r"model\.onnx"):
        onnx_cachefix.inspect(tmp_path)


@thorough
def test_a_decoder_that_is_refused_gives_way_to_the_next(tmp_path):
    shutil.copy(T5.encoder, tmp_path / "decode.onnx")
    shutil.copy(T5.encoder, tmp_path / "encoder.onnx")
    shutil.copy(FIXTURES / "forms" / "whole-llama" / "model.onnx", tmp_path / "prefill.onnx")

    report = onnx_cachefix.inspect(tmp_path)

    assert (report["source"], report["passed_over"]) == (
        str(tmp_path / "prefill.onnx"),
        [str(tmp_path / "decode.onnx")],
    )
    assert "encoder.onnx' was left out" in report["warnings"][-1]
    (tmp_path / "prefill.onnx").write_bytes(LFS_POINTER)
    assert_refused(run("inspect", tmp_path), 3, "decode.onnx")


@thorough
@needs_batched_chunks
def test_generate_takes_the_builders_folder(llama, tmp_path):
    onnx_cachefix.fix(llama, ours := tmp_path / "ours", target="genai", verify=False)
    theirs = shutil.copytree(ours, tmp_path / "theirs", ignore=shutil.ignore_patterns("config.json", "model.onnx*"))
    model = onnx.load(ours / "model.onnx")
    del model.metadata_props[:]
    save(model, theirs / "model.onnx")
    before = snapshot(theirs)

    answers = [run("generate", each, "--prompt", "abc", "--max-new-tokens", 8, "--json") for each in (ours, theirs)]

    assert json.loads(answers[0].stdout)["tokens"] == json.loads(answers[1].stdout)["tokens"]
    assert snapshot(theirs) == before
