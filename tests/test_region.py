"""A region gives the same numbers however it holds its weights."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from support import LLAMA

import onnx_cachefix
from onnx_cachefix.graph import build, stripes
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOAT

OPSETS = {"": 18}
BFLOAT16 = ir.DataType.BFLOAT16
# Each with whether its weight lies as [outputs, inputs].
PRODUCTS = {
    "MatMul": (lambda x, weight: op("MatMul", x, weight), False),
    "Transpose": (lambda x, weight: op("MatMul", x, op("Transpose", weight, perm=[1, 0])), True),
    "Gemm": (lambda x, weight: op("Gemm", x, weight), False),
    "transB": (lambda x, weight: op("Gemm", x, weight, transB=1), True),
}


@pytest.fixture
def narrow_stripes(monkeypatch):
    monkeypatch.setattr(stripes, "STRIPE_ELEMENTS", 1)
    monkeypatch.setattr(stripes, "STRIPE_UNIT", 12)


@pytest.mark.parametrize(("outputs", "ends"), [(0, [0]), (23, [23]), (24, [12, 24]), (47, [12, 24, 47])])
def test_the_last_stripe_takes_the_rest(outputs, ends, narrow_stripes):
    found = stripes.stripes(64, outputs)

    assert [each.stop for each in found] == ends and [n for each in found for n in each] == list(range(outputs))


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("form", PRODUCTS)
def test_a_large_half_weight_is_never_widened_whole(form, is_external, narrow_stripes, tmp_path):
    (product, is_flipped), rng = PRODUCTS[form], np.random.default_rng(0)
    inputs, matrix = rng.standard_normal((3, 64), "f"), rng.standard_normal((64, 50)).astype(ml_dtypes.bfloat16)
    stored = np.ascontiguousarray(matrix.T if is_flipped else matrix)
    (tmp_path / "data").write_bytes(bytes(6) + stored.tobytes())
    external = ir.ExternalTensor(tmp_path / "data", 6, None, BFLOAT16, shape=ir.Shape(stored.shape), name="weight")
    x, weight = build.variable(BFLOAT16, [3, 64]), build.weight(external if is_external else ir.Tensor(stored))
    y = build.typed(product(x, weight), BFLOAT16, [3, 50])

    region = Region([x], [y], OPSETS, whole_model=True)

    assert np.allclose(region(inputs)[0], inputs @ matrix.astype("f"), atol=1e-4)
    assert region.call_bytes < 4 * matrix.size
    assert len(x.uses()) == len(weight.uses()) == 1


def test_a_quantised_file_is_verified_in_stripes(out, monkeypatch, request):
    def errors():
        found = onnx_cachefix.verify(LLAMA.model, out, provider="cpu")["verification"]
        return [found["frozen_error"], *(check["error"] for check in found["checks"])]

    monkeypatch.setattr("onnx_cachefix.verification.verdict.add_loss", lambda *_: None)
    onnx_cachefix.fix(LLAMA.model, out, quantize="int4", verify=False)
    whole = errors()
    request.getfixturevalue("narrow_stripes")

    assert errors() == pytest.approx(whole, abs=1e-4)


def test_a_four_bit_product_reads_its_levels_from_the_middle_of_a_file(tmp_path):
    rng, shape = np.random.default_rng(0), (160, 2, 16)
    levels, inputs = rng.integers(256, size=shape, dtype=np.uint8), rng.standard_normal((3, 64), "f")
    (tmp_path / "data").write_bytes(bytes(5) + levels.tobytes() + bytes(9))
    stored = ir.ExternalTensor(tmp_path / "data", 5, None, ir.DataType.UINT8, shape=ir.Shape(shape), name="levels")
    x, form = build.variable(FLOAT, [3, 64]), {"K": 64, "N": 160, "bits": 4, "block_size": 32, "accuracy_level": 4}
    y = op("com.microsoft.MatMulNBits", x, build.weight(stored), np.ones((160, 2), "f"), **form)
    matrix = np.stack([levels & 15, levels >> 4], axis=-1).reshape(160, 64) - 8.0

    assert np.allclose(Region([x], [y], OPSETS, whole_model=True)(inputs)[0], inputs @ matrix.T, atol=1e-3)


def test_an_output_may_be_an_input_a_constant_or_another_output():
    x = build.variable(FLOAT, [2])
    y, given = op("Neg", x), np.ones(2, "f")

    found = Region([x], [y, x, y, build.literal([3, 4], FLOAT)], OPSETS)(given)

    assert [each.tolist() for each in found] == [[-1, -1], [1, 1], [-1, -1], [3, 4]]
    assert not np.shares_memory(found[0], found[2]) and not np.shares_memory(found[1], given)
