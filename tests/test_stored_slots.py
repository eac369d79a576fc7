"""Caches that hold a prompt already: the fixed file must be able to go on from the slots that are read from them."""

from dataclasses import replace

import numpy as np
import pytest
import synthetic
from onnx import numpy_helper
from support import Case, Driver, open_session, save
from synthetic import Effect, Spec
from test_writes import SharedBuffer

import onnx_cachefix
from onnx_cachefix.analysis.analyse import analyse
from onnx_cachefix.analysis.program import Fallback
from onnx_cachefix.frontends.source import Hints
from onnx_cachefix.frontends.table import recover
from onnx_cachefix.graph.nodes import Unsupported
from onnx_cachefix.graph.read import read

PROMPT = 5
SQUARED = Effect("weights", lambda g, weights, spec: g.Mul(weights, weights), np.square)
SPECS = {
    "rows": Spec(),
    "two rows, slots first": Spec(batch=2, layout="BLHD", write="elements"),
    "where": Spec(write="where"),
    "blend": Spec(write="product"),
    "shift": Spec(write="shift", window=12),
    "fallback": Spec(effects=(SQUARED,)),
}


def analysed(path):
    return analyse(recover(read(path), Hints()))


def after_calls(spec, tokens, positions, path):
    """The export of a model that has been called at `positions`, as tracing a warm model gives it."""
    model = synthetic.build(spec)
    step = recover(read(save(model, path)), Hints()).step
    region, states = step.whole(step.outputs), [state.blank() for state in step.states]
    for position in positions:
        _, *states = region(tokens[: spec.batch, position, None], np.array([position]), *states)
    held = {state.frozen.name: array for state, array in zip(step.states, states, strict=True)}
    for tensor in (each for each in model.graph.initializer if each.name in held):
        tensor.CopyFrom(numpy_helper.from_array(held[tensor.name], tensor.name))
    return save(model, path)


def assert_goes_on(source, spec, out, tokens, logits, tolerance):
    stored = analysed(source).stored_slots
    onnx_cachefix.fix(source, out, assume_complete=True)
    driver = Driver(out, spec.batch, spec.length)

    assert stored.keys() == driver.caches.keys()
    for name, slots in stored.items():
        assert slots.shape == (spec.batch, spec.kv_heads, PROMPT, spec.dim)
        driver.caches[name][:, :, :PROMPT] = slots
    found = driver(tokens[: spec.batch, PROMPT, None], [PROMPT])
    np.testing.assert_allclose(found, logits[: spec.batch, PROMPT, None], rtol=0, atol=tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize("name", SPECS)
def test_the_fixed_file_goes_on_from_the_stored_slots(name, out):
    spec = SPECS[name]
    tokens, logits, tolerance = synthetic.reference(spec, PROMPT + 1)
    source = after_calls(spec, tokens, range(PROMPT), out.with_name("model.onnx"))

    assert isinstance(analysed(source), Fallback) == (name == "fallback")
    assert_goes_on(source, spec, out, tokens, logits, tolerance)


@pytest.mark.parametrize("stacked", [False, True])
def test_one_buffer_for_all_layers(stacked, out):
    spec = Spec()
    tokens, logits, tolerance = synthetic.reference(spec, PROMPT + 1)
    apart = analysed(after_calls(spec, tokens, range(PROMPT), out.with_name("apart.onnx"))).stored_slots
    model = synthetic.build(replace(spec, store=SharedBuffer(0, stacked=stacked, for_all_layers=True)))
    tensor = next(each for each in model.graph.initializer if each.name == "kv_0")
    buffer = np.zeros(tensor.dims, np.float32)
    buffer[..., :PROMPT, :] = [[apart[f"{side}_cache_{layer}"] for side in ("key", "value")] for layer in range(2)]
    tensor.CopyFrom(numpy_helper.from_array(buffer, tensor.name))

    assert_goes_on(save(model, out.with_name("model.onnx")), spec, out, tokens, logits, tolerance)


@pytest.mark.parametrize("positions", [(), (3,)], ids=["blank", "an example's leftover"])
def test_no_prompt_gives_no_slots(positions, out):
    tokens, *_ = synthetic.reference(Spec(), PROMPT)

    assert analysed(after_calls(Spec(), tokens, positions, out)).stored_slots == {}


def after_tokens(case, count):
    """The source of a fixture, with caches that hold the first tokens of its reference."""
    source, (tokens, *_) = recover(read(case.model), Hints()), case.reference()
    region, states = source.step.whole(source.step.outputs), [state.blank() for state in source.step.states]
    for position in range(count):
        _, *states = region(tokens[:1, position, None], np.array([position]), *states)
    return replace(source, cache_contents=states)


def test_a_late_fallback_saves_slots_in_its_own_layout(out, monkeypatch):
    """The fallback keeps the short caches of windows, which have rolled. A program has a slot for each position."""

    def unmappable(step, *_):
        raise Unsupported(step.outputs[0].producer(), "cannot be mapped")

    case, count = Case("tf4.52-gemma3-hybrid"), 20
    tokens, logits, tolerance = case.reference()
    monkeypatch.setattr("onnx_cachefix.frontends.export.recover", lambda *_: after_tokens(case, count))
    monkeypatch.setattr("onnx_cachefix.targets.build.vmap", unmappable)

    report = onnx_cachefix.fix(case.model, out, verify=False)

    session, saved = open_session(out), np.load(out.with_suffix(".caches.npz"))
    ids, position, *caches = session.get_inputs()
    feeds = {ids.name: tokens[:1, count, None], position.name: np.array([count])}
    for cache in caches:
        feeds[cache.name] = np.zeros(cache.shape, np.float32)
        feeds[cache.name][:, :, : saved[cache.name].shape[2]] = saved[cache.name]
    assert report["dimensions"]["cache_length"] is not None
    np.testing.assert_allclose(session.run(None, feeds)[0], logits[:1, count, None], rtol=0, atol=tolerance)


@pytest.mark.parametrize(("name", "count"), [("tf5.27-gemma3-window12", 20), ("tf4.52-qwen2-fp16", PROMPT)])
def test_a_window_that_has_rolled_and_half_precision(name, count, out):
    tokens, logits, tolerance = Case(name).reference()
    onnx_cachefix.fix(Case(name).model, out, verify=False)
    driver = Driver(out, 1, count + 1)

    for cache, slots in analyse(after_tokens(Case(name), count)).stored_slots.items():
        driver.caches[cache][:, :, :count] = slots

    found = driver(tokens[:1, count, None], [count])
    np.testing.assert_allclose(found, logits[:1, count, None], rtol=0, atol=tolerance)
