"""Give a write the memory that the export took from it, and change nothing else."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Dims, operand, operands
from onnx_cachefix.graph.region import widened
from onnx_cachefix.graph.tensors import Array


@dataclass(frozen=True)
class State:
    """Where one write's old cache enters. Values are named, so this applies to a fresh read of the source too."""

    write: str
    buffer_index: int
    shape: Dims
    dtype: ir.DataType
    # The buffer comes from another write, as in one buffer for all layers.
    stacked: bool
    # A cache that is shifted or blended before the write: its constant, the nodes on the way, and the way back.
    origin: str | None = None
    path: tuple[str, ...] = ()
    undo: tuple[tuple[str, Dims], ...] = ()

    def blank(self) -> Array:
        """A stacked state holds only its own write's part. NaN marks the rest."""
        return np.full(self.shape, np.nan if self.stacked else 0, widened(self.dtype).numpy())


def by_name(nodes: Iterable[ir.Node]) -> dict[str, ir.Value]:
    named: dict[str, ir.Value] = {}
    for node in nodes:
        for value in (*operands(node), *node.outputs):
            named.setdefault(str(value.name), value)
    return named


def make_feedable(state: State, named: Mapping[str, ir.Value]) -> tuple[ir.Value, ir.Value]:
    """Rewire the write in place. Returns the new input, and the value to feed to it in the next call."""
    write = named[state.write].producer()
    assert write is not None
    buffer = operand(write, state.buffer_index)
    fed = past = build.variable(state.dtype, state.shape)
    present = write.outputs[0]
    if state.stacked:
        present = build.like(write, *(past if i == state.buffer_index else v for i, v in enumerate(write.inputs)))[0]
        fed = build.op("Where", build.op("IsNaN", past), buffer, past)
    elif state.origin is not None:
        for step, argument in state.undo:
            fed = build.op(step, fed, perm=argument) if step == "Transpose" else build.op(step, fed, argument)
        # Keys and values may share the path as well as the constant, so each gets a copy.
        path = [node for name in state.path if (node := named[name].producer()) is not None]
        fed = build.clone(path, {named[state.origin]: fed})[buffer]
    write.replace_input_with(state.buffer_index, fed)
    return past, present
