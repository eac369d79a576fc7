"""Exports that take their buffers as inputs, or cross-attention's keys and values."""

import numpy as np
import onnx
import pasts
import pytest
from contract import Export, assert_equals_pytorch, exports
from onnx import helper, numpy_helper
from support import FUSED, dimensions, save, write_configuration
from synthetic import Graph

import onnx_cachefix
from onnx_cachefix import Decoder, UnfixableError

thorough = pytest.mark.thorough
STATIC, MOBIUS, SCATTERED, BART, SHERPA = (
    Export("given", name)
    for name in ("hf-static", "mobius-static", "scattered-buffers", "optimum-bart-with-past", "whisper-sherpa")
)
WITH_CONTEXTS = [BART, SHERPA]


def shapes(path):
    return {each.name: dimensions(each) for each in onnx.load(path).graph.input}


def context_of(export, rows):
    arrays, axis = export.arrays(), export.facts.get("context_row_axis", 0)
    return {name: arrays[name].take(rows, axis) for name, role in export.roles.items() if role == "context"}


@pytest.mark.parametrize(
    "export",
    [pytest.param(each, marks=() if each in (MOBIUS, BART) else thorough) for each in exports("given")],
    ids=str,
)
def test_all_sizes_are_freed_and_the_counters_go(export, out):
    report = onnx_cachefix.fix(export.model, out, strict=True)

    assert report["verification"]["evidence"] == "source"
    caches = {f"{kind}_cache_{layer}" for kind in ("key", "value") for layer in range(2)}
    assert shapes(out).keys() - {"cache_position"} == {*export.roles, *caches}
    assert_equals_pytorch(out, export, length=40, padding=3 * ("bool_mask" in export.roles.values()))


@pytest.mark.parametrize(
    ("export", "name", "shape"),
    [
        pytest.param(BART, "past_key_values.1.encoder.key", ["batch_size", 4, "context_length", 8], marks=thorough),
        (SHERPA, "cross_keys", [2, "batch_size", "context_length", 32]),
    ],
    ids=["by-head", "stacked"],
)
def test_decoder_runs_given_keys_and_values_in_their_own_layout(export, name, shape, out):
    onnx_cachefix.fix(export.model, out, verify=False)
    arrays = export.arrays()

    decoder = Decoder(out, batch_size=3, context=context_of(export, range(3)))
    logits = decoder.feed(arrays["tokens"][:, :20], all_logits=True)

    assert shapes(out)[name] == shape
    np.testing.assert_allclose(logits, arrays["logits"][:, :20], rtol=0, atol=export.tolerance())


@thorough
@pytest.mark.parametrize("export", WITH_CONTEXTS, ids=str)
@pytest.mark.parametrize("options", [{}, {"split_context": True}], ids=["plain", "split"])
@pytest.mark.parametrize("target", ["onnx", FUSED])
def test_given_keys_and_values_are_fixed_again(export, options, target, out):
    first = out.with_name("first.onnx")
    onnx_cachefix.fix(export.model, first, reference=export.reference, target=target, **options)

    onnx_cachefix.fix(first, out, reference=export.reference, cache_length=40, strict=True)

    assert_equals_pytorch(first, export, length=40)
    assert_equals_pytorch(out, export, length=40)


@thorough
def test_keys_are_not_transposed_there_and_back(out):
    """Copying all layers' keys for each token would cost more than attending to them."""
    onnx_cachefix.fix(SHERPA.model, out, verify=False)

    readers = {node.op_type for node in onnx.load(out).graph.node if "cross_keys" in node.input}
    assert readers <= {"Gather", "Shape"}


@thorough
@pytest.mark.parametrize("target", ["genai", "optimum", "transformers-js"])
def test_a_runtime_that_makes_the_keys_itself_refuses_them(target, tmp_path):
    with pytest.raises(UnfixableError, match=rf"{target}.*past_key_values\.0\.encoder\.key"):
        onnx_cachefix.fix(BART.model, tmp_path / "out", target=target, config=write_configuration(tmp_path))


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def test_a_counter_that_skips_is_refused(out):
    model = onnx.load(STATIC.model)
    model.graph.initializer.append(numpy_helper.from_array(np.array(2), "two"))
    counter = "cache.layers.0.cumulative_length"
    node = next(node for node in model.graph.node if f"output.{counter}" in node.output)
    node.CopyFrom(helper.make_node("Add", [f"input.{counter}", "two"], [f"output.{counter}"]))

    with pytest.raises(UnfixableError, match="raised by something else"):
        onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=False)


@thorough
def test_a_copied_part_that_is_written_elsewhere_is_refused(out):
    model = onnx.load(Export("given", "copied-back").model)
    index, write = next(each for each in enumerate(model.graph.node) if each[1].op_type == "ScatterND")
    model.graph.node.insert(index, helper.make_node("Mul", [write.input[1], "without_slot"], ["first_slot"]))
    model.graph.initializer.append(numpy_helper.from_array(np.array([1, 0, 1]), "without_slot"))
    write.input[1] = "first_slot"

    with pytest.raises(UnfixableError, match="copied back with other changes"):
        onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=False)


def test_attention_of_another_runtime_is_named(out):
    model = onnx.load(MOBIUS.model)
    for node in model.graph.node:
        if node.op_type == "TensorScatter":
            node.CopyFrom(helper.make_node("Identity", node.input[1:2], node.output))
        elif node.op_type == "Attention":
            node.CopyFrom(helper.make_node("OwnAttention", node.input[:3], node.output, domain="elsewhere"))
    model.opset_import.append(helper.make_opsetid("elsewhere", 1))
    del model.graph.output[1:], model.graph.input[2:], model.graph.value_info[:]

    with pytest.raises(UnfixableError, match=r"elsewhere\.OwnAttention"):
        onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=False)


@thorough
@pytest.mark.parametrize(
    "options",
    [{"dtype": "float16"}, {"quantize": "int8"}, {"batch_size": 2, "sequence_length": 1, "cache_length": 16}],
    ids=lambda options: next(iter(options)),
)
def test_stacked_keys_and_values_with_other_flags(options, out):
    assert onnx_cachefix.fix(SHERPA.model, out, **options)["verification"]["evidence"] == "source"


def test_a_buffer_that_fades_after_its_write_is_refused(out):
    model = onnx.load(SCATTERED.model)
    model.graph.node.extend(
        [constant("half", np.array(0.5, np.float32)), helper.make_node("Mul", ["present_key_0", "half"], ["faded"])]
    )
    next(each for each in model.graph.output if each.name == "present_key_0").name = "faded"

    with pytest.raises(UnfixableError, match="changes a buffer after its write"):
        onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=False)


def test_a_buffer_whose_later_slots_come_back_elsewhere_is_refused(out):
    model = onnx.load(SCATTERED.model)
    present = next(each for each in model.graph.output if each.name == "present_key_0")
    g = Graph("evict")
    bounds = ((0, 6), (7, 2**40), (6, 7))
    present.name = g.Concat(*(g.Slice(present.name, [start], [end], [2]) for start, end in bounds), axis=2)
    pasts.append(model, g)

    with pytest.raises(UnfixableError, match="takes a buffer apart"):
        onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=False)


@thorough
def test_a_free_length_that_is_computed_with_is_refused(out):
    model = onnx.load(STATIC.model)
    model.graph.node.extend(
        [
            helper.make_node("Shape", ["input.cache.layers.0.keys"], ["slots"], start=2, end=3),
            helper.make_node("Cast", ["slots"], ["divisor"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Div", ["logits", "divisor"], ["scaled"]),
        ]
    )
    model.graph.output[0].name = "scaled"

    with pytest.raises(UnfixableError, match="computes with the length of the buffers"):
        onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=False)
