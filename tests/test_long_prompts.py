"""The fixed file is compared with the untouched source on a long prompt, with left padding and shifted positions."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
import synthetic
import texts
from onnx import numpy_helper
from support import LLAMA, save
from synthetic import Graph, Spec
from texts import TABLE, Form

import onnx_cachefix
from onnx_cachefix import VerificationError
from onnx_cachefix.frontends.whole import witnesses
from onnx_cachefix.run import ram
from onnx_cachefix.step.stepper import Stepper
from onnx_cachefix.verification import prompt
from onnx_cachefix.verification.summary import summarise

SPEC = Spec(layers=1)
PLACED = Form(positions="input", padding_mask=True)


def fix(out, spec=SPEC, form=PLACED, **options):
    return onnx_cachefix.fix(save(texts.build(spec, form), out.with_name("model.onnx")), out, **options)


def verify_against(model, out):
    """A file that was made from another model stands for one whose analysis went wrong."""
    return onnx_cachefix.verify(save(model, out.with_name("other.onnx")), out)


def misread(model, name, change):
    """Makes the model read `change(g, name)` in place of that input."""
    g = Graph("misread")
    changed = change(g, name)
    for node in model.graph.node:
        node.input[:] = [changed if each == name else each for each in node.input]
    return g.insert(model, model.graph.node[0])


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["whole", "growing", "merged"])
def test_says_how_far_it_went(form, out):
    report = fix(out, form=replace(PLACED, name=form))

    assert report["verification"]["prompt"] == {"tokens": 400, "left_padding": True, "shifted_positions": True}
    summary = summarise(report, "")
    assert "a prompt of 400 tokens, also with left padding and shifted positions" in summary
    assert "was run up to position 399" in summary


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "window", "options"),
    [
        (Form(), 700, {}),
        (Form("growing"), 300, {}),
        (Form(last="slice"), 300, {}),
        (Form(), 300, {"batch_size": 2, "sequence_length": 16}),
        (Form(), 300, {"last_token_logits": True}),
    ],
)
def test_catches_a_window_that_the_file_lacks(form, window, options, out):
    fix(out, form=form, verify=False, **options)

    with pytest.raises(VerificationError, match=r"is off by .*\(prompt of \d+ tokens;"):
        verify_against(texts.build(replace(SPEC, window=window), form), out)


def sees_first_slot(g, mask):
    return g.Max(mask, g.Cast(g.Equal(g.Range(0, texts.count_of(g, mask), 1), 0), to=texts.INT64))


def ignores_far_shifts(g, positions):
    return g.Max(positions, g.Sub("cache_position", 3))


@pytest.mark.parametrize(("name", "fault"), [("mask", sees_first_slot), ("positions", ignores_far_shifts)])
def test_catches_what_only_a_padded_and_shifted_row_shows(name, fault, out):
    fix(out, verify=False)
    save(misread(onnx.load(out), name, fault), out)

    with pytest.raises(VerificationError, match="with left padding and shifted positions"):
        onnx_cachefix.verify(out.with_name("model.onnx"), out)


def test_a_large_vocabulary_is_compared_at_some_tokens(out, monkeypatch):
    monkeypatch.setattr(prompt, "KEPT_BYTES", 10 * 4 * synthetic.VOCABULARY)
    fix(out)

    with pytest.raises(VerificationError, match="prompt of 400 tokens"):
        verify_against(texts.build(replace(SPEC, window=300), PLACED), out)


@pytest.mark.parametrize(
    ("form", "options", "tokens"),
    [
        (Form(positions="table", padding_mask=True), {}, TABLE),
        (Form(mask="stored", padding_mask=True), {}, TABLE),
        (PLACED, {"cache_length": 100}, 100),
        (PLACED, {"sequence_length": 7, "batch_size": 1}, 399),
    ],
)
def test_the_prompt_ends_where_the_source_or_the_file_does(form, options, tokens, out):
    found = fix(out, form=form, **options)["verification"]["prompt"]

    assert (found["tokens"], found["left_padding"]) == (tokens, True)


def test_the_prompt_is_shorter_where_memory_is(out, monkeypatch):
    monkeypatch.setattr(ram, "RUNTIME_BYTES", 0)
    monkeypatch.setattr(ram, "available_bytes", lambda: 2 << 20)

    assert 64 < fix(out)["verification"]["prompt"]["tokens"] < 200


def test_a_source_of_one_great_length_is_run_once(out, monkeypatch):
    lengths, parts = Counter(), Stepper.parts

    def counting(stepper, samples, *rollouts):
        listed = [each._replace(calls=list(each.calls)) for each in rollouts]
        lengths.update(len(call) for each in listed for call in each.calls)
        return parts(stepper, samples, *listed)

    monkeypatch.setattr(Stepper, "parts", counting)
    monkeypatch.setattr(witnesses, "CHEAP_TOKENS", 100)

    assert fix(out, form=Form(length=120))["verification"]["prompt"]["tokens"] == 120
    assert lengths[120] == 1


def test_a_row_that_the_source_turns_into_nan_is_not_claimed(out):
    model = texts.build(Spec(layers=2), PLACED)
    for tensor in model.graph.initializer:
        if (value := numpy_helper.to_array(tensor)).size == 1 and value.dtype.kind == "f" and value.min() < -1000:
            tensor.CopyFrom(numpy_helper.from_array(np.full_like(value, -np.inf), tensor.name))

    found = onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out)["verification"]["prompt"]

    assert found == {"tokens": 400, "left_padding": False, "shifted_positions": False}


def test_padding_that_a_convolution_reads_is_not_compared(out):
    def convolve(g, x, spec):
        kernel = np.random.default_rng(0).standard_normal((spec.width, 1, 3))
        return g.Transpose(
            g.Conv(g.Transpose(x, perm=[0, 2, 1]), kernel, group=spec.width, pads=[2, 0]), perm=[0, 2, 1]
        )

    found = fix(out, replace(SPEC, effects=(synthetic.Effect("x", convolve, None),)))["verification"]["prompt"]

    assert (found["tokens"], found["left_padding"]) == (400, False)


def test_a_file_of_ours_is_given_a_prompt_too(out):
    onnx_cachefix.fix(LLAMA.model, first := out.with_name("first.onnx"), verify=False)

    assert onnx_cachefix.fix(first, out, last_token_logits=True)["verification"]["prompt"]["tokens"] == 400


def test_a_frozen_export_is_given_a_prompt_that_fills_its_cache(out):
    source = save(synthetic.build(Spec(layers=1, length=90, symbolic=True)), out.with_name("model.onnx"))

    assert onnx_cachefix.fix(source, out)["verification"]["prompt"]["tokens"] == 90


def test_an_export_of_single_tokens_claims_only_what_was_stepped(out):
    source = save(synthetic.build(Spec(layers=1, length=90, signature=True)), out.with_name("model.onnx"))

    report = onnx_cachefix.fix(source, out)

    assert report["verification"]["prompt"] is None
    assert "at positions 0-63, 89, skipping those between" in summarise(report, "")
