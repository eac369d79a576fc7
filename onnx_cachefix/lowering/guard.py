"""Spoil the outputs of a call that goes past the cache's end, or past a table of positions."""

import onnx_ir as ir

from onnx_cachefix.conventions.call import on_device
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import operand
from onnx_cachefix.graph.tensors import INT64
from onnx_cachefix.graph.values import dtype, size
from onnx_cachefix.lowering.emitter import Emitter
from onnx_cachefix.operators.mapper import Mapper, shape_tensor
from onnx_cachefix.ops.guard import Guard, spoiled_unless


def guard(emitter: Emitter, mapper: Mapper, node: ir.Node, _: Guard) -> None:
    call, source = emitter.call, operand(node, 0)
    if (end := _end(emitter)) is None:
        mapper.alias(node, source)
        return
    # One token past the end may overwrite an earlier one of the same call, so the whole row is spoiled.
    newest = call.take_last(call.positions if call.padding else call.slots).value
    newest.type = call.positions.value.type if call.padding else ir.TensorType(INT64)
    is_inside = op("Less", op("Unsqueeze", build.cast(newest, INT64), [2]), end)
    shape = (size(source),)
    mapper.define(node, spoiled_unless(is_inside, mapper.view(source, shape), dtype(source)), shape)


def _end(emitter: Emitter) -> ir.Value | None:
    """Return the first position that a call may not reach, as [1], if there is one."""
    call, step = emitter.call, emitter.program.step
    # With other positions or a mask, the table may be read at less than the slot.
    table = emitter.program.max_positions if step.controls == [step.position] else None
    # A runtime that places the tokens sizes the cache too.
    cache = call.cache_length if call.padding is None and call.full_cache is not None else None
    if isinstance(cache, ir.Value):
        return on_device(cache) if table is None else op("Min", on_device(cache), table)
    ends = [each for each in (cache, table) if each is not None]
    return shape_tensor(min(ends)) if ends else None
