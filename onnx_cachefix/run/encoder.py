"""An encoder: the model that makes a decoder's context, once for each text or recording."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_cachefix.errors import UsageError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import RESHAPES, kind, operand, operands, upstream
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.read import Model, read
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import FLOATS, INDEX_TYPES, Array
from onnx_cachefix.graph.values import declared_shape, dims
from onnx_cachefix.operators.table import GATHERS
from onnx_cachefix.step.inputs import Input, Role

# Takes an array for each of an encoder's inputs, and returns its outputs.
Evaluate = Callable[..., Sequence[Array]]
# Where an input's length is free, a sample has this one.
SAMPLE_LENGTH = 32
# That of a recording's log-mel features.
FEATURE_SPREAD = 0.5


@dataclass(frozen=True)
class Encoder:
    """Its model takes token ids or features, and then perhaps a padding mask. The first output is the states."""

    model: Model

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
    def takes_tokens(self) -> bool:
        return self.data.dtype not in FLOATS

    def pinned(self, axis: int) -> int | None:
        """Return the size that the input must have along an axis, if there is one."""
        size = declared_shape(self.data)[axis]
        return size if isinstance(size, int) else None

    @property
    def vocabulary(self) -> int | None:
        return _table_length(self.model, self.data)

    def sample(self, rows: int, seed: int, length: int = SAMPLE_LENGTH) -> list[Array]:
        """Return random inputs, with no padding. `length` is for the axes that are free."""
        rng = np.random.default_rng(seed)
        data, *masks = (
            [rows, *(size if isinstance(size, int) else length for size in declared_shape(value)[1:])]
            for value in self.model.inputs
        )
        drawn = rng.integers(count, size=data) if (count := self.vocabulary) else rng.normal(0, FEATURE_SPREAD, data)
        return [drawn, *(np.ones(shape, np.int64) for shape in masks)]

    def widened(self, outputs: Sequence[ir.Value] = ()) -> Region:
        return Region(self.model.inputs, outputs or [self.states], self.model.opsets, whole_model=True)

    def encode(self, inputs: Sequence[Array], evaluate: Evaluate | None = None) -> Array:
        """Return the states for any number of rows. By default they are computed in float32 on the CPU."""
        evaluate, count = evaluate or self.widened(), len(inputs[0])
        size = self.pinned(0) or count
        batches = (np.arange(first, first + size) % count for first in range(0, count, size))
        return np.concatenate([evaluate(*(each[rows] for each in inputs))[0] for rows in batches])[:count]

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
    model = replace(model, outputs=tuple(outputs), defaults={})
    used = model.used_values()
    inputs = [value for value in model.inputs if value in used]
    data = [value for value in inputs if _table_length(model, value)]
    # A mask may index a table of two rows, or of positions by its running sum.
    data = sorted(data, key=lambda value: -(_table_length(model, value) or 0))[:1]
    data = [value for value in inputs if value.dtype in FLOATS and len(value.shape or ()) > 2] or data
    data = data or [value for value in inputs if value.dtype in FLOATS][:1]
    masks = [value for value in inputs if value not in data]
    is_usable = len(data) == 1 and len(masks) < 2 and all(len(value.shape or ()) == 2 for value in masks)
    if not (outputs and is_usable and len(data[0].shape or ()) > 1):
        names = ", ".join(f"'{value.name}'" for value in model.inputs) or "nothing"
        raise UsageError(
            f"'{path}' is no encoder: it takes {names}. An encoder takes token ids or features, and perhaps a "
            "padding mask, and returns states of the shape [rows, length, width]."
        )
    return Encoder(replace(model, inputs=(*data, *masks)))


def _table_length(model: Model, ids: ir.Value) -> int | None:
    """The rows of the longest table of floats that `ids` index, after nothing but a change of their shape or type."""
    nodes = upstream(model.outputs)
    same = reached(nodes, [ids] if ids.dtype in INDEX_TYPES else [], lambda node: kind(node) in (*RESHAPES, "Cast"))
    lookups = (node for node in nodes if kind(node) in GATHERS and operand(node, 1) in same)
    tables = (each for node in lookups for each in operands(node)[:3] if each.const_value is not None)
    return max((dims(table)[0] for table in tables), default=None)
