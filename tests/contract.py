"""Drive a fixed file with any inputs and states by the contract alone, with none of the package's own runtime code."""

import json
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import onnxruntime as ort
from support import CHUNKS, FIXTURES, open_session

PLAIN = {"input_ids": "tokens", "cache_position": "positions"}


@dataclass(frozen=True)
class Export:
    """A case of fixtures/inputs or fixtures/state."""

    folder: str
    name: str

    def __str__(self):
        return self.name

    @property
    def model(self):
        return FIXTURES / self.folder / self.name / "model.onnx"

    @property
    def reference(self):
        return self.model.with_name("reference.npz")

    @property
    def facts(self):
        return json.loads(self.model.with_name("case.json").read_text())

    @property
    def roles(self):
        return self.facts.get("inputs", PLAIN)

    def arrays(self):
        with np.load(self.reference) as stored:
            return dict(stored)

    def tolerance(self):
        share = 2e-3 if self.facts["dtype"] == "float32" else 0.1
        return self.facts.get("tolerance") or share * self.arrays()["logits"].std()


def exports(folder):
    return [Export(folder, path.name) for path in sorted((FIXTURES / folder).iterdir())]


def element(declared):
    return np.dtype({"float": "float32"}.get(declared.type[7:-1], declared.type[7:-1]))


class Caller:
    """The states start full of noise, and each is updated in its own buffer. The first row starts with `padding`."""

    def __init__(self, path, export, batch, length, *, padding=0, suffix=""):
        self.session, self.arrays, self.suffix, self.length = open_session(path), export.arrays(), suffix, length
        second = path.with_suffix(".context.onnx")
        self.first = open_session(second) if second.exists() else None
        self.roles = {"cache_position": "positions", **export.roles}
        self.context_rows = export.facts.get("context_row_axis", 0)
        self.rows = np.arange(batch) % len(self.arrays["logits"])
        self.hidden = np.array([padding, *[0] * (batch - 1)])[:, None]
        sizes, rng = {"batch_size": batch, "cache_length": length}, np.random.default_rng(0)
        outputs = {each.name for each in self.session.get_outputs()}
        self.states = {
            each.name: (3 * rng.standard_normal([sizes.get(dim, dim) for dim in each.shape])).astype(element(each))
            for each in self.session.get_inputs()
            if f"present_{each.name}" in outputs
        }

    def positions(self, slots):
        return np.maximum(slots - self.hidden, 0)

    def _value(self, declared, slots):
        role, rank, positions = self.roles[declared.name], len(declared.shape), self.positions(slots)
        every = np.arange(self.length)
        seen = ((every <= slots[:, None]) & (every >= self.hidden[:, None])) | (every == slots[:, None])
        seen = seen.reshape(len(self.rows), *[1] * (rank - 3), len(slots), self.length)
        makers = {
            "context": lambda: self.arrays[declared.name + self.suffix].take(self.rows, self.context_rows),
            "rotary_positions": lambda: self.arrays[declared.name][:, self.rows[:, None], positions],
            "slot_mask": lambda: (every <= slots[-1]) & (every >= self.hidden),
            "bool_mask": lambda: seen,
            "additive_mask": lambda: np.where(seen, 0, np.finfo(element(declared)).min),
            "positions": lambda: slots,
            "row_positions": lambda: positions,
            "start": lambda: np.full([1] * rank, slots[0]),
        }
        array = makers[role]() if role in makers else self.arrays[role][self.rows[:, None], positions]
        return np.array(array, element(declared), order="C")

    def __call__(self, slots):
        feeds = {each.name: self._value(each, slots) for each in self.session.get_inputs() if each.name in self.roles}
        if self.first:
            results = self.first.run(None, {each.name: self._value(each, slots) for each in self.first.get_inputs()})
            feeds |= {each.name: array for each, array in zip(self.first.get_outputs(), results, strict=True)}
        binding = self.session.io_binding()
        binding.bind_output(self.session.get_outputs()[0].name)
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        buffers = {name: ort.OrtValue.ortvalue_from_numpy(state) for name, state in self.states.items()}
        for name, buffer in buffers.items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(f"present_{name}", buffer)
        self.session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()


def assert_equals_pytorch(path, export, *, batch=3, length=61, chunks=CHUNKS, tolerance=None, **options):
    """An output with no token axis is the last token's, and an integer is its argmax."""
    call, start = Caller(path, export, batch, length, **options), 0
    logits = call.arrays["logits" + call.suffix]
    end = min(length, export.facts.get("max_positions", length))
    for size in cycle(chunks):
        if start + size > end:
            return
        slots = np.arange(start, start + size)
        found, wanted = call(slots), logits[call.rows[:, None], call.positions(slots)]
        if found.dtype.kind == "i":
            np.testing.assert_array_equal(found, wanted[:, -1].argmax(-1))
        else:
            found = found.reshape(batch, -1, found.shape[-1])
            is_token = (slots >= call.hidden)[:, -found.shape[1] :]
            wanted = wanted[:, -found.shape[1] :][is_token]
            np.testing.assert_allclose(found[is_token], wanted, rtol=0, atol=tolerance or export.tolerance())
        start += size
