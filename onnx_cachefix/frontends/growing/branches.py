"""Take apart a merged decoder, in which an input chooses between a graph with a past and one without."""

from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.files.read import Model
from onnx_cachefix.graph import build
from onnx_cachefix.graph.fold import take_branch
from onnx_cachefix.graph.nodes import kind, operand, upstream
from onnx_cachefix.operators.follow import before_views
from onnx_cachefix.step.function import Step


def branches(model: Model) -> list[Model]:
    """The model as each branch of such an If makes it, without the input that chooses. Otherwise just the model."""
    return [model] if _choice(model) is None else [_taken(model, condition) for condition in (False, True)]


def _choice(model: Model) -> ir.Node | None:
    """The one If that an input decides, if that input does nothing else."""
    nodes = upstream(model.outputs)
    found = [node for node in nodes if kind(node) == "If" and before_views(operand(node, 0)) in model.inputs]
    return found[0] if len(found) == 1 and len(before_views(operand(found[0], 0)).uses()) == 1 else None


def _taken(model: Model, condition: bool) -> Model:
    copy = Step.without_roles(model).copy()
    model = replace(model, inputs=tuple(each.value for each in copy.inputs), outputs=copy.outputs)
    choice = _choice(model)
    assert choice is not None
    flag = before_views(operand(choice, 0))
    for node in take_branch(choice, condition):
        if kind(node) == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
            build.replace(node.outputs[0], build.weight(tensor, node.outputs[0].name))
    return replace(model, inputs=tuple(value for value in model.inputs if value is not flag))
