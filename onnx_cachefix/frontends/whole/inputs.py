"""What the inputs of an export with no buffers mean."""

from collections.abc import Mapping

import onnx_ir as ir

from onnx_cachefix.frontends.roles import find_roles, fits
from onnx_cachefix.graph.nodes import kind
from onnx_cachefix.operators.table import GATHERS, TABLE_READS
from onnx_cachefix.step.inputs import Input, Role
from onnx_cachefix.step.uses import Uses, data_operands


def text_roles(uses: Uses, given: Mapping[str, Role]) -> tuple[Input, ...]:
    """The inputs with their roles. Here a mask has the shape of the positions, and either may reach the scores."""
    decided = {}
    for value in (value for value in uses.inputs if fits(value, Role.SLOT_MASK)):
        if masked := uses.attentions_masked_by(value):
            keys, queries = map(uses.sources, uses.keys_of(masked[0]))
            if not (embedders := _embedders(value, uses)):
                decided[str(value.name)] = Role.SLOT_MASK if keys <= queries else Role.CONTEXT_MASK
            elif embedders.isdisjoint(TABLE_READS | GATHERS) and fits(value, Role.ROW_POSITIONS):
                decided[str(value.name)] = Role.ROW_POSITIONS
    return find_roles(uses, {**decided, **given})


def _embedders(value: ir.Value, uses: Uses) -> set[str]:
    """The operators that turn the input's own numbers into angles or rows of a table. A mask's are summed first."""
    own, summed, found = {value}, set[ir.Value](), set[str]()
    for node in uses.nodes:
        read, name = data_operands(node), node.op_type
        if not summed.isdisjoint(read) or (name in ("CumSum", "ReduceSum") and not own.isdisjoint(read)):
            summed.update(node.outputs)
        elif not own.isdisjoint(read):
            if name in ("Sin", "Cos", "RotaryEmbedding") or (kind(node) in GATHERS | TABLE_READS and read[1] in own):
                found.add(kind(node))
            elif uses.sources(node.outputs[0]) == {value}:
                own.update(node.outputs)
    return found
