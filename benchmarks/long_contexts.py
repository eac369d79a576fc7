"""Memory for a long prompt, a step in a large cache, and the bytes of window caches."""

import json
import math
import statistics
from collections.abc import Callable
from pathlib import Path

import english
import numpy as np
import onnx
import peers
from size import BIN, cost, row
from timing import Times, Work, bind, load, ratio, take_turns

import onnx_cachefix
from onnx_cachefix.run.tokenizer import Tokenizer

PROMPT_TOKENS, SLOTS, POSITION, POSITIONS = 4000, 8192, 128, 32768
LOADS, ROUNDS = 6, 40
# Gemma-3-1B's layers, heads and windows. Its other sizes do not touch the caches, and are cut down to export quickly.
GEMMA_3_1B = {
    "num_hidden_layers": 26,
    "layer_types": ["full_attention" if layer % 6 == 5 else "sliding_attention" for layer in range(26)],
    "sliding_window": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "max_position_embeddings": POSITIONS,
}


def prompt_peak_bytes(fixed: Path) -> int:
    tokenizer = Tokenizer(peers.MODEL)
    prompt = tokenizer.decode(np.resize(english.tokens(), PROMPT_TOKENS).tolist())
    flags = "--no-chat", "--max-new-tokens", 8, "--provider", "cpu", "--quiet"
    return cost(
        BIN / "onnx-cachefix", "generate", fixed, "--tokenizer", peers.MODEL, "--prompt", prompt, *flags
    ).peak_bytes


def decoder_step(fixed: Path) -> Callable[[], None]:
    decoder = onnx_cachefix.Decoder(fixed, cache_length=SLOTS, provider="cpu")
    decoder.feed([list(range(POSITION))])

    def step() -> None:
        decoder.position = POSITION
        decoder.feed([[5]])

    return step


def step_times(fixed: Path) -> Times:
    """The builder's file gets onnxruntime's default number of threads, as the Decoder does."""
    pooled: Times = {}
    for _ in range(LOADS):
        sessions = {name: load(peers.builder(), threads=0) for name in ("builder", "builder again")}
        calls = {name: bind(session, Work(POSITION, cache=SLOTS)) for name, session in sessions.items()}
        for name, seconds in take_turns({**calls, "Decoder": decoder_step(fixed)}, ROUNDS).items():
            pooled.setdefault(name, []).extend(seconds)
    return pooled


def cache_bytes(fixed: Path) -> int:
    """Return the bytes of one row's float32 caches at `POSITIONS` positions."""
    free = {"batch_size": 1, "cache_length": POSITIONS}
    caches = (each for each in onnx.load(fixed, load_external_data=False).graph.input if "_cache_" in each.name)
    return sum(
        4 * math.prod(d.dim_value or free[d.dim_param] for d in each.type.tensor_type.shape.dim) for each in caches
    )


def main() -> None:
    row("work", "measured", "peer", "ratio")
    row(*["---"] * 4)
    default = peers.fixed(peers.pretrained(peers.MODEL, "tf5.27"), "default.onnx")
    row(
        f"`generate`, prompt of {PROMPT_TOKENS:,} tokens: peak memory",
        f"{prompt_peak_bytes(default) / 1e6:,.0f} MB",
        "",
        "",
    )

    peers.settle()
    times = step_times(default)
    milliseconds = {name: f"{statistics.median(seconds) * 1e3:.1f} ms" for name, seconds in times.items()}
    for name, label in (("Decoder", f"`Decoder`, {SLOTS:,} slots, a step at {POSITION}"), ("builder again",) * 2):
        row(label, milliseconds[name], f"builder: {milliseconds['builder']}", f"{ratio(times, name, 'builder'):.2f}")

    arguments = "--arch", "gemma3_text", "--cache-len", 640, "--reference-len", 8, "--config", json.dumps(GEMMA_3_1B)
    gemma = peers.export("tf5.27", "gemma-3-1b-attention", *arguments)
    full = cache_bytes(peers.fixed(gemma, "gemma-full.onnx", target="onnxruntime"))
    onnx_cachefix.fix(gemma, peers.WORK / "gemma-windows.onnx", target="onnxruntime", window_caches=True)
    small = cache_bytes(peers.WORK / "gemma-windows.onnx")
    label = f"Gemma-3-1B's attention at {POSITIONS:,} positions, `--window-caches`: caches"
    row(label, f"{small / 1e6:,.0f} MB", f"full caches: {full / 1e6:,.0f} MB", f"{small / full:.3f}")


if __name__ == "__main__":
    main()
