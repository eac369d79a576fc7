"""The lowerings to standard operators, with those of norms, rotary embeddings and the guard."""

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.assemble import DECLARED
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import operand, operands
from onnx_cachefix.graph.tensors import FLOAT, FLOAT16, HALF, INT64
from onnx_cachefix.graph.values import dims, dtype, size
from onnx_cachefix.operators.mapper import Core, Mapper, shape_tensor
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.attention import Attend, CrossAttend
from onnx_cachefix.step.ops.experts import Experts
from onnx_cachefix.step.ops.guard import Guard, spoiled_unless
from onnx_cachefix.step.ops.op import placed
from onnx_cachefix.step.ops.recurrence import Cell, Convolve, LatestTokens, Recur
from onnx_cachefix.step.ops.switch import AnyInCall
from onnx_cachefix.step.ops.tokenwise import RmsNorm, Rotate
from onnx_cachefix.targets.conventions.call import on_device
from onnx_cachefix.targets.lowering.attention import attend, cross_attend
from onnx_cachefix.targets.lowering.emitter import Emitter, Lowerings, has_bfloat16
from onnx_cachefix.targets.lowering.experts import mix_experts
from onnx_cachefix.targets.lowering.recurrence import convolve, latest_tokens, recur, run_cell

# The first opset with the Attention, RMSNormalization and RotaryEmbedding operators.
LLM_OPSET = 23


def llm_opset_pays(step: Step) -> bool:
    """Attention pays over float16 caches, RotaryEmbedding in place of five nodes, RMSNormalization by bfloat16."""
    is_float16 = any(operands(node)[1].dtype == FLOAT16 for node in placed(step, Attend))
    return is_float16 or any(map(_suits_rotary_operator, placed(step, Rotate))) or has_bfloat16(step)


def declare_norm(emitter: Emitter, mapper: Mapper, node: ir.Node) -> None:
    """State a half-precision norm's shape. CUDA fuses a gated activation only if it knows both sides to have one."""
    sizes = emitter.call.sizes
    for source in (value for value in node.outputs if value.dtype in HALF):
        if (found := mapper.mapped[source]).per_row and found.stored is not None:
            shape = [sizes.batch, 1 if found.last_only else sizes.sequence, *found.stored]
            found.value.meta[DECLARED] = source.dtype, shape


def rms_norm(emitter: Emitter, mapper: Mapper, node: ir.Node, norm: RmsNorm, *, for_npu: bool = False) -> None:
    source, weight = operands(node)
    shape, element = Core(dims(source), [-1]).of(source), dtype(source)
    x = mapper.view(source, shape)
    # When it loads the file, onnxruntime fuses the spelling with Pow, and takes in a Cast before it. From
    # bfloat16, with a float32 weight as in Gemma, CUDA has no kernel for the result.
    avoids_pow = for_npu or (element == FLOAT and emitter.has_bfloat16)
    if avoids_pow and emitter.opset >= LLM_OPSET:
        mapper.define(node, op("RMSNormalization", x, weight, epsilon=norm.epsilon), shape)
        declare_norm(emitter, mapper, node)
        return
    wide = x if element == FLOAT else op("Cast", x, to=FLOAT.value)
    squares = op("Mul", wide, wide) if avoids_pow else op("Pow", wide, build.literal(2, FLOAT))
    mean = op("ReduceMean", squares, [-1])
    unit = op("Div", wide, op("Sqrt", op("Add", mean, build.literal(norm.epsilon, FLOAT))))
    mapper.define(node, op("Mul", build.cast(build.typed(unit, FLOAT, None), element), weight), shape)
    declare_norm(emitter, mapper, node)


def _rms_norm(emitter: Emitter, mapper: Mapper, node: ir.Node, norm: RmsNorm) -> None:
    """On Qualcomm's NPU, Pow gives -4 for the square of -0, and any square past float16's range overflows."""
    rms_norm(emitter, mapper, node, norm, for_npu=emitter.call.sizes.are_static)


def _guard(emitter: Emitter, mapper: Mapper, node: ir.Node, _: Guard) -> None:
    call, source = emitter.call, operand(node, 0)
    if (end := _end(emitter)) is None:
        mapper.alias(node, source)
        return
    # One token past the end may overwrite an earlier one of the same call, so the whole row is spoiled.
    newest = call.take_last(call.positions if call.padding else call.slots).value
    newest.type = call.positions.value.type if call.padding else ir.TensorType(INT64)
    is_inside = op("Less", op("Unsqueeze", build.cast(newest, INT64), [2]), end)
    shape = (size(source),)
    mapper.define(node, spoiled_unless(is_inside, mapper.view(source, shape), dtype(source)), shape)


def _end(emitter: Emitter) -> ir.Value | None:
    """Return the first position that a call may not reach, as [1], if there is one."""
    call, step = emitter.call, emitter.program.step
    # With other positions or a mask, the table may be read at less than the slot.
    table = emitter.program.max_positions if step.controls == [step.position] else None
    # A runtime that places the tokens sizes the cache too.
    cache = call.cache_length if call.padding is None and call.full_cache is not None else None
    if isinstance(cache, ir.Value):
        return on_device(cache) if table is None else op("Min", on_device(cache), table)
    ends = [each for each in (cache, table) if each is not None]
    return shape_tensor(min(ends)) if ends else None


def _suits_rotary_operator(node: ir.Node) -> bool:
    """The operator wants an even head size."""
    return dtype(node.outputs[0]) in (FLOAT, *HALF) and dims(node.outputs[0])[1] % 2 == 0


def rotary_operator(name: str, mapper: Mapper, node: ir.Node, rotate: Rotate, *inputs: ir.Value) -> None:
    """Define the node by the standard's RotaryEmbedding or by onnxruntime's, which differ in their inputs alone."""
    (heads, width), (pairs,) = dims(operand(node, 0)), dims(operand(node, 1))
    form = {"interleaved": int(rotate.interleaved), "num_heads": heads}
    rotated = op(name, *inputs, **form, rotary_embedding_dim=None if 2 * pairs == width else 2 * pairs)
    mapper.define(node, rotated, (heads * width,))


def _rotate(emitter: Emitter, mapper: Mapper, node: ir.Node, rotate: Rotate) -> None:
    if emitter.opset >= LLM_OPSET and _suits_rotary_operator(node):
        inputs = (mapper.spread(node, each, (size(each),)) for each in operands(node))
        rotary_operator("RotaryEmbedding", mapper, node, rotate, *inputs)
        return
    source, cos, sin = operands(node)
    (heads, width), (pairs,) = dims(source), dims(cos)
    # Along `axis` lie the two members of each pair.
    paired, angles, axis = ((pairs, 2), (1, pairs, 1), 4) if rotate.interleaved else ((2, pairs), (1, 1, pairs), 3)
    if 2 * pairs == width:
        x, rest = mapper.view(source, (heads, *paired)), None
    else:
        widths = [2 * pairs, width - 2 * pairs]
        x, rest = build.multi_op("Split", 2, mapper.view(source, (heads, width)), widths, axis=3)
        x = op("Reshape", x, [0, 0, heads, *paired])
    # Qualcomm's NPU has no Neg of five axes.
    signs = build.literal([-1, 1] if rotate.interleaved else [[-1], [1]], dtype(sin))
    signed = op("Mul", mapper.view(sin, angles), signs)
    rotated = op("Add", op("Mul", x, mapper.view(cos, angles)), op("Mul", op("Gather", x, [1, 0], axis=axis), signed))
    if rest is not None:
        rotated = op("Concat", op("Reshape", rotated, [0, 0, heads, 2 * pairs]), rest, axis=3)
    mapper.define(node, rotated, (heads, *paired) if rest is None else (heads, width))


def _any_in_call(emitter: Emitter, mapper: Mapper, node: ir.Node, _: AnyInCall) -> None:
    truth = operand(node, 0)
    # Few providers reduce truth values.
    found = op(
        "Greater",
        op("ReduceMax", op("Cast", mapper.get(truth).value, to=FLOAT.value), keepdims=0),
        build.literal(0, FLOAT),
    )
    mapper.define(node, op("Expand", found, mapper.lead_shape(node, dims(truth))), dims(truth))


STANDARD: Lowerings = {
    Attend: attend,
    CrossAttend: cross_attend,
    LatestTokens: latest_tokens,
    Convolve: convolve,
    Recur: recur,
    Cell: run_cell,
    Experts: mix_experts,
    RmsNorm: _rms_norm,
    Rotate: _rotate,
    Guard: _guard,
    AnyInCall: _any_in_call,
}
