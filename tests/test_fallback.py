"""What cannot be freed stays an integer with a reason, and what cannot be fixed is refused."""

import numpy as np
import onnx
import pytest
import synthetic
from effects import LATE_EFFECTS
from onnx import TensorProto
from support import Case, assert_follows, assert_matches, assert_refused, run, save, write_configuration
from synthetic import Spec

import onnx_cachefix
from onnx_cachefix import UnfixableError

EXPORTED = {"batch_size": 1, "sequence_length": 1, "cache_length": 40}
# A factor on the scores that depends on the position.
ODD = Spec(length=40, effects=(LATE_EFFECTS["factor on the scores"],), signature=True)


def fix_spec(spec, out, **options):
    return onnx_cachefix.fix(
        save(synthetic.build(spec), out.with_name("model.onnx")), out, assume_complete=True, **options
    )


def softmax_and_neighbours(model):
    at = [node.op_type for node in model.graph.node].index("Softmax")
    return model.graph.node[at - 1 : at + 2]


@pytest.fixture
def odd(tmp_path):
    return save(synthetic.build(ODD), tmp_path / "model.onnx")


@pytest.mark.parametrize("options", [{}, {"target": "onnxruntime", "last_token_logits": True}])
def test_attention_that_fits_no_record_works_at_the_exported_sizes(options, odd, out):
    report = onnx_cachefix.fix(odd, out, **options)

    assert report["dimensions"] == EXPORTED
    assert "Mul node '" in report["warnings"][0]
    onnx.checker.check_model(out, full_check=True)
    assert_follows(out, *synthetic.reference(ODD, 40), batch=1, chunks=[1])


def test_a_fallback_converts_too(odd, out):
    onnx_cachefix.fix(odd, out, dtype="float16")

    tokens, logits, _ = synthetic.reference(ODD, 40)
    assert_follows(out, tokens, logits, 0.05 * logits.std(), batch=1, chunks=[1])


def test_strict_fails_unless_the_sizes_are_pinned(odd, out):
    assert_refused(run(odd, "-o", out, "--strict"), 4, "batch_size stays 1", "--strict")
    assert not out.exists()
    assert onnx_cachefix.fix(odd, out, strict=True, **EXPORTED)["warnings"] == []


@pytest.mark.parametrize("options", [{"batch_size": 2}, {"cache_length": 41}, {"per_row_positions": True}])
def test_a_fallback_refuses_what_it_cannot_give(options, odd, out):
    with pytest.raises(UnfixableError, match="Mul node"):
        onnx_cachefix.fix(odd, out, **options)


def test_a_fallback_is_no_use_to_a_runtime(odd, tmp_path):
    with pytest.raises(UnfixableError, match="needs free sizes"):
        onnx_cachefix.fix(odd, tmp_path / "out", target="genai", config=write_configuration(tmp_path / "c"))


def test_a_roll_that_the_optimiser_folded_away_is_not_guessed(out):
    case = Case("hand-rolling")
    report = onnx_cachefix.fix(case.model, out, assume_complete=True)

    assert report["dimensions"] == {"batch_size": None, "sequence_length": None, "cache_length": 12}
    assert_matches(out, case, length=12)


def test_an_operator_without_a_rule_leaves_the_cache_length_free(out):
    def determinant(g, x):
        return g.Mul(x, g.Tanh(g.Det(g.Reshape(x, [4, 4]))))

    report = fix_spec(Spec(extra=determinant), out)

    assert report["dimensions"] == {"batch_size": 1, "sequence_length": 1, "cache_length": None}
    assert "Det node" in report["warnings"][0]


def test_shapes_that_depend_on_values_leave_the_cache_length_free(out):
    def positive_part(g, x):
        return g.Mul(x, g.Tanh(g.ReduceSum(g.Compress(x, g.Reshape(g.Greater(x, 0.0), [-1])), keepdims=0)))

    assert fix_spec(Spec(extra=positive_part), out)["dimensions"]["batch_size"] == 1


def test_logits_keep_their_shape_where_inference_loses_it(out):
    model, g = synthetic.build(Spec()), synthetic.Graph("list_")
    head = model.graph.node[-1]
    both = g.SequenceConstruct(head.input[0], g.Neg(head.input[0]))
    head.input[0] = g.SequenceAt(both, g.Squeeze(g.Mod("ids", 2)))
    model.graph.value_info.append(onnx.helper.make_tensor_sequence_value_info(both, TensorProto.FLOAT, None))

    report = onnx_cachefix.fix(
        save(g.insert(model, before=head), out.with_name("model.onnx")), out, assume_complete=True
    )

    assert report["after"]["outputs"][0]["shape"] == [1, 1, synthetic.VOCABULARY]
    onnx.checker.check_model(out, full_check=True)


def test_scores_that_the_values_shift_work_at_the_exported_sizes(out):
    model, g = synthetic.build(Spec(layers=1)), synthetic.Graph("bias_")
    _, softmax, mix = softmax_and_neighbours(model)
    softmax.input[0] = g.Add(softmax.input[0], g.Transpose(g.ReduceMean(mix.input[1], [3]), perm=[0, 1, 3, 2]))

    report = onnx_cachefix.fix(
        save(g.insert(model, before=softmax), out.with_name("model.onnx")), out, assume_complete=True
    )

    assert report["verified"] and report["dimensions"] == {**EXPORTED, "cache_length": 12}


@pytest.mark.parametrize(
    "mixing",
    [
        lambda g, x: g.Softmax(x, axis=0),
        lambda g, x: g.CumSum(x, 1),
        lambda g, x: g.Sub(x, g.ReduceMean(x, [0])),
        lambda g, x: g.Slice(x, [-1], [-9], [0], [-1]),
        lambda g, x: g.Gather(x, [1, 0], axis=1),
        lambda g, x: g.Mul(x, np.array([1.0, 2.0]).reshape(2, 1, 1)),
        lambda g, x: g.Transpose(x, perm=[1, 0, 2]),
    ],
)
def test_an_export_that_mixes_its_rows_or_tokens_keeps_them(mixing, out):
    report = fix_spec(Spec(batch=2, tokens=2, extra=mixing), out, verify=False)

    assert report["dimensions"] == {"batch_size": 2, "sequence_length": 2, "cache_length": 12}


def test_a_mask_that_changes_past_the_exported_cache_keeps_its_length(out):
    def forgets_one(g, seen, position):
        return g.And(seen, g.Or(g.Less(position, 100), np.arange(12) != 3))

    report = fix_spec(Spec(mask=forgets_one), out)

    assert report["dimensions"] == {"batch_size": None, "sequence_length": None, "cache_length": 12}


def test_a_wide_window_is_found_although_empty_rows_are_unmasked(out):
    def unmask_empty(g, seen, _):
        return g.Or(seen, g.Equal(g.ReduceSum(g.Cast(seen, to=TensorProto.INT64), [1]), 0))

    report = fix_spec(Spec(window=3000, mask=unmask_empty), out)

    assert [layer["window"] for layer in report["layers"]] == [3000, 3000]


def test_a_one_hot_position_table_keeps_the_cache_length(out):
    def learned_position(g, _):
        one_hot = g.Cast(g.Equal(np.arange(12)[None], g.Unsqueeze("position", [1])), to=TensorProto.FLOAT)
        return g.MatMul(one_hot, np.random.default_rng(0).standard_normal((12, 16)))

    assert fix_spec(Spec(extra=learned_position), out)["dimensions"]["cache_length"] == 12


def test_a_write_that_adds_to_old_contents_is_refused(out):
    with pytest.raises(UnfixableError, match="never written"):
        fix_spec(Spec(reduction="add"), out)


@pytest.mark.parametrize("write", ["added", "incremented"])
def test_a_cache_that_is_written_by_adding_must_be_empty(write, out):
    spec = Spec(write=write)
    fix_spec(spec, out, strict=True)
    assert_follows(out, *synthetic.reference(spec, 12))

    with pytest.raises(UnfixableError, match="not empty"):
        fix_spec(Spec(write=write, leftover=1.0), out, verify=False)


@pytest.mark.parametrize("marked", [0, 1])
@pytest.mark.parametrize("flagged", ["scores", "values"])
def test_a_frozen_flag_for_each_slot_is_refused(flagged, marked, out):
    model, g = synthetic.build(Spec(layers=1)), synthetic.Graph("flag_")
    flags = g.ScatterND(1.0 * (np.arange(12) < marked), g.Unsqueeze("position", [1]), [1.0])
    hide, _, mix = softmax_and_neighbours(model)
    reader = hide if flagged == "scores" else mix
    reader.input[1] = g.Mul(reader.input[1], flags if flagged == "scores" else g.Unsqueeze(flags, [1]))

    with pytest.raises(UnfixableError, match="frozen buffer"):
        onnx_cachefix.fix(save(g.insert(model, before=reader), out.with_name("model.onnx")), out)


@pytest.mark.parametrize(("length", "tokens", "marked"), [(12, 1, 0), (12, 1, 1), (12, 1, 9), (12, 3, 3), (40, 2, 30)])
def test_a_mask_that_is_itself_a_frozen_buffer_is_refused(length, tokens, marked, out):
    """Tracing, or a run before the export, leaves the first slots marked."""

    def marks_filled_slots(g, seen, position):
        return g.And(seen, g.ScatterND(np.arange(length) < marked, position, [True] * tokens))

    with pytest.raises(UnfixableError, match="frozen buffer"):
        fix_spec(Spec(length=length, tokens=tokens, mask=marks_filled_slots), out, verify=False)


def test_attention_that_is_matched_to_no_write_is_refused(out):
    model = synthetic.build(Spec())
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([[0]]), "slot_zero"))
    for node in [node for node in model.graph.node if node.op_type == "ScatterND"][2:]:
        node.input[1] = "slot_zero"

    with pytest.raises(UnfixableError, match="matched to no write"):
        onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out)
