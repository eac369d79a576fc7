"""The examples of docs/vision-language.md, held to PyTorch's tokens (`make test-real`)."""

import json
import shutil

import numpy as np
import pytest
from outside import output_of, with_scripts
from peers import ROOT, WORK, python
from seeing import write_png
from support import code_block, write_configuration
from test_real_encoder_decoders import shell

import onnx_cachefix

pytestmark = pytest.mark.real
PAGE = "docs/vision-language.md"
# Each letter's strokes, from corner to corner on a grid of 5 by 9.
STROKES = {
    "H": [(0, 0, 1, 9), (4, 0, 5, 9), (0, 4, 5, 5)],
    "E": [(0, 0, 1, 9), (0, 0, 5, 1), (0, 4, 4, 5), (0, 8, 5, 9)],
    "L": [(0, 0, 1, 9), (0, 8, 5, 9)],
    "T": [(0, 0, 5, 1), (2, 0, 3, 9)],
    "F": [(0, 0, 1, 9), (0, 0, 5, 1), (0, 4, 4, 5)],
}
WORD = "LEFT"
# These go on from the page's examples. PyTorch gets the pixels that the runtime made of the image.
SAVE_INPUTS = """
const listed = (_, v) => (typeof v === "bigint" ? Number(v) : (v.tolist?.() ?? v));
const saved = { input_ids: inputs.input_ids, pixel_values: inputs.pixel_values, tokens };
(await import("node:fs")).writeFileSync("run.json", JSON.stringify(saved, listed));
"""
KEEP_INPUTS = """
saved = {name: inputs[name].as_numpy().tolist() for name in inputs.keys() if "token" not in name}
__import__("json").dump({**saved, "tokens": [generator.get_sequence(0).tolist()]}, open("run.json", "w"))
"""
PYTORCH = """
import json, sys, torch, transformers
given = {name: torch.tensor(numbers) for name, numbers in json.load(open("run.json")).items()}
model = transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1], dtype=torch.float32)
length = given.pop("tokens").shape[1]
if "image_grid_thw" in given:
    given["mm_token_type_ids"] = (given["input_ids"] == model.config.image_token_id).int()
print(model.generate(**given, max_length=length, do_sample=False).tolist())
"""
# For each tiny model: the tokens before, in and after an image, and how an image is prepared.
TINY = {
    "gemma3": (["<start_of_image>", "<image_soft_token>", "<end_of_image>"], {"size": {"height": 64, "width": 64}}),
    "qwen2_5_vl": (
        ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
        {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2, "min_pixels": 64, "max_pixels": 4096},
    ),
}
MEAN, SPREAD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


def written(word):
    picture = np.full((40, 40), 255)
    for place, letter in enumerate(word):
        for left, top, right, bottom in STROKES[letter]:
            picture[15 + top : 15 + bottom, 7 + 7 * place + left : 7 + 7 * place + right] = 0
    return picture.repeat(10, 0).repeat(10, 1)[..., None].repeat(3, 2)


def assert_gives_pytorchs_tokens(checkpoint, folder):
    """Returns what the runtime was given and gave."""
    run, printed = (
        json.loads((folder / "run.json").read_text()),
        output_of(python("tf5.27"), "-c", PYTORCH, checkpoint, cwd=folder),
    )
    assert (
        run["tokens"] == json.loads(printed.splitlines()[-1]) and len(run["tokens"][0]) > len(run["input_ids"][0]) + 1
    )
    return run


@pytest.fixture
def smolvlm(tmp_path):
    """A folder with the export of the page's recipe."""
    home = WORK / "vision-language"
    if not (home / ".done").exists():
        home.mkdir(parents=True, exist_ok=True)
        output_of(python("tf5.27"), "-c", code_block(PAGE, "python"), cwd=home)
        (home / ".done").touch()
    (tmp_path / "smolvlm").symlink_to(home.absolute() / "smolvlm")
    return tmp_path


def test_smolvlm_reads_a_word_in_transformers_js(smolvlm):
    shell(code_block(PAGE, "sh").splitlines()[0], smolvlm)
    write_png(smolvlm / "word.png", written(WORD))
    (script := with_scripts(smolvlm) / "read.mjs").write_text(code_block(PAGE, "js") + SAVE_INPUTS)

    assert WORD in output_of("node", script, cwd=smolvlm).upper()
    assert_gives_pytorchs_tokens("HuggingFaceTB/SmolVLM-256M-Instruct", smolvlm)


def test_smolvlm_answers_from_a_quantised_file(smolvlm):
    fixing, asking = code_block(PAGE, "sh").splitlines()[1:]

    shell(f"{fixing} > fixed.txt; {asking} > answer.txt", smolvlm)

    assert "Paris" in (smolvlm / "answer.txt").read_text()


def tiny(family, folder):
    """Return a copy of the tiny export, with a tokenizer and an image processor."""
    export, (special, processor) = WORK / f"tiny-{family}", TINY[family]
    if not (export / "model.safetensors").exists():
        output_of(python("tf5.27"), ROOT / "fixtures" / "export_vision_language.py", export, "--arch", family)
    shutil.copytree(export, write_configuration(folder), dirs_exist_ok=True)
    tokenizer, ids = (
        json.loads((folder / "tokenizer.json").read_text()),
        dict(zip([*special, "Ċ"], (94, 95, 92, 91), strict=True)),
    )
    own = tokenizer["model"]
    own["vocab"] = {token: index for token, index in own["vocab"].items() if index not in ids.values()} | ids
    tokenizer["added_tokens"] += [
        tokenizer["added_tokens"][0] | {"id": i, "content": token} for token, i in [*ids.items()][:3]
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | {"image_mean": MEAN, "image_std": SPREAD}))
    return folder


@pytest.mark.parametrize(("family", "images"), [("gemma3", 1), ("gemma3", 2), ("qwen2_5_vl", 1)])
def test_a_tiny_model_sees_an_image_in_genai(family, images, tmp_path):
    source, is_gemma = tiny(family, tmp_path / "source"), family == "gemma3"
    onnx_cachefix.fix(source, tmp_path / "out", target="genai", window_caches=images > 1)
    picture = np.random.default_rng(0).integers(256, size=(64, 64, 3) if is_gemma else (32, 48, 3))
    write_png(tmp_path / "word.png", picture)
    marks = "<start_of_image>" * images if is_gemma else "<|vision_start|><|vision_end|>"
    script = (
        code_block(PAGE, "python", 1).replace("<start_of_image>", marks).replace('"word.png"', '"word.png",' * images)
    )

    limited = script.replace(
        "not generator.is_done()", "not generator.is_done() and len(generator.get_sequence(0)) < 600"
    )
    output_of(python("genai"), "-c", limited + KEEP_INPUTS, cwd=tmp_path)

    pixels = ((picture / 255 - MEAN) / SPREAD).transpose(2, 0, 1)
    if not is_gemma:  # two equal frames, in squares of 2 by 2 patches
        pixels = np.stack([pixels] * 2).reshape(2, 3, 4, 2, 4, 6, 2, 4).transpose(2, 5, 3, 6, 1, 0, 4, 7)
    found = assert_gives_pytorchs_tokens(source, tmp_path)["pixel_values"]
    np.testing.assert_allclose(np.reshape(found, (images, -1))[-1], pixels.ravel(), atol=1e-5)
