"""Choose the sizes at which an export is studied."""

from collections.abc import Mapping

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph.nodes import kind, optional
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.values import constant, declared_shape, size
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import BATCH, CACHE, CONTEXT_ROLES, SEQUENCE, Input
from onnx_cachefix.step.uses import Uses

MAX_GUESSES = 12
MAX_INPUT_ELEMENTS = 2**31
# For a context whose length is a symbol. The long one lies past the limits that models usually set.
SHORT_CONTEXT, LONG_CONTEXT = 5, 4099


def size_guesses(step: Step) -> list[tuple[int, int]]:
    """Rows and tokens to try: one of each, unless the inputs say more. Relabelled inputs hide the inside's sizes."""
    guesses, nodes = [(1, 1)], step.nodes()
    from_tokens = reached(nodes, [step.tokens])
    for node in (node for node in nodes if node.outputs[0] in from_tokens):
        target = constant(optional(node, 1)) if kind(node) == "Reshape" else None
        for shape in (declared_shape(node.outputs[0]), [] if target is None else target.ravel().tolist()):
            if len(shape) > 2:
                guesses.append((_number(shape[0]) or 1, _number(shape[1]) or 1))
    declared = [_number(dim) for dim in step.tokens.shape or ()]
    return list(dict.fromkeys((declared[0] or rows, declared[1] or count) for rows, count in guesses))[:MAX_GUESSES]


def has_symbol(value: ir.Value, axis: int) -> bool:
    return _number(declared_shape(value)[axis]) is None


def free_contexts(step: Step) -> list[Input]:
    """The contexts that have a symbolic size besides their rows."""
    contexts = step.with_roles(CONTEXT_ROLES)
    return [each for each in contexts if any(has_symbol(each.value, axis) for axis in range(1, each.rank))]


def specialised(step: Step, rows: int, count: int, context_length: int = SHORT_CONTEXT) -> Step:
    """A copy whose inputs have static shapes."""
    step = step.copy()
    sizes = {BATCH: rows, SEQUENCE: count}
    if open_masks := [each for each in step.inputs if each.axis(CACHE) is not None and has_symbol(each.value, -1)]:
        sizes[CACHE] = _slots_behind(open_masks[0], step)
    symbols = {str(dim): extent for dim, extent in zip(step.tokens.shape or (), (rows, count), strict=False)}
    for each in step.inputs:
        each.value.shape = ir.Shape(_static_shape(each, sizes, symbols, context_length))
        if size(each.value) > MAX_INPUT_ELEMENTS:
            raise InvalidNode(f"the input '{each.name}' of shape {each.value.shape} is too large to be fed")
    return step


def _number(dim: object) -> int | None:
    return dim if isinstance(dim, int) and dim > 0 else None


def _static_shape(given: Input, sizes: Mapping[str, int], symbols: Mapping[str, int], context_length: int) -> list[int]:
    by_axis = {given.axis(name): extent for name, extent in sizes.items()}
    otherwise = context_length if given.role in CONTEXT_ROLES else 1
    return [
        _number(dim) or by_axis.get(axis) or symbols.get(str(dim), otherwise)
        for axis, dim in enumerate(given.value.shape or ())
    ]


def _slots_behind(mask: Input, step: Step) -> int:
    """The cache's length, as the attention that a mask reaches declares it."""
    uses = Uses.of(step)
    if count := uses.slot_count(uses.attentions_masked_by(mask.value)):
        return count
    raise UnfixableError(
        f"The mask '{mask.name}' has no fixed length, and the graph does not show the cache's. "
        "Export with a mask as long as the cache: the fixed file frees both."
    )
