"""An export with no cache whose attention reads learned keys and values beside the text's."""

import numpy as np
import pytest
from onnx import helper
from support import open_session
from synthetic import VOCABULARY, Graph
from test_forms import END, fix, length_of
from texts import FLOAT, INT64, count_of

from onnx_cachefix import UnfixableError

WIDTH, COUNT = 8, 20
RNG = np.random.default_rng(0)
TABLES, LEARNED = RNG.standard_normal((3, VOCABULARY, WIDTH)), RNG.standard_normal((2, 1, 2, WIDTH))


def causal(g, places):
    return g.LessOrEqual(places, g.Unsqueeze(places, [1]))


MASKS = {
    "padded": lambda g, places: g.Pad(causal(g, places), [0, 2, 0, 0], True),
    "joined": lambda g, places: g.Concat(g.Less(g.Unsqueeze(places, [1]), [END, END]), causal(g, places), axis=1),
    "counted": lambda g, places: g.LessOrEqual(g.Range(-2, count_of(g, "ids"), 1), g.Unsqueeze(places, [1])),
}


def build(mask=MASKS["counted"], *, length="tokens", order=1, learned=LEARNED, change=lambda g, scores: scores):
    """One head. The learned keys come first, or with an `order` of -1 last."""
    g = Graph()
    rows, places = g.Concat(g.Shape("ids", end=1), [1, 1], axis=0), g.Range(0, count_of(g, "ids"), 1)
    x = g.Gather(np.eye(VOCABULARY), "ids")
    queries, *own = (g.MatMul(x, table) for table in TABLES)
    keys, values = (g.Concat(*[g.Expand(a, rows), b][::order], axis=1) for a, b in zip(learned, own, strict=True))
    seen = mask(g, places)
    scores = change(g, g.MatMul(queries, g.Transpose(keys, perm=[0, 2, 1])))
    g.MatMul(g.MatMul(g.Softmax(g.Where(seen, scores, -1e30), axis=-1), values), TABLES[0].T, name="logits")
    shape = ["rows", length]
    ids = helper.make_tensor_value_info("ids", INT64, shape)
    logits = helper.make_tensor_value_info("logits", FLOAT, [*shape, VOCABULARY])
    graph = helper.make_graph(g.nodes, "learned", [ids], [logits], g.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def assert_steps_like_the_source(out):
    ids, session = RNG.integers(VOCABULARY, size=(1, COUNT)), open_session(out)
    (wanted,) = open_session(out.with_name("model.onnx")).run(None, {"ids": ids})
    sizes = {"batch_size": 1, "cache_length": COUNT}
    caches = {e.name: RNG.standard_normal([sizes.get(n, n) for n in e.shape], "f") for e in session.get_inputs()[2:]}
    for position in range(COUNT):
        found, *new = session.run(None, {"ids": ids[:, [position]], "cache_position": np.array([position]), **caches})
        caches = dict(zip(caches, new, strict=True))
        np.testing.assert_allclose(found[:, 0], wanted[:, position], atol=1e-3)


@pytest.mark.parametrize("mask", MASKS)
def test_learned_keys_before_the_text_are_kept(mask, out):
    fix(out, model=build(MASKS[mask]), verify=False)

    assert_steps_like_the_source(out)


def test_a_learned_key_that_early_tokens_do_not_see_stays_hidden(out):
    def mask(g, places):
        return g.LessOrEqual(g.Concat([0, 9], places, axis=0), g.Unsqueeze(places, [1]))

    fix(out, model=build(mask), verify=False, strict=False)

    assert_steps_like_the_source(out)


def raised_in_long_texts(g, scores):
    is_learned = g.Less(g.Range(0, count_of(g, scores, 2), 1), 2)
    return g.Add(scores, g.Where(is_learned, g.Max(g.Sub(length_of(g), 4096.0), 0.0), 0.0))


@pytest.mark.parametrize(
    "options",
    [{"order": -1}, {"change": raised_in_long_texts}, {"learned": LEARNED * [[0], [1]]}, {"length": COUNT}],
    ids=["after the text", "by the length", "blank, as a frozen cache is", "at a fixed length"],
)
def test_other_keys_beside_the_text_are_refused(options, out):
    with pytest.raises(UnfixableError):
        fix(out, model=build(**options), verify=False, strict=False)
