"""Tokens per second in onnxruntime-genai: our folder against the builder's."""

import subprocess
from pathlib import Path

import peers


def main() -> None:
    source = peers.pretrained(peers.MODEL, "tf5.27")
    folders = [
        peers.builder().parent,
        peers.fixed(source, "genai", target="genai", config=peers.MODEL),
        peers.fixed(source, "genai-last-token-logits", target="genai", config=peers.MODEL, last_token_logits=True),
    ]
    peers.settle()
    subprocess.run([peers.python("tf5.27"), Path(__file__).with_name("genai_turns.py"), *folders], check=True)


if __name__ == "__main__":
    main()
