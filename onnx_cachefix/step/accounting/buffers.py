"""Account for each buffer that torch lists as changed. The list owes nothing to our search, so it is a witness."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnx_cachefix.graph.nodes import kind, operand, operands, size, stored_constants, upstream
from onnx_cachefix.graph.operators import ELEMENTWISE, PRODUCTS, SCATTERS, VIEWS
from onnx_cachefix.step.accounting import refusal
from onnx_cachefix.step.dependence import Dependence
from onnx_cachefix.step.function import Kind, State, Step
from onnx_cachefix.step.signature import Mutation, Signature
from onnx_cachefix.step.uses import Uses

# The operators that can make each kind of state's next value, where an optimiser has dropped or renamed that value.
COPYING = frozenset({"copy", "alias", "clone", "_to_copy", "view"})
WRITING = COPYING | {"index_put", "index_copy", "slice_scatter", "select_scatter", "scatter", "where", "cat"}
MAKING = {
    Kind.SLOTS: WRITING,
    Kind.POSITIONS: WRITING,
    Kind.HISTORY: COPYING | {"slice", "cat"},
    Kind.RECURRENT: COPYING,
}
SURVIVAL = (
    "If it is a history or a recurrent state, export one decoding step after a real one, with the state zeroed in "
    "place and with optimize=False, so that the graph still reads it"
)


def account_for_buffers(step: Step, signature: Signature, counters: Collection[str], assumed: Collection[str]) -> bool:
    """Refuse unless each changed buffer is a state of `step` or a counter. Returns whether the list is a witness.

    It is none if the user vouched for one of its buffers, or if the step has states that it does not list.
    """
    named = {str(value.name): value for node in step.nodes() for value in node.outputs}
    unmatched = [state for state in step.states if state.frozen is not None]
    dead = []
    for mutation in (
        each for each in signature.mutations if each.buffer not in counters and each.buffer not in assumed
    ):
        if mutation.value not in named:
            dead.append(mutation)
        elif states := _states_in(named[mutation.value], step):
            unmatched = [state for state in unmatched if state not in states]
        else:
            raise _unexplained(mutation)
    # These are matched by count, those with the fewest candidates first.
    is_complete = True
    for state in sorted(unmatched, key=lambda state: len(MAKING[state.kind])):
        candidates = [each for each in dead if each.operator in MAKING[state.kind]]
        if candidates:
            dead.remove(min(candidates, key=lambda each: each.operator in COPYING))
        is_complete &= bool(candidates)
    # Layers with equal rings come to share one buffer of positions.
    if step.states_of(Kind.POSITIONS):
        twins = [each for each in dead if each.operator in WRITING][: len(step.states_of(Kind.SLOTS)) // 2 - 1]
        dead = [each for each in dead if each not in twins]
    _account_for_counters(step, signature, dead, len(counters))
    _refuse_second_reads(step, signature, {*counters, *assumed})
    return is_complete and all(each.buffer not in assumed for each in signature.mutations)


def _account_for_counters(step: Step, signature: Signature, dead: Sequence[Mutation], driven: int) -> None:
    """A layer may keep a counter if it counts on from the first position, and does not write at the positions as given.

    A layer with state raises its counter. One that reads another's cache only has it set.
    """
    caches, dependence = step.states_of(Kind.SLOTS), Dependence.of(step)
    counting = sum(_counts_on(state, dependence) for state in caches)
    room = {"add": (counting + 1) // 2 - driven, "select": 0}
    if counting == len(caches):
        room["add"] += max(len(step.states_of(kind)) for kind in (Kind.HISTORY, Kind.RECURRENT))
        attentions = Uses([each.value for each in step.inputs], step.outputs).attentions
        room["select"] = len(attentions) - len(caches) // 2 if any(each.operator == "add" for each in dead) else 0
    for mutation in sorted(dead, key=lambda each: each.operator in room):
        room[mutation.operator] = room.get(mutation.operator, 0) - 1
        if room[mutation.operator] < 0:
            raise _unexplained(mutation)


def _counts_on(state: State, dependence: Dependence) -> bool:
    indices = [value for value in operands(state.write) if value in dependence.position]
    return any(
        kind(node) in ("Gather", "Slice") and node.inputs[0] in dependence.position for node in upstream(indices)
    )


def _refuse_second_reads(step: Step, signature: Signature, explained: Collection[str]) -> None:
    """Once the states have their memory, no constant that the data meets may still come from a changed buffer."""
    dependence = Dependence.of(step)
    changed = {each.buffer: each for each in signature.mutations if each.buffer not in explained}
    arithmetic = (
        node for node in step.nodes() if kind(node) in ELEMENTWISE | PRODUCTS and node.outputs[0] in dependence.token
    )
    read = [value for node in arithmetic for value in operands(node) if not dependence.varies(value)]
    for value in (value for value in stored_constants(read) if value.name not in explained and size(value) > 1):
        for name in sorted({str(value.name), *signature.folded_from.get(str(value.name), ())} & changed.keys()):
            raise _unexplained(changed[name])


def _unexplained(mutation: Mutation) -> Exception:
    problem = f"The module also changes the buffer '{mutation.buffer}' on each call, and the graph does not show how"
    return refusal(problem, f"{SURVIVAL}. If it does not matter, pass --assume-constant {mutation.buffer}")


def _states_in(value: ir.Value, step: Step) -> set[State]:
    """The states whose written buffer `value` is, or is put together from."""
    by_result = {state.written: state for state in step.states}
    found, pending, seen = set(), [value], set()
    while pending:
        value = pending.pop()
        if value in seen or (node := value.producer()) is None:
            continue
        seen.add(value)
        if value in by_result:
            found.add(by_result[value])
            # In one buffer for several writes, the earlier ones lie behind this one.
            pending += [] if by_result[value].frozen is not None else operands(node)[:1]
        elif kind(node) in SCATTERS or kind(node) in ("Concat", "Where"):
            pending += operands(node)
        elif kind(node) in VIEWS or kind(node) == "Cast":
            pending.append(operand(node, 0))
    return found
