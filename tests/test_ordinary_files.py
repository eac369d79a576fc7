"""The many forms in which the same export reaches users."""

import json
import os
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import (
    COMMAND,
    LLAMA,
    Case,
    assert_matches,
    dimensions,
    open_session,
    run,
    save,
    save_external,
    snapshot,
)

from onnx_cachefix import UsageError, fix
from onnx_cachefix.graph import write


def assert_fixes(source, out, case=LLAMA, **options):
    result = run(source, "-o", out, "--strict", **options)
    assert result.returncode == 0, result.stderr
    assert_matches(options.get("cwd", out.parent) / out, case)


def test_awkward_paths_and_a_new_folder(tmp_path):
    source = save_external(onnx.load(LLAMA.model), tmp_path / "мои модели" / "模型 1.ONNX", location="вес 1.bin")
    out = tmp_path / "not yet" / "there" / "fixé [1].ONNX"

    assert run(source, "-o", out).returncode == 0

    shutil.rmtree(source.parent)
    assert sorted(path.name for path in out.parent.iterdir()) == ["fixé [1].ONNX", "fixé [1].ONNX.data"]
    assert_matches(out)


@pytest.mark.thorough
def test_bare_names(tmp_path):
    save_external(onnx.load(LLAMA.model), tmp_path / "model.onnx")

    assert run("model.onnx", "-o", "fixed.onnx", cwd=tmp_path).returncode == 0
    assert run("verify", "model.onnx", "fixed.onnx", cwd=tmp_path).returncode == 0
    assert_matches(tmp_path / "fixed.onnx")


def move_behind_link(path, place):
    place.parent.mkdir(parents=True, exist_ok=True)
    path.rename(place)
    path.symlink_to(os.path.relpath(place, path.parent))


def hugging_face_cache(cache, shared):
    """The files that `shared` names go on from their repository's blobs to the store that repositories share."""
    repository = cache / "models--someone--tiny"
    source = save_external(onnx.load(LLAMA.model), repository / "snapshots" / "abc" / "onnx" / "model.onnx")
    for name, digest in (("model.onnx", "a" * 64), ("weights.bin", "b" * 64)):
        move_behind_link(source.with_name(name), repository / "blobs" / digest)
        if name in shared:
            move_behind_link(repository / "blobs" / digest, cache / "blobs" / digest[:2] / digest)
    return source


@pytest.mark.parametrize("shared", [[], ["weights.bin"], ["model.onnx"], ["model.onnx", "weights.bin"]])
def test_a_hugging_face_cache(shared, tmp_path, out):
    fix(hugging_face_cache(tmp_path / "hub", shared), out, verify=False)

    assert_matches(out)


@pytest.mark.parametrize(
    "place", ["hub/token", "hub/blobs/bb/notes", f"hub/models--other/blobs/{'b' * 64}", f"other/blobs/bb/{'b' * 64}"]
)
def test_a_link_that_leaves_the_cache(place, tmp_path, out):
    source = hugging_face_cache(tmp_path / "hub", ["model.onnx", "weights.bin"])
    move_behind_link(source.with_name("weights.bin").resolve(), tmp_path / place)

    with pytest.raises(UsageError, match="leads out of its folder"):
        fix(source, out)


def test_hard_linked_data(tmp_path, out):
    source = save_external(onnx.load(LLAMA.model), tmp_path / "in" / "model.onnx")
    os.link(source.with_name("weights.bin"), tmp_path / "backup.bin")

    assert_fixes(source, out)


def test_one_data_file_for_each_tensor(tmp_path, out):
    source = save_external(
        onnx.load(LLAMA.model), tmp_path / "in" / "model.onnx", all_tensors_to_one_file=False, size_threshold=0
    )

    assert_fixes(source, out)


def initializers_as_inputs(model):
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )


def constant_nodes(model):
    for tensor in model.graph.initializer:
        model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
    del model.graph.initializer[:]


def local_functions(model):
    """The whole graph is one call of a function that calls another."""
    graph, imports = model.graph, [*model.opset_import, helper.make_opsetid("local", 1)]
    inputs, outputs = [value.name for value in (*graph.input, *graph.initializer)], [graph.output[0].name]
    for name in ("Inner", "Outer"):
        model.functions.append(helper.make_function("local", name, inputs, outputs, list(graph.node), imports))
        del graph.node[:]
        graph.node.append(helper.make_node(name, inputs, outputs, domain="local"))
    model.opset_import.append(imports[-1])
    del graph.value_info[:]


def no_value_info(model):
    del model.graph.value_info[:]


def unsorted_nodes(model):
    model.graph.node.reverse()


def other_names_and_int32(model):
    for value, name in zip(model.graph.input, ("tokens", "at"), strict=True):
        model.graph.node.insert(0, helper.make_node("Cast", [name], [value.name], to=TensorProto.INT64))
        value.name, value.type.tensor_type.elem_type = name, TensorProto.INT32


@pytest.mark.thorough
@pytest.mark.parametrize(
    "change",
    [initializers_as_inputs, constant_nodes, local_functions, no_value_info, unsorted_nodes, other_names_and_int32],
)
def test_another_spelling(change, out):
    model = onnx.load(LLAMA.model)
    change(model)

    assert_fixes(save(model, out.with_name("model.onnx")), out)


def test_constant_nodes_with_external_data(out):
    model = onnx.load(LLAMA.model)
    constant_nodes(model)

    assert_fixes(save_external(model, out.with_name("model.onnx"), convert_attribute=True), out)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["tf5.27-llama", "tf4.52-llama-batch2", "tf5.27-llama-seq4", "hand-moe-dense-b2s3"])
def test_inputs_relabelled_as_symbolic_while_the_inside_stayed_baked(name, out):
    model = onnx.load(Case(name).model)
    no_value_info(model)
    for value, labels in zip((*model.graph.input, *model.graph.output), ("BS", "S", "BS"), strict=True):
        for dim, label in zip(value.type.tensor_type.shape.dim, labels, strict=False):
            dim.dim_param = label

    assert_fixes(save(model, out.with_name("model.onnx")), out, Case(name))


def test_extra_outputs_keep_their_place(out):
    model = onnx.load(LLAMA.model)
    hidden = model.graph.node[-1].input[0]
    model.graph.node.append(helper.make_node("ArgMax", [model.graph.output[0].name], ["next"], axis=2, keepdims=0))
    model.graph.output.append(helper.make_tensor_value_info(hidden, TensorProto.FLOAT, [1, 1, 32]))
    model.graph.output.append(helper.make_tensor_value_info("next", TensorProto.INT64, [1, 1]))

    assert_fixes(save(model, out.with_name("model.onnx")), out)

    outputs = onnx.load(out).graph.output
    assert [value.name for value in outputs[1:4]] == [hidden, "next", "present_key_cache_0"]
    assert [dimensions(value) for value in outputs[1:3]] == [
        ["batch_size", "sequence_length", 32],
        ["batch_size", "sequence_length"],
    ]
    feeds = {f"{kind}_cache_{n}": np.zeros((2, 2, 4, 16), "f") for n in range(2) for kind in ("key", "value")}
    logits, _, best, *_ = open_session(out).run(
        None, {"input_ids": [[1, 2, 3]] * 2, "cache_position": [0, 1, 2], **feeds}
    )
    np.testing.assert_array_equal(best, logits.argmax(-1))


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_the_same_bytes_under_any_hash_seed(target, tmp_path):
    source = save_external(onnx.load(Case("tf4.52-gemma3-hybrid").model), tmp_path / "model.onnx")
    for seed in "12":
        run(
            source,
            "-o",
            tmp_path / seed / "fixed.onnx",
            "--target",
            target,
            "--no-verify",
            env={"PYTHONHASHSEED": seed},
        )

    assert snapshot(tmp_path / "1") == snapshot(tmp_path / "2") != {}


@pytest.mark.thorough
def test_runs_at_once_into_one_folder(tmp_path):
    cases = {"a.onnx": LLAMA, "b.onnx": Case("hand-alibi")}
    sources = {
        name: save_external(onnx.load(case.model), tmp_path / name / "model.onnx") for name, case in cases.items()
    }
    (tmp_path / "out").mkdir()

    runs = [
        subprocess.Popen([COMMAND, sources[name], "-o", tmp_path / "out" / name, "-q", "--assume-complete"])
        for name in (*cases, "a.onnx")
    ]

    assert [each.wait() for each in runs] == [0, 0, 0]
    assert sorted(snapshot(tmp_path / "out")) == ["a.onnx", "a.onnx.data", "b.onnx", "b.onnx.data"]
    for name, case in cases.items():
        assert_matches(tmp_path / "out" / name, case)


def test_weights_go_outside_only_when_they_must(out, monkeypatch):
    fix(LLAMA.model, out, verify=False)
    assert list(out.parent.iterdir()) == [out]

    monkeypatch.setattr(write, "MAX_INLINE_BYTES", 10_000)
    fix(LLAMA.model, out)
    assert out.with_name("fixed.onnx.data").stat().st_size > out.stat().st_size


def test_only_a_browsers_weights_go_into_chunks(tmp_path, config, monkeypatch):
    source, folder = save_external(onnx.load(LLAMA.model), tmp_path / "model.onnx"), tmp_path / "folder"
    monkeypatch.setattr(write, "CHUNK_BYTES", 13_000)

    assert fix(source, folder, target="transformers-js", config=config)["verified"]

    sizes = {path.name: path.stat().st_size for path in (folder / "onnx").glob("*_data*")}
    count = json.loads((folder / "config.json").read_text())["transformers.js_config"]["use_external_data_format"]
    assert sizes.keys() == {"model.onnx_data", *(f"model.onnx_data_{index}" for index in range(1, count))}
    assert count > 3 and max(sizes.values()) <= 13_000

    monkeypatch.setattr(write, "CHUNK_BYTES", 12_000)
    warnings = fix(source, folder, target="transformers-js", config=config, verify=False)["warnings"]
    assert any("too large for a browser" in warning for warning in warnings)
    fix(source, tmp_path / "other", target="optimum", config=config, verify=False)
    assert [path.name for path in (tmp_path / "other").glob("*data*")] == ["model.onnx.data"]
