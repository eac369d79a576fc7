"""Each mapping rule, inside a decoder. Verification steps the source token by token, so it is independent of them."""

import numpy as np
import onnx
import pytest
import synthetic
from onnx import TensorProto
from support import save
from synthetic import Spec

import onnx_cachefix

FLOAT, INT64, MS = TensorProto.FLOAT, TensorProto.INT64, "com.microsoft"


def noise(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape)


def square(g, x):
    return g.Reshape(x, [-1, 4, 4])


def rows(g, x):
    return g.Reshape(x, [-1, 16])


def best(g, x, count):
    return g.TopK(x, [count], outputs=2)[1]


def order(g, x):
    """A permutation of 0..3 that depends on the one token."""
    return best(g, g.Slice(g.Reshape(x, [16]), [0], [4]), 4)


def over_all(g, x, reduction):
    old, new = g.Unsqueeze(x, [2]), g.Unsqueeze(g.Sin(x), [2])
    return g.ScatterElements(old, g.Expand(0, g.Shape(new)), new, axis=2, reduction=reduction)


def branches(g, x):
    def branch(operator):
        result = onnx.helper.make_tensor_value_info(f"{operator}_out", FLOAT, None)
        return onnx.helper.make_graph([onnx.helper.make_node(operator, [x], [result.name])], operator, [], [result])

    return g.If(g.Equal(g.Size(g.Shape(x)), 3), then_branch=branch("Sin"), else_branch=branch("Cos"))


def counted_position(g, x):
    ones = g.Expand([1], g.Add("position", 1))
    last = g.Gather(g.CumSum(ones, 0), [-1])
    return g.Gather(noise(4000, 16), last)


def reversed_list(g, parts, indices, **join):
    return g.ConcatFromSequence(g.SequenceConstruct(*(g.SequenceAt(parts, index) for index in indices)), **join)


def edited_list(g, x):
    parts = g.SequenceInsert(g.SequenceInsert(g.SequenceEmpty(), g.Sin(x)), g.Cos(x), 0)
    parts = g.SequenceErase(g.Identity(g.SequenceInsert(parts, g.Tanh(x), -1)), 0)
    return g.Sub(g.SequenceAt(parts, g.Sub(g.SequenceLength(parts), 1)), g.SequenceAt(parts, 0))


# These also work in an export of several rows and tokens.
ANY_SIZE = {
    "gelu": lambda g, x: g.Gelu(x, approximate="tanh"),
    "clip": lambda g, x: g.Clip(x, "", 0.5),
    "where": lambda g, x: g.Where(g.Greater(x, 0.0), x, noise(16)),
    "dropout": lambda g, x: g.Dropout(x, 0.5, False),
    "cast like": lambda g, x: g.Mul(x, g.CastLike(2, x)),
    "transpose": lambda g, x: g.Transpose(square(g, x), perm=[0, 2, 1]),
    "expand": lambda g, x: g.Expand(g.ReduceMax(square(g, x), [2]), [1, 4, 4]),
    "tile": lambda g, x: g.Tile(g.Slice(x, [0], [4], [2]), [1, 1, 4]),
    "reverse": lambda g, x: g.Slice(x, [-1], [-99], [-1], [-1]),
    "split": lambda g, x: g.Concat(*g.Split(x, [5, 11], axis=-1, outputs=2)[::-1], axis=2),
    "list of chunks": lambda g, x: reversed_list(g, g.SplitToSequence(x, 6, axis=-1), [2, 0, 1], axis=2),
    "list of given sizes": lambda g, x: reversed_list(g, g.SplitToSequence(x, [5, 11], axis=2), [-1, 0], axis=-1),
    "unbound list": lambda g, x: reversed_list(
        g, g.SplitToSequence(square(g, x), axis=1, keepdims=0), [3, 2, 1, 0], axis=-1, new_axis=1
    ),
    "unbound by a size": lambda g, x: reversed_list(
        g, g.SplitToSequence(square(g, x), 1, axis=2, keepdims=0), [1, 0, 3, 2], axis=-2, new_axis=1
    ),
    "edited list": edited_list,
    "empty slice": lambda g, x: g.Concat(g.Sin(x), g.Slice(x, [16], [99], [2]), axis=2),
    "pad": lambda g, x: g.Pad(g.Slice(x, [3], [16], [2]), [0, 0, 1, 0, 0, 2]),
    "trilu": lambda g, x: g.Trilu(square(g, x), upper=0),
    "reduce": lambda g, x: g.Div(x, g.Unsqueeze(g.ReduceL2(x, [-1], keepdims=0), [-1])),
    "softmax": lambda g, x: g.LogSoftmax(square(g, x), axis=1),
    "cumsum": lambda g, x: g.CumSum(g.Tanh(x), -1, reverse=1),
    "argmax": lambda g, x: g.Gather(noise(16, 16), g.ArgMax(x, axis=2, keepdims=0)),
    "one hot": lambda g, x: g.OneHot(g.ArgMin(x, axis=2, keepdims=0), 16, [0.0, 1.0]),
    "layer norm": lambda g, x: g.LayerNormalization(square(g, x), noise(4, 4), noise(4, 4), axis=1),
    "instance norm": lambda g, x: g.InstanceNormalization(square(g, x), noise(4), noise(4)),
    "conv": lambda g, x: g.Conv(g.Reshape(x, [-1, 16, 1]), noise(16, 16, 1) / 4),
    "gemm": lambda g, x: g.Gemm(rows(g, x), noise(16, 16), noise(16), alpha=0.3, beta=2.0),
    "gemm transposed": lambda g, x: g.Gemm(rows(g, x), noise(16, 16) / 4, noise(16), transB=1),
    "transposed weight": lambda g, x: g.MatMul(x, g.Transpose(noise(16, 16) / 4)),
    "weight on the left": lambda g, x: g.MatMul(noise(4, 4), square(g, x)),
    "vector product": lambda g, x: g.Mul(x, g.Unsqueeze(g.Tanh(g.MatMul(x, noise(16))), [-1])),
    "product of two": lambda g, x: g.Tanh(g.MatMul(square(g, x), square(g, g.Sin(x)))),
    "einsum": lambda g, x: g.Einsum(square(g, x), noise(4, 4, 4), equation="...hi,hio->...ho"),
    "gather": lambda g, x: g.Gather(x, np.arange(16)[::-1].reshape(2, 8).copy(), axis=2),
    "gather elements": lambda g, x: g.GatherElements(g.Sin(x), best(g, x, 16), axis=2),
    "the only element of an axis": lambda g, x: g.Gather(g.Unsqueeze(x, [2]), -1, axis=2),
    "scatter over all": lambda g, x: over_all(g, x, "none"),
    "add over all": lambda g, x: over_all(g, x, "add"),
    "scatter elements": lambda g, x: g.ScatterElements(x, best(g, x, 3), g.Slice(x, [0], [3], [2]), axis=2),
    "columns of a table": lambda g, x: g.Transpose(g.Gather(noise(4, 16), best(g, x, 4), axis=1), perm=[1, 2, 0, 3]),
    "rows of a table": lambda g, x: g.GatherND(noise(16, 16, 16), best(g, x, 2)),
    "quantised weight": lambda g, x: g.MatMul(x, g.DequantizeLinear((noise(16, 16) * 30).astype("i1"), 0.01)),
    "quantised activation": lambda g, x: g.DequantizeLinear(g.QuantizeLinear(x, 0.05, np.int8(0)), 0.05, np.int8(0)),
    "fast gelu": lambda g, x: g.FastGelu(x, noise(16), domain=MS),
    "fused matmul": lambda g, x: g.FusedMatMul(x, noise(16, 16), alpha=0.25, transB=1, domain=MS),
    "skip norm": lambda g, x: g.SkipLayerNormalization(x, g.Sin(x), noise(16), noise(16), domain=MS),
    "constant branch": branches,
}
ONE_TOKEN = {
    "gather by token": lambda g, x: g.Gather(g.Reshape(x, [2, 4, 2]), order(g, x), axis=1),
    "gather nd": lambda g, x: g.GatherND(g.Reshape(x, [4, 4]), g.Unsqueeze(order(g, x), [1])),
    "gather nd of pairs": lambda g, x: g.GatherND(g.Reshape(x, [2, 2, 4]), [[1, -1], [0, 0], [1, 0], [-2, 1]]),
    "scatter nd": lambda g, x: g.ScatterND(
        noise(4, 4), g.Unsqueeze(order(g, x), [1]), g.Reshape(x, [4, 4]), reduction="add"
    ),
    "scatter nd at fixed places": lambda g, x: g.ScatterND(
        g.Reshape(x, [2, 8]), [[1]], g.Slice(rows(g, x), [0], [8], [1])
    ),
    "batched weights": lambda g, x: g.ReduceSum(g.MatMul(x, noise(3, 16, 16) / 4), [0]),
    "scatter of nothing": lambda g, x: g.ScatterND(
        g.Reshape(x, [16, 1]), np.zeros((0, 1), int), g.Transpose(g.Slice(g.Sin(rows(g, x)), [16], [99], [1]))
    ),
    "empty slice joined": lambda g, x: g.Concat(
        g.Transpose(g.Slice(g.Reshape(x, [2, 8]), [8], [9], [1])), g.Reshape(x, [8, 2]), axis=0
    ),
    "token with position": lambda g, x: g.Concat(
        g.Slice(g.Reshape(x, [16]), [1], [16]), g.Cast("position", to=FLOAT), axis=0
    ),
    "range": lambda g, x: g.Sin(g.Cast(g.Range(g.Squeeze("position"), g.Add(g.Squeeze("position"), 16), 1), to=FLOAT)),
    "reduce everything": lambda g, x: g.Sub(x, g.ReduceMean(x, keepdims=0)),
    "counted position": counted_position,
}


def assert_freed(spec, out, **options):
    report = onnx_cachefix.fix(
        save(synthetic.build(spec), out.with_name("model.onnx")), out, strict=True, assume_complete=True, **options
    )
    assert report["verification"]["batch_sizes"][-1] >= 3
    onnx.checker.check_model(out, full_check=True)


@pytest.mark.parametrize("name", [*ANY_SIZE, *ONE_TOKEN])
def test_rule(name, out):
    assert_freed(Spec(layers=1, extra={**ANY_SIZE, **ONE_TOKEN}[name]), out)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ANY_SIZE)
def test_rule_in_an_export_of_several_rows_and_tokens(name, out):
    assert_freed(Spec(layers=1, batch=4, tokens=4, extra=ANY_SIZE[name]), out, per_row_positions=True)


@pytest.mark.parametrize("write", ["tensor", "product"])
def test_other_kinds_of_write(write, out):
    assert_freed(Spec(write=write, opset=24, batch=2, tokens=2), out)
