"""The settings of real models, for exports with random weights that need no download."""

import json
from pathlib import Path

import peers

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
GEMMA_2B = {
    "vocab_size": 256000,
    "hidden_size": 2048,
    "intermediate_size": 16384,
    "num_hidden_layers": 18,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
}
LLAMA_2_7B = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
}
# Each one's architecture, the type that it is exported in, and its settings.
SHAPES = {
    "smollm2-135m": ("llama", "float32", SMOLLM2_135M),
    "gemma-2b": ("gemma", "bfloat16", GEMMA_2B),
    "llama-2-7b": ("llama", "float16", LLAMA_2_7B),
}


def export(name: str, *flags: str, environment: str = "tf5.27") -> Path:
    architecture, dtype, settings = SHAPES[name]
    config = json.dumps(settings | {"initializer_range": 0.02, "max_position_embeddings": 4096})
    arguments = "--arch", architecture, "--dtype", dtype, "--config", config, "--cache-len", 1234, "--reference-len", 16
    return peers.export(environment, name, *arguments, *flags)
