"""Time the fixed files against the graph that onnxruntime-genai's builder writes, and draw time per token."""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import peers
from timing import Job, Work, bind, load, over_loads, ratio, take_turns

FUSED = "--target onnxruntime --last-token-logits"
# A second load of the builder's file: how far it lies from 1.00 is the method's own error.
CONTROL = "builder again"
COLUMNS = ("default", FUSED, CONTROL)
# What each row times. The first of its files is the peer.
TABLE = {
    "decode at position 128": Job(Work(128), ("builder", *COLUMNS), 80),
    "prompt of 128": Job(Work(0, tokens=128), ("builder", *COLUMNS), 12),
    "prompt of 128, against prune_lm_head": Job(Work(0, tokens=128), ("builder, pruned", "default", FUSED), 6),
    "decode at position 1,000": Job(Work(1000), ("builder", *COLUMNS), 40),
    "decode, cache of 4,096": Job(Work(128, cache=4096), ("builder", *COLUMNS), 30),
    "decode at batch 8": Job(Work(128, batch=8), ("builder", *COLUMNS), 20),
}
POSITIONS = (0, 128, 256, 384, 512, 640, 768, 896, 1023)
RESIDENT = """
import sys, pathlib, psutil, timing
session = timing.load(pathlib.Path(sys.argv[1]))
timing.bind(session, timing.Work(128))()
print(psutil.Process().memory_info().rss)
"""


def resident_bytes(path: Path) -> int:
    """After loading the file and one decode step, in a process of its own."""
    return int(subprocess.check_output([sys.executable, "-c", RESIDENT, path.absolute()], cwd=Path(__file__).parent))


def draw(times: dict[str, list[float]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for name, milliseconds in times.items():
        axes.plot(POSITIONS, milliseconds, "--" if name == "builder" else "-", marker=".", label=name)
    axes.set(xlabel="position, in a cache of 1,024", ylabel="ms for each token", ylim=(0, None))
    axes.set_title("SmolLM2-135M on CPU, batch 1")
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=peers.WORK / "speed.png")
    parser.add_argument("--loads", type=int, default=10, help="how often each file is loaded afresh")
    arguments = parser.parse_args()
    source = peers.pretrained(peers.MODEL, "tf5.27")
    files = {
        "builder": peers.builder(),
        CONTROL: peers.builder(),
        "builder, pruned": peers.builder(pruned=True),
        "default": peers.fixed(source, "default.onnx"),
        FUSED: peers.fixed(source, "fused.onnx", target="onnxruntime", last_token_logits=True),
    }
    peers.settle()
    print(f"| work | builder, ms | default | `{FUSED}` | {CONTROL} |\n| --- | --- | --- | --- | --- |")
    memory = {name: resident_bytes(files[name]) for name in ("builder", *COLUMNS)}
    shares = " | ".join(f"{memory[name] / memory['builder']:.2f}" for name in COLUMNS)
    print(f"| resident memory | ({memory['builder'] / 1e6:.0f} MB) | {shares} |", flush=True)

    pooled = over_loads(files, load, [job.run for job in TABLE.values()], arguments.loads)
    for label, times in zip(TABLE, pooled, strict=True):
        peer = TABLE[label].names[0]
        shares = " | ".join(f"{ratio(times, name, peer):.2f}" if name in times else "" for name in COLUMNS)
        print(f"| {label} | {statistics.median(times[peer]) * 1e3:.1f} | {shares} |", flush=True)

    names = ("builder", "default", FUSED)
    sessions = {name: load(files[name]) for name in names}
    calls = {f"{name}@{at}": bind(sessions[name], Work(at)) for name in names for at in POSITIONS}
    times = take_turns(calls, 30)
    curves = {name: [statistics.median(times[f"{name}@{at}"]) * 1e3 for at in POSITIONS] for name in names}
    draw(curves, arguments.chart)
    print(f"chart: {arguments.chart}")


if __name__ == "__main__":
    main()
