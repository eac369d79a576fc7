"""State that is no plain KV cache."""

import math

import numpy as np
import onnx
import pytest
import synthetic
from contract import Export, assert_equals_pytorch, element, exports
from effects import MEMORIES
from support import FIXTURES, FUSED, Case, assert_refused, dimensions, open_session, run, save
from synthetic import Spec

import onnx_cachefix
from onnx_cachefix import Decoder, UnfixableError, UsageError, VerificationError

FORGET_GATE = Export("state", "forget-gate")
FREED = [each for each in exports("state") if each != FORGET_GATE]
MAMBA, DELTA, LFM2, LATENT = (
    Export("state", f"tf5.27-{name}") for name in ("mamba", "qwen3.5", "lfm2-merged", "deepseek-v3")
)
INT8 = Export("state", "int8-token-scales")


@pytest.mark.parametrize("export", FREED, ids=str)
def test_every_size_is_freed(export, out):
    report = onnx_cachefix.fix(export.model, out, strict=True)

    assert report["verification"]["evidence"] == ("source" if report["form"] == "given" else "signature")
    onnx.checker.check_model(out, full_check=True)
    graph = onnx.load(out).graph
    names = [f"{kind}_cache_{n}" for n in range(report["caches"]) for kind in ("key", "value")]
    names += [f"state_{n}" for n in range(report["other_states"])]
    assert [value.name for value in graph.input][2:] == names
    assert [value.name for value in graph.output][1:] == [f"present_{name}" for name in names]
    assert {dimensions(value)[0] for value in graph.input[2:]} == {"batch_size"}
    assert_equals_pytorch(out, export)


@pytest.mark.parametrize(
    ("export", "size"), [(LATENT, 2 * 40 * (16 + 8) * 4), (INT8, 4 * 2 * 40 * (16 + 4))], ids=["latent", "int8"]
)
def test_a_small_cache_stays_small(export, size, out):
    onnx_cachefix.fix(export.model, out, verify=False, batch_size=1, cache_length=40)

    states = open_session(out).get_inputs()[2:]
    assert sum(math.prod(each.shape) * element(each).itemsize for each in states) == size


def test_a_ring_with_a_buffer_of_positions_is_a_window():
    report = onnx_cachefix.inspect(Export("state", "executorch-ring").model)

    assert [layer["window"] for layer in report["layers"]] == [8, None] and report["other_states"] == 0


def test_the_fallback_has_other_state_too(out):
    report = onnx_cachefix.fix(FORGET_GATE.model, out)

    assert report["other_states"] == 2 and report["dimensions"]["cache_length"] == 40
    assert_equals_pytorch(out, FORGET_GATE, batch=1, length=40, chunks=[1])


def test_only_the_recurrence_is_stepped_token_by_token(out):
    onnx_cachefix.fix(DELTA.model, out, verify=False)

    graph = onnx.load(out).graph
    (scan,) = [node for node in graph.node if node.op_type == "Scan"]
    body = next(each.g for each in scan.attribute if each.name == "body")
    matrices = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 2}
    assert not any(matrices.intersection(node.input) for node in body.node)


@pytest.mark.thorough
@pytest.mark.parametrize("export", [DELTA, LATENT], ids=str)
@pytest.mark.parametrize("target", ["onnx", FUSED])
def test_the_flags_work(export, target, out):
    flags = {"dtype": "float16", "last_token_logits": True, "per_row_positions": True}
    assert onnx_cachefix.fix(export.model, out, target=target, **flags)["verified"]

    arrays = export.arrays()
    found = Decoder(out, batch_size=3).feed(arrays["tokens"][:, :50])
    np.testing.assert_allclose(found, arrays["logits"][:, 49], atol=50 * export.tolerance())


def test_the_decoder_starts_again_and_goes_past_the_exported_length(out):
    onnx_cachefix.fix(MAMBA.model, out, verify=False)
    arrays, decoder = MAMBA.arrays(), Decoder(out, batch_size=3)
    decoder.feed(np.ones((3, 300), int))
    decoder.reset()

    decoder.feed(arrays["tokens"][:, :9])

    np.testing.assert_allclose(decoder.feed(arrays["tokens"][:, 9:]), arrays["logits"][:, -1], atol=MAMBA.tolerance())


def test_the_decoder_does_not_pad_a_call(out):
    onnx_cachefix.fix(LFM2.model, out, verify=False, sequence_length=4)

    with pytest.raises(UsageError, match="padding would change"):
        Decoder(out).feed([[5, 6, 7]])


def test_a_runtime_that_keeps_only_caches_is_refused(config, tmp_path):
    with pytest.raises(UnfixableError, match="other state"):
        onnx_cachefix.fix(LFM2.model, tmp_path / "out", target="optimum", config=config)


def producer(model, name):
    return next(node for node in model.graph.node if name in node.output)


def rename_output(model, name, new):
    node = producer(model, name)
    node.output[list(node.output).index(name)] = new


def freeze(model, first, _):
    rename_output(model, f"present_{first}", "dropped")
    model.graph.node.append(onnx.helper.make_node("Sub", [first, first], [f"present_{first}"]))


def swap(model, first, second):
    for old, new in (
        (f"present_{first}", "aside"),
        (f"present_{second}", f"present_{first}"),
        ("aside", f"present_{second}"),
    ):
        rename_output(model, old, new)


def never_start_afresh(model, first, _):
    reset = next(node for node in model.graph.node if first in node.input)
    reset.input[1] = first


def delay(model, first, _):
    """The history misses each call's last token."""
    tail, g = producer(model, f"present_{first}"), synthetic.Graph("late_")
    tail.input[0] = g.Slice(tail.input[0], [0], [-1], [2])
    g.insert(model, before=tail)


@pytest.mark.parametrize(
    ("fault", "states"),
    [(freeze, "02"), (freeze, "13"), (swap, "02"), (swap, "13"), (never_start_afresh, "13"), (delay, "02")],
)
def test_a_wrong_state_is_caught(fault, states, out):
    onnx_cachefix.fix(MAMBA.model, out, verify=False)
    model = onnx.load(out)
    fault(model, *(f"state_{number}" for number in states))

    with pytest.raises(VerificationError, match="is off by"):
        onnx_cachefix.verify(MAMBA.model, save(model, out))


def test_verification_never_jumps_over_a_recurrence(out):
    spec = Spec(length=200, effects=(MEMORIES["running sum"],), signature=True)

    report = onnx_cachefix.fix(save(synthetic.build(spec), out.with_name("model.onnx")), out)

    assert report["verification"]["positions"] == [[0, 63]]


def test_state_that_the_exporter_erased_is_refused(out):
    result = run(FIXTURES / "refused" / "tf5.27-lfm2-cold" / "model.onnx", "-o", out)

    assert_refused(result, 4, "conv_states0_0", "after a real one")


def test_state_that_holds_data_is_refused(out):
    model = synthetic.build(Spec(effects=(MEMORIES["convolution"],), signature=True))
    history = next(tensor for tensor in model.graph.initializer if tensor.name == "history")
    history.CopyFrom(onnx.numpy_helper.from_array(np.arange(32, dtype="f").reshape(1, 16, 2), "history"))

    with pytest.raises(UnfixableError, match="holds data"):
        onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out)


def test_without_a_signature_a_repair_needs_a_reference(out):
    case = Case("hand-conv-state")
    assert_refused(run(case.model, "-o", out), 4, "Conv node", "frozen buffer")

    report = onnx_cachefix.fix(case.model, out, reference=case.model.with_name("reference.npz"), strict=True)

    assert (report["other_states"], report["verification"]["evidence"]) == (2, "reference")
    assert_equals_pytorch(out, Export("cases", case.name))


def test_caches_whose_length_was_only_relabelled_are_freed(out):
    model = onnx.load(Export("state", "own-static-cache-inputs").model)
    for value in (*model.graph.input[2:], *model.graph.output[1:]):
        value.type.tensor_type.shape.dim[3].dim_param = "length"

    onnx_cachefix.fix(save(model, out.with_name("model.onnx")), out, strict=True)

    assert_equals_pytorch(out, Export("state", "own-static-cache-inputs"))
