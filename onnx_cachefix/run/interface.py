"""Read from a fixed file how to call it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.errors import UsageError
from onnx_cachefix.files.read import Model, read
from onnx_cachefix.graph.nodes import attribute, declared_shape, upstream
from onnx_cachefix.metadata import Metadata
from onnx_cachefix.options import Target
from onnx_cachefix.step.function import main_input, slot_input
from onnx_cachefix.step.inputs import CACHE, DATA_ROLES, Input, Role

FOLDER_MODELS = ("model.onnx", "onnx/model.onnx")


class NotFixed(UsageError):
    """The file lacks the interface of a fixed model."""


@dataclass(frozen=True)
class Interface:
    model: Model
    metadata: Metadata
    # All that a caller feeds, to this file or to its context file.
    inputs: tuple[Input, ...]
    # Each state's input with its present output.
    states: tuple[tuple[ir.Value, ir.Value], ...]
    # The logits, and the source's other outputs.
    results: tuple[ir.Value, ...]
    # The model that runs once for each conversation. Its outputs are inputs of `model`.
    context: Model | None = None

    def with_roles(self, roles: Collection[Role]) -> list[Input]:
        return [each for each in self.inputs if each.role in roles]

    @property
    def tokens(self) -> ir.Value:
        """The token ids, or else the embeddings."""
        return main_input(self.inputs).value

    @property
    def takes_tokens(self) -> bool:
        """Whether token ids are all the data of a call."""
        return [each.role for each in self.with_roles(DATA_ROLES)] == [Role.TOKENS]

    @property
    def mask(self) -> ir.Value | None:
        """In a folder's interface: the mask over all tokens so far, which also says where the new ones go."""
        is_folders = str(self.states[0][0].name).startswith("past_key_values.")
        return next((each.value for each in self.with_roles([Role.SLOT_MASK]) if is_folders), None)

    @property
    def grows(self) -> bool:
        return self.mask is not None and self.metadata.target != Target.GENAI

    @property
    def per_row(self) -> bool:
        return slot_input(self.inputs).rank == 2

    @property
    def batch_size(self) -> int | None:
        return _pinned(self.tokens, 0)

    @property
    def sequence_length(self) -> int | None:
        return _pinned(self.tokens, 1)

    @property
    def caches(self) -> list[ir.Value]:
        """The inputs for the layers' keys and values."""
        return [past for past, _ in self.states if not str(past.name).startswith("state_")]

    def has_slots(self, past: ir.Value) -> bool:
        """Whether a state is a cache, or has a cache's length."""
        return not str(past.name).startswith("state_") or CACHE in declared_shape(past)

    @property
    def cache_length(self) -> int | None:
        lengths = (_pinned(past, 2) for past in self.caches if past not in self.windows)
        return min(filter(None, lengths), default=self.metadata.cache_length)

    @cached_property
    def windows(self) -> Mapping[ir.Value, int]:
        return windows_in(upstream(self.model.outputs))

    @property
    def precision(self) -> ir.DataType:
        """The narrowest float type among the states and the logits."""
        types = {value.dtype for value in (self.results[0], *(past for past, _ in self.states))}
        return next((each for each in (ir.DataType.BFLOAT16, ir.DataType.FLOAT16) if each in types), ir.DataType.FLOAT)

    def weights(self) -> list[ir.TensorProtocol]:
        return [*self.model.weights(), *(self.context.weights() if self.context else ())]


def windows_in(nodes: Iterable[ir.Node]) -> dict[ir.Value, int]:
    """Return the length of each cache input that holds only its layer's window, the oldest position first."""
    evicting = (node for node in nodes if attribute(node, "sliding_window_cache"))
    return {past: attribute(node, "local_window_size") for node in evicting for past in node.inputs[3:5] if past}


def _pinned(value: ir.Value, axis: int) -> int | None:
    dim = declared_shape(value)[axis]
    return dim if isinstance(dim, int) else None


def model_in(path: Path) -> Path:
    """The graph of a folder written for a runtime, or `path` itself."""
    return next((path / name for name in FOLDER_MODELS if (path / name).is_file()), path)


def context_file(path: Path) -> Path:
    """Where --split-context puts the second file: `fixed.context.onnx` beside `fixed.onnx`."""
    return path.with_suffix(".context.onnx")


def open_fixed(path: Path) -> Interface:
    return interface_of(read(model_in(path)), path)


def interface_of(model: Model, path: Path, context: Model | None = None) -> Interface:
    """`path` is the file or the folder that an error should name. A context file is read unless it is given."""
    outputs = {str(value.name): value for value in model.outputs}
    states = {}
    for value in model.inputs:
        name = str(value.name)
        present = outputs.get(f"present_{name}") or outputs.get(name.replace("past_key_values.", "present.", 1))
        if present is not None and (len(value.shape or ()) == 4 or name.startswith("state_")):
            states[value] = present
    metadata = Metadata.from_props(model.metadata)
    if context is None and metadata.has_context_file:
        context = read(context_file(model.path))
    handed_on = {value.name for value in context.outputs} if context else set()
    fed = {
        str(v.name): v
        for v in (*(context.inputs if context else ()), *model.inputs)
        if v not in states and v.name not in handed_on
    }
    roles = metadata.roles or _plain_roles(model, list(fed.values()))
    results = tuple(value for value in model.outputs if value not in states.values())
    has_roles = (
        roles.keys() == fed.keys() and set(roles.values()) <= set(Role) and handed_on <= {v.name for v in model.inputs}
    )
    inputs = tuple(Input(fed[name], Role(role)) for name, role in roles.items()) if has_roles else ()
    is_driven = not DATA_ROLES.isdisjoint(roles.values()) and not {
        Role.POSITIONS,
        Role.START,
        Role.ROW_POSITIONS,
    }.isdisjoint(roles.values())
    if not (states and results and inputs and is_driven) or any(value.shape is None for value in model.inputs):
        raise NotFixed(
            f"'{path}' is not a fixed model: it lacks token ids, positions, or caches with their present outputs. "
            "Make one with `onnx-cachefix MODEL -o OUT`."
        )
    return Interface(model, metadata, inputs, tuple(states.items()), results, context)


def _plain_roles(model: Model, values: list[ir.Value]) -> dict[str, str]:
    """The roles in a file that records none: token ids and positions, and in a folder a mask."""
    used = model.used_values()
    roles = {str(value.name): str(Role.UNUSED) for value in values}
    has_mask = any(value.name == "attention_mask" and value in used for value in values)
    driving = [
        v for v in values if v.name != "attention_mask" and (v in used or (has_mask and v.name == "position_ids"))
    ]
    if len(driving) == 2:
        # Token ids have more axes than their positions. Where both have two, the name decides.
        tokens, position = sorted(driving, key=lambda value: (-len(value.shape or ()), "pos" in str(value.name)))
        roles[str(tokens.name)] = Role.TOKENS
        roles[str(position.name)] = Role.POSITIONS if position.shape else Role.START
    return roles | ({"attention_mask": Role.SLOT_MASK} if has_mask else {})
