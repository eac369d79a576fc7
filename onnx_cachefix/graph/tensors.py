"""Tensor data, read and rearranged in bounded pieces so that no weight is ever held whole."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]
FLOAT, FLOAT16, BFLOAT16, INT64 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.INT64
HALF = (FLOAT16, BFLOAT16)
FLOATS = (*HALF, FLOAT, ir.DataType.DOUBLE)
INDEX_TYPES = (INT64, ir.DataType.INT32)
# Where a Slice ends that takes all the rest.
END = np.iinfo(np.int64).max
# How far from a line float32 leaves a row of numbers that was computed as one.
LINEAR_ERROR = 1e-6
BLOCK_ELEMENTS = 1 << 21
# The matrix is read once for each stripe of its columns, so this trades memory for time.
STRIPE_BYTES = 128 << 20
# A tile of this many rows is turned within the CPU's cache.
TILE_ROWS = 64


class Derived(ir.LazyTensor):
    """A weight that is computed from others, block by block, while it is written."""

    def __init__(self, make_blocks: Callable[[], Iterator[Array]], dtype: ir.DataType, shape: Sequence[int]) -> None:
        def whole() -> ir.TensorProtocol:
            parts = [block.ravel() for block in make_blocks()]
            return ir.Tensor((parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(shape), dtype)

        super().__init__(whole, dtype, ir.Shape(shape))
        self.make_blocks = make_blocks


def zeros(element: ir.DataType, shape: Sequence[int]) -> Derived:
    return Derived(lambda: (np.zeros(shape[1:], element.numpy()) for _ in range(shape[0])), element, shape)


def type_name(element: ir.DataType | None) -> str:
    name = "unknown" if element is None else element.name.lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def shape_of(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    return tuple(tensor.shape.numpy())


def raw_bytes(tensor: ir.TensorProtocol) -> bytes:
    if not isinstance(tensor, ir.ExternalTensor):
        return bytes(tensor.tobytes())
    with Path(tensor.location).open("rb") as file:
        file.seek(tensor.offset or 0)
        return file.read(tensor.nbytes)


def load(tensor: ir.TensorProtocol) -> Array:
    """The whole tensor. Read, not mapped: onnx-ir's maps keep a descriptor open for every tensor."""
    if not isinstance(tensor, ir.ExternalTensor):
        return np.asarray(tensor.numpy())
    if tensor.dtype.itemsize >= 1:
        return np.frombuffer(raw_bytes(tensor), tensor.dtype.numpy()).reshape(shape_of(tensor))
    proto = onnx.TensorProto(data_type=tensor.dtype.value, dims=shape_of(tensor), raw_data=raw_bytes(tensor))
    return onnx.numpy_helper.to_array(proto)


def blocks(tensor: ir.TensorProtocol, size: int = BLOCK_ELEMENTS) -> Iterator[Array]:
    """The elements in order, `size` at a time. A derived tensor chooses its own block size."""
    if isinstance(tensor, Derived):
        yield from (block.ravel() for block in tensor.make_blocks())
    elif isinstance(tensor, ir.ExternalTensor):
        with Path(tensor.location).open("rb") as file:
            file.seek(tensor.offset or 0)
            for start in range(0, tensor.size, size):
                count = min(size, tensor.size - start)
                yield np.frombuffer(file.read(int(count * tensor.dtype.itemsize)), tensor.dtype.numpy())
    else:
        flat = load(tensor).ravel()
        yield from (flat[start : start + size] for start in range(0, flat.size, size))


def regrouped(pieces: Iterator[Array], size: int) -> Iterator[Array]:
    """The same elements in blocks of exactly `size`, but for the last."""
    rest: Array | None = None
    for piece in pieces:
        rest = piece if rest is None or not rest.size else np.concatenate([rest, piece])
        while rest.size >= size:
            yield rest[:size]
            rest = rest[size:]
    if rest is not None and rest.size:
        yield rest


def uniform_value(tensor: ir.TensorProtocol) -> float | None:
    """The number that all elements equal, if there is one."""
    first = None
    for block in blocks(tensor, 1 << 16):
        first = block[0] if first is None else first
        if (block != first).any():
            return None
    return None if first is None else float(first)


class Transposed(Derived):
    """A matrix that is another one with its axes swapped."""

    def __init__(self, original: ir.TensorProtocol) -> None:
        super().__init__(lambda: _columns(original), original.dtype, shape_of(original)[::-1])
        self.original = original


def transposed(matrix: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return the transpose, without reading anything yet."""
    return matrix.original if isinstance(matrix, Transposed) else Transposed(matrix)


def rows_of(matrix: ir.TensorProtocol, count: int) -> Iterator[Array]:
    """Yield the matrix `count` rows at a time. A stack's matrices follow each other."""
    width = shape_of(matrix)[-1]
    for block in regrouped(blocks(matrix, count * width), count * width):
        yield block.reshape(-1, width)


def matrices_of(stack: ir.TensorProtocol) -> Iterator[Array]:
    """Yield each matrix in turn."""
    return rows_of(stack, shape_of(stack)[1])


def copy_transposed(source: Array, target: Array) -> None:
    """Set `target` to the transpose of `source`. numpy alone misses the cache on each element."""
    for start in range(0, len(source), TILE_ROWS):
        target[:, start : start + TILE_ROWS] = source[start : start + TILE_ROWS].T


def _columns(matrix: ir.TensorProtocol) -> Iterator[Array]:
    height, width = shape_of(matrix)
    count = max(1, STRIPE_BYTES * width // matrix.nbytes)
    # numpy moves plain integers faster than bfloat16.
    raw = f"u{int(matrix.dtype.itemsize)}"
    for first in range(0, width, count):
        stripe, done = np.empty((min(count, width - first), height), raw), 0
        for rows in rows_of(matrix, max(1, BLOCK_ELEMENTS // width)):
            copy_transposed(rows.view(raw)[:, first : first + count], stripe[:, done : done + len(rows)])
            done += len(rows)
        yield stripe.view(matrix.dtype.numpy())


def stacked(tensors: Sequence[ir.TensorProtocol]) -> Derived:
    """Return tensors of one shape and type as a stack, without reading anything yet."""
    shape = len(tensors), *shape_of(tensors[0])
    return Derived(lambda: (block for each in tensors for block in blocks(each)), tensors[0].dtype, shape)


def side_by_side(tensors: Sequence[ir.TensorProtocol]) -> Derived:
    """Return matrices of one height as one, which is put together as it is read."""
    width = sum(shape_of(tensor)[1] for tensor in tensors)

    def make_blocks() -> Iterator[Array]:
        streams = [rows_of(tensor, max(1, BLOCK_ELEMENTS // width)) for tensor in tensors]
        return map(np.hstack, zip(*streams, strict=True))

    return Derived(make_blocks, tensors[0].dtype, (shape_of(tensors[0])[0], width))
