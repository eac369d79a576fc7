"""Four prompts together against one after another, and scoring a text in one call against token by token."""

import statistics
from collections.abc import Callable, Mapping

import english
import peers
from timing import THREADS, ratio, take_turns

import onnx_cachefix

LENGTHS, NEW_TOKENS, SCORED_TOKENS, ROUNDS = (9, 20, 34, 57), 32, 64, 5
TARGETS = {"default target": "onnx", "`--target onnxruntime`": "onnxruntime"}


def row(label: str, calls: Mapping[str, Callable[[], object]]) -> None:
    times = take_turns(calls, ROUNDS)
    seconds = " | ".join(f"{statistics.median(times[name]):.2f}" for name in ("together", "apart"))
    print(f"| {label} | {seconds} | {ratio(times, 'together', 'apart'):.2f} |", flush=True)


def measure(label: str, decoder: onnx_cachefix.Decoder) -> None:
    passages = english.tokens()
    prompts = [passage[:length].tolist() for passage, length in zip(passages, LENGTHS, strict=False)]

    def alone(prompt: list[int]) -> list[int]:
        decoder.reset()
        return list(decoder.generate(prompt, NEW_TOKENS))

    def score(size: int) -> None:
        decoder.reset()
        for start in range(0, SCORED_TOKENS, size):
            decoder.feed(passages[:1, start : start + size], all_logits=True)

    answering = {
        "together": lambda: decoder.generate_batch(prompts, NEW_TOKENS),
        "apart": lambda: list(map(alone, prompts)),
    }
    if answering["together"]() != answering["apart"]():
        raise SystemExit(f"{label}: the batch's answers differ from those of its prompts alone")
    row(f"{label}: {len(prompts)} prompts, {NEW_TOKENS} new tokens each", answering)
    row(
        f"{label}: scoring {SCORED_TOKENS} tokens",
        {"together": lambda: score(SCORED_TOKENS), "apart": lambda: score(1)},
    )


def main() -> None:
    source = peers.pretrained(peers.MODEL, "tf5.27")
    print("| work | together, s | apart, s | ratio |\n| --- | --- | --- | --- |")
    for label, target in TARGETS.items():
        fixed = peers.fixed(source, f"service-{target}.onnx", target=target, per_row_positions=True)
        peers.settle()
        measure(label, onnx_cachefix.Decoder(fixed, provider="cpu", threads=THREADS))


if __name__ == "__main__":
    main()
