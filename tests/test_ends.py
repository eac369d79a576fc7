"""What a file does past an end: of its cache, of a table, of its vocabulary, or of the runtimes that run it rightly."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper
from support import FIXTURES, LLAMA, Case, Driver, needs_batched_chunks, open_session, save

import onnx_cachefix
from onnx_cachefix.analysis.analyse import fall_back

LENGTH = 8


def as_on_cuda(path):
    """The file with CUDA's ways: a scatter or a Gather of stored rows clamps its indices, where a CPU fails."""
    model, nodes = onnx.load(path), []
    stored = {tensor.name for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "ScatterND" or (node.op_type == "Gather" and node.input[0] in stored):
            name, is_scatter = node.output[0], node.op_type == "ScatterND"
            depth = [helper.make_node("Shape", [node.input[1]], [f"{name}.depth"], start=-1)] * is_scatter
            nodes += [
                *depth,
                helper.make_node("Constant", [], [f"{name}.zero"], value_ints=[0]),
                helper.make_node("Constant", [], [f"{name}.one"], value_ints=[1]),
                helper.make_node("Shape", [node.input[0]], [f"{name}.shape"]),
                helper.make_node(
                    "Slice",
                    [f"{name}.shape", f"{name}.zero", f"{name}.depth" if is_scatter else f"{name}.one"],
                    [f"{name}.sizes"],
                ),
                helper.make_node("Sub", [f"{name}.sizes", f"{name}.one"], [f"{name}.last"]),
                helper.make_node("Min", [node.input[1], f"{name}.last"], [f"{name}.clamped"]),
            ]
            node.input[1] = f"{name}.clamped"
        nodes.append(node)
    graph = helper.make_graph(nodes, "clamped", model.graph.input, model.graph.output, model.graph.initializer)
    model.graph.CopyFrom(graph)
    return save(model, path.with_name("clamped.onnx"))


def spoiled_rows(driver, positions):
    positions = np.array(positions)
    logits = driver(np.ones((2, positions.shape[-1])), positions)
    assert np.isfinite(logits).all(axis=(1, 2)).tolist() == (~np.isnan(logits).all(axis=(1, 2))).tolist()
    return np.isnan(logits).all(axis=(1, 2)).tolist()


@pytest.mark.parametrize(
    "flags", [{}, {"cache_length": LENGTH}, {"dtype": "float16", "last_token_logits": True}], ids=str
)
def test_a_call_that_passes_the_caches_end_gives_nan(flags, out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False, **flags)
    driver = Driver(as_on_cuda(out), 2, LENGTH)

    assert spoiled_rows(driver, [LENGTH - 2, LENGTH - 1]) == [False, False]
    assert spoiled_rows(driver, [LENGTH - 1, LENGTH]) == [True, True]
    assert spoiled_rows(driver, [0]) == [False, False]


def test_only_the_row_that_passes_the_end_is_spoiled(out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False, per_row_positions=True)

    assert spoiled_rows(Driver(as_on_cuda(out), 2, LENGTH), [[LENGTH], [LENGTH - 1]]) == [True, False]


def test_a_position_past_its_table_gives_nan(out):
    end = onnx_cachefix.fix(Case("tf5.27-gpt2").model, out, verify=False)["max_positions"]
    driver = Driver(as_on_cuda(out), 2, end + 10)

    assert [spoiled_rows(driver, [position]) for position in (end - 1, end)] == [[False, False], [True, True]]


def test_a_file_that_picks_its_token_gives_none(out):
    onnx_cachefix.fix(FIXTURES / "inputs/own-argmax/model.onnx", out, verify=False)
    driver = Driver(as_on_cuda(out), 1, LENGTH)

    assert driver([[1]], [LENGTH - 1]).item() >= 0 and driver([[1]], [LENGTH]).item() == -1


@pytest.mark.parametrize("source", [LLAMA.model, FIXTURES / "inputs/own-argmax/model.onnx"], ids=["logits", "token"])
def test_fixing_again_does_not_freeze_the_end(source, out):
    onnx_cachefix.fix(source, first := out.with_name("first.onnx"), verify=False)
    onnx_cachefix.fix(first, out, verify=False, per_row_positions=True)

    once, twice = (list(onnx_cachefix.Decoder(path).generate(range(3, 90), 20)) for path in (first, out))

    assert once == twice and min(twice) >= 0


def test_a_file_that_keeps_its_exported_sizes_is_guarded_too(out, monkeypatch):
    monkeypatch.setattr("onnx_cachefix.api.analyse", lambda source, _: fall_back(source, "this is a test"))
    length = onnx_cachefix.fix(LLAMA.model, out, verify=False)["dimensions"]["cache_length"]
    driver = Driver(as_on_cuda(out), 1, length)

    assert np.isfinite(driver([[1]], [length - 1])).all() and np.isnan(driver([[1]], [length])).all()


@pytest.mark.parametrize("bits", ["int4", "int8"])
def test_a_quantised_table_fails_for_an_id_that_it_lacks(bits, out):
    onnx_cachefix.fix(LLAMA.model, out, verify=False, quantize=bits)
    driver = Driver(out, 1, LENGTH)

    assert np.isfinite(driver([[95]], [0])).all()
    with pytest.raises(RuntimeError, match="out of data bounds"):
        driver([[96]], [0])


@pytest.mark.thorough
def test_a_table_whose_blocks_are_read_in_halves_is_verified(out):
    """Its rows have one block, so half a byte of them."""
    report = onnx_cachefix.fix(LLAMA.model, out, quantize="int4")

    (lookup,) = (node for node in onnx.load(out).graph.node if node.op_type == "GatherBlockQuantized")
    assert len(lookup.input) == 4 and report["verified"]


@pytest.mark.parametrize(
    ("name", "flags", "version"),
    [
        ("tf5.27-gemma3-window12", {"batch_size": 1}, 12),  # 1.23.2 sees one key too many, and loads up to 11
        ("tf5.27-qwen3-moe-bf16", {"batch_size": 1}, 14),  # CUDA's experts are wrong up to 1.26, which loads 13
        ("tf5.27-gpt-oss", {"batch_size": 1, "quantize": "int4"}, 14),
    ],
)
def test_a_runtime_that_would_be_wrong_cannot_load_the_file(name, flags, version, out):
    onnx_cachefix.fix(Case(name).model, out, verify=False, target="onnxruntime", **flags)

    assert onnx.load(out).ir_version == version
    if version == 14 and tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32):
        with pytest.raises(Exception, match="IR version"):
            open_session(out)


@needs_batched_chunks
def test_fixing_again_lowers_the_ir_version_with_the_need(out):
    onnx_cachefix.fix(LLAMA.model, fused := out.with_name("fused.onnx"), verify=False, target="onnxruntime")
    onnx_cachefix.fix(fused, out, verify=False, target="onnx")

    assert [onnx.load(path).ir_version for path in (fused, out)] == [14, 11]
