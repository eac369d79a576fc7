"""Resolve external data to real files, and never outside the model's folder."""

import os
import posixpath
import re
from pathlib import Path, PureWindowsPath

import onnx

from onnx_cachefix.files.validate import Damaged, all_tensors, byte_count

LFS_POINTER = b"version https://git-lfs"
SHARED_BLOB = re.compile(r"blobs/([0-9a-f]{2})/\1[0-9a-f]{62}")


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
