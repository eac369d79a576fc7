"""Read the note that torch leaves of each buffer that the module changes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from onnx_cachefix.graph.paths import stored_constants
from onnx_cachefix.graph.read import Model

FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
KEY = "pkg.torch.export.ExportedProgram.graph_signature"
# A value's name. Without the lookbehind, each long name would be tried again from each of its letters.
ENTRY = r"(?<!\S)(\S+): "


@dataclass(frozen=True)
class Mutation:
    buffer: str
    # The name of the buffer's next value. It is in the graph only if the outputs read it.
    value: str

    @property
    def operator(self) -> str:
        """torch names a value after the operator that makes it, and numbers it."""
        return re.sub(r"_\d+$", "", self.value)


@dataclass(frozen=True)
class Signature:
    mutations: tuple[Mutation, ...]
    # Tensors that the module holds as plain attributes. torch does not note when those are replaced.
    attributes: frozenset[str]
    # For a constant that the optimiser computed, the names of those that it was computed from.
    folded_from: Mapping[str, frozenset[str]]
    # The names of the module's parameters, and of its other tensors.
    parameters: frozenset[str] = frozenset()
    others: frozenset[str] = frozenset()
    # The changes to an input that an output returns.
    returned: frozenset[Mutation] = frozenset()

    @property
    def changed(self) -> set[str]:
        """The names of the buffers that the module changes."""
        return {each.buffer for each in self.mutations}

    def origins(self, name: object) -> set[str]:
        """Return a constant's name, and those of all that it was computed from."""
        return {str(name), *self.folded_from.get(str(name), ())}


def read_signature(model: Model) -> Signature | None:
    if KEY not in model.graph_metadata:
        return None
    text = str(model.graph_metadata[KEY])
    changed = re.findall(rf"{ENTRY}(?:BUFFER|PARAMETER|USER_INPUT)_MUTATION target='([^']*)'", text)
    attributes = re.findall(r"CONSTANT_TENSOR target='([^']*)'", text)
    notes = {str(value.name): value.metadata_props.get(FOLDED_FROM, "") for value in stored_constants(model.outputs)}
    folded_from = {name: frozenset(re.findall(r"'([^']*)'", str(note))) for name, note in notes.items() if note}
    parameters, buffers = (frozenset(re.findall(rf"{kind} target='([^']*)'", text)) for kind in ("PARAMETER", "BUFFER"))
    mutations = tuple(Mutation(buffer, value) for value, buffer in changed)
    inputs, outputs = (set(re.findall(rf"{ENTRY}USER_{side}\b", text)) for side in ("INPUT", "OUTPUT"))
    returned = frozenset(each for each in mutations if each.buffer in inputs and each.value in outputs)
    return Signature(mutations, frozenset(attributes), folded_from, parameters, buffers.union(attributes), returned)
