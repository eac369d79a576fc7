"""Time whisper-tiny's folders: a transcription against genai's builder, and a step against optimum's export."""

import argparse
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import peers
from timing import Work, load, over_loads, ratio
from whisper import EXPORTED_CACHE, FRAMES, MODEL, PEER, optimum, time_row

STEP_ROUNDS = 30


def export() -> Path:
    arguments = "--pretrained", MODEL, "--speech", "--encoder", "--cache-len", EXPORTED_CACHE, "--context-len", FRAMES
    return peers.export("tf5.27", "whisper-tiny-pair", *arguments, script="export_seq2seq.py")


def builder() -> Path:
    folder = peers.WORK / "whisper-tiny-builder"
    if not (folder / "genai_config.json").exists():
        command = [peers.python("tf5.27"), "-m", "onnxruntime_genai.models.builder", "-m", MODEL, "-o", folder]
        command += ["-e", "cpu", "-p", "fp32", "-c", peers.WORK / "builder-cache", "--extra_options", "hf_token=false"]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=int, default=5, help="how often each folder is loaded afresh")
    loads, source = parser.parse_args().loads, export()
    write = partial(peers.fixed, source, encoder=source.with_name("encoder.onnx"), config=MODEL)
    plain, int8 = write("whisper-genai", target="genai"), write("whisper-genai-int8", target="genai", quantize="int8")
    w8a8 = write("whisper-genai-w8a8", target="genai", quantize="w8a8")
    steps = {
        "genai": plain / "model.onnx",
        "genai, int8": int8 / "model.onnx",
        "genai, w8a8": w8a8 / "model.onnx",
        "optimum, ours": write("whisper-optimum", target="optimum") / "decoder_model_merged.onnx",
    }
    peer, files = builder(), {PEER: optimum(), **steps}
    peers.settle()
    turns = Path(__file__).with_name("whisper_turns.py")
    subprocess.run([peers.python("tf5.27"), turns, str(loads), peer, plain, int8, w8a8], check=True)
    job = partial(time_row, Work(64), STEP_ROUNDS, tuple(steps))
    (times,) = over_loads(files, load, [job], loads)
    print("\n| decoder | a step at position 64, ms | against optimum's export |\n| --- | --- | --- |")
    for name in files:
        print(f"| {name} | {statistics.median(times[name]) * 1e3:.1f} | {ratio(times, name, PEER):.2f} |")


if __name__ == "__main__":
    main()
