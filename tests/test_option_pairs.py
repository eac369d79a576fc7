"""Most faults lie where two features meet. Each pair of options is tried on some kind of model."""

import random
from itertools import combinations

import pytest
from support import FIXTURES, HAS_BATCHED_CHUNKS

import onnx_cachefix

FOLDERS = ["genai", "optimum", "transformers-js"]
PINS = {"batch_size": [1, 2], "sequence_length": [1, 4], "cache_length": [24]}
SWITCHES = ["window_caches", "split_context", "last_token_logits", "per_row_positions", "tie_weights"]
VALUES = {"target": ["onnxruntime", *FOLDERS], "quantize": ["int4", "w8a8"], "dtype": ["float16"], **PINS}
VALUES |= {"prefill_length": [6], "opset": [18]}
VALUES |= {name: [True] for name in SWITCHES}
KINDS = [
    "cases/tf5.27-gemma3-window12",
    "inputs/own-start-slices",
    "inputs/tf5.27-whisper",
    "inputs/wrapper-tf4.52-mask2d",
    "state/tf5.27-mamba",
    "state/rotary-after-cache",
    "cases/hand-moe",
    "state/tf5.27-lfm2-merged",
    "speech/frames-attention",
]


def is_allowed(options):
    target = options.get("target")
    if target in FOLDERS and options.keys() & {*PINS, "split_context", "per_row_positions"}:
        return False
    if options.get("quantize") == "w8a8" and "dtype" in options:
        return False
    if "prefill_length" in options:
        is_pinned = options.keys() >= {"batch_size", "cache_length"} and options.get("sequence_length", 1) == 1
        if not is_pinned or "split_context" in options:
            return False
    return "window_caches" not in options or (
        target in ("onnxruntime", "genai") and options.get("sequence_length", 1) == 1
    )


def cover(rng):
    """Greedily, sets of options in which each allowed pair of values occurs."""
    drawn = ({n: rng.choice(v) for n, v in VALUES.items() if rng.random() < share} for share in [0.3, 0.8] * 1000)
    pool = [(options, set(combinations(options.items(), 2))) for options in drawn if is_allowed(options)]
    left = set().union(*(pairs for _, pairs in pool))
    while left:
        options, pairs = max(pool, key=lambda each: len(each[1] & left))
        left -= pairs
        yield options


def runs():
    for seed in range(2):
        for index, options in enumerate(cover(random.Random(seed))):
            kind = KINDS[(index + 3 * seed) % len(KINDS)]
            yield pytest.param(
                kind,
                options,
                marks=[pytest.mark.thorough] * seed,
                id="-".join([kind, *(f"{n}={v}" for n, v in options.items())]),
            )


@pytest.mark.parametrize(("kind", "options"), list(runs()))
def test_verified_or_refused_by_name(kind, options, tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 2, "model_type": "llama"}')
    folder = {"config": tmp_path} if options.get("target") in FOLDERS else {}
    try:
        report = onnx_cachefix.fix(
            FIXTURES / kind / "model.onnx", tmp_path / "out", provider="cpu", assume_complete=True, **options, **folder
        )
    except onnx_cachefix.UnfixableError as refusal:
        assert any(f"--{name.replace('_', '-')}" in str(refusal) for name in options) and "report" not in str(refusal)
    except onnx_cachefix.CannotVerifyError as refusal:
        assert not HAS_BATCHED_CHUNKS and "needs onnxruntime" in str(refusal)
    else:
        assert report["verified"]
