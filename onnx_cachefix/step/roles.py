"""Give each input its role, by how the graph uses it and never by its name."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError, UsageError
from onnx_cachefix.graph.nodes import declared_shape, kind, operand
from onnx_cachefix.graph.operators import VIEWS
from onnx_cachefix.graph.tensors import FLOATS, INDEX_TYPES
from onnx_cachefix.step.inputs import DATA_ROLES, Input, Role
from onnx_cachefix.step.uses import Uses

ANY_RANK = range(17)
# The ranks and the types that an input must have for each role. None allows any type.
FORMS: dict[Role, tuple[Sequence[int], Sequence[ir.DataType] | None]] = {
    Role.TOKENS: ([2], INDEX_TYPES),
    Role.EMBEDS: (ANY_RANK[3:], FLOATS),
    Role.POSITIONS: ([1], INDEX_TYPES),
    Role.START: ([0, 1], INDEX_TYPES),
    Role.ROW_POSITIONS: ([2], INDEX_TYPES),
    Role.ROTARY_POSITIONS: ([3], INDEX_TYPES),
    Role.SLOT_MASK: ([2], None),
    Role.BOOL_MASK: (ANY_RANK[3:], None),
    Role.ADDITIVE_MASK: (ANY_RANK[3:], FLOATS),
    Role.CONTEXT: (ANY_RANK, None),
    Role.CONTEXT_MASK: (ANY_RANK[2:], None),
}


class Undecided(UnfixableError):
    """The graph's use of an input fits several roles, or none."""

    def __init__(self, value: ir.Value, roles: Sequence[Role]) -> None:
        choices = " or ".join(f"--role {value.name}={role}" for role in [*map(str, roles)] or ["ROLE"])
        super().__init__(f"The graph does not show what the input '{value.name}' holds. Say so with {choices}.")


def find_roles(uses: Uses, given: Mapping[str, Role]) -> tuple[Input, ...]:
    """The inputs in their order. `given` holds the roles that the user named."""
    roles = _checked(uses.inputs, given)
    roles |= {value: Role.UNUSED for value in uses.inputs if not uses.is_read(value)}

    def undecided() -> list[ir.Value]:
        return [value for value in uses.inputs if value not in roles]

    for value in undecided():
        if value.shape is None:
            raise UnfixableError(f"The input '{value.name}' has no declared shape. Export the model again.")
        if _is_attended(value, uses):
            roles[value] = Role.CONTEXT
    if Role.TOKENS not in roles.values():
        roles |= dict.fromkeys(_token_ids(undecided(), uses), Role.TOKENS)
    if DATA_ROLES.isdisjoint(roles.values()):
        roles[_embeddings(undecided(), uses)] = Role.EMBEDS
    main = next(value for value, role in roles.items() if role in DATA_ROLES)
    roles |= {value: _other_role(value, main, uses) for value in undecided()}
    return tuple(Input(value, roles[value]) for value in uses.inputs)


def fits(value: ir.Value, role: Role) -> bool:
    ranks, types = FORMS[role]
    return value.shape is not None and len(value.shape) in ranks and (types is None or value.dtype in types)


def _checked(inputs: Sequence[ir.Value], given: Mapping[str, Role]) -> dict[ir.Value, Role]:
    named = {str(value.name): value for value in inputs}
    for name, role in given.items():
        if name not in named:
            raise UsageError(f"--role names '{name}', which is no input. The inputs are: {', '.join(named)}.")
        if role not in FORMS or not fits(named[name], role):
            possible = ", ".join(each for each in FORMS if fits(named[name], each))
            raise UsageError(f"'{name}' has the wrong type or rank for the role {role}. It could be: {possible}.")
    return {named[name]: role for name, role in given.items()}


def _is_attended(value: ir.Value, uses: Uses) -> bool:
    """Whether some attention takes its keys from this input, and its queries from other data."""
    for keys, queries in map(uses.keys_of, uses.attentions):
        others = uses.sources(queries)
        if value in uses.sources(keys) and value not in others and any(len(each.shape or ()) > 1 for each in others):
            return fits(value, Role.EMBEDS)
    return False


def _token_ids(values: Sequence[ir.Value], uses: Uses) -> list[ir.Value]:
    """The input that picks rows of the embedding table, if there is one. Positions may pick rows of a table too."""
    whole = [value for value in values if fits(value, Role.TOKENS)]
    has_embeddings = any(_could_be_embeddings(value, uses) for value in values)
    by_vocabulary = [value for value in whole if _vocabulary(uses.outputs[0]) in uses.table_rows(value)]
    by_table = [value for value in whole if uses.table_rows(value)]
    for candidates in (by_vocabulary, *(() if has_embeddings else (by_table, whole))):
        if len(candidates) > 1:
            candidates = [value for value in candidates if not uses.picks_slots(value)] or candidates
        if len(candidates) > 1:
            raise Undecided(candidates[0], [Role.TOKENS, Role.ROW_POSITIONS])
        if candidates:
            return candidates
    return []


def _vocabulary(output: ir.Value) -> object:
    """The last dimension of the logits, which an argmax may follow."""
    while (
        (node := output.producer()) is not None
        and output.dtype not in FLOATS
        and kind(node) in {*VIEWS, "ArgMax", "Cast"}
    ):
        output = operand(node, 0)
    return output.shape[-1] if output.shape else None


def _could_be_embeddings(value: ir.Value, uses: Uses) -> bool:
    if not fits(value, Role.EMBEDS) or declared_shape(value)[-1] == 1:
        return False
    return any(
        value in uses.sources(uses.keys_of(node)[1]) for node in uses.attentions
    ) and not uses.attentions_masked_by(value)


def _embeddings(values: Sequence[ir.Value], uses: Uses) -> ir.Value:
    candidates = [value for value in values if _could_be_embeddings(value, uses)]
    if len(candidates) != 1:
        raise Undecided((candidates or values or uses.inputs)[0], [Role.EMBEDS, Role.CONTEXT] if candidates else [])
    return candidates[0]


def _other_role(value: ir.Value, main: ir.Value, uses: Uses) -> Role:
    shape, count = declared_shape(value), declared_shape(main)[1]
    is_whole = value.dtype in INDEX_TYPES
    has_token_axis = bool(shape) and _may_equal(shape[-1], count)
    may_mask = len(shape) > 1 and shape[-1] != 1 and not (is_whole and has_token_axis and not _is_flag(value, uses))
    if may_mask and (masked := uses.attentions_masked_by(value)):
        return _mask_role(value, masked[0], main, uses)
    if is_whole and len(shape) < 2:
        return Role.POSITIONS if has_token_axis else Role.START
    if is_whole and has_token_axis and len(shape) < 4:
        return Role.ROW_POSITIONS if len(shape) == 2 else Role.ROTARY_POSITIONS
    if _could_be_embeddings(value, uses) and _may_equal(shape[1], count):
        if count == 1:
            raise Undecided(value, [Role.EMBEDS, Role.CONTEXT])
        return Role.EMBEDS
    if value.dtype not in FLOATS:
        raise Undecided(value, [role for role in FORMS if fits(value, role)])
    return Role.CONTEXT


def _may_equal(dim: object, count: object) -> bool:
    """Whether two declared dimensions can be the same. Symbols may differ in name and not in meaning."""
    return dim == count or not (isinstance(dim, int) or isinstance(count, int))


def _is_flag(value: ir.Value, uses: Uses) -> bool:
    """Whether whole numbers are used as true and false, and not to count."""
    return not uses.table_rows(value) and not uses.picks_slots(value)


def _mask_role(value: ir.Value, attention: ir.Node, main: ir.Value, uses: Uses) -> Role:
    if main not in uses.sources(uses.keys_of(attention)[0]):
        return Role.CONTEXT_MASK
    if fits(value, Role.SLOT_MASK):
        return Role.SLOT_MASK
    return Role.ADDITIVE_MASK if value.dtype in FLOATS else Role.BOOL_MASK
