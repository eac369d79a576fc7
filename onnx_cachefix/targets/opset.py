"""Write the opset that the user names: spell out what came later, and refuse what that opset cannot say."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import onnx
import onnx_ir as ir

from onnx_cachefix.analysis.program import Program
from onnx_cachefix.errors import UnfixableError, UsageError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, describe, kind, operand, operands, upstream, with_inner_nodes
from onnx_cachefix.graph.ort import ort
from onnx_cachefix.graph.shapes import Shapes
from onnx_cachefix.graph.tensors import FLOAT, type_name
from onnx_cachefix.graph.validate import can_load
from onnx_cachefix.graph.values import dims, dtype, is_static
from onnx_cachefix.operators.table import expand_compounds
from onnx_cachefix.options import Options
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.experts import Activation, Curve, Pairing
from onnx_cachefix.step.ops.op import Op, placed

# Each changed its meaning at that opset.
REDEFINED = {"GridSample": 20, "DFT": 20, "GroupNormalization": 21}
WRAPPING_OPSET = 19
# These attributes concern only a Cast to a float of eight bits, which is refused by its type.
FLOAT8_ATTRIBUTES = ("saturate", "round_mode")


def require_known(opset: int | None) -> None:
    if opset is not None and not can_load(opset):
        raise UsageError(
            f"--opset {opset} is newer than onnxruntime {ort.__version__} with onnx {onnx.__version__} can load. "
            "Upgrade them, or name an older one."
        )


def ir_version_of(opset: int) -> int:
    """Return the IR version that came with the opset. A runtime that knows no later opset refuses a later one."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def move_to_opset(program: Program, options: Options) -> Program:
    if (opset := options.opset) is None:
        return program
    for node, held in placed(program.step, Op).items():
        held.with_steps(lambda step: at_opset(step, opset)).put_into(node)
    return replace(program, step=at_opset(program.step, opset))


def at_opset(step: Step, opset: int | None) -> Step:
    """Return the step in operators of that opset, if one is given. Rewires it."""
    if opset is None:
        return step
    source, held = step.opsets[""], [op("Identity", value) for value in step.outputs]
    ends = [*held, *(state.next for state in step.states)]
    for node in (node for node in upstream(ends) if not node.domain and not onnx.defs.has(node.op_type, opset)):
        if (spell := SPELLINGS.get(kind(node))) is None:
            expand_compounds([node], step.opsets)
        elif (result := spell(node)) is not None:
            shapes = Shapes(step.opsets)
            for new in upstream([result], set(operands(node))):
                shapes.infer(new)
            build.replace(node.outputs[0], result)
    restate(ends, source, opset)
    outputs = tuple(operand(holder, 0) for value in held if (holder := value.producer()))
    for before, after in zip(step.outputs, outputs, strict=True):
        after.name = before.name
    return replace(step, outputs=outputs, opsets={**step.opsets, "": opset})


def restate(outputs: Iterable[ir.Value], source: int, opset: int) -> None:
    """Drop the attributes that the opset lacks, where they say nothing. Refuses a node that it cannot express."""
    for node in (node for node in with_inner_nodes(upstream(outputs)) if not node.domain):
        for problem in _problems(node, source, opset):
            raise UnfixableError(
                f"--opset {opset} cannot be written: {describe(node)} {problem}. Use --opset {source}."
            )
        for name in node.attributes.keys() - onnx.defs.get_schema(node.op_type, opset).attributes.keys():
            del node.attributes[name]


def _problems(node: ir.Node, source: int, opset: int) -> Iterator[str]:
    """Yield why a node of the opset `source` does not mean the same in `opset`."""
    if not onnx.defs.has(node.op_type, opset):
        yield "came later, and has no spelling in older operators"
        return
    wanted = onnx.defs.get_schema(node.op_type, opset)
    own = onnx.defs.get_schema(node.op_type, source) if onnx.defs.has(node.op_type, source) else wanted
    if own.since_version == wanted.since_version:
        return
    if min(source, opset) < REDEFINED.get(node.op_type, -math.inf) <= max(source, opset):
        yield "has another meaning there"
    for name in sorted(node.attributes.keys() - {*wanted.attributes, *FLOAT8_ATTRIBUTES}):
        default = own.attributes[name].default_value if name in own.attributes else None
        if not (default and default.name and onnx.helper.get_attribute_value(default) == attribute(node, name)):
            yield f"has the attribute '{name}', which came later"
    if kind(node) == "Pad" and attribute(node, "mode") == "wrap" and opset < WRAPPING_OPSET:
        yield "has a mode that came later"
    allowed = {each.type_param_str: each.allowed_type_strs for each in wanted.type_constraints}
    for values, formals in ((node.inputs, wanted.inputs), (node.outputs, wanted.outputs)):
        for index, value in enumerate(values):
            formal = formals[min(index, len(formals) - 1)].type_str
            if value and value.dtype and f"tensor({value.dtype.name.lower()})" not in allowed.get(formal, [formal]):
                yield f"does not take {type_name(value.dtype)} there"


def _gelu(node: ir.Node) -> ir.Value:
    curve = Curve.GELU_BY_TANH if attribute(node, "approximate") == "tanh" else Curve.GELU
    return Activation(curve, Pairing.NONE).apply([x := operand(node, 0)], dtype(x))


def _swish(node: ir.Node) -> ir.Value:
    swish = Activation(Curve.SWISH, Pairing.NONE, alpha=attribute(node, "alpha", 1.0))
    return swish.apply([x := operand(node, 0)], dtype(x))


def _rms_norm(node: ir.Node) -> ir.Value | None:
    (x, weight), first = operands(node), attribute(node, "axis", -1)
    if first >= 0 and not is_static(x):
        return None
    wide, axes = build.cast(x, FLOAT), list(range(first if first < 0 else first - len(dims(x)), 0))
    mean = op("ReduceMean", op("Mul", wide, wide), axes)
    unit = op("Div", wide, op("Sqrt", op("Add", mean, build.literal(attribute(node, "epsilon", 1e-5), FLOAT))))
    return op("Mul", build.cast(build.typed(unit, FLOAT, None), dtype(weight)), weight)


# Those that the table of operators does not spell out, since the analysis takes them as they are.
SPELLINGS: Mapping[str, Callable[[ir.Node], ir.Value | None]] = {
    "Gelu": _gelu,
    "Swish": _swish,
    "RMSNormalization": _rms_norm,
}
