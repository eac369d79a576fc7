"""Draw the case of a seed, and cut a failing one down."""

from dataclasses import fields, replace

from hypothesis import HealthCheck, Phase, given, seed, settings

from generated.cases import FORMS, Case
from generated.law import judge
from generated.strategies import cases

TRAITS = ("window", "chunk", "rule", "ahead", "stored_triangle", "blended", "bias", "long_after", "mixers")
TRAITS += ("positions", "encoding", "padding", "kv_heads", "groups")


def draw_case(number, forms=FORMS):
    """The case of this seed. Within one run, hypothesis would mostly vary its earlier draws or keep them small."""
    drawn = []

    @seed(number)
    @settings(max_examples=2, phases=[Phase.generate], database=None, deadline=None, suppress_health_check=HealthCheck)
    @given(cases(forms[number % len(forms)]))
    def collect(case):
        drawn.append(case)

    collect()
    return drawn[-1]  # the first is always the simplest


def shrink(case, verdict):
    """The case without each flag and trait that it can lose and still fail in the same way, and its verdict."""
    for simpler in _simplifications(case):
        candidate = simpler(case)
        needs_mask = candidate.model.positions == "sum" or candidate.model.mentions("qc", "kc", "qr", "kr")
        if candidate == case or (needs_mask and not candidate.model.has_mask):
            continue
        if (found := judge(candidate)).kind == verdict.kind:
            case, verdict = candidate, found
    return case, verdict


def _simplifications(original):
    defaults = {each.name: each.default for each in fields(original.model)}
    for flag in reversed(original.flags):
        yield lambda case, flag=flag: Case(case.model, {k: v for k, v in case.flags.items() if k != flag})
    for trait in TRAITS:
        yield lambda case, trait=trait: Case(replace(case.model, **{trait: defaults[trait]}), case.flags)
