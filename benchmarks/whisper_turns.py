"""whisper_turns.py LOADS PEER FOLDER...: transcribe with each folder in turn, where onnxruntime-genai is installed."""

import statistics
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime_genai as og
from genai_turns import load
from timing import Times, over_loads, ratio, take_turns

# English, transcribed, without timestamps.
PROMPT = np.array([[50258, 50259, 50359, 50363]], np.int32)
FEATURES = np.random.default_rng(0).normal(0, 0.5, (1, 80, 3000)).astype(np.float32)
NEW_TOKENS, ROUNDS = 64, 3


def transcribe(model: og.Model) -> None:
    params, length = og.GeneratorParams(model), PROMPT.size + NEW_TOKENS
    params.set_search_options(max_length=length, min_length=length)
    generator, inputs = og.Generator(model, params), og.NamedTensors()
    inputs["audio_features"], inputs["input_ids"] = FEATURES, PROMPT
    generator.set_inputs(inputs)
    while not generator.is_done():
        generator.generate_next_token()


def turns(models: Mapping[str, og.Model]) -> Times:
    return take_turns({name: partial(transcribe, model) for name, model in models.items()}, ROUNDS)


def main() -> None:
    folders = {folder.name: folder for folder in map(Path, sys.argv[2:])}
    (times,) = over_loads(folders, partial(load, graphs=("encoder", "decoder")), [turns], int(sys.argv[1]))
    peer = next(iter(folders))
    print(f"| folder | the encoder and {NEW_TOKENS} tokens, ms | against the builder |\n| --- | --- | --- |")
    for name in folders:
        print(f"| {name} | {statistics.median(times[name]) * 1e3:.0f} | {ratio(times, name, peer):.2f} |")


if __name__ == "__main__":
    main()
