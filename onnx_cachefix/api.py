"""The pipeline: read, understand, emit, write, verify, put in place."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.analysis import Analysis, analyse
from onnx_cachefix.errors import CannotVerifyError, UnfixableError, UsageError, VerificationError
from onnx_cachefix.files.read import Model, read
from onnx_cachefix.files.staging import refuse_overwriting, staged
from onnx_cachefix.files.write import plan_data_files, write
from onnx_cachefix.graph.nodes import Unknown
from onnx_cachefix.graph.ort import ort
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.metadata import marks_fixed_file
from onnx_cachefix.options import Options, Precision, Quantization, Target, choose
from onnx_cachefix.report.build import make_report
from onnx_cachefix.report.schema import Report
from onnx_cachefix.run.backends import HOST
from onnx_cachefix.run.choice import Choice, blame_machine, check_request, choose_backend
from onnx_cachefix.run.interface import Interface, NotFixed, context_file, interface_of, model_in, open_fixed
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.source import Hints, recover_step
from onnx_cachefix.targets import folder
from onnx_cachefix.targets.emit import emit
from onnx_cachefix.targets.hints import declare_noted_shapes
from onnx_cachefix.targets.model import Fixed
from onnx_cachefix.targets.stored import store_weights
from onnx_cachefix.verification import verdict
from onnx_cachefix.verification.reference import Reference, read_reference
from onnx_cachefix.verification.subject import subject_of
from onnx_cachefix.weights.calibrate import calibrate

PathLike = str | os.PathLike[str]
Names = str | Sequence[str]
# Roles by the inputs' names, or written as on the command line: NAME=ROLE.
Roles = Mapping[str, str] | Names


def fix(
    source: PathLike,
    output: PathLike,
    *,
    verify: bool = True,
    provider: str = "auto",
    device: int | None = None,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    cache_length: int | None = None,
    strict: bool = False,
    target: str = "onnx",
    config: PathLike | None = None,
    last_token_logits: bool = False,
    per_row_positions: bool = False,
    dtype: str | None = None,
    quantize: str | None = None,
    tie_weights: bool = False,
    window_caches: bool = False,
    split_context: bool = False,
    role: Roles = (),
    assume_constant: Names = (),
    reference: PathLike | None = None,
) -> Report:
    """Repair the export `source` and write it to `output`. The arguments are the command's flags.

    Raises a subclass of `CacheFixError`, and then `output` is as it was.
    """
    options = Options(
        target=choose(Target, target, "target"),
        batch_size=batch_size,
        sequence_length=sequence_length,
        cache_length=cache_length,
        strict=strict,
        last_token_logits=last_token_logits,
        per_row_positions=per_row_positions,
        dtype=None if dtype is None else choose(Precision, dtype, "type to convert to"),
        quantize=None if quantize is None else choose(Quantization, quantize, "type to quantise to"),
        tie_weights=tie_weights,
        window_caches=window_caches,
        split_context=split_context,
    )
    check_request(provider, device)
    if reference is not None and not verify:
        raise UsageError("--reference is a part of verification, so it cannot go with --no-verify.")
    destination, layout = _destination(output, options.target)
    configuration = _configuration(options.target, config)
    witness = None if reference is None else read_reference(Path(reference))
    chosen = choose_backend(provider, device) if verify else None

    analysis = _analyse(read(Path(source)), _hints(role, assume_constant, witness))
    model, layers, subject = analysis.source.model, analysis.layers, subject_of(analysis)
    sources = [model.path, *model.data_files, *([witness.path] if witness else [])]
    loose_past = bool(configuration and layers and folder.misjudges_cache(options.target, configuration, layers))
    fixed = _emit(analysis, options, loose_past=loose_past)
    calibration = None if options.quantize is None else calibrate(_unrounded(analysis), subject.vocabulary)
    fixed = store_weights(fixed, options, calibration)
    declare_noted_shapes(fixed.model.graph)
    plan = partial(plan_data_files, source_had_one=bool(model.data_files))
    data_files = plan(fixed.model, layout.data_name, chunked=layout.chunked)
    unwritten = _unwritten(fixed, model.path)
    report = make_report(analysis, unwritten)
    companions: dict[str, bytes] = {}
    if configuration is not None:
        companions, warnings = folder.companion_files(options.target, configuration, fixed, layers, len(data_files))
        report["warnings"] += warnings
        sources += _rewritten(config, configuration, companions)
    if verify:
        verdict.require_runtime(fixed.metadata.min_onnxruntime)
        verdict.require_memory(subject, unwritten.weights())

    with _writing(output):
        second = context_file(layout.graph)
        names = [layout.graph, *map(layout.graph.with_name, {layout.data_name, *data_files}), *map(Path, companions)]
        names += [second, second.with_name(f"{second.name}.data")] if fixed.context is not None else []
        refuse_overwriting([destination / name for name in names], sources)
        with staged(destination, layout.graph, beside=options.target.is_folder) as stage:
            write(fixed.model, stage.files / layout.graph, data_files)
            if fixed.context is not None:
                write(fixed.context, stage.files / second, plan(fixed.context, f"{second.name}.data"))
            for name, content in companions.items():
                (stage.files / name).write_bytes(content)
            del fixed, unwritten, calibration, data_files
            if chosen is not None:
                _verify(report, analysis, open_fixed(stage.files / layout.graph), chosen, witness)
            stage.commit()
    report["output"] = os.fspath(output)
    return report


def inspect(source: PathLike, *, role: Roles = (), assume_constant: Names = ()) -> Report:
    """What `fix` would find and free, or for a fixed file what it offers. Writes nothing."""
    model = read(model_in(Path(source)))
    if marks_fixed_file(model.metadata):
        return make_report(None, interface_of(model, model.path)) | {"output": str(model.path)}
    analysis = _analyse(model, _hints(role, assume_constant, None))
    return make_report(analysis, _unrounded(analysis))


def verify(
    source: PathLike,
    fixed: PathLike,
    *,
    provider: str = "auto",
    device: int | None = None,
    role: Roles = (),
    assume_constant: Names = (),
    reference: PathLike | None = None,
) -> Report:
    """Check the fixed file or folder against the export that it was made from, on this machine."""
    chosen = choose_backend(provider, device)
    witness = None if reference is None else read_reference(Path(reference))
    analysis = _analyse(read(Path(source)), _hints(role, assume_constant, witness))
    try:
        interface = open_fixed(Path(fixed))
    except NotFixed as error:
        raise VerificationError(f"Verification failed: {error}") from error
    report = make_report(analysis, interface)
    report["output"] = str(interface.model.path)
    verdict.require_runtime(interface.metadata.min_onnxruntime)
    verdict.require_memory(subject_of(analysis), interface.weights())
    _verify(report, analysis, interface, chosen, witness)
    return report


def _hints(role: Roles, constants: Names, reference: Reference | None) -> Hints:
    if not isinstance(role, Mapping):
        written = [role] if isinstance(role, str) else role
        if malformed := [each for each in written if "=" not in each]:
            raise UsageError(f"--role takes NAME=ROLE, not '{malformed[0]}'.")
        role = dict(each.rsplit("=", 1) for each in written)
    roles = {name: choose(Role, given, "role") for name, given in role.items()}
    return Hints(
        roles, {constants} if isinstance(constants, str) else set(constants), has_reference=reference is not None
    )


@contextlib.contextmanager
def _blaming_no_model() -> Iterator[None]:
    """Report what onnxruntime or this tool fails at as that, and never as a finding about the model."""
    try:
        yield
    except EvaluationError as error:
        blame_machine(HOST, str(error))
        raise CannotVerifyError(
            f"onnxruntime {ort.__version__} could not run a part of the source: {error}. If the file is sound, try "
            "another onnxruntime."
        ) from error
    except (Unknown, InvalidNode) as error:
        raise UnfixableError(
            f"The analysis cannot go on: {error}. If the file is sound, please report this."
        ) from error


@_blaming_no_model()
def _analyse(model: Model, hints: Hints) -> Analysis:
    return analyse(recover_step(model, hints))


_emit = _blaming_no_model()(emit)


def _verify(report: Report, analysis: Analysis, fixed: Interface, choice: Choice, reference: Reference | None) -> None:
    found = verdict.verify(subject_of(analysis), fixed, choice, reference, partial(_unrounded, analysis))
    report["verification"], report["verified"] = found, True
    if found["evidence"] == "none":
        report["warnings"].append(verdict.NO_EVIDENCE)


def _unrounded(analysis: Analysis) -> Interface:
    """The default target's model, unwritten. It reads the source's weights where they lie."""
    return _unwritten(_emit(analysis, Options()), analysis.source.model.path)


def _unwritten(fixed: Fixed, path: Path) -> Interface:
    def as_read(model: ir.Model) -> Model:
        inputs, outputs = tuple(model.graph.inputs), tuple(model.graph.outputs)
        return Model(
            path, inputs, outputs, model.opset_imports, model.ir_version, model.metadata_props, {}, frozenset()
        )

    return interface_of(as_read(fixed.model), path, None if fixed.context is None else as_read(fixed.context))


def _destination(output: PathLike, target: Target) -> tuple[Path, folder.Layout]:
    """The folder that receives the files, and their names in it."""
    path = Path(output)
    try:
        str(path.absolute()).encode()
    except UnicodeEncodeError:
        raise UsageError(f"The path '{path}' is not UTF-8, which onnxruntime needs. Choose another output.") from None
    if target.is_folder:
        if os.path.isfile(path):  # noqa: PTH113 - it answers False for a name that is too long, where Path raises
            raise UsageError(f"--target {target} writes a folder, and '{path}' is a file. Choose another output.")
        return path, folder.layout(target)
    if os.path.isdir(path) or not path.name or os.fspath(output).endswith(("/", os.sep)):  # noqa: PTH112
        raise UsageError(f"The output '{output}' is a folder. Name a file, such as '{path / 'fixed.onnx'}'.")
    return path.parent, folder.Layout(Path(path.name), f"{path.name}.data")


def _configuration(target: Target, config: PathLike | None) -> dict[str, bytes] | None:
    if config is None and target.is_folder:
        raise UsageError(f"--target {target} needs --config DIR_OR_ID, for the tokenizer and the special tokens.")
    if config is not None and not target.is_folder:
        raise UsageError(f"--config cannot go with --target {target}, which writes no configuration.")
    return None if config is None else folder.load_configuration(os.fspath(config))


def _rewritten(config: PathLike | None, given: Mapping[str, bytes], written: Mapping[str, bytes]) -> list[Path]:
    """The configuration's own files that writing into its folder would change."""
    paths = (Path(config or "") / name for name, content in given.items() if written[name] != content)
    return [path for path in paths if path.exists()]


@contextlib.contextmanager
def _writing(output: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write '{output}': {error.strerror or error}. Check the free space, the path and its permissions."
        ) from error
