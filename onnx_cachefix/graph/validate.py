"""Refuse a damaged or unreasonable ModelProto, or data outside the model's folder, before anything relies on it."""

import graphlib
import math
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir

from onnx_cachefix.graph.ort import CPU, ERRORS, one_node_model, ort, quiet_options

LFS_POINTER = b"version https://git-lfs"
SHARED_BLOB = re.compile(r"blobs/([0-9a-f]{2})/\1[0-9a-f]{62}")
OLDEST_OPSET = 13
MAX_NESTING = 24
MAX_NODES = 1_000_000
ATTRIBUTE_TYPES = {
    ir.AttributeType[name] for name in ("FLOAT", "INT", "STRING", "TENSOR", "GRAPH", "FLOATS", "INTS", "STRINGS")
}
# By a file's producer, why it may read a value that nothing defines.
KNOWN_CAUSES = {
    "pytorch": "onnxscript 0.5.6 is known to write such files: export again with another version of it",
    "onnxruntime-genai": "onnxruntime-genai's builder writes such files for a precision that it does not support on a "
    "provider, such as fp32 on cuda: build it again with -e cpu, or with -p fp16",
}


class _Undefined(Exception):
    """The name of a value that is read but never defined."""


class Damaged(Exception):
    """What is wrong with the file, as the rest of a sentence that begins with its name."""


def validate(model: onnx.ModelProto) -> None:
    if not model.graph.node or not model.graph.output or not model.opset_import:
        raise Damaged("holds no ONNX graph. Pass the .onnx file that the exporter wrote")
    _check_text(model)
    _check_opset(model)
    _check_expansion(model)
    if model.graph.sparse_initializer:
        raise Damaged("has sparse initializers, which are not supported. Export it with dense weights")
    try:
        known = _check_graph(model.graph, set())
        for function in model.functions:
            _check_defined(function.node, function.input, function.output, set())
    except _Undefined as name:
        advice = KNOWN_CAUSES.get(model.producer_name, "The program that wrote it has left a node out: export it again")
        raise Damaged(f"is not a valid graph: '{name}' is read but never defined. {advice}") from None
    if len(known) > 2 * MAX_NODES:
        raise Damaged(f"has more than {2 * MAX_NODES:,} values, which is past this tool's limit")
    for tensor in _all_tensors(model):
        _check_tensor(tensor)
    for node in all_nodes(model):
        if any(found.type not in ATTRIBUTE_TYPES for found in node.attribute):
            raise Damaged(f"has an attribute of an unknown or unsupported type on node '{node.name}'. Export it again")


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [found.g for found in node.attribute if found.HasField("g")]


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from _all_nodes(graph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for holder in (model.graph.node, *(function.node for function in model.functions)):
        yield from _all_nodes(holder)


def _all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in all_nodes(model):
        for found in node.attribute:
            yield from found.tensors
            yield from found.g.initializer
            if found.HasField("t"):
                yield found.t


def _check_text(model: onnx.ModelProto) -> None:
    """protobuf hands over bytes where a name is not UTF-8."""
    texts = [entry.domain for entry in model.opset_import]
    texts += [text for entry in model.metadata_props for text in (entry.key, entry.value)]
    texts += [tensor.name for tensor in _all_tensors(model)]
    texts += [entry.value for tensor in _all_tensors(model) for entry in tensor.external_data]
    for value in (*model.graph.input, *model.graph.output):
        texts += [value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim)]
    for node in all_nodes(model):
        texts += [node.name, node.op_type, node.domain, *node.input, *node.output, *(a.name for a in node.attribute)]
    if not all(isinstance(text, str) for text in texts):
        raise Damaged("is damaged: a name in it is not UTF-8 text. Export or copy it again")


@cache
def can_load(opset: int) -> bool:
    if opset > onnx.defs.onnx_opset_version():
        return False
    try:
        ort.InferenceSession(one_node_model("Neg", opset), quiet_options(), [CPU], enable_fallback=False)
    except ERRORS:
        return False
    return True


def _check_opset(model: onnx.ModelProto) -> None:
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if opset < OLDEST_OPSET:
        raise Damaged(f"uses opset {opset}. Export it again with opset {OLDEST_OPSET} or later")
    if not can_load(opset):
        raise Damaged(
            f"uses opset {opset}, which is newer than onnxruntime {ort.__version__} with onnx {onnx.__version__} "
            "can load. Upgrade them, or export with an older opset"
        )


def _check_expansion(model: onnx.ModelProto) -> None:
    """Bound what inlining would produce: a few nested functions can stand for billions of nodes."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    measured: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Sequence[onnx.NodeProto], depth: int) -> tuple[int, int]:
        count = height = 0
        for node in nodes if depth <= MAX_NESTING else ():
            parts = [measure(graph.node, depth + 1) for graph in _subgraphs(node)]
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in measured:
                    measured[key] = measure(functions[key].node, depth + 1)
                parts.append(measured[key])
            count += 1 + sum(inner for inner, _ in parts)
            height = max([height, *(inner + 1 for _, inner in parts)])
        if depth + height > MAX_NESTING:
            raise Damaged(f"nests functions or subgraphs more than {MAX_NESTING} deep, which is past this tool's limit")
        if count > MAX_NODES:
            raise Damaged(f"has more than {MAX_NODES:,} nodes once inlined, which is past this tool's limit")
        return count, height

    measure(model.graph.node, 0)


def _check_graph(graph: onnx.GraphProto, outer: set[str]) -> set[str]:
    given = {*(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}
    return _check_defined(graph.node, given, [value.name for value in graph.output], outer)


def _check_defined(
    nodes: Sequence[onnx.NodeProto], given: Iterable[str], results: Iterable[str], outer: set[str]
) -> set[str]:
    own = set(given)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        if not any(node.output):
            raise Damaged(f"is not a valid graph: node '{node.name}' has no output. Export it again")
        for name in filter(None, node.output):
            if name in producers or name in own:
                raise Damaged(f"is not a valid graph: it defines '{name}' twice. Export it again")
            producers[name] = index
    known = outer | own | producers.keys()
    for name in (*(name for node in nodes for name in node.input if name), *results):
        if name not in known:
            raise _Undefined(name)
    needs = {}
    for index, node in enumerate(nodes):
        for graph in _subgraphs(node):
            _check_graph(graph, known)
        needs[index] = {producers[name] for name in _names_read(node) if name in producers}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        name = nodes[error.args[1][0]].output[0]
        raise Damaged(f"is not a valid graph: it has a cycle through '{name}'. Export it again") from None
    return known


def _names_read(node: onnx.NodeProto) -> set[str]:
    """What a node reads from its own graph. A subgraph's own values hide outer ones of their names."""
    names = set(node.input)
    for graph in _subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        names.update(*(_names_read(inner) - own for inner in graph.node))
    return names


def _byte_count(tensor: onnx.TensorProto) -> int:
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def _check_tensor(tensor: onnx.TensorProto) -> None:
    try:
        expected = _byte_count(tensor)
    except (ValueError, TypeError):
        raise Damaged(f"has a tensor, '{tensor.name}', that is not of a numeric type. Export it again") from None
    whole = min(tensor.dims, default=0) >= 0 and len(tensor.dims) <= 32
    if whole and tensor.data_location != onnx.TensorProto.EXTERNAL:
        try:
            if tensor.HasField("raw_data"):
                whole = len(tensor.raw_data) == expected
            else:
                onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError):
            whole = False
    if not whole:
        raise Damaged(
            f"is damaged: tensor '{tensor.name}' declares the shape {list(tensor.dims)}, which is not what it holds. "
            "Export or copy it again"
        )


def resolve_external_data(model: onnx.ModelProto, path: Path) -> set[Path]:
    """Point each external tensor at the real path of its file. Returns those files, as named and as resolved.

    This check replaces that of onnx-ir, which refuses hard links and the Hugging Face cache.
    """
    resolved: dict[str, Path] = {}
    for tensor in _all_tensors(model):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in resolved:
            resolved[location] = _locate(location, path)
        offset = _check_extent(tensor, entries, resolved[location])
        del tensor.external_data[:]
        for key, value in (("location", _as_text(resolved[location])), ("offset", offset)):
            tensor.external_data.add(key=key, value=str(value))
    return {*resolved.values(), *(path.parent / location for location in resolved)}


def _as_text(path: Path) -> str:
    """Protobuf holds UTF-8 alone, and a path may be any bytes."""
    return os.fsencode(path).hex()


def real_location(stored: str) -> str:
    return os.fsdecode(bytes.fromhex(stored))


def _locate(location: str, model: Path) -> Path:
    outside = Damaged(
        f"keeps weights in '{location}', which leads out of its folder, so they were not read. "
        "Copy the model and its data into one folder, as plain files"
    )
    spelled = PureWindowsPath(location)  # understands both kinds of separator, and drives
    climbs = posixpath.normpath(spelled.as_posix()).partition("/")[0] == ".."
    if not location or "\0" in location or spelled.anchor or climbs:
        raise outside
    real = Path(os.path.realpath(model.parent / location))
    if not _belongs_with(real, model):
        raise outside
    if not real.is_file():
        raise Damaged(f"keeps weights in '{location}', which is missing. Put that file beside the model")
    real.open("rb").close()  # its weights are read much later, where a failure would blame something else
    return real


def _belongs_with(real: Path, model: Path) -> bool:
    """Return whether a data file lies in the model's folder, or where a Hugging Face cache keeps that folder's files.

    There each file is a link into `CACHE/REPOSITORY/blobs`, and may link on to `CACHE/blobs`, which repositories share.
    """
    folders = [model.parent.resolve()]
    while model.is_symlink():
        model = folders[-1] / model.readlink()
        folders.append(model.parent.resolve())
    caches = [folder.parent.parent for folder in folders[1:] if folder.name == "blobs"]
    in_caches = [real.relative_to(cache).as_posix() for cache in caches if real.is_relative_to(cache)]
    return real.is_relative_to(folders[0]) or real.parent in folders or any(map(SHARED_BLOB.fullmatch, in_caches))


def _check_extent(tensor: onnx.TensorProto, entries: dict[str, str], file: Path) -> int:
    needed = _byte_count(tensor)
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
    except ValueError:
        offset = length = -1
    if offset < 0 or length < needed:
        raise Damaged(
            f"is damaged: tensor '{tensor.name}' declares the shape {list(tensor.dims)}, which is more than it holds. "
            "Export or copy it again"
        )
    if offset + needed > file.stat().st_size:
        with file.open("rb") as data:
            is_pointer = data.read(64).startswith(LFS_POINTER)
        problem = (
            "is a Git LFS pointer. Run `git lfs pull`" if is_pointer else "is truncated. Copy or download it again"
        )
        raise Damaged(f"keeps tensor '{tensor.name}' in '{entries['location']}', which {problem}")
    return offset
