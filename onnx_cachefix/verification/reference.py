"""The strongest witness: logits that the user's own model gave, in a file of numpy's."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, cycle
from pathlib import Path

import numpy as np

from onnx_cachefix import progress
from onnx_cachefix.errors import UsageError, VerificationError, brief
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import FLOAT, FLOATS, Array
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import WidenedEngine
from onnx_cachefix.run.ports import Padding
from onnx_cachefix.step.function import main_input
from onnx_cachefix.step.inputs import CONTEXT_ROLES, DATA_ROLES, SEQUENCE, Input, Role
from onnx_cachefix.step.stepper import scores_behind
from onnx_cachefix.verification.compare import as_fixed_context
from onnx_cachefix.verification.plan import SourceFacts
from onnx_cachefix.verification.tolerance import (
    EXACT,
    FEW_NUMBERS,
    NARROW_ARITHMETIC,
    Tolerance,
    pick_error,
    weight_type,
)

# Single tokens first, which is where frozen state shows, and then chunks.
SINGLE_CALLS, CHUNK_TOKENS = 4, 32


@dataclass(frozen=True)
class Reference:
    path: Path
    # `logits` [rows, n, first columns] from position 0, `tokens` or `embeds`, and other inputs by name.
    arrays: Mapping[str, Array]
    # The contexts that have an axis for the rows in the source.
    by_row: frozenset[str] = frozenset()

    @property
    def logits(self) -> Array:
        return self.arrays["logits"]

    def unsuitable(self, problem: str) -> UsageError:
        return UsageError(f"The reference '{self.path}' {problem}. See docs/verification.md for how to write one.")


def read_reference(path: Path) -> Reference:
    try:
        with np.load(path) as stored:
            reference = Reference(path, dict(stored))
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"Cannot read the reference '{path}': {brief(error)}. Write it with numpy.savez.") from error
    logits = reference.arrays.get("logits")
    is_suitable = logits is not None and logits.ndim >= 3 and logits.dtype.kind == "f"
    if logits is None or not is_suitable or logits.size < 2:
        raise reference.unsuitable("needs `logits`: floats of shape [rows, n, columns], for two tokens or more")
    if np.isnan(logits).any():
        raise reference.unsuitable("has NaN among its logits")
    return reference


def reference_tolerance(facts: SourceFacts, strictest: Tolerance) -> Tolerance:
    """A model with half-precision weights may well have given its logits in that precision."""
    tolerance = max(strictest, EXACT if weight_type(facts) == FLOAT else NARROW_ARITHMETIC, key=lambda each: each.limit)
    return EXACT if tolerance == EXACT else replace(tolerance, quantile=NARROW_ARITHMETIC.quantile)


def check_reference(reference: Reference, facts: SourceFacts, fixed: Bundle, tolerance: Tolerance) -> int:
    """Compare a file that agrees with its source with the reference. Returns how many positions that has."""
    reference = _in_usual_layouts(reference, fixed)
    try:
        errors = list(_errors(reference, facts, fixed, tolerance))
    except EvaluationError as problem:
        raise reference.unsuitable(f"has inputs on which the model does not run: {problem}") from problem
    if not errors or max(position for _, position in errors) < facts.step.count:
        raise reference.unsuitable(f"ends within the first call of {facts.step.count} tokens, where no state shows")
    error, _ = tolerance.decisive(errors)
    if error > tolerance.limit:
        position = min(position for error, position in errors if error > tolerance.limit)
        raise VerificationError(
            f"The fixed file is off by {error:.2g} standard deviations from '{reference.path}', "
            f"first at position {position} (the limit is {tolerance.limit:.2g}). "
            f"{_whose_fault(facts, position)} Do not use the fixed file."
        )
    return 1 + max(position for _, position in errors)


def _in_usual_layouts(reference: Reference, fixed: Bundle) -> Reference:
    """Return the reference with the rows and the tokens first, and with one row of logits for each token."""
    arrays = dict(reference.arrays)
    named = {each.name: each.value for each in fixed.with_roles(DATA_ROLES | CONTEXT_ROLES)}
    named |= {"logits": fixed.results[0], str(main_input(fixed.inputs).role): fixed.tokens}
    for key, value in named.items():
        if key in arrays and arrays[key].ndim == len(declared_shape(value)):
            arrays[key] = fixed.layout_of(value).array_in_step(arrays[key])
    logits = arrays["logits"] = arrays["logits"].reshape(*arrays["logits"].shape[:2], -1)
    # One column of a vocabulary has no spread to measure by.
    if logits.shape[1] < 2 or (logits.shape[2] < 2 and fixed.takes_tokens):
        raise reference.unsuitable("needs `logits` of shape [rows, n, columns], for two tokens or more")
    return replace(reference, arrays=arrays)


def _whose_fault(facts: SourceFacts, position: int) -> str:
    if facts.length is not None and position >= facts.length:
        return (
            "That is past the exported cache, so the export does not show what the model does there: "
            f"export it with a longer cache, or pass --cache-length {facts.length}."
        )
    return (
        "It equals the export there, so the export is at fault, unless the reference is of another model: it has lost "
        "a part of the model, such as a bias, a soft cap, or state in a plain attribute. Check that the reference is "
        "from the exported model in eval mode, and export again with optimize=False or another version of torch."
    )


def _errors(
    reference: Reference, facts: SourceFacts, fixed: Bundle, tolerance: Tolerance
) -> Iterator[tuple[float, int]]:
    logits, scores = reference.logits, scores_behind(fixed.results).get(0)
    for rows, slots, (output,) in replay(reference, facts, replace(fixed, results=(scores or fixed.results[0],))):
        is_pick = output.dtype.kind != "f"
        output = output.reshape(len(rows), -1, 1 if is_pick else math.prod(output.shape[min(2, output.ndim - 1) :]))
        if not is_pick and output.shape[-1] < logits.shape[-1]:
            raise reference.unsuitable(
                f"has {logits.shape[-1]} columns of logits, and the model has {output.shape[-1]}"
            )
        for row, column in np.ndindex(output.shape[:2]):
            position = int(slots[column - output.shape[1]])
            found, wanted = output[row, column, : logits.shape[-1]], logits[rows[row], position].astype(np.float32)
            among = logits if logits.shape[-1] < FEW_NUMBERS and not fixed.takes_text else None
            yield pick_error(int(found[0]), wanted) if is_pick else tolerance.error(found, wanted, among), position


def replay(reference: Reference, facts: SourceFacts, fixed: Bundle) -> Iterator[tuple[Array, Array, list[Array]]]:
    """Run the file on the reference's inputs, and yield each call's rows, slots and results."""
    count, length = reference.logits.shape[:2]
    length = min(filter(None, (length, fixed.cache_length, facts.max_positions)))
    engine, batch = WidenedEngine(fixed), fixed.batch_size or count
    for first in range(0, count, batch):
        rows = np.arange(first, first + batch) % count
        # A runtime has its own names for a context, and the reference has the source's.
        taken = (facts.step if fixed.padding is Padding.NONE else fixed).with_roles(CONTEXT_ROLES)
        context = as_fixed_context(dict(_context(reference, taken, rows)), facts.step, fixed)
        conversation = Conversation(fixed, engine, batch, length, context=context)
        for slots in _calls(fixed, length):
            progress.advance("Running the reference", (first + batch * slots[0] / length) / max(count, batch))
            given = dict(_by_token(reference, fixed, rows, slots))
            yield rows, slots, conversation.feed(given[str(fixed.tokens.name)], np.tile(slots, (batch, 1)), given=given)


def _calls(fixed: Bundle, length: int) -> Iterator[Array]:
    sizes = (
        cycle([fixed.sequence_length]) if fixed.sequence_length else chain([1] * SINGLE_CALLS, cycle([CHUNK_TOKENS]))
    )
    # A last token's logits show too little of a chunk.
    has_all_logits = len(shape := fixed.usual_shape(fixed.results[0])) >= 3 and shape[1] != 1
    if not fixed.sequence_length and not (has_all_logits and fixed.takes_batched_chunks):
        sizes = cycle([1])
    start = 0
    for size in sizes:
        # A call across the switch would give its first tokens other angles than they get alone.
        end = switch if (switch := fixed.metadata.switch_length or 0) > start else length
        size = size if fixed.sequence_length else min(size, end - start, length - start)
        if not size or start + size > length:
            return
        yield np.arange(start, start + size)
        start += size


def _context(reference: Reference, inputs: list[Input], rows: Array) -> Iterator[tuple[str, Array]]:
    for each in inputs:
        array = reference.arrays.get(each.name)
        if each.name not in reference.by_row:
            if array is None or array.ndim != each.rank:
                raise reference.unsuitable(f"needs '{each.name}', in the shape {each.shape}")
            yield each.name, array
        elif array is None or array.ndim != each.rank or len(array) not in (1, len(reference.logits)):
            raise reference.unsuitable(f"needs '{each.name}', with a row for each row of the logits, or one for all")
        else:
            yield each.name, array[rows % len(array)]


def _by_token(reference: Reference, fixed: Bundle, rows: Array, slots: Array) -> Iterator[tuple[str, Array]]:
    """The inputs that the reference has for each token. Positions that it lacks are the slots."""
    main, arrays = main_input(fixed.inputs), reference.arrays
    for each in fixed.with_roles({*DATA_ROLES, Role.ROW_POSITIONS, Role.ROTARY_POSITIONS}):
        key = str(each.role) if each is main and each.role in arrays else each.name
        if each is fixed.slots or (each.role not in DATA_ROLES and key not in arrays):
            continue
        array, axis = arrays.get(key), (each.axis(SEQUENCE) or 1) - 1
        is_suitable = (
            array is not None and array.ndim == each.rank and (array.dtype.kind == "f") == (each.value.dtype in FLOATS)
        )
        if array is None or not is_suitable or array.shape[axis : axis + 2] != reference.logits.shape[:2]:
            raise reference.unsuitable(
                f"needs `{each.role if each is main else each.name}`, with the rows and the tokens of the logits"
            )
        yield each.name, array.take(rows, axis).take(slots, axis + 1)
