"""Size, loss and speed of the quantised files beside the builder's, as a table and a chart."""

import argparse
import statistics
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import english
import matplotlib.pyplot as plt
import peers
from peers import megabytes
from size import row
from timing import Job, Work, load, over_loads, ratio

WIDTHS = ("int4", "int8")
FLOAT, CONTROL = "builder float32", "builder int4 again"
LARGER_BLOCKS = "builder int4, blocks of 64"
INTEGERS = "--quantize w8a8"
DECODE, PROMPT = Work(128), Work(0, tokens=128)
OURS, THEIRS = "#1f6fb2", "#9a9a9a"


@dataclass(frozen=True)
class Figures:
    megabytes: float
    decode_ms: float
    loss: float


def draw(figures: dict[str, Figures], path: Path) -> None:
    panels = {
        "megabytes": ("size, MB", "{:.0f}"),
        "decode_ms": ("ms for each token", "{:.1f}"),
        "loss": ("KL divergence from float32", "{:.2g}"),
    }
    figure, axes = plt.subplots(1, len(panels), figsize=(8, 3), sharey=True, layout="constrained")
    colours = [THEIRS if name.startswith("builder") else OURS for name in figures]
    for each, (field, (title, form)) in zip(axes, panels.items(), strict=True):
        bars = each.barh(list(figures), [getattr(found, field) for found in figures.values()], color=colours)
        each.bar_label(bars, fmt=form, padding=3)
        each.set_title(title, loc="left", fontsize=10)
        each.set_xticks([])
        each.margins(x=0.2)
        each.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.suptitle("SmolLM2-135M on a CPU; less is better", fontsize=11)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=peers.WORK / "quantised.png")
    parser.add_argument("--loads", type=int, default=6, help="how often each file is loaded afresh")
    arguments = parser.parse_args()
    fixing = partial(peers.fixed, peers.pretrained(peers.MODEL, "tf5.27"), target="onnxruntime")
    files = {FLOAT: peers.builder()}
    for width in reversed(WIDTHS):
        files[f"builder {width}"] = peers.builder(precision=width)
        files[f"--quantize {width}"] = fixing(f"{width}.onnx", quantize=width)
    files[INTEGERS] = fixing("w8a8.onnx", quantize="w8a8")
    files[LARGER_BLOCKS] = peers.builder(precision="int4", block_size=64)
    files["--quantize int4 --block-size 64"] = fixing("int4-64.onnx", quantize="int4", block_size=64)
    passages = english.tokens()
    exact = english.log_probabilities(files[FLOAT], passages, 64)
    losses = {name: english.loss(exact, english.log_probabilities(path, passages, 64)) for name, path in files.items()}
    del exact

    last = "--quantize int4 --last-token-logits"
    timed = {**files, last: peers.fixed(files["--quantize int4"], "int4-last.onnx", last_token_logits=True)}
    timed[CONTROL] = files["builder int4"]
    peers.settle()
    row("file", "MB", "loss", "same top token", "decode, ms", "prompt of 128, ms")
    row(*["---"] * 6)
    jobs = [
        partial(Job(work, tuple(timed), rounds).run, provider="cpu") for work, rounds in ((DECODE, 50), (PROMPT, 2))
    ]
    pooled = over_loads(timed, partial(load, provider="cpu"), jobs, arguments.loads)

    def cell(form: str, value: float, share: float | None) -> str:
        return format(value, form) + ("" if share is None else f" ({share:.2f})")

    for name, path in timed.items():
        peer = next((f"builder {width}" for width in WIDTHS if width in name and name != f"builder {width}"), None)
        peer = "--quantize int8" if name == INTEGERS else peer
        cells = [cell(".1f", megabytes(path), peer and megabytes(path) / megabytes(files[peer])), "", ""]
        if name in losses:
            cells[1:] = (
                cell(".3g", losses[name][0], peer and losses[name][0] / losses[peer][0]),
                f"{losses[name][1]:.0%}",
            )
        times = (cell(".1f", statistics.median(each[name]) * 1e3, peer and ratio(each, name, peer)) for each in pooled)
        row(name if name.startswith("builder") else f"`{name}`", *cells, *times)
    decode_ms = {name: statistics.median(pooled[0][name]) * 1e3 for name in files}
    draw(
        {name: Figures(megabytes(path), decode_ms[name], losses[name][0]) for name, path in files.items()},
        arguments.chart,
    )
    print(f"chart: {arguments.chart}")


if __name__ == "__main__":
    main()
