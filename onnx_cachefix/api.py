"""The pipeline: read, understand, emit, write, verify, put in place."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from onnx_cachefix.analysis import analyse
from onnx_cachefix.errors import UsageError, VerificationError
from onnx_cachefix.files.read import Model, read
from onnx_cachefix.files.staging import refuse_overwriting, staged
from onnx_cachefix.files.write import needs_data_file, weights_of, write
from onnx_cachefix.metadata import marks_fixed_file
from onnx_cachefix.options import Options, Precision, Quantization, Target, choose
from onnx_cachefix.report.build import report_emitted, report_opened
from onnx_cachefix.report.schema import Report, Verification
from onnx_cachefix.run.choice import Choice, check_request, choose_backend
from onnx_cachefix.run.interface import Interface, NotFixed, interface_of, model_in, open_fixed
from onnx_cachefix.targets import folder
from onnx_cachefix.targets.emit import emit
from onnx_cachefix.targets.hints import declare_noted_shapes
from onnx_cachefix.targets.stored import store_weights
from onnx_cachefix.verification import compare as verification
from onnx_cachefix.verification.loss import add_loss
from onnx_cachefix.verification.subject import Subject, subject_of
from onnx_cachefix.weights.calibrate import calibrate

PathLike = str | os.PathLike[str]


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
) -> Report:
    """Repair the export `source` and write it to `output`. The arguments are the command's flags.

    Raises a subclass of `CacheFixError`, and then `output` is as it was.
    """
    precision = None if dtype is None else choose(Precision, dtype, "type to convert to")
    pins = batch_size, sequence_length, cache_length
    options = Options(choose(Target, target, "target"), *pins, strict, last_token_logits, per_row_positions, precision)
    width = None if quantize is None else choose(Quantization, quantize, "type to quantise to")
    options = replace(options, quantize=width, tie_weights=tie_weights, window_caches=window_caches)
    check_request(provider, device)
    destination, layout = _destination(output, options.target)
    configuration = _configuration(options.target, config)
    chosen = choose_backend(provider, device) if verify else None

    analysis = analyse(read(Path(source)))
    model, layers, subject = analysis.source.model, analysis.layers, subject_of(analysis)
    sources = [model.path, *model.data_files]
    loose_past = bool(configuration and layers and folder.misjudges_cache(options.target, configuration, layers))
    fixed = emit(analysis, options, loose_past=loose_past)
    calibration = None if width is None else calibrate(_unrounded(model.path), subject.vocabulary)
    fixed = store_weights(fixed, options, calibration)
    declare_noted_shapes(fixed.model.graph)
    external = needs_data_file(fixed.model, source_had_one=bool(model.data_files))
    report = report_emitted(analysis, fixed)
    companions: dict[str, bytes] = {}
    if configuration is not None:
        companions, warnings = folder.companion_files(options.target, configuration, fixed, layers, external=external)
        report["warnings"] += warnings
        sources += _rewritten(config, configuration, companions)
    if verify:
        verification.require_runtime(fixed.metadata.min_onnxruntime)
        verification.require_memory(subject, weights_of(fixed.model))

    with _writing(output):
        names = [layout.graph, layout.graph.with_name(layout.data_name), *map(Path, companions)]
        refuse_overwriting([destination / name for name in names], sources)
        with staged(destination, layout.graph, beside=options.target.is_folder) as stage:
            write(fixed.model, stage.files / layout.graph, layout.data_name if external else None)
            for name, content in companions.items():
                (stage.files / name).write_bytes(content)
            del analysis, fixed, calibration
            if chosen is not None:
                report["verification"] = _verify(subject, open_fixed(stage.files / layout.graph), chosen)
                report["verified"] = True
            stage.commit()
    report["output"] = os.fspath(output)
    return report


def inspect(source: PathLike) -> Report:
    """What `fix` would find and free, or for a fixed file what it offers. Writes nothing."""
    model = read(model_in(Path(source)))
    if marks_fixed_file(model.metadata):
        return report_opened(None, interface_of(model, model.path))
    analysis = analyse(model)
    return report_emitted(analysis, emit(analysis, Options()))


def verify(source: PathLike, fixed: PathLike, *, provider: str = "auto", device: int | None = None) -> Report:
    """Check the fixed file or folder against the export that it was made from, on this machine."""
    chosen = choose_backend(provider, device)
    analysis = analyse(read(Path(source)))
    try:
        interface = open_fixed(Path(fixed))
    except NotFixed as error:
        raise VerificationError(f"Verification failed: {error}") from error
    subject, report = subject_of(analysis), report_opened(analysis, interface)
    del analysis
    verification.require_runtime(interface.metadata.min_onnxruntime)
    verification.require_memory(subject, interface.model.weights())
    report["verification"] = _verify(subject, interface, chosen)
    report["verified"] = True
    return report


def _verify(subject: Subject, fixed: Interface, choice: Choice) -> Verification:
    found = verification.verify(subject, fixed, choice)
    if fixed.metadata.quantized_to is not None:
        add_loss(found, _unrounded(subject.path), fixed, subject.vocabulary)
    return found


def _unrounded(source: Path) -> Interface:
    """Return the default target's model, unwritten. It reads the source's weights where they lie."""
    model = emit(analyse(read(source)), Options()).model
    inputs, outputs = tuple(model.graph.inputs), tuple(model.graph.outputs)
    unwritten = Model(
        source, inputs, outputs, model.opset_imports, model.ir_version, model.metadata_props, {}, frozenset()
    )
    return interface_of(unwritten, source)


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
