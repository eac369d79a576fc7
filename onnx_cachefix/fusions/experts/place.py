"""Put an `Experts` Op in each mixture's place, and mark those that onnxruntime's MoE computes rightly."""

import onnx_ir as ir

from onnx_cachefix.fusions.experts.confirm import Confirmed, confirm
from onnx_cachefix.fusions.experts.find import Candidate, find_candidates
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import Unsupported, kind, made_by, operand, operands
from onnx_cachefix.graph.tensors import HALF
from onnx_cachefix.graph.values import constant, dims, dtype, size
from onnx_cachefix.operators.table import TABLE_READS, VIEWS
from onnx_cachefix.ops.activation import Curve, Pairing
from onnx_cachefix.ops.experts import Experts, FusedExperts
from onnx_cachefix.ops.op import placed
from onnx_cachefix.step.function import Step

# These give no negative number: in any case, if their first input has none, and if no input has.
POSITIVE = {"Softmax", "Sigmoid", "Exp", "Softplus", "Relu", "Abs", "Sqrt"}
KEEP_SIGN = VIEWS | TABLE_READS | {"TopK", "Cast", "Reciprocal", "Pow", "ReduceSum", "ReduceMax", "ReduceMean"}
COMBINE_SIGNS = {"Add", "Sum", "Mul", "Div", "Max", "Min", "Clip", "Concat"}
# CUDA reads 16 bytes at a time. Its QMoE, which has half precision alone, reads whole tiles.
WIDTH_MULTIPLE, PACKED_HALF_MULTIPLE = 8, 64


def recognise_experts(step: Step) -> list[str]:
    """Return, for each mixture that keeps the source's operators, the reason."""
    obstacles = []
    for candidate in find_candidates(step.nodes()):
        try:
            _substitute(candidate, confirm(candidate, step.opsets))
        except Unsupported as problem:
            obstacles.append(str(problem))
    return obstacles


def _substitute(candidate: Candidate, found: Confirmed) -> None:
    old, k, name = candidate.result, size(candidate.chosen), str(found.stacks[-1].weights.name)
    chosen, shares = build.reshape(candidate.chosen, (k,)), build.reshape(found.shares, (size(found.shares),))
    if size(shares) != k:
        shares = build.typed(build.op("Gather", shares, chosen), dtype(shares), (k,))
    held = Experts(
        name,
        found.activation,
        tuple(each.is_flipped for each in found.stacks),
        has_positive_shares=_is_never_negative(found.shares),
        replaced=frozenset(value.name for value in made_by(found.nodes) if value.name),
    )
    constants = (value for each in found.stacks for value in (each.weights, each.bias))
    (new,) = held.place(candidate.x, chosen, shares, *constants)
    new.name = old.name or f"{name}.result"
    build.replace(old, build.typed(new, dtype(old), dims(old)))


def _is_never_negative(value: ir.Value) -> bool:
    if (node := value.producer()) is None:
        return (array := constant(value)) is not None and bool((array >= 0).all())
    if kind(node) in KEEP_SIGN:
        return _is_never_negative(operand(node, 0))
    return kind(node) in POSITIVE or (kind(node) in COMBINE_SIGNS and all(map(_is_never_negative, operands(node))))


def fuse_experts(step: Step, *, is_quantised: bool) -> list[str]:
    """Return, for each mixture that keeps standard operators, the reason."""
    obstacles = []
    for node, held in placed(step, Experts).items():
        last = held.stacks(node)[-1]
        multiple = PACKED_HALF_MULTIPLE if is_quantised and last.weights.dtype in HALF else WIDTH_MULTIPLE
        if held.activation.curve is not Curve.SWISH or held.activation.pairing is Pairing.NONE:
            obstacles.append("has another activation than SwiGLU, the one that all of MoE's kernels compute")
        elif not held.has_positive_shares:
            obstacles.append("may give an expert a negative share, which MoE cannot")
        elif any(width % multiple for width in last.shape[1:]):
            obstacles.append(f"has widths that do not divide by {multiple}, as CUDA's kernels need")
        else:
            FusedExperts(**vars(held)).put_into(node)
    return obstacles
