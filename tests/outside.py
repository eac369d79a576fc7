"""The other runtimes and the exporters, each in the environment that the Makefile made for it."""

import json
import os
import pty
import shutil
import subprocess
from pathlib import Path

import numpy as np
from peers import ENVIRONMENTS, python
from support import COMMAND

from onnx_cachefix import Decoder

SCRIPTS = Path(__file__).with_name("runtimes")
COUNT = 32
TIMEOUT = 900


def output_of(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def with_scripts(folder):
    """Node looks for packages beside the script, and a browser needs both on the model's server."""
    for script in (*SCRIPTS.glob("*.mjs"), *SCRIPTS.glob("*.html")):
        shutil.copy(script, folder)
    if not (folder / "node_modules").exists():
        (folder / "node_modules").symlink_to(ENVIRONMENTS / "node" / "node_modules")
    return folder


def greedy(runtime, model, prompts):
    """`COUNT` tokens for each prompt, with the end of text suppressed."""
    if runtime == "transformers-js":
        command = ["node", with_scripts(model.parent) / "run_transformers.mjs"]
    elif runtime == "genai":
        command = [python("genai"), SCRIPTS / "run_genai.py"]
    else:
        command = [python("optimum" if runtime == "optimum" else "tf5.27"), SCRIPTS / "run_transformers.py", runtime]
    return json.loads(output_of(*command, model, json.dumps(prompts), COUNT).splitlines()[-1])


def greedy_here(path, prompts, end_token=2, cache_length=2048):
    """The same from a fixed file, for prompts of one length, which go in as one call."""
    decoder, pending, generated = Decoder(path, batch_size=len(prompts), cache_length=cache_length), prompts, []
    for _ in range(COUNT):
        logits = decoder.feed(pending)
        logits[:, end_token] = -np.inf
        pending = logits.argmax(axis=1)[:, None]
        generated.append(pending)
    return np.hstack(generated).tolist()


def chat(lines, *arguments):
    """Type `lines` and then Ctrl-D at `generate` on a terminal, and return the report of each answer."""
    keyboard, terminal = pty.openpty()
    os.write(keyboard, "".join(f"{line}\n" for line in lines).encode() + b"\x04")
    try:
        printed = output_of(COMMAND, "generate", *arguments, "--json", stdin=terminal)
    finally:
        os.close(keyboard)
        os.close(terminal)
    return json.loads("[" + printed.replace("\n}\n{", "},{") + "]")
