"""What the source would compute if it remembered: the file itself, with only its state made feedable."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_cachefix import progress
from onnx_cachefix.errors import CannotVerifyError, VerificationError
from onnx_cachefix.files.read import Model, read
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.region import EvaluationError, Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.mixers.attention.state import by_name, make_feedable
from onnx_cachefix.step.source import roles
from onnx_cachefix.verification.plan import Script
from onnx_cachefix.verification.subject import Subject

TOKEN_PERIOD = 4093
NUDGE = 1.001
# (output, row, position)
Place = tuple[int, int, int]
# Edits the source as it was read, to hold the weights that the fixed file has rounded.
Rounding = Callable[[Model], None]


@dataclass(frozen=True)
class Reference:
    token_table: Array
    # The token ids that the table leaves out.
    avoided: Sequence[int]
    expected: dict[Place, Array]
    # The untouched source's outputs for later calls, which it gets wrong.
    frozen: dict[Place, Array]
    # Where activations are quantised: the oracle again, with its caches nudged just enough to flip some levels.
    nudged: dict[Place, Array]

    def tokens(self, rows: Array, positions: Array) -> Array:
        picked: Array = self.token_table[rows, positions % TOKEN_PERIOD]
        return picked


def by_token(
    outputs: Sequence[Array | None], rows: Array, positions: Array, is_token: Array
) -> Iterator[tuple[Place, Array]]:
    """Each token's part of each float output. An output without a token axis belongs to each row's last token."""
    for index, output in enumerate(outputs):
        if output is None or output.dtype.kind in "iub" or output.shape[:1] != rows.shape[:1]:
            continue
        has_tokens = output.shape[:2] == rows.shape and output.ndim > 2
        for row in range(len(rows)):
            columns = np.flatnonzero(is_token[row])
            for column in columns if has_tokens else columns[-1:]:
                part = output[row, column] if has_tokens else output[row]
                yield (index, int(rows[row, column]), int(positions[row, column])), part.astype(np.float32).ravel()


def consult(subject: Subject, script: Script, rounding: Rounding, *, may_avoid: bool) -> Reference:
    """With `may_avoid`, tokens that give NaN are left out. Padding does, once an optimiser drops a tiny epsilon."""
    reference = _draw_and_step(subject, script, rounding, [])
    suspects = _first_nan_tokens(reference, subject.tokens)
    if suspects and may_avoid and 2 * len(suspects) < subject.vocabulary:
        reference = _draw_and_step(subject, script, rounding, suspects)
        suspects = _first_nan_tokens(reference, subject.tokens)
    if suspects:
        raise CannotVerifyError(
            f"The source itself gives NaN, as in a call with the token id {suspects[0]}, so nothing can be compared "
            "with it. Export it again, or pass --no-verify."
        )
    return reference


def _draw_and_step(subject: Subject, script: Script, rounding: Rounding, avoided: Sequence[int]) -> Reference:
    allowed = np.setdiff1d(np.arange(subject.vocabulary), avoided) if avoided else subject.vocabulary
    reference = Reference(np.random.default_rng(0).choice(allowed, (script.rows, TOKEN_PERIOD)), avoided, {}, {}, {})
    try:
        _step_source(subject, script, rounding, reference)
    except (EvaluationError, KeyError) as error:
        raise CannotVerifyError(
            f"The source does not run in onnxruntime here: {error}. Export it again, or pass --no-verify."
        ) from error
    return reference


def _first_nan_tokens(reference: Reference, count: int) -> list[int]:
    """The tokens of each row's first call that gives NaN. The cache passes it on to all later ones."""
    starts: dict[int, int] = {}
    for (_, row, position), output in reference.expected.items():
        if np.isnan(output).any():
            starts.setdefault(row, position)
    calls = (reference.tokens(np.array(row), start + np.arange(count)) for row, start in starts.items())
    return sorted({int(token) for call in calls for token in call})


def _step_source(subject: Subject, script: Script, rounding: Rounding, reference: Reference) -> None:
    model = read(subject.path)
    rounding(model)
    inputs, count = roles(model), subject.tokens
    own = len(model.outputs)

    def run(region: Region, first_row: int, start: int, *states: Array) -> tuple[dict[Place, Array], list[Array]]:
        rows, positions = np.broadcast_arrays(first_row + np.arange(subject.rows)[:, None], start + np.arange(count))
        shape = subject.position_shape
        position = np.broadcast_to(positions[0, : (shape or (1,))[-1]], shape or (1,)).reshape(shape)
        outputs = region(reference.tokens(rows, positions), position, *states)
        return dict(by_token(outputs[:own], rows, positions, positions >= 0)), outputs[own:]

    untouched = Region(inputs, model.outputs, model.opsets, whole_model=True)
    first, _ = run(untouched, 0, 0)
    for start in script.frozen_starts:
        reference.frozen.update(run(untouched, 0, start)[0])
    untouched.release()

    named = by_name(upstream(model.outputs))
    pasts, presents = zip(*(make_feedable(state, named) for state in subject.states), strict=True)
    oracle = Region([*inputs, *pasts], [*model.outputs, *presents], model.opsets, whole_model=True)
    for first_row in range(0, script.rows, subject.rows):
        states = [state.blank() for state in subject.states]
        starts = [start for part in (script.dense, *(() if first_row else script.jumps)) for start in part[::count]]
        for done, start in enumerate(starts):
            progress.advance("Stepping the source", (first_row + subject.rows * done / len(starts)) / script.rows)
            found, states = run(oracle, first_row, start, *states)
            reference.expected.update(found)
    states = [state.blank() for state in subject.states]
    for start in script.dense[::count] if subject.quantised_by else ():
        found, states = run(oracle, 0, start, *states)
        states = [state * NUDGE if state.dtype.kind == "f" else state for state in states]
        reference.nudged.update(found)
    oracle.release()

    if not all(np.allclose(reference.expected[at], logits, 1e-4, 1e-4, equal_nan=True) for at, logits in first.items()):
        raise VerificationError(
            "With empty caches the source does not give its own first step: its frozen caches hold data that it needs. "
            "Export it again with empty caches."
        )
