"""A plain "verified" is earned: by evidence that all state was found, and by a check that could have failed."""

import numpy as np
import onnx
import pytest
import synthetic
from effects import MEMORIES
from support import FIXTURES, LLAMA, Case, assert_follows, assert_refused, run, save
from synthetic import Spec
from test_stored_slots import after_calls

import onnx_cachefix
from onnx_cachefix import CannotVerifyError, UnfixableError, api
from onnx_cachefix.verification import verdict
from onnx_cachefix.verification.summary import verdict_of
from onnx_cachefix.verification.tolerance import Tolerance

UNSIGNED = Case("hand-where")
REFERENCE = UNSIGNED.model.with_name("reference.npz")


def evidence(report):
    found = report["verification"]["evidence"]
    assert (verdict_of(report) == "verified") == (found not in ("assumed", "none"))
    return found


def export(spec, out):
    return save(synthetic.build(spec), out.with_name("model.onnx"))


def test_no_evidence_gives_no_file(out):
    assert_refused(run(UNSIGNED.model, "-o", out), 5, "--reference", "--assume-complete")
    assert not list(out.parent.iterdir())
    assert "--assume-complete" in onnx_cachefix.inspect(UNSIGNED.model)["warnings"][-1]

    result = run(UNSIGNED.model, "-o", out, "--assume-complete")

    assert result.returncode == 0 and "verified on the assumption" in result.stdout.splitlines()[-1]


@pytest.mark.parametrize(("spec", "flags"), [(Spec(), {}), (Spec(tokens=3), {"sequence_length": 3})])
def test_the_refusal_comes_before_any_weight_is_rounded(spec, flags, out, monkeypatch):
    monkeypatch.delattr(api, "store_weights")

    with pytest.raises(CannotVerifyError, match="--assume-complete"):
        onnx_cachefix.fix(export(spec, out), out, **flags)


def test_a_whole_prompt_is_evidence_for_a_pinned_file_too(out):
    assert evidence(onnx_cachefix.fix(export(Spec(symbolic=True), out), out, sequence_length=2)) == "prompt"


def test_the_summary_says_what_only_a_reference_can_show(out):
    said = run(export(Spec(signature=True), out), "-o", out, "--assume-complete").stdout

    assert "only --reference can show" in said and said.endswith(": verified.\n")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("first", "checked", "later"),
    [
        ({"assume_complete": True}, "assumed", "assumed"),
        ({"assume_complete": True, "verify": False}, "assumed", "assumed"),
        ({"reference": REFERENCE}, "none", "source"),
        ({"verify": False}, None, "none"),
    ],
    ids=["assumed", "assumed unverified", "reference", "unverified"],
)
def test_later_runs_never_raise_the_evidence(first, checked, later, tmp_path):
    one, two, three = (tmp_path / f"{number}.onnx" for number in range(3))
    onnx_cachefix.fix(UNSIGNED.model, one, **first)

    if checked:
        assert evidence(onnx_cachefix.verify(UNSIGNED.model, one)) == checked
    else:
        assert_refused(run("verify", UNSIGNED.model, one), 5, "--assume-complete")
    assert evidence(onnx_cachefix.fix(one, two, batch_size=1)) == later
    assert evidence(onnx_cachefix.fix(two, three, batch_size=2)) == later


def test_the_assumption_outlasts_an_unverified_run_and_yields_to_a_reference(tmp_path, out):
    onnx_cachefix.fix(UNSIGNED.model, one := tmp_path / "one.onnx", assume_complete=True)
    onnx_cachefix.fix(one, two := tmp_path / "two.onnx", batch_size=1, verify=False)

    assert evidence(onnx_cachefix.fix(two, out, batch_size=3)) == "assumed"
    assert evidence(onnx_cachefix.fix(two, out, batch_size=3, reference=REFERENCE)) == "reference"


def test_a_released_file_keeps_working_and_its_doubt(out):
    released = FIXTURES / "released/format-1/onnx.onnx"

    for report in (onnx_cachefix.verify(UNSIGNED.model, released), onnx_cachefix.fix(released, out, batch_size=1)):
        assert evidence(report) == "none" and "--reference" in report["warnings"][-1]


def with_parameters(case, names, path):
    """The export, as if its module had these parameters too."""
    model = onnx.load(case.model)
    entry = next(each for each in model.graph.metadata_props if each.key.endswith("graph_signature"))
    entry.value += "".join(f"\np: PARAMETER target='{name}'" for name in names)
    return save(model, path)


def test_a_layer_that_never_runs_voids_the_signature(tmp_path, out):
    source = with_parameters(LLAMA, ["model.model.gate.weight", "model.model.gate.bias"], tmp_path / "model.onnx")

    with pytest.raises(UnfixableError, match=r"'model\.model\.gate'.*--reference.*--assume-complete"):
        onnx_cachefix.fix(source, out)
    assert evidence(onnx_cachefix.fix(source, out, assume_complete=True)) == "assumed"


@pytest.mark.parametrize(
    "names",
    [
        ["model.model.spare", "model.model.other"],
        ["model.model.layers.1.self_attn.k_proj2.weight", "model.model.layers.1.self_attn.k_proj2.bias"],
        ["model.projector.weight", "model.projector.bias", "model.vision.layers.0.weight"],
    ],
    ids=["no layer", "a layer with a twin", "a part of the model"],
)
def test_unused_weights_do_not(names, tmp_path):
    assert not onnx_cachefix.inspect(with_parameters(LLAMA, names, tmp_path / "model.onnx"))["warnings"]


def test_a_pinned_file_is_called_twice_though_only_one_call_fits(out):
    spec = Spec(signature=True)

    found = onnx_cachefix.fix(export(spec, out), out, sequence_length=8)["verification"]

    assert found["positions"] == [[0, spec.length - 1]]
    assert_follows(out, *synthetic.reference(spec, 24), chunks=[8])


@pytest.mark.parametrize(("effects", "size"), [((), 12), ((MEMORIES["convolution"],), 8)])
def test_one_call_alone_verifies_nothing(effects, size, out):
    with pytest.raises(CannotVerifyError, match="fewer than two calls"):
        onnx_cachefix.fix(export(Spec(signature=True, effects=effects), out), out, sequence_length=size)


def test_a_limit_that_a_frozen_cache_could_pass_verifies_nothing(out, monkeypatch):
    monkeypatch.setattr(verdict, "strictest", lambda *_: Tolerance("rms", 1.1))

    with pytest.raises(CannotVerifyError, match="rounds so coarsely"):
        onnx_cachefix.fix(Case("post-int8").model, out)


@pytest.mark.parametrize("target", ["onnx", "optimum"])
def test_a_graph_with_its_evidence_is_still_ours_to_replace(target, tmp_path):
    source = after_calls(Spec(), synthetic.reference(Spec(), 3)[0], range(3), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
    output, config = (tmp_path / "out" / "m.onnx", None) if target == "onnx" else (tmp_path / "out", tmp_path)
    onnx_cachefix.fix(source, output, target=target, config=config, assume_complete=True)
    assert list((tmp_path / "out").glob("*.npz"))

    onnx_cachefix.fix(export(Spec(), source), output, target=target, config=config, verify=False)

    assert not list((tmp_path / "out").glob("*.npz"))


def test_a_reference_that_parts_late_fails_in_half_precision_too(out):
    tokens, logits, _ = LLAMA.reference()
    logits[:, 56:] += 0.5 * logits.std() * np.random.default_rng(0).standard_normal(logits[:, 56:].shape)
    np.savez(reference := out.with_name("reference.npz"), tokens=tokens, logits=logits)

    with pytest.raises(onnx_cachefix.VerificationError, match="first at position 56"):
        onnx_cachefix.fix(LLAMA.model, out, dtype="float16", reference=reference)


@pytest.mark.parametrize("ban", [-100.0, -1e9])
def test_banned_logits_do_not_widen_the_limit(ban, out):
    spec, is_banned = Spec(signature=True), np.arange(synthetic.VOCABULARY) < 3
    model, g = synthetic.build(spec), synthetic.Graph("ban")
    model.graph.node[-1].output[0] = "unbanned"
    g.Where(is_banned, ban, "unbanned", name="logits")
    model.graph.node.extend(g.nodes)
    model.graph.initializer.extend(g.initializers)
    tokens, logits, _ = synthetic.reference(spec, 12)
    source, reference = save(model, out.with_name("model.onnx")), out.with_name("reference.npz")

    np.savez(reference, tokens=tokens, logits=np.where(is_banned, ban, logits))
    assert evidence(onnx_cachefix.fix(source, out, reference=reference)) == "reference"
    np.savez(reference, tokens=tokens, logits=np.where(is_banned, ban, 1.01 * logits))
    with pytest.raises(onnx_cachefix.VerificationError):
        onnx_cachefix.fix(source, out, reference=reference)


@pytest.mark.thorough
def test_the_summary_of_any_form_says_what_only_a_reference_can_show(out):
    assert "only --reference can show" in run(FIXTURES / "forms/growing-bloom/model.onnx", "-o", out).stdout
