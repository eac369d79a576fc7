"""What could be state, or could change with the position, is explained or refused. The report says on what evidence."""

import contextlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import synthetic
from contract import Export
from effects import LATE, LATE_EFFECTS, MEMORIES, ZERO_GATE, noise
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from support import CHUNKS, LLAMA, Case, Driver, assert_follows, assert_refused, run, save
from synthetic import Effect, Spec

import onnx_cachefix
from onnx_cachefix import CannotVerifyError, UnfixableError, UsageError, VerificationError
from onnx_cachefix.graph import region

LLAMA_REFERENCE = LLAMA.model.with_name("reference.npz")


def fix(model, out, **options):
    built = synthetic.build(model) if isinstance(model, Spec) else model
    return onnx_cachefix.fix(save(built, out.with_name("model.onnx")), out, assume_complete=True, **options)


def assert_right(report, out, spec):
    """At other sizes than the export's wherever the file claims to take them, and past `LATE` if it can."""
    batch, count, length = report["dimensions"].values()
    chunks = [count] if count else CHUNKS
    assert_follows(out, *synthetic.reference(spec, length or 2 * LATE), batch=batch or 3, chunks=chunks)


def write_reference(spec, path):
    tokens, logits, _ = synthetic.reference(spec, 2 * LATE)
    np.savez(path, tokens=tokens, logits=logits)
    return path


@pytest.mark.thorough
@settings(max_examples=30, phases=[Phase.generate])
@given(
    st.builds(
        Spec, batch=st.integers(1, 2), length=st.sampled_from([8, 12]), layers=st.integers(1, 2), seed=st.integers(0, 9)
    ),
    st.lists(st.sampled_from(list(MEMORIES)), max_size=1),
    st.lists(st.sampled_from(list(LATE_EFFECTS)), max_size=2, unique=True),
    st.booleans(),
)
def test_a_random_decoder_is_right_refused_or_without_evidence(spec, memories, late, signature):
    effects = (*map(MEMORIES.get, memories), *map(LATE_EFFECTS.get, late))
    spec = replace(spec, effects=effects, signature=signature)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "fixed.onnx"
        try:
            report = fix(spec, out)
        except UnfixableError:
            assert memories
            return
        assert report["verification"]["evidence"] == ("signature" if signature else "assumed")
        if signature or not memories:
            assert_right(report, out, spec)


@pytest.mark.parametrize("name", ["convolution", "running sum", "fast weights"])
def test_state_whose_update_survives_is_repaired(name, out):
    spec = Spec(batch=2, effects=(MEMORIES[name],), signature=True)

    assert_right(fix(spec, out, strict=True), out, spec)


@pytest.mark.parametrize(
    ("name", "buffer"), [("token shift", "previous"), ("delayed sum", "total"), ("folded counter", "count")]
)
def test_other_state_is_refused_by_the_name_of_its_buffer(name, buffer, out):
    with pytest.raises(UnfixableError, match=f"'{buffer}'.*--assume-constant {buffer}"):
        fix(Spec(effects=(MEMORIES[name],), signature=True), out, verify=False)


def test_a_buffer_is_not_excused_by_its_name(out):
    model = synthetic.build(Spec(signature=True))
    model.graph.metadata_props[0].value += "\nadd_7: BUFFER_MUTATION target='cumulative_length_0'"

    with pytest.raises(UnfixableError, match="cumulative_length_0"):
        fix(model, out, verify=False)


def test_one_more_buffer_than_the_layers_have_counters_is_refused(out):
    model = onnx.load(LLAMA.model)
    signature = next(entry for entry in model.graph.metadata_props if "graph_signature" in entry.key)
    signature.value += "\nadd_99: BUFFER_MUTATION target='steps'"

    with pytest.raises(UnfixableError, match="changes the buffer"):
        fix(model, out, verify=False)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("use", "words"),
    [
        (
            lambda g, x, _: g.MatMul(g.Concat(g.buffer("held", noise(1, 1, 16)), x, axis=2), noise(32, 16)),
            "joins 'held'",
        ),
        (
            lambda g, x, _: g.Add(
                x,
                g.MatMul(g.ScatterElements(g.buffer("held", np.zeros((1, 24))), "ids", [[1.0]], axis=1), noise(24, 16)),
            ),
            "writes into 'held'",
        ),
        (lambda g, x, _: g.MatMul(x, g.Add(g.buffer("held", np.zeros((1, 16, 16))), g.Tanh(x))), "blank matrix 'held'"),
        (
            lambda g, x, _: g.Add(
                x,
                g.Reshape(
                    g.Gather(g.buffer("held", np.zeros((12, 1, 2, 8))), g.Max(g.Sub("position", 1), 0)), [1, 1, 16]
                ),
            ),
            "reads 'held' by position",
        ),
    ],
)
def test_a_constant_that_is_used_as_state_is_refused_unless_the_user_vouches(use, words, out):
    source = save(synthetic.build(Spec(effects=(Effect("x", use, None),))), out.with_name("model.onnx"))

    assert_refused(run(source, "-o", out), 4, words, "--assume-constant held")
    assert (
        onnx_cachefix.fix(source, out, assume_constant="held", assume_complete=True)["verification"]["evidence"]
        == "assumed"
    )


def test_vouching_for_a_changed_buffer_costs_the_evidence(out):
    spec = Spec(effects=(MEMORIES["token shift"],), signature=True)

    assert fix(spec, out, assume_constant=["previous"])["verification"]["evidence"] == "assumed"
    with pytest.raises(UsageError, match="'prevoius'"):
        fix(spec, out, assume_constant=["prevoius"])


@pytest.mark.parametrize("signature", [False, True])
def test_a_gate_of_zeros_is_no_state(signature, out):
    spec = Spec(effects=(ZERO_GATE,), signature=signature)

    assert_right(fix(spec, out, strict=True), out, spec)


def first_buffer(model):
    write = next(node for node in model.graph.node if node.op_type == "ScatterND")
    return write, write.input[0]


def test_a_cache_that_decays_goes_on_decaying(out):
    model, g = synthetic.build(Spec(signature=True)), synthetic.Graph("decay_")
    write, buffer = first_buffer(model)
    write.input[0] = g.Mul(buffer, 0.5)
    fix(g.insert(model, before=write), out)

    driver = Driver(out, 1, 12)
    driver([[5]], [0])
    first = driver.caches["key_cache_0"][:, :, 0].copy()
    driver([[6]], [1])
    np.testing.assert_allclose(driver.caches["key_cache_0"][:, :, 0], first / 2)


def test_a_cache_that_is_read_before_its_write_is_refused(out):
    model, g = synthetic.build(Spec()), synthetic.Graph("mean_")
    head = model.graph.node[-1]
    head.input[0] = g.Add(head.input[0], g.Reshape(g.ReduceMean(first_buffer(model)[1], [0]), [16]))

    with pytest.raises(UnfixableError, match="apart from its write"):
        fix(g.insert(model, before=head), out)


def test_a_table_of_a_caches_size_is_no_cache(out):
    table = noise(12, 1, 2, 8)
    spec = Spec(effects=(Effect("x", lambda g, x, _: g.Add(x, g.Reshape(g.Gather(table, "position"), [16])), None),))

    assert fix(spec, out)["max_positions"] == 12


def test_a_rotary_embedding_that_stays_at_position_0_is_refused(out):
    def unturned(g, queries, spec):
        first, second = g.Split(queries, [spec.dim // 2] * 2, axis=3, outputs=2)
        turned = g.Mul(g.Concat(g.Neg(second), first, axis=3), g.constant(np.zeros(spec.dim), "sines"))
        return g.Add(queries, turned)

    spec = Spec(effects=(Effect("queries", unturned, lambda queries: queries),), layers=1, signature=True)

    with pytest.raises(UnfixableError, match="stays at position 0"):
        fix(spec, out)
    assert_right(fix(spec, out, assume_constant=["sines"]), out, spec)


def test_a_cache_that_held_a_prefix_is_emptied_with_a_warning(out):
    model = synthetic.build(Spec(signature=True))
    _, buffer = first_buffer(model)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == buffer)
    tensor.CopyFrom(
        onnx.numpy_helper.from_array(noise(*tensor.dims).astype("f") * (np.arange(12) < 3)[:, None, None, None], buffer)
    )

    assert any("prefix" in warning for warning in fix(model, out)["warnings"])


@pytest.mark.parametrize(
    ("name", "is_free"),
    [(name, "score" not in name and "weights" not in name) for name in LATE_EFFECTS],
)
def test_what_starts_past_the_exported_cache_is_kept_or_bounds_it(name, is_free, out):
    spec = Spec(effects=(LATE_EFFECTS[name],))

    report = fix(spec, out)

    assert (report["dimensions"]["cache_length"] is None) == is_free
    assert_right(report, out, spec)


def rotated(after):
    """A rotary embedding on the queries and the keys, with a late factor on all of it or on its second half."""
    frequencies = np.array([1.0, 0.3, 0.1, 0.03])

    def graph(g, x, spec):
        at = g.Cast(g.Unsqueeze("position", [1]), to=TensorProto.FLOAT)
        factor = g.Add(g.Floor(g.Div(at, float(LATE))), 1.0)
        angles = g.Mul(at, np.tile(frequencies, 2))
        cos = g.Cos(angles) if after else g.Mul(g.Cos(angles), g.Pow(factor, np.repeat([0.0, 1.0], 4)))
        first, second = g.Split(x, [4, 4], axis=3, outputs=2)
        turned = g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(second), first, axis=3), g.Sin(angles)))
        return g.Mul(turned, factor) if after else turned

    def twin(x):
        at = np.arange(x.shape[2])[:, None]
        factor, angles = 1.0 + at // LATE, at * np.tile(frequencies, 2)
        cos = np.cos(angles) * (1 if after else factor ** np.repeat([0, 1], 4))
        return (x * cos + np.concatenate([-x[..., 4:], x[..., :4]], 3) * np.sin(angles)) * (factor if after else 1)

    return Effect("queries", graph, twin)


@pytest.mark.parametrize("after", [False, True])
def test_a_late_factor_is_not_deleted_with_the_rotary_embedding(after, out):
    spec = Spec(effects=(rotated(after),))

    assert_right(fix(spec, out, strict=True), out, spec)


def test_one_position_table_does_not_hide_a_smaller_limit(out):
    def tables(g, _):
        one_hot = g.Cast(g.Equal(np.arange(12)[None], g.Unsqueeze("position", [1])), to=TensorProto.FLOAT)
        return g.Add(g.MatMul(one_hot, noise(12, 16)), g.Gather(noise(100, 16), "position"))

    report = fix(Spec(extra=tables), out)

    assert (report["dimensions"]["cache_length"], report["max_positions"]) == (12, 12)


@pytest.mark.parametrize(
    "mixing",
    [
        lambda g, x, _: g.Add(x, g.CumSum(x, 1)),
        lambda g, x, _: g.Add(x, g.ReduceMean(x, [1])),
        lambda g, x, _: g.Add(x, g.Pad(g.Slice(x, [0], [-1], [1]), [0, 1, 0, 0, 0, 0])),
        lambda g, x, _: g.Transpose(
            g.Conv(g.Transpose(x, perm=[0, 2, 1]), noise(16, 1, 3), group=16, pads=[2, 0]), perm=[0, 2, 1]
        ),
        # A Gemm's sum over the tokens, and a GatherND whose batch axis hides that it shifts them.
        lambda g, x, _: g.Add(x, g.Gemm(g.Squeeze(g.ReduceMax(x, [2]), [0]), g.Squeeze(x, [0]), transA=1)),
        lambda g, x, _: g.GatherND(
            x, g.Reshape(g.Max(g.Sub(g.Sub("position", g.ReduceMin("position")), 1), 0), [1, -1, 1]), batch_dims=1
        ),
        # A Reshape that deals the tokens' elements out anew.
        lambda g, x, _: g.Transpose(g.Reshape(x, [1, 16, -1]), perm=[0, 2, 1]),
    ],
)
def test_tokens_that_meet_only_within_a_call_are_refused(mixing, out):
    with pytest.raises(UnfixableError, match="lets the tokens of one call meet"):
        fix(Spec(symbolic=True, effects=(Effect("x", mixing, None),)), out, verify=False)


def test_tokens_that_only_seem_to_meet_are_repaired(out):
    def there_and_back(g, x, _):
        return g.Slice(g.Slice(x, [-1], [-99], [1], [-1]), [-1], [-99], [1], [-1])

    spec = Spec(symbolic=True, effects=(Effect("x", there_and_back, lambda x: x),))
    report = fix(spec, out, strict=True)

    assert report["verification"]["evidence"] == "prompt"
    assert_right(report, out, spec)


def test_the_prompt_witness_can_fail(out):
    """Each token is told the length of its call, which no shape of token data shows."""

    def by_length(g, x, _):
        return g.Mul(x, g.Cast(g.Shape("position"), to=TensorProto.FLOAT))

    with pytest.raises(UnfixableError, match="Given several tokens in one call"):
        fix(Spec(symbolic=True, effects=(Effect("x", by_length, None),)), out)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "export",
    [
        Export("cases", "tf4.57-qwen3-bf16"),
        *(Export("inputs", name) for name in ("tf5.27-t5", "tf5.27-qwen2-vl-mrope", "own-argmax")),
    ],
    ids=str,
)
def test_a_reference_is_the_strongest_evidence(export, out):
    onnx_cachefix.fix(export.model, out, verify=False)

    report = json.loads(run("verify", export.model, out, "--reference", export.reference, "--json").stdout)

    assert report["verification"]["evidence"] == "reference"


@pytest.mark.parametrize("lost", [{"softcap": 1.0}, {"alibi": True}, {"effects": (MEMORIES["token shift"],)}])
def test_a_reference_shows_what_the_export_has_lost(lost, tmp_path, out):
    reference = write_reference(Spec(**lost), tmp_path / "reference.npz")

    result = run(save(synthetic.build(Spec()), tmp_path / "model.onnx"), "-o", out, "--reference", reference)

    assert_refused(result, 1, "the export is at fault")
    assert not out.exists()


def test_a_reference_reaches_past_the_exported_cache(tmp_path, out):
    with pytest.raises(VerificationError, match=r"position 20 .* past the exported cache"):
        fix(Spec(), out, reference=write_reference(Spec(window=20), tmp_path / "reference.npz"))


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda arrays: {"tokens": arrays["tokens"]}, "needs `logits`"),
        (lambda arrays: {"logits": arrays["logits"]}, "needs `tokens`"),
        (lambda arrays: {name: array[:, :1] for name, array in arrays.items()}, "two tokens or more"),
        (lambda arrays: {**arrays, "tokens": arrays["tokens"][:, :9]}, "the rows and the tokens"),
        (lambda arrays: {**arrays, "tokens": arrays["tokens"] + 999}, "does not run"),
    ],
)
def test_a_reference_that_cannot_be_used(change, word, tmp_path, out):
    np.savez(tmp_path / "reference.npz", **change(Export("cases", LLAMA.name).arrays()))

    with pytest.raises(UsageError, match=word):
        onnx_cachefix.fix(LLAMA.model, out, reference=tmp_path / "reference.npz")


def test_a_reference_must_be_read_and_used(out):
    assert_refused(run(LLAMA.model, "-o", out, "--reference", LLAMA.model), 2, "Cannot read the reference")
    assert_refused(run(LLAMA.model, "-o", out, "--reference", LLAMA_REFERENCE, "--no-verify"), 2, "--no-verify")


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["hand-gptfast", "tf4.52-mistral-window48"])
@pytest.mark.parametrize("share", [0.05, 0.3, 0.6, 0.999])
def test_a_failure_of_onnxruntime_is_never_read_as_a_fact(name, share, monkeypatch):
    """Whichever evaluation fails, the analysis ends with status 5, or finds the same window, limit and sizes."""
    evaluate, calls, failing = region.Region.__call__, [], None

    def flaky(self, *arrays):
        calls.append(None)
        if len(calls) == failing:
            raise region.EvaluationError("a kernel failed")
        return evaluate(self, *arrays)

    monkeypatch.setattr(region.Region, "__call__", flaky)
    sound = onnx_cachefix.inspect(Case(name).model)
    failing = len(calls) + int(share * len(calls))
    with contextlib.suppress(CannotVerifyError):
        found = onnx_cachefix.inspect(Case(name).model)
        assert [found[key] for key in ("layers", "max_positions", "dimensions")] == [
            sound[key] for key in ("layers", "max_positions", "dimensions")
        ]
    assert len(calls) >= failing


def test_each_stage_can_be_written_out(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_CACHEFIX_STAGES", str(tmp_path))

    onnx_cachefix.inspect(LLAMA.model)

    operators = {path.stem: {node.op_type for node in onnx.load(path).graph.node} for path in tmp_path.iterdir()}
    assert sorted(operators) == ["cut", "fused", "one-token", "step"]
    assert "Softmax" in operators["step"] - operators["cut"] and "Rotate" in operators["fused"] - operators["one-token"]
