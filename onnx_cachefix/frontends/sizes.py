"""Choose the sizes at which an export is studied."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph.nodes import kind, optional
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.values import constant, declared_shape, size
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.inputs import BATCH, CACHE, CONTEXT, CONTEXT_ROLES, DATA_ROLES, SEQUENCE, Input, Role
from onnx_cachefix.step.uses import Uses

# Enough tokens for a first, a last and one between.
SEVERAL_TOKENS = 3
PAST = "past_length"
MAX_GUESSES = 12
MAX_INPUT_ELEMENTS = 2**31
# For a context whose length is a symbol. The long one lies past the limits that models usually set.
SHORT_CONTEXT, LONG_CONTEXT = 5, 4099


@dataclass(frozen=True)
class Extents:
    """The sizes of one call."""

    rows: int = 1
    tokens: int = 1
    # Those that a mask spans: a buffer's length, or else the text's with the call's own tokens.
    slots: int = 1
    context: int = SHORT_CONTEXT
    # For each input that holds a past, by its name, the axis of the tokens before the call's.
    pasts: Mapping[str, int] = field(default_factory=dict)
    # How many of the latest tokens the pasts keep, if not all.
    kept: int | None = None
    # The dimension that a symbol stands for if no role explains it. With none, it is 1.
    unexplained: str | None = None

    def of_text(self, length: int, count: int = 0) -> "Extents":
        """Return those of a call with the last `count` tokens of a text: by default all, or after a past one."""
        return replace(self, slots=length, tokens=count or (1 if self.pasts else length))

    def shape(self, given: Input, symbols: Mapping[str, str]) -> list[int]:
        """Return an input's shape. `symbols` says which dimension some of its symbols stand for."""
        sizes = {BATCH: self.rows, SEQUENCE: self.tokens, CACHE: self.slots, CONTEXT: self.context, None: 1}
        sizes[PAST] = self.slots - self.tokens
        dimensions = (self._dimension(given, axis, symbols) for axis in range(given.rank))
        return [_number(dim) or sizes[name] for dim, name in zip(given.shape, dimensions, strict=True)]

    def _dimension(self, given: Input, axis: int, symbols: Mapping[str, str]) -> str | None:
        if self.pasts.get(given.name) == axis:
            return PAST
        if by_role := [name for name in (CACHE, SEQUENCE, BATCH) if given.axis(name) == axis]:
            return by_role[0]
        if given.role in CONTEXT_ROLES:
            return CONTEXT
        if (symbol := given.shape[axis]) in symbols:
            return symbols[str(symbol)]
        if given.rank == 1:
            return None if given.role is Role.START else SEQUENCE
        return self.unexplained if axis else BATCH


def at_extents(step: Step, extents: Extents, symbols: Mapping[str, str] | None = None) -> Step:
    """Return a copy whose inputs and pasts have static shapes. `symbols` are the tokens' by default."""
    step, symbols = step.copy(), symbols or token_symbols(step)
    for each in (*step.inputs, *(Input(state.past, Role.UNUSED) for state in step.states)):
        each.value.shape = ir.Shape(extents.shape(each, symbols))
    if large := [each for each in step.inputs if size(each.value) > MAX_INPUT_ELEMENTS]:
        raise InvalidNode(f"the input '{large[0].name}' of shape {large[0].value.shape} is too large to be fed")
    return step


def token_symbols(step: Step) -> dict[str, str]:
    """Return the dimension that each symbol in the tokens' shape stands for."""
    shape = declared_shape(step.tokens) if step.with_roles(DATA_ROLES) else []
    return {dim: name for dim, name in zip(shape, (BATCH, SEQUENCE), strict=False) if isinstance(dim, str)}


def guesses(step: Step, base: Extents) -> list[Extents]:
    """Return the extents to try: one row and one token, unless the graph says more, as it does for relabelled inputs.

    A symbol that no role explains is tried as each dimension, and first as `base` has it.
    """
    found, nodes = [(1, 1)], step.nodes()
    from_tokens = reached(nodes, [step.tokens])
    for node in (node for node in nodes if node.outputs[0] in from_tokens):
        target = constant(optional(node, 1)) if kind(node) == "Reshape" else None
        for shape in (declared_shape(node.outputs[0]), [] if target is None else target.ravel().tolist()):
            if len(shape) > 2:
                found.append((_number(shape[0]) or 1, _number(shape[1]) or 1))
    declared = [_number(dim) for dim in step.tokens.shape or ()]
    pairs = list(dict.fromkeys((declared[0] or rows, declared[1] or count) for rows, count in found))[:MAX_GUESSES]
    meanings = dict.fromkeys(
        [base.unexplained, *([None, CACHE, SEQUENCE, BATCH] if _has_unexplained(step, base) else [])]
    )
    return [replace(base, rows=rows, tokens=count, unexplained=name) for name in meanings for rows, count in pairs]


def _has_unexplained(step: Step, base: Extents) -> bool:
    one, other = (replace(base, slots=2, unexplained=name) for name in (None, CACHE))
    symbols = token_symbols(step)
    return any(one.shape(each, symbols) != other.shape(each, symbols) for each in step.inputs)


def has_symbol(value: ir.Value, axis: int) -> bool:
    return _number(declared_shape(value)[axis]) is None


def free_contexts(step: Step) -> list[Input]:
    """The contexts that have a symbolic size besides their rows."""
    contexts = step.with_roles(CONTEXT_ROLES)
    return [each for each in contexts if any(has_symbol(each.value, axis) for axis in range(1, each.rank))]


def _number(dim: object) -> int | None:
    return dim if isinstance(dim, int) and dim > 0 else None


def exported_slots(step: Step) -> int:
    """Return the cache's length for a mask that leaves it open, as the attention behind that declares it."""
    mask = next((each for each in step.inputs if each.axis(CACHE) is not None and has_symbol(each.value, -1)), None)
    if mask is None:
        return 1
    uses = Uses.of(step)
    if count := uses.slot_count(uses.attentions_masked_by(mask.value)):
        return count
    raise UnfixableError(
        f"The mask '{mask.name}' has no fixed length, and the graph does not show the cache's. "
        "Export with a mask as long as the cache: the fixed file frees both."
    )
