"""What is measured of an encoder: the lengths that it takes, what its mask means, and what float16 cannot hold."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from pairs import T5
from support import FIXTURES, open_session, save
from tiny_encoders import BOOL, FLOAT, HIDE, ONES, RAW, STACKED, STRIDED, TOKENS, WIDTH, write_encoder

import onnx_cachefix
from onnx_cachefix import Decoder, UnfixableError, UsageError, VerificationError
from onnx_cachefix.frontends.encoder import paired_encoder
from onnx_cachefix.frontends.encoder_lengths import first_run, long_lengths
from onnx_cachefix.graph import build
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOAT as SINGLE
from onnx_cachefix.options import Options
from onnx_cachefix.run.encoding import checked_inputs, shown_states
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import Input, Role
from onnx_cachefix.targets.encoder import encoder_step

thorough = pytest.mark.thorough
DECODER = FIXTURES / "inputs" / "tf5.27-t5-mask" / "model.onnx"
LENGTHS = np.array([41, 23])
SHOWN = np.arange(41) < LENGTHS[:, None]
ADDITIVE = np.where(SHOWN, 0, -np.inf)

ZEROS = "bool[B, L] mask", f"keep = Not(mask) {HIDE}"
HALVED = "int64[B, L] mask", f"half = Slice(mask, at0, far, at1, at2) keep = Cast<to={BOOL}>(half) {HIDE}"
BELOW = f"end = Unsqueeze(kept, at1) keep = Less(at, end) {HIDE}"
HALVED_LENGTHS = "int64[B] mask", f"kept = Div(mask, two) {BELOW}"
POOL = "t = Transpose<perm=[0, 2, 1]>(z) p = AveragePool<kernel_shape=[2], strides=[2]>(t) "
POOL += "states = Transpose<perm=[0, 2, 1]>(p)"
# The encoder, what a user gives it for `SHOWN`, and how many states of the second row are no padding.
MASKS = {
    "ones": ((TOKENS, ONES), SHOWN, 23),
    "zeros": ((TOKENS, ZEROS), ~SHOWN, 23),
    "float ones": (
        (TOKENS, ("float[B, L] mask", "pad = Sub(unit, mask) u = Unsqueeze(pad, at1) bias = Mul(u, hidden)")),
        SHOWN,
        23,
    ),
    "float zeros": ((TOKENS, ("float[B, 1, L] mask", "bias = Mul(mask, hidden)")), ~SHOWN[:, None], 23),
    "additive": ((TOKENS, ("float[B, 1, L] mask", "bias = Identity(mask)")), ADDITIVE[:, None], 23),
    "lengths": ((TOKENS, ("int64[B] mask", f"kept = Identity(mask) {BELOW}")), LENGTHS, 23),
    "summed zeros": (
        (TOKENS, ("int64[B, L] mask", f"n = ReduceSum<keepdims=0>(mask, at1) kept = Sub(count, n) {BELOW}")),
        ~SHOWN,
        23,
    ),
    "shares": (
        (
            TOKENS,
            (
                "float[B] mask",
                f"n = CastLike(count, unit) m = Mul(mask, n) r = Round(m) kept = CastLike(r, one) {BELOW}",
            ),
        ),
        LENGTHS / 41,
        23,
    ),
    "strided": ((STRIDED, HALVED), SHOWN, 12),
    "strided lengths": ((STRIDED, ("int64[B] mask", f"n = Add(mask, one) kept = Div(n, two) {BELOW}")), LENGTHS, 12),
    "pooled": (
        (
            STRIDED,
            (
                "float[B, L] mask",
                "u = Unsqueeze(mask, at1) p = MaxPool<kernel_shape=[3], strides=[2], pads=[1, 1]>(u) "
                f"keys = Cast<to={BOOL}>(p) bias = Where(keys, nought, hidden)",
            ),
        ),
        SHOWN,
        12,
    ),
    "returned lengths": (
        (TOKENS, ONES, "y = Identity(x)", f"{POOL} n = ReduceSum<keepdims=0>(mask, at1) ends = Div(n, two)"),
        SHOWN,
        11,
    ),
    "latents": ((TOKENS, ONES, "y = Identity(x)", "states = Identity(z)", "latents"), SHOWN, 32),
}


def paired(path):
    context = Input(build.variable(SINGLE, [1, "length", WIDTH], "states"), Role.CONTEXT)
    return paired_encoder(path, SimpleNamespace(step=Step((context,), (), {})))


def data_for(encoder, length=41):
    return encoder.sample(2, 5, length)[0]


def seen_by(encoder, **given):
    inputs = checked_inputs(encoder, {"data": data_for(encoder), **given})
    return shown_states(encoder, inputs, encoder.run(inputs))


@pytest.mark.parametrize("name", MASKS)
def test_what_a_mask_means_is_measured(name, tmp_path):
    parts, mask, count = MASKS[name]
    encoder = paired(write_encoder(tmp_path / "encoder.onnx", *parts))

    seen = seen_by(encoder, mask=mask)

    assert seen[0].all() and seen[1].tolist() == [index < count for index in range(seen.shape[1])]
    np.testing.assert_allclose(encoder.unpadded(data_for(encoder))[1][0], mask[0])
    assert encoder.traits.shares_mask == (name in ("ones", "float ones"))


@pytest.mark.parametrize("rule", ["LessOrEqual(gap, zero)", "LessOrEqual(distance, two)"], ids=["causal", "local"])
@pytest.mark.parametrize("name", ["ones", "zeros"])
def test_a_mask_is_measured_under_other_attention(rule, name, tmp_path):
    (front, (declared, nodes)), mask, _ = MASKS[name]
    rule = f"column = Unsqueeze(at, at1) gap = Sub(at, column) distance = Abs(gap) near = {rule} both = And(keys, near)"
    nodes = nodes.replace("bias = Where(keys,", f"{rule} bias = Where(both,")

    encoder = paired(write_encoder(tmp_path / "encoder.onnx", front, (declared, nodes)))

    np.testing.assert_array_equal(seen_by(encoder, mask=mask), SHOWN)


def test_a_second_input_that_is_no_mask_is_refused(tmp_path):
    types = "int64[B, L] kinds", "bias = Identity(nought)"
    path = write_encoder(tmp_path / "encoder.onnx", TOKENS, types, "e = Gather(places, kinds) y = Add(x, e)")

    with pytest.raises(UnfixableError, match="'kinds' is neither a padding mask nor lengths"):
        paired(path)


def test_states_that_have_their_rows_second_are_refused(tmp_path):
    with pytest.raises(UsageError, match="rows first"):
        paired(write_encoder(tmp_path / "encoder.onnx", TOKENS, end="states = Transpose<perm=[1, 0, 2]>(z)"))


@pytest.mark.parametrize(
    ("name", "mask"),
    [("ones", SHOWN[:, :1]), ("ones", ADDITIVE), ("additive", SHOWN[:, None]), ("lengths", LENGTHS + 1)],
)
def test_a_mask_of_another_kind_is_refused(name, mask, tmp_path):
    encoder = paired(write_encoder(tmp_path / "encoder.onnx", *MASKS[name][0]))

    with pytest.raises(UsageError, match="'mask' must have the shape"):
        seen_by(encoder, mask=mask)


@pytest.mark.parametrize(
    ("front", "positions", "usual", "longest"),
    [
        (RAW, "y = Identity(x)", range(32, 65), range(2049, 4096)),
        (STACKED, "y = Identity(x)", range(32, 65), range(2049, 4096)),
        (TOKENS, "e = Gather(places, at) y = Add(x, e)", range(8, 21), [20]),
        (STRIDED, "e = Gather(more_places, at) y = Add(x, e)", [32], [700]),
        (STRIDED, "y = Add(x, more_places)", [700], [700]),
        (RAW, "y = Reshape(x, kept_shape)", [41], [41]),
    ],
    ids=["least", "multiple", "short table", "long table", "undeclared size", "example's size"],
)
def test_an_encoder_is_sampled_at_lengths_that_it_takes(front, positions, usual, longest, tmp_path):
    encoder = paired(write_encoder(tmp_path / "encoder.onnx", front, positions=positions))

    _, _, (states,) = first_run(encoder, long_lengths(encoder), encoder.widened())

    assert encoder.encode(encoder.sample(1, seed=0)).shape[1] in usual and states.shape[1] in longest


def test_an_encoder_that_runs_at_no_length_is_refused(tmp_path):
    path = write_encoder(tmp_path / "encoder.onnx", STRIDED, ONES)

    with pytest.raises(UsageError, match="does not run at any length that was tried"):
        paired(path)


SINES = "e = Sin(turned) y = Add(x, e)"
COLUMN = f"real = Cast<to={FLOAT}>(at) column = Unsqueeze(real, at1)"
COUNTED = f"is = Less(zero, data) real = Cast<to={FLOAT}>(is) sum = CumSum(real, one) column = Unsqueeze(sum, at2)"


@pytest.mark.parametrize(
    "positions",
    [
        f"{COLUMN} turned = MatMul(column, rates) {SINES}",
        f"{COUNTED} turned = MatMul(column, rates) {SINES}",
        f"turned = Gather(angles, at) {SINES}",
        f"{COLUMN} moved = Add(x, column) turned = MatMul(moved, query) {SINES}",
    ],
    ids=["product", "counted from the ids", "table", "mixed with the data"],
)
def test_float16_leaves_positions_and_angles_whole(positions, tmp_path):
    encoder = paired(write_encoder(tmp_path / "encoder.onnx", TOKENS, positions=positions))
    inputs = encoder.sample(1, 0, 1000)

    step, _ = encoder_step(encoder, Options(dtype="float16"))

    (found,), wanted = Region(step.arguments, step.outputs, step.opsets)(*inputs), encoder.encode(inputs)
    assert np.abs(found - wanted).max() < 0.02 * wanted.std()
    assert step.outputs[0].dtype != SINGLE or "moved" in positions


def test_float16_leaves_a_sum_over_the_length_whole(tmp_path):
    total = "a = Abs(x) b = Transpose<perm=[0, 2, 1]>(a) total = MatMul(b, a) w = Softmax(total) y = MatMul(x, w)"

    step, _ = encoder_step(
        paired(write_encoder(tmp_path / "e.onnx", TOKENS, positions=total)), Options(dtype="float16")
    )

    assert [node.outputs[0].dtype for node in step.nodes() if node.outputs[0].name == "total"] == [SINGLE]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("strided", {"verify": False}),
        *(pytest.param(name, {"dtype": "float16"}, marks=thorough) for name in MASKS),
        pytest.param("zeros", {"quantize": "int8", "split_context": True}, marks=thorough),
        pytest.param("strided lengths", {"quantize": "int8", "target": "onnxruntime"}, marks=thorough),
    ],
    ids=str,
)
def test_the_decoder_gets_the_padding_of_the_states(name, flags, tmp_path, out):
    parts, mask, count = MASKS[name]
    source = write_encoder(tmp_path / "source.onnx", *parts)
    onnx_cachefix.fix(DECODER, out, encoder=source, **flags)
    encoder, tokens = paired(source), [[0, 7, 9]] * 2
    given = {"data": data_for(encoder), "mask": mask}
    feeds = {value.name: given[value.name].astype(value.dtype.numpy()) for value in encoder.model.inputs}
    (states,) = open_session(source).run(["states"], feeds)
    seen = np.arange(states.shape[1]) < np.array([[states.shape[1]], [count]])

    found, unmasked, wanted = (
        Decoder(out, batch_size=2, context=context).feed(tokens)
        for context in (
            given,
            {"data": given["data"]},
            {"encoder_hidden_states": states, "encoder_attention_mask": seen},
        )
    )

    limit = wanted.std() * (1e-4 if "verify" in flags else 0.1)
    assert np.abs(found - wanted).max() < limit and np.abs(unmasked - wanted)[0].max() < limit


def test_padding_that_cannot_be_mapped_is_refused(tmp_path, out):
    zeroed = f"u = Unsqueeze(keep, at2) w = Where(u, z, nought) {POOL.replace('(z)', '(w)')}"
    source = write_encoder(tmp_path / "source.onnx", TOKENS, ONES, end=zeroed)
    onnx_cachefix.fix(DECODER, out, encoder=source, verify=False)
    data = data_for(paired(source))

    decoder = Decoder(out, batch_size=2, context={"data": data, "mask": np.ones_like(SHOWN)})

    with pytest.raises(UsageError, match="does not show which of its states 'mask' makes padding"):
        decoder.reset({"data": data, "mask": SHOWN})


def test_a_decoder_whose_mask_is_1_for_padding_never_has_it_filled_in(tmp_path, out):
    model, name = onnx.load(DECODER), "encoder_attention_mask"
    for node in model.graph.node:
        node.input[:] = ["kept" if each == name else each for each in node.input]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1), "whole"))
    model.graph.node.insert(0, onnx.helper.make_node("Sub", ["whole", name], ["kept"]))
    for value in (model.graph.input[1], model.graph.input[3]):
        value.type.tensor_type.shape.dim[1].dim_value = 10
    del model.graph.value_info[:]

    with pytest.raises(UnfixableError, match=f"'{name}' does not hide the states"):
        onnx_cachefix.fix(save(model, tmp_path / "decoder.onnx"), out, encoder=T5.encoder, verify=False)
    assert onnx_cachefix.fix(tmp_path / "decoder.onnx", out)["roles"][name] == "context"


@pytest.mark.parametrize("target", ["optimum", pytest.param("transformers-js", marks=thorough)])
def test_a_folder_refuses_a_mask_that_its_runtime_would_misuse(target, tmp_path):
    with pytest.raises(UnfixableError, match="the encoder's 'mask' is not such a mask"):
        T5.fix(tmp_path, target, encoder=write_encoder(tmp_path / "source.onnx", TOKENS, ZEROS), verify=False)


@thorough
def test_verify_finds_a_fault_that_only_a_long_input_shows(tmp_path, out):
    source = write_encoder(tmp_path / "source.onnx", TOKENS, ZEROS, "e = Gather(more_places, at) y = Add(x, e)")
    report = onnx_cachefix.fix(DECODER, out, encoder=source)
    assert "up to 700 states" in str(report["verification"]["notes"])
    model = onnx.load(written := out.with_suffix(".encoder.onnx"))
    table = next(each for each in model.graph.initializer if each.name == "more_places")
    table.raw_data = table.raw_data[: -4 * WIDTH] + bytes(4 * WIDTH)
    save(model, written)

    with pytest.raises(VerificationError, match="at 700 states"):
        onnx_cachefix.verify(DECODER, out, encoder=source)


@thorough
def test_what_was_measured_outlasts_a_second_fix(tmp_path, out):
    source = write_encoder(tmp_path / "source.onnx", STRIDED, HALVED_LENGTHS)
    onnx_cachefix.fix(DECODER, out, encoder=source, verify=False)
    onnx_cachefix.fix(out, tmp_path / "again.onnx", split_context=True)
    context = {"data": data_for(paired(source), 42), "mask": [42, 23]}

    first, second = (
        Decoder(each, batch_size=2, context=context).feed([[0]] * 2) for each in (out, tmp_path / "again.onnx")
    )

    np.testing.assert_allclose(second, first, atol=1e-4)
