"""genai_turns.py PEER FOLDER...: generate from each folder in turn, in the environment that has onnxruntime-genai."""

import json
import statistics
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import onnxruntime_genai as og
from timing import THREADS, Times, over_loads, ratio, take_turns

PROMPT, NEW_TOKENS, LOADS, ROUNDS = list(range(1000, 1064)), 64, 10, 5


def load(folder: Path, graphs: tuple[str, ...] = ("decoder",)) -> og.Model:
    config = og.Config(str(folder))
    options = {"intra_op_num_threads": THREADS}
    config.overlay(json.dumps({"model": {graph: {"session_options": options} for graph in graphs}}))
    return og.Model(config)


def generate(model: og.Model) -> None:
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=len(PROMPT) + NEW_TOKENS, min_length=len(PROMPT) + NEW_TOKENS)
    generator = og.Generator(model, params)
    generator.append_tokens(PROMPT)
    while not generator.is_done():
        generator.generate_next_token()


def turns(models: Mapping[str, og.Model]) -> Times:
    return take_turns({name: partial(generate, model) for name, model in models.items()}, ROUNDS)


def main() -> None:
    folders = {folder.name: folder for folder in map(Path, sys.argv[1:])}
    (times,) = over_loads(folders, load, [turns], LOADS)
    peer = next(iter(folders))
    print("| folder | tokens/s, with the prompt | against the builder |\n| --- | --- | --- |")
    for name in folders:
        print(f"| {name} | {NEW_TOKENS / statistics.median(times[name]):.1f} | {ratio(times, peer, name):.2f} |")


if __name__ == "__main__":
    main()
