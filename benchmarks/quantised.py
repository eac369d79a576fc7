"""Size, loss and speed of the quantised files beside the builder's and llama.cpp's, as a table and a chart."""

import argparse
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import english
import llama_peer
import matplotlib.pyplot as plt
import numpy as np
import peers
from peers import megabytes
from size import row
from timing import Times, Work, bind, load, ort, over_loads, ratio, take_turns

FLOAT, CONTROL = "builder float32", "builder int4 again"
INT4, INT8, INTEGERS = "--quantize int4", "--quantize int8", "--quantize w8a8"
OUR_64, THEIR_64 = f"{INT4} --block-size 64", "builder int4, blocks of 64"
# In all other rows a prompt gets each token's logits.
OUR_LAST, THEIR_LAST = f"{INT4} --last-token-logits", "llama.cpp Q4_0, last logits"
# The file that each row's ratios are to.
COMPARED_WITH = {
    INT8: "builder int8",
    INTEGERS: INT8,
    **dict.fromkeys((INT4, THEIR_64, OUR_64, OUR_LAST, CONTROL), "builder int4"),
    "llama.cpp Q8_0": INT8,
    "llama.cpp Q4_K_M": INT4,
    "llama.cpp Q4_0": INT4,
    THEIR_LAST: OUR_LAST,
}
# What each column times, and in how many rounds.
TIMED = {
    "token at 128, ms": (Work(128), 40),
    "token at 1,000, ms": (Work(1000), 20),
    "prompt of 128, ms": (Work(0, tokens=128), 2),
}
SIZE, LOSS = "size, MB", "loss, KL from float32"
COLOURS = {"builder": "#9a9a9a", "--quantize": "#1f6fb2", "llama.cpp": "#d9a05b"}
Session = ort.InferenceSession | llama_peer.Session


def files_of(model: str) -> dict[str, Path]:
    source, builder = peers.pretrained(model, "tf5.27"), partial(peers.builder, model=model)

    def ours(name: str, **options: object) -> Path:
        return peers.fixed(source, f"{peers.short_name(model)}-{name}.onnx", target="onnxruntime", **options)

    return {
        FLOAT: builder(),
        "builder int8": builder(precision="int8"),
        INT8: ours("int8", quantize="int8"),
        INTEGERS: ours("w8a8", quantize="w8a8"),
        "llama.cpp Q8_0": llama_peer.quantised(model, "Q8_0"),
        "builder int4": builder(precision="int4"),
        INT4: ours("int4", quantize="int4"),
        "llama.cpp Q4_K_M": llama_peer.quantised(model, "Q4_K_M"),
        "llama.cpp Q4_0": llama_peer.quantised(model, "Q4_0"),
        THEIR_64: builder(precision="int4", block_size=64),
        OUR_64: ours("int4-64", quantize="int4", block_size=64),
    }


def open_file(path: Path) -> Session:
    return llama_peer.Session(path) if path.suffix == ".gguf" else load(path)


def predictions(path: Path, passages: np.ndarray, head_size: int) -> np.ndarray:
    session = open_file(path)
    logits = session.logits if isinstance(session, llama_peer.Session) else partial(english.logits, session, head_size)
    return english.log_probabilities(logits, passages)


def times_of(work: Work, rounds: int, sessions: Mapping[str, Session]) -> Times:
    def call_of(name: str, session: Session) -> Callable[[], None]:
        if isinstance(session, llama_peer.Session):
            return session.bind(work, each_token=name != THEIR_LAST)
        return bind(session, work)

    return take_turns({name: call_of(name, session) for name, session in sessions.items()}, rounds)


def print_table(files: Mapping[str, Path], losses: Mapping[str, tuple[float, float]], pooled: list[Times]) -> None:
    def cell(form: str, value: float, share: float | None) -> str:
        return format(value, form) + ("" if share is None else f" ({share:.2f})")

    row("file", "MB", "loss", "same top token", *TIMED)
    row(*["---"] * (4 + len(TIMED)))
    for name, path in files.items():
        peer = COMPARED_WITH.get(name)
        cells = [cell(".1f", megabytes(path), peer and megabytes(path) / megabytes(files[peer])), "", ""]
        if name in losses:
            loss, same = losses[name]
            cells[1:] = cell(".3g", loss, peer and loss / losses[peer][0]), f"{same:.0%}"
        times = (cell(".1f", statistics.median(each[name]) * 1e3, peer and ratio(each, name, peer)) for each in pooled)
        row(f"`{name}`" if name.startswith("--") else name, *cells, *times)


def draw(panels: Mapping[str, Mapping[str, float]], model: str, path: Path) -> None:
    figure, axes = plt.subplots(1, len(panels), figsize=(11, 3.6), sharey=True, layout="constrained")
    for each, (title, values) in zip(axes, panels.items(), strict=True):
        bars = each.barh(list(values), list(values.values()), color=[COLOURS[name.split()[0]] for name in values])
        form = "{:.2g}" if title == LOSS else "{:.0f}" if min(values.values()) > 50 else "{:.1f}"
        each.bar_label(bars, fmt=form, padding=3)
        each.set_title(title, loc="left", fontsize=10)
        each.set_xticks([])
        each.margins(x=0.3)
        each.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.suptitle(f"{peers.short_name(model)} on a CPU; less is better", fontsize=11)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=peers.MODEL, help="its id on Hugging Face")
    parser.add_argument("--chart", type=Path, help="by default in the work folder")
    parser.add_argument("--loads", type=int, default=6, help="how often each file is loaded afresh")
    arguments = parser.parse_args()
    model, prefix = arguments.model, peers.short_name(arguments.model)
    files, passages = files_of(model), english.tokens(model)
    sizes = peers.sizes(files[FLOAT])
    predicted = partial(predictions, passages=passages, head_size=sizes["head_size"])
    exact = predicted(files[FLOAT])
    losses = {name: english.loss(exact, exact if name == FLOAT else predicted(path)) for name, path in files.items()}
    del exact

    timed = files | {
        OUR_LAST: peers.fixed(files[INT4], f"{prefix}-int4-last.onnx", last_token_logits=True),
        THEIR_LAST: files["llama.cpp Q4_0"],
        CONTROL: files["builder int4"],
    }
    peers.settle()
    jobs = [partial(times_of, replace(work, **sizes), rounds) for work, rounds in TIMED.values()]
    pooled = over_loads(timed, open_file, jobs, arguments.loads)
    print_table(timed, losses, pooled)

    panels = {SIZE: {name: megabytes(files[name]) for name in files}, LOSS: {name: losses[name][0] for name in files}}
    for title, times in zip(TIMED, pooled, strict=True):
        panels[title] = {name: statistics.median(times[name]) * 1e3 for name in files}
    chart = arguments.chart or peers.WORK / f"{prefix}-quantised.png"
    draw(panels, model, chart)
    print(f"chart: {chart}")


if __name__ == "__main__":
    main()
