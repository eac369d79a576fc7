"""Decide what shows that all of a model's state was found, and refuse where nothing does."""

from collections.abc import Collection

from onnx_cachefix.errors import CacheFixError, CannotVerifyError, UnfixableError
from onnx_cachefix.frontends.source import Source
from onnx_cachefix.frontends.witness import EVIDENCE, SIGNATURE
from onnx_cachefix.options import Options, VerifyOptions
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.metadata import ASSUMED, FIRST_WITH_EVIDENCE, NO_EVIDENCE

WAYS_ON = (
    "Save the model's own logits with numpy.savez(FILE, tokens=..., logits=...), and pass --reference FILE. Or pass "
    "--assume-complete, if you know that the model remembers nothing but what `onnx-cachefix inspect` finds."
)


def is_fed_singly(fixed: Bundle) -> bool:
    return fixed.sequence_length in (None, 1)


def require_witness(source: Source, fixed: Bundle, options: VerifyOptions) -> None:
    """Refuse, before anything is run, a source that no check could give evidence for."""
    if not _has_witness(source, fixed) and options.reference is None:
        strongest_evidence((), source, fixed, options)


def witness_warnings(source: Source, fixed: Bundle) -> list[str]:
    """Return what `inspect` says of a source that `require_witness` would refuse."""
    warning = "nothing shows that all of the model's state was found, so fixing needs --reference or --assume-complete"
    return [] if _has_witness(source, fixed) else [warning]


def strongest_evidence(heard: Collection[str | None], source: Source, fixed: Bundle, options: VerifyOptions) -> str:
    """Return the strongest evidence that was `heard`, or what stands in for it. Raises if nothing does.

    Agreeing with a file that we wrote shows no more than was shown for that file.
    """
    shown = {*heard, SIGNATURE if source.is_accounted else None}
    found = source.inherited_doubt or next((each for each in EVIDENCE if each in shown), NO_EVIDENCE)
    if found != NO_EVIDENCE:
        return found
    if options.assume_complete or fixed.metadata.evidence == ASSUMED:
        return ASSUMED
    # A file that exists already on a reference, or by an earlier release's rules, is not taken back.
    was_accepted = fixed.metadata.evidence is not None or fixed.metadata.format_version < FIRST_WITH_EVIDENCE
    if source.inherited_doubt or was_accepted:
        return NO_EVIDENCE
    raise _refusal(source, options)


def unchecked_evidence(source: Source, options: Options) -> str | None:
    """Return what a file that is written without verification records."""
    return ASSUMED if options.assume_complete or source.inherited_doubt == ASSUMED else None


def _has_witness(source: Source, fixed: Bundle) -> bool:
    return source.is_accounted or any(each.may_vouch(is_fed_singly(fixed)) for each in source.witnesses)


def _refusal(source: Source, options: VerifyOptions) -> CacheFixError:
    outcome = "nothing was written" if isinstance(options, Options) else "the fixed file is not verified"
    if source.lost_layers:
        return UnfixableError(
            f"The model has a layer '{source.lost_layers[0]}' that the export never runs, as happens to one that works "
            f"on state in a plain attribute. A fixed file could run and be wrong, so {outcome}. {WAYS_ON}"
        )
    return CannotVerifyError(
        f"Nothing shows that all of the model's state was found: '{source.model.path}' has no complete list of the "
        f"buffers that the model changes. A fixed file could run and be wrong, so {outcome}. {WAYS_ON}"
    )
