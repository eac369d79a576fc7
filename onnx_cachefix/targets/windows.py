"""Choose the caches that hold only their window, for --window-caches."""

from collections import Counter

from onnx_cachefix.analysis import Understood
from onnx_cachefix.fusions.attention import FUSED_ATTEND
from onnx_cachefix.graph.nodes import attribute, kind
from onnx_cachefix.options import Target
from onnx_cachefix.targets.sizes import Sizes


def choose_windows(analysis: Understood, sizes: Sizes, target: Target) -> dict[int, int]:
    """Return the window of each cache that GroupQueryAttention alone reads, by the cache's number."""
    layers = analysis.layers
    readers = Counter(layer.cache for layer in layers)
    fused = [layers[attribute(node, "layer")] for node in analysis.step.nodes() if kind(node) == FUSED_ATTEND]
    windows = {
        layer.cache: window
        for layer in fused
        if (window := layer.record.visibility.window) is not None and readers[layer.cache] == 1
    }
    if isinstance(sizes.cache, int):
        windows = {cache: window for cache, window in windows.items() if window < sizes.cache}
        # Nothing but a cache's shape tells a caller of this length, past which the file may be wrong.
        if len(windows) == len(readers):
            del windows[min(windows)]
    if target is Target.GENAI and windows:  # its configuration has one window
        ((commonest, _),) = Counter(windows.values()).most_common(1)
        windows = {cache: window for cache, window in windows.items() if window == commonest}
    return windows
