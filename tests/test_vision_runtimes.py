"""Tiny vision-language folders in their runtimes, held to `Decoder`'s tokens (`make test-runtimes`)."""

import json
from dataclasses import replace

import numpy as np
import pytest
from outside import SCRIPTS, output_of, with_scripts
from peers import python
from seeing import GEMMA, LFM, QWEN, SMOLVLM

import onnx_cachefix

pytestmark = pytest.mark.runtimes
COUNT = 12
ALIKE = [
    *(replace(GEMMA, family=each) for each in ("llava", "mistral3", "lighton_ocr")),
    replace(SMOLVLM, family="smolvlm"),
]
IN_NODE = [SMOLVLM, GEMMA, QWEN, LFM, replace(QWEN, family="qwen2_vl"), *ALIKE]
PLAIN = [*((seer, "transformers-js", {}) for seer in IN_NODE), (GEMMA, "genai", {}), (QWEN, "genai", {})]
FLAGS = {"last_token_logits": True, "dtype": "float16"}, {"quantize": "int8"}


def greedy(target, folder, inputs):
    if target == "genai":
        np.savez(given := folder.with_name("inputs.npz"), **inputs)
        command = python("genai"), SCRIPTS / "run_images.py"
    else:
        arrays = {n: {"type": a.dtype.name, "data": a.ravel().tolist(), "shape": a.shape} for n, a in inputs.items()}
        (given := folder.with_name("inputs.json")).write_text(json.dumps(arrays))
        command = "node", with_scripts(folder.parent) / "run_images.mjs"
    return json.loads(output_of(*command, folder, given, COUNT).splitlines()[-1])


@pytest.mark.parametrize(
    ("seer", "target", "flags"),
    [*PLAIN, *((QWEN, target, flags) for target in ("transformers-js", "genai") for flags in FLAGS)],
    ids=str,
)
def test_the_runtime_sees_the_image(seer, target, flags, tmp_path, out):
    source, folder = seer.write(tmp_path / "source"), tmp_path / "folder"
    onnx_cachefix.fix(source, out, verify=False)
    onnx_cachefix.fix(source, folder, target=target, verify=False, **flags)
    inputs = seer.inputs() | ({"num_image_tokens": np.array([4])} if target == "genai" else {})

    # Rounding lets a random model's tokens part in time.
    compared = 3 if flags else COUNT
    assert greedy(target, folder, inputs)[:compared] == seer.greedy(source, out, compared)


@pytest.mark.parametrize("target", ["transformers-js", "genai"])
@pytest.mark.parametrize("seer", [GEMMA, QWEN], ids=str)
def test_a_prompt_needs_no_image(seer, target, tmp_path):
    onnx_cachefix.fix(seer.write(tmp_path / "source"), folder := tmp_path / "folder", target=target, verify=False)

    tokens = greedy(target, folder, {"input_ids": np.array([[5, 6, 7]])})

    assert tokens[:4] == list(onnx_cachefix.Decoder(folder).generate([5, 6, 7], 4))
