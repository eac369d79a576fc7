"""Write a model, streaming its weights into a data file when they are external."""

import contextlib
import errno
import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from onnx_cachefix import progress
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import Derived, blocks, load, raw_bytes, shape_of
from onnx_cachefix.version import __version__

PRODUCER = "onnx-cachefix"
# Smaller tensors stay in the graph, where shape inference can read them.
EXTERNAL_BYTES = 1024
# Protobuf stops at 2 GiB, and the nodes need room too.
MAX_INLINE_BYTES = 1900 << 20
# A page, so that onnxruntime can map each large weight where it lies.
LARGE_BYTES, LARGE_ALIGNMENT, SMALL_ALIGNMENT = 1 << 20, 4096, 64
# A browser reads each data file into one array, and makes none of 2 GiB.
CHUNK_BYTES = 2_000_000_000
COPY_BYTES = 32 << 20
NO_KERNEL_COPY = (errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)

# A weight by its tensor's identity, and by how often its model has held that tensor before.
Shared = tuple[int, int]
# The weights of each data file, by its name. Each is given as the values that stand for it in the models.
DataFiles = Mapping[str, Sequence[Sequence[ir.Value]]]


def plan_data_files(models: Collection[Model], name: str, *, chunked: bool = False) -> DataFiles:
    """Return the weights that leave the graphs. Chunks are `name`, `name_1`, ..., and never split a tensor."""
    holders: dict[Shared, list[ir.Value]] = defaultdict(list)
    sizes: dict[Shared, int] = {}
    for model in models:
        numbers: dict[int, Iterator[int]] = defaultdict(itertools.count)
        for value, tensor in model.constants().items():
            holders[key := (id(tensor), next(numbers[id(tensor)]))].append(value)
            sizes[key] = tensor.nbytes
    if len(models) == 1 and not any(model.data_files for model in models) and sum(sizes.values()) <= MAX_INLINE_BYTES:
        return {}
    chunks: list[list[list[ir.Value]]] = []
    end = 0
    for key, size in sizes.items():
        if size < EXTERNAL_BYTES:
            continue
        end += _padding(end, size) + size
        if not chunks or (chunked and end > CHUNK_BYTES):
            chunks.append([])
            end = size
        chunks[-1].append(holders[key])
    return {f"{name}_{index}" if index else name: chunk for index, chunk in enumerate(chunks)}


def exceeds_a_chunk(model: Model) -> list[str]:
    """Return the names of the weights that are larger than a chunk by themselves."""
    return [str(value.name) for value, tensor in model.constants().items() if tensor.nbytes > CHUNK_BYTES]


def _padding(offset: int, size: int) -> int:
    return -offset % (LARGE_ALIGNMENT if size >= LARGE_BYTES else SMALL_ALIGNMENT)


def write(models: Mapping[Path, Model], data_files: DataFiles) -> None:
    """Write assembled models into one folder, and their data files beside them. That uses the models up."""
    tensors = {value: tensor for model in models.values() for value, tensor in model.constants().items()}
    folder, total, done = next(iter(models)).parent, sum(tensor.nbytes for tensor in tensors.values()), 0
    for name, weights in data_files.items():
        with (folder / name).open("wb") as file:
            for values in weights:
                progress.advance("Writing weights", done / total)
                tensor = tensors[values[0]]
                file.write(bytes(_padding(file.tell(), tensor.nbytes)))
                for value in values:
                    shape = ir.Shape(shape_of(tensors.pop(value)))
                    value.const_value = ir.ExternalTensor(
                        name, file.tell(), tensor.nbytes, tensor.dtype, shape=shape, name=str(value.name)
                    )
                _append(tensor, file)
                done += tensor.nbytes * len(values)
    for value, tensor in tensors.items():
        if isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.Tensor(load(tensor), tensor.dtype)
    for path, model in models.items():
        path.write_bytes(ir.serde.serialize_model(_attach(model)).SerializeToString(deterministic=True))


def _attach(model: Model) -> ir.Model:
    nodes, constants = upstream(model.outputs), list(model.constants())
    for value in (value for value in model.inputs if value.name in model.defaults):
        value.const_value = model.defaults[str(value.name)]
        constants.append(value)
    used = {node.domain for node in ir.traversal.RecursiveGraphIterator(nodes)} | {""}  # type: ignore[arg-type]
    imports = {domain: model.opsets.get(domain, 1) for domain in sorted(used)}
    graph = ir.Graph(
        model.inputs, model.outputs, nodes=nodes, initializers=constants, opset_imports=imports, name="main_graph"
    )
    producer: dict[str, Any] = {"producer_name": PRODUCER, "producer_version": __version__}
    return ir.Model(graph, ir_version=model.ir_version, metadata_props=dict(model.metadata), **producer)


def names_us_as_producer(path: Path) -> bool:
    """Return whether the file begins as ours do: with two bytes for its IR version, and then our name."""
    field = onnx.ModelProto(producer_name=PRODUCER).SerializeToString()
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(file.read(2 + len(field))[2:] == field)
    return False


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
