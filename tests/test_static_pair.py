"""--prefill-length: two static graphs on one weights file."""

import shlex
import shutil
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import (
    FIXTURES,
    FUSED,
    LLAMA,
    Case,
    Driver,
    assert_matches,
    assert_refused,
    code_block,
    operators,
    reached_by,
    run,
)

import onnx_cachefix
from onnx_cachefix import Chat, Decoder
from onnx_cachefix.run.bundle import open_fixed
from onnx_cachefix.run.engines import NativeEngine
from onnx_cachefix.run.pair import joined
from onnx_cachefix.weights import packing

SIZES = {"batch_size": 1, "cache_length": 30, "prefill_length": 12}
HYBRID = Case("../state/tf5.27-lfm2-merged")
EXPERTS = Case("tf5.27-gpt-oss")
thorough = pytest.mark.thorough


def prefill_of(path):
    return path.with_suffix(".prefill.onnx")


def fix(case, path, **options):
    return onnx_cachefix.fix(case.model, path, provider="cpu", **SIZES | options)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("pair") / "fixed.onnx"
    return path, fix(LLAMA, path)


@pytest.fixture
def pair(written, out):
    shutil.copytree(written[0].parent, out.parent, dirs_exist_ok=True)
    return out


@pytest.fixture
def calls(monkeypatch):
    """The number of tokens in each call of a graph."""
    sizes, run_engine = [], NativeEngine.run

    def counting(engine, feeds):
        sizes.append(feeds["input_ids"].shape[1])
        return run_engine(engine, feeds)

    monkeypatch.setattr(NativeEngine, "run", counting)
    return sizes


def stored(path):
    """Where each external tensor lies."""
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    return {tuple(entry.value for entry in tensor.external_data) for tensor in tensors if tensor.external_data}


def assert_static_pair(path):
    graphs = [onnx.load(each, load_external_data=False).graph for each in (path, prefill_of(path))]
    for graph in graphs:
        text = onnx.printer.to_text(graph)
        assert "Shape" not in text and "dim_param" not in str(graph)
    assert len({tuple(value.name for value in (*graph.input, *graph.output)) for graph in graphs}) == 1
    assert stored(path) == stored(prefill_of(path)) != set()
    assert sorted(each.name for each in path.parent.glob("fixed*")) == [
        "fixed.onnx",
        "fixed.onnx.data",
        "fixed.prefill.onnx",
    ]


def test_the_graphs_go_on_from_each_others_caches(written):
    (path, report), (tokens, logits, tolerance) = written, LLAMA.reference()
    drivers = {1: Driver(path, 1, 30), 12: Driver(prefill_of(path), 1, 30)}
    drivers[12].caches, start = drivers[1].caches, 0

    for size in (12, 1, 1, 12, 1):
        span, start = np.arange(start, start + size), start + size
        np.testing.assert_allclose(drivers[size](tokens[:1, span], span), logits[:1, span], rtol=0, atol=tolerance)
    assert_static_pair(path)
    assert report["verification"]["sequence_lengths"] == [1, 12]
    assert report["prefill"] == onnx_cachefix.inspect(path)["prefill"]
    assert report["prefill"]["inputs"][0]["shape"] == [1, 12]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (HYBRID, {"dtype": "float16", "last_token_logits": True}),
        pytest.param(EXPERTS, {}, marks=thorough),
        pytest.param(Case("hand-bucket-bias"), {"batch_size": 2, "per_row_positions": True}, marks=thorough),
        pytest.param(Case("../forms/whole-llama"), {"tie_weights": True}, marks=thorough),
        pytest.param(Case("../forms/growing-bloom"), {}, marks=thorough),
        pytest.param(Case("../fused/mobius-default"), {}, marks=thorough),
        pytest.param(Case("../inputs/wrapper-tf5.27-mask4d"), {}, marks=thorough),
        pytest.param(Case("../inputs/own-argmax"), {"cache_length": 100, "prefill_length": 70}, marks=thorough),
        pytest.param(Case("../state/tf5.27-qwen3.5"), {"prefill_length": 30}, marks=thorough),
    ],
)
def test_each_kind_of_model_gives_a_static_pair(case, options, out):
    assert fix(case, out, assume_complete=True, **options)["verified"]
    assert_static_pair(out)


@pytest.mark.parametrize("target", ["onnx", pytest.param("onnxruntime", marks=[*FUSED.marks, thorough])])
@pytest.mark.parametrize("case", [LLAMA, pytest.param(EXPERTS, marks=thorough)])
def test_each_weight_is_rounded_once(case, target, out, monkeypatch):
    rounded, round_matrix = Counter(), packing._round

    def counting(name, *arguments):
        rounded[name] += 1
        return round_matrix(name, *arguments)

    monkeypatch.setattr(packing, "_round", counting)
    monkeypatch.setattr(packing, "KEPT_BYTES", 256)
    for limit in ("graph.assemble.MERGED_BYTES", "graph.write.EXTERNAL_BYTES", "targets.pair.EXTERNAL_BYTES"):
        monkeypatch.setattr(f"onnx_cachefix.{limit}", 64)  # so that tiny scales count as weights
    options = {"target": target, "quantize": "int4", "verify": False}
    fix(case, out.with_name("alone.onnx"), prefill_length=None, sequence_length=1, **options)
    alone, _ = dict(rounded), rounded.clear()

    fix(case, out, **options)

    # A stack is rounded expert by expert. Shape inference reads the scales of the narrowest other matrices.
    largest = {name: count for name, count in alone.items() if count == max(alone.values())}
    assert largest and largest.items() <= rounded.items()


@thorough
def test_rearranged_experts_are_stored_once(out):
    fix(Case("tf5.27-qwen3-moe-bf16"), out, target="onnxruntime", dtype="float32", verify=False)

    assert "MoE" in operators(out)
    assert_static_pair(out)


def swap_presents(graph):
    """The logits stay right, and only a later call can tell."""
    first, second = (value.name for value in graph.output[1:3])
    graph.node.extend(onnx.helper.make_node("Identity", [f"{a}~"], [b]) for a, b in ((first, second), (second, first)))
    for node in graph.node[:-2]:
        for names in (node.input, node.output):
            names[:] = [f"{name}~" if name in (first, second) else name for name in names]


def ignore_the_past(graph):
    """A first call is right."""
    graph.initializer.append(numpy_helper.from_array(np.float32(0), "nothing"))
    next(node for node in graph.node if "key_cache_0" in node.input).input[0] = "blank"
    graph.node.insert(0, onnx.helper.make_node("Mul", ["key_cache_0", "nothing"], ["blank"]))


@pytest.mark.parametrize(
    ("spoil", "sizes", "scenario"),
    [
        (swap_presents, {}, "prefill, then steps"),
        pytest.param(ignore_the_past, {}, "prefill", marks=thorough),
        # Both go further than the source's 40 slots.
        pytest.param(swap_presents, {"cache_length": 64, "prefill_length": 64}, "prefill, then steps", marks=thorough),
        (ignore_the_past, {"cache_length": 65, "prefill_length": 64}, "steps, then prefill"),
    ],
)
def test_verification_crosses_between_the_graphs(spoil, sizes, scenario, out):
    fix(LLAMA, out, verify=False, **sizes)
    model = onnx.load(prefill_of(out), load_external_data=False)
    spoil(model.graph)
    onnx.save(model, prefill_of(out))

    with pytest.raises(onnx_cachefix.VerificationError, match=scenario):
        onnx_cachefix.verify(LLAMA.model, out, provider="cpu")


@pytest.mark.parametrize(
    ("case", "options", "examples"),
    [
        (LLAMA, {}, {1: [1], 5: [12], 12: [12], 13: [12, 1], 17: [12, 12], 29: [12, 12, *[1] * 5]}),
        (LLAMA, {"last_token_logits": True}, {5: [12, 1], 12: [12], 14: [12, 1, 1]}),
        (HYBRID, {}, {5: [1] * 5, 15: [12, 1, 1, 1]}),
    ],
)
def test_a_decoder_takes_any_prompt_that_fits(case, options, examples, out, calls):
    fix(case, out, verify=False, **options)
    (tokens, logits, tolerance), decoder = case.reference(), Decoder(out, provider="cpu")

    for length in range(1, 30):
        decoder.reset()
        calls.clear()
        found = [decoder.feed(tokens[:1, :length])]
        assert calls == examples.get(length, calls)
        found.append(decoder.feed(tokens[:1, length:30]))
        np.testing.assert_allclose(np.vstack(found), logits[0, [length - 1, 29]], rtol=0, atol=tolerance)
    decoder.rewind(3)
    each = decoder.feed(tokens[:1, 3:22], all_logits=True)
    np.testing.assert_allclose(each, logits[:1, 3:22], rtol=0, atol=tolerance)
    with pytest.raises(onnx_cachefix.UsageError, match="room for 30"):
        decoder.feed(tokens[:1, :9])


@pytest.mark.parametrize("case", [LLAMA, pytest.param(Case("tf4.52-gemma-bf16"), marks=thorough)])
def test_a_chat_and_its_fork_answer_as_with_free_sizes(case, out, config):
    fix(case, out, verify=False, cache_length=64)
    onnx_cachefix.fix(case.model, free := out.with_name("free.onnx"), verify=False)

    def answers(path):
        chat = Chat(path, config, provider="cpu")
        unused = chat.fork()
        first = "".join(chat.ask("What is a cache?", 4))
        return first, *("".join(each.ask("And a static pair?", 4)) for each in (chat.fork(), chat, unused))

    assert answers(out) == answers(free)


@pytest.mark.parametrize("opset", [None, 18])
def test_a_pinned_file_squares_without_pow_and_looks_its_angles_up(opset, out):
    fix(LLAMA, out, verify=False, prefill_length=None, sequence_length=4, opset=opset)
    graph = onnx.load(out).graph
    waves = [node.output[0] for node in graph.node if node.op_type in ("Sin", "Cos")]

    assert "Pow" not in operators(out) and waves and reached_by(graph, ["cache_position"]).isdisjoint(waves)
    assert_matches(out, batch=1, length=30, chunks=[4])


def test_a_decoder_holds_each_weight_once(pair):
    fixed = open_fixed(pair)
    graph = onnx.load_from_string(joined(fixed, fixed.prefill)).graph
    branches = [each.g for each in graph.node[-1].attribute]

    assert len([tensor for tensor in graph.initializer if tensor.external_data]) == len(stored(pair))
    assert len(branches) == 2 and not any(tensor.external_data for each in branches for tensor in each.initializer)


def test_float16_scales_are_not_cast_inside_a_branch(out):
    """onnxruntime would do so in one session, and the quantised product then goes wrong."""
    case = Case("../fused/genai-llama-int4-webgpu")
    fix(case, out, verify=False)
    tokens = np.arange(13)[None]

    found = Decoder(out, provider="cpu").feed(tokens)

    expected = Driver(prefill_of(out), 1, 30), Driver(out, 1, 30)
    expected[1].caches = expected[0].caches
    expected[0](tokens[:, :12], np.arange(12))
    np.testing.assert_allclose(found, expected[1](tokens[:, 12:], [12])[:, 0], rtol=0, atol=0.02 * found.std())


def test_a_pair_is_fixed_again(pair):
    other = pair.with_name("other.onnx")

    report = onnx_cachefix.fix(pair, other, provider="cpu", batch_size=1, cache_length=50, prefill_length=5)
    assert report["verified"] and not report["warnings"] and prefill_of(other).exists()

    report = onnx_cachefix.fix(pair, other, provider="cpu", tie_weights=True)
    assert "undoes the source's --batch-size 1, --cache-length 30, --prefill-length 12" in report["warnings"][0]
    assert report["max_positions"] is None and [each.name for each in pair.parent.glob("other.p*")] == []
    assert_matches(other)


def test_a_folder_with_a_pair_stands_for_its_one_token_graph(pair):
    assert onnx_cachefix.inspect(pair.parent)["prefill"] == onnx_cachefix.inspect(pair)["prefill"] is not None


def test_the_prefill_graph_belongs_to_its_decoder(pair):
    fix(LLAMA, other := pair.with_name("other.onnx"), verify=False, prefill_length=5)

    with pytest.raises(onnx_cachefix.UsageError, match="prefill graph of a fixed file"):
        Decoder(prefill_of(pair))
    prefill_of(other).replace(prefill_of(pair))
    with pytest.raises(onnx_cachefix.UsageError, match="prefill graph of another model"):
        Decoder(pair)


@pytest.mark.parametrize(
    ("source", "flags", "status", "words"),
    [
        ("cases/tf5.27-llama", "--batch-size 1", 2, "needs --batch-size and --cache-length"),
        ("cases/tf5.27-llama", "--batch-size 1 --cache-length 7", 2, "from 2 to the --cache-length"),
        ("cases/tf5.27-llama", "{pins} --sequence-length 2", 2, "--sequence-length above 1"),
        ("cases/tf5.27-llama", "{pins} --target genai", 2, "--target genai"),
        ("inputs/tf5.27-whisper", "{pins} --split-context", 2, "--split-context"),
        ("inputs/tf5.27-whisper", "{pins}", 4, "the length of the context is free"),
        ("state/forget-gate", "{pins}", 4, "the sizes stay as exported"),
    ],
)
def test_what_cannot_be_a_pair_is_refused(source, flags, status, words, out):
    flags = flags.format(pins="--batch-size 1 --cache-length 24").split()

    result = run(FIXTURES / source / "model.onnx", "-o", out, "--prefill-length", 8, *flags)

    assert_refused(result, status, words, "--prefill-length")
    assert not list(out.parent.iterdir())


def test_the_manual(tmp_path, config, monkeypatch):
    shutil.copy(LLAMA.model, tmp_path)
    shutil.copytree(config, tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)

    for line in (line for index in (0, 1) for line in code_block("docs/npus.md", "sh", index).splitlines()):
        assert (result := run(*shlex.split(line, comments=True)[1:])).returncode == 0, result.stderr
    exec(code_block("docs/npus.md", "python"), names := {})

    assert names["answer"] == list(Decoder("npu.onnx").generate(names["prompt"], len(names["answer"])))
