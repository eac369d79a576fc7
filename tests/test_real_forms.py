"""distilgpt2 and SmolLM2-135M-Instruct, with no cache or a growing one, held to PyTorch's tokens (`make test-real`)."""

import pytest
from forms import export
from outside import TIMEOUT, greedy, greedy_here
from test_real_models import PROMPTS, RAGGED, SMOLLM, fix, pytorch

pytestmark = pytest.mark.real
DISTILGPT2, GPT2_END = "distilbert/distilgpt2", 50256


def test_distilgpt2_with_no_cache_gives_pytorchs_tokens(out):
    fix(export("whole", DISTILGPT2, TIMEOUT), out, "--strict")

    assert greedy_here(out, PROMPTS, GPT2_END, cache_length=1024) == pytorch(DISTILGPT2, PROMPTS)


@pytest.mark.parametrize("form", ["whole", "growing", "exporters"])
@pytest.mark.parametrize("flags", [[], ["--target", "onnxruntime"]], ids=["plain", "fused"])
def test_smollm_gives_pytorchs_tokens(form, flags, out):
    fix(export(form, SMOLLM, TIMEOUT), out, "--strict", *flags)

    assert greedy_here(out, PROMPTS) == pytorch(SMOLLM, PROMPTS)


@pytest.mark.parametrize("form", ["whole", "growing", "exporters"])
def test_genai_gives_pytorchs_tokens(form, tmp_path):
    flags = "--target", "genai", "--config", SMOLLM, "--last-token-logits"
    fix(export(form, SMOLLM, TIMEOUT), tmp_path / "folder", *flags)

    assert greedy("genai", tmp_path / "folder", RAGGED) == pytorch(SMOLLM, RAGGED)
