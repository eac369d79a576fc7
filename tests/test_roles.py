"""Inputs and outputs that look like others: starts, adapters' numbers, defaults, hidden states."""

import json

import numpy as np
import onnx
import pasts
import pytest
import synthetic
import texts
from onnx import TensorProto, helper, numpy_helper
from support import FUSED, Driver, assert_refused, open_session, run, save
from synthetic import VOCABULARY, Effect, Spec

import onnx_cachefix
from onnx_cachefix import Decoder, UnfixableError

ADAPTERS = np.random.default_rng(2).standard_normal((3, 16, 16)) / 4
SPEAKERS = np.random.default_rng(3).standard_normal((3, 16))


def exported(out, spec, **inputs):
    """The decoder with further inputs, each given as its type and shape."""
    model = synthetic.build(spec)
    model.graph.input.extend(helper.make_tensor_value_info(name, *form) for name, form in inputs.items())
    return save(onnx.shape_inference.infer_shapes(model), out.with_name("model.onnx"))


def assert_last_logits(decoder, spec):
    ids, logits, tolerance = synthetic.reference(spec, 20)
    np.testing.assert_allclose(decoder.feed(ids), logits[:, -1], atol=tolerance)


@pytest.mark.parametrize("target", ["onnx", FUSED])
def test_one_exported_position_may_be_a_start_or_each_tokens(target, out):
    onnx_cachefix.fix(exported(out, Spec()), out, target=target, verify=False)
    ids, logits, tolerance = synthetic.reference(Spec(), 20)
    driver = Driver(out, 3, 20)

    for span, given in ((range(7), [0]), (range(7, 12), range(7, 12)), (range(12, 20), [12])):
        np.testing.assert_allclose(driver(ids[:, span], given), logits[:, span], atol=tolerance)
    with pytest.raises(RuntimeError, match="Reshape"):
        driver(ids[:, :1], [0, 1])


@pytest.mark.parametrize("shape", [[1], [1, 1]])
def test_an_adapters_number_is_no_position(shape, out):
    def adapt(g, x, _):
        return g.MatMul(x, g.Gather(ADAPTERS, g.Reshape("adapter", [1])))

    spec = Spec(effects=(Effect("x", adapt, lambda x: x @ ADAPTERS[[2, 0, 1]]),))

    report = onnx_cachefix.fix(
        exported(out, spec, adapter=(TensorProto.INT64, shape)), out, strict=True, assume_complete=True
    )

    assert report["roles"]["adapter"] == "context" and report["max_positions"] is None
    assert_last_logits(Decoder(out, batch_size=3, context={"adapter": np.reshape([2, 0, 1], [3, *shape[1:]])}), spec)


def test_the_length_of_a_prefix_is_no_second_position(out):
    spec = Spec(mask=lambda g, seen, _: g.Or(seen, g.Less(g.Range(0, g.Gather(g.Shape(seen), -1), 1), "prefix")))

    assert_refused(run(exported(out, spec, prefix=(TensorProto.INT64, [1])), "-o", out), 4, "--role prefix=context")


def test_all_unclear_roles_are_asked_for_at_once(out):
    def add(g, x, _):
        return g.Add(g.Add(x, g.Gather(SPEAKERS, "speaker")), g.Gather(SPEAKERS[:2], "segment"))

    ids = (TensorProto.INT64, [1, 1])
    source = exported(out, Spec(effects=(Effect("x", add, None),)), speaker=ids, segment=ids)
    assert_refused(run(source, "-o", out), 4, "--role speaker=context", "--role segment=tokens")

    roles = "--role=speaker=context", "--role=segment=tokens"
    report = json.loads(run(source, "-o", out, *roles, "--assume-complete", "--json").stdout)

    assert list(report["roles"].values()) == ["tokens", "positions", "context", "tokens"]
    assert report["verified"] and report["max_positions"] is None


def adapted(matrix):
    return Spec(effects=(Effect("x", lambda g, x, _: g.Add(x, g.MatMul(x, "lora")), lambda x: x + x @ matrix),))


def with_default(out, matrix):
    model = onnx.load(exported(out, adapted(matrix), lora=(TensorProto.FLOAT, matrix.shape)))
    model.graph.initializer.append(numpy_helper.from_array(matrix.astype("f"), "lora"))
    return save(model, out.with_name("model.onnx"))


@pytest.mark.parametrize("default", [ADAPTERS[0], ADAPTERS[:1]], ids=["for all rows", "for each row"])
@pytest.mark.parametrize("target", ["onnx", "optimum"])
def test_an_input_with_a_default_stays_optional(default, target, out, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    folder = {"config": tmp_path} if target == "optimum" else {}
    onnx_cachefix.fix(with_default(out, default), out, target=target, strict=True, assume_complete=True, **folder)

    session = open_session(out / "model.onnx" if folder else out)
    assert [each.name for each in session.get_overridable_initializers()] == ["lora"]
    assert_last_logits(Decoder(out, batch_size=3), adapted(default))
    other = ADAPTERS if default.ndim == 3 else ADAPTERS[1]
    assert_last_logits(Decoder(out, batch_size=3, context={"lora": other}), adapted(other))


def test_a_default_for_one_row_serves_a_batch(out):
    onnx_cachefix.fix(with_default(out, ADAPTERS[:1]), out, verify=False)
    ids, logits, tolerance = synthetic.reference(adapted(ADAPTERS[:1]), 9)

    np.testing.assert_allclose(Driver(out, 3, 9)(ids, range(9)), logits, atol=tolerance)


def test_weights_that_are_all_listed_as_inputs_stay_weights(out):
    model = synthetic.build(Spec())
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )

    report = onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, verify=False, strict=True)

    assert list(report["roles"]) == ["ids", "position"]


@pytest.mark.parametrize("width", [16, VOCABULARY])
def test_the_logits_need_not_come_first(width, out):
    spec = Spec(width=width)
    model = synthetic.build(spec)
    hidden = model.graph.node[-1].input[0]
    model.graph.output.insert(0, helper.make_tensor_value_info(hidden, TensorProto.FLOAT, [1, 1, width]))

    report = onnx_cachefix.fix(
        save(model, out.with_name("model.onnx")), out, last_token_logits=True, assume_complete=True
    )

    assert [(each["name"], each["shape"][1]) for each in report["after"]["outputs"][:2]] == [
        (hidden, "sequence_length"),
        ("logits", 1),
    ]
    assert_last_logits(Decoder(out, batch_size=3), spec)


def test_the_user_may_name_the_logits(out):
    model = synthetic.build(Spec())
    model.graph.node.append(helper.make_node("Neg", ["logits"], ["draft"]))
    model.graph.output.insert(0, helper.make_tensor_value_info("draft", TensorProto.FLOAT, [1, 1, VOCABULARY]))
    source = save(model, out.with_name("model.onnx"))
    assert_refused(run(source, "-o", out, "--role", "ids=logits"), 2, "The outputs are: draft, logits")

    onnx_cachefix.fix(source, out, role="logits=logits", verify=False)

    assert_last_logits(Decoder(out, batch_size=3), Spec())


def with_number(out, form, graph, shape=()):
    """A decoder that adds what `graph(g, x)` makes of the input `number` to its embeddings."""
    spec = Spec(layers=1, effects=(Effect("x", lambda g, x, _: g.Add(x, graph(g, x)), None),))
    model = texts.build(spec, texts.Form(form))
    model.graph.input.append(helper.make_tensor_value_info("number", TensorProto.INT64, shape))
    return save(model, out.with_name("model.onnx"))


@pytest.mark.parametrize("form", ["whole", "growing"])
@pytest.mark.parametrize("shape", [[], [1], ["rows"], ["tokens"]], ids=str)
def test_a_speaker_is_not_taken_for_the_first_slot(form, shape, out):
    source = with_number(out, form, lambda g, _: g.Reshape(g.Gather(SPEAKERS, "number"), [-1, 1, 16]), shape)

    with pytest.raises(UnfixableError, match="--role number=context"):
        onnx_cachefix.fix(source, out, verify=False)


@pytest.mark.parametrize("form", ["whole", pytest.param("growing", marks=pytest.mark.thorough)])
def test_a_whole_text_starts_at_zero(form, out):
    table = np.random.default_rng(4).standard_normal((40, 16))
    source = with_number(out, form, lambda g, x: g.Gather(table, g.Add("number", g.Range(0, texts.count_of(g, x), 1))))
    onnx_cachefix.fix(source, out, role={"number": "start"}, verify=False)

    twin = Effect("x", None, lambda x: x + table[: x.shape[1]])
    assert_last_logits(Decoder(out, batch_size=3), Spec(layers=1, effects=(twin,)))


@pytest.mark.parametrize(
    "embed",
    [
        lambda g: g.Sin(g.Mul(g.Cast("number", to=TensorProto.FLOAT), SPEAKERS[0])),
        lambda g: g.MatMul(g.Cast(g.Equal("number", np.arange(3)), to=TensorProto.FLOAT), SPEAKERS),
    ],
    ids=["angles", "one-hot"],
)
def test_a_number_beside_a_frozen_exports_position_is_asked_about(embed, out):
    spec = Spec(effects=(Effect("x", lambda g, x, _: g.Add(x, embed(g)), None),))

    with pytest.raises(UnfixableError, match="--role number=context"):
        onnx_cachefix.fix(exported(out, spec, number=(TensorProto.INT64, [1])), out, verify=False)


def with_one_token(out, graph):
    """A growing export for one token, in which nothing but `graph(g, value)` reads `number` or embeds a position."""
    model = texts.build(
        Spec(layers=1, effects=(Effect("x", lambda g, x, _: graph(g, x), None),)), texts.Form("growing")
    )
    wave = next(node for node in model.graph.node if node.op_type == "Sin")
    wave.CopyFrom(helper.make_node("Constant", [], wave.output, value_float=0.0))
    model.graph.input.append(helper.make_tensor_value_info("number", TensorProto.INT64, [1]))
    return save(pasts.pinned(model, rows=1, tokens=1), out.with_name("model.onnx"))


@pytest.mark.parametrize(
    "embed",
    [
        lambda g: g.Gather(np.tile(SPEAKERS, (40, 1)), "number"),
        lambda g: g.MatMul(g.Cast(g.Equal("number", np.arange(3)), to=TensorProto.FLOAT), SPEAKERS),
        lambda g: g.Cast("number", to=TensorProto.FLOAT),
    ],
    ids=["table", "one-hot", "as it is"],
)
def test_a_speaker_is_asked_about_where_nothing_embeds_positions(embed, out):
    source = with_one_token(out, lambda g, x: g.Add(x, embed(g)))

    with pytest.raises(UnfixableError, match="--role number=context"):
        onnx_cachefix.fix(source, out, verify=False)


def test_a_number_that_gives_the_only_angles_is_the_position(out):
    source = with_one_token(
        out, lambda g, x: g.Add(x, g.Sin(g.Mul(g.Cast("number", to=TensorProto.FLOAT), SPEAKERS[0])))
    )

    assert onnx_cachefix.fix(source, out, verify=False)["roles"] == {"ids": "tokens", "number": "positions"}


def with_gains(out, form, shape):
    spec = Spec(
        layers=1,
        effects=(Effect("x", lambda g, x, _: g.Mul(x, g.Unsqueeze("gain", [-1]) if len(shape) < 3 else "gain"), None),),
    )
    model = texts.build(spec, texts.Form(form))
    model.graph.input.append(helper.make_tensor_value_info("gain", TensorProto.FLOAT, shape))
    return save(model, out.with_name("model.onnx"))


@pytest.mark.parametrize("form", ["whole", "growing"])
@pytest.mark.parametrize("shape", [["tokens"], ["rows", "tokens"], ["rows", "tokens", 1]], ids=len)
def test_a_float_for_each_token_is_named(form, shape, out):
    with pytest.raises(UnfixableError, match=r"'gain' has a value for each token.*--role gain=embeds"):
        onnx_cachefix.fix(with_gains(out, form, shape), out, verify=False)


@pytest.mark.thorough
def test_a_float_for_each_token_works_as_embeddings(out):
    report = onnx_cachefix.fix(with_gains(out, "growing", ["rows", "tokens", 1]), out, role="gain=embeds", strict=True)

    assert report["verification"]["evidence"] == "source"
