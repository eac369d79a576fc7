"""The design's own promises: layers, one meaning for each name, and a target or an Op in one place."""

import ast
import inspect
import re
from collections import Counter
from dataclasses import dataclass, fields, replace

import numpy as np
import onnx
import pytest
from support import LLAMA, ROOT, assert_matches, open_session

import onnx_cachefix
from onnx_cachefix.cli import commands
from onnx_cachefix.conventions.masked import RightPaddedCall
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import kind, operand
from onnx_cachefix.graph.values import dims
from onnx_cachefix.lowering.standard import STANDARD
from onnx_cachefix.ops.op import Op
from onnx_cachefix.options import Options
from onnx_cachefix.targets.passes import COMMON_PASSES
from onnx_cachefix.targets.table import TARGETS
from onnx_cachefix.targets.target import Target
from onnx_cachefix.targets.text_only import as_text_only, text_only_obstacle

PACKAGE = ROOT / "onnx_cachefix"
MODULES = {
    path: ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or "__" not in path.name
}
# Each may import only those before it.
LAYERS = [
    *(
        "version",
        "errors",
        "progress",
        "options",
        "graph",
        "operators",
        "files",
        "step",
        "interface",
        "run",
        "ops",
        "tokens",
    ),
    *("frontends", "mixers", "program", "analysis", "fusions", "weights", "conventions", "lowering", "targets"),
    *("report", "verification", "api", "cli"),
]


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_layers(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".") for alias in node.names)
            yield from (name.split(".")[1] for name in names if name.startswith("onnx_cachefix."))


def test_imports_follow_the_pipeline():
    against = [
        (str(path.relative_to(PACKAGE)), layer)
        for path, tree in MODULES.items()
        for layer in imported_layers(tree)
        if LAYERS.index(layer) > LAYERS.index(layer_of(path))
    ]

    assert not against


def test_no_two_classes_share_a_name():
    classes = (node for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef))

    assert not [name for name, count in Counter(node.name.lstrip("_") for node in classes).items() if count > 1]


def test_only_the_targets_ask_which_target_is_meant():
    asking = re.compile(r"\.target (==|!=|in|not in|is)\b|\.target (==|!=) |\bTARGETS\b|isinstance\([\w.]+, \w*Call\b")
    outside = (path for path in MODULES if layer_of(path) != "targets" and path.name != "legacy.py")

    assert not [path.name for path in outside if asking.search(path.read_text())]


def test_the_command_and_python_have_the_same_flags():
    keywords = list(inspect.signature(onnx_cachefix.fix).parameters)
    flags = set(inspect.signature(commands.fix).parameters) - {
        "model",
        "output",
        "no_verify",
        "as_json",
        "quiet",
        "version",
    }

    assert keywords == ["source", "output", *(each.name for each in fields(Options))]
    assert flags == set(keywords[2:]) - {"verify"}


def test_a_new_target(monkeypatch, out):
    """A plain file with Hugging Face's inputs, whose caches stay in place, in standard operators."""
    target = Target(
        passes=(as_text_only, *COMMON_PASSES),
        convention=lambda program, sizes, *_: RightPaddedCall(program, sizes),
        lowerings=STANDARD,
        obstacle=text_only_obstacle,
    )
    monkeypatch.setitem(TARGETS, "masked", target)

    report = onnx_cachefix.fix(LLAMA.model, out, target="masked")

    assert report["verified"] and onnx_cachefix.inspect(out)["target"] == "masked"
    assert [each.name for each in open_session(out).get_inputs()][1:4] == [
        "attention_mask",
        "position_ids",
        "past_key_values.0.key",
    ]
    tokens, logits, tolerance = LLAMA.reference()
    np.testing.assert_allclose(onnx_cachefix.Decoder(out, batch_size=3).feed(tokens), logits[:, -1], atol=tolerance)


@dataclass(frozen=True)
class Silu(Op):
    """(x) -> x * sigmoid(x)"""


def recognise_silu(program, options):
    for node in program.step.nodes():
        gate = operand(node, 1).producer() if kind(node) == "Mul" else None
        if kind(gate) == "Sigmoid" and gate.inputs[0] is node.inputs[0]:
            Silu().substitute(node.outputs, node.inputs[0])
    return program


def lower_silu(emitter, mapper, node, silu):
    shape = dims(node.outputs[0])
    mapper.define(node, op("com.microsoft.QuickGelu", mapper.view(operand(node, 0), shape), alpha=1.0), shape)
    emitter.needs.add("1.25.1")


def test_a_new_op(monkeypatch, out):
    target = replace(TARGETS["onnx"], passes=(*COMMON_PASSES, recognise_silu))
    monkeypatch.setitem(TARGETS, "onnx", target)
    with pytest.raises(onnx_cachefix.UnfixableError, match="no lowering for Silu"):
        onnx_cachefix.fix(LLAMA.model, out)
    monkeypatch.setitem(TARGETS, "onnx", replace(target, lowerings={**STANDARD, Silu: lower_silu}))

    report = onnx_cachefix.fix(LLAMA.model, out)

    operators = Counter(node.op_type for node in onnx.load(out).graph.node)
    assert (operators["QuickGelu"], operators["Sigmoid"], report["min_onnxruntime"]) == (2, 0, "1.25.1")
    assert_matches(out)
