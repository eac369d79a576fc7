"""What the frozen caches hold, where they are not blank."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.frontends.frozen.writes import Write, as_origin
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.paths import largest_constant
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import INT64, Array
from onnx_cachefix.graph.values import dims, is_blank, size
from onnx_cachefix.step.dependence import Dependence
from onnx_cachefix.step.function import Step


def cache_contents(step: Step, writes: Sequence[Write]) -> dict[ir.Value, Array]:
    """Return what each write's buffer holds before any call, by the write's result. Empty if all are blank."""
    dependence = Dependence.of(step)
    frozen = {largest_constant(each.origin or each.buffer) for each in writes if each.buffer not in dependence.token}
    if all(value.const_value is None or is_blank(value) for value in frozen):
        return {}
    writes = [replace(each, origin=None) if each.buffer in dependence.token else each for each in writes]
    unwritten: dict[ir.Value, ir.Value] = {}
    for write in writes:
        # A buffer that several writes share is taken as if the earlier ones had not happened.
        copies = build.clone(upstream([write.buffer], set(unwritten)), unwritten)
        unwritten[write.node.outputs[0]] = copies.get(write.buffer, write.buffer)
    arrays = step.region([each.origin or unwritten[each.node.outputs[0]] for each in writes])(*step.controls_at(0))
    return {write.node.outputs[0]: _as_written(array, write, step) for write, array in zip(writes, arrays, strict=True)}


def _as_written(array: Array, write: Write, step: Step) -> Array:
    if write.origin is None:
        return array
    result = write.node.outputs[0]
    numbers, laid_out = build.variable(INT64, dims(result)), np.empty(size(result), array.dtype)
    region = Region([numbers], [as_origin(numbers, write.buffer, write.origin)], step.opsets)
    laid_out[region(np.arange(size(result)).reshape(dims(result)))[0].ravel()] = array.ravel()
    return laid_out.reshape(dims(result))
