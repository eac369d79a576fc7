"""What a file whose sizes are all pinned needs on an NPU, which takes fixed shapes and computes in float16."""

import contextlib
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.analysis.program import Program
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.fold import fold
from onnx_cachefix.graph.nodes import MICROSOFT, WAVES, Opsets, Unsupported, attribute, kind, operand, upstream
from onnx_cachefix.graph.paths import leaves
from onnx_cachefix.graph.tensors import INDEX_TYPES, INT64
from onnx_cachefix.graph.values import dims, dtype, is_static, size
from onnx_cachefix.operators.mapper import Axes, Mapped
from onnx_cachefix.operators.table import TABLE_READS
from onnx_cachefix.options import Options
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.vmap import vmap

# A Loop's body takes the turn and the condition first, and gives the condition first.
LOOP_INPUTS = 2


def tabulate_angles(program: Program, options: Options) -> Program:
    """Read each sine and cosine of a position from a table, which a runtime computes in float32 when it loads the file.

    In float16 the angle itself is off by a quarter of a radian at position 1,000.
    """
    step, length = program.step, options.cache_length
    if length is None or None in options.pins.values() or not program.layers:
        return program
    # A slot lies within the cache in any case. Other positions must do so in a pair.
    others = step.with_roles([Role.ROW_POSITIONS]) if options.prefill_length else []
    for position in {step.position, *(each.value for each in others)}:
        for wave in (node.outputs[0] for node in step.nodes() if kind(node) in WAVES):
            if leaves(wave) == {position} and position.dtype in INDEX_TYPES and not _reads_a_table(wave):
                with contextlib.suppress(Unsupported):
                    build.replace(wave, _looked_up(wave, position, length, step))
    return program


def _reads_a_table(value: ir.Value) -> bool:
    """Whether it reads one of the source's, which may end before the cache does."""
    return any(kind(node) in TABLE_READS and not leaves(operand(node, 0)) for node in upstream([value]))


def _looked_up(wave: ir.Value, position: ir.Value, length: int, step: Step) -> ir.Value:
    every = op("Unsqueeze", op("Range", 0, length, 1), [0])
    axes = Axes(1, length, {position: Mapped(op("Cast", every, to=dtype(position).value), (), per_row=False)})
    rows = vmap(replace(step, outputs=(wave,), states=()), axes).view(wave, (size(wave),))
    table = build.typed(op("Squeeze", rows, [0]), dtype(wave), (length, size(wave)))
    row = op("Gather", table, build.reshape(build.cast(position, INT64), ()))
    return build.reshape(build.typed(row, dtype(wave), (size(wave),)), dims(wave))


def state_sizes(outputs: list[ir.Value], opsets: Opsets) -> None:
    """Put numbers in the place of each Shape, and of each symbol in a Loop's body. The inputs' shapes are static."""
    nodes = upstream(outputs)
    queries, loops = ([node for node in nodes if kind(node) == name] for name in ("Shape", "Loop"))
    starts = [start for node in loops for start in node.inputs[LOOP_INPUTS:] if start is not None]
    asked = [*(operand(node, 0) for node in queries), *starts]
    # Folding would store each table that the file computes, so the shapes are learnt on a copy.
    copies = build.clone(upstream(asked), {})
    held = [op("Identity", copies.get(value, value)) for value in asked]
    fold(held, {MICROSOFT: 1, **opsets}, {})
    shapes = {value: dims(copy) for value, copy in zip(asked, held, strict=True) if is_static(copy)}
    for node in loops:
        body = attribute(node, "body")
        for start, *carried in zip(
            node.inputs[LOOP_INPUTS:], body.inputs[LOOP_INPUTS:], body.outputs[1:], strict=False
        ):
            if start is not None and start in shapes:
                for value in (value for value in carried if not is_static(value)):
                    value.shape = ir.Shape(shapes[start])
    for node in (node for node in queries if operand(node, 0) in shapes):
        sizes = shapes[operand(node, 0)][attribute(node, "start", 0) : attribute(node, "end")]
        build.replace(node.outputs[0], build.literal(sizes, INT64))
