"""The one place that imports onnxruntime, so that telemetry is off before it starts."""

import os
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as _binding

__all__ = ["CPU", "ERRORS", "VERSION", "ir_version_needing", "one_node_model", "ort", "quiet_options", "version_tuple"]

CPU = "CPUExecutionProvider"

# onnxruntime's exceptions share no base class, and an IOBinding raises plain RuntimeError.
ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    UnicodeDecodeError,
    *(kind for kind in vars(_binding).values() if isinstance(kind, type) and issubclass(kind, Exception)),
)


def version_tuple(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:3] if part.isdigit())


VERSION = version_tuple(ort.__version__)
# Releases of onnxruntime, each with an IR version that it loads and those before it refuse.
FIRST_IR_VERSIONS = {"1.23.2": 11, "1.24.4": 12, "1.32.0": 14}


def ir_version_needing(release: str | None) -> int:
    """Return the IR version that keeps a file from loading before `release`. No runtime reads our metadata."""
    needed = version_tuple(release or "0")
    return max((number for first, number in FIRST_IR_VERSIONS.items() if version_tuple(first) <= needed), default=8)


def quiet_options(threads: int | None = None) -> Any:
    """Session options that leave reporting to us: each failure comes back as an exception anyway."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or 0
    # Between calls the cores are wanted for comparing, or by another run.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def one_node_model(operator: str, opset: int, element: int = onnx.TensorProto.FLOAT) -> bytes:
    """Return the model `y = operator(x)`, for any shape."""
    x, y = (onnx.helper.make_tensor_value_info(name, element, None) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node(operator, ["x"], ["y"])], operator, [x], [y])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=10)
    return bytes(model.SerializeToString())
