"""The strongest witness: logits that the user's own model gave, in a file of numpy's."""

import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, cycle
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.errors import UsageError, VerificationError, brief
from onnx_cachefix.graph.nodes import declared_shape
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.tensors import FLOATS, Array
from onnx_cachefix.run.conversation import Conversation
from onnx_cachefix.run.engines import WidenedEngine
from onnx_cachefix.run.interface import Interface
from onnx_cachefix.step.function import main_input, slot_input
from onnx_cachefix.step.inputs import CONTEXT_ROLES, DATA_ROLES, SEQUENCE, Input, Role
from onnx_cachefix.verification.outputs import scores_behind
from onnx_cachefix.verification.subject import Subject
from onnx_cachefix.verification.tolerance import EXACT, NARROW_ARITHMETIC, Tolerance, pick_error, weight_type

# Single tokens first, which is where frozen state shows, and then chunks.
SINGLE_CALLS, CHUNK_TOKENS = 4, 32


@dataclass(frozen=True)
class Reference:
    path: Path
    # `logits` [rows, n, first columns] from position 0, `tokens` or `embeds`, and other inputs by name.
    arrays: Mapping[str, Array]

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
    if (
        logits is None
        or logits.ndim != 3
        or logits.dtype.kind != "f"
        or min(logits.shape) < 1
        or min(logits.shape[1:]) < 2
    ):
        raise reference.unsuitable("needs `logits`: floats of shape [rows, n, columns], for two tokens or more")
    if np.isnan(logits).any():
        raise reference.unsuitable("has NaN among its logits")
    return reference


def check_reference(reference: Reference, subject: Subject, fixed: Interface, strictest: Tolerance) -> int:
    """Compare a file that agrees with its source with the reference. Returns how many positions that has."""
    # A model with half-precision weights may well have given its logits in that precision.
    tolerance = strictest if weight_type(subject) == ir.DataType.FLOAT else replace(NARROW_ARITHMETIC, quantile=1.0)
    tolerance = max(tolerance, strictest, key=lambda each: each.limit)
    if tolerance is not EXACT:
        tolerance = replace(tolerance, quantile=NARROW_ARITHMETIC.quantile)
    try:
        errors = list(_errors(reference, subject, fixed, tolerance))
    except EvaluationError as problem:
        raise reference.unsuitable(f"has inputs on which the model does not run: {problem}") from problem
    if not errors or max(position for _, position in errors) < subject.step.count:
        raise reference.unsuitable(f"ends within the first call of {subject.step.count} tokens, where no state shows")
    error, _ = tolerance.decisive(errors)
    if error > tolerance.limit:
        position = min(position for error, position in errors if error > tolerance.limit)
        raise VerificationError(
            f"The fixed file is off by {error:.2g} standard deviations from '{reference.path}', "
            f"first at position {position} (the limit is {tolerance.limit:.2g}). "
            f"{_whose_fault(subject, position)} Do not use the fixed file."
        )
    return 1 + max(position for _, position in errors)


def _whose_fault(subject: Subject, position: int) -> str:
    if subject.length is not None and position >= subject.length:
        return (
            "That is past the exported cache, so the export does not show what the model does there: "
            f"export it with a longer cache, or pass --cache-length {subject.length}."
        )
    return (
        "It equals the export there, so the export is at fault, unless the reference is of another model: it has lost "
        "a part of the model, such as a bias, a soft cap, or state in a plain attribute."
    )


def _errors(
    reference: Reference, subject: Subject, fixed: Interface, tolerance: Tolerance
) -> Iterator[tuple[float, int]]:
    count, logits = len(reference.logits), reference.logits
    scores = scores_behind(fixed.results).get(0)
    fixed = replace(fixed, results=(scores or fixed.results[0],))
    length = min(filter(None, (logits.shape[1], fixed.cache_length, subject.max_positions)))
    engine, batch = WidenedEngine(fixed), fixed.batch_size or count
    for first in range(0, count, batch):
        rows = np.arange(first, first + batch) % count
        context = {each.name: array[rows] if array.ndim else array for each, array in _context(reference, fixed)}
        conversation = Conversation(fixed, engine, batch, length, context=context)
        for slots in _calls(fixed, length):
            progress.advance("Comparing with the reference", (first + batch * slots[0] / length) / max(count, batch))
            given = dict(_by_token(reference, fixed, rows, slots))
            (output,) = conversation.feed(given[str(fixed.tokens.name)], np.tile(slots, (batch, 1)), given=given)
            is_pick = output.dtype.kind != "f"
            output = output.reshape(batch, -1, 1 if is_pick else output.shape[-1])
            if not is_pick and output.shape[-1] < logits.shape[-1]:
                raise reference.unsuitable(
                    f"has {logits.shape[-1]} columns of logits, and the model has {output.shape[-1]}"
                )
            for row, column in np.ndindex(output.shape[:2]):
                position = int(slots[column - output.shape[1]])
                found, wanted = output[row, column, : logits.shape[-1]], logits[rows[row], position].astype(np.float32)
                yield pick_error(int(found[0]), wanted) if is_pick else tolerance.error(found, wanted), position


def _calls(fixed: Interface, length: int) -> Iterator[Array]:
    sizes = (
        cycle([fixed.sequence_length]) if fixed.sequence_length else chain([1] * SINGLE_CALLS, cycle([CHUNK_TOKENS]))
    )
    # onnxruntime-genai's interface takes no chunk after a past in a batch, and a last token's logits show too little.
    has_all_logits = len(fixed.results[0].shape or ()) == 3 and declared_shape(fixed.results[0])[1] != 1
    if not fixed.sequence_length and (not has_all_logits or (fixed.mask is not None and not fixed.grows)):
        sizes = cycle([1])
    start = 0
    for size in sizes:
        size = size if fixed.sequence_length else min(size, length - start)
        if not size or start + size > length:
            return
        yield np.arange(start, start + size)
        start += size


def _context(reference: Reference, fixed: Interface) -> Iterator[tuple[Input, Array]]:
    for each in fixed.with_roles(CONTEXT_ROLES):
        array = reference.arrays.get(each.name)
        if array is None or array.ndim != each.rank or (array.ndim and len(array) != len(reference.logits)):
            raise reference.unsuitable(f"needs '{each.name}', with a row for each row of the logits")
        yield each, array


def _by_token(reference: Reference, fixed: Interface, rows: Array, slots: Array) -> Iterator[tuple[str, Array]]:
    """The inputs that the reference has for each token. Positions that it lacks are the slots."""
    main, arrays = main_input(fixed.inputs), reference.arrays
    for each in fixed.with_roles({*DATA_ROLES, Role.ROW_POSITIONS, Role.ROTARY_POSITIONS}):
        key = str(each.role) if each is main and each.role in arrays else each.name
        if each is slot_input(fixed.inputs) or (each.role not in DATA_ROLES and key not in arrays):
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
