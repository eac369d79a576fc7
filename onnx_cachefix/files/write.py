"""Write a model, streaming its weights into a data file when they are external."""

import errno
import os
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.graph.tensors import Derived, blocks, load, raw_bytes, shape_of

# Smaller tensors stay in the graph, where shape inference can read them.
EXTERNAL_BYTES = 1024
# Protobuf stops at 2 GiB, and the nodes need room too.
MAX_INLINE_BYTES = 1900 << 20
# A page, so that onnxruntime can map each large weight where it lies.
LARGE_BYTES, LARGE_ALIGNMENT, SMALL_ALIGNMENT = 1 << 20, 4096, 64
COPY_BYTES = 32 << 20
NO_KERNEL_COPY = (errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)


def weights_of(model: ir.Model) -> list[ir.TensorProtocol]:
    return [value.const_value for value in model.graph.initializers.values() if value.const_value is not None]


def needs_data_file(model: ir.Model, *, source_had_one: bool) -> bool:
    sizes = [tensor.nbytes for tensor in weights_of(model)]
    return max(sizes, default=0) >= EXTERNAL_BYTES and (source_had_one or sum(sizes) > MAX_INLINE_BYTES)


def write(model: ir.Model, path: Path, data_name: str | None) -> None:
    """`data_name` names a file beside `path` for the weights."""
    tensors = dict(zip(model.graph.initializers.values(), weights_of(model), strict=True))
    total = sum(tensor.nbytes for tensor in tensors.values())
    outside = {value: tensor for value, tensor in tensors.items() if data_name and tensor.nbytes >= EXTERNAL_BYTES}
    if data_name:
        with (path.parent / data_name).open("wb") as file:
            for value, tensor in outside.items():
                progress.advance("Writing weights", file.tell() / total)
                file.write(bytes(-file.tell() % (LARGE_ALIGNMENT if tensor.nbytes >= LARGE_BYTES else SMALL_ALIGNMENT)))
                value.const_value = ir.ExternalTensor(
                    data_name,
                    file.tell(),
                    tensor.nbytes,
                    tensor.dtype,
                    shape=ir.Shape(shape_of(tensor)),
                    name=str(value.name),
                )
                _append(tensor, file)
    for value, tensor in tensors.items():
        if value not in outside and isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.Tensor(load(tensor), tensor.dtype)
    path.write_bytes(ir.serde.serialize_model(model).SerializeToString(deterministic=True))


def _append(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    if isinstance(tensor, Derived):
        for block in blocks(tensor):
            file.write(block.tobytes())
    elif isinstance(tensor, ir.ExternalTensor):
        with Path(tensor.location).open("rb") as source:
            for done in range(0, tensor.nbytes, COPY_BYTES):
                _copy(source, (tensor.offset or 0) + done, min(COPY_BYTES, tensor.nbytes - done), file)
    else:
        file.write(raw_bytes(tensor))


def _copy(source: BinaryIO, offset: int, count: int, file: BinaryIO) -> None:
    file.flush()
    start, copied = file.tell(), 0
    if hasattr(os, "copy_file_range"):
        try:
            copied = os.copy_file_range(source.fileno(), file.fileno(), count, offset, start)
        except OSError as error:
            if error.errno not in NO_KERNEL_COPY:
                raise
    file.seek(start + copied)
    source.seek(offset + copied)
    if copied + file.write(source.read(count - copied)) != count:
        raise OSError(errno.EIO, "the source's data file became shorter while it was read")
