"""The fused forms that a device runs without an error, and gets wrong."""

import ctypes
import sys

import onnx_ir as ir

from onnx_cachefix.graph.nodes import MICROSOFT, attribute, kind, operand, optional
from onnx_cachefix.graph.ort import VERSION
from onnx_cachefix.graph.tensors import HALF
from onnx_cachefix.graph.values import declared_shape

ATTENTION, MIXTURES = f"{MICROSOFT}.GroupQueryAttention", (f"{MICROSOFT}.MoE", f"{MICROSOFT}.QMoE")
# Where attention takes these inputs.
PAST_KEYS, SINKS = 3, 11
# CUDA's flash kernel, which is right for sinks and windows, needs this compute capability and no larger head.
FLASH_CAPABILITY, FLASH_HEAD = 8, 256
# CUDA's experts ignored their activation's attributes up to 1.26, and the releases between were not tried.
SOUND_MIXTURES = (1, 32)
CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR


def on_cuda(node: ir.Node, card: int) -> str | None:
    """Return what the card gets wrong in this node, if anything."""
    if kind(node) in MIXTURES and VERSION < SOUND_MIXTURES:
        return "can take the wrong activation before onnxruntime 1.32"
    if kind(node) != ATTENTION or operand(node, PAST_KEYS).dtype not in HALF:  # float32 is left to the CPU
        return None
    has_sinks, has_window = optional(node, SINKS) is not None, attribute(node, "local_window_size", -1) > 0
    head = declared_shape(operand(node, PAST_KEYS))[-1]
    if (has_sinks or has_window) and isinstance(head, int) and head > FLASH_HEAD:
        return f"gets sinks and windows wrong for heads above {FLASH_HEAD}"
    if has_sinks and _compute_capability(card) < FLASH_CAPABILITY:
        return f"takes each attention sink for 0 on a card below compute capability {FLASH_CAPABILITY}.0"
    return None


def on_webgpu(node: ir.Node, _: int) -> str | None:
    return "ignores a soft cap and query_seqlens, and can get prompts wrong" if kind(node) == ATTENTION else None


def _compute_capability(card: int) -> int:
    """Return its major number, which onnxruntime does not tell. A card that the driver does not describe has 0."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    device, major = ctypes.c_int(), ctypes.c_int()
    if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), card)):
        driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, device)
    return major.value
