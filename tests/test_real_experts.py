"""Tiny mixtures of experts from transformers, exported afresh and held to PyTorch (`make test-real`)."""

import json

import numpy as np
import onnx
import pytest
from outside import TIMEOUT
from peers import export

import onnx_cachefix

pytestmark = pytest.mark.real
COMMON = {"experts_implementation": "batched_mm", "num_experts_per_tok": 2, "intermediate_size": 64}
# gpt-oss and DeepSeek-V3 are among the fixtures.
ARCHITECTURES = {
    "mixtral": {"num_local_experts": 6},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 32},
    "olmoe": {"num_experts": 6, "head_dim": "drop"},
    "granitemoe": {"num_local_experts": 6, "head_dim": "drop"},
    "lfm2_moe": {"num_experts": 6, "moe_intermediate_size": 64, "num_dense_layers": 1, "head_dim": "drop"}
    | {"layer_types": ["full_attention"] * 2},
}


@pytest.mark.parametrize(("target", "operator"), [("onnx", "Loop"), ("onnxruntime", "MoE")])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_experts_are_recognised_and_match_pytorch(name, target, operator, out):
    source = export(
        "tf5.27", name, "--arch", name, "--config", json.dumps(COMMON | ARCHITECTURES[name]), timeout=TIMEOUT
    )
    with np.load(source.with_name("reference.npz")) as stored:
        tokens, logits = stored["tokens"], stored["logits"]

    onnx_cachefix.fix(source, out, target=target, strict=True)

    assert operator in {node.op_type for node in onnx.load(out).graph.node}
    found = onnx_cachefix.Decoder(out, batch_size=3, cache_length=64).feed(tokens, all_logits=True)
    np.testing.assert_allclose(found, logits, rtol=0, atol=2e-3 * logits.std())
