"""Account for the buffers and parameters that torch lists. The list owes nothing to our search, so it is a witness."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from onnx_cachefix.errors import EXPORT_AGAIN, refusal
from onnx_cachefix.frontends.frozen.cells import later_layers
from onnx_cachefix.frontends.frozen.constants import token_arithmetic
from onnx_cachefix.frontends.frozen.signature import Mutation, Signature
from onnx_cachefix.graph.nodes import kind, made_by, operands, read_by, upstream
from onnx_cachefix.graph.paths import readers, stored_constants
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import dims, is_static, size
from onnx_cachefix.operators.table import passed_on
from onnx_cachefix.step.function import Dependence, Kind, State, Step, main_input
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.moves import only_selects
from onnx_cachefix.step.samples import vocabulary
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
# With torch's names for the final states of an LSTM, a GRU or an RNN.
MAKING_CELLS = COPYING | {"getitem", "detach"}
SURVIVAL = (
    "If it is a history or a recurrent state, export one decoding step after a real one, with the state zeroed in "
    "place and with optimize=False, so that the graph still reads it"
)
# For a buffer that the graph reads already.
KEPT_WHOLE = f"{EXPORT_AGAIN}. For an nn.RNN, dynamo=False is enough, and an nn.LSTMCell can become an nn.LSTM"


def account_for_buffers(step: Step, signature: Signature, counters: Collection[str], assumed: Collection[str]) -> bool:
    """Refuse unless each changed buffer is a state of `step` or a counter. Returns whether the list is a witness.

    It is none if the user vouched for one of its buffers, or if the step has states that it does not list.
    """
    named = {str(value.name): value for value in made_by(step.nodes())}
    unmatched = [state for state in step.states if state.frozen is not None]
    dependence, dead = Dependence.of(step), []
    unexplained = [each for each in signature.mutations if each.buffer not in counters and each.buffer not in assumed]
    for mutation in unexplained:
        if mutation.value not in named:
            dead.append(mutation)
        elif states := states_in(named[mutation.value], step, dependence):
            unmatched = [state for state in unmatched if state not in states]
        else:
            raise _unexplained(mutation, step)
    # These are matched by count, those with the fewest candidates first.
    is_complete, stacked = True, later_layers(step)
    for state in sorted((state for state in unmatched if state not in stacked), key=lambda each: len(_making(each))):
        candidates = [each for each in dead if each.operator in _making(state)]
        if candidates:
            dead.remove(min(candidates, key=lambda each: each.operator in COPYING))
        is_complete &= bool(candidates)
    # Later layers may have buffers of their own, but the count cannot tell those from others that were lost.
    if own := [each for each in dead if each.operator in MAKING_CELLS][: len(stacked)]:
        dead, is_complete = [each for each in dead if each not in own], False
    # Layers with equal rings come to share one buffer of positions.
    if step.states_of(Kind.POSITIONS):
        twins = [each for each in dead if each.operator in WRITING][: len(step.states_of(Kind.SLOTS)) // 2 - 1]
        dead = [each for each in dead if each not in twins]
    _account_for_counters(step, dependence, dead, len(counters))
    _refuse_second_reads(step, dependence, signature, {*counters, *assumed})
    return is_complete and signature.changed.isdisjoint(assumed)


def _making(state: State) -> frozenset[str]:
    return MAKING_CELLS if state.is_cell else MAKING[state.kind]


def _account_for_counters(step: Step, dependence: Dependence, dead: Sequence[Mutation], driven: int) -> None:
    """A layer may keep a counter if it counts on from the first position, and does not write at the positions as given.

    A layer with state raises its counter. One that reads another's cache only has it set.
    """
    caches = step.states_of(Kind.SLOTS)
    counting = sum(_counts_on(state, dependence) for state in caches)
    room = {"add": (counting + 1) // 2 - driven, "select": 0}
    if counting == len(caches):
        kinds = [state.kind for state in step.states if not state.is_cell]
        room["add"] += max(map(kinds.count, (Kind.HISTORY, Kind.RECURRENT)))
        attentions = Uses.of(step).attentions
        room["select"] = len(attentions) - len(caches) // 2 if any(each.operator == "add" for each in dead) else 0
    for mutation in sorted(dead, key=lambda each: each.operator in room):
        room[mutation.operator] = room.get(mutation.operator, 0) - 1
        if room[mutation.operator] < 0:
            raise _unexplained(mutation, step)


def _counts_on(state: State, dependence: Dependence) -> bool:
    indices = [value for value in operands(state.write) if value in dependence.position]
    return any(
        kind(node) in ("Gather", "Slice") and node.inputs[0] in dependence.position for node in upstream(indices)
    )


def _refuse_second_reads(step: Step, dependence: Dependence, signature: Signature, explained: Collection[str]) -> None:
    """Once the states have their memory, no constant that the data meets may still come from a changed buffer."""
    changed = {each.buffer: each for each in signature.mutations if each.buffer not in explained}
    read = [value for value in read_by(token_arithmetic(step.nodes(), dependence)) if not dependence.varies(value)]
    for value in (value for value in stored_constants(read) if value.name not in explained and size(value) > 1):
        for name in sorted(signature.origins(value.name) & changed.keys()):
            raise _unexplained(changed[name], step)


def _unexplained(mutation: Mutation, step: Step) -> Exception:
    problem = f"The module also changes the buffer '{mutation.buffer}' on each call, and the graph does not show how"
    is_read = any(value.name == mutation.buffer for value in stored_constants(step.outputs))
    return refusal(
        problem,
        f"{KEPT_WHOLE if is_read else SURVIVAL}. If it does not matter, pass --assume-constant {mutation.buffer}",
    )


def states_in(value: ir.Value, step: Step, dependence: Dependence) -> set[State]:
    """The states whose written buffer `value` is, or is put together from. Empty if it is changed on the way."""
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
            if by_result[value].frozen is None:
                pending += [each for each in operands(node) if _merges(each, by_result[value])]
        elif only_selects(node) and dependence.position.isdisjoint(operands(node)):
            pending += passed_on(node)
        elif dependence.varies(value):
            return set()
    return found


def _merges(value: ir.Value, state: State) -> bool:
    """Whether `value` is the shared buffer with the state's own past in it."""
    node = value.producer()
    return node is not None and state.past in node.inputs


def lost_layers(model: Model, step: Step, signature: Signature) -> list[str]:
    """Return the layers that have left the graph from a module that runs, where nothing could stand for them.

    torch lists no shapes, so this counts. A tied or merged parameter leaves a constant with one more reader.
    """
    if not _is_whole_model(step):
        return []
    reading, uses, unnamed = readers(upstream(model.outputs)), Counter[str](), 0
    for value in stored_constants(model.outputs):
        origins = signature.origins(value.name)
        uses.update(dict.fromkeys(origins & signature.parameters, len(reading[value])))
        is_traced = len(origins) > 1 or not origins.isdisjoint(signature.parameters | signature.others)
        unnamed += not is_traced and value.dtype in FLOATS and size(value) > 1
    # An older optimiser leaves no notes of what it folds.
    if unnamed and not signature.folded_from:
        return []
    running = {module for name in uses for module in _modules(name)}
    lost = sorted(name for name in signature.parameters if _parent(name) not in running)
    # With a whole part missing, such as a vision tower, the export is of one part, and spare layers are no surprise.
    if any(_parent(_parent(name)) not in running for name in lost):
        return []
    # A layer that runs under another number is optional, as the key projections are where layers share a cache.
    optional = set(map(_unnumbered, running))
    lost = [name for name in lost if _unnumbered(_parent(name)) not in optional]
    stand_ins = unnamed + uses.total() - len(uses)
    return list(dict.fromkeys(map(_parent, lost))) if len(lost) > stand_ins else []


def _is_whole_model(step: Step) -> bool:
    """Whether it goes from token ids to their logits. If not, it may well leave out the embedding or the head."""
    main, logits = main_input(step.inputs), step.outputs[0]
    return main.role is Role.TOKENS and is_static(logits) and dims(logits)[-1:] == (vocabulary(step, main),)


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _modules(name: str) -> Iterator[str]:
    while name:
        yield (name := _parent(name))
