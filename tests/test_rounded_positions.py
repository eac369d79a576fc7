"""A float32 model may round its positions on purpose, and then no exact closed form is its mask or its bias."""

import numpy as np
import pytest
import synthetic
import texts
from onnx import TensorProto
from support import save
from synthetic import Effect, Spec

import onnx_cachefix
from onnx_cachefix import UnfixableError

FORMS = {
    "frozen": synthetic.build,
    "growing": lambda spec: texts.build(spec, texts.Form("growing")),
    "merged": lambda spec: texts.build(spec, texts.Form("merged")),
}


def rounded(g, value, element=TensorProto.BFLOAT16):
    return g.Cast(g.Cast(value, to=element), to=TensorProto.FLOAT)


def fix(model, out):
    return onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=False, strict=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("element", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_a_bias_from_rounded_slots_is_refused(form, element, out):
    def bias(g, scores, spec):
        slots = np.arange(spec.length) if form == "frozen" else g.Range(0, texts.count_of(g, scores, 3), 1)
        return g.Add(scores, g.MatMul(spec.slopes(), g.Unsqueeze(rounded(g, slots, element), [0])))

    with pytest.raises(UnfixableError, match="rounds a mask or a bias"):
        fix(FORMS[form](Spec(layers=1, effects=(Effect("scores", bias, None),))), out)


def test_a_mask_from_a_rounded_position_is_refused(out):
    spec = Spec(layers=1, mask=lambda g, _, at: g.LessOrEqual(np.arange(12.0), rounded(g, at)))

    with pytest.raises(UnfixableError, match="rounds a mask or a bias"):
        fix(synthetic.build(spec), out)


def test_truth_values_lose_nothing_in_half_precision(out):
    spec = Spec(layers=1, mask=lambda g, seen, _: g.Greater(rounded(g, seen, TensorProto.FLOAT16), 0.5))

    assert fix(synthetic.build(spec), out)["form"] == "frozen"
