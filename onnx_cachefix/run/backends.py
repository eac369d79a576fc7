"""The execution providers, as data: how to open a session on each, and how to move tensors to it and back."""

import contextlib
import ctypes
import io
import math
import mmap
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.nodes import MICROSOFT, WAVES, attribute, kind, operand, optional
from onnx_cachefix.graph.ort import CPU, VERSION, ort
from onnx_cachefix.graph.paths import leaves
from onnx_cachefix.graph.tensors import BFLOAT16, FLOAT16, HALF, Array
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.options import Provider

ATTENTION, MIXTURES = f"{MICROSOFT}.GroupQueryAttention", (f"{MICROSOFT}.MoE", f"{MICROSOFT}.QMoE")
# Where attention takes these inputs.
PAST_KEYS, SINKS = 3, 11
# CUDA's flash kernel, which is right for windows, takes no larger head.
FLASH_HEAD = 256
# CUDA's experts ignored their activation's attributes up to 1.26, and the releases between were not tried.
SOUND_MIXTURES = (1, 32)
WARNING, FATAL = 2, 4
STDOUT = 1


class ProviderMissing(RuntimeError):
    """The provider is installed, and finds nothing to run on."""


def _copy_on_host(source: Any, destination: Any) -> None:
    if count := source.tensor_size_in_bytes():
        ctypes.memmove(destination.data_ptr(), source.data_ptr(), count)


@dataclass(frozen=True)
class Backend:
    provider: Provider
    # onnxruntime's names for the provider and for its memory.
    name: str
    memory: str
    # What to do when it is not installed, and when it is but does not work.
    install: str = ""
    repair: str = ""
    # The module of a plugin. Without one, the provider is part of the onnxruntime wheel.
    plugin: str | None = None
    preload: Callable[[], None] = lambda: None
    options: Mapping[str, str] = field(default_factory=dict)
    # Those that are added where the plugin finds no such device, and emulates one on the CPU.
    emulation: Mapping[str, str] = field(default_factory=dict)
    # The option that chooses a card, if there is one.
    device_option: str | None = None
    device: int = 0
    copy: Callable[[Any, Any], None] = _copy_on_host
    # The first onnxruntime in which `copy` is known to work.
    min_onnxruntime: str = "0"
    missing_types: frozenset[ir.DataType] = frozenset()
    # The type in which it computes, whatever the file's.
    arithmetic: ir.DataType | None = None
    needs_static_shapes: bool = False
    # Says how it gets a node wrong, where it runs it without an error.
    flaw: Callable[[ir.Node], str | None] | None = None
    # What gives a file without such a node.
    remedy: str = "Fix the export with --target onnx"
    # onnxruntime's name for the arena of its memory, if that must be told to shrink.
    arena: str | None = None

    @property
    def is_host(self) -> bool:
        return self.name == CPU

    @property
    def is_emulated(self) -> bool:
        return bool(self.plugin and self.emulation and _is_cpu(_plugin_device(self.plugin, self.name)))

    def is_installed(self) -> bool:
        return find_spec(self.plugin) is not None if self.plugin else self.name in ort.get_available_providers()

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        """Silence the process's logger, which a device's kernels use in place of their session's."""
        if self.is_host:
            yield
            return
        ort.set_default_logger_severity(FATAL)
        try:
            yield
        finally:
            ort.set_default_logger_severity(WARNING)

    def open_session(self, model: str | bytes, options: Any, more: Mapping[str, str] | None = None) -> Any:
        """Return a session on this provider. onnxruntime would fall back to the CPU, even when told not to."""
        settings = {**self.options, **({self.device_option: str(self.device)} if self.device_option else {})}
        settings |= {**(self.emulation if self.is_emulated else {}), **(more or {})}
        providers = None
        if self.plugin:
            options.add_provider_for_devices([_plugin_device(self.plugin, self.name)], settings)
        else:
            providers = [(self.name, settings)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            session = ort.InferenceSession(model, options, providers, enable_fallback=False)
        if session.get_providers()[0] != self.name:
            raise ProviderMissing("its libraries or a GPU could not be loaded")
        return session

    def upload(self, array: Array, element: ir.DataType) -> Any:
        """Return a copy of `array` in this provider's memory."""
        value = self._allocate(array.shape, element)
        self.copy(host_value(np.require(array, element.numpy(), "C"), element), value)
        return value

    def _allocate(self, shape: tuple[int, ...], element: ir.DataType) -> Any:
        if self.memory != HOST.memory:
            return ort.OrtValue.ortvalue_from_shape_and_type(shape, element.value, self.memory, self.device)
        # Pages of its own go back to the system when a cache grows. The heap would keep each smaller one as a hole.
        try:
            pages = mmap.mmap(-1, max(1, math.prod(shape) * element.numpy().itemsize), access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(error.strerror) from error
        return host_value(np.ndarray(shape, element.numpy(), pages), element)

    def download(self, value: Any, element: ir.DataType) -> Array:
        """Return a copy of `value` as an array, also in bfloat16, which onnxruntime's own `numpy()` refuses."""
        array = np.empty(value.shape(), element.numpy())
        self.copy(value, host_value(array, element))
        return array


def host_value(array: Array, element: ir.DataType) -> Any:
    """Return an OrtValue over the array's own memory."""
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element.value)


@cache
def _register(plugin: str, name: str) -> None:
    ort.register_execution_provider_library(name, import_module(plugin).get_library_path())


def _is_cpu(device: Any) -> bool:
    return bool(device.device.type == ort.OrtHardwareDeviceType.CPU)


def _rank(device: Any) -> tuple[bool, bool]:
    """An NPU comes first, and a CPU last."""
    return device.device.type != ort.OrtHardwareDeviceType.NPU, _is_cpu(device)


def _plugin_device(plugin: str, name: str) -> Any:
    def find() -> Any:
        return min((device for device in ort.get_ep_devices() if device.ep_name == name), key=_rank, default=None)

    if find() is None:  # the application may have registered it already
        _register(plugin, name)
    if (device := find()) is None:
        raise ProviderMissing("it finds no GPU")
    return device


def on_cuda(node: ir.Node) -> str | None:
    """Return what CUDA gets wrong in this node, if anything."""
    if kind(node) in MIXTURES and VERSION < SOUND_MIXTURES:
        return "can take the wrong activation before onnxruntime 1.32"
    if kind(node) != ATTENTION or operand(node, PAST_KEYS).dtype not in HALF:  # float32 is left to the CPU
        return None
    if optional(node, SINKS) is not None:
        return "counts each attention sink several times in a long text"
    head = declared_shape(operand(node, PAST_KEYS))[-1]
    if attribute(node, "local_window_size", -1) > 0 and isinstance(head, int) and head > FLASH_HEAD:
        return f"gets windows wrong for heads above {FLASH_HEAD}"
    return None


def on_webgpu(node: ir.Node) -> str | None:
    return "ignores a soft cap and query_seqlens, and can get prompts wrong" if kind(node) == ATTENTION else None


def on_qnn(node: ir.Node) -> str | None:
    if kind(node) in WAVES and leaves(operand(node, 0)):
        return "gets its angle in float16, which is too coarse from about position 100"
    # onnxruntime turns the square of a difference from the mean into a LayerNormalization before the NPU sees it.
    if kind(node) == "Pow" and kind(operand(node, 0).producer()) != "Sub":
        is_norm = any(kind(reader) == "ReduceMean" for reader in node.outputs[0].consumers())
        return "gives -4 for the square of -0, which spoils a norm" if is_norm else None
    return None


def _preload_cuda() -> None:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints each library that it does not find
        ort.preload_dlls()


def _preload_qnn() -> None:
    """The emulator's libraries greet on standard output when they load, where a report or a text is expected."""
    if not QNN.is_emulated or sys.platform != "linux":
        return
    folder, libc = Path(import_module(str(QNN.plugin)).get_qnn_htp_path()).parent, ctypes.CDLL(None)
    libc.fflush(None)
    output = os.dup(STDOUT)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), STDOUT)
        for library in folder.glob("libQnnHtp.so"):
            ctypes.CDLL(str(library))
    finally:
        libc.fflush(None)
        os.dup2(output, STDOUT)
        os.close(output)


HOST = Backend(Provider.CPU, CPU, "cpu", missing_types=frozenset({BFLOAT16}))
CUDA = Backend(
    Provider.CUDA,
    "CUDAExecutionProvider",
    "cuda",
    install="Run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'`",
    repair="Check the driver with nvidia-smi and install 'onnxruntime-gpu[cuda,cudnn]'",
    preload=_preload_cuda,
    options={"use_tf32": "0"},
    device_option="device_id",
    copy=lambda source, destination: destination.update_inplace(source),
    min_onnxruntime="1.26.0",
    flaw=on_cuda,
    remedy="Fix the export again with this release and onnxruntime 1.32",
    arena="gpu",
)
WEBGPU = Backend(
    Provider.WEBGPU,
    "WebGpuExecutionProvider",
    "webgpu",
    install="Install onnx-cachefix with its `webgpu` extra",
    repair="Check the GPU's driver (on Linux, the Vulkan loader too)",
    plugin="onnxruntime_ep_webgpu",
    copy=lambda source, destination: ort.copy_tensors([source], [destination]),
    min_onnxruntime="1.32.0",
    missing_types=frozenset({BFLOAT16}),
    flaw=on_webgpu,
)
QNN = Backend(
    Provider.QNN,
    "QNNExecutionProvider",
    "cpu",
    install="Install onnx-cachefix with its `qnn` extra",
    repair="Check that onnxruntime-qnn supports this machine",
    plugin="onnxruntime_qnn",
    preload=_preload_qnn,
    options={"backend_type": "htp"},
    emulation={"soc_model": "60", "htp_arch": "73"},  # Snapdragon X Elite
    min_onnxruntime="1.32.0",
    missing_types=frozenset({BFLOAT16}),
    arithmetic=FLOAT16,
    needs_static_shapes=True,
    flaw=on_qnn,
    remedy="Fix the export with --target onnx and --prefill-length",
)
BACKENDS = {backend.provider: backend for backend in (HOST, CUDA, WEBGPU, QNN)}
