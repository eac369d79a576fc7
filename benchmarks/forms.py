"""Time three exports of SmolLM2, with no cache or a growing one, against the builder: as they are, and fixed."""

import argparse
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import peers
from timing import Times, Work, bind, load, ort, over_loads, ratio, take_turns

# For each form, the environment that exports it and the script's arguments.
EXPORTS = {"whole": ("tf5.27", "--inputs", "attention_mask"), "growing": ("optimum", "--form", "growing")}
# Its folder has one graph for a token, and one for a prompt.
EXPORTERS, PREFILL = "exporters", "prefill"
FORMS = (*EXPORTS, EXPORTERS)
TARGETS = ("genai", "onnxruntime")
PEER = "builder"
KV_HEADS = 3
# What each row times, and in how many rounds.
TABLE = {
    "decode at position 128": (Work(128), 20),
    "decode at position 1,000": (Work(1000), 12),
    "prompt of 128": (Work(0, tokens=128), 3),
}
# The sources are slow, and far enough from the builder to need few.
SOURCE_ROUNDS = 3


def export(form: str, model: str = peers.MODEL, timeout: float | None = None) -> Path:
    if form == EXPORTERS:
        return peers.exporters_folder(model, timeout) / "decode.onnx"
    environment, *arguments = EXPORTS[form]
    name = f"{model.partition('/')[2]}-{form}"
    return peers.export(environment, name, "--pretrained", model, *arguments, script="export_forms.py", timeout=timeout)


def feeds(work: Work, first: int, mask_length: int) -> dict[str, np.ndarray]:
    """The inputs for the tokens from position `first` to the work's last."""
    positions = np.arange(first, work.position + work.tokens)
    return {
        "input_ids": np.random.default_rng(0).integers(work.vocabulary, size=(1, len(positions))),
        "attention_mask": (np.arange(mask_length) <= positions[-1])[None].astype(np.int64),
        "position_ids": positions[None],
        "cache_position": positions,
    }


def call_of(name: str, session: ort.InferenceSession, work: Work) -> Callable[[], None]:
    """One call, ready to repeat. A growing source allocates its presents, and a whole one reads all of the text."""
    declared, total = [each.name for each in session.get_inputs()], work.position + work.tokens
    if name not in FORMS:
        return bind(session, work, feeds(work, work.position, work.cache if "cache_position" in declared else total))
    given, shape = (
        feeds(work, 0 if name == "whole" else work.position, total),
        (1, KV_HEADS, work.position, work.head_size),
    )
    rng = np.random.default_rng(0)
    return partial(
        session.run, None, {n: given[n] if n in given else rng.standard_normal(shape, "f") for n in declared}
    )


def turns(sessions: Mapping[str, ort.InferenceSession], work: Work, rounds: int) -> Times:
    sessions = dict(sessions)
    if (prefill := sessions.pop(PREFILL, None)) and work.tokens > 1:
        sessions[EXPORTERS] = prefill
    return take_turns({name: call_of(name, session, work) for name, session in sessions.items()}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=int, default=16, help="how often each fixed file is loaded afresh")
    loads = parser.parse_args().loads
    sources, files = {form: export(form) for form in FORMS}, {}
    for form, source in sources.items():
        folder = peers.fixed(source, f"{form}-genai", target="genai", config=peers.MODEL, last_token_logits=True)
        files[f"{form}, genai"] = folder / "model.onnx"
        files[f"{form}, onnxruntime"] = peers.fixed(
            source, f"{form}.onnx", target="onnxruntime", last_token_logits=True
        )
    sources[PREFILL] = sources[EXPORTERS].with_name("prefill.onnx")
    peer = {PEER: peers.builder()}
    peers.settle()
    before = over_loads(
        peer | sources, load, [partial(turns, work=w, rounds=SOURCE_ROUNDS) for w, _ in TABLE.values()], 1
    )
    after = over_loads(peer | files, load, [partial(turns, work=w, rounds=n) for w, n in TABLE.values()], loads)

    print(f"| source | work | builder, ms | as it is | {' | '.join(f'`--target {each}`' for each in TARGETS)} |")
    print("| --- " * (4 + len(TARGETS)) + "|")
    for form in FORMS:
        for label, old, new in zip(TABLE, before, after, strict=True):
            shares = [ratio(old, form, PEER), *(ratio(new, f"{form}, {target}", PEER) for target in TARGETS)]
            cells = " | ".join(f"{share:.2f}" for share in shares)
            print(f"| {form} | {label} | {statistics.median(new[PEER]) * 1e3:.1f} | {cells} |")


if __name__ == "__main__":
    main()
