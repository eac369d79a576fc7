"""The tables of cosines and sines, one row for each slot, that GroupQueryAttention reads."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.conventions.call import Call
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import HALF, INT64
from onnx_cachefix.graph.values import dtype, size
from onnx_cachefix.operators.mapper import Extent, Mapped, shape_tensor
from onnx_cachefix.program import Program
from onnx_cachefix.tokens.vmap import vmap

# Of a cache whose length is free, this many rows are constants. They cost a megabyte or two.
CONSTANT_ROWS = 4096


def rotary_tables(call: Call, program: Program, angles: Sequence[ir.Value], total: ir.Value) -> list[ir.Value]:
    """Return a table of at least `total` rows for each of `angles`, which depend on the position alone."""
    tables = _Tables(call, program, angles)
    if dtype(angles[0]) in HALF:
        if isinstance(call.sizes.cache, int):
            return tables.span(0, call.sizes.cache)
        if tables.can_be_empty():
            return tables.constant_first(total)
    return tables.own_rows(total)


class _Tables:
    def __init__(self, call: Call, program: Program, angles: Sequence[ir.Value]) -> None:
        self._call, self._limit, self._angles = call, program.limit, angles
        self._step = replace(program.step, outputs=tuple(angles))

    def own_rows(self, total: ir.Value) -> list[ir.Value]:
        """For a CPU, where arithmetic counts: zeros, but for the rows that this call reads."""
        slots = self._call.slots
        zeros = (op("Expand", build.number(0, dtype(each)), shape_tensor(total, size(each))) for each in self._angles)
        indices = op("Unsqueeze", slots.value, [2])
        return [op("ScatterND", next(zeros), indices, rows) for rows in self._at(slots, self._call.axes.count)]

    def constant_first(self, total: ir.Value) -> list[ir.Value]:
        """For a GPU, where launches count: rows that onnxruntime folds when it loads the file, then any further ones.

        Mostly there are none, and an operator on an empty tensor launches nothing.
        """
        parts = zip(self.span(0, CONSTANT_ROWS), self.span(CONSTANT_ROWS, op("Squeeze", total)), strict=True)
        return [op("Concat", first, rest, axis=0) for first, rest in parts]

    def can_be_empty(self) -> bool:
        """Whether a span of no rows runs. A Reshape, for one, may read its zero as another size."""
        end = build.variable(INT64, [])
        try:
            return not any(map(len, Region([end], self.span(0, end), self._step.opsets)(np.array(0))))
        except EvaluationError:
            return False

    def span(self, start: int, end: int | ir.Value) -> list[ir.Value]:
        """The rows from `start` up to `end`."""
        positions = op("Range", start, end, 1)
        count = end - start if isinstance(end, int) else op("Shape", positions)
        slots = Mapped(op("Unsqueeze", positions, [0]), (), per_row=False)
        return [op("Squeeze", rows, [0]) for rows in self._at(slots, count)]

    def _at(self, slots: Mapped, count: Extent) -> list[ir.Value]:
        # A slot that no token uses may lie past the source's own table.
        positions = slots.value if self._limit is None else op("Min", slots.value, self._limit.count - 1)
        grid = replace(slots, value=build.cast(positions, dtype(self._step.position)))
        mapper = vmap(self._step, replace(self._call.axes, count=count, inputs={self._step.position: grid}))
        return [mapper.view(each, (size(each),)) for each in self._angles]
