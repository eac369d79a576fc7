"""Other people's files, whose past lies inside a fused operator: each is spelled out, and is its own witness."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from contract import Export, assert_equals_pytorch, exports
from onnx import TensorProto, helper, numpy_helper
from support import FIXTURES, HAS_BATCHED_CHUNKS, Case, needs_batched_chunks, operators, save, write_configuration
from synthetic import Graph

import onnx_cachefix
from onnx_cachefix import UnfixableError

thorough = pytest.mark.thorough
QUICK = {"genai-qwen3-int4-cuda", "genai-lfm2-fp32-cpu", "ort-gpt2-attention"}
LLAMA = Export("fused", "genai-llama-int4-webgpu")


@pytest.mark.parametrize(
    "export", [pytest.param(each, marks=() if each.name in QUICK else thorough) for each in exports("fused")], ids=str
)
def test_a_fused_source_is_freed(export, out):
    found = onnx_cachefix.fix(export.model, out, strict=True)["verification"]

    assert found["evidence"] == "source"
    # An older onnxruntime lacks the operator of LFM2's convolution.
    cannot_run = "cuda" in export.name or ("lfm2" in export.name and not HAS_BATCHED_CHUNKS)
    assert found["expanded"] == any("expansion" in note for note in found["notes"]) == cannot_run
    assert_equals_pytorch(out, export, padding=3 * ("slot_mask" in export.roles.values()))


def test_packed_products_share_no_scales(out):
    """All scales of this model are equal, and a CPU gets float16 ones wrong that two products share."""
    onnx_cachefix.fix(LLAMA.model, out, verify=False)

    assert_equals_pytorch(out, LLAMA)


def edited(out, *, operator="GroupQueryAttention", inputs=(), **attributes):
    """The Llama with other attributes for each such operator, and with constants for some of its inputs."""
    model = onnx.load(LLAMA.model)
    for index, array in dict(inputs).items():
        model.graph.initializer.append(numpy_helper.from_array(array, f"input_{index}"))
    for node in (node for node in model.graph.node if node.op_type == operator):
        kept = [each for each in node.attribute if each.name not in attributes]
        node.ClearField("attribute")
        node.attribute.extend([*kept, *(helper.make_attribute(*each) for each in attributes.items())])
        for index in dict(inputs):
            node.input[index] = f"input_{index}"
    return save(model, out.with_name("model.onnx"))


@thorough
@needs_batched_chunks
@pytest.mark.parametrize(
    "changes",
    [
        {"local_window_size": 9, "softcap": 2.0, "rotary_interleaved": 1},
        {"scale": 0.0},
        {"do_rotary": 0},
        {"local_window_size": 9, "sliding_window_cache": 1},
    ],
)
def test_each_form_of_grouped_attention_stays_fused(changes, out):
    found = onnx_cachefix.fix(edited(out, **changes), out, target="onnxruntime", strict=True)["verification"]

    assert found["evidence"] == "source" and not found["expanded"]
    assert operators(out)["GroupQueryAttention"] == 2 and not operators(out)["RotaryEmbedding"]


@thorough
@needs_batched_chunks
def test_half_precision_sinks_are_carried_over_in_standard_operators(out):
    source = edited(out, inputs={11: np.arange(4, dtype=np.float16)})

    report = onnx_cachefix.fix(source, out, target="onnxruntime", strict=True)

    assert report["verification"]["evidence"] == "source" and not report["verification"]["expanded"]
    assert not operators(out)["GroupQueryAttention"] and "attention sinks" in str(report["warnings"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"smooth_softmax": 1}, "smooth_softmax=1"),
        ({"local_window_size": 0}, "local_window_size=0"),
        ({"sliding_window_cache": 1}, "sliding_window_cache=1"),
        ({"operator": "SkipSimplifiedLayerNormalization", "unheard_of": 2}, "unheard_of=2"),
        ({"inputs": {5: np.array([2], np.int32)}}, "Reshape"),
        ({"inputs": {6: np.array(64, np.int32)}}, "Reshape"),
    ],
)
def test_what_is_not_spelled_out_is_refused(changes, words, out):
    with pytest.raises(UnfixableError, match=words):
        onnx_cachefix.fix(edited(out, **changes), out, verify=False)


def test_an_input_that_is_embedded_by_angles_is_not_taken_for_the_positions(out):
    model, g = onnx.load(LLAMA.model), Graph("times")
    norm = next(node for node in model.graph.node if node.op_type == "SimplifiedLayerNormalization")
    waves = g.Sin(g.Cast(g.Unsqueeze("times", [2]), to=TensorProto.FLOAT16))
    skip = next(node for node in model.graph.node if node.op_type.startswith("Skip"))
    norm.input[0] = skip.input[0] = g.Add(norm.input[0], waves)
    model.graph.input.add().CopyFrom(model.graph.input[0])
    model.graph.input[-1].name = "times"
    onnx_cachefix.fix(save(g.insert(model, norm), out.with_name("model.onnx")), out, verify=False)

    assert "times" in [each.name for each in onnx.load(out).graph.input]


def test_joined_tables_end_where_the_second_begins(out):
    angles = np.concatenate([np.arange(32), np.arange(128) / 4])[:, None] / 2.0 ** np.arange(8)
    tables = {7: np.cos(angles).astype(np.float16), 8: np.sin(angles).astype(np.float16)}

    assert onnx_cachefix.fix(edited(out, inputs=tables), out, verify=False)["max_positions"] == 32


@thorough
def test_a_windows_cache_is_read_as_the_operator_keeps_it(out):
    source = edited(out, local_window_size=9, sliding_window_cache=1)
    onnx_cachefix.fix(source, out, verify=False)
    options, tokens = ort.SessionOptions(), LLAMA.arrays()["tokens"][:1, :30]
    options.add_session_config_entry("session.disable_prepacking", "1")
    session, decoder = ort.InferenceSession(source, options), onnx_cachefix.Decoder(out)
    pasts = {each.name: np.zeros((1, 2, 9, 16), np.float16) for each in session.get_inputs() if "past" in each.name}

    for end in range(1, 31):
        feeds = {"input_ids": tokens[:, end - 1 : end], "attention_mask": np.ones((1, end), np.int64), **pasts}
        logits, *presents = session.run(["logits", *(n.replace("past_key_values", "present") for n in pasts)], feeds)
        pasts = dict(zip(pasts, presents, strict=True))
        np.testing.assert_allclose(decoder.feed(feeds["input_ids"]), logits[:, 0], atol=LLAMA.tolerance())


@thorough
def test_a_fused_mixture_is_recognised_or_refused_by_name(out):
    experts = next(FIXTURES.glob("*/tf5.27-qwen3-moe-bf16/model.onnx"))
    onnx_cachefix.fix(experts, out, target="onnxruntime", dtype="float16", verify=False)

    def again(name, value):
        model = onnx.load(out)
        for node in (node for node in model.graph.node if node.op_type == "MoE"):
            kept = [each for each in node.attribute if each.name != name]
            node.ClearField("attribute")
            node.attribute.extend([*kept, helper.make_attribute(name, value)])
        source = save(model, out.with_name("model.onnx"))
        return onnx_cachefix.fix(source, out.with_name("again.onnx"), target="onnx", verify=False)

    assert not again("activation_alpha", 1.702)["warnings"]
    with pytest.raises(UnfixableError, match="use_sparse_mixer=1"):
        again("use_sparse_mixer", 1)


@thorough
@pytest.mark.parametrize("has_past", [True, False])
def test_multi_head_attention(has_past, out):
    rng, pasts = np.random.default_rng(0), ["keys", "values"] * has_past
    shapes = {"table": (96, 16), "q": (16, 16), "k": (16, 16), "v": (16, 16), "bias": (48,), "head": (16, 96)}
    weights = [numpy_helper.from_array(rng.standard_normal(s, np.float32) / 2, name) for name, s in shapes.items()]
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["x"]),
        *(helper.make_node("MatMul", ["x", name], [f"x{name}"]) for name in "qkv"),
        helper.make_node(
            "MultiHeadAttention",
            ["xq", "xk", "xv", "bias", "mask", "", *pasts],
            ["y", *(f"new_{name}" for name in pasts)],
            domain="com.microsoft",
            num_heads=2,
            unidirectional=1,
        ),
        helper.make_node("MatMul", ["y", "head"], ["logits"]),
    ]
    declare, floats = helper.make_tensor_value_info, TensorProto.FLOAT
    inputs = [declare("ids", TensorProto.INT64, ["b", "s"]), declare("mask", TensorProto.INT32, ["b", "t"])]
    inputs += [declare(name, floats, ["b", 2, "p", 8]) for name in pasts]
    outputs = [
        declare("logits", floats, ["b", "s", 96]),
        *(declare(f"new_{n}", floats, ["b", 2, "t", 8]) for n in pasts),
    ]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "g", inputs, outputs, weights), opset_imports=opsets, ir_version=10
    )

    found = onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, strict=True)["verification"]

    assert found["evidence"] == ("source" if has_past else "prompt") and not found["expanded"]


@pytest.mark.skipif(not HAS_BATCHED_CHUNKS, reason="an older onnxruntime infers these sizes wrongly")
def test_sizes_that_the_graph_computes_need_no_declaration(out):
    model = onnx.load(LLAMA.model)
    for node in [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]:
        g = Graph(node.name)
        node.input[0] = g.Reshape(node.input[0], g.Concat(g.Shape(node.input[0], end=2), [-1], axis=0))
        g.insert(model, node)
    del model.graph.value_info[:]
    onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=False, strict=True)

    assert_equals_pytorch(out, LLAMA)


@thorough
def test_our_own_fused_graph_is_read_without_its_metadata(out, tmp_path):
    folder, llama = tmp_path / "genai", Case("tf5.27-llama")
    onnx_cachefix.fix(llama.model, folder, target="genai", config=write_configuration(tmp_path), verify=False)
    model = onnx.load(folder / "model.onnx")
    del model.metadata_props[:], model.graph.value_info[:]

    found = onnx_cachefix.fix(save(model, tmp_path / "bare.onnx"), out, strict=True)["verification"]

    assert found["evidence"] == "source" and not found["expanded"]
    write = next(node for node in model.graph.node if node.op_type == "ScatterND")
    g = Graph("elsewhere")
    write.input[1] = g.Mul(write.input[1], 0)
    with pytest.raises(UnfixableError):
        onnx_cachefix.fix(save(g.insert(model, write), tmp_path / "bare.onnx"), out, verify=False)
