"""The pipeline: read, analyse, build, write, verify, put in place."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar

from onnx_cachefix import progress
from onnx_cachefix.analysis.analyse import analyse
from onnx_cachefix.analysis.program import Analysis
from onnx_cachefix.errors import CannotVerifyError, UnfixableError, UsageError, VerificationError
from onnx_cachefix.frontends.embeddings import paired_embeddings
from onnx_cachefix.frontends.export import Export, open_export
from onnx_cachefix.frontends.vision import paired_vision
from onnx_cachefix.graph.nodes import Unknown
from onnx_cachefix.graph.ort import ort
from onnx_cachefix.graph.region import EvaluationError
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.options import InspectOptions, Options, PathLike, SourceOptions, VerifyOptions
from onnx_cachefix.run.backends import HOST
from onnx_cachefix.run.bundle import Bundle, NotFixed, as_fixed, open_fixed
from onnx_cachefix.run.choice import blame_machine, check_request
from onnx_cachefix.run.configuration import Configuration
from onnx_cachefix.run.metadata import marks_fixed_file
from onnx_cachefix.targets.build import Built, build_model
from onnx_cachefix.targets.encoder import with_encoder
from onnx_cachefix.targets.image_forms import image_form
from onnx_cachefix.targets.inherit import inherit, undoable_flags, undone_warnings
from onnx_cachefix.targets.stored import store_weights
from onnx_cachefix.targets.table import choose_target, require_runnable
from onnx_cachefix.targets.vision_language import with_feeders
from onnx_cachefix.verification.evidence import require_witness, unchecked_evidence, witness_warnings
from onnx_cachefix.verification.report import make_report
from onnx_cachefix.verification.schema import Report
from onnx_cachefix.verification.verdict import Verifier, warnings_of
from onnx_cachefix.weights.calibrate import calibrate
from onnx_cachefix.weights.quantise import Calibration

Command = TypeVar("Command", bound=Callable[..., Report])


def _with_flags_of(options: type[SourceOptions]) -> Callable[[Command], Command]:
    """Show the fields of `options` in a function's signature, in place of its `**flags`."""

    def sign(function: Command) -> Command:
        own = signature(function)
        parameters = [*list(own.parameters.values())[:-1], *signature(options).parameters.values()]
        function.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return sign


@_with_flags_of(Options)
def fix(source: PathLike, output: PathLike, **flags: Any) -> Report:
    """Repair the model `source` and write it to `output`. The keywords are the command's flags.

    Raises a subclass of `CacheFixError`, and then `output` is as it was.
    """
    options = given = Options(**flags)
    check_request(options.provider, options.device)
    export = open_export(Path(source))
    model = export.model
    target, options = choose_target(export.completed(inherit(options, model)), export.contents.home)
    earlier_flags = undoable_flags(model)
    packager = target.packager(output, options)
    packager.claim_output(export.contents)
    verifier = Verifier(given) if options.verify else None
    with _blaming_no_model():
        analysis = _analysed(export, options, options.cache_length)
        require_runnable(analysis, options)
        progress.advance("Building the fixed graph", 0)
        form = image_form(analysis, target.image_forms, packager.configuration, options.target)
        built = build_model(analysis, target, options, packager.configuration)
        if verifier:
            require_witness(analysis.source, built.fixed, options)
        calibration = partial(_calibration, analysis, verifier)
        fixed = with_encoder(store_weights(built, options, calibration), analysis.encoder, target, options)
        fixed = with_feeders(fixed, analysis, form, options)
    report = _report(export, analysis, fixed) | {"output": os.fspath(output)}
    report["warnings"] += undone_warnings(earlier_flags, fixed)
    if verifier:
        verifier.require_machine(analysis, fixed)
    with packager.staging(analysis) as staged:
        packager.write(fixed, built.analysis, staged)
        del built, fixed  # verification reads the file, and needs the memory
        if verifier:
            packager.record_evidence(staged, _verify(report, verifier, analysis, open_fixed(staged)))
        elif evidence := unchecked_evidence(analysis.source, options):
            packager.record_evidence(staged, evidence)
    report["warnings"] += packager.warnings
    report["files"], report["is_folder"] = packager.written, packager.is_folder
    return report


@_with_flags_of(InspectOptions)
def inspect(source: PathLike, **flags: Any) -> Report:
    """What `fix` would find and free, or for a fixed file and no `target` what it offers. Writes nothing."""
    asked, export = InspectOptions(**flags), open_export(Path(source))
    model = export.model
    target, options = choose_target(export.completed(Options(**vars(asked))))
    if marks_fixed_file(model.metadata) and asked == InspectOptions(
        role=asked.role, assume_constant=asked.assume_constant
    ):
        return make_report(None, as_fixed(model)) | {"output": str(model.path)}
    with _blaming_no_model():
        analysis = _analysed(export, options)
        require_runnable(analysis, options)
        fixed = build_model(analysis, target, options, Configuration({})).fixed
        fixed = with_feeders(fixed, analysis, None, options)
        report = _report(export, analysis, with_encoder(fixed, analysis.encoder, target, options))
    report["warnings"] += witness_warnings(analysis.source, fixed)
    return report


@_with_flags_of(VerifyOptions)
def verify(source: PathLike, fixed: PathLike, **flags: Any) -> Report:
    """Check the fixed file or folder against the export that it was made from, on this machine."""
    options = VerifyOptions(**flags)
    verifier, export = Verifier(options), open_export(Path(source))
    model = export.model
    try:
        opened = open_fixed(Path(fixed))
    except NotFixed as error:
        raise VerificationError(f"Verification failed: {error}") from error
    # Formats 1 and 2 hold an input's default as a weight.
    frozen = {name: model.defaults[name] for name in model.defaults.keys() - {each.name for each in opened.inputs}}
    with _blaming_no_model():
        export = replace(export, model=model.with_constants(frozen))
        analysis = _analysed(export, export.completed(options), opened.cache_length)
    report = _report(export, analysis, opened) | {"output": str(opened.model.path)}
    require_witness(analysis.source, opened, options)
    verifier.require_machine(analysis, opened)
    _verify(report, verifier, analysis, opened)
    return report


def _analysed(export: Export, options: SourceOptions, cache_length: int | None = None) -> Analysis:
    progress.advance("Finding the model's state", 0)
    source, encoder = export.recovered(options)
    progress.advance("Analysing the graph", 0)
    embeddings = None if options.embeddings is None else paired_embeddings(Path(options.embeddings), source)
    vision = None if options.vision is None else paired_vision(Path(options.vision), source)
    return replace(analyse(source, cache_length), encoder=encoder, embeddings=embeddings, vision=vision)


def _report(export: Export, analysis: Analysis, fixed: Bundle) -> Report:
    report = make_report(analysis, fixed)
    report["passed_over"] = export.contents.passed_over(analysis.source.model.path)
    report["warnings"] += export.left_out([each.purpose for each in analysis.members])
    return report


def _calibration(analysis: Analysis, verifier: Verifier | None) -> Calibration:
    replay = verifier.replay(analysis) if verifier else None
    unrounded = _unrounded(analysis)
    calibration, held_out = calibrate(unrounded.fixed, unrounded.mixtures, analysis.vocabulary, replay)
    if verifier:
        verifier.held_out = held_out
    return calibration


def _verify(report: Report, verifier: Verifier, analysis: Analysis, fixed: Bundle) -> str:
    """Put the verification into the report, and return its evidence."""
    found = verifier.verify(analysis, fixed, lambda: _unrounded(analysis).fixed)
    report["verification"], report["verified"] = found, True
    report["warnings"] += warnings_of(found)
    return found["evidence"]


@contextlib.contextmanager
def _blaming_no_model() -> Iterator[None]:
    """Report what onnxruntime, a disk or this tool fails at as that, and never as a finding about the model."""
    try:
        yield
    except EvaluationError as error:
        blame_machine(HOST, str(error))
        raise CannotVerifyError(
            f"onnxruntime {ort.__version__} could not run a part of the source: {error}. If the file is sound, try "
            "another onnxruntime."
        ) from error
    except OSError as error:
        raise UsageError(f"Cannot read '{error.filename}': {error.strerror}. Check the file and its disk.") from error
    except (Unknown, InvalidNode) as error:
        raise UnfixableError(
            f"The analysis cannot go on: {error}. If the file is sound, please report this."
        ) from error


@_blaming_no_model()
def _unrounded(analysis: Analysis) -> Built:
    """The model that no flag changes, unwritten. It reads the source's weights where they lie."""
    # With an encoder it writes texts, and would work on their contexts again for each token.
    options = Options(split_context=analysis.encoder is not None)
    built = build_model(analysis, *choose_target(options), Configuration({}))
    return replace(built, fixed=built.fixed.borrowing(analysis.members))
