"""Replace each attention layer with an Op. Masks, index tables and caches are then dead code."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import operands
from onnx_cachefix.graph.paths import before_reshapes
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import dims, dtype, size
from onnx_cachefix.mixers.attention.layers import Layer
from onnx_cachefix.mixers.attention.probe import Probe
from onnx_cachefix.ops.op import Op, placed
from onnx_cachefix.step.function import Step


@dataclass(frozen=True)
class Unmeasured(Op):
    """(query, new key, new value) -> output, each as the source has it."""

    index: int


def cut(probes: Sequence[Probe]) -> None:
    outputs = [
        Unmeasured(index).place(probe.query, *(state.update for state in probe.site.states))[0]
        for index, probe in enumerate(probes)
    ]
    for probe, output in zip(probes, outputs, strict=True):
        old = probe.site.mix.outputs[0]
        build.replace(old, build.typed(output, dtype(old), dims(old)))


def wire(step: Step, layers: Sequence[Layer]) -> None:
    """Put each layer's Op into the one-token step, with its heads in the record's order."""
    shapes = Shapes(step.opsets)

    def pick(value: ir.Value, index: Array) -> ir.Value:
        value = before_reshapes(value)
        count, width = index.shape
        rows = index[:, 0] // width
        if np.array_equal(index.ravel(), np.arange(size(value))):
            return build.reshape(value, (count, width))
        if size(value) % width == 0 and np.array_equal(index, rows[:, None] * width + np.arange(width)):
            return shapes.op("Gather", build.reshape(value, (size(value) // width, width)), rows, axis=0)
        return shapes.op("Gather", build.reshape(value, (size(value),)), index, axis=0)

    def by_head(order: Array, width: int) -> Array:
        return np.arange(order.size * width).reshape(-1, width)[order]

    for node, unmeasured in placed(step, Unmeasured).items():
        layer, old = layers[unmeasured.index], node.outputs[0]
        record, wiring = layer.op.record, layer.wiring
        wanted = (by_head(wiring.head_order, record.key_dim), wiring.key_index, wiring.value_index)
        (output,) = layer.op.place(*map(pick, operands(node), wanted))
        build.typed(output, dtype(old), (record.heads, record.value_dim))
        restored = pick(output, by_head(np.argsort(wiring.head_order), record.value_dim))
        build.replace(old, build.reshape(restored, dims(old)))
