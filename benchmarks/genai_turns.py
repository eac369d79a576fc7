"""genai_turns.py PEER FOLDER...: generate from each folder in turn, in the environment that has onnxruntime-genai."""

import json
import statistics
import sys
from functools import partial
from pathlib import Path

import onnxruntime_genai as og
from timing import THREADS, ratio, take_turns

PROMPT, NEW_TOKENS, ROUNDS = list(range(1000, 1064)), 64, 20


def load(folder: str) -> og.Model:
    config = og.Config(folder)
    options = {"intra_op_num_threads": THREADS}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return og.Model(config)


def generate(model: og.Model) -> None:
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=len(PROMPT) + NEW_TOKENS, min_length=len(PROMPT) + NEW_TOKENS)
    generator = og.Generator(model, params)
    generator.append_tokens(PROMPT)
    while not generator.is_done():
        generator.generate_next_token()


def main() -> None:
    times = take_turns({Path(folder).name: partial(generate, load(folder)) for folder in sys.argv[1:]}, ROUNDS)
    peer = next(iter(times))
    print("| folder | tokens/s, with the prompt | against the builder |\n| --- | --- | --- |")
    for name, seconds in times.items():
        print(f"| {name} | {NEW_TOKENS / statistics.median(seconds):.1f} | {ratio(times, peer, name):.2f} |")


if __name__ == "__main__":
    main()
