"""Time a decode step of whisper-tiny's fixed export against optimum-onnx's decoder_with_past_model.onnx."""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import peers
from timing import Times, Work, load, ort, over_loads, ratio, take_turns

MODEL = "openai/whisper-tiny"
HEADS, HEAD_SIZE, FRAMES, EXPORTED_CACHE = 6, 64, 1500, 128
# Of the random keys and values. Larger keys give subnormal attention weights, which a CPU multiplies slowly.
SPREAD = 0.05
PEER, UNSPLIT, SPLIT, FUSED = "optimum", "no flag", "`--split-context`", "`--split-context --target onnxruntime`"
# A second load of the peer's file: how far it lies from 1.00 is the method's own error.
CONTROL = "optimum again"
COLUMNS = (SPLIT, FUSED, CONTROL)
# What each row times, in how many rounds, and which of our files.
TABLE = {
    "position 64, cache of 128": (Work(64, cache=EXPORTED_CACHE), 40, COLUMNS),
    "position 64, cache of 448": (Work(64, cache=448), 20, COLUMNS),
    "position 447, cache of 448": (Work(447, cache=448), 20, COLUMNS),
    "batch 4, position 64, cache of 128": (Work(64, batch=4, cache=EXPORTED_CACHE), 10, COLUMNS),
    "position 64, cache of 128, unsplit": (Work(64, cache=EXPORTED_CACHE), 5, (UNSPLIT,)),
}


def export() -> Path:
    arguments = "--pretrained", MODEL, "--speech", "--cache-len", EXPORTED_CACHE, "--context-len", FRAMES
    return peers.export("tf5.27", "whisper-tiny", *arguments, script="export_seq2seq.py")


def optimum() -> Path:
    path = peers.WORK / "whisper-tiny-optimum" / "decoder_with_past_model.onnx"
    if not path.exists():
        command = [peers.python("optimum").with_name("optimum-cli"), "export", "onnx", "--model", MODEL, path.parent]
        options = ["--task", "automatic-speech-recognition-with-past", "--no-post-process"]
        subprocess.run([*command, *options], check=True, stdout=sys.stderr)
    return path


def bind(session: ort.InferenceSession, work: Work) -> Callable[[], None]:
    """One step, ready to repeat. Every input and output has its buffer already, so neither side allocates or copies."""
    rng, binding = np.random.default_rng(0), session.io_binding()
    sizes = {"batch_size": work.batch, "cache_length": work.cache, "context_length": FRAMES}
    buffers = {}
    for declared in session.get_inputs():
        name = declared.name
        if name.endswith("input_ids"):
            array = rng.integers(30000, size=(work.batch, 1))
        elif name == "cache_position":
            array = np.array([work.position])
        elif name.startswith("past_key_values"):
            length = FRAMES if ".encoder." in name else work.position
            array = SPREAD * rng.standard_normal((work.batch, HEADS, length, HEAD_SIZE), np.float32)
        else:
            array = SPREAD * rng.standard_normal([sizes.get(dim, dim) for dim in declared.shape], np.float32)
        buffers[name] = ort.OrtValue.ortvalue_from_numpy(array)
        binding.bind_ortvalue_input(name, buffers[name])
    names = [declared.name for declared in session.get_outputs()]
    for name, result in zip(names, session.run_with_ort_values(names, buffers), strict=True):
        buffers[name] = buffers.get(name.removeprefix("present_"), result)
        binding.bind_ortvalue_output(name, buffers[name])

    def call(_alive: object = buffers) -> None:
        session.run_with_iobinding(binding)

    return call


def time_row(work: Work, rounds: int, names: tuple[str, ...], sessions: Mapping[str, ort.InferenceSession]) -> Times:
    return take_turns({name: bind(sessions[name], work) for name in (PEER, *names)}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=int, default=20, help="how often each file is loaded afresh")
    arguments = parser.parse_args()
    source = export()
    files = {
        PEER: optimum(),
        CONTROL: optimum(),
        UNSPLIT: peers.fixed(source, "whisper-unsplit.onnx"),
        SPLIT: peers.fixed(source, "whisper-split.onnx", split_context=True),
        FUSED: peers.fixed(source, "whisper-fused.onnx", split_context=True, target="onnxruntime"),
    }
    peers.settle()
    jobs = [partial(time_row, *row) for row in TABLE.values()]
    pooled = over_loads(files, load, jobs, arguments.loads)
    columns = (UNSPLIT, *COLUMNS)
    print(f"| step | optimum, ms | {' | '.join(columns)} |\n|{' --- |' * (2 + len(columns))}")
    for label, times in zip(TABLE, pooled, strict=True):
        shares = " | ".join(f"{ratio(times, name, PEER):.2f}" if name in times else "" for name in columns)
        print(f"| {label} | {statistics.median(times[PEER]) * 1e3:.1f} | {shares} |")


if __name__ == "__main__":
    main()
