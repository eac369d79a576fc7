"""Formats 1 and 2, and files fixed by hand, store no interface. Only here is one guessed from names."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.graph.nodes import attribute, upstream
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import declared_shape
from onnx_cachefix.run.metadata import Metadata
from onnx_cachefix.run.ports import Interface, Padding, Port
from onnx_cachefix.step.inputs import CACHE, Input, Role
from onnx_cachefix.step.ops.op import PortKind
from onnx_cachefix.step.uses import logits_first


def legacy_context_file(path: Path) -> Path:
    return path.with_suffix(".context.onnx")


def guess_interface(model: Model, metadata: Metadata, linked: Sequence[Model]) -> Interface:
    """Raises `KeyError` or `ValueError` if the recorded roles do not fit the file."""
    outputs = {str(value.name): value for value in model.outputs}
    evicting = (node for node in upstream(model.outputs) if attribute(node, "sliding_window_cache"))
    windows = {past: attribute(node, "local_window_size") for node in evicting for past in node.inputs[3:5]}
    is_masked = any(str(value.name).startswith("past_key_values.") for value in model.inputs)
    padding = (Padding.RIGHT if metadata.target == "genai" else Padding.LEFT) if is_masked else None
    ports = {}
    for value in model.inputs:
        name = str(value.name)
        present = outputs.get(f"present_{name}") or outputs.get(name.replace("past_key_values.", "present.", 1))
        if present is not None and (len(value.shape or ()) == 4 or name.startswith("state_")):
            ports[value] = Port(_kind(value), value, present, padding is not Padding.LEFT, windows.get(value))
    handed_on = {value.name for each in linked for value in each.outputs}
    given = (value for each in (*linked, model) for value in each.inputs)
    fed = {str(value.name): value for value in given if value not in ports and value.name not in handed_on}
    roles = metadata.roles or _guess_roles(model, list(fed.values()))
    results = [value for value in model.outputs if all(value is not port.present for port in ports.values())]
    lengths = [declared_shape(port.past)[2] for port in ports.values() if port.is_cache and port.window is None]
    return Interface(
        inputs=tuple(Input(fed[name], Role(role)) for name, role in roles.items()),
        results=logits_first(model.inputs, results),
        ports=tuple(ports.values()),
        cache_length=min((each for each in lengths if isinstance(each, int)), default=metadata.cache_length),
        padding=padding,
        takes_batched_chunks=padding is not Padding.RIGHT,
    )


def _kind(past: ir.Value) -> PortKind:
    if str(past.name).startswith("state_"):
        return PortKind.SLOTS if CACHE in declared_shape(past) else PortKind.OTHER
    return PortKind.VALUES if str(past.name).startswith("value") or str(past.name).endswith("value") else PortKind.KEYS


def _guess_roles(model: Model, values: list[ir.Value]) -> dict[str, str]:
    """The roles in a file that records none: token ids and positions, and in a folder a mask."""
    used = model.used_values()
    roles = {str(value.name): str(Role.UNUSED) for value in values}
    has_mask = any(value.name == "attention_mask" and value in used for value in values)
    driving = [
        v for v in values if v.name != "attention_mask" and (v in used or (has_mask and v.name == "position_ids"))
    ]
    if len(driving) == 2 and not any(value.dtype in FLOATS for value in driving):
        # Token ids have more axes than their positions. Where both have two, the name decides.
        tokens, position = sorted(driving, key=lambda value: (-len(value.shape or ()), "pos" in str(value.name)))
        roles[str(tokens.name)] = Role.TOKENS
        roles[str(position.name)] = Role.POSITIONS if position.shape else Role.START
    return roles | ({"attention_mask": Role.SLOT_MASK} if has_mask else {})
