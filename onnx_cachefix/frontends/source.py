"""What a front end is told, and what it makes."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnx_cachefix.errors import NoCacheError, UnfixableError, UsageError
from onnx_cachefix.frontends.witness import Witness
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.options import SourceOptions, VerifyOptions, choose
from onnx_cachefix.run.metadata import Metadata
from onnx_cachefix.step.function import Step, main_input
from onnx_cachefix.step.inputs import Role, TokenLayout
from onnx_cachefix.step.positions import PositionLimit
from onnx_cachefix.step.samples import vocabulary
from onnx_cachefix.step.uses import OutputRole


@dataclass(frozen=True)
class Hints:
    """What the user knows and the file does not show."""

    roles: Mapping[str, Role] = field(default_factory=dict)
    # The names of the outputs that were called the logits.
    logits: Sequence[str] = ()
    constants: Collection[str] = ()
    # Whether the user's own logits will test the result, so that an update may be guessed without a signature.
    has_reference: bool = False

    @classmethod
    def of(cls, options: SourceOptions) -> "Hints":
        given, constants = (
            [each] if isinstance(each, str) else each for each in (options.role, options.assume_constant)
        )
        if not isinstance(given, Mapping):
            given = _by_name(given)
        logits = [name for name, role in given.items() if role == OutputRole.LOGITS]
        roles = {name: choose(Role, role, "role") for name, role in given.items() if name not in logits}
        return cls(roles, logits, set(constants), isinstance(options, VerifyOptions) and options.reference is not None)


@dataclass(frozen=True, kw_only=True)
class Source:
    # The name of the front end.
    form: str
    model: Model
    # At the sizes that the export was made for, with its state recovered.
    step: Step
    witnesses: tuple[Witness, ...]
    # Whether torch's list of changed buffers is there, and the step accounts for all of it.
    is_accounted: bool = False
    # The names of the contexts that the export takes at any length, and the step for a long one.
    free_contexts: Sequence[str] = ()
    with_long_context: Step | None = None
    # The step for a few tokens and for many, if it was studied for one and takes more.
    with_more_tokens: Sequence[Step] = ()
    # Makes the step for a cache of any length, if the export sets none and `step` has one that only we chose.
    with_cache_length: Callable[[int], Step] | None = None
    # The length of a text past which the source does what the step does not.
    limit: PositionLimit | None = None
    # The inputs of positions that a caller may mean as a start: an export for one token cannot show it.
    possible_starts: frozenset[str] = frozenset()
    # The likely cause, if attention turns out not to work as it is.
    diagnosis: UnfixableError | None = None
    # The layers that torch lists and the graph lacks, which keep its list of changed buffers from being a witness.
    lost_layers: Sequence[str] = ()
    # What each of the step's buffers of slots holds in the file, unless all are blank.
    cache_contents: Sequence[Array] = ()
    # Why its witnesses run its expansion into plain operators, if they do not run the file's own.
    expanded_because: str | None = None
    warnings: tuple[str, ...] = ()
    # By name, each input and output of the model that does not begin with the rows and the tokens, as the step's do.
    layouts: Mapping[str, TokenLayout] = field(default_factory=dict)
    # What an earlier run of this tool did to the model, and found.
    inherited: Metadata = field(default_factory=Metadata)
    # For a file of ours that had no evidence: "assumed" or "none".
    inherited_doubt: str | None = None

    @property
    def vocabulary(self) -> int:
        return vocabulary(self.step, main_input(self.step.inputs))


def _by_name(assignments: Iterable[str]) -> dict[str, str]:
    """Return the role that each NAME=ROLE gives its name."""
    roles: dict[str, str] = {}
    for each in assignments:
        name, separator, role = each.rpartition("=")
        if not separator:
            raise UsageError(f"--role takes NAME=ROLE, not '{each}'.")
        if roles.setdefault(name, role) != role:
            raise UsageError(f"--role is given twice for '{name}'. Keep the one that you mean.")
    return roles


def no_cache(path: Path) -> NoCacheError:
    return NoCacheError(
        f"'{path}' has no frozen KV cache: nothing in it writes keys and values into a buffer by position. "
        "Nor does it have causal attention over the tokens of a call, to which a cache could be given."
    )
