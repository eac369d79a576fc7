"""What a generated decoder is. A description's repr is Python that makes it again.

Masks and biases are *formulas*: Python expressions in whole numbers, over

    q, k      the query's and the key's slot
    qp, kp    their `position_ids`
    qc, kc    the number of real tokens before them, by the padding mask's running sum
    qr, kr    their slots, counted from the row's first real token
    h, n      the head, and the length of the text at the end of the call
    prefix    a further input, with a number for each row

    per_head(a, b, c, d)        a stored number for each head
    cyclic(seed, size, i)       stored bits, read at `i % size`
    blocks(seed, size, i, j)    stored bits for blocks of that size, on one axis or two. They end at `Model.reach`
    minimum(a, b)
"""

import re
from dataclasses import MISSING, dataclass, field, fields
from types import SimpleNamespace

import numpy as np

VOCABULARY, WIDTH, HEAD_SIZE, PADDING_ID = 24, 16, 8, 0
FORMS = ("frozen", "whole", "growing")
FOLDER_TARGETS = ("optimum", "genai", "transformers-js")
SCALE, LONG_FACTOR = 0.3, 0.25


class Brief:
    def __repr__(self):
        given = (each for each in fields(self) if each.default is MISSING or getattr(self, each.name) != each.default)
        return f"{type(self).__name__}({', '.join(f'{each.name}={getattr(self, each.name)!r}' for each in given)})"


# Mixers add to each token something of the other tokens in its call. None of them has a state in the export.


@dataclass(frozen=True, repr=False)
class Convolution(Brief):
    taps: int
    dilation: int = 1
    centred: bool = False


@dataclass(frozen=True, repr=False)
class Shift(Brief):
    # Looks ahead if negative.
    back: int


@dataclass(frozen=True, repr=False)
class Mean(Brief):
    running: bool = False


@dataclass(frozen=True, repr=False)
class Capacity(Brief):
    """Two experts, each of which serves only so many tokens of a call."""

    tokens: int


@dataclass(frozen=True, repr=False)
class Model(Brief):
    form: str
    # Chooses the weights, and one spelling wherever several mean the same.
    seed: int = 0
    kv_heads: int = 1
    groups: int = 1
    # The exported sizes, with None for a symbol. Only a frozen export has `slots`.
    rows: int | None = None
    tokens: int | None = None
    slots: int | None = None
    # Where every stored table of positions ends.
    reach: int = 400

    # A query sees itself, the earlier keys that the window, the chunk and the rule all allow, and the keys `ahead`.
    window: int | None = None
    chunk: int | None = None
    rule: str | None = None
    ahead: str | None = None
    stored_triangle: bool = False
    # A padding mask, on the "keys" or on "both" keys and queries.
    padding: str | None = None
    # Whether hidden scores go by GPT-2's `scores * seen - 1e4 * (1 - seen)`.
    blended: bool = False
    # Added to the scores, times a slope for each head.
    bias: str | None = None

    # Positions are the "slots", an "input", the padding mask's running "sum", or "skipping" the padding id.
    positions: str = "slots"
    # They enter as a "sinusoid", a "table" or a "rotary" embedding.
    encoding: str = "sinusoid"
    # All angles change in a call that ends past this position, as LongRoPE's do.
    long_after: int | None = None

    mixers: tuple = ()

    @property
    def heads(self):
        return self.kv_heads * self.groups

    def mentions(self, *names):
        """Whether any formula reads one of these."""
        return not set(names).isdisjoint(re.findall(r"\w+", f"{self.rule} {self.ahead} {self.bias}"))

    @property
    def has_mask(self):
        return self.padding is not None

    @property
    def has_position_ids(self):
        return self.positions == "input" or self.mentions("qp", "kp")

    @property
    def limit(self):
        """How many positions the export defines."""
        if self.form == "whole" and self.tokens:
            return self.tokens
        return self.reach if self.stored_triangle or self.encoding == "table" or self.mentions("blocks") else np.inf

    @property
    def mixes_only_backwards(self):
        return all(
            (isinstance(each, Convolution) and not each.centred) or (isinstance(each, Shift) and each.back > 0)
            for each in self.mixers
        )

    @property
    def is_plain(self):
        """Whether the manual promises a file with all sizes free."""
        if self.rule or self.ahead or self.blended or self.long_after or self.bias not in (None, "k - q"):
            return False
        if self.form == "whole":
            return self.positions != "skipping" and self.mixes_only_backwards
        if self.mixers or self.padding == "both" or self.positions == "skipping":
            return False
        return self.form == "growing" or not (self.stored_triangle or self.positions == "sum")

    def weights(self):
        rng, inner = np.random.default_rng(self.seed), self.heads * HEAD_SIZE

        def matrix(rows, columns):
            return rng.standard_normal((rows, columns)) / rows**0.5

        return SimpleNamespace(
            embedding=rng.standard_normal((VOCABULARY, WIDTH)),
            rates=rng.random(WIDTH) / 2,
            table=rng.standard_normal((self.reach + 1, WIDTH))[: self.reach + (self.positions == "skipping")],
            taps=rng.standard_normal((WIDTH, 8)) / 2,
            router=matrix(WIDTH, 2),
            experts=rng.standard_normal((2, WIDTH)),
            query=matrix(WIDTH, inner),
            key=matrix(WIDTH, self.kv_heads * HEAD_SIZE),
            value=matrix(WIDTH, self.kv_heads * HEAD_SIZE),
            # Large, so that one key among hundreds still moves the logits.
            output=3 * matrix(inner, WIDTH),
            head=matrix(WIDTH, VOCABULARY),
            slopes=0.25 ** np.arange(2, self.heads + 2).reshape(-1, 1, 1),
        )


def stored_bits(seed, *shape):
    return np.random.default_rng(seed).random(shape) < 0.6


@dataclass(frozen=True, repr=False)
class Case(Brief):
    model: Model
    # Keywords of `onnx_cachefix.fix`. Verification is off unless they ask for it.
    flags: dict = field(default_factory=dict)

    @property
    def writes_folder(self):
        return self.flags.get("target") in FOLDER_TARGETS

    @property
    def is_plain(self):
        return self.model.is_plain and not (self.writes_folder and self.model.mixers)


def parse(description):
    return eval(description, {each.__name__: each for each in Brief.__subclasses__()})
