"""Give each input its role, by how the graph uses it and never by its name."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError, UsageError
from onnx_cachefix.graph.nodes import WAVES, kind, operand
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.tensors import FLOATS, INDEX_TYPES
from onnx_cachefix.graph.values import declared_shape, dims
from onnx_cachefix.operators.table import GATHERS, TABLE_READS
from onnx_cachefix.step.inputs import DATA_ROLES, Input, Role
from onnx_cachefix.step.uses import Uses, data_operands, width

ANY_RANK = range(17)
# The ranks and the types that an input must have for each role. None allows any type.
FORMS: dict[Role, tuple[Sequence[int], Sequence[ir.DataType] | None]] = {
    Role.TOKENS: ([2, 3], INDEX_TYPES),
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
    """The graph's use of some inputs fits several roles, or none. All are named, so that one answer is enough."""

    def __init__(self, choices: Mapping[ir.Value, Sequence[Role]]) -> None:
        names = " and ".join(f"'{value.name}'" for value in choices)
        flags = ", and with ".join(
            " or ".join(f"--role {value.name}={role}" for role in [*map(str, roles)] or ["ROLE"])
            for value, roles in choices.items()
        )
        what = f"the input {names} holds" if len(choices) == 1 else f"the inputs {names} hold"
        super().__init__(f"The graph does not show what {what}. Say so with {flags}.")


class NoTokens(Undecided):
    def __init__(self) -> None:
        UnfixableError.__init__(
            self,
            "No input is left that could hold the tokens, as ids of shape [rows, tokens] or as floats with at least "
            "three axes. Export the model with such an input: samples of audio may be [rows, 1, samples].",
        )


class PlacedBy(Enum):
    """What tells a graph where the tokens of a call lie."""

    INPUT = auto()
    PAST = auto()
    # Each call has the whole text.
    TEXT = auto()


def find_roles(uses: Uses, given: Mapping[str, Role], place: PlacedBy = PlacedBy.INPUT) -> tuple[Input, ...]:
    """The inputs in their order. `given` holds the roles that the user named."""
    roles = _data_roles(uses, given)
    main = next(value for value, role in roles.items() if role in DATA_ROLES)
    choices = {value: _other_roles(value, main, uses) for value in uses.inputs if value not in roles}
    known = roles | {value: possible[0] for value, possible in choices.items() if len(possible) == 1}
    placing = [value for value, role in known.items() if role in (Role.POSITIONS, Role.START)]
    for value in (each for each in placing if each in choices):
        may_bound = (place is PlacedBy.PAST or len(placing) > 1) and _may_bound_a_mask(value, uses)
        is_open = _is_one_number(value, main) and (place is PlacedBy.TEXT or may_bound)
        if is_open or _may_be_a_condition(value, main, uses, place):
            choices[value].append(Role.CONTEXT)
    if unclear := {value: possible for value, possible in choices.items() if len(possible) != 1}:
        raise Undecided(unclear)
    return tuple(Input(value, roles.get(value) or choices[value][0]) for value in uses.inputs)


def data_inputs(uses: Uses, given: Mapping[str, Role]) -> list[ir.Value]:
    """The token ids, and then the embeddings, as far as they are known before the tokens' axis is."""
    roles = _data_roles(uses, given)
    return [value for wanted in (Role.TOKENS, Role.EMBEDS) for value in uses.inputs if roles.get(value) is wanted]


def _data_roles(uses: Uses, given: Mapping[str, Role]) -> dict[ir.Value, Role]:
    roles = _checked(uses.inputs, given)
    roles |= {value: Role.UNUSED for value in uses.inputs if not uses.is_read(value)}

    def undecided() -> list[ir.Value]:
        return [value for value in uses.inputs if value not in roles]

    for value in undecided():
        if value.shape is None:
            raise UnfixableError(f"The input '{value.name}' has no declared shape. Export the model again.")
        if _is_attended(value, uses):
            roles[value] = Role.CONTEXT
    roles |= dict.fromkeys(_token_ids(undecided(), uses, has_some=Role.TOKENS in roles.values()), Role.TOKENS)
    if DATA_ROLES.isdisjoint(roles.values()):
        roles[_embeddings(undecided(), uses)] = Role.EMBEDS
    return roles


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


def _token_ids(values: Sequence[ir.Value], uses: Uses, *, has_some: bool) -> list[ir.Value]:
    """The input that picks rows of the embedding table, if there is one. Positions may pick rows of a table too."""
    whole = [value for value in values if _could_be_ids(value, uses)]
    has_other_data = has_some or any(_could_be_embeddings(value, uses) for value in values)
    by_vocabulary = [value for value in whole if width(uses.outputs[0]) in uses.table_rows(value)]
    by_table = [value for value in whole if uses.table_rows(value)]
    for candidates in (by_vocabulary, *(() if has_other_data else (by_table, whole))):
        if len(candidates) > 1 or has_some:
            candidates = [value for value in candidates if not uses.picks_slots(value)] or candidates * (not has_some)
        if len(candidates) > 1:
            raise Undecided(dict.fromkeys(candidates, (Role.TOKENS, Role.ROW_POSITIONS, Role.CONTEXT)))
        if candidates:
            return candidates
    return []


def _could_be_ids(value: ir.Value, uses: Uses) -> bool:
    """With a third axis, for codebooks, an input has the shape of rotary positions too."""
    if not fits(value, Role.TOKENS) or len(declared_shape(value)) == 2:
        return fits(value, Role.TOKENS)
    return bool(uses.table_rows(value)) and not uses.gives_angles(value) and not uses.picks_slots(value)


def _could_be_embeddings(value: ir.Value, uses: Uses) -> bool:
    if not fits(value, Role.EMBEDS) or declared_shape(value)[-1] == 1:
        return False
    return any(
        value in uses.sources(uses.keys_of(node)[1]) for node in uses.attentions
    ) and not uses.attentions_masked_by(value)


def _embeddings(values: Sequence[ir.Value], uses: Uses) -> ir.Value:
    candidates = [value for value in values if _could_be_embeddings(value, uses)]
    # Frames need reach no attention, and their last axis may hold a single one.
    frames = (value for value in values if fits(value, Role.EMBEDS) and len(declared_shape(value)) == 3)
    candidates = candidates or [value for value in frames if not uses.attentions_masked_by(value)]
    if len(candidates) == 1:
        return candidates[0]
    # Only a role that would be accepted is offered.
    able = {value: [role for role in (Role.TOKENS, Role.EMBEDS) if fits(value, role)] for value in candidates or values}
    choices = {value: [*roles, Role.CONTEXT] if len(able) > 1 else roles for value, roles in able.items() if roles}
    raise Undecided(choices) if choices else NoTokens()


def _other_roles(value: ir.Value, main: ir.Value, uses: Uses) -> list[Role]:
    """Each role that the input's use allows."""
    shape, count = declared_shape(value), declared_shape(main)[1]
    is_whole = value.dtype in INDEX_TYPES
    has_token_axis = bool(shape) and _may_equal(shape[-1], count)
    may_mask = len(shape) > 1 and shape[-1] != 1 and not (is_whole and has_token_axis and not _is_flag(value, uses))
    if may_mask and (masked := uses.attentions_masked_by(value)):
        return [_mask_role(value, masked[0], main, uses)]
    if is_whole and len(shape) < 2:
        return _whole_number_roles(value, Role.POSITIONS if has_token_axis else Role.START, main, uses)
    if is_whole and has_token_axis and len(shape) < 4:
        return _whole_number_roles(value, Role.ROW_POSITIONS if len(shape) == 2 else Role.ROTARY_POSITIONS, main, uses)
    if _could_be_embeddings(value, uses) and _may_equal(shape[1], count) and not uses.is_only_attended(value, main):
        return [Role.EMBEDS, Role.CONTEXT] if count == 1 else [Role.EMBEDS]
    if value.dtype in FLOATS or (is_whole and uses.tables(value)):
        return [Role.CONTEXT]
    return [role for role in FORMS if fits(value, role)]


def _whole_number_roles(value: ir.Value, position: Role, main: ir.Value, uses: Uses) -> list[Role]:
    """The roles of an input that has the shape of a `position`, as the number of an adapter or a speaker has too."""
    if uses.picks_slots(value) or uses.gives_angles(value):
        return [position]
    tables, slots = uses.tables(value), uses.slot_count(uses.attentions) or 0
    # A table of positions has a row for each slot.
    could_count = all(shape[0] >= slots for shape in tables)
    others = (each for each in uses.inputs if each.dtype in INDEX_TYPES and each not in (value, main))
    if could_count and not any(uses.picks_slots(each) and _places_tokens(each, slots, uses) for each in others):
        return [position]
    shape, roles = declared_shape(value), [position] if could_count else []
    is_single = not shape or shape[-1] == 1 or position is Role.START
    picks_matrices = bool(tables) and all(len(each) > 2 for each in tables)
    if _could_be_ids(value, uses) and not (is_single and picks_matrices):
        roles.append(Role.TOKENS)
    return [*roles, Role.CONTEXT] if is_single or not roles else roles


def _is_one_number(value: ir.Value, main: ir.Value) -> bool:
    """Whether an input of positions may hold just one number for all the tokens of a row."""
    (rows, count, *_), shape = declared_shape(main), declared_shape(value)
    return not shape or count == 1 or not _may_equal(shape[0], count) or shape[0] == rows


def _may_be_a_condition(value: ir.Value, main: ir.Value, uses: Uses, place: PlacedBy) -> bool:
    """Whether an input could be a speaker: it neither writes nor masks slots, and need not place the tokens."""
    picks = uses.picks_slots(value)
    if uses.steers_scatter(value) or (picks and uses.attentions_masked_by(value)):
        return False
    if place is PlacedBy.INPUT and not (picks or uses.gives_angles(value) or uses.tables(value)):
        return False
    if place is PlacedBy.PAST and not _is_read_as_position(value, main, uses):
        return True
    rows, count, *_ = declared_shape(main)
    if isinstance(rows, str) and rows != count and declared_shape(value) == [rows] and not picks:
        return True
    others = [each for each in uses.inputs if each.dtype in INDEX_TYPES and each not in (value, main)]
    if picks and place is PlacedBy.INPUT:  # its comparison may be the write, unless another input can be that
        return any(uses.picks_slots(each) and _places_tokens(each, 0, uses) for each in others)
    slots = uses.slot_count(uses.attentions) or 0
    return any(_places_tokens(each, slots, uses) for each in others) or _embeds_sizes(uses)


def _is_read_as_position(value: ir.Value, main: ir.Value, uses: Uses) -> bool:
    """Whether angles or a table show an input to be a position. One row of a table could as well be a speaker's."""
    if uses.gives_angles(value) or (uses.tables(value) and not _is_one_number(value, main)):
        return True
    indices = uses.indices_from(value)
    counts = indices & reached(uses.nodes, [node.outputs[0] for node in uses.nodes if kind(node) == "Range"])
    reads = (node for node in uses.nodes if kind(node) in (*GATHERS, "Slice") and _is_float_table(operand(node, 0)))
    rows = {"Slice": indices}  # from it on, one for each token
    if declared_shape(main)[1] != 1 and any(node.inputs[1] in rows.get(kind(node), counts) for node in reads):
        return True
    # Stored angles act on the scores alone.
    attentions = set(uses.attentions)
    outside = reached(uses.nodes, [value], lambda node: kind(node) not in ("Shape", "Size") and node not in attentions)
    return uses.outputs[0] not in outside


def _embeds_sizes(uses: Uses) -> bool:
    """Whether angles, or rows of a stored table of floats, follow from the inputs' shapes alone."""
    counted = {value for value in reached(uses.nodes, uses.inputs) if not uses.sources(value)}
    return any(
        not counted.isdisjoint(node.inputs)
        for node in uses.nodes
        if kind(node) in WAVES or (kind(node) in (*GATHERS, "Slice") and _is_float_table(operand(node, 0)))
    )


def _is_float_table(value: ir.Value) -> bool:
    return value.const_value is not None and value.dtype in FLOATS and len(dims(value)) > 1


def _may_bound_a_mask(value: ir.Value, uses: Uses) -> bool:
    """Whether an input could be a prefix's length: no write, angle or table reads it."""

    def passes(node: ir.Node) -> bool:
        return kind(node) not in ("Shape", "Size") and node not in attentions

    attentions = set(uses.attentions_masked_by(value))
    return not uses.tables(value) and reached(uses.nodes, [value], passes).isdisjoint(uses.outputs)


def _places_tokens(value: ir.Value, slots: int, uses: Uses) -> bool:
    """Whether an input already gives the tokens their position embedding."""
    return uses.gives_angles(value) or any(
        len(shape) > 1 and shape[0] >= slots != shape[-1] for shape in uses.tables(value)
    )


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


def text_roles(uses: Uses, given: Mapping[str, Role], place: PlacedBy) -> tuple[Input, ...]:
    """The inputs with their roles. Here a mask has the shape of the positions, and either may reach the scores."""
    decided = {}
    for value in (value for value in uses.inputs if fits(value, Role.SLOT_MASK)):
        if masked := uses.attentions_masked_by(value):
            keys, queries = map(uses.sources, uses.keys_of(masked[0]))
            if not (embedders := _embedders(value, uses)):
                decided[str(value.name)] = Role.SLOT_MASK if keys <= queries else Role.CONTEXT_MASK
            elif embedders.isdisjoint(TABLE_READS | GATHERS) and fits(value, Role.ROW_POSITIONS):
                decided[str(value.name)] = Role.ROW_POSITIONS
    return find_roles(uses, {**decided, **given}, place)


def _embedders(value: ir.Value, uses: Uses) -> set[str]:
    """The operators that turn the input's own numbers into angles or rows of a table. A mask's are summed first."""
    own, summed, found = {value}, set[ir.Value](), set[str]()
    for node in uses.nodes:
        read, name = data_operands(node), node.op_type
        if not summed.isdisjoint(read) or (name in ("CumSum", "ReduceSum") and not own.isdisjoint(read)):
            summed.update(node.outputs)
        elif not own.isdisjoint(read):
            if name in ("Sin", "Cos", "RotaryEmbedding") or (kind(node) in GATHERS | TABLE_READS and read[1] in own):
                found.add(kind(node))
            elif uses.sources(node.outputs[0]) == {value}:
                own.update(node.outputs)
    return found
