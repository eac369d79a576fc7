"""Refuse state that the fix would leave frozen. The oracle would miss it too, so such a file would verify."""

import re
from collections.abc import Container, Mapping, Sequence

import onnx_ir as ir

from onnx_cachefix.graph.nodes import (
    RESHAPES,
    Flow,
    Program,
    describe,
    dims,
    downstream,
    is_static,
    kind,
    operand,
    operands,
    size,
    subgraphs,
    upstream,
)
from onnx_cachefix.graph.operators import SCATTERS
from onnx_cachefix.graph.tensors import FLOATS, blocks
from onnx_cachefix.mixers.attention.find import Trace, refuse

PRODUCTS = ("MatMul", "Einsum", "Gemm", "MatMulInteger", "MatMulNBits")
VIEWS = RESHAPES | {"Transpose", "Cast", "Slice", "Gather", "Expand", "Split"}
SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"


def refuse_leftovers(program: Program, trace: Trace, graph_metadata: Mapping[str, str]) -> None:
    flow, nodes = Flow.of(program), program.nodes()
    outside = [node for node in nodes if not any(map(trace.has_slots, (*operands(node), *node.outputs)))]
    for node in outside:
        _refuse_uncached_attention(node, program, flow, expected=bool(trace.sites))
    read = {write for site in trace.sites for write in (site.key_write, site.value_write)}
    # An encoder may scatter its tokens into zeros too, but no query ever meets them.
    attended = bool(trace.sites) or any(kind(value.producer()) == "Softmax" for value in trace.scores)
    for write in trace.writes if attended else ():
        if write not in read:
            raise refuse(
                f"{describe(write.node)} writes a frozen buffer that is neither the keys nor the values of a layer"
            )
    if trace.sites:
        _refuse_reread_buffers(nodes, trace, flow)
        for node in nodes:
            _refuse_added_buffer(node, trace, flow)
    if trace.sites or any(node.op_type == "Softmax" or node.op_type.endswith("Attention") for node in nodes):
        _refuse_zero_state(nodes, set(outside), flow)
        _refuse_declared_state(graph_metadata.get(SIGNATURE, ""), len(trace.writes))


def _refuse_uncached_attention(node: ir.Node, program: Program, flow: Flow, *, expected: bool) -> None:
    for inner in (inner for graph in subgraphs(node) for inner in graph.all_nodes()):
        if inner.op_type in ("Softmax", "Attention", *SCATTERS):
            raise refuse(f"{describe(node)} may hide a cache in a subgraph, at {describe(inner)}")
    if kind(node) == "Softmax" and is_static(node.outputs[0]) and _follows_token_product(node, flow):
        # An encoder attends to the tokens of the call, and to nothing else.
        if expected or dims(node.outputs[0])[-1:] > dims(program.tokens)[1:]:
            raise refuse(f"The attention at {describe(node)} reads cache slots, but is matched to no write")
    elif node.op_type.endswith("Attention") and expected:
        raise refuse(f"{describe(node)} is matched to no write")


def _follows_token_product(softmax: ir.Node, flow: Flow) -> bool:
    """A router's Softmax follows a product with a weight. Attention's follows one of tokens with tokens."""
    pending, seen = operands(softmax), set()
    while pending:
        node = pending.pop().producer()
        if node is None or node in seen:
            continue
        seen.add(node)
        varying = [value for value in operands(node) if value in flow.token]
        if node.op_type not in PRODUCTS:
            pending += varying
        elif node.op_type in ("MatMul", "Einsum") and len(varying) == 2:
            return True
    return False


def _is_buffer(value: ir.Value, *, blank: bool) -> bool:
    tensor = value.const_value
    if tensor is None or tensor.dtype not in FLOATS or len(dims(value)) < 3 or size(value) < 2:
        return False
    return blank != any(block.any() for block in blocks(tensor, 4096))


def _filled_buffers(values: Sequence[ir.Value], sizes: Container[int]) -> list[ir.Value]:
    """The buffers behind `values` that have one of the sizes and hold data, as a tracer leaves its example's."""
    behind = dict.fromkeys((*values, *(value for node in upstream(values) for value in operands(node))))
    return [value for value in behind if is_static(value) and size(value) in sizes and _is_buffer(value, blank=False)]


def _refuse_reread_buffers(nodes: Sequence[ir.Node], trace: Trace, flow: Flow) -> None:
    """`cache[position] += new` reads the buffer apart from the write, and that read gets no memory."""
    buffers = [operand(write.node, write.state.buffer_index) for write in trace.writes if not write.state.stacked]
    filled = _filled_buffers(buffers, {size(write.node.outputs[0]) for write in trace.writes})
    stale = downstream(nodes, *filled) - flow.token
    for node in nodes:
        if node.outputs[0] in flow.token and node.outputs[0] not in trace.cached and stale.intersection(operands(node)):
            raise refuse(f"{describe(node)} reads a frozen cache, which is not empty, apart from its write")


def _refuse_added_buffer(node: ir.Node, trace: Trace, flow: Flow) -> None:
    """In `cache + scatter(zeros, new)` the scatter takes the memory, and `cache` stays as it is."""
    if kind(node) not in ("Add", "Sub", "Sum") or node.outputs[0] not in trace.cached:
        return
    sizes = {size(write.node.outputs[0]) for write in trace.cached[node.outputs[0]]}
    if filled := _filled_buffers([value for value in operands(node) if value not in flow.token], sizes):
        raise refuse(f"{describe(node)} adds the frozen buffer '{filled[0].name}', which is not empty, to a cache")


def _refuse_zero_state(nodes: Sequence[ir.Node], outside: set[ir.Node], flow: Flow) -> None:
    """Zeros that are multiplied or convolved with token data were a recurrent state or a convolution's history."""
    zeros: dict[ir.Value, int] = {}
    for node in nodes:
        inputs, result = operands(node), node.outputs[0]
        zeros.update({value: size(value) for value in inputs if value not in zeros and _is_buffer(value, blank=True)})
        holders = [value for value in inputs if zeros.get(value)]
        if not holders or node not in outside or not is_static(result):
            continue
        if kind(node) in VIEWS and inputs[0] in holders and flow.token.isdisjoint(inputs[1:]):
            zeros.update(dict.fromkeys(node.outputs, zeros[inputs[0]]))
        elif kind(node) == "Concat":
            zeros[result] = sum(zeros[value] for value in holders)
        elif kind(node) in SCATTERS - {"TensorScatter"} and inputs[0] in holders:
            # A router scatters its weights into zeros, and code that interleaves fills them all.
            routed = inputs[1] in flow.token or not is_static(operand(node, 2))
            zeros[result] = 0 if routed else max(0, zeros[inputs[0]] - size(operand(node, 2)))
        elif result in flow.token and (kind(node) not in ("Add", "Where") or not flow.token.isdisjoint(holders)):
            raise refuse(f"{describe(node)} reads a frozen buffer of zeros, which looks like state that is no KV cache")


def _refuse_declared_state(signature: str, writes: int) -> None:
    """torch notes the buffers that the module changed. An optimiser can fold such state away without another trace."""
    changed = re.findall(r"BUFFER_MUTATION target='([^']*)'", str(signature))
    others = [name for name in changed if re.search("conv|ssm|recurrent|state", name.rpartition(".")[2])]
    buffers = [name for name in changed if "cumulative_length" not in name]
    if others and len(buffers) > writes:
        raise refuse(f"The module also changed the buffer '{others[-1]}' on each call, which is no KV cache")
