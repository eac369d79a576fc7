"""Account for the parameters that torch lists. A layer that works on the previous call is skipped in the first one."""

import re
from collections import Counter
from collections.abc import Iterator

from onnx_cachefix.files.read import Model
from onnx_cachefix.frontends.frozen.signature import Signature
from onnx_cachefix.graph.nodes import upstream
from onnx_cachefix.graph.paths import readers, stored_constants
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import dims, is_static, size
from onnx_cachefix.step.function import Step, main_input
from onnx_cachefix.step.inputs import Role
from onnx_cachefix.step.samples import vocabulary


def lost_layers(model: Model, step: Step, signature: Signature) -> list[str]:
    """Return the layers that have left the graph from a module that runs, where nothing could stand for them.

    torch lists no shapes, so this counts. A tied or merged parameter leaves a constant with one more reader.
    """
    if not _is_whole_model(step):
        return []
    reading, uses, unnamed = readers(upstream(model.outputs)), Counter[str](), 0
    for value in stored_constants(model.outputs):
        origins = {str(value.name), *signature.folded_from.get(str(value.name), ())}
        uses.update(dict.fromkeys(origins & signature.parameters, len(reading[value])))
        is_traced = len(origins) > 1 or not origins.isdisjoint(signature.parameters | signature.others)
        unnamed += not is_traced and value.dtype in FLOATS and size(value) > 1
    # An older optimiser leaves no notes of what it folds.
    if unnamed and not signature.folded_from:
        return []
    running = {module for name in uses for module in _modules(name)}
    lost = sorted(name for name in signature.parameters if _parent(name) not in running)
    # With a whole part missing, such as a vision tower, the export is of one part, and spare layers are no surprise.
    if any(_parent(_parent(name)) not in running for name in lost):
        return []
    # A layer that runs under another number is optional, as the key projections are where layers share a cache.
    optional = set(map(_unnumbered, running))
    lost = [name for name in lost if _unnumbered(_parent(name)) not in optional]
    stand_ins = unnamed + uses.total() - len(uses)
    return list(dict.fromkeys(map(_parent, lost))) if len(lost) > stand_ins else []


def _is_whole_model(step: Step) -> bool:
    """Whether it goes from token ids to their logits. If not, it may well leave out the embedding or the head."""
    main, logits = main_input(step.inputs), step.outputs[0]
    return main.role is Role.TOKENS and is_static(logits) and dims(logits)[-1:] == (vocabulary(step, main),)


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _modules(name: str) -> Iterator[str]:
    while name:
        yield (name := _parent(name))
