"""A switch for debugging: write the step as each stage leaves it."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_cachefix.graph.nodes import PLACEHOLDER, made_by, read_by
from onnx_cachefix.graph.tensors import load
from onnx_cachefix.step.function import Step
from onnx_cachefix.step.ops.op import ATTRIBUTE, Op, placed

VARIABLE = "ONNX_CACHEFIX_STAGES"
SHOWN_BYTES, SHOWN_CHARACTERS = 256, 400


def show_stage(name: str, step: Step) -> None:
    """Write `NAME.onnx` into the variable's folder, if it is set. Weights become inputs, so it stays small."""
    if not (folder := os.environ.get(VARIABLE)):
        return
    step = step.copy()
    nodes = step.nodes()
    constants = [value for value in read_by(nodes) if value.const_value is not None]
    for value in constants:
        tensor = value.const_value
        value.const_value = ir.Tensor(load(tensor)) if tensor is not None and tensor.nbytes <= SHOWN_BYTES else None
    for node, held in placed(step, Op).items():
        node.attributes[ATTRIBUTE] = ir.AttrString(ATTRIBUTE, repr(held)[:SHOWN_CHARACTERS])
    for index, state in enumerate(step.states):
        state.past.name = f"past_{index}"
    inputs = [*(each.value for each in step.inputs), *(state.past for state in step.states)]
    outputs = [*step.outputs, *(state.next for state in step.states)]
    taken: set[str | None] = {None}
    for index, value in enumerate(dict.fromkeys((*inputs, *outputs, *constants, *made_by(nodes)))):
        value.name = f"{value.name or 'value'}_{index}" if value.name in taken and value.name != "" else value.name
        taken.add(value.name)
    inputs += [value for value in constants if value.const_value is None]
    shown, opsets = [value for value in constants if value.const_value is not None], {**step.opsets, PLACEHOLDER: 1}
    graph = ir.Graph(inputs, outputs, nodes=nodes, initializers=shown, opset_imports=opsets, name=name)
    Path(folder).mkdir(parents=True, exist_ok=True)
    onnx.save(ir.serde.serialize_model(ir.Model(graph, ir_version=10)), Path(folder, f"{name}.onnx"))
