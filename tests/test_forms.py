"""Exports with no cache, or with one that grows: the whole run equals the run in pieces, or the file is refused."""

import tempfile
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx
import pytest
import synthetic
import texts
from contract import Export, assert_equals_pytorch, exports
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import quantize_dynamic
from support import CHUNKS, HAS_BATCHED_CHUNKS, needs_batched_chunks, open_session, save, write_configuration
from synthetic import Effect, Spec
from texts import FLOAT, INT64, TABLE, Form, count_of

import onnx_cachefix
from onnx_cachefix import NoCacheError, UnfixableError
from onnx_cachefix.run.bundle import open_fixed

END = 2**40
SPEC = Spec(layers=1)
KERNEL = np.random.default_rng(0).standard_normal((SPEC.width, 1, 3))


def fix(out, spec=SPEC, form=None, model=None, **options):
    source = save(model or texts.build(spec, form or Form()), out.with_name("model.onnx"))
    return onnx_cachefix.fix(source, out, **{"strict": True, **options})


def assert_equals_whole_run(path, spec, count=TABLE, padding=0):
    """Feed three rows in pieces, into states full of noise. The first row begins with `padding` hidden tokens."""
    (tokens, logits, tolerance), session = synthetic.reference(spec, count), open_session(path)
    rng, sizes, hidden = np.random.default_rng(0), {"batch_size": 3, "cache_length": count}, np.c_[[padding, 0, 0]]
    inputs = {each.name: [sizes.get(dim, dim) for dim in each.shape] for each in session.get_inputs()}
    names = [each.name.removeprefix("present_") for each in session.get_outputs()[1:]]
    states, start = [rng.standard_normal(inputs[name], np.float32) for name in names], 0
    for size in cycle(CHUNKS):
        if not len(slots := np.arange(start, min(start + size, count))):
            return
        positions, rows, every = np.maximum(slots - hidden, 0), np.c_[:3], np.arange(count)
        mask = ((every >= hidden) & (every <= slots[-1])).astype(np.int64)
        feeds = {"ids": tokens[rows, positions], "mask": mask, "positions": positions, "cache_position": slots}
        feeds = {name: feeds[name] for name in inputs.keys() & feeds} | dict(zip(names, states, strict=True))
        found, *states = session.run(None, feeds)
        found = found.reshape(3, -1, found.shape[-1])
        is_token = (slots >= hidden)[:, -found.shape[1] :]
        wanted = logits[rows, positions][:, -found.shape[1] :]
        np.testing.assert_allclose(found[is_token], wanted[is_token], rtol=0, atol=tolerance)
        start += size


def delayed(x, steps):
    return np.pad(x, ((0, 0), (steps, 0), (0, 0)))[:, : x.shape[1]]


def convolved(*before, pads=(0, 0), trim=False):
    def graph(g, x, spec):
        by_channel = g.Transpose(g.Pad(x, [0, *before, 0, 0, 0, 0]) if before else x, perm=[0, 2, 1])
        result = g.Conv(by_channel, KERNEL, group=spec.width, pads=pads)
        result = g.Slice(result, [0], g.Unsqueeze(count_of(g, x), [0]), [2]) if trim else result
        return g.Transpose(result, perm=[0, 2, 1])

    return Effect("x", graph, lambda x: sum(delayed(x, 2 - tap) * KERNEL[:, 0, tap] for tap in range(3)))


def on_x(graph, twin=None):
    return Effect("x", lambda g, x, _: graph(g, x), twin)


HISTORIES = {
    "convolution": convolved(pads=(2, 0)),
    "padded convolution": convolved(2),
    "trimmed convolution": convolved(pads=(2, 2), trim=True),
    "shift": on_x(lambda g, x: g.Add(x, g.Pad(x, [0, 2, 0, 0, -2, 0])), lambda x: x + delayed(x, 2)),
    "smear": on_x(
        lambda g, x: g.Concat(
            g.Slice(x, [0], [1], [1]), g.Add(g.Slice(x, [1], [END], [1]), g.Slice(x, [0], [-1], [1])), axis=1
        ),
        lambda x: x + delayed(x, 1),
    ),
}


@st.composite
def decoders(draw):
    small, name = st.sampled_from([1, 2, 5]), draw(st.sampled_from(["whole", "whole", "growing", "merged"]))
    span, chunked = draw(st.none() | st.integers(2, 30)), draw(st.booleans())
    positions = draw(st.sampled_from(["range", "input", "sum", "table"]))
    form = Form(
        name,
        mask=draw(st.sampled_from(["ranges", "triangle", "stored"])),
        positions=positions,
        padding_mask=positions == "sum" or draw(st.booleans()),
        length=draw(st.sampled_from([None, None, TABLE])) if name == "whole" else None,
        rows=draw(st.sampled_from([1, 2])),
        last=draw(st.sampled_from([None, None, "gather", "slice"])),
        presents=draw(st.booleans()),
    )
    spec = Spec(
        kv_heads=draw(small),
        groups=draw(small),
        dim=draw(st.sampled_from([5, 7, 8])),  # the lengths that are studied, too
        layers=draw(st.integers(1, 2)),
        window=None if chunked else span,
        chunk=span if chunked else None,
        softcap=draw(st.sampled_from([None, 2.0])),
        alibi=draw(st.booleans()),
        effects=tuple(draw(st.lists(st.sampled_from(list(HISTORIES.values())), max_size=int(name == "whole")))),
        seed=draw(st.integers(0, 9)),
    )
    return spec, form


def assert_runs_in_pieces(decoder, **options):
    spec, form = decoder
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "fixed.onnx"
        report = fix(out, spec, form, **options)

        assert_equals_whole_run(out, spec)
        if form.padding_mask and form.positions in ("input", "sum") and not (spec.effects or spec.chunk):
            assert_equals_whole_run(out, spec, padding=3)
    return report


@pytest.mark.thorough
@settings(max_examples=10)
@given(decoders())
def test_the_whole_run_equals_the_run_in_pieces(decoder):
    assert_runs_in_pieces(decoder, verify=False)


@pytest.mark.thorough
@settings(max_examples=60)
@given(decoders())
def test_the_source_bears_witness_to_a_random_decoder(decoder):
    report = assert_runs_in_pieces(decoder)

    assert report["verification"]["evidence"] == ("prompt" if decoder[1].name == "whole" else "source")


def test_a_symbol_that_no_role_explains_is_tried_at_each_extent(out):
    """The graph is valid only where the second axis of this input, whose numbers nothing reads, is 1."""
    spec = replace(
        SPEC, effects=(on_x(lambda g, x: g.Reshape(x, g.Mul(g.Shape(x), g.Shape("spare", start=1))), lambda x: x),)
    )
    model = texts.build(spec, Form())
    model.graph.input.append(onnx.helper.make_tensor_value_info("spare", FLOAT, [1, "unexplained"]))

    assert fix(out, model=model, verify=False)["roles"]["spare"] == "unused"


@pytest.mark.parametrize("opset", [17, 20])
def test_a_batch_norm_over_the_channels_is_freed(opset, out):
    scale, shift, mean, variance = np.random.default_rng(0).uniform(0.5, 1.5, (4, SPEC.width))

    def graph(g, x):
        normed = g.BatchNormalization(g.Transpose(x, perm=[0, 2, 1]), scale, shift, mean, variance, epsilon=0.0)
        return g.Transpose(normed, perm=[0, 2, 1])

    spec = replace(SPEC, opset=opset, effects=(on_x(graph, lambda x: (x - mean) / variance**0.5 * scale + shift),))
    fix(out, spec, verify=False)

    assert_equals_whole_run(out, spec)


@pytest.mark.parametrize("export", exports("forms"), ids=str)
def test_an_export_equals_pytorch(export, out):
    report = onnx_cachefix.fix(export.model, out, strict=True, verify=False)

    assert report["form"] == export.facts["form"]
    assert report["roles"] == {**export.roles, "cache_position": "positions"}
    assert_equals_pytorch(out, export, length=32, padding=3)


@pytest.mark.parametrize(("name", "evidence"), [("whole", "prompt"), ("growing", "source"), ("merged", "source")])
def test_the_source_is_the_evidence(name, evidence, out):
    report = fix(out, form=Form(name, positions="table", padding_mask=True, presents=True))

    assert (report["verification"]["evidence"], report["max_positions"]) == (evidence, TABLE)
    assert [each.name for each in open_session(out).get_inputs()] == [
        *("ids", "mask", "cache_position", "key_cache_0", "value_cache_0")
    ]


def test_presents_that_are_more_than_a_longer_past_are_refused(out):
    model, g = texts.build(SPEC, Form("growing", positions="table")), synthetic.Graph("swap")
    model.graph.output[1].name = g.Gather("keys0", [1, 0], axis=1)
    g.insert(model, model.graph.node[-1])

    with pytest.raises(UnfixableError, match="with the tokens that attention reads"):
        fix(out, model=model)


@pytest.mark.thorough
def test_a_growing_source_in_dynamic_int8_is_held_to_its_own_steps(out):
    quantize_dynamic(Export("forms", "growing-bloom").model, source := out.with_name("int8.onnx"))

    assert onnx_cachefix.fix(source, out, strict=True)["verification"]["evidence"] == "source"


def test_a_changed_buffer_is_refused_unless_it_is_declared_constant(out):
    model = texts.build(SPEC, Form())
    note = "add_9: BUFFER_MUTATION target='seen'"
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=note)

    with pytest.raises(UnfixableError, match="--assume-constant seen"):
        fix(out, model=model)
    fix(out, model=model, assume_constant="seen", verify=False)
    assert_equals_whole_run(out, SPEC)


@pytest.mark.thorough
@pytest.mark.parametrize("export", exports("forms"), ids=str)
@pytest.mark.parametrize(
    "flags",
    [
        {"target": "genai", "last_token_logits": True},
        {"target": "optimum"},
        {"target": "transformers-js", "dtype": "float16"},
        {"target": "onnxruntime", "quantize": "int8"},
        {"per_row_positions": True},
        {"batch_size": 2, "sequence_length": 4, "cache_length": 16},
    ],
    ids=lambda flags: "-".join(map(str, flags.values())),
)
def test_the_targets_and_flags_work(export, flags, out):
    config = write_configuration(
        out.with_name("config"), num_hidden_layers=export.facts["layers"], head_dim=None, num_key_value_heads=None
    )
    is_folder = flags.get("target", "onnxruntime") != "onnxruntime"
    if flags.get("target") == "onnxruntime" and not HAS_BATCHED_CHUNKS:
        pytest.skip("the fused target needs onnxruntime 1.32")

    report = onnx_cachefix.fix(
        export.model, out.with_suffix("") if is_folder else out, **flags, config=config if is_folder else None
    )

    assert report["verification"]["evidence"] in ("prompt", "source")


@pytest.mark.thorough
@pytest.mark.parametrize("export", exports("forms"), ids=str)
def test_what_was_written_can_be_fixed_again(export, out):
    onnx_cachefix.fix(export.model, first := out.with_name("first.onnx"), verify=False)
    onnx_cachefix.fix(first, out, cache_length=32, strict=True)

    assert_equals_pytorch(out, export, length=32, padding=3)


@needs_batched_chunks
@pytest.mark.parametrize("window_caches", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_layer_with_a_padding_mask_is_fused(window_caches, out):
    spec, form = replace(SPEC, window=6), Form(positions="input", padding_mask=True)
    fix(out, spec, form, target="onnxruntime", window_caches=window_caches, verify=False)

    assert [node.op_type for node in onnx.load(out).graph.node].count("GroupQueryAttention") == 1
    assert_equals_whole_run(out, spec, padding=3)


def test_genai_takes_each_layer_fused_with_its_rotation(config, tmp_path):
    source = Export("forms", "whole-llama").model
    onnx_cachefix.fix(source, tmp_path / "folder", target="genai", config=config, verify=False)

    nodes = onnx.load(tmp_path / "folder" / "model.onnx").graph.node
    fused = [node for node in nodes if node.op_type == "GroupQueryAttention"]
    assert [onnx.helper.get_node_attr_value(node, "do_rotary") for node in fused] == [1, 1]


@pytest.mark.thorough
@pytest.mark.parametrize("name", HISTORIES)
def test_what_looks_only_back_becomes_a_history(name, out):
    spec = replace(SPEC, effects=(HISTORIES[name],))

    assert fix(out, spec, verify=False)["other_states"] == 1
    assert_equals_whole_run(out, spec)


def test_a_window_far_past_the_studied_lengths_is_found(out):
    assert fix(out, replace(SPEC, window=5000), verify=False)["layers"][0]["window"] == 5000


def length_of(g):
    return g.Cast(count_of(g, "ids"), to=FLOAT)


def also_seen(rule):
    return {"mask": lambda g, seen, queries: g.Or(seen, rule(g, queries, g.Transpose(queries)))}


def with_effect(effect):
    return {"effects": (effect,)}


REFUSED = {
    "prefix": (also_seen(lambda g, _, keys: g.Less(keys, 9)), "Softmax.*position 0 attends to position 1"),
    "late leak": (also_seen(lambda g, queries, _: g.Equal(queries, 900)), "position 900 attends to position 901"),
    "mean": (with_effect(on_x(lambda g, x: g.Sub(x, g.ReduceMean(x, [1])))), "ReduceMean.*combines the tokens"),
    "running sum": (with_effect(on_x(lambda g, x: g.CumSum(x, 1))), "CumSum.*combines the tokens"),
    "first token": (with_effect(on_x(lambda g, x: g.Add(x, g.Slice(x, [0], [1], [1])))), "Add.*combines the tokens"),
    "last token": (with_effect(on_x(lambda g, x: g.Add(x, g.Gather(x, [-1], axis=1)))), "Add.*on a later token"),
    "reversal": (with_effect(on_x(lambda g, x: g.Slice(x, [-1], [-END], [1], [-1]))), "Slice.*combines the tokens"),
    "next token": (with_effect(on_x(lambda g, x: g.Pad(x, [0, -1, 0, 0, 1, 0]))), "Pad.*on a later token"),
    "centred convolution": (with_effect(convolved(pads=(1, 1))), "Conv.*on a later token"),
    "crop": (with_effect(on_x(lambda g, x: g.Slice(x, [-512], [END], [1]))), "Slice.*cuts the text short"),
    "late tokens": (
        with_effect(on_x(lambda g, x: g.Add(x, g.ReduceSum(g.Slice(x, [512], [END], [1]), [1])))),
        "Slice.*cuts the text short",
    ),
    "length": (with_effect(on_x(lambda g, x: g.Div(x, length_of(g)))), "Div.*on the length"),
    "long texts": (with_effect(on_x(lambda g, x: g.Div(x, g.Max(length_of(g), 4096.0)))), "Div.*on the length"),
    "scale of long texts": (
        with_effect(Effect("scores", lambda g, s, _: g.Mul(s, g.Max(g.Sub(length_of(g), 4096.0), 1.0)), None)),
        "Softmax.*on the length",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_dependence_on_later_tokens_or_the_length_is_refused_with_its_node(name, out):
    changes, words = REFUSED[name]

    with pytest.raises(UnfixableError, match=words):
        fix(out, replace(SPEC, **changes), verify=False)
    assert not out.exists()


def in_call(g):
    """[tokens, 1]: each token's number in its call."""
    return g.Unsqueeze(g.Range(0, count_of(g, "ids"), 1), [1])


def added(number):
    return with_effect(on_x(lambda g, x: g.Add(x, g.Cast(number(g), to=FLOAT))))


def count_of_ids_above(g, least):
    return g.Unsqueeze(g.CumSum(g.Cast(g.Greater("ids", least), to=INT64), 1), [2])


def window_in_call(g, seen, queries):
    return g.And(seen, g.Less(g.Sub(in_call(g), g.Range(0, count_of(g, seen), 1)), 300))


HIDDEN_BY_ONE_TOKEN = {
    **{name: REFUSED[name] for name in ("prefix", "mean", "running sum", "first token", "next token", "length")},
    "capacity": (added(lambda g: g.Greater(count_of_ids_above(g, 3), 64)), "CumSum.*combines the tokens"),
    "positions that skip an id": (added(lambda g: count_of_ids_above(g, 0)), "CumSum.*combines the tokens"),
    "shift": (with_effect(HISTORIES["shift"]), "no past keeps it"),
    "positions in the call": (added(in_call), "Add.*otherwise than the same token after a past, at position 1"),
    "length of the past": (added(lambda g: count_of(g, "past_keys0", 2)), "Add.*otherwise than the same token"),
    "window in the call": ({"mask": window_in_call}, "Softmax.*otherwise than the same token"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", HIDDEN_BY_ONE_TOKEN)
def test_a_growing_source_whose_prompt_differs_from_its_steps_is_refused(name, out):
    changes, words = HIDDEN_BY_ONE_TOKEN[name]

    with pytest.raises(UnfixableError, match=words):
        fix(out, replace(SPEC, **changes), Form("growing"), verify=False)
    assert not out.exists()


def test_a_growing_source_that_was_traced_for_one_token_is_held_to_its_steps_alone(out):
    def traced(g, x):
        return g.Reshape(g.CumSum(x, 1), g.Concat(g.Shape(x, end=1), [1, SPEC.width], axis=0))

    spec = replace(SPEC, effects=(on_x(traced, lambda x: x),))
    fix(out, spec, Form("growing"), verify=False)

    assert_equals_whole_run(out, spec)


def highest_position(g):
    return g.Add(g.ReduceMax("positions", keepdims=0), 1)


def total_length(g):
    return g.Add(count_of(g, "past_keys0", 2), count_of(g, "ids"))


SWITCHES = {
    "by the positions": lambda g: g.Where(g.Greater(highest_position(g), TABLE), 2.0, 1.0),
    "by the length": lambda g: g.Where(g.LessOrEqual(total_length(g), TABLE), 1.0, 2.0),
    "by counted positions": lambda g: g.Where(
        g.Less(g.ReduceMax(g.Range(count_of(g, "past_keys0", 2), total_length(g), 1), keepdims=0), TABLE), 1.0, 2.0
    ),
    "stretching": lambda g: g.Div(g.Max(g.Cast(highest_position(g), to=FLOAT), float(TABLE)), float(TABLE)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SWITCHES)
def test_the_length_at_which_a_growing_source_switches_is_recorded(name, out):
    spec = replace(SPEC, effects=(on_x(lambda g, x: g.Mul(x, SWITCHES[name](g)), lambda x: x),))
    report = fix(out, spec, Form("growing", positions="input"), verify=False)
    again = onnx_cachefix.fix(out, out.with_name("again.onnx"), batch_size=1, verify=False)

    is_passed = name != "stretching"
    assert report["max_positions"] == again["max_positions"] == (None if is_passed else TABLE)
    assert open_fixed(out).metadata.switch_length == (TABLE if is_passed else None)
    assert_equals_whole_run(out, spec)


def test_a_choice_by_a_tokens_own_position_is_no_limit(out):
    spec = replace(SPEC, **added(lambda g: g.Greater(g.Unsqueeze("positions", [2]), 20)))

    assert fix(out, spec, Form("growing", positions="input"), verify=False)["max_positions"] is None


@pytest.mark.parametrize("name", ["whole", "growing"])
@pytest.mark.parametrize("shape", [["rows"], [1], []], ids=str)
def test_the_length_of_a_prefix_is_no_position(name, shape, out):
    spec = replace(SPEC, **also_seen(lambda g, _, keys: g.Less(keys, g.Reshape("prefix", [-1, 1, 1, 1]))))
    model = texts.build(spec, Form(name))
    model.graph.input.append(onnx.helper.make_tensor_value_info("prefix", INT64, shape))

    with pytest.raises(UnfixableError, match="does not show what the input 'prefix' holds"):
        fix(out, model=model, verify=False)


@pytest.mark.parametrize("name", ["whole", "growing"])
def test_a_part_of_no_width_is_freed(name, out):
    def joined(g, x):
        return g.Concat(x, g.Neg(g.Slice(x, [SPEC.width], [END], [2])), axis=2)

    spec = replace(SPEC, effects=(on_x(joined, lambda x: x),))
    fix(out, spec, Form(name), verify=False)

    assert_equals_whole_run(out, spec)


def test_attention_that_is_nowhere_causal_has_no_cache(out):
    with pytest.raises(NoCacheError, match="attends to later ones too"):
        fix(out, replace(SPEC, **also_seen(lambda g, _, keys: g.GreaterOrEqual(keys, 0))))


def test_a_past_of_a_fixed_length_is_refused(out):
    model = texts.build(SPEC, Form("growing"))
    for past in model.graph.input[1:]:
        past.type.tensor_type.shape.dim[2].dim_value = 3

    with pytest.raises(UnfixableError, match="'past_keys0' has a fixed length"):
        fix(out, model=model)


def test_a_state_beside_the_past_is_not_taken_for_a_context(out):
    spec = replace(SPEC, effects=(on_x(lambda g, x: g.Add(x, "state", name="next_state")),))
    model = texts.build(spec, Form("growing"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("state", FLOAT, ["rows", 1, SPEC.width]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("next_state", FLOAT, ["rows", 1, SPEC.width]))

    with pytest.raises(UnfixableError, match="'state' looks like a state"):
        fix(out, model=model)
