"""Resolve external data to real files, and never outside the model's folder."""

import os
import posixpath
from pathlib import Path, PureWindowsPath

import onnx

from onnx_cachefix.files.validate import Damaged, all_tensors, byte_count

LFS_POINTER = b"version https://git-lfs"


def resolve_external_data(model: onnx.ModelProto, path: Path) -> set[Path]:
    """Point each external tensor at the real path of its file. Returns those files, as named and as resolved.

    This check replaces that of onnx-ir, which refuses hard links and the Hugging Face cache.
    """
    resolved: dict[str, Path] = {}
    for tensor in all_tensors(model):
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
    # In a Hugging Face cache the model and its data are both links into one folder of blobs.
    if not real.is_relative_to(model.parent.resolve()) and real.parent != model.resolve().parent:
        raise outside
    if not real.is_file():
        raise Damaged(f"keeps weights in '{location}', which is missing. Put that file beside the model")
    return real


def _check_extent(tensor: onnx.TensorProto, entries: dict[str, str], file: Path) -> int:
    needed = byte_count(tensor)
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
