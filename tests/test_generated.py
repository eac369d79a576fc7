"""Generated decoders are refused by name or fixed rightly, and the judge of that can fail."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from generated import law
from generated.cases import FORMS, Case, Model, parse
from generated.exports import Export
from generated.soak import draw_case

import onnx_cachefix

# 1136 has both a window and chunks, beside a stored triangle.
QUICK, THOROUGH = range(18), [*range(18, 150), 1136]


@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in THOROUGH)])
def test_a_decoder_is_refused_by_name_or_fixed_rightly(seed):
    case = draw_case(seed)

    verdict = law.judge(case)

    assert not verdict.failed, f'{verdict.kind}: {verdict.detail}\npython -m generated --shrink --replay "{case}"'


def test_a_seed_and_a_description_each_give_the_case_again():
    drawn = [draw_case(seed) for seed in QUICK]

    assert [draw_case(seed) for seed in QUICK] == drawn == [parse(repr(case)) for case in drawn]
    assert len(set(map(repr, drawn))) == len(drawn)
    assert {case.model.form for case in drawn} == set(FORMS)
    assert {case.is_plain for case in drawn} == {True, False}


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    """A plain decoder, its fixed file and the report."""
    model, folder = Model("whole", padding="keys", positions="input"), tmp_path_factory.mktemp("causal")
    onnx.save(Export(model).proto(), folder / "model.onnx")
    return model, folder / "fixed.onnx", onnx_cachefix.fix(folder / "model.onnx", folder / "fixed.onnx", verify=False)


@pytest.mark.parametrize(
    ("difference", "kind"),
    [
        ({}, "right"),
        ({"window": 590}, "wrong"),
        ({"rule": "kr >= k"}, "wrong"),  # only with padding
        ({"positions": "sum", "rule": "qp >= 0"}, "wrong"),  # only with shifted positions
        ({"ahead": "(k == q + 1) & (q > 500)"}, "wrong"),  # only in a call of several tokens
    ],
)
def test_the_judge_tells_a_file_from_that_of_a_similar_decoder(causal, difference, kind):
    model, path, report = causal

    assert law.judge_file(Case(replace(model, **difference)), path, report).kind == kind


def test_a_plain_decoder_must_keep_its_positions(causal):
    model, path, report = causal

    assert law.judge_file(Case(model), path, report | {"max_positions": 50}).kind == "plain but not free"


@pytest.mark.parametrize(
    ("rule", "error", "kind"),
    [
        ("k < 3", onnx_cachefix.UnfixableError("Less node"), "refused"),
        (None, onnx_cachefix.UnfixableError("Less node"), "plain but refused"),
        ("k < 3", onnx_cachefix.VerificationError("off by 3"), "status 1"),
        ("k < 3", KeyError("k"), "internal error"),
    ],
)
def test_only_a_named_refusal_of_what_is_not_plain_keeps_the_law(monkeypatch, rule, error, kind):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(onnx_cachefix, "fix", fail)

    assert law.judge(Case(Model("growing", rule=rule))).kind == kind


def test_an_export_that_differs_from_its_reference_judges_nothing(monkeypatch):
    monkeypatch.setattr(Export, "_pattern", lambda export: export.g.constant(np.True_))

    with pytest.raises(law.GeneratorError):
        law.judge(Case(Model("whole")))
