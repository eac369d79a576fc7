"""A switch for debugging: write the step as each stage leaves it."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_cachefix.graph.nodes import PLACEHOLDER, operands
from onnx_cachefix.graph.tensors import load
from onnx_cachefix.step.function import Step

VARIABLE = "ONNX_CACHEFIX_STAGES"
SHOWN_BYTES = 256


def show_stage(name: str, step: Step) -> None:
    """Write `NAME.onnx` into the variable's folder, if it is set. Weights become inputs, so it stays small."""
    if not (folder := os.environ.get(VARIABLE)):
        return
    step = step.copy()
    nodes = step.nodes()
    constants = list(
        dict.fromkeys(value for node in nodes for value in operands(node) if value.const_value is not None)
    )
    for value in constants:
        tensor = value.const_value
        value.const_value = ir.Tensor(load(tensor)) if tensor is not None and tensor.nbytes <= SHOWN_BYTES else None
    for index, state in enumerate(step.states):
        state.past.name = f"past_{index}"
    inputs = [*(each.value for each in step.inputs), *(state.past for state in step.states)]
    outputs = [*step.outputs, *(state.next for state in step.states)]
    taken: set[str | None] = {None}
    for index, value in enumerate(
        dict.fromkeys((*inputs, *outputs, *constants, *(v for node in nodes for v in node.outputs)))
    ):
        value.name = f"{value.name or 'value'}_{index}" if value.name in taken and value.name != "" else value.name
        taken.add(value.name)
    graph = ir.Graph(
        [*inputs, *(value for value in constants if value.const_value is None)],
        outputs,
        nodes=nodes,
        initializers=[value for value in constants if value.const_value is not None],
        opset_imports={**step.opsets, PLACEHOLDER: 1},
        name=name,
    )
    Path(folder).mkdir(parents=True, exist_ok=True)
    onnx.save(ir.serde.serialize_model(ir.Model(graph, ir_version=10)), Path(folder, f"{name}.onnx"))
