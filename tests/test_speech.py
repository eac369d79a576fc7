"""Codebooks, frames, recurrent operators and learned keys, against PyTorch's pass over whole sequences."""

import numpy as np
import onnx
import onnx.parser
import pytest
from support import FIXTURES, needs_batched_chunks, open_session

import onnx_cachefix
from onnx_cachefix import Decoder, NoCacheError, UnfixableError, UsageError, VerificationError

SPEECH = FIXTURES / "speech"
CORE = ["books-first", "frames", "lstm", "prefix"]
FURTHER = [
    pytest.param(name, marks=pytest.mark.thorough) for name in ("books-last", "frames-attention", "gru-time-first")
]
CALLS = np.split(np.arange(28), [5, 6, 8, 20])
SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"


def fix(source, out, **flags):
    path = SPEECH / source / "model.onnx" if isinstance(source, str) else source
    return onnx_cachefix.fix(path, out, provider="cpu", **flags)


def reference(name):
    with np.load(SPEECH / name / "reference.npz") as stored:
        return stored["data"], stored["logits"], stored["axes"]


def stepped(path, data, axis, calls=CALLS):
    """Each call's outputs, from states that are full of noise."""
    session, rng = open_session(path), np.random.default_rng(0)
    sizes = {"batch_size": data.shape[int(axis == 0)], "cache_length": data.shape[axis]}
    shapes = {each.name: [sizes.get(dim, dim) for dim in each.shape] for each in session.get_inputs()[2:]}
    states = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for positions in calls:
        results = session.run(None, {"data": data.take(positions, axis), "cache_position": positions, **states})
        outputs = dict(zip((each.name for each in session.get_outputs()), results, strict=True))
        states = {name: outputs[f"present_{name}"] for name in states}
        yield outputs


def assert_follows(path, name):
    data, logits, ((_, axis), (_, output_axis)) = reference(name)
    found = np.concatenate([each["logits"] for each in stepped(path, data, axis)], output_axis)
    np.testing.assert_allclose(found, logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", [*CORE, *FURTHER])
def test_all_sizes_are_freed_in_the_sources_layout(name, out):
    report = fix(name, out, strict=True)
    assert report["verification"]["evidence"] == "signature" and not report["warnings"]
    assert_follows(out, name)

    data, logits, ((rows, axis), (output_rows, output_axis)) = reference(name)
    decoder, first, rest = Decoder(out, batch_size=data.shape[rows], provider="cpu"), range(9), range(9, 28)
    last = np.moveaxis(logits, (output_rows, output_axis), (0, 1))[:, 8]
    np.testing.assert_allclose(decoder.feed(data.take(first, axis)), last, rtol=0, atol=1e-5)
    found = decoder.feed(data.take(rest, axis), all_logits=True)
    np.testing.assert_allclose(found, logits.take(rest, output_axis), rtol=0, atol=1e-5)


@pytest.mark.thorough
@needs_batched_chunks
@pytest.mark.parametrize("name", [*CORE, *FURTHER])
def test_a_fixed_file_is_a_source_and_a_reference_has_its_layout(name, out, tmp_path):
    fix(name, tmp_path / "first.onnx", target="onnxruntime")
    report = fix(tmp_path / "first.onnx", out, target="onnx", strict=True, reference=SPEECH / name / "reference.npz")
    assert report["verification"]["evidence"] == "reference"
    assert_follows(out, name)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["books-first", "frames", "gru-time-first"])
def test_the_last_token_keeps_its_axis(name, out):
    fix(name, out, last_token_logits=True)
    data, logits, ((_, axis), (_, output_axis)) = reference(name)
    for positions, outputs in zip(CALLS, stepped(out, data, axis), strict=True):
        np.testing.assert_allclose(outputs["logits"], logits.take(positions[-1:], output_axis), rtol=0, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["books-first", "books-last", "frames", "lstm"])
def test_folders_are_refused_by_name(name, tmp_path, config):
    with pytest.raises(UnfixableError, match=r"--target genai cannot be written.*Use --target onnx"):
        fix(name, tmp_path / "out", target="genai", config=config)


@pytest.mark.thorough
def test_codebooks_with_no_cache(out):
    assert fix("books-whole", out, strict=True)["form"] == "whole"
    assert_follows(out, "books-whole")


def test_a_decoder_says_what_codebooks_need(out):
    fix("books-first", out, verify=False)
    decoder = Decoder(out, provider="cpu")
    with pytest.raises(UsageError, match=r"shape \[1, 3, n\], not \[1, 5, 3\]"):
        decoder.feed(np.zeros((1, 5, 3), int))
    with pytest.raises(UsageError, match=r"codebooks. Use Decoder.feed"):
        decoder.generate([1], 1)


@pytest.mark.thorough
def test_learned_keys_that_a_window_hides_keep_the_sizes(out):
    report = fix("prefix-window", out)
    assert report["dimensions"] == {"batch_size": 1, "sequence_length": 1, "cache_length": 20}
    assert "hides or shifts the scores of its learned keys" in report["warnings"][0]


@pytest.mark.parametrize("name", ["lstm-torchscript", pytest.param("frames-torchscript", marks=pytest.mark.thorough)])
def test_advice_for_a_traced_example(name, out, tmp_path):
    with pytest.raises(UnfixableError, match=r"holds data.*--reference"):
        fix(name, out)
    report = fix(name, out, reference=SPEECH / name / "reference.npz")
    assert "held data, and the fixed file starts from zeros" in report["warnings"][0]
    assert_follows(out, name)

    data, logits, _ = reference(name)
    np.savez(tmp_path / "other.npz", data=data, logits=logits + logits.std() / 10)
    with pytest.raises(VerificationError):
        fix(name, out, reference=tmp_path / "other.npz")


@pytest.mark.thorough
def test_advice_for_an_rnn_that_the_exporter_took_apart(out):
    with pytest.raises(UnfixableError, match="optimize=False"):
        fix("rnn", out)
    with pytest.raises(UnfixableError, match="dynamo=False") as refusal:
        fix("rnn-unoptimized", out)
    assert "optimize=False" not in str(refusal.value)
    fix("rnn-torchscript", out, reference=SPEECH / "rnn-torchscript" / "reference.npz")
    assert_follows(out, "rnn-torchscript")


@pytest.mark.thorough
def test_advice_for_learned_keys_that_no_signature_explains(out, tmp_path):
    model, assumed = onnx.load(SPEECH / "prefix" / "model.onnx"), []
    del model.graph.metadata_props[:]
    onnx.save(model, tmp_path / "model.onnx")
    for _ in range(4):  # the keys and the values of two layers
        with pytest.raises(UnfixableError, match="--assume-constant") as refusal:
            fix(tmp_path / "model.onnx", out, assume_constant=assumed)
        assumed.append(str(refusal.value).split("--assume-constant ")[1].split()[0])
    fix(tmp_path / "model.onnx", out, assume_constant=assumed, assume_complete=True)
    assert_follows(out, "prefix")


def write(path, text, changed=None, **shapes):
    """A graph whose constants are random, but for `zero`. `changed` are the buffers that its signature lists."""
    model, rng = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}'), np.random.default_rng(0)
    for name, shape in shapes.items():
        array = rng.standard_normal(shape, np.float32) * np.float32(0.5 * (name != "zero"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    if changed is not None:
        lines = (f"{value}: BUFFER_MUTATION target='{buffer}'" for buffer, value in changed.items())
        model.graph.metadata_props.add(key=SIGNATURE, value="\n".join(lines))
    onnx.save(model, path)
    return path


def lstm(path, result="Reshape(y, shape)", *, tokens=2, direction="forward", changed=None, inputs="", start="zero"):
    """One row, with the tokens first and with peepholes. It follows a layer like itself."""
    count = tokens if result.startswith("Reshape") else 1
    text = f"""g (float[{tokens}, 1, 4] data {inputs}) => (float[{count}, 1, 4] logits) {{
        shape = Constant<value_ints = [-1, 1, 4]>()
        first = LSTM<hidden_size = 4, direction = "{direction}">(data, w, r, , , {start}, {start})
        x = Reshape(first, shape)
        y, h, c = LSTM<hidden_size = 4, clip = 1.0>(x, w, r, , , {start}, {start}, peepholes)
        logits = {result}
    }}"""
    return write(path, text, changed, w=(1, 16, 4), r=(1, 16, 4), peepholes=(1, 12), zero=(1, 1, 4))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("result", "size"), [("Reshape(y, shape)", None), ("Tanh(h)", None), ("Tanh(c)", 2)], ids=["all", "hidden", "cell"]
)
def test_each_output_of_an_lstm(result, size, out, tmp_path):
    """The operator gives its cell state for the last token alone, so a model that reads it keeps its sizes."""
    report = fix(lstm(tmp_path / "model.onnx", result), out, assume_complete=True)
    assert report["dimensions"]["sequence_length"] == size and report["other_states"] == 4
    data = np.random.default_rng(1).standard_normal((12, 1, 4), np.float32)
    (whole,) = open_session(lstm(tmp_path / "whole.onnx", result, tokens=12)).run(None, {"data": data})
    *_, last = stepped(out, data, 0, np.split(np.arange(12), 6 if size else [7]))
    np.testing.assert_allclose(last["logits"], whole[-len(last["logits"]) :], rtol=0, atol=1e-6)


def test_an_lstm_that_looks_ahead_is_refused(out, tmp_path):
    with pytest.raises(UnfixableError, match="direction 'reverse'"):
        fix(lstm(tmp_path / "model.onnx", direction="reverse"), out)
    text = """g (float[2, 1, 4] data) => (float[2, 2, 1, 4] logits) {
        logits = GRU<hidden_size = 4, direction = "bidirectional">(data, w, w, , , zero)
    }"""
    with pytest.raises(UnfixableError, match="direction 'bidirectional'"):
        fix(write(tmp_path / "model.onnx", text, w=(2, 12, 4), zero=(2, 1, 4)), out)


@pytest.mark.thorough
def test_a_lost_buffer_is_not_taken_for_a_later_layers(out, tmp_path):
    changed = {"hidden": "getitem_1", "cell": "getitem_2"}
    assert fix(lstm(tmp_path / "model.onnx", changed=changed), out)["verification"]["evidence"] == "signature"
    with pytest.raises(UnfixableError, match="--reference"):
        fix(lstm(tmp_path / "model.onnx", changed=changed | {"previous": "copy"}), out)
    with pytest.raises(UnfixableError, match="changes the buffer 'total'"):
        fix(lstm(tmp_path / "model.onnx", changed=changed | {"total": "add_1"}), out)


def test_an_lstm_that_is_given_its_state_needs_no_repair(out, tmp_path):
    with pytest.raises(NoCacheError):
        fix(lstm(tmp_path / "model.onnx", inputs=", float[1, 1, 4] given", start="given"), out)


@pytest.mark.thorough
def test_an_lstm_at_another_rate_remembers(out, tmp_path):
    text = """g (float[1, 4, {frames}] data) => (float[{steps}, 1, 1, 4] logits) {{
        halved = Conv<strides = [2]>(data, kernel)
        by_step = Transpose<perm = [2, 0, 1]>(halved)
        logits = LSTM<hidden_size = 4>(by_step, w, w, , , zero, zero)
    }}"""
    shapes = {"kernel": (4, 4, 2), "w": (1, 16, 4), "zero": (1, 1, 4)}
    fix(write(tmp_path / "model.onnx", text.format(frames=6, steps=3), **shapes), out, assume_complete=True)
    data = np.random.default_rng(1).standard_normal((1, 4, 12), np.float32)
    whole = open_session(write(tmp_path / "whole.onnx", text.format(frames=12, steps=6), **shapes))
    found = np.concatenate([each["logits"] for each in stepped(out, data, 2, np.split(np.arange(12), 2))])
    np.testing.assert_allclose(found, whole.run(None, {"data": data})[0], rtol=0, atol=1e-6)


@pytest.mark.thorough
def test_advice_for_roles_offers_only_what_is_accepted(out, tmp_path):
    text = """g (float[1, 3, 4] data, float[1, 3, 1] voice) => (float[1, 2, 4] logits) {
        voiced = Add(data, voice)
        window = Concat<axis = 2>(zero, voiced)
        logits = Conv(window, w)
    }"""
    source = write(tmp_path / "model.onnx", text, {"zero": "slice_1"}, zero=(1, 3, 2), w=(2, 3, 3))
    with pytest.raises(UnfixableError, match=r"--role data=embeds or .*--role voice=context"):
        fix(source, out)
    assert fix(source, out, role={"data": "embeds", "voice": "context"}, strict=True)["verified"]

    text = """g (float[1, 4] data) => (float[1, 2, 4] logits) {
        axis = Constant<value_ints = [1]>()
        samples = Unsqueeze(data, axis)
        window = Concat<axis = 2>(zero, samples)
        logits = Conv(window, w)
    }"""
    shapes = {"zero": (1, 1, 2), "w": (2, 1, 3)}
    with pytest.raises(UnfixableError, match=r"may be \[rows, 1, samples\]"):
        fix(write(source, text, {"zero": "slice_1"}, **shapes), out)
    text = text.replace("[1, 4] data", "[1, 1, 4] data").replace("Unsqueeze(data, axis)", "Identity(data)")
    assert fix(write(source, text, {"zero": "slice_1"}, **shapes), out, strict=True)["verified"]


def convolution(path, stride, gain):
    text = f"""g (float[1, 3, 4] data) => (float[1, 1, {4 // stride}] logits) {{
        window = Concat<axis = 2>(zero, data)
        mixed = Conv<strides = [{stride}]>(window, w)
        gain = Constant<value_float = {gain:f}>()
        logits = Mul(mixed, gain)
    }}"""
    return write(path, text, {"zero": "slice_1"}, zero=(1, 3, 2), w=(1, 3, 2 + stride))


def test_a_quiet_signal_is_measured_by_its_own_spread(out, tmp_path):
    verification = fix(convolution(tmp_path / "model.onnx", 1, 1e-4), out, strict=True)["verification"]
    assert verification["frozen_error"] > 0.1 > verification["checks"][0]["error"]


def test_frames_at_another_rate_keep_their_sizes(out, tmp_path):
    report = fix(convolution(tmp_path / "model.onnx", 2, 1), out)
    assert report["dimensions"]["sequence_length"] == 4 and "one result for each token" in report["warnings"][0]
    assert report["after"]["outputs"][0]["shape"] == [1, 1, 2]
