"""Formulas say what onnxruntime computes, and what is proved with them holds for decoders that turn late."""

import numpy as np
import onnx_ir as ir
import pytest
import z3
from generated import law
from generated.cases import Capacity, Case, Convolution, Mean, Model, Shift

from onnx_cachefix.graph import build
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.operators import meanings
from onnx_cachefix.operators.derive import derive
from onnx_cachefix.operators.formulas import Formulas

OPSETS, SLOTS = {"": 20}, 9
INT64, FLOAT, BOOL = ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.BOOL
op = Shapes(OPSETS).op
WHOLE = np.array([[-7, -6, -1, 0, 1, 5, 6]]), np.array([[-3], [-1], [2], [6]])
REAL = tuple(np.float32(each) / 2 for each in WHOLE)
TRUTH = np.array([[False, True]]), np.array([[False], [True]])
ARITHMETIC = "Add Sub Mul Div Min Max Equal Less LessOrEqual Greater GreaterOrEqual"
EXACT = [
    *((name, numbers, {}) for name in ARITHMETIC.split() for numbers in (WHOLE, REAL)),
    *((name, numbers[:1], {}) for name in ("Neg", "Abs", "Sign") for numbers in (WHOLE, REAL)),
    *((name, REAL[:1], {}) for name in ("Floor", "Ceil", "Relu")),
    *((name, TRUTH, {}) for name in ("And", "Or", "Xor")),
    *(("Cast", each[:1], {"to": to.value}) for each in (WHOLE, REAL, TRUTH) for to in (INT64, FLOAT, BOOL)),
    *(("Mod", numbers, {"fmod": fmod}) for numbers, fmod in ((WHOLE, 0), (WHOLE, 1), (REAL, 1))),
    *(("Cast", (WHOLE[0] * 50,), {"to": to.value}) for to in (ir.DataType.INT8, ir.DataType.UINT8)),
    *((name, tuple(np.int16(each * 4500) for each in WHOLE), {}) for name in ("Add", "Sub", "Mul")),
    ("Not", TRUTH[:1], {}),
    ("Sum", REAL, {}),
    ("Where", (WHOLE[0] > 0, *WHOLE), {}),
    ("Clip", (WHOLE[0], np.array(-2), np.array(5)), {}),
]


def agrees(formulas, derived, expected, *assumed):
    """Whether each element can be what was computed, and whether it can be nothing else."""
    pairs = zip(formulas.elements(derived), expected.ravel().tolist(), strict=True)
    equal = z3.And([x == y if z3.is_bool(x) else meanings.magnitude(x - y) <= 1e-5 for x, y in pairs])
    return formulas.solve(equal, *assumed)[0] == z3.sat, formulas.hold(equal, *assumed)


def elementwise(name, arrays, attributes):
    inputs = [build.variable(ir.DataType.from_numpy(each.dtype), each.shape) for each in arrays]
    result, formulas = op(name, *inputs, **attributes), Formulas(OPSETS)
    given = {value: formulas.symbolic(each, value.dtype) for value, each in zip(inputs, arrays, strict=True)}
    return agrees(formulas, derive(formulas, result, given), *Region(inputs, [result], OPSETS)(*arrays))


@pytest.mark.parametrize(("name", "arrays", "attributes"), EXACT)
def test_a_meaning_is_what_onnxruntime_computes(name, arrays, attributes):
    assert elementwise(name, arrays, attributes) == (True, True)


def test_each_meaning_is_tested():
    assert {name.removeprefix("Bitwise") for name in meanings._MEANINGS} <= {name for name, *_ in EXACT}


@pytest.mark.parametrize("name", meanings._BOUNDS)
def test_a_bound_allows_what_onnxruntime_computes_and_proves_no_more(name):
    arrays = (np.float32([0.25, 1, 7]), np.float32([2]))[: 1 + (name == "Pow")]

    assert elementwise(name, arrays, {}) == (True, False)


def seen(position):
    return op("Cast", op("LessOrEqual", np.arange(SLOTS), position), to=INT64.value)


def clipped(position):
    return op("Min", position, np.array([SLOTS - 1]))


@pytest.mark.parametrize(
    "make",
    [
        lambda at: op("Gather", np.arange(40) // 7, at),
        lambda at: op("Gather", np.tri(40, SLOTS, dtype=bool), at),
        lambda at: op("Gather", op("Div", np.arange(SLOTS), op("Add", at, np.array([1]))), clipped(at)),
        lambda at: op("GatherND", np.arange(40) * 3, op("Unsqueeze", at, [1])),
        lambda at: op("GatherElements", np.arange(80).reshape(2, 40) * 3, op("Expand", at, [2, 1]), axis=-1),
        lambda at: op("Trilu", np.ones((2, SLOTS), np.float32), op("Squeeze", at), upper=0),
        lambda at: op("CumSum", op("Add", np.zeros(SLOTS, np.int64), at), np.array(0), exclusive=1),
        lambda at: op("ReduceMax", op("Add", np.array([4, -1, 2]), at)),
        lambda at: op("Pad", seen(at), [2, 0]),
        lambda at: op("Transpose", op("Tile", op("Unsqueeze", seen(at), [0]), [2, 1])),
        lambda at: op("MatMul", op("Unsqueeze", seen(at), [1]), np.array([[2, 3]])),
    ],
)
def test_a_formula_holds_at_each_position(make):
    position, formulas = build.variable(INT64, (1,)), Formulas(OPSETS, [SLOTS])
    result, start = make(position), formulas.whole("start")
    derived = derive(formulas, result, {position: formulas.tensor([1], lambda _: start)})
    region = Region([position], [result], OPSETS)

    for each in (0, 3, 8, 30):
        assert agrees(formulas, derived, *region(np.array([each])), start == each) == (True, True)


def frozen(**traits):
    return Model("frozen", **{"rows": 1, "slots": 40, "reach": 640, **traits})


@pytest.mark.thorough
@pytest.mark.parametrize(
    "model",
    [
        frozen(tokens=1, rule="(q < 320) | (k // 16 % 3 == h)"),
        frozen(tokens=1, slots=12, rule="blocks(3, 37, k)"),
        frozen(tokens=3, slots=12, rule="(k < q - 401) | (k > q - 401)"),
        frozen(tokens=1, padding="keys", rule="qc // 50 == kc // 50"),
        frozen(tokens=1, positions="input", rule="qp // 50 == kp // 50"),
        frozen(encoding="rotary", long_after=96),
        frozen(rule="k >= n - 262"),
        frozen(ahead="(k == q + 1) & (q > 160)"),
        frozen(bias="k - n"),
        frozen(padding="keys", ahead="(k == q + 9) & (q > 300)"),
        Model("whole", reach=640, padding="both"),
        Model("whole", reach=640, rule="(q < 320) | (k // 16 % 3 == h)"),
    ],
    ids=repr,
)
def test_what_turns_late_or_by_an_input_is_kept(model):
    assert law.judge(Case(model)).kind == "right"


@pytest.mark.parametrize(
    "model",
    [
        *(frozen(mixers=(each,)) for each in (Capacity(16), Shift(5), Shift(-30), Convolution(2, 7), Mean())),
        frozen(positions="skipping"),
        frozen(padding="keys", ahead="k == q + 9"),
        Model("whole", ahead="(k == q + 1) & (q > 500)"),
    ],
    ids=repr,
)
def test_what_mixes_the_tokens_of_a_call_is_refused(model):
    assert law.judge(Case(model)).kind == "refused"


@pytest.mark.parametrize(
    "model", [Model("whole", seed=3793, padding="both"), Model("growing", seed=858, padding="both")], ids=repr
)
def test_what_padding_itself_gives_is_not_verified(model):
    assert law.judge(Case(model, {"verify": True})).kind == "right"


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["whole", "growing"])
@pytest.mark.parametrize(
    "traits", [{"padding": "keys", "rule": "qc // 8 == kc // 8"}, {"positions": "input", "rule": "qp // 8 == kp // 8"}]
)
def test_chunks_that_an_input_places_need_a_cache_length(form, traits):
    model = Model(form, **traits)

    assert "--cache-length" in law.judge(Case(model)).detail
    assert law.judge(Case(model, {"cache_length": 128, "verify": True})).kind == "right"


def test_a_mask_that_reads_a_context_is_refused_by_name():
    case = Case(frozen(ahead="k < prefix"), {"role": {"prefix_length": "context"}})

    assert law.judge(case).kind == "refused"
