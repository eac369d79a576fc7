"""The side file with the slots of a stored prompt: for every target, through second runs, and by the manual."""

import numpy as np
import pytest
import synthetic
from support import FUSED, code_block, open_session, save, snapshot
from test_stored_slots import after_calls

import onnx_cachefix
from onnx_cachefix import UsageError

PROMPT = 5
SPEC = synthetic.Spec()


def fix(source, output, **flags):
    return onnx_cachefix.fix(source, output, verify=False, **flags)


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    """An export that holds a prompt, the tokens that go on from it, their logits, and the tolerance."""
    tokens, logits, tolerance = synthetic.reference(SPEC, PROMPT + 3)
    source = after_calls(SPEC, tokens, range(PROMPT), tmp_path_factory.mktemp("warm") / "model.onnx")
    return source, tokens[:1, PROMPT:], logits[:1, PROMPT:], tolerance


@pytest.fixture
def bare(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
    return tmp_path


def going_on(graph, tokens):
    saved, session, count = np.load(graph.with_suffix(".caches.npz")), open_session(graph), tokens.shape[1]
    positions = PROMPT + np.arange(count)
    grows = session.get_outputs()[1].shape[2] == "total_sequence_length"
    feeds = {name: np.pad(slots, [(0, 0), (0, 0), (0, count * (not grows)), (0, 0)]) for name, slots in saved.items()}
    feeds |= {"position_ids": positions[None], "attention_mask": np.ones((1, PROMPT + count), np.int64)}
    first, *others = session.get_inputs()
    return session.run(None, {first.name: tokens} | {each.name: feeds.get(each.name, positions) for each in others})[0]


@pytest.mark.parametrize("target", ["onnx", FUSED, "genai", "optimum", "transformers-js"])
def test_every_target_goes_on_from_its_saved_slots(target, warm, bare):
    (source, tokens, logits, tolerance), is_file = warm, target.startswith("onnx")
    output = bare / "out" / "model.onnx" if is_file else bare / "out"

    report = fix(source, output, target=target, config=None if is_file else bare)

    (graph,) = (bare / "out").rglob("*.onnx")
    np.testing.assert_allclose(going_on(graph, tokens), logits, atol=tolerance)
    assert f"5 filled slots, which are saved in '{graph.with_suffix('.caches.npz')}'" in " ".join(report["warnings"])


def test_the_manuals_example(warm, out, monkeypatch):
    source, tokens, logits, tolerance = warm
    fix(source, out)
    names = [each.name for each in open_session(out).get_inputs()]
    example = code_block("docs/inputs.md", "python").replace("[[5, 9, 7]]", str(tokens.tolist()))
    monkeypatch.chdir(out.parent)

    exec(example.replace("input_ids", names[0]).replace("cache_position", names[1]), found := {})

    np.testing.assert_allclose(found["logits"], logits, atol=tolerance)


def test_fixing_again_takes_the_slots_along(warm, bare, out):
    source, tokens, logits, _ = warm
    fix(source, out)
    before = out.with_suffix(".caches.npz").read_bytes()

    fix(out, bare / "folder", target="optimum", config=bare)
    fix(bare / "folder", bare / "half.onnx", target="onnx", dtype="float16")

    np.testing.assert_allclose(going_on(bare / "half.onnx", tokens), logits, atol=0.05 * logits.std())
    assert out.with_suffix(".caches.npz").read_bytes() == before


@pytest.mark.parametrize("target", ["onnx", "optimum"])
def test_the_slots_come_and_go_with_their_graph(target, warm, bare):
    output, config = (bare / "out" / "m.onnx", None) if target == "onnx" else (bare / "out", bare)
    cold, seen = save(synthetic.build(SPEC), bare / "cold.onnx"), []

    for source, dtype in ((warm[0], None), (warm[0], "float16"), (warm[0], None), (cold, None)):
        fix(source, output, target=target, config=config, dtype=dtype)
        seen.append({name: content for name, content in snapshot(bare / "out").items() if name.endswith(".npz")})

    assert seen[0] == seen[2] != seen[1] and seen[3] == {}


def test_the_users_file_of_that_name_stays(warm, out):
    np.savez(theirs := out.with_suffix(".caches.npz"), mine=np.arange(3))

    with pytest.raises(UsageError, match=r"would overwrite .*fixed.caches.npz"):
        fix(warm[0], out)
    assert theirs.name in " ".join(fix(save(synthetic.build(SPEC), out.with_stem("cold")), out)["warnings"])
    assert np.load(theirs)["mine"].tolist() == [0, 1, 2]


def test_another_models_slots_are_not_taken_along(warm, out):
    fix(warm[0], out)
    out.unlink()
    fix(save(synthetic.build(SPEC), out.with_stem("cold")), out)

    fix(out, again := out.with_stem("again"), dtype="float16")

    assert out.with_suffix(".caches.npz").exists() and not again.with_suffix(".caches.npz").exists()
