"""Bad input gets one clear message and its status, and nothing is lost."""

import errno
import os
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import FIXTURES, LLAMA, assert_refused, run, save, save_external, snapshot

import onnx_cachefix

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


def assert_nothing_lost(tmp_path, source, status, *words, out=None):
    if out is None:
        out = tmp_path / "fixed.onnx"
        out.write_text("the last good target")
    before = snapshot(tmp_path)
    assert_refused(run(source, "-o", out), status, *words)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("content", "word"),
    [
        (b"", "empty"),
        (LLAMA.model.read_bytes()[:100_000], "truncated"),
        (LFS_POINTER, "git lfs pull"),
        ((2).to_bytes(8, "little") + b"{}", "safetensors"),
        (b"PK\x03\x04" + bytes(100), "PyTorch"),
        (b"\x08\x07", "no ONNX graph"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_not_a_model(content, word, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)

    assert_nothing_lost(tmp_path, tmp_path / "model.onnx", 2, word)


def test_a_missing_file_and_a_folder(tmp_path):
    assert_nothing_lost(tmp_path, tmp_path / "absent.onnx", 2, "absent.onnx", "No such file")
    (tmp_path / "empty").mkdir()
    assert_nothing_lost(tmp_path, tmp_path / "empty", 2, "is a folder with no decoder")


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda data: data.unlink(), "missing"),
        (lambda data: os.truncate(data, 5000), "truncated"),
        (lambda data: data.write_bytes(LFS_POINTER), "git lfs pull"),
    ],
)
def test_a_bad_data_file(damage, word, tmp_path):
    source = save_external(onnx.load(LLAMA.model), tmp_path / "model.onnx")
    damage(tmp_path / "weights.bin")

    assert_nothing_lost(tmp_path, source, 2, "weights.bin", word)


@pytest.mark.parametrize("good_reads", [0, 1])
def test_a_data_file_that_cannot_be_read(good_reads, tmp_path, monkeypatch, out):
    """A file's mode would not stop a test that runs as root."""
    source, plain_open, reads = save_external(onnx.load(LLAMA.model), tmp_path / "model.onnx"), Path.open, count()

    def guarded(path, *arguments, **options):
        if path.name == "weights.bin" and next(reads) >= good_reads:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return plain_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", guarded)
    with pytest.raises(onnx_cachefix.UsageError, match=r"Cannot read '.*weights\.bin': Permission denied"):
        onnx_cachefix.fix(source, out)


@pytest.mark.parametrize("route", ["../weights.bin", "absolute", "link.bin", "up/weights.bin"])
def test_data_outside_the_folder_is_never_read(route, tmp_path):
    # The data is all there, so only the check on its location can refuse it.
    model = onnx.load(save_external(onnx.load(LLAMA.model), tmp_path / "all.onnx"), load_external_data=False)
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "link.bin").symlink_to("../weights.bin")
    (tmp_path / "in" / "up").symlink_to("..")
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(tmp_path / "weights.bin") if route == "absolute" else route
    (tmp_path / "in" / "model.onnx").write_bytes(model.SerializeToString())

    assert_nothing_lost(tmp_path, tmp_path / "in" / "model.onnx", 2, "leads out of its folder")


def declares_more(model):
    max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data)).dims[0] = 2**40


def cycle(model):
    model.graph.node[1].input[0] = model.graph.output[0].name


def future_opset(model):
    model.opset_import[0].version = 99


def unknown_operator(model):
    model.graph.node[5].op_type = "Frobnicate"


def call_tree(width, depth):
    def change(model):
        for level in range(depth):
            inner = {"op_type": f"F{level + 1}", "domain": "local"} if level + 1 < depth else {"op_type": "Neg"}
            body = [helper.make_node(inputs=[f"x{n}"], outputs=[f"x{n + 1}"], **inner) for n in range(width)]
            model.functions.append(helper.make_function("local", f"F{level}", ["x0"], [f"x{width}"], body, []))
        model.graph.node.append(helper.make_node("F0", ["input_ids"], ["unused"], domain="local"))

    return change


def enormous_tensor(model):
    model.graph.initializer.append(numpy_helper.from_array(np.array([2**20, 2**20]), "size"))
    model.graph.node.append(helper.make_node("ConstantOfShape", ["size"], ["enormous"]))
    model.graph.output.append(helper.make_tensor_value_info("enormous", TensorProto.FLOAT, None))


@pytest.mark.parametrize(
    ("damage", "status", "word"),
    [
        (declares_more, 2, "not what it holds"),
        (cycle, 2, "cycle"),
        (future_opset, 2, "opset 99"),
        (unknown_operator, 2, "Frobnicate"),
        (call_tree(1, 40), 2, "more than 24 deep"),
        (call_tree(10, 12), 2, "more than 1,000,000 nodes"),
        (enormous_tensor, 4, "past the limit"),
    ],
)
def test_a_bad_graph(damage, status, word, tmp_path):
    model = onnx.load(LLAMA.model)
    damage(model)

    assert_nothing_lost(tmp_path, save(model, tmp_path / "model.onnx"), status, word)


def test_an_external_tensor_that_declares_more_than_it_holds(tmp_path):
    source = save_external(onnx.load(LLAMA.model), tmp_path / "model.onnx")
    model = onnx.load(source, load_external_data=False)
    next(tensor for tensor in model.graph.initializer if tensor.external_data).dims[0] += 1
    source.write_bytes(model.SerializeToString())

    assert_nothing_lost(tmp_path, source, 2, "more than it holds")


@pytest.mark.parametrize(
    ("name", "status", "word"),
    [
        ("invalid-export", 2, "onnxscript 0.5.6"),
        ("encoder", 3, "no frozen KV cache"),
    ],
)
def test_real_files_to_refuse(name, status, word, tmp_path):
    assert_nothing_lost(tmp_path, FIXTURES / "refused" / name / "model.onnx", status, word)


@pytest.mark.parametrize(("producer", "word"), [("onnxruntime-genai", "fp32 on cuda"), ("other", "left a node out")])
def test_a_missing_node_is_blamed_on_the_files_own_producer(producer, word, tmp_path):
    model = onnx.load(LLAMA.model)
    model.producer_name, model.graph.node[-1].input[0] = producer, "lost"

    assert_nothing_lost(tmp_path, save(model, tmp_path / "model.onnx"), 2, word)


@pytest.mark.parametrize(("keep_metadata", "status", "word"), [(True, 3, "inputs already"), (False, 4, "length")])
def test_the_tools_own_output(keep_metadata, status, word, tmp_path):
    onnx_cachefix.fix(LLAMA.model, tmp_path / "once.onnx", verify=False)
    model = onnx.load(tmp_path / "once.onnx")
    if not keep_metadata:
        del model.metadata_props[:]

    assert_nothing_lost(tmp_path, save(model, tmp_path / "once.onnx"), status, word)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("victim", ["model.onnx", "weights.data"])
def test_an_output_that_is_one_of_the_sources_files(link, victim, tmp_path):
    source = save_external(onnx.load(LLAMA.model), tmp_path / "model.onnx", location="weights.data")
    if link is None:
        outputs = {victim, victim.removesuffix(".data")}
    else:
        outputs = {"a.onnx", "b.onnx"}
        link(tmp_path / victim, tmp_path / "a.onnx")
        link(tmp_path / victim, tmp_path / "b.onnx.data")

    for name in sorted(outputs):
        assert_nothing_lost(tmp_path, source, 2, "would overwrite the source", out=tmp_path / name)


def test_an_output_that_cannot_be_a_file(tmp_path):
    (tmp_path / "file").write_text("mine")
    os.mkfifo(tmp_path / "pipe")

    assert_nothing_lost(tmp_path, LLAMA.model, 2, "is a folder", out=tmp_path)
    assert_nothing_lost(tmp_path, LLAMA.model, 2, "not a plain file", out=tmp_path / "pipe")
    assert_nothing_lost(tmp_path, LLAMA.model, 2, "Cannot write", out=tmp_path / "file" / "fixed.onnx")
