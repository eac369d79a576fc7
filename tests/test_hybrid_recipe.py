"""The wrapper in docs/other-models.md, run as it is printed and held to PyTorch (`make test-real`)."""

import numpy as np
import pytest
from outside import output_of
from peers import python
from support import FIXTURES, code_block, run

from onnx_cachefix import Decoder

pytestmark = pytest.mark.real
SAVE = """
import sys, numpy, export, export_hybrid
model = export_hybrid.build(sys.argv[1], {})
model.save_pretrained(sys.argv[2])
numpy.savez(sys.argv[2] + "/reference.npz", *export.reference(model, 150))
"""


@pytest.mark.parametrize("architecture", ["bamba", "qwen3_next"])
def test_the_recipe_gives_pytorchs_logits(architecture, tmp_path, out):
    output_of(python("tf5.27"), "-c", SAVE, architecture, tmp_path, cwd=FIXTURES)
    output_of(python("tf5.27"), "-c", code_block("docs/other-models.md", "python"), tmp_path, cwd=tmp_path)
    with np.load(tmp_path / "reference.npz") as stored:
        tokens, logits = stored.values()

    for target in ("onnx", "onnxruntime"):
        result = run(tmp_path / "model.onnx", "-o", out.with_stem(target), "--target", target, "--strict")
        assert result.returncode == 0, result.stderr
        decoder = Decoder(out.with_stem(target), batch_size=3, cache_length=150)
        for start, end in ((0, 40), (40, 41), (41, 150)):
            found = decoder.feed(tokens[:, start:end])
            np.testing.assert_allclose(found, logits[:, end - 1], rtol=0, atol=2e-3 * logits.std())
