"""Random decoders against numpy, and random damage against the promise of a clean end."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import synthetic
from hypothesis import given, settings
from hypothesis import strategies as st
from support import HAS_BATCHED_CHUNKS, Case, assert_follows, save
from synthetic import Spec

import onnx_cachefix

SMALL = st.sampled_from([1, 2, 4])  # so that sizes collide
VICTIMS = [Case(name).model for name in ("hand-where", "hand-stacked", "hand-moe", "tf4.52-gemma3-hybrid")]


@st.composite
def specs(draw):
    write = draw(st.sampled_from(["rows", "elements", "where", "shift"]))
    length = draw(st.sampled_from([4, 8, 16]))
    tokens = 1 if write in ("where", "shift") else draw(st.sampled_from([1, 2, 4] if length > 4 else [1, 2]))
    span = draw(st.none() | st.integers(2, length if write == "shift" else 2 * length))
    chunked = write != "shift" and (span or 0) > tokens and draw(st.booleans())
    return Spec(
        batch=draw(SMALL),
        tokens=tokens,
        length=length,
        kv_heads=draw(SMALL),
        groups=draw(SMALL),
        dim=draw(st.sampled_from([4, 8, 16])),
        width=draw(st.sampled_from([4, 8, 16])),
        layers=draw(st.integers(1, 3)),
        layout="".join(draw(st.permutations("BHLD"))),
        write=write,
        window=span or length if write == "shift" else None if chunked else span,
        chunk=span if chunked else None,
        softcap=draw(st.sampled_from([None, 2.0, 50.0])),
        alibi=draw(st.booleans()),
        scale=draw(st.sampled_from([0.125, 0.3, 1.0])),
        seed=draw(st.integers(0, 9)),
    )


@pytest.mark.thorough
@settings(max_examples=25)
@given(specs(), st.sampled_from(["onnx", "onnxruntime"] if HAS_BATCHED_CHUNKS else ["onnx"]))
def test_a_random_decoder_matches_numpy(spec, target):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "fixed.onnx"
        onnx_cachefix.fix(
            save(synthetic.build(spec), out.with_name("model.onnx")),
            out,
            strict=True,
            target=target,
            assume_complete=True,
        )

        assert_follows(out, *synthetic.reference(spec, 2 * spec.length + 5))


def assert_ends_cleanly(content):
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder) / "model.onnx", Path(folder) / "fixed.onnx"
        source.write_bytes(content)
        verified = False
        with contextlib.suppress(onnx_cachefix.CacheFixError):
            verified = onnx_cachefix.fix(source, out, assume_complete=True)["verified"]

        assert sorted(Path(folder).iterdir()) == ([out, source] if verified else [source])


@pytest.mark.thorough
@settings(max_examples=40)
@given(st.sampled_from(VICTIMS), st.integers(0, 2**32))
def test_damaged_bytes_end_cleanly(path, seed):
    model, rng = onnx.load(path), np.random.default_rng(seed)
    for node in model.graph.node:
        del node.metadata_props[:]
    content = bytearray(model.SerializeToString())
    structure = sum(node.ByteSize() for node in model.graph.node)
    for _ in range(rng.integers(1, 4)):
        content[rng.integers(structure if rng.random() < 0.7 else len(content))] = rng.integers(256)
    assert_ends_cleanly(content)


@pytest.mark.thorough
@settings(max_examples=70)
@given(st.sampled_from(VICTIMS), st.integers(0, 2**32))
def test_a_damaged_graph_ends_cleanly(path, seed):
    model, rng = onnx.load(path), np.random.default_rng(seed)
    graph = model.graph

    def pick(items):
        return items[rng.integers(len(items))]

    node, other, kind = pick(graph.node), pick(graph.node), rng.integers(7)
    numbers = [tensor for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT64]
    if kind == 0:
        node.op_type = other.op_type
    elif kind == 1:
        node.input[rng.integers(len(node.input))] = pick([*other.input, *other.output, ""])
    elif kind == 2:
        del node.input[-1]
    elif kind == 3:
        for attribute in pick([node for node in graph.node if node.attribute]).attribute:
            attribute.ints.reverse()
            attribute.i += int(attribute.type == attribute.INT) * int(rng.integers(-3, 4))
    elif kind == 4:
        tensor = pick(numbers)
        values = onnx.numpy_helper.to_array(tensor).copy()
        values.flat[rng.integers(values.size)] = pick([0, -1, -7, 3, 40, 2**20, 2**40])
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    elif kind == 5:
        pick(graph.initializer).dims.reverse()
    else:
        pick(pick([*graph.input, *graph.output]).type.tensor_type.shape.dim).dim_value = pick([0, -1, 2, 2**20, 2**40])
    assert_ends_cleanly(model.SerializeToString())
