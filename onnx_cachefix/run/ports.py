"""A fixed file's inputs and outputs with their roles, a port for each state, and how a call places its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import onnx_ir as ir

from onnx_cachefix.graph.tensors import BFLOAT16, FLOAT, FLOAT16, FLOATS
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.run.embeddings import LookUp
from onnx_cachefix.step.function import WithInputs, slot_input
from onnx_cachefix.step.inputs import CONTROL_ROLES, DATA_ROLES, POSITION_ROLES, USUAL, Input, Role, TokenLayout
from onnx_cachefix.step.ops.op import PortKind
from onnx_cachefix.step.uses import OutputRole


class Padding(StrEnum):
    """The side on which a runtime pads the shorter prompts of a batch."""

    LEFT = "left"
    RIGHT = "right"
    # All prompts have one length. There is no mask, and the new tokens follow the past.
    NONE = "none"


@dataclass(frozen=True, eq=False)
class Port:
    """A state's input and its output. Slots lie along axis 2."""

    kind: PortKind
    past: ir.Value
    present: ir.Value
    # Whether both can be one buffer. If not, the past starts empty and the present is longer.
    in_place: bool = True
    # The number of slots, where only the latest tokens have one, the oldest first.
    window: int | None = None

    @property
    def is_cache(self) -> bool:
        return self.kind in (PortKind.KEYS, PortKind.VALUES)

    @property
    def has_every_slot(self) -> bool:
        return self.kind is not PortKind.OTHER and self.window is None


@dataclass(frozen=True, kw_only=True)
class Interface(WithInputs):
    """Its inputs are all that a caller feeds, to the file or to its context file."""

    # The logits, and then the source's other outputs.
    results: tuple[ir.Value, ...]
    ports: tuple[Port, ...]
    # The keys and values that a conversation's first call makes of its context. They are the past of all later calls.
    context_ports: tuple[Port, ...] = ()
    cache_length: int | None = None
    # Given where the new tokens follow all those so far. Otherwise the positions name their slots.
    padding: Padding | None = None
    # Whether a batch of several rows takes several tokens after a past.
    takes_batched_chunks: bool = True
    # By name, each input and output that does not begin with the rows and the tokens.
    layouts: Mapping[str, TokenLayout] = field(default_factory=dict)

    def taking(self, count: int) -> "Interface":
        """Return the interface for a call of that many tokens."""
        return self

    @cached_property
    def derived_inputs(self) -> list[Input]:
        """Those whose contents follow from where a call's tokens lie."""
        return self.with_roles({*CONTROL_ROLES, Role.UNUSED})

    def layout_of(self, value: ir.Value) -> TokenLayout:
        return self.layouts.get(str(value.name), USUAL)

    def usual_shape(self, value: ir.Value) -> list[int | str]:
        """The declared shape of an input or an output, with the rows and the tokens brought to the front."""
        return self.layout_of(value).shape_in_step(declared_shape(value))

    @property
    def takes_tokens(self) -> bool:
        """Whether token ids are all the data of a call."""
        return [each.role for each in self.with_roles(DATA_ROLES)] == [Role.TOKENS]

    @property
    def takes_text(self) -> bool:
        """Whether one id is all the data of a token."""
        return self.takes_tokens and len(declared_shape(self.tokens)) == 2

    @property
    def accepts_text(self) -> bool:
        """Whether a caller may give one id for each token."""
        return self.takes_text

    def look_up(self) -> LookUp | None:
        """Return what makes a call's embeddings of token ids, if it takes embeddings and they are at hand."""
        return None

    @property
    def token_shape(self) -> list[int]:
        """The shape of one token's data: none for an id, or that of its codebooks or its embedding."""
        return [dim for dim in self.usual_shape(self.tokens)[2:] if isinstance(dim, int)]

    @property
    def slots(self) -> Input | None:
        """The input that says where the tokens lie, unless the past or the mask alone does."""
        return slot_input(self.inputs) if self.with_roles(POSITION_ROLES - {Role.ROTARY_POSITIONS}) else None

    @property
    def per_row(self) -> bool:
        return self.slots is not None and self.slots.rank == 2

    @property
    def own_positions(self) -> list[Input]:
        """The inputs for positions that may differ from the slots."""
        positions = self.with_roles((Role.ROW_POSITIONS, Role.ROTARY_POSITIONS))
        return [each for each in positions if each is not self.slots]

    @property
    def position_parts(self) -> set[int]:
        """The numbers of parts that a token's position may have."""
        return {1, *(int(each.shape[0]) for each in self.with_roles([Role.ROTARY_POSITIONS]))}

    @property
    def all_ports(self) -> list[Port]:
        """The ports in a graph's order: each layer's own two, and then those for its context."""
        layers = range(0, len(self.ports), 2)
        return [port for n in layers for side in (self.ports, self.context_ports) for port in side[n : n + 2]]

    @property
    def batch_size(self) -> int | None:
        return size if isinstance(size := self.usual_shape(self.tokens)[0], int) else None

    @cached_property
    def sequence_length(self) -> int | None:
        return size if isinstance(size := self.usual_shape(self.tokens)[1], int) else None

    @cached_property
    def call_size(self) -> int:
        """The fewest tokens that a call takes."""
        return self.sequence_length or 1

    @cached_property
    def picks_its_token(self) -> bool:
        return self.results[0].dtype not in FLOATS

    @property
    def vocabulary(self) -> int | None:
        """The width of the logits, where each token is one id."""
        shape = self.usual_shape(self.results[0]) if self.accepts_text and not self.picks_its_token else []
        return shape[-1] if shape and isinstance(shape[-1], int) else None

    @cached_property
    def has_each_token(self) -> bool:
        """Whether a call returns the logits of each of its tokens."""
        logits, size = self.usual_shape(self.results[0]), self.sequence_length
        return len(logits) > 2 - self.picks_its_token and (logits[1] == size if size else isinstance(logits[1], str))

    @property
    def padding_obstacle(self) -> str | None:
        """Why a call cannot be filled up with tokens that the next one overwrites, if it cannot."""
        if self.has_other_state:
            return "has state that padding would change"
        return None if self.has_each_token else "returns the last logits only"

    @property
    def caches(self) -> list[Port]:
        return [port for port in self.ports if port.is_cache]

    @property
    def has_other_state(self) -> bool:
        return len(self.caches) < len(self.ports)

    @cached_property
    def in_place(self) -> bool:
        return all(port.in_place for port in self.ports)

    @cached_property
    def can_go_back(self) -> bool:
        """Whether the states still hold all that they held at an earlier position."""
        return all(port.has_every_slot for port in self.ports)

    @property
    def precision(self) -> ir.DataType:
        """The narrowest float type among the states and the logits."""
        types = {value.dtype for value in (self.results[0], *(port.past for port in self.ports))}
        return next((each for each in (BFLOAT16, FLOAT16) if each in types), FLOAT)

    def describe(self) -> dict[str, Any]:
        """Return the interface by names, as JSON holds it."""
        roles = chain([OutputRole.LOGITS], repeat(OutputRole.OTHER))

        def named(ports: tuple[Port, ...]) -> list[dict[str, Any]]:
            return [vars(port) | {"past": port.past.name, "present": port.present.name} for port in ports]

        return {
            "inputs": {each.name: str(each.role) for each in self.inputs},
            "outputs": {value.name: str(role) for value, role in zip(self.results, roles, strict=False)},
            "states": named(self.ports),
            **({"context_states": named(self.context_ports)} if self.context_ports else {}),
            **{name: getattr(self, name) for name in ("cache_length", "padding", "takes_batched_chunks")},
            "layouts": {name: layout._asdict() for name, layout in self.layouts.items()},
        }

    @staticmethod
    def bind(described: Mapping[str, Any], values: Mapping[str, ir.Value]) -> "Interface":
        """Return the interface that `describe` gave, on the values of those names. A user may drop other outputs."""
        outputs = sorted(described["outputs"], key=lambda name: described["outputs"][name] != OutputRole.LOGITS)

        def port(kind: str, past: str, present: str, in_place: bool, window: int | None) -> Port:
            return Port(PortKind(kind), values[past], values[present], in_place, window)

        def layout(name: str, rows: int, tokens: int) -> TokenLayout:
            if rows == tokens or not {rows, tokens} <= set(range(len(declared_shape(values[name])))):
                raise ValueError(f"'{name}' has no such axes")
            return TokenLayout(rows, tokens)

        layouts = dict(described.get("layouts", {}))
        return Interface(
            inputs=tuple(Input(values[name], Role(role)) for name, role in described["inputs"].items()),
            results=(values[outputs[0]], *(values[name] for name in outputs[1:] if name in values)),
            ports=tuple(port(**each) for each in described["states"]),
            context_ports=tuple(port(**each) for each in described.get("context_states", ())),
            cache_length=described["cache_length"],
            padding=described["padding"] and Padding(described["padding"]),
            takes_batched_chunks=described["takes_batched_chunks"],
            layouts={name: layout(name, **axes) for name, axes in layouts.items() if name in values},
        )
