"""Tiny encoder-decoders, each with PyTorch's greedy tokens, and how the runtimes are asked for theirs."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
from outside import SCRIPTS, output_of, with_scripts
from peers import python
from support import FIXTURES, write_configuration

import onnx_cachefix

END_TOKEN = 2


@dataclass(frozen=True)
class Pair:
    name: str

    @property
    def model(self):
        return FIXTURES / "pairs" / f"pair-{self.name}" / "model.onnx"

    @property
    def encoder(self):
        return self.model.with_name("encoder.onnx")

    def greedy(self):
        """The encoder's inputs, and PyTorch's tokens for each row."""
        arrays = dict(np.load(self.model.with_name("greedy.npz")))
        if "input_features" in arrays:
            arrays["input_features"] = arrays["input_features"].repeat(3000, axis=2)
        return arrays, arrays.pop("tokens")

    def configuration(self, folder):
        shutil.copy(self.model.with_name("config.json"), write_configuration(folder))
        (folder / "chat_template.jinja").unlink()
        return folder

    def fix(self, tmp_path, target="onnx", **flags):
        """The output's path, and the report."""
        is_file = target.startswith("onnx")
        out = tmp_path / ("fixed.onnx" if is_file else "folder")
        flags = {
            "encoder": self.encoder,
            "config": None if is_file else self.configuration(tmp_path / "config"),
            **flags,
        }
        return out, onnx_cachefix.fix(self.model, out, target=target, **flags)


T5, BART, WHISPER = map(Pair, ("t5", "bart", "whisper"))


def greedy_by_decoder(path, inputs, start, count):
    decoder, tokens = onnx_cachefix.Decoder(path, batch_size=len(start), context=inputs), start
    for _ in range(count):
        logits = decoder.feed(tokens[:, decoder.position :])
        logits[:, END_TOKEN] = -np.inf
        tokens = np.column_stack([tokens, logits.argmax(axis=1)])
    return tokens.tolist()


def greedy_by_runtime(runtime, folder, inputs, start, count):
    arrays = {**inputs, "start": np.asarray(start)}
    if runtime == "transformers-js":
        command, file = ["node", with_scripts(folder.parent) / "run_pair.mjs"], folder.parent / "inputs.json"
        file.write_text(json.dumps({name: array.tolist() for name, array in arrays.items()}))
    else:
        command, file = [python(runtime), SCRIPTS / "run_pair.py", runtime], folder.parent / "inputs.npz"
        np.savez(file, **arrays)
    return json.loads(output_of(*command, folder, file, count).splitlines()[-1])
