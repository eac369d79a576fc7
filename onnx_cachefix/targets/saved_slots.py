"""The side file that keeps what an export's caches held, under the names of the fixed file's inputs."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onnx_cachefix.analysis.program import Analysis
from onnx_cachefix.frontends.source import Source
from onnx_cachefix.graph import build
from onnx_cachefix.graph.digest import file_digest
from onnx_cachefix.graph.tensors import BFLOAT16, Array
from onnx_cachefix.graph.values import dtype
from onnx_cachefix.graph.write import PRODUCER
from onnx_cachefix.run.bundle import open_fixed
from onnx_cachefix.run.ports import Interface, Port
from onnx_cachefix.targets.conventions.call import buffer_port, numbered


def slots_file(graph: Path) -> Path:
    """Return the side file's place: `fixed.caches.npz` beside `fixed.onnx` or `fixed`."""
    return graph.with_name(f"{graph.name.removesuffix('.onnx')}.caches.npz")


def slots_for(analysis: Analysis, fixed: Interface) -> dict[str, Array]:
    """Return the source's filled slots by the inputs of `fixed`, each in its input's type if numpy has that."""
    ports, found = _ports_by_buffer(fixed), {}
    for name, slots in (analysis.stored_slots or _saved_earlier(analysis.source)).items():
        element = dtype(past := ports[name].past)
        found[str(past.name)] = slots.astype(np.float32 if element == BFLOAT16 else element.numpy())
    return found


def write_slots(slots: Mapping[str, Array], graph: Path) -> None:
    """Write the side file of a graph that is written already. Unlike `np.savez`, this can sign it."""
    with zipfile.ZipFile(slots_file(graph), "w") as archive:
        for name, array in slots.items():
            np.save(content := io.BytesIO(), array)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content.getvalue())  # it has a fixed date
    sign_slots(graph)


def sign_slots(graph: Path) -> None:
    """Mark the side file as the one of this graph, as that is now."""
    with zipfile.ZipFile(slots_file(graph), "a") as archive:
        archive.comment = _signature(graph)


def has_own_slots(graph: Path) -> bool:
    """Return whether the side file is the one that was written with this very graph."""
    try:
        with zipfile.ZipFile(slots_file(graph)) as archive:
            return archive.comment == _signature(graph)
    except (OSError, zipfile.BadZipFile):
        return False


def _signature(graph: Path) -> bytes:
    return f"{PRODUCER} {file_digest(graph)}".encode()


def _ports_by_buffer(fixed: Interface) -> dict[str, Port]:
    """Return each port under the name that the default target gives it."""
    numbers = numbered(port.kind for port in fixed.ports)
    return {str(buffer_port(port.kind, next(numbers), build.twin(port.past)).past.name): port for port in fixed.ports}


def _saved_earlier(source: Source) -> dict[str, Array]:
    """Return the slots that were written with a source of our own, by the default target's names."""
    if not has_own_slots(source.model.path):
        return {}
    names = {port.past.name: name for name, port in _ports_by_buffer(open_fixed(source.model.path)).items()}
    with np.load(slots_file(source.model.path)) as saved:
        return {names[name]: saved[name] for name in saved}
