"""Time and peak memory of the command on large files, against onnxslim, cp and one forward pass."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import peers
import shapes

BIN = Path(sys.executable).parent
SCRATCH = peers.WORK / "scratch"
ROUNDS = 3
# One step of the source on this CPU, with each bfloat16 weight cast where it is used.
FORWARD_PASS = """
import statistics, sys, time, numpy, pathlib
from onnx_cachefix.graph.read import read
from onnx_cachefix.graph.region import Region
model = read(pathlib.Path(sys.argv[1]))
step, times = Region(model.inputs, model.outputs, model.opsets, whole_model=True), []
for position in range(5):
    start = time.perf_counter()
    step(numpy.array([[5]]), numpy.array([position]))
    times.append(time.perf_counter() - start)
print(statistics.median(times))
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_bytes / 1e6:,.0f} MB"


def cost(*command: object) -> Cost:
    peers.settle()
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def in_turns(*commands: list[object], rounds: int = ROUNDS) -> list[Cost]:
    """The median time and the highest peak of each. Each starts with an empty scratch folder."""
    runs: list[list[Cost]] = [[] for _ in commands]
    for _ in range(rounds):
        for command, costs in zip(commands, runs, strict=True):
            shutil.rmtree(SCRATCH, ignore_errors=True)
            SCRATCH.mkdir(parents=True)
            costs.append(cost(*command))
    return [Cost(statistics.median(c.seconds for c in costs), max(c.peak_bytes for c in costs)) for costs in runs]


def fixing(source: Path, *flags: str) -> list[object]:
    return [BIN / "onnx-cachefix", source, "-o", SCRATCH / "fixed.onnx", "--provider", "cpu", *flags]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def file_bytes(model: Path) -> int:
    return sum(path.stat().st_size for path in model.parent.glob("model.onnx*"))


def llama(layers: int, length: int) -> Path:
    config = json.dumps({"num_hidden_layers": layers, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64})
    arguments = "--arch", "llama", "--cache-len", length, "--reference-len", 8, "--config", config
    return peers.export("tf5.27", f"llama-{layers}-{length}", *arguments)


def real_model(model: str) -> None:
    source = peers.pretrained(model, "tf5.27")
    slim, fast, verified = in_turns(
        [BIN / "onnxslim", source, SCRATCH / "slim.onnx"], fixing(source, "--no-verify"), fixing(source)
    )
    label = f"{peers.short_name(model)}, {file_bytes(source) / 1e9:.1f} GB"
    for work, found in (("`--no-verify`", fast), ("with verification", verified)):
        row(label, work, found, f"onnxslim: {slim}", f"{found.seconds / slim.seconds:.2f}")


def large_file() -> None:
    gemma = shapes.export("gemma-2b", environment="tf4.52")
    copy, fast = in_turns(["cp", gemma.with_suffix(".onnx.data"), SCRATCH], fixing(gemma, "--no-verify"))
    row(
        "Gemma-2B's shape, 5 GB",
        "`--no-verify`",
        fast,
        f"cp: {copy.seconds:.1f} s",
        f"{fast.seconds / copy.seconds:.2f}",
    )
    step = float(subprocess.check_output([sys.executable, "-c", FORWARD_PASS, gemma]))
    found = cost(BIN / "onnx-cachefix", "verify", gemma, SCRATCH / "fixed.onnx", "--provider", "cpu")
    row("the same", "`verify`", found, f"one forward pass: {step:.1f} s", f"{found.seconds / step:.0f}")


def growth() -> None:
    base, *grown = llama(4, 1024), llama(40, 1024), llama(4, 10240)
    small, *costs = in_turns(*(fixing(model, "--no-verify") for model in (base, *grown)))
    for name, model, found in zip(("layers", "cache length"), grown, costs, strict=True):
        ratios = f"time {found.seconds / small.seconds:.1f}, memory {found.peak_bytes / small.peak_bytes:.1f}"
        label = f"ten times the {name}, {file_bytes(model) / file_bytes(base):.1f} times the file"
        row(label, "`--no-verify`", found, f"4 layers, cache 1,024: {small}", ratios)


def main() -> None:
    parts = {"real": lambda: real_model(arguments.model), "large": large_file, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, action="append", help="may be repeated; default: all")
    parser.add_argument("--model", default=peers.MODEL, help="the real model's Hugging Face id")
    arguments = parser.parse_args()
    row("input", "work", "cost", "peer", "ratio")
    row(*["---"] * 5)
    for name in arguments.part or parts:
        parts[name]()
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
