"""Time hybrid models with random weights against the graph that onnxruntime-genai's builder writes for them."""

import argparse
import json
import statistics
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime as ort
import peers
from timing import Job, Work, feeds_for, load, over_loads, ratio, state_shape

REAL_SIZED = {"hidden_size": 1024, "initializer_range": 0.02, "tie_word_embeddings": True, "head_dim": 64}
# Each model's architecture and settings.
MODELS = {
    "lfm2-350m": (
        "lfm2",
        {
            "vocab_size": 65536,
            "intermediate_size": 4608,
            "num_hidden_layers": 16,
            "layer_types": ["full_attention" if n in (2, 5, 8, 10, 12, 14) else "conv" for n in range(16)],
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
        },
    ),
    # The widths of Qwen3.5-0.8B, with a third of its layers and of its vocabulary.
    "qwen3.5-small": (
        "qwen3_5_text",
        {
            "vocab_size": 81920,
            "intermediate_size": 3584,
            "num_hidden_layers": 8,
            "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 2,
            "num_attention_heads": 8,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e7,
                "partial_rotary_factor": 0.25,
                "mrope_section": [11, 11, 10],
                "mrope_interleaved": True,
            },
        },
    ),
}


def export(name: str) -> Path:
    architecture, settings = MODELS[name]
    arguments = "--arch", architecture, "--config", json.dumps(REAL_SIZED | settings), "--cache-len", 1024
    return peers.export("tf5.27", name, *arguments, "--checkpoint", script="export_hybrid.py")


def files_of(name: str) -> dict[str, Path]:
    """The peer comes first. It computes the last token's logits alone, as the fused file does."""
    source = export(name)
    builder = peers.builder(pruned=True, checkpoint=source.with_name("checkpoint"))
    return {
        "builder": builder,
        "default": peers.fixed(source, f"{name}-default.onnx", last_token_logits=True),
        "fused": peers.fixed(source, f"{name}-fused.onnx", target="onnxruntime", last_token_logits=True),
        # How far a second load of the builder's file lies from 1.00 is the method's own error.
        "builder again": builder,
    }


def require_same_logits(files: Mapping[str, Path], head_size: int) -> None:
    """A race between files that compute different things would say nothing."""
    sessions = (load(path) for path in dict.fromkeys(files.values()))
    expected, *others = (first_logits(session, Work(0, tokens=16, head_size=head_size)) for session in sessions)
    if max(np.abs(found - expected).max() for found in others) > 2e-3 * expected.std():
        raise SystemExit("a fixed file and the builder's give different logits")


def first_logits(session: ort.InferenceSession, work: Work) -> np.ndarray:
    """After a prompt, from empty states."""
    feeds = feeds_for(work)
    given = {
        each.name: feeds[each.name] if each.name in feeds else np.zeros(state_shape(each, work), np.float32)
        for each in session.get_inputs()
    }
    return session.run([session.get_outputs()[0].name], given)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--loads", type=int, default=3, help="how often each file is loaded afresh")
    arguments = parser.parse_args()
    print("| model | work | builder, ms | default | `--target onnxruntime` | builder again |\n" + "| --- " * 6 + "|")
    for name in arguments.model or MODELS:
        files, head_size = files_of(name), (REAL_SIZED | MODELS[name][1])["head_dim"]
        require_same_logits(files, head_size)
        peers.settle()
        table = {
            "decode at position 128": Job(Work(128, head_size=head_size), tuple(files), 20),
            "prompt of 128": Job(Work(0, tokens=128, head_size=head_size), tuple(files), 4),
        }
        jobs = [job.run for job in table.values()]
        pooled = over_loads(files, load, jobs, arguments.loads)
        for label, times in zip(table, pooled, strict=True):
            shares = " | ".join(f"{ratio(times, other, 'builder'):.2f}" for other in list(files)[1:])
            print(f"| {name} | {label} | {statistics.median(times['builder']) * 1e3:.1f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
