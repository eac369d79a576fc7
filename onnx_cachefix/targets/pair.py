"""A static pair: one program, lowered for one token and for a part of a prompt, on the same weights."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.analysis.program import Bound, Program
from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph import build
from onnx_cachefix.graph.assemble import DECLARED, assemble
from onnx_cachefix.graph.digest import model_digest
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import shape_of
from onnx_cachefix.graph.write import EXTERNAL_BYTES
from onnx_cachefix.run.bundle import Bundle, Member, as_fixed
from onnx_cachefix.run.purposes import PREFILL
from onnx_cachefix.step.inputs import SEQUENCE
from onnx_cachefix.targets.static import state_sizes
from onnx_cachefix.weights.layout import are_equal, declare_product_types


def no_pair(reason: str) -> UnfixableError:
    return UnfixableError(f"No static pair can be written: {reason}. Drop --prefill-length.")


def require_pair(program: Program, bounds: Mapping[str, Bound], length: int) -> None:
    """Refuse a program that cannot take both one token and `length` of them, with no size left free."""
    if (bound := bounds.get(SEQUENCE)) and not (bound.at_most and length <= bound.size):
        raise no_pair(f"{SEQUENCE} stays {'at most ' * bound.at_most}{bound.size}, since {bound.reason}")
    if program.attended:
        raise no_pair("the length of the context is free, and a pair has no free size")
    if program.limit and length > program.limit.count:
        raise no_pair(f"positions must stay below {program.limit.count}, since {program.limit.reason}")


def with_prefill(fixed: Bundle, prefill: Model) -> Bundle:
    """Return the bundle with its prefill graph. Until now the two may have had nodes in common."""
    decoder, prefill = _by_itself(fixed.model), _by_itself(replace(prefill, ir_version=fixed.model.ir_version))
    stored = {(value.name, tensor.dtype, shape_of(tensor)): tensor for value, tensor in decoder.constants().items()}
    # Each lowering has made its own tensor of a weight that it rearranges.
    for value, tensor in prefill.constants().items():
        same = stored.get((value.name, tensor.dtype, shape_of(tensor)), tensor)
        if same is not tensor and tensor.nbytes >= EXTERNAL_BYTES and are_equal(same, tensor):
            value.const_value = same
    # The large weights need not be signed: whichever graph lies beside the decoder reads the decoder's.
    digest = model_digest(prefill, below_bytes=EXTERNAL_BYTES)
    fixed = replace(fixed, model=decoder).with_member(Member(PREFILL, prefill), digest)
    return as_fixed(fixed.model, fixed.members)


def _by_itself(model: Model) -> Model:
    """Return the model on nodes and constants of its own, and with no Shape."""
    copies = build.clone(upstream(model.outputs), {value: build.twin(value) for value in model.constants()})
    for value in (value for value in copies if DECLARED in value.meta):
        copies[value].meta[DECLARED] = value.meta[DECLARED]
    results: dict[ir.Value, ir.Value] = {build.twin(each): build.op("Identity", copies[each]) for each in model.outputs}
    state_sizes(list(results.values()), model.opsets)
    outputs = assemble(model.inputs, results)
    declare_product_types(outputs)
    return replace(model, outputs=outputs)
