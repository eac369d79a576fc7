"""Keep computed indices inside their tables, and tell by how much they lay outside.

Where a table ends is then read from numbers. A failure of onnxruntime could have any cause.
"""

from collections.abc import Container, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, operand, optional
from onnx_cachefix.graph.tensors import INT64, Array
from onnx_cachefix.graph.values import constant, dims, is_static


def clone_clamped(
    nodes: Sequence[ir.Node], computed: Container[ir.Value], replaced: Mapping[ir.Value, ir.Value]
) -> tuple[dict[ir.Value, ir.Value], dict[ir.Node, ir.Value]]:
    """Copies of `nodes` that clamp each index in `computed`, and for each such node what was taken off its index."""
    copies, excesses = build.clone(nodes, replaced), {}
    for node in nodes:
        if (found := _index_range(node, computed)) is None:
            continue
        inputs, lowest, highest = found
        copy = copies[node.outputs[0]].producer()
        assert copy is not None
        first = build.cast(operand(copy, inputs[0]), INT64)
        excess = excesses[node] = op("Sub", first, op("Max", op("Min", first, highest), lowest))
        for index in inputs:
            given = operand(copy, index)
            clamped = op("Sub", build.cast(given, INT64), excess)
            copy.replace_input_with(index, op("Cast", clamped, to=(given.dtype or INT64).value))
    return copies, excesses


def indexes_by(node: ir.Node, computed: Container[ir.Value]) -> bool:
    """Whether one of `computed` says where the node reads or writes."""
    return _index_range(node, computed) is not None


def _index_range(node: ir.Node, computed: Container[ir.Value]) -> tuple[list[int], ir.Value, ir.Value] | None:
    """The inputs that move with the index, and the range that the first of them must lie in."""
    name = kind(node)
    inputs = {"Slice": [1, 2], "TensorScatter": [2]}.get(name, [1])
    indices = optional(node, inputs[0])
    if indices is None or indices not in computed or not all(map(is_static, (operand(node, 0), node.outputs[0]))):
        return None
    table = np.array(dims(operand(node, 0)), np.int64)
    width: Array | int
    if name in ("Gather", "GatherElements", "ScatterElements"):
        extent, width = table[attribute(node, "axis", 0)], 1
    elif name in ("GatherND", "ScatterND") and is_static(indices):
        extent, width = table[attribute(node, "batch_dims", 0) :][: dims(indices)[-1]], 1
    elif name == "TensorScatter" and attribute(node, "mode", "linear") == "linear":
        axis = attribute(node, "axis", -2)
        extent, width = table[axis], dims(operand(node, 1))[axis]
    elif name == "Slice" and (axes := _unit_step_axes(node)) is not None:
        extent, width = table[axes], np.array(dims(node.outputs[0]))[axes]
    else:
        return None
    return inputs, build.literal(-extent, INT64), build.literal(extent - width, INT64)


def _unit_step_axes(node: ir.Node) -> list[int] | None:
    axes, steps = optional(node, 3), optional(node, 4)
    if steps is not None and ((sizes := constant(steps)) is None or (sizes != 1).any()):
        return None
    if axes is None:
        return list(range(dims(operand(node, 1))[0])) if is_static(operand(node, 1)) else None
    return None if (given := constant(axes)) is None else given.ravel().tolist()
