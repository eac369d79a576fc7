"""Histories and recurrences in standard operators."""

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import body, op
from onnx_cachefix.graph.nodes import operand, operands
from onnx_cachefix.graph.region import widened
from onnx_cachefix.graph.tensors import END, FLOAT, HALF
from onnx_cachefix.graph.values import Dims, dims, dtype
from onnx_cachefix.operators.mapper import Axes, Mapped, Mapper
from onnx_cachefix.options import Precision
from onnx_cachefix.step.ops.recurrence import Cell, Convolve, LatestTokens, Recur, Stateful
from onnx_cachefix.step.vmap import vmap
from onnx_cachefix.targets.conventions.call import count_to, started_afresh
from onnx_cachefix.targets.conventions.declare import extent
from onnx_cachefix.targets.lowering.emitter import Emitter
from onnx_cachefix.weights.precision import convert

SWAP_TOKENS_AND_CHANNELS = [0, 2, 1]


def narrowed(value: ir.Value, element: ir.DataType) -> ir.Value:
    return op("Cast", value, to=element.value) if element in HALF else value


def spread_in_float32(mapper: Mapper, node: ir.Node, value: ir.Value, shape: Dims) -> ir.Value:
    """An input of the node for every row and token, in float32 if it has half precision."""
    spread = mapper.spread(node, value, shape)
    return op("Cast", spread, to=FLOAT.value) if dtype(value) in HALF else spread


def latest_tokens(emitter: Emitter, mapper: Mapper, node: ir.Node, history: LatestTokens) -> None:
    _, channels, length = dims(node.outputs[0])
    windows = op("Add", op("Unsqueeze", count_to(mapper.axes.count), [1]), np.arange(length))
    by_channel = op("Gather", _extended(emitter, mapper, node, history), windows, axis=2)
    mapper.define(node, op("Transpose", by_channel, perm=[0, 2, 1, 3]), (channels, length))


def convolve(emitter: Emitter, mapper: Mapper, node: ir.Node, history: Convolve) -> None:
    channels = dims(node.outputs[0])[1]
    mapper.require_fixed(node, node.inputs[1:])
    extended = build.cast(_extended(emitter, mapper, node, history), dtype(operand(node, 1)))
    by_channel = op("Conv", extended, *node.inputs[1:], group=channels)
    mapper.define(node, op("Transpose", by_channel, perm=SWAP_TOKENS_AND_CHANNELS), (channels,))


def _extended(emitter: Emitter, mapper: Mapper, node: ir.Node, history: Stateful) -> ir.Value:
    """The history with the new tokens after it: [rows, channels, length + tokens]."""
    (port, past), (channels, length) = emitter.fresh_state(node, history), history.state.shape
    new = op("Transpose", history_input(emitter, mapper, node, history, channels), perm=SWAP_TOKENS_AND_CHANNELS)
    extended = op("Concat", past, new, axis=2)
    if (counts := emitter.call.unpadded_counts()) is None:
        emitter.presents[port] = op("Slice", extended, [-length], [END], [2])
    else:
        latest = before_padding(op("Transpose", extended, perm=SWAP_TOKENS_AND_CHANNELS), counts, length)
        emitter.presents[port] = op("Transpose", latest, perm=SWAP_TOKENS_AND_CHANNELS)
    return build.typed(extended, dtype(past), None)


def history_input(emitter: Emitter, mapper: Mapper, node: ir.Node, history: Stateful, channels: int) -> ir.Value:
    """Return the new tokens' data, [rows, tokens, channels]. Padding before them holds what the empty history does."""
    new, call = mapper.view(operand(node, 0), (channels,)), emitter.call
    if call.unpadded_counts() is not None:  # the padding comes after the tokens, and none of them looks at it
        return new
    return call.ignoring_padding(new, build.literal(history.state.initial, history.state.dtype))


def before_padding(extended: ir.Value, counts: ir.Value, length: int) -> ir.Value:
    """Return the next history from [rows, length + tokens, channels], where each row has `counts` true tokens."""
    return op("GatherND", extended, op("Unsqueeze", op("Add", counts, np.arange(length)), [2]), batch_dims=1)


def run_cell(emitter: Emitter, mapper: Mapper, node: ir.Node, cell: Cell) -> None:
    """The source's own operator, over all tokens of all rows."""
    mapper.require_fixed(node, node.inputs[1:])
    new, ports = operand(node, 0), emitter.call.ports_of(node, cell)
    by_token = op("Transpose", mapper.spread(node, new, dims(new)[2:]), perm=[1, 0, 2])
    starts = (
        op("Unsqueeze", started_afresh(port.past, emitter.call.slots.value, spec.initial), [0])
        for port, spec in zip(ports, cell.specs, strict=True)
    )
    inputs = [by_token, *node.inputs[1:4], None, *starts, *filter(None, node.inputs[4:])]
    results, *finals = ir.Node("", cell.operator, inputs, cell.attributes.values(), num_outputs=1 + len(ports)).outputs
    emitter.presents |= {port: op("Squeeze", final, [0]) for port, final in zip(ports, finals, strict=True)}
    mapper.define(node, op("Transpose", results, perm=[2, 0, 1, 3]), dims(node.outputs[0])[2:])


def recur(emitter: Emitter, mapper: Mapper, node: ir.Node, recurrence: Recur) -> None:
    """A Scan over the tokens, in whose body the rows are still a batch. Nothing in it has half precision."""
    (port, past), element = emitter.fresh_state(node, recurrence), recurrence.state.dtype
    reads = [spread_in_float32(mapper, node, value, (1, *dims(value))) for value in operands(node)]
    reads += [] if emitter.call.is_token is None else [emitter.call.is_token]
    inputs, graph = [build.cast(past, widened(element)), *reads], _scan_body(emitter, recurrence)
    axes = {"scan_input_axes": [1] * len(reads), "scan_output_axes": [1] * len(node.outputs)}
    last, *results = build.multi_op(
        "Scan", 1 + len(node.outputs), *inputs, body=graph, num_scan_inputs=len(reads), **axes
    )
    emitter.presents[port] = narrowed(last, element)
    for index, (old, new) in enumerate(zip(node.outputs, results, strict=True)):
        mapper.define(node, narrowed(new, dtype(old)), (1, *dims(old)), index)


def _scan_body(emitter: Emitter, recurrence: Recur) -> ir.Graph:
    step, rows, shape = recurrence.body.copy(), emitter.call.sizes.batch, recurrence.state.shape
    convert(step, Precision.FLOAT32)
    past = build.variable(widened(recurrence.state.dtype), [rows, *shape])
    reads = {each: build.variable(dtype(each), [rows, *dims(each)[1:]]) for each in step.arguments[1:]}
    mapped = {each: Mapped(read, dims(each)[2:], per_row=True) for each, read in reads.items()}
    mapped[step.arguments[0]] = Mapped(op("Unsqueeze", past, [1]), shape, per_row=True)
    mapper = vmap(step, Axes(extent(rows, past, 0), 1, mapped), emitter.lower)
    inputs, (following, *results) = [past, *reads.values()], step.outputs
    updated = op("Squeeze", mapper.view(following, shape), [1])
    if emitter.call.is_token is not None:
        inputs.append(build.variable(ir.DataType.BOOL, [rows, 1]))
        updated = op("Where", op("Reshape", inputs[-1], [-1, *[1] * len(shape)]), updated, past)
    outputs = [build.typed(updated, dtype(past), [rows, *shape])]
    outputs += [build.typed(op("Identity", mapper.view(v, dims(v))), dtype(v), [rows, 1, *dims(v)]) for v in results]
    return body(recurrence.name, inputs, outputs)
