"""A static pair against the two single files that it stands for: time for a token and for a prompt, and memory."""

import multiprocessing
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import peers
import psutil
from timing import THREADS, Times, over_loads, ratio, take_turns

import onnx_cachefix

PINS, BLOCK, PROMPT = {"batch_size": 1, "cache_length": 1024}, 64, 512
SIZES = {"pair": {"prefill_length": BLOCK}, "one": {"sequence_length": 1}, "block": {"sequence_length": BLOCK}}
FORMS = {"float32": {}, "`--quantize int4`": {"quantize": "int4"}}
LOADS, STEPS, PROMPTS, GOAL = 3, 30, 3, 1.05
TOKENS = np.random.default_rng(0).integers(30000, size=(1, PROMPT))

load = partial(onnx_cachefix.Decoder, provider="cpu", threads=THREADS)


def fed(decoder: onnx_cachefix.Decoder, count: int) -> Callable[[], object]:
    def call() -> object:
        decoder.rewind(0)
        return decoder.feed(TOKENS[:, :count])

    return call


def against(peer: str, count: int, rounds: int, decoders: Mapping[str, onnx_cachefix.Decoder]) -> Times:
    return take_turns({name: fed(decoders[name], count) for name in ("pair", peer)}, rounds)


def resident_megabytes(path: Path) -> float:
    """What loading the file and making a call of each kind adds to a new process."""
    before, decoder = psutil.Process().memory_info().rss, load(path)
    decoder.feed(TOKENS[:, : BLOCK + 1])
    return (psutil.Process().memory_info().rss - before) / 1e6


def row(label: str, own: float, peer: float, quotient: float) -> None:
    print(f"| {label} | {own:.1f} | {peer:.1f} | {quotient:.2f} |", flush=True)


def measure(label: str, files: Mapping[str, Path]) -> list[float]:
    """Print the rows, and return the ratios of the times."""
    works = {"a token, ms": ("one", 1, STEPS), f"a prompt of {PROMPT}, ms": ("block", PROMPT, PROMPTS)}
    found, ratios = over_loads(files, load, [partial(against, *work) for work in works.values()], LOADS), []
    for (name, (peer, *_)), times in zip(works.items(), found, strict=True):
        ratios.append(ratio(times, "pair", peer))
        row(f"{label}: {name}", *(1e3 * statistics.median(times[each]) for each in ("pair", peer)), ratios[-1])
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        own, peer = (pool.apply(resident_megabytes, [files[name]]) for name in ("pair", "one"))
    row(f"{label}: memory, MB", own, peer, own / peer)
    return ratios


def main() -> None:
    source, ratios = peers.pretrained(peers.MODEL, "tf5.27"), []
    print("| work | pair | single file | ratio |\n| --- | --- | --- | --- |")
    for label, form in FORMS.items():
        files = {name: peers.fixed(source, f"static-{name}.onnx", **PINS, **own, **form) for name, own in SIZES.items()}
        peers.settle()
        ratios += measure(label, files)
    print(f"\nThe largest ratio of times is {max(ratios):.2f}, and the goal is at most {GOAL}.")


if __name__ == "__main__":
    main()
