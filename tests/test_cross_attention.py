"""Cross-attention: the context's mask, its length, and the forms that the scores take."""

import numpy as np
import onnx
import pytest
import synthetic
from contract import Export, assert_equals_pytorch
from support import FUSED, reached_by, save

import onnx_cachefix
from onnx_cachefix import Decoder, UnfixableError, VerificationError

T5, MASKED, WHISPER = (Export("inputs", f"tf5.27-{name}") for name in ("t5", "t5-mask", "whisper"))
STATES, MASK = "encoder_hidden_states", "encoder_attention_mask"


def changed(model, name, change):
    """The model, in which all that read the value `name` read `change(graph, name)` instead."""
    readers, g = [node for node in model.graph.node if name in node.input], synthetic.Graph(f"{name}_changed_")
    new = change(g, name)
    for node in readers:
        node.input[:] = [new if each == name else each for each in node.input]
    return g.insert(model, before=readers[0])


@pytest.mark.parametrize("target", ["onnx", FUSED])
def test_the_context_file_takes_the_mask(target, out):
    report = onnx_cachefix.fix(MASKED.model, out, target=target, split_context=True)

    assert report["roles"][MASK] == "context_mask"
    assert [each["name"] for each in report["context"]["inputs"]] == [STATES, MASK]
    assert_equals_pytorch(out, MASKED, suffix="_other")


def test_a_decoder_without_the_mask_sees_all_of_the_context(out):
    onnx_cachefix.fix(MASKED.model, out, split_context=True, verify=False)
    arrays = MASKED.arrays()

    found = Decoder(out, batch_size=3, context={STATES: arrays[STATES]}).feed(arrays["tokens"])

    is_right = np.abs(found - arrays["logits"][:, -1]).max(axis=1) <= MASKED.tolerance()
    assert is_right.tolist() == arrays[MASK].all(axis=1).tolist() == [True, False, False]


def test_a_context_mask_that_is_not_honoured_is_caught(out):
    onnx_cachefix.fix(MASKED.model, out, verify=False)
    save(changed(onnx.load(out), MASK, lambda g, mask: g.Max(mask, 1)), out)

    with pytest.raises(VerificationError, match="is off by"):
        onnx_cachefix.verify(MASKED.model, out)


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda g, x: g.Slice(x, [0], [512], [1]), "Slice"),
        (lambda g, x: g.Div(x, g.Cast(g.Shape(x, start=1, end=2), to=onnx.TensorProto.FLOAT)), "Div"),
    ],
    ids=["cut-short", "divided-by-its-length"],
)
def test_work_that_depends_on_a_free_length_is_refused(change, word, out):
    source = save(changed(onnx.load(T5.model), STATES, change), out.with_name("model.onnx"))

    with pytest.raises(UnfixableError, match=f"cannot stay free: {word} node"):
        onnx_cachefix.fix(source, out)


def test_scores_with_a_soft_cap_leave_the_length_free(out):
    model, cap = onnx.load(WHISPER.model), np.array(0.5, np.float32)
    from_context = reached_by(model.graph, [STATES])
    first = next(node for node in model.graph.node if node.op_type == "Softmax" and node.input[0] in from_context)
    changed(model, first.input[0], lambda g, scores: g.Mul(g.Tanh(g.Div(scores, cap)), cap))

    report = onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, split_context=True, strict=True)

    assert report["verified"] and "context_length" in report["context"]["inputs"][0]["shape"]


def test_weights_that_no_record_holds_keep_the_context_at_its_length(out):
    """Halved weights have a record's form and a record's scores, so only running the layer shows them."""
    model = onnx.load(WHISPER.model)
    from_context = reached_by(model.graph, [STATES])
    first = next(node for node in model.graph.node if node.op_type == "Softmax" and node.input[0] in from_context)
    changed(model, first.output[0], lambda g, weights: g.Mul(weights, 0.5))

    report = onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out)

    assert report["verified"]
    assert any("does not compute plain attention over the context" in warning for warning in report["warnings"])


@pytest.mark.parametrize("target", [FUSED])
def test_a_query_that_is_scaled_early_is_still_packed(target, out):
    onnx_cachefix.fix(WHISPER.model, out, target=target, verify=False)

    layers = [node for node in onnx.load(out).graph.node if node.op_type == "GroupQueryAttention"]
    assert [node.input[1:3] for node in layers] == [["", ""]] * 2
    assert_equals_pytorch(out, WHISPER)
