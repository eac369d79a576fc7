"""Packed products may round their activations to 8 bits, which a widened run never does. Spell that out for it.

The model is edited as it was read. The file stays as it is.
"""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.files.read import Model
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, operand, upstream
from onnx_cachefix.graph.tensors import FLOAT
from onnx_cachefix.ops.experts import PACKED_EXPERTS
from onnx_cachefix.verification.unpacked import unpack_products
from onnx_cachefix.weights.quantise import PRODUCT

LARGEST_LEVEL = 127


def rounding_products(model: Model) -> list[ir.Node]:
    """Return the products that say in which arithmetic they may run."""
    nodes = upstream(model.outputs)
    return [node for node in nodes if kind(node) in (PRODUCT, PACKED_EXPERTS) and attribute(node, "accuracy_level")]


def _divides(node: ir.Node) -> bool:
    block: int | None = attribute(node, "block_size")
    return block is not None and attribute(node, "K", block) % block == 0


def round_activations(model: Model) -> None:
    """Round each block of activations before its product, so that the effect is known without the runtime's kernel."""
    top, tiny = (build.literal(each, FLOAT) for each in (LARGEST_LEVEL, np.finfo(np.float32).tiny))
    # Of QMoE's two products, only the first can be reached.
    for node in (node for node in rounding_products(model) if _divides(node)):
        source = operand(node, 0)
        blocks = op("Reshape", source, [-1, attribute(node, "block_size")])
        scales = op("Max", op("Div", op("ReduceMax", op("Abs", blocks), [1]), top), tiny)
        rounded = op("Mul", op("Round", op("Div", blocks, scales)), scales)
        node.replace_input_with(0, op("Reshape", rounded, op("Shape", source), allowzero=1))
    unpack_products(model)
