"""Find learned keys and values that stand before a layer's cache, as in prefix tuning and memory tokens."""

import onnx_ir as ir

from onnx_cachefix.graph.nodes import attribute, kind, operands
from onnx_cachefix.graph.values import dims, is_static
from onnx_cachefix.mixers.attention.find import Site, cone
from onnx_cachefix.step.dependence import Dependence


def prefix_joins(site: Site, dependence: Dependence) -> dict[ir.Node, int]:
    """Return the nodes that put constant slots before the keys and before the values, each with how many."""
    written, joins = [state.written for state in site.states], {}
    for side in (site.product.keys, site.values):
        for node in cone([side], written, dependence)[0]:
            if kind(node) == "Concat" and len(node.inputs) == 2 and all(map(is_static, (site.values, *operands(node)))):
                (first, _), axis = operands(node), attribute(node, "axis")
                if not dependence.varies(first) and dims(node.outputs[0])[axis] == dims(site.values)[-2]:
                    joins[node] = dims(first)[axis]
    return joins if len(joins) == 2 and len(set(joins.values())) == 1 else {}


def prefix_length(site: Site, dependence: Dependence) -> int:
    return max(prefix_joins(site, dependence).values(), default=0)
