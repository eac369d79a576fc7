"""Each row of the operator table says what onnxruntime does."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from operator_samples import SAMPLES, Draw

from onnx_cachefix.graph import build
from onnx_cachefix.graph.ort import VERSION
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.operators.axes import Use, along
from onnx_cachefix.operators.mapper import Axes, Mapped, Mapper
from onnx_cachefix.operators.table import TABLE

OPSET = 24
# Operators of a later opset, which onnxruntime has run since this release.
LATER = dict.fromkeys(("CumProd", "BitCast"), (26, (1, 32)))
ROWS, TOKENS = 2, 3


class Trial:
    """A sample as a node on constants, with its results."""

    def __init__(self, name, sample):
        self.row, self.arrays, self.varying = TABLE[name], sample.inputs, sample.varying
        self.opsets = {"": LATER.get(name, [OPSET])[0], "com.microsoft": 1}
        values = [None if each is None else build.literal(each) for each in self.arrays]
        self.node = build.multi_op(name, sample.outputs, *values, **sample.attributes)[0].producer()
        self.results = self.run(self.arrays)
        for value, result in zip(self.node.outputs, self.results, strict=True):
            build.typed(value, ir.DataType.from_numpy(result.dtype), result.shape)

    def run(self, arrays):
        return Region([], build.like(self.node, *arrays), self.opsets)()


def along_factor(array, term, factors, number, indices):
    """The array with `indices` taken along one factor, wherever it has that."""
    if all(len(own) < 2 for own in term):
        return next((np.take(array, indices, axis) for axis, own in enumerate(term) if number in own), array)
    flat = [each for own in term for each in own]
    split = array.reshape([factors[each].size for each in flat])
    return np.take(split, indices, flat.index(number)).reshape(array.shape) if number in flat else array


def assert_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one.astype(np.float64), other.astype(np.float64), rtol=1e-4, atol=1e-4)


def assert_axes_hold(trial, rng):
    """Along an ALIKE factor, any choice of the inputs' elements gives that choice of the outputs'. Sums commute."""
    relation = trial.row.axes(trial.node)
    for number, (size, use) in enumerate(relation.factors):
        if size > 1 and use in (Use.ALIKE, Use.SUMMED):
            # Unlike a permutation, one that leaves an element out shows a Softmax or a norm.
            indices = np.roll(np.arange(size), 1) if use is Use.SUMMED else np.r_[1, rng.integers(1, size, size - 1)]
            inputs, outputs = (
                [
                    along_factor(array, term, relation.factors, number, indices)
                    for array, term in zip(*side, strict=True)
                ]
                for side in ((trial.arrays, relation.inputs), (trial.results, relation.outputs))
            )
            assert_close(trial.run(inputs), outputs)


def assert_data_is_passed_on(trial):
    if indices := trial.row.data(trial.node):
        assert np.isin(trial.results[0], np.concatenate([trial.arrays[index].ravel() for index in indices])).all()


def assert_expansion_agrees(trial):
    if trial.row.expand:
        assert_close(
            Region([], [trial.row.expand(trial.node, Shapes(trial.opsets))], trial.opsets)(), trial.results[:1]
        )


def assert_mapping_agrees(trial, rng):
    """Mapped over rows and tokens, the node gives each token what it gives that one alone."""
    if not (trial.row.vmap and trial.varying):
        return
    # Each token has the sample's own elements, turned along the first axis by a number of its own.
    turns = [[rng.integers(4) + token for token in range(TOKENS)] for _ in range(ROWS)]
    stacks = {
        n: np.array([[np.roll(trial.arrays[n], turn, 0) for turn in row] for row in turns]) for n in trial.varying
    }
    given = {n: build.variable(ir.DataType.from_numpy(stack.dtype), stack.shape) for n, stack in stacks.items()}
    inputs = {trial.node.inputs[n]: Mapped(given[n], trial.arrays[n].shape, per_row=True) for n in stacks}
    trial.row.vmap(mapper := Mapper(Axes(ROWS, TOKENS, inputs)), trial.node)
    outputs = [
        mapper.view(value, result.shape) for value, result in zip(trial.node.outputs, trial.results, strict=True)
    ]

    mapped = Region(list(given.values()), outputs, trial.opsets)(*stacks.values())

    for place in ((0, 0), (ROWS - 1, TOKENS - 1)):
        alone = trial.run([stacks[n][place] if n in stacks else array for n, array in enumerate(trial.arrays)])
        assert_close([each[place] for each in mapped], alone)


def test_each_row_has_a_sample():
    assert sorted(TABLE) == sorted(SAMPLES)


@pytest.mark.parametrize("name", TABLE)
@settings(max_examples=3, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32))
def test_a_row_says_what_onnxruntime_does(name, seed):
    if name in LATER and LATER[name][1] > VERSION:
        pytest.skip("this onnxruntime lacks the operator")
    draw = Draw(seed)
    for sample in SAMPLES[name]:
        trial = Trial(name, sample(draw))

        assert_axes_hold(trial, draw.rng)
        assert_data_is_passed_on(trial)
        assert_expansion_agrees(trial)
        assert_mapping_agrees(trial, draw.rng)


@pytest.mark.parametrize("name", ["Softmax", "CumSum", "Trilu", "LayerNormalization", "InstanceNormalization", "LRN"])
def test_a_row_that_overlooks_mixing_is_caught(name):
    trial = Trial(name, SAMPLES[name][0](draw := Draw(0)))
    trial.row = replace(trial.row, axes=lambda node: along(node, {}))

    with pytest.raises(AssertionError):
        assert_axes_hold(trial, draw.rng)


@pytest.mark.parametrize(
    ("name", "number", "alike"),
    [
        ("Gemm", 0, [True, False]),
        ("Gemm", 1, [False, True]),
        ("GatherND", 1, [True, False, True]),
        ("BatchNormalization", 0, [True, True, True]),
        ("Conv", 0, [True, False, True]),
        ("Conv", 2, [True, False, False]),
        ("Reshape", 1, [True, False, False, False, False]),
        ("Slice", 1, [True, False, True]),
    ],
)
def test_a_row_calls_alike_all_that_is(name, number, alike):
    """A row that called everything MIXED would pass the other tests, and refuse every model."""
    trial = Trial(name, SAMPLES[name][number](Draw(1)))

    relation = trial.row.axes(trial.node)

    assert [relation.is_alike(0, axis) for axis in range(len(alike))] == alike


def test_the_standard_operators_without_a_row_are_known():
    """None of these treats tokens by themselves at static shapes, but for those that folding takes out."""
    names = {
        each.name
        for each in onnx.defs.get_all_schemas_with_history()
        if not each.domain and each.since_version <= OPSET
    }
    folded = "Constant CastLike If SplitToSequence ConcatFromSequence"
    of_images = "AffineGrid CenterCropPad Col2Im DeformConv GlobalLpPool GridSample ImageDecoder MaxRoiPool"
    of_images += " MaxUnpool NonMaxSuppression Resize RoiAlign Upsample"
    of_signals = "BlackmanWindow DFT HammingWindow HannWindow MelWeightMatrix STFT"
    of_any_size = "Compress NonZero Unique Loop Scan ReverseSequence"
    others = "Bernoulli Multinomial Det MeanVarianceNormalization NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"
    others += " Scatter TfIdfVectorizer RegexFullMatch"
    prefixes = ("Random", "Sequence", "Optional", "String")

    missing = {name for name in names - TABLE.keys() if not name.startswith(prefixes)}

    assert missing == set(" ".join((folded, of_images, of_signals, of_any_size, others)).split())
