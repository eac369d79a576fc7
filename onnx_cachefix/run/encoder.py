"""An encoder: the model that makes a decoder's context, once for each text or recording."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import RESHAPES, kind, operand, upstream
from onnx_cachefix.graph.paths import before_reshapes, leaves, reached
from onnx_cachefix.graph.read import Model, read
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOATS, INDEX_TYPES, Array
from onnx_cachefix.graph.values import declared_shape, dims
from onnx_cachefix.operators.table import GATHERS, PRODUCTS
from onnx_cachefix.run.encoder_mask import Marking
from onnx_cachefix.run.metadata import DAMAGED, PREFIX
from onnx_cachefix.step.inputs import Input, Role

# Takes an array for each of an encoder's inputs, and returns its outputs.
Evaluate = Callable[..., Sequence[Array]]
# Where the length is free, a sample should give this many states.
SAMPLE_LENGTH = 32
# That of a recording's log-mel features.
FEATURE_SPREAD = 0.5
TRAITS_KEY = f"{PREFIX}encoder"


@dataclass(frozen=True)
class EncoderTraits:
    """What was measured of an encoder. Its file records them, unless they are these."""

    # A short length at which it runs, for the axes that are free.
    length: int = SAMPLE_LENGTH
    marking: Marking = Marking.ONES
    # The axis of the data that the mask lies along, unless it is the first free one.
    axis: int | None = None
    # Whether the mask, as it is, is that of the states too.
    shares_mask: bool = True


@dataclass(frozen=True)
class Encoder:
    """Its model takes token ids or features, and then perhaps a padding mask. The first output is the states."""

    model: Model
    # What else its export returns, which may be the states' mask or their lengths.
    dropped: tuple[ir.Value, ...] = ()

    @cached_property
    def traits(self) -> EncoderTraits:
        try:
            stored = dict(json.loads(self.model.metadata.get(TRAITS_KEY, "{}")))
            marking = Marking[stored.pop("marking", Marking.ONES.name)]
            return EncoderTraits(**stored, marking=marking)
        except (KeyError, ValueError, TypeError) as error:
            raise UsageError(DAMAGED) from error

    def with_traits(self, **changed: Any) -> "Encoder":
        traits = replace(self.traits, **changed)
        stored = json.dumps(vars(traits) | {"marking": traits.marking.name})
        metadata = {} if traits == EncoderTraits() else {TRAITS_KEY: stored}
        return replace(self, model=replace(self.model, metadata=metadata))

    @property
    def data(self) -> ir.Value:
        return self.model.inputs[0]

    @property
    def mask(self) -> ir.Value | None:
        return self.model.inputs[1] if len(self.model.inputs) > 1 else None

    @property
    def states(self) -> ir.Value:
        return self.model.outputs[0]

    @property
    def results(self) -> list[ir.Value]:
        """The states and, if the model computes one, their mask: [rows, length], and false for padding."""
        return [self.states, *(value for value in self.model.outputs if value.dtype == ir.DataType.BOOL)]

    @property
    def takes_tokens(self) -> bool:
        return self.data.dtype not in FLOATS

    def pinned(self, axis: int) -> int | None:
        """Return the size that the input must have along an axis, if there is one."""
        size = declared_shape(self.data)[axis]
        return size if isinstance(size, int) else None

    @property
    def vocabulary(self) -> int | None:
        return _table_length(self.model, self.data)

    @property
    def free_axes(self) -> list[int]:
        """The data's axes, after its rows, that may have any size."""
        return [axis for axis in range(1, len(declared_shape(self.data))) if self.pinned(axis) is None]

    @property
    def time_axis(self) -> int:
        return self.traits.axis or [*self.free_axes, 1][0]

    def row_shape(self, length: int) -> list[int]:
        return [size if isinstance(size, int) else length for size in declared_shape(self.data)[1:]]

    def sample(self, rows: int, seed: int, length: int | None = None) -> list[Array]:
        """Return random inputs, with no padding. `length` is for the axes that are free."""
        rng, shape = np.random.default_rng(seed), [rows, *self.row_shape(length or self.traits.length)]
        drawn = rng.integers(count, size=shape) if (count := self.vocabulary) else rng.normal(0, FEATURE_SPREAD, shape)
        return self.unpadded(drawn)

    def unpadded(self, data: Array) -> list[Array]:
        """Return the inputs for data that has no padding."""
        return [data, self.mask_for(np.ones((len(data), self.mask_length(data)), bool))] if self.mask else [data]

    def mask_length(self, data: Array) -> int:
        """Return how many elements the mask tells apart in a row of this data."""
        size = declared_shape(self.model.inputs[1])[-1]
        return size if isinstance(size, int) and not self.traits.marking.counts else data.shape[self.time_axis]

    def mask_for(self, shown: Array) -> Array:
        """Return the mask input for `shown`, which is [rows, length] and false for padding."""
        mask, declared = self.traits.marking.mask_for(shown), declared_shape(self.model.inputs[1])
        mask = np.expand_dims(mask, tuple(range(1, 1 + len(declared) - mask.ndim)))
        # Of the axes between the rows and the keys, the last is for the queries.
        free = [*[1] * len(declared), shown.shape[1], shown.shape[1]][-len(declared) :]
        sizes = [size if isinstance(size, int) else other for size, other in zip(declared, free, strict=True)]
        return np.broadcast_to(mask, [len(shown), *sizes[1:]])

    def computed_from(self, sources: Iterable[ir.Value]) -> set[ir.Value]:
        """Return the values that depend on the numbers in `sources`, and not only on their shapes."""
        return _computed_from(replace(self.model, outputs=(*self.model.outputs, *self.dropped)), sources)

    def widened(self, outputs: Sequence[ir.Value] = ()) -> Region:
        return Region(self.model.inputs, outputs or self.results, self.model.opsets, whole_model=True)

    def run(self, inputs: Sequence[Array], evaluate: Evaluate | None = None) -> list[Array]:
        """Return the results for any number of rows. By default they are computed in float32 on the CPU."""
        evaluate, count = evaluate or self.widened(), len(inputs[0])
        size = self.pinned(0) or count
        batches = (np.arange(first, first + size) % count for first in range(0, count, size))
        outputs = [evaluate(*(each[rows] for each in inputs)) for rows in batches]
        return [np.concatenate(parts)[:count] for parts in zip(*outputs, strict=True)]

    def encode(self, inputs: Sequence[Array], evaluate: Evaluate | None = None) -> Array:
        """Return the states alone."""
        return self.run(inputs, evaluate)[0]

    def after_states(self) -> Model:
        """Return the part that works on its own states, as a decoder's context file would."""
        states, *others = self.model.outputs
        inner, given = operand(upstream([states])[-1], 0), build.twin(states)
        copies = build.clone(upstream(others, {inner}), {inner: given})
        return replace(self.model, inputs=(given,), outputs=tuple(copies[value] for value in others))

    def context_among(self, inputs: Sequence[Input]) -> Input | None:
        """Return the one of a decoder's inputs that takes the states."""
        width = declared_shape(self.states)[2:]
        return next((each for each in inputs if each.role is Role.CONTEXT and each.shape[2:] == width != []), None)


def read_encoder(path: Path) -> Encoder:
    """Return an export as an encoder: with its inputs in order, and with no output but the states."""
    model = read(path)
    model = model.with_constants(model.defaults)
    outputs = [value for value in model.outputs if value.dtype in FLOATS and len(value.shape or "any") == 3][:1]
    others = [value for value in model.outputs if value not in outputs]
    model = replace(model, outputs=tuple(outputs), defaults={}, metadata={})
    used = model.used_values()
    inputs = [value for value in model.inputs if value in used]
    inputs.sort(key=lambda value: _likeness_to_data(model, value), reverse=True)
    is_usable = outputs and len(inputs) in (1, 2) and all(value.shape for value in inputs)
    if not (is_usable and _likeness_to_data(model, inputs[0])[0]):
        names = ", ".join(f"'{value.name}'" for value in model.inputs) or "nothing"
        raise UsageError(
            f"'{path}' is no encoder: it takes {names}. An encoder takes token ids or features, and perhaps a "
            "padding mask or lengths, and returns states of the shape [rows, length, width]."
        )
    return Encoder(replace(model, inputs=tuple(inputs)), tuple(each for each in others if leaves(each) <= set(inputs)))


def _likeness_to_data(model: Model, value: ir.Value) -> tuple[bool, int, bool, int]:
    """Return a key that is greater for the data than for its mask, which may be floats too, or index two rows."""
    rank, rows = len(declared_shape(value)), _table_length(model, value) or 0
    own = _computed_from(model, [value]) - _computed_from(model, set(model.inputs) - {value})
    is_projected = any(kind(each.producer()) in PRODUCTS for each in own)
    return rank > 1 and (rows > 0 or value.dtype in FLOATS), rows * (rows > 2), is_projected, rank


def _computed_from(model: Model, sources: Iterable[ir.Value]) -> set[ir.Value]:
    return reached(upstream(model.outputs), sources, lambda node: kind(node) not in ("Shape", "Size"))


def _table_length(model: Model, ids: ir.Value) -> int | None:
    """The rows of the longest table of floats that `ids` index, after nothing but a change of their shape or type."""
    nodes = upstream(model.outputs)
    same = reached(nodes, [ids] if ids.dtype in INDEX_TYPES else [], lambda node: kind(node) in (*RESHAPES, "Cast"))
    lookups = (node for node in nodes if kind(node) in GATHERS and operand(node, 1) in same)
    # --quantize stores a table's rows in blocks, which a Reshape joins.
    tables = (operand(node, 0) if kind(node) == "Gather" else before_reshapes(operand(node, 0)) for node in lookups)
    return max((dims(table)[0] for table in tables if table.const_value is not None), default=None)
