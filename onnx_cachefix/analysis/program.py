"""What analysis makes of a source: a program of Ops, or else the source's own step as a fallback."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnx_cachefix.analysis.attention.fallback import CacheLayout
from onnx_cachefix.frontends.source import Source
from onnx_cachefix.frontends.vision import Vision
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.bundle import Member
from onnx_cachefix.run.embeddings import Embeddings
from onnx_cachefix.run.encoder import Encoder
from onnx_cachefix.run.purposes import EMBEDDINGS, ENCODER, VISION
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.attention import Attend
from onnx_cachefix.step.positions import PositionLimit


@dataclass(frozen=True)
class Bound:
    """Why a dimension cannot be free."""

    size: int
    reason: str
    # Whether a smaller size works too.
    at_most: bool = False


@dataclass(frozen=True, kw_only=True)
class Analysis:
    source: Source
    # The number of positions that the source works for, if it has an end.
    length: int | None
    # Each attention layer, in the order that they run.
    layers: tuple[Attend, ...] = ()
    # The end of the shortest position table.
    limit: PositionLimit | None = None
    # A call that ends a longer text than this gives all its tokens other angles.
    switch_length: int | None = None
    # The source may skip calls up to this position. From here a cache moves or overwrites earlier slots.
    skippable_until: int | None = None
    # The export that makes the source's context, if the user named it.
    encoder: Encoder | None = None
    # Those that make its embeddings, of tokens and of images.
    embeddings: Embeddings | None = None
    vision: Vision | None = None
    # The filled slots of caches that hold data, by the default target's inputs: [rows, kv_heads, filled, head_dim].
    stored_slots: Mapping[str, Array] = field(default_factory=dict)

    @property
    def members(self) -> list[Member]:
        """The exports beside the source."""
        given = {ENCODER: self.encoder, VISION: self.vision, EMBEDDINGS: self.embeddings}
        return [Member(purpose, each.model) for purpose, each in given.items() if each is not None]

    @property
    def vocabulary(self) -> int:
        """The number of token ids that the source can be given."""
        return min(self.source.vocabulary, self.embeddings.vocabulary) if self.embeddings else self.source.vocabulary

    def likely_embeddings(self, texts: int, length: int) -> Array | None:
        """Return [texts, length, width] of the model's own, if it has them. The last text goes on with an image."""
        if self.embeddings is None:
            return None
        ids = np.random.default_rng(0).integers(self.vocabulary, size=(texts, length))
        # The token that begins a text is often among the first ids.
        ids[: texts // 2, 0] = np.arange(texts // 2) % self.vocabulary
        embeds = self.embeddings.look_up()(ids)
        if self.vision is not None and self.vision.example is not None:
            embeds[-1, 1:] = np.resize(self.vision.example, embeds[-1, 1:].shape)
        return embeds

    @property
    def exports(self) -> list[Model]:
        """The models that the run has read."""
        return [self.source.model, *(each.model for each in self.members)]

    @property
    def max_positions(self) -> int | None:
        return self.limit.count if self.limit else None


@dataclass(frozen=True, kw_only=True)
class Program(Analysis):
    # For one token of one row, with an Op for each mixer.
    step: Step
    # By the dimension's name.
    bounds: Mapping[str, Bound]
    # The names of the inputs that cross-attention reads. Each has one element in `step`, and any number in the file.
    attended: frozenset[str]
    # Why the context keeps its exported length, if it must.
    context_bound: str | None = None
    warnings: tuple[str, ...] = ()
    # If `limit` is a `Switch`: the `length` and the `limit` of a file that passes it.
    beyond: tuple[int | None, PositionLimit | None] | None = None

    def past_switch(self) -> "Program":
        """Return the program of a file that makes the source's choice in each call."""
        if self.beyond is None:
            return self
        return replace(self, length=self.beyond[0], limit=self.beyond[1], switch_length=self.max_positions, beyond=None)


@dataclass(frozen=True, kw_only=True)
class Fallback(Analysis):
    """The source's step is written as it is, at its exported sizes."""

    caches: Sequence[tuple[CacheLayout, ...]]
    # Why it is no program.
    reason: str
