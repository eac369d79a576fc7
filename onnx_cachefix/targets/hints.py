"""Shapes that a runtime's own inference loses in attention, and that its fusions need.

CUDA fuses a gated activation only if it knows that both sides have one shape. Both come from a norm's output.
"""

import onnx_ir as ir

from onnx_cachefix.fusions.norm import ADD_RMS_NORM, RMS_NORM
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import kind
from onnx_cachefix.graph.tensors import HALF
from onnx_cachefix.targets.sizes import Sizes
from onnx_cachefix.tokens.mapper import Mapper

NOTE = "onnx_cachefix.shape"


def note_norm_shapes(mapper: Mapper, sizes: Sizes) -> None:
    """Note the shape of each half-precision norm's output, where assembling the graph does not clear it."""
    for source, found in mapper.mapped.items():
        node = source.producer()
        is_norm = node is not None and kind(node) in (RMS_NORM, ADD_RMS_NORM)
        if is_norm and source.dtype in HALF and found.per_row and found.stored is not None:
            tokens = 1 if found.last_only else sizes.sequence
            found.value.meta[NOTE] = source.dtype, [sizes.batch, tokens, *found.stored]


def declare_noted_shapes(graph: ir.Graph) -> None:
    for value in (value for node in graph for value in node.outputs):
        if NOTE in value.meta and not value.is_graph_output():
            build.typed(value, *value.meta[NOTE])
