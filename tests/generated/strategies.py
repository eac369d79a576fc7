"""Draw cases. Each trait is drawn apart from the others, so any few of them may meet."""

from dataclasses import replace
from functools import cache

import onnxruntime as ort
from hypothesis import strategies as st

from generated.cases import FOLDER_TARGETS, Capacity, Case, Convolution, Mean, Model, Shift

HAS_FUSED_BATCHES = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 32)


def below(end):
    """From two digits: in a wider range hypothesis also draws the constants of whichever modules are loaded."""
    return st.builds(lambda high, low: 50 * high + low, st.sampled_from(range(end // 50)), st.sampled_from(range(50)))


small = st.sampled_from(range(2, 8))
# Large factors put an edge late, where no constant of the graph lies.
factors = st.sampled_from([2, 3, 5, 8, 16, 23, 37, 50, 64, 96, 128])
distances = st.one_of(small, factors, below(550).map(lambda number: number + 8))


def sometimes(strategy, one_in, otherwise=None):
    return st.sampled_from(range(one_in)).flatmap(lambda lot: strategy if lot == one_in - 1 else st.just(otherwise))


def written(template, *parts):
    return st.builds(template.format, *parts)


def per_head(numbers):
    return written("per_head({}, {}, {}, {})", *[numbers] * 4)


def weighted(*pairs):
    """Unlike `one_of`, which flattens its choices and draws all alike."""
    return st.sampled_from([strategy for weight, strategy in pairs for _ in range(weight)]).flatmap(lambda each: each)


divisors = weighted((3, factors), (1, per_head(factors)))
bounds = weighted((3, distances), (1, per_head(distances)))
offsets = weighted((3, st.just("")), (1, written(" + {}", small)), (1, st.just(" + h")))


@cache
def neighbourhoods(count):
    """Tests that hold for the keys near a query. `count` ends the names of both, and says how they are counted."""
    q, k = f"q{count}", f"k{count}"
    return st.one_of(
        written(f"({q}{{0}}) // {{1}} == ({k}{{0}}) // {{1}}", offsets, divisors),
        written(f"{q} // {{0}} - {k} // {{0}} < {{1}}", divisors, small),
        written(f"{q} - {k} < {{}}", bounds),
        written(f"{k} * {{}} > {q} - {{}}", small, distances),
    )


@cache
def comparisons(count):
    """Any tests of a query and an earlier key."""
    number = st.sampled_from([f"q{count}", f"k{count}", f"k{count}", f"(q{count} - k{count})"])
    order = st.sampled_from(["<", "<=", ">", ">="])
    block = st.one_of(written("{} // {}", number, divisors), written("{} // {} // {}", number, factors, small))
    return st.one_of(
        written("{} {} {}", number, order, bounds),
        written("{} {} {}", block, order, small),
        written("({}{}) % {} < {}", st.one_of(number, block), offsets, factors, small),
        written("cyclic({}, {}, {})", small, factors, number),
    )


@cache
def rules(counts):
    near, anywhere = (st.sampled_from(counts).flatmap(tests) for tests in (neighbourhoods, comparisons))
    stored = written("blocks({}, {}, {})", small, factors, st.sampled_from(["q, k", "k"]))
    outside = st.one_of(st.sampled_from(["k < prefix", "q - k < prefix"]), written("k >= n - {}", distances))
    test = weighted((2, near), (6, anywhere), (1, stored), (1, outside))
    pair = written("({}) {} ({})", test, st.sampled_from(["|", "&", "^", "| ~"]), test)
    # Most real masks keep the nearest keys, and a tool may well refuse one that does not.
    return weighted((3, near), (4, written("({}) | ({})", near, weighted((2, test), (1, pair)))), (1, test), (1, pair))


looks_ahead = st.one_of(
    st.just("k < prefix"),
    st.just("(k < prefix) & (q < prefix)"),
    written("k < {}", distances),
    written("k <= q + {}", small),
    written("k // {0} == q // {0}", factors),
    written("(k == q + 1) & (q // {} > {})", factors, small),
)


def biases(counts):
    distance = st.sampled_from([f"k{count} - q{count}" for count in counts])
    return st.one_of(
        distance,
        st.sampled_from([f"k{count}" for count in counts]),
        written("minimum(0 - ({}), {})", distance, distances),
        written("(q - k) // {} % {} * 8", factors, small),
    )


backward_mixers = st.one_of(
    st.builds(Convolution, st.sampled_from([2, 3, 4]), st.sampled_from([1, 1, 2, 9])),
    st.builds(Shift, st.sampled_from([1, 2, 5])),
)
any_mixers = weighted(
    (2, backward_mixers),
    (2, st.builds(Mean, st.booleans())),
    (2, st.builds(Capacity, st.sampled_from([1, 4, 16, 64]))),
    (1, st.builds(Shift, st.sampled_from([-1, -3]))),
    (1, st.builds(Convolution, st.sampled_from([3, 4, 5]), centred=st.just(True))),
)


@st.composite
def plain_models(draw, form):
    seed, sizes = draw(below(5000)), {}
    if form == "frozen":
        sizes = {"rows": [1, 1, 2], "tokens": [1, None], "slots": [12, 40, 64]}
    padding = draw(st.sampled_from([None, None, "keys", "keys", "keys", "both"]))
    return Model(
        form,
        seed=seed,
        kv_heads=draw(st.sampled_from([1, 2])),
        groups=draw(st.sampled_from([1, 2])),
        **{name: draw(st.sampled_from(options)) for name, options in sizes.items()},
        reach=draw(st.sampled_from([400, 70, 640])),
        window=draw(sometimes(distances, 5)),
        chunk=draw(sometimes(distances, 6)),
        stored_triangle=draw(sometimes(st.just(True), 8, False)),
        padding=padding,
        bias=draw(sometimes(st.just("k - q"), 5)),
        positions=draw(st.sampled_from(["slots", "input"] + ["sum"] * bool(padding))),
        encoding=draw(st.sampled_from(["sinusoid", "rotary", "rotary", "table"])),
        mixers=draw(sometimes(st.tuples(backward_mixers), 4, ())) if form == "whole" else (),
    )


@st.composite
def models(draw, form):
    """A plain decoder with few changes, since one that is refused would hide what the tool does with the others."""
    model = draw(plain_models(form))
    counts = ("", "p", "c", "r") if model.has_mask else ("", "", "p")
    change = weighted(
        (18, st.fixed_dictionaries({"rule": rules(counts)})),
        (6, st.fixed_dictionaries({"mixers": any_mixers.map(lambda mixer: (*model.mixers, mixer))})),
        (4, st.fixed_dictionaries({"ahead": looks_ahead})),
        (3, st.fixed_dictionaries({"long_after": distances, "encoding": st.sampled_from(["rotary", "sinusoid"])})),
        (2, st.fixed_dictionaries({"bias": biases(counts)})),
        (2, st.just({"positions": "skipping"})),
        (1, st.just({"blended": True})),
    )
    for _ in range(draw(st.sampled_from([0, 1, 1, 1, 1, 2]))):
        model = replace(model, **draw(change))
    # An export of one length does not say what a shorter text gives, unless nothing depends on the length.
    if form == "whole" and model.is_plain and draw(sometimes(st.just(True), 5)):
        model = replace(model, rows=1, tokens=48)
    return model


@st.composite
def flags(draw, model):
    targets = ["onnx"] * 5 + ["onnxruntime"] * 3 + [draw(st.sampled_from(FOLDER_TARGETS))] * 2
    target = draw(st.sampled_from(targets))
    if target in ("onnxruntime", "genai") and not HAS_FUSED_BATCHES:
        target = "onnx"
    yes = st.just(True)
    options = {"verify": sometimes(yes, 12), "last_token_logits": sometimes(yes, 10)}
    if target not in FOLDER_TARGETS:
        options |= {
            "per_row_positions": sometimes(yes, 8),
            "batch_size": sometimes(st.sampled_from([1, 3]), 12),
            "sequence_length": sometimes(st.just(12), 16),
            "cache_length": sometimes(st.sampled_from([size for size in (36, 600) if size <= model.limit]), 12),
        }
    # Half precision may send a token to another expert, and rounds a large bias.
    if model.is_plain:
        options["dtype"] = sometimes(st.just("float16"), 10)
    drawn = draw(st.fixed_dictionaries(options))
    if target == "onnxruntime" and model.window and not drawn["sequence_length"]:
        drawn["window_caches"] = draw(st.booleans())
    # A user who is asked what an input holds would say so.
    roles = {"prefix_length": "context"} if model.mentions("prefix") else {}
    roles |= {"position_ids": "row_positions"} if model.mentions("qp", "kp") else {}
    drawn["role"] = draw(st.sampled_from([None, roles]))
    return ({} if target == "onnx" else {"target": target}) | {name: value for name, value in drawn.items() if value}


@st.composite
def cases(draw, form):
    model = draw(models(form))
    return Case(model, draw(flags(model)))
