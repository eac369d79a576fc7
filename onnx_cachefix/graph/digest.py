"""Tell files and models apart by their content."""

import hashlib
import math
from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import blocks, load


def file_digest(path: Path) -> str:
    """Return the file's SHA-256, or for one that cannot be read a text that is no file's."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except PermissionError:
        return "unreadable"


def model_digest(model: Model, below_bytes: float = math.inf) -> str:
    """Return a hash of a model's nodes and weights. Of a weight of `below_bytes` or more, only the form counts."""
    digest = hashlib.sha256()
    for node in upstream(model.outputs):
        digest.update(ir.serde.serialize_node(node).SerializeToString(deterministic=True))
    for tensor in model.weights():
        if tensor.nbytes >= below_bytes:
            digest.update(f"{tensor.dtype} {tensor.shape}".encode())
            continue
        for block in blocks(tensor) if tensor.dtype.itemsize >= 1 else [load(tensor)]:
            digest.update(block.tobytes())
    return digest.hexdigest()
