"""How much memory running a model takes, and how much this machine has."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
import psutil

from onnx_cachefix.graph.tensors import HALF

RUNTIME_BYTES = 400 << 20
# (limit, usage, statistics) for cgroups 2 and 1.
CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def streamed_bytes(weights: Sequence[ir.TensorProtocol], cache_bytes: int) -> int:
    """Weights mapped from their file, the largest half one widened, and each cache before and after a call."""
    widened = max((2 * tensor.nbytes for tensor in weights if tensor.dtype in HALF), default=0)
    return sum(tensor.nbytes for tensor in weights) + widened + 2 * cache_bytes + RUNTIME_BYTES


def loaded_bytes(weights: Sequence[ir.TensorProtocol], cache_bytes: int) -> int:
    """An ordinary CPU session keeps a packed float32 copy of each weight."""
    copies = sum(tensor.nbytes * (3 if tensor.dtype in HALF else 2) for tensor in weights)
    return copies + cache_bytes + RUNTIME_BYTES


def available_bytes() -> int:
    limits = [psutil.virtual_memory().available]
    root = Path("/sys/fs/cgroup")
    for limit, usage, statistics in CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):
            counts = dict(line.split() for line in (root / statistics).read_text().splitlines())
            reclaimable = int(counts.get("active_file", 0)) + int(counts.get("inactive_file", 0))
            limits.append(int((root / limit).read_text()) - int((root / usage).read_text()) + reclaimable)
    if sys.platform != "win32":
        import resource

        address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_space != resource.RLIM_INFINITY:
            limits.append(address_space - psutil.Process().memory_info().vms)
    return max(0, min(limits))
