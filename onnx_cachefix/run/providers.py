"""Choose an execution provider, and make sure that it is the one that runs."""

import contextlib
import io
import warnings
from dataclasses import dataclass
from typing import Any

from onnx_cachefix.errors import CannotVerifyError, brief
from onnx_cachefix.graph.ort import CPU, CUDA, ERRORS, ort, quiet_options, trial_model
from onnx_cachefix.options import Provider

LOAD_ERRORS: tuple[type[Exception], ...] = (*ERRORS, OSError)
GPU_INSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"


class ProviderMissing(RuntimeError):
    """onnxruntime made a session without the provider that was asked for."""


@dataclass(frozen=True)
class Chosen:
    name: str
    # Why `auto` did not take a CUDA provider that is installed.
    note: str | None = None
    # Whether the user asked for this very provider.
    demanded: bool = False


def open_session(model: str | bytes, provider: str, options: Any) -> Any:
    """onnxruntime falls back to the CPU without an error, even when told not to."""
    providers = [(CUDA, {"use_tf32": "0"}), CPU] if provider == CUDA else [CPU]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        session = ort.InferenceSession(model, options, providers, enable_fallback=False)
    if session.get_providers()[0] != provider:
        raise ProviderMissing("its libraries or a GPU could not be loaded")
    return session


def choose_provider(wanted: Provider) -> Chosen:
    if wanted is Provider.CPU:
        return Chosen(CPU)
    if CUDA not in ort.get_available_providers():
        if wanted is Provider.CUDA:
            raise CannotVerifyError(
                f"This build of onnxruntime has no {CUDA}. Run `{GPU_INSTALL}`, or use --provider cpu."
            )
        return Chosen(CPU)
    problem = _cuda_problem()
    if problem is None:
        return Chosen(CUDA, demanded=wanted is Provider.CUDA)
    if wanted is Provider.CUDA:
        raise CannotVerifyError(
            f"{CUDA} is installed but cannot load: {problem}. "
            "Check the driver with nvidia-smi and install 'onnxruntime-gpu[cuda,cudnn]', or use --provider cpu."
        )
    return Chosen(CPU, f"{CUDA} is installed but cannot load ({problem}), so the CPU was used")


def _cuda_problem() -> str | None:
    ort.set_default_logger_severity(4)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints each library that it does not find
            ort.preload_dlls()
        open_session(trial_model(13), CUDA, quiet_options())
    except LOAD_ERRORS as error:
        return brief(error)
    finally:
        ort.set_default_logger_severity(2)
    return None
