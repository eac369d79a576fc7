"""A fixed model's graphs, with the interface that they store, and how a file or a folder is opened."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import onnx_ir as ir

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph.digest import model_digest
from onnx_cachefix.graph.read import Model, read
from onnx_cachefix.run.embeddings import Embeddings, LookUp
from onnx_cachefix.run.encoder import TRAITS_KEY, Encoder
from onnx_cachefix.run.legacy import guess_interface, legacy_context_file
from onnx_cachefix.run.metadata import Metadata, digest_key
from onnx_cachefix.run.ports import Interface
from onnx_cachefix.run.purposes import (
    CONTEXT_WORK,
    DECODER,
    EMBEDDINGS,
    ENCODER,
    FOLDER_NAMES,
    PREFILL,
    PURPOSES,
    Purpose,
    file_names,
)
from onnx_cachefix.step.inputs import CONTEXT_ROLES, DATA_ROLES, Input, Role


class NotFixed(UsageError):
    """The file lacks the interface of a fixed model."""


@dataclass(frozen=True, eq=False)
class Member:
    purpose: Purpose
    model: Model


class Link(NamedTuple):
    """An output of one member feeds the input of the same name of a later one."""

    giver: Member
    name: str
    taker: Member


@dataclass(frozen=True, kw_only=True)
class Bundle(Interface):
    """An interface with the graphs behind it, which have been read or are still to be written."""

    # The decoder's graph, which holds the metadata.
    model: Model
    metadata: Metadata
    # The graphs beside it, in the order that they run.
    members: Sequence[Member] = ()
    # In a static pair, the same bundle with the prefill graph in the decoder's place.
    prefill: "Bundle | None" = None

    @property
    def graphs(self) -> list["Bundle"]:
        """The bundle for each number of tokens that a call may have."""
        return [self, *filter(None, [self.prefill])]

    @property
    def prefill_length(self) -> int | None:
        return self.prefill.sequence_length if self.prefill else None

    def taking(self, count: int) -> Interface:
        return self.prefill if self.prefill and count == self.prefill_length else self

    def changed(self, change: Callable[["Bundle"], "Bundle"]) -> "Bundle":
        """Return the bundle with each of its `graphs` passed through `change`."""
        return replace(change(self), prefill=self.prefill and change(self.prefill))

    def graph_for(self, purpose: Purpose) -> Model | None:
        return next((each.model for each in self.members if each.purpose is purpose), None)

    @property
    def encoder(self) -> Encoder | None:
        return None if (model := self.graph_for(ENCODER)) is None else Encoder(model)

    @cached_property
    def embeddings(self) -> Embeddings | None:
        return None if (model := self.graph_for(EMBEDDINGS)) is None else Embeddings(model)

    @property
    def accepts_text(self) -> bool:
        return self.takes_text or self.embeddings is not None

    def look_up(self) -> LookUp | None:
        return self.embeddings.look_up() if self.embeddings else None

    @property
    def files(self) -> dict[Purpose, Model]:
        """The graphs that have a file of their own. Any other is a part of one of these."""
        own = (each for each in self.members if each.purpose in self.metadata.purposes)
        return {DECODER: self.model} | {each.purpose: each.model for each in own}

    @property
    def linked(self) -> list[Member]:
        return [each for each in self.members if each.purpose.is_linked]

    @property
    def links(self) -> list[Link]:
        chain = [*self.linked, Member(DECODER, self.model)]
        return [
            Link(giver, name, taker)
            for index, giver in enumerate(chain)
            for taker in chain[index + 1 :]
            for name in set(giver.model.output_names).intersection(taker.model.input_names)
        ]

    def schedule(self) -> tuple[list[Member], list[Member]]:
        """Return the linked members that the context alone decides, and those that run in each call."""
        varying = {each.name for each in self.inputs if each.role not in CONTEXT_ROLES}
        each_call = {each for each in self.linked if varying.intersection(each.model.input_names)}
        for link in self.links:
            if link.giver in each_call:
                each_call.add(link.taker)
        return [each for each in self.linked if each not in each_call], [m for m in self.linked if m in each_call]

    @property
    def models(self) -> list[Model]:
        """The graphs that serve the interface: the decoder, and those that are linked to it."""
        return [self.model, *(each.model for each in self.linked)]

    @property
    def defaults(self) -> Mapping[str, ir.TensorProtocol]:
        return {name: tensor for model in self.models for name, tensor in model.defaults.items()}

    @property
    def needed_context(self) -> list[Input]:
        return [each for each in self.with_roles([Role.CONTEXT]) if each.name not in self.defaults]

    def weights(self) -> list[ir.TensorProtocol]:
        return [tensor for model in self.models for tensor in model.weights()]

    def with_metadata(self, metadata: Metadata) -> Self:
        model = replace(self.model, metadata={**self.model.metadata, **metadata.to_props()})
        return replace(self, model=model, metadata=metadata)

    def with_member(self, member: Member, digest: str | None = None) -> Self:
        """Return the bundle with this as its graph of that purpose. Both it and the decoder hold the digest."""
        purpose, digest = member.purpose, digest or model_digest(member.model)
        traits = {key: text for key, text in member.model.metadata.items() if key == TRAITS_KEY}
        signed = Member(purpose, replace(member.model, metadata={**traits, digest_key(purpose): digest}))
        members = _in_order([*(each for each in self.members if each.purpose is not purpose), signed])
        metadata = replace(self.metadata, digests={**self.metadata.digests, purpose: digest})
        return replace(self, members=members).with_metadata(metadata)

    def borrowing(self, members: Iterable[Member]) -> Self:
        """Return the bundle with those of the graphs that a caller runs and that it lacks. They are not written."""
        lacking = [each for each in members if not each.purpose.is_linked and self.graph_for(each.purpose) is None]
        return replace(self, members=_in_order([*self.members, *lacking])) if lacking else self


def model_in(path: Path) -> Path:
    """Return the decoder of a folder written for a runtime, or `path` itself."""
    places = (path / names.decoder(is_alone=is_alone) for is_alone in (True, False) for names in FOLDER_NAMES.values())
    return next(filter(Path.is_file, places), path)


def member_path(decoder: Path, metadata: Metadata, purpose: Purpose) -> Path:
    return file_names(metadata.target).graph(decoder, purpose) if metadata.interface else legacy_context_file(decoder)


def open_fixed(path: Path) -> Bundle:
    return as_fixed(read(model_in(path)))


def as_fixed(model: Model, members: Sequence[Member] | None = None) -> Bundle:
    """Return the bundle that a decoder's metadata describes. Its members are read unless they are given."""
    metadata = Metadata.from_props(model.metadata)
    if metadata.version is None and metadata.purposes:
        raise UsageError(f"'{model.path}' is the {metadata.purposes[0].noun} of a fixed file. Name that file.")
    members = _read_members(model.path, metadata) if members is None else members
    fixed = _bound(model, metadata, members)
    prefill = fixed.graph_for(PREFILL)
    return fixed if prefill is None else replace(fixed, prefill=_bound(prefill, metadata, members))


def _bound(model: Model, metadata: Metadata, members: Sequence[Member]) -> Bundle:
    linked = [each.model for each in members if each.purpose.is_linked]
    values = {str(v.name): v for v in (*(v for each in linked for v in each.inputs), *model.inputs, *model.outputs)}
    try:
        stored = metadata.interface
        found = Interface.bind(stored, values) if stored else guess_interface(model, metadata, linked)
        given = {each.name: getattr(found, each.name) for each in fields(found)}
        if _is_complete(fixed := Bundle(**given, model=model, metadata=metadata, members=members)):
            return fixed
    except (LookupError, ValueError, TypeError):
        pass
    raise NotFixed(
        f"'{model.path}' is not a fixed model: it lacks token ids, positions, or caches with their present outputs. "
        "Make one with `onnx-cachefix MODEL -o OUT`."
    )


def _read_members(decoder: Path, metadata: Metadata) -> list[Member]:
    models = {}
    for purpose in metadata.purposes:
        model = models[purpose] = read(member_path(decoder, metadata, purpose))
        if model.metadata.get(digest_key(purpose)) != metadata.digests.get(purpose):
            raise UsageError(
                f"'{model.path}' is the {purpose.noun} of another model than '{decoder}'. Fix the export again."
            )
    if metadata.context == ENCODER.name and ENCODER in models:
        models[CONTEXT_WORK] = Encoder(models[ENCODER]).after_states()
    return _in_order([Member(*each) for each in models.items()])


def _is_complete(fixed: Bundle) -> bool:
    """Whether the interface can drive the model, and leaves none of its inputs unfed."""
    handed_on = {link.name for link in fixed.links}
    fed = {*(each.name for each in fixed.inputs), *(port.past.name for port in fixed.all_ports), *handed_on}
    is_taken_up = all(handed_on.issuperset(each.model.output_names) for each in fixed.linked)
    is_wired = fed.issuperset(fixed.model.input_names) and is_taken_up
    is_placed = fixed.padding is not None or fixed.slots
    is_driven = fixed.with_roles(DATA_ROLES) and is_placed
    has_shapes = all(value.shape is not None for value in fixed.model.inputs)
    return bool(fixed.ports and fixed.results and is_driven and has_shapes) and is_wired


def _in_order(members: Sequence[Member]) -> list[Member]:
    return sorted(members, key=lambda each: PURPOSES.index(each.purpose))
