"""Size, loss and speed of a mixture of experts with random weights, beside the files of onnxruntime-genai's builder."""

import argparse
import json
import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
import peers
from hybrid import first_logits
from peers import megabytes
from size import row
from timing import Job, Work, load, over_loads, ratio

VOCABULARY = 8192
# LFM2-8B-A1B's experts at half their width, in 3 layers. It has 1.2 GB of weights.
SETTINGS = {
    "vocab_size": VOCABULARY,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "moe_intermediate_size": 896,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 4,
    "num_dense_layers": 1,
    "layer_types": ["full_attention"] * 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "initializer_range": 0.02,
}
FLOAT, INT4, CONTROL = "builder float32", "builder int4", "builder float32 again"
# Each of our files, with its flags and its peer.
OURS = {
    "default target": ({}, FLOAT),
    "`--target onnxruntime`": ({"target": "onnxruntime"}, FLOAT),
    "`--target onnxruntime --quantize int4`": ({"target": "onnxruntime", "quantize": "int4"}, INT4),
}
work = partial(Work, cache=256, vocabulary=VOCABULARY)
TIMED = {"decode": (work(128), 20), "prompt of 32": (work(0, tokens=32), 4), "prompt of 128": (work(0, tokens=128), 2)}


def log_probabilities(path: Path) -> np.ndarray:
    """After each of 128 prompts of random tokens."""
    logits = first_logits(load(path), work(0, tokens=4, batch=128))[:, -1].astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=int, default=8, help="how often each file is loaded afresh")
    loads = parser.parse_args().loads
    arguments = "--arch", "lfm2_moe", "--config", json.dumps(SETTINGS), "--cache-len", 256, "--checkpoint"
    source = peers.export("tf5.27", "experts", *arguments, script="export_hybrid.py")
    builder = partial(peers.builder, pruned=True, checkpoint=source.with_name("checkpoint"))
    files = {FLOAT: builder(), INT4: builder(precision="int4")}
    for index, (name, (flags, _)) in enumerate(OURS.items()):
        files[name] = peers.fixed(source, f"experts-{index}.onnx", last_token_logits=True, **flags)
    files[CONTROL] = files[FLOAT]
    exact = log_probabilities(files[FLOAT])
    losses = {name: (np.exp(exact) * (exact - log_probabilities(path))).sum(1).mean() for name, path in files.items()}
    if any(losses[name] > 1e-6 for name, (_, peer) in OURS.items() if peer == FLOAT):
        sys.exit("a fixed file and the builder's give different logits")

    peers.settle()
    jobs = [Job(each, tuple(files), rounds).run for each, rounds in TIMED.values()]
    pooled = over_loads(files, load, jobs, loads)
    row("file", "MB", "loss", *(f"{label}, ms" for label in TIMED))
    row(*["---"] * (3 + len(TIMED)))
    for name, path in files.items():
        cells = [f"{megabytes(path):.0f}", f"{losses[name]:.3f}"]
        cells += [f"{statistics.median(times[name]) * 1e3:.1f}" for times in pooled]
        if name not in (FLOAT, INT4):
            peer = OURS[name][1] if name in OURS else FLOAT
            shares = [megabytes(path) / megabytes(files[peer]), losses[name] / losses[peer] if peer == INT4 else None]
            shares += [ratio(times, name, peer) for times in pooled]
            cells = [cell + (f" ({share:.2f})" if share else "") for cell, share in zip(cells, shares, strict=True)]
        row(name, *cells)


if __name__ == "__main__":
    main()
