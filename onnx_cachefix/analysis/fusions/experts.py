"""Confirm a mixture by running it beside the formula for every expert, and put an `Experts` Op in its place.

Only operators are let through that the record can explain. Apart from the activation they are linear, so random data
shows any difference; and each bound of a clamp must be the record's.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx_ir as ir

from onnx_cachefix.analysis.fusions.mixtures import Candidate, Weighted, find_candidates
from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import (
    MICROSOFT,
    Opsets,
    Unsupported,
    attribute,
    kind,
    made_by,
    operand,
    operands,
    read_by,
    upstream,
)
from onnx_cachefix.graph.paths import behind, reached
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import FLOATS, HALF, Array, load, stacked
from onnx_cachefix.graph.values import constant, dims, dtype, is_static, size
from onnx_cachefix.operators.table import SCATTERS, TABLE_READS, VIEWS
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.experts import Activation, Curve, Experts, FusedExperts, Pairing, Stack
from onnx_cachefix.step.ops.op import placed

CLAMPS = {"Clip", "Min", "Max"}
CURVES = {"Sigmoid", "Swish", "Erf", "Tanh", "Gelu", "Relu", "Pow", f"{MICROSOFT}.QuickGelu", f"{MICROSOFT}.Gelu"}
LINEAR = {"MatMul", "Gemm", "Einsum", "Add", "Sub", "Sum", "Neg", "Mul", "Div", "ReduceSum", "Concat", "Cast", "Where"}
# These may make a mask of the chosen numbers, but not of the data.
ON_INTEGERS = {"Equal", "OneHot", "Not", "Or", "ReduceMax"}
EXPLAINED = VIEWS | TABLE_READS | SCATTERS | LINEAR | CURVES | CLAMPS
# The sizes of the first products' results in the trials: where a curve bends, and around and past any limit.
SPREADS = (1.0, 10.0, 1000.0)
TOLERANCE = 1e-4
# These give no negative number: in any case, if their first input has none, and if no input has.
POSITIVE = {"Softmax", "Sigmoid", "Exp", "Softplus", "Relu", "Abs", "Sqrt"}
KEEP_SIGN = VIEWS | TABLE_READS | {"TopK", "Cast", "Reciprocal", "Pow", "ReduceSum", "ReduceMax", "ReduceMean"}
COMBINE_SIGNS = {"Add", "Sum", "Mul", "Div", "Max", "Min", "Clip", "Concat"}
# CUDA reads 16 bytes at a time. Its QMoE, which has half precision alone, reads whole tiles.
WIDTH_MULTIPLE, PACKED_HALF_MULTIPLE = 8, 64

# One expert's products: the first ones, and then the last.
Expert = Sequence[Callable[[Array], Array]]


@dataclass(frozen=True)
class _Outcome:
    x: Array
    # Of each expert that took part, in the order of their numbers.
    shares: Array
    result: Array


def recognise_experts(step: Step) -> list[str]:
    """Return, for each mixture that keeps the source's operators, the reason."""
    obstacles = []
    for candidate in find_candidates(step.nodes()):
        try:
            _recognise(candidate, step.opsets)
        except Unsupported as problem:
            obstacles.append(str(problem))
    return obstacles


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


def _recognise(candidate: Candidate, opsets: Opsets) -> None:
    """Substitute the first record that fits. Raises `Unsupported` if none does."""
    last = candidate.chains[0][-1].result.producer()
    if not (layouts := list(_layouts(candidate))):
        raise Unsupported(last, "and the products before it are not two layers with a matrix for each expert")
    for shares, nodes in _possible_shares(candidate):
        region = Region([candidate.x, candidate.chosen, shares], [candidate.result], opsets)
        for stacks in layouts:
            try:
                activation = _measure(candidate, region, shares, stacks, list(_activations(stacks, nodes)))
            except EvaluationError:
                break
            if activation is not None:
                _substitute(candidate, shares, stacks, activation, nodes)
                return
    raise Unsupported(last, "belongs to experts with an activation or a weighting that no record holds")


def _layouts(candidate: Candidate) -> Iterator[tuple[Stack, ...]]:
    """Yield each reading of the stacks that their shapes allow. A square matrix can lie either way."""
    if {len(chain) for chain in candidate.chains} not in ({2}, {3}):
        return
    found = [stack for products in zip(*candidate.chains, strict=True) if (stack := _stack(products, candidate.count))]
    if len(found) != len(candidate.chains[0]) or len({each.weights.dtype for each in found}) > 1:
        return
    for flips in itertools.product((True, False), repeat=len(found)):
        *firsts, last = stacks = tuple(replace(each, is_flipped=flip) for each, flip in zip(found, flips, strict=True))
        (_, inner, width), outputs = last.shape, [each.shape[2] for each in firsts]
        meets = {size(candidate.x), width} == {each.shape[1] for each in firsts} and width == size(candidate.x)
        has_biases = all(each.bias is None or dims(each.bias)[1] == each.shape[2] for each in stacks)
        if meets and has_biases and outputs in ([inner], [2 * inner], [inner, inner]):
            yield stacks


def _stack(products: Sequence[Weighted], count: int) -> Stack | None:
    """Return the constants of one product, or of the same product in each expert, if they make a stack."""
    forms = {(dims(each.weights), each.weights.dtype, each.bias and size(each.bias)) for each in products}
    if len(forms) > 1 or any(each.result.dtype != each.weights.dtype for each in products):
        return None
    weights, bias = products[0].weights, products[0].bias
    if len(products) > 1:
        tensors = [tensor for each in products if (tensor := each.weights.const_value) is not None]
        weights = build.weight(stacked(tensors), f"{weights.name}.stacked")
    if dims(weights)[:-2] != (count,) or (bias and size(bias) * len(products) % count):
        return None
    if bias is not None:
        rows = [load(each.bias.const_value) for each in products if each.bias and each.bias.const_value is not None]
        bias = build.literal(np.reshape(rows, (count, -1)), weights.dtype, bias.name)
    return Stack(weights, bias, is_flipped=False)


def _possible_shares(candidate: Candidate) -> Iterator[tuple[ir.Value, list[ir.Node]]]:
    """Yield each value that could be the router's last, the likeliest first, with the nodes that come after it."""
    ends, k = {candidate.x, candidate.chosen}, size(candidate.chosen)
    nodes = upstream([candidate.result], ends)
    computed = reached(nodes, (each.result for chain in candidate.chains for each in chain))
    values = [v for v in reversed(made_by(nodes)) if v.dtype in FLOATS and is_static(v) and v not in computed]
    sizes = dict.fromkeys((k, candidate.count))
    for shares in (value for wanted in sizes for value in values if size(value) == wanted):
        inside = upstream([candidate.result], {*ends, shares})
        outer = set(read_by(inside)) - set(made_by(inside))
        if {v for v in outer if v.const_value is None} == {*ends, shares} and all(map(_is_explained, inside)):
            yield shares, inside


def _is_explained(node: ir.Node) -> bool:
    gives_floats = node.outputs[0].dtype in FLOATS
    if operand(node, 0).dtype not in FLOATS:
        return kind(node) in EXPLAINED | ON_INTEGERS
    if kind(node) in CLAMPS:
        return len(_scalars([node], CLAMPS)) == len(operands(node)) - 1
    return gives_floats and kind(node) in EXPLAINED


def _scalars(nodes: Sequence[ir.Node], kinds: set[str]) -> list[float]:
    values = (value for node in nodes if kind(node) in kinds for value in operands(node) if value.dtype in FLOATS)
    # A number that half precision would round is stored in float32, and cast.
    values = (behind(value, lambda node: kind(node) == "Cast")[-1] for value in values)
    arrays = (constant(value) for value in values if value.const_value is not None and size(value) == 1)
    return [float(each.item()) for each in arrays if each is not None]


def _activations(stacks: Sequence[Stack], nodes: Sequence[ir.Node]) -> Iterator[Activation]:
    """Yield the records to try. Their numbers are those that the nodes hold."""
    limits = {abs(bound) for bound in _scalars(nodes, CLAMPS)} - {0.0}
    if len(limits) > 1 or any(limit > max(SPREADS) for limit in limits):
        return
    if len(stacks) == 3:
        pairings = [Pairing.HALVES]
    else:
        pairings = [Pairing.NONE] if stacks[0].shape[2] == stacks[1].shape[1] else [Pairing.HALVES, Pairing.NEIGHBOURS]
    named = (attribute(node, "alpha", 1.702) for node in nodes if node.op_type in ("QuickGelu", "Swish"))
    alphas = dict.fromkeys((1.0, *_scalars(nodes, {"Mul"}), *named))
    curves = [*((Curve.SWISH, alpha) for alpha in alphas), *((each, 1.0) for each in Curve if each is not Curve.SWISH)]
    betas, limit = dict.fromkeys((0.0, *_scalars(nodes, {"Add"}))), min(limits, default=None)
    for (curve, alpha), beta, pairing, first in itertools.product(curves, betas, pairings, (True, False)):
        yield Activation(curve, pairing, first, alpha, beta, limit)


def _measure(
    candidate: Candidate, region: Region, shares: ir.Value, stacks: Sequence[Stack], tried: list[Activation]
) -> Activation | None:
    """Return the first activation with which the formula gives the region's results."""
    rng, k = np.random.default_rng(0), size(candidate.chosen)
    evaluator = cache(lambda activation: activation.region(len(stacks) - 1))
    gain = float(np.linalg.norm(next(stacks[0].matrices()).astype(np.float32), axis=0).mean()) or 1.0

    def run(numbers: Array, spread: float) -> _Outcome:
        x = (rng.standard_normal((1, size(candidate.x))) * spread / gain).astype(np.float32)
        order, fed = rng.permutation(k), rng.uniform(0.5, 1.5, size(shares)).astype(np.float32)
        inputs = zip((x, numbers[order], fed), (candidate.x, candidate.chosen, shares), strict=True)
        (result,) = region(*(array.reshape(dims(value)) for array, value in inputs))
        return _Outcome(x, fed[np.argsort(order)] if len(fed) == k else fed[numbers], result.ravel())

    def fits(activation: Activation, experts: Sequence[Expert], trial: _Outcome) -> bool:
        results = [last(*evaluator(activation)(*(first(trial.x) for first in firsts))) for *firsts, last in experts]
        gap, largest = np.abs(trial.shares @ np.vstack(results) - trial.result).max(), np.abs(trial.result).max()
        return bool(gap <= TOLERANCE * largest)

    for index, (numbers, experts) in enumerate(_groups(stacks, k)):
        trials = [run(numbers, spread) for spread in (SPREADS if index == 0 else SPREADS[:1])]
        passing = (each for each in tried if all(fits(each, experts, trial) for trial in trials))
        # Experts that give zeros fit any record, so they must not be the ones that choose it.
        if not (tried := list(itertools.islice(passing, 1 if trials[0].result.any() else None))):
            return None
    return tried[0]


def _groups(stacks: Sequence[Stack], k: int) -> Iterator[tuple[Array, Sequence[Expert]]]:
    """Yield k experts at a time with their numbers, until each has had a turn."""
    held: deque[Expert] = deque(maxlen=k)
    for end, expert in enumerate(zip(*(each.products() for each in stacks), strict=True), 1):
        held.append(expert)
        if end % k == 0 or end == stacks[0].shape[0]:
            yield np.arange(end - k, end), held


def _substitute(
    candidate: Candidate, given: ir.Value, stacks: Sequence[Stack], activation: Activation, nodes: Sequence[ir.Node]
) -> None:
    """Put the Op in the place of `nodes`. `given` has the chosen experts' shares, or else one for each expert."""
    old, k, name = candidate.result, size(candidate.chosen), str(stacks[-1].weights.name)
    chosen, shares = build.reshape(candidate.chosen, (k,)), build.reshape(given, (size(given),))
    if size(shares) != k:
        shares = build.typed(build.op("Gather", shares, chosen), dtype(shares), (k,))
    flipped = tuple(each.is_flipped for each in stacks)
    replaced = frozenset(value.name for value in made_by(nodes) if value.name)
    held = Experts(name, activation, flipped, has_positive_shares=_is_never_negative(given), replaced=replaced)
    constants = (value for each in stacks for value in (each.weights, each.bias))
    (new,) = held.place(candidate.x, chosen, shares, *constants)
    new.name = old.name or f"{name}.result"
    build.replace(old, build.typed(new, dtype(old), dims(old)))


def _is_never_negative(value: ir.Value) -> bool:
    if (node := value.producer()) is None:
        return (array := constant(value)) is not None and bool((array >= 0).all())
    if kind(node) in KEEP_SIGN:
        return _is_never_negative(operand(node, 0))
    return kind(node) in POSITIVE or (kind(node) in COMBINE_SIGNS and all(map(_is_never_negative, operands(node))))
