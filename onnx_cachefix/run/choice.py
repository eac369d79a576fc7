"""Choose the backend that runs a file, and tell the machine's faults from the file's."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from onnx_cachefix.errors import CannotVerifyError, UsageError, brief
from onnx_cachefix.graph.nodes import upstream, with_inner_nodes
from onnx_cachefix.graph.ort import ERRORS, VERSION, one_node_model, ort, quiet_options, version_tuple
from onnx_cachefix.graph.tensors import type_name
from onnx_cachefix.graph.values import is_static
from onnx_cachefix.options import Provider, Quantization, choose
from onnx_cachefix.run.backends import BACKENDS, CUDA, HOST, Backend
from onnx_cachefix.run.bundle import Bundle

Result = TypeVar("Result")

START_ERRORS: tuple[type[Exception], ...] = (*ERRORS, OSError, ImportError)
OUT_OF_MEMORY = re.compile(r"out.?of.?(device.?)?memory|failed to allocate|bad.alloc|ALLOC_FAILED", re.IGNORECASE)
# A library that loads late, a driver or card that is too old, or a card that is busy or gone. A kernel that is given
# a bad shape or address reports a CUDA failure too, so the bare words are no sign.
BROKEN_MACHINE = re.compile(
    r"cuDNN is unavailable|dlopen|LoadLibrary|cannot open shared object|SUBLIBRARY|NOT_INITIALIZED|ARCH_MISMATCH"
    r"|driver version|no kernel image|unsupported toolchain|busy or unavailable|uncorrectable|device.{0,8}lost"
    r"|requires f16|exceeds the max(imum)? (buffer|storage)",
    re.IGNORECASE,
)


class MachineFault(CannotVerifyError):
    """A backend cannot run the file here, and that says nothing about the file."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(f"{problem}. {advice}.")
        self.problem = problem


@dataclass(frozen=True)
class Choice:
    backend: Backend
    # False under `auto`, which may still go back to the CPU.
    demanded: bool = True
    # Why `auto` did not take a GPU.
    note: str | None = None

    def attempt(self, work: Callable[["Choice"], Result]) -> Result:
        """Return `work` on this choice, or under `auto` on the CPU if the machine fails it."""
        try:
            return work(self)
        except MachineFault as fault:
            if self.demanded or self.backend.is_host:
                raise
            note = f"{fault.problem}, so the CPU was used"
        return work(Choice(HOST, note=note))  # out here, the failed session has been freed


def choose_backend(provider: str, device: int | None) -> Choice:
    """Return a backend on which a trial session came up. `auto` is CUDA if that works, and otherwise the CPU."""
    wanted = check_request(provider, device)
    backend = CUDA if wanted is Provider.AUTO else BACKENDS[wanted]
    if wanted is Provider.AUTO and device is None and not backend.is_installed():
        return Choice(HOST)
    return Choice(replace(backend, device=device or 0), wanted is not Provider.AUTO).attempt(_tried)


def check_request(provider: str, device: int | None) -> Provider:
    """Return the provider, if it is one and can go with `device`."""
    wanted = choose(Provider, provider, "provider")
    if device is not None and not (isinstance(device, int) and 0 <= device < 2**15):
        raise UsageError(f"--device must be a card's number, from 0, not {device!r}.")
    if device and wanted is not Provider.AUTO and BACKENDS[wanted].device_option is None:
        raise UsageError(f"--device cannot go with --provider {wanted}, which offers no choice of card.")
    return wanted


def _tried(choice: Choice) -> Choice:
    backend = choice.backend
    if backend.is_host:
        return choice
    if not backend.is_installed():
        raise MachineFault(f"{backend.name} is not installed", f"{backend.install}, or use --provider cpu")
    if version_tuple(backend.min_onnxruntime) > VERSION:
        problem = f"Running on {backend.name} needs onnxruntime {backend.min_onnxruntime} or later"
        raise MachineFault(problem, "Upgrade it, or use --provider cpu")
    try:
        with backend.quiet():
            backend.preload()
            backend.open_session(one_node_model("Neg", 13), quiet_options())
    except START_ERRORS as error:
        blame_machine(backend, brief(error))
        where = f" on device {backend.device}" if backend.device else ""
        problem = f"{backend.name} is installed but cannot load{where} ({brief(error)})"
        raise MachineFault(problem, f"{backend.repair}, or use --provider cpu") from error
    return choice


def blame_machine(backend: Backend, message: str) -> None:
    """Raise `MachineFault` if onnxruntime's `message` is about the machine."""
    if OUT_OF_MEMORY.search(message):
        advice = "Use a larger machine" if backend.is_host else "Use --provider cpu"
        raise MachineFault(f"Memory ran out on {backend.name} ({message})", advice)
    if not backend.is_host and BROKEN_MACHINE.search(message):
        problem = f"{backend.name} does not work on this machine ({message})"
        raise MachineFault(problem, f"{backend.repair}, or use --provider cpu")


def require_runtime(fixed: Bundle, subject: str = "", advice: str = "Upgrade it") -> None:
    """Raise unless the installed onnxruntime is one that the file allows. An older one may load it, and be wrong."""
    if (needs := fixed.metadata.min_onnxruntime) and version_tuple(needs) > VERSION:
        subject = subject or f"'{fixed.model.path}'"
        raise CannotVerifyError(
            f"{subject} needs onnxruntime {needs} or later, and {ort.__version__} is installed. {advice}."
        )


def require_support(backend: Backend, fixed: Bundle) -> None:
    """Raise `MachineFault` if `backend` is known not to run the file, or to run it wrongly."""
    if fixed.precision in backend.missing_types:
        problem = f"{backend.name} has no {type_name(fixed.precision)}"
        raise MachineFault(problem, "Fix the export with --dtype float16, or use --provider cpu")
    if fixed.metadata.quantized_to == Quantization.W8A8 and not backend.is_host:
        problem = f"{backend.name} has no kernel for the products of --quantize w8a8, which is for CPUs"
        raise MachineFault(problem, "Fix the export with --quantize int8, or use --provider cpu")
    if backend.needs_static_shapes and not all(map(is_static, fixed.model.inputs)):
        advice = "Pin --batch-size and --cache-length with --prefill-length or --sequence-length, or use --provider cpu"
        raise MachineFault(f"{backend.name} takes only static shapes, and would leave this file to the CPU", advice)
    if backend.flaw is None:
        return
    for node in with_inner_nodes(upstream(value for each in fixed.graphs for value in each.model.outputs)):
        if flaw := backend.flaw(node):
            problem = f"{backend.name}'s {node.op_type} {flaw}"
            raise MachineFault(problem, f"{backend.remedy}, or use --provider cpu")


def require_loading(backend: Backend, source: Path) -> None:
    """Raise `MachineFault` if `backend` cannot load the source: then it is no fault of the rewrite."""
    try:
        with backend.quiet():
            backend.open_session(str(source), quiet_options())
    except ERRORS as error:
        blame_machine(backend, brief(error))
        problem = f"{backend.name} can load neither the fixed file nor its source ({brief(error)})"
        raise MachineFault(problem, "Try another --dtype, or use --provider cpu") from error
