"""Each kind of past becomes a buffer that equals the cache-free pass, or is refused by the analysis alone."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pasts
import pytest
import texts
from contract import assert_equals_pytorch, exports
from pasts import END, WITH_POSITIONS, declare, growing
from support import needs_batched_chunks, open_session
from synthetic import Effect, Graph, Spec
from test_forms import KERNEL, assert_equals_whole_run, delayed, fix, on_x
from texts import INT64, Form, count_of

import onnx_cachefix
from onnx_cachefix import UnfixableError

SPEC, TWO_LAYERS = Spec(layers=1), Spec()
MASKED = replace(WITH_POSITIONS, padding_mask=True)
SLOTS = 24
thorough = pytest.mark.thorough
# The source's own steps are a second check of the same file.
checks = pytest.mark.parametrize("verify", [False, pytest.param(True, marks=thorough)], ids=["derived", "witnessed"])


def assert_is_freed(model, spec, out, *, verify=False, **run):
    report = fix(out, model=model, verify=verify)

    assert report["form"] == "growing"
    assert not verify or report["verification"]["evidence"] == "source"
    assert_equals_whole_run(out, spec, **run)
    return report


def assert_is_refused(model, words, out):
    with pytest.raises(UnfixableError, match=words):
        fix(out, model=model, verify=False, strict=False)
    assert not out.exists()


LAYOUTS = {
    "tokens first": lambda model: pasts.reordered(model, [2, 0, 1, 3]),
    "tokens last": lambda model: pasts.reordered(model, [0, 1, 3, 2]),
    "stacked": lambda model: pasts.stacked(model, 0),
    "stacked after the rows, and split": lambda model: pasts.stacked(model, 1, split=True),
    "stacked last, with the tokens first": lambda model: pasts.stacked(pasts.reordered(model, [2, 0, 1, 3]), 4),
    "tokens first, for one row": lambda model: pasts.pinned(pasts.reordered(model, [2, 0, 1, 3]), rows=1),
    "kept by the caller": pasts.kept_by_caller,
    "kept by the caller, stacked": lambda model: pasts.stacked(pasts.kept_by_caller(model), 0),
}


@checks
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_past_of_any_layout_is_freed(name, verify, out):
    assert_is_freed(LAYOUTS[name](growing(SPEC)), SPEC, out, verify=verify)


@thorough
@pytest.mark.parametrize("order", list(permutations(range(4))), ids=str)
def test_the_axes_may_have_any_order(order, out):
    assert_is_freed(pasts.reordered(growing(SPEC), order), SPEC, out)


@checks
@pytest.mark.parametrize(("kept", "masked", "window"), [(9, None, 10), (9, 4, 4)])
def test_a_trimmed_past_is_a_window(kept, masked, window, verify, out):
    """The source's mask may be narrower than its past."""
    spec = replace(SPEC, window=masked, alibi=True)
    model = pasts.trimmed(growing(spec), kept)
    if masked is None:  # a prompt would see more than its tokens do one by one
        pasts.pinned(model, tokens=1)

    report = assert_is_freed(model, replace(spec, window=window), out, verify=verify)

    assert report["layers"][0]["window"] == window


def test_a_trimmed_past_is_refused_where_a_prompt_sees_further(out):
    assert_is_refused(pasts.trimmed(growing(SPEC), 9), "otherwise than the same token after a past", out)


@pytest.mark.parametrize(
    ("spec", "form"), [(SPEC, Form("growing")), (replace(SPEC, chunk=4), WITH_POSITIONS)], ids=["angles", "chunks"]
)
def test_the_length_of_a_trimmed_past_is_no_position(spec, form, out):
    model = pasts.trimmed(growing(replace(spec, window=10), form), 9)

    assert_is_refused(model, "takes the length of a trimmed past for a position", out)


PADDED = {
    "longer": lambda model: model,
    "shifted": pasts.shifted,
    "kept by the caller": pasts.kept_by_caller,
    "stacked and shifted": lambda model: pasts.stacked(pasts.shifted(model), 0),
    "with the tokens first": lambda model: pasts.reordered(pasts.kept_by_caller(model), [2, 0, 1, 3]),
}


@checks
@pytest.mark.parametrize("name", PADDED)
def test_a_padded_past_is_freed(name, verify, out):
    model = pasts.padded(PADDED[name](growing(SPEC, MASKED)), SLOTS)

    assert_is_freed(model, SPEC, out, verify=verify, count=SLOTS, padding=3)


@pytest.mark.parametrize("spec", [replace(SPEC, chunk=5), replace(SPEC, window=5)], ids=["chunks", "window"])
def test_a_padded_past_whose_slots_differ_by_more_than_the_mask_is_refused(spec, out):
    assert_is_refused(pasts.padded(growing(spec, MASKED), SLOTS), "apart by their mask alone", out)


def with_history(length, start, padding=0):
    def graph(g, x, spec):
        joined = g.Concat("history", g.Transpose(x, perm=[0, 2, 1]), axis=2)
        g.Slice(joined, [start], [END], [2], name="next_history")
        result = g.Conv(joined, KERNEL, group=spec.width, pads=[padding, 0])
        return g.Transpose(g.Slice(result, g.Neg(g.Shape(x, start=1, end=2)), [END], [2]), perm=[0, 2, 1])

    effect = Effect("x", graph, lambda x: sum(delayed(x, 2 - tap) * KERNEL[:, 0, tap] for tap in range(3)))
    spec = replace(SPEC, effects=(effect,))
    return declare(growing(spec), "history", ["rows", spec.width, length], "next_history"), spec


def with_recurrence(**sizes):
    def graph(g, x):
        state = g.Add(g.Mul("state", 0.5), g.ReduceSum(g.Reshape(x, [0, 0, 4, 4]), [1], keepdims=0), name="next_state")
        return g.Add(x, g.Reshape(state, [0, 1, -1]))

    spec = replace(SPEC, effects=(on_x(graph, lambda x: x + sum(delayed(x, n) * 0.5**n for n in range(x.shape[1]))),))
    model = declare(growing(spec), "state", ["rows", 4, 4], "next_state")
    return pasts.pinned(model, **sizes), spec


STATES = {
    "history": lambda: with_history(2, -2),
    "history of a symbolic length": lambda: with_history("latest", -2),
    "history with padding that no token reads": lambda: with_history(3, -3, padding=2),
    "recurrence": lambda: with_recurrence(tokens=1),
}


@checks
@pytest.mark.parametrize("name", STATES)
def test_a_state_beside_a_past_is_kept(name, verify, out):
    assert assert_is_freed(*STATES[name](), out, verify=verify)["other_states"] == 1


@pytest.mark.parametrize("make", [lambda: with_history(2, 1), with_recurrence], ids=["shift", "sum"])
def test_a_state_that_is_right_for_one_token_alone_is_refused_if_a_call_takes_several(make, out):
    assert_is_refused(make()[0], "several tokens change the state", out)


def test_a_history_that_is_shorter_than_its_convolution_is_refused(out):
    assert_is_refused(with_history(1, -1, padding=1)[0], "no past keeps it", out)


@pytest.mark.parametrize("name", ["whole", "growing"])
def test_a_counter_that_nothing_reads_goes(name, out):
    model, g = texts.build(SPEC, Form(name)), Graph("counter")
    total = g.Add("seen", count_of(g, "ids"))
    declare(pasts.append(model, g), "seen", [], total, INT64)
    fix(out, model=model, verify=False)

    assert [each.name for each in open_session(out).get_inputs()][:2] == ["ids", "cache_position"]
    assert_equals_whole_run(out, SPEC)


@pytest.mark.parametrize(
    "arrange",
    [lambda model: pasts.stacked(model, 0), lambda model: pasts.reordered(model, [2, 0, 1, 3])],
    ids=["stacked", "tokens first"],
)
def test_a_trimmed_past_may_have_any_layout(arrange, out):
    spec = replace(SPEC, window=10)

    assert_is_freed(arrange(pasts.trimmed(growing(spec), 9)), spec, out)


def latest_places(g, present):
    count = count_of(g, present, 2)
    return g.Range(g.Max(g.Sub(count, 900), 0), count, 1)


CUTS = {
    "the first": lambda g, present, _: g.Slice(present, [0], [900], [2]),
    "gathered": lambda g, present, _: g.Gather(present, latest_places(g, present), axis=2),
    "sinks and a window": lambda g, present, _: g.Concat(
        g.Slice(present, [0], [4], [2]), g.Slice(present, [-900], [END], [2]), axis=2
    ),
}


@pytest.mark.parametrize("name", CUTS)
def test_a_present_that_is_cut_otherwise_is_refused(name, out):
    assert_is_refused(pasts.with_presents(growing(SPEC), CUTS[name]), "drops tokens from", out)


def rejoined(g, present, earlier=lambda past: past, new=lambda new: new):
    """A present with a join of its own, of what the two functions make of the past and the call's tokens."""
    join = next(node for node in growing(SPEC).graph.node if present in node.output)
    return g.Concat(earlier(join.input[0]), new(join.input[1]), axis=2)


OTHER_TOKENS = {
    "rounded": lambda g, present, _: rejoined(g, present, new=g.Round),
    "whole numbers": lambda g, present, _: g.Cast(g.Cast(present, to=INT64), to=texts.FLOAT),
    "another order": lambda g, present, _: g.Gather(present, np.roll(np.arange(SPEC.dim), 1), axis=3),
    "twice": lambda g, present, new: g.Concat(present, new, axis=2),
}
LATE_CUTS = {
    "before the join": lambda g, present, _: rejoined(g, present, lambda past: g.Slice(past, [-900], [END], [2])),
    "a computed end": lambda g, present, _: g.Slice(present, [0], g.Min(g.Shape(present, start=2, end=3), 900), [2]),
    "behind a view": lambda g, present, _: g.Squeeze(g.Slice(g.Unsqueeze(present, [0]), [0], [900], [3]), [0]),
}


def first_is_quick(cases):
    return [pytest.param(name, marks=thorough if number else ()) for number, name in enumerate(cases)]


@pytest.mark.parametrize("name", first_is_quick(OTHER_TOKENS))
def test_a_present_must_hold_what_attention_reads(name, out):
    assert_is_refused(pasts.with_presents(growing(SPEC), OTHER_TOKENS[name]), "tokens that attention reads", out)


@pytest.mark.parametrize("name", first_is_quick(LATE_CUTS))
def test_a_present_that_loses_tokens_only_in_a_long_text_is_refused(name, out):
    assert_is_refused(pasts.with_presents(growing(SPEC), LATE_CUTS[name]), "may drop tokens", out)


@thorough
def test_a_present_may_be_cut_to_its_own_length(out):
    def whole(g, present, _):
        return g.Slice(rejoined(g, present), [0], g.Shape(present, start=2, end=3), [2])

    assert_is_freed(pasts.with_presents(growing(SPEC), whole), SPEC, out)


def test_a_trimmed_past_beside_a_longer_one_is_refused(out):
    assert_is_refused(pasts.trimmed(growing(TWO_LAYERS), 9, None), "not every present keeps the same", out)


@pytest.mark.parametrize(
    ("export", "verify"),
    [
        *((each, False) for each in exports("pasts") if each.name.endswith("prefill")),
        *(pytest.param(each, True, marks=thorough) for each in exports("pasts")),
    ],
    ids=str,
)
def test_an_export_equals_pytorch(export, verify, out):
    report = onnx_cachefix.fix(export.model, out, strict=True, verify=verify)

    assert report["form"] == export.facts["form"]
    assert report["roles"] == {**export.roles, "cache_position": "positions"}
    assert_equals_pytorch(out, export, length=32, padding=3 * ("attention_mask" in export.roles))


@thorough
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({"target": "onnxruntime", "window_caches": True}, marks=needs_batched_chunks),
        {"per_row_positions": True, "last_token_logits": True},
        {"batch_size": 2, "sequence_length": 4, "cache_length": 16},
    ],
    ids=["fused", "per row", "pinned"],
)
@pytest.mark.parametrize("kind", ["trimmed", "padded", "history"])
def test_the_flags_work_with_each_kind(kind, flags, out):
    models = {
        "trimmed": lambda: pasts.trimmed(growing(replace(SPEC, window=6)), 5),
        "padded": lambda: pasts.padded(pasts.shifted(growing(SPEC, MASKED)), SLOTS),
        "history": lambda: with_history(2, -2)[0],
    }

    assert fix(out, model=models[kind](), **flags)["verification"]["evidence"] == "source"
