"""The design's own promises: layers, one meaning for each name, and a target or an Op in one place."""

import ast
import inspect
import re
import shutil
from collections import Counter
from dataclasses import dataclass, fields, replace

import make
import numpy as np
import onnx
import pytest
import synthetic
from support import FIXTURES, LLAMA, ROOT, assert_matches, code_block, open_session, save, save_external

import onnx_cachefix
from onnx_cachefix.cli import commands
from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import kind, operand, upstream
from onnx_cachefix.graph.values import dims
from onnx_cachefix.operators import table
from onnx_cachefix.operators.elementwise import elementwise
from onnx_cachefix.operators.table import TABLE
from onnx_cachefix.options import Options
from onnx_cachefix.run import purposes
from onnx_cachefix.run.bundle import Member, open_fixed
from onnx_cachefix.step.ops.op import Op
from onnx_cachefix.targets import finish
from onnx_cachefix.targets.conventions.masked import RightPaddedCall
from onnx_cachefix.targets.lowering.standard import STANDARD
from onnx_cachefix.targets.passes import COMMON_PASSES
from onnx_cachefix.targets.table import TARGETS
from onnx_cachefix.targets.target import Target
from onnx_cachefix.targets.text_only import as_text_only, text_only_obstacle
from onnx_cachefix.verification.summary import summarise

PACKAGE = ROOT / "onnx_cachefix"
MODULES = {
    path: ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or "__" not in path.name
}
# Each may import only those before it.
LAYERS = [
    *("version", "errors", "progress", "options", "graph", "operators", "step", "run", "frontends", "analysis"),
    *("weights", "targets", "verification", "api", "cli"),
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


def test_each_fixture_has_a_recipe_or_an_origin():
    origins, speech = (FIXTURES / "README.md").read_text(), (FIXTURES / "export_speech.py").read_text()
    folders = [path.parent for path in FIXTURES.glob("*/*/model.onnx")]

    def is_explained(folder):
        has_recipe = f'"{folder.name}"' in speech if folder.parent.name == "speech" else folder.name in make.CASES
        return has_recipe or f"`{folder.parent.name}/{folder.name}`" in origins

    assert folders and not [folder.name for folder in folders if not is_explained(folder)]


def fix_with(extra, out):
    """Fix an export of several rows and tokens that applies `extra` to its embeddings, and free all its sizes."""
    spec = synthetic.Spec(layers=1, batch=2, tokens=3, extra=extra, signature=True)
    return onnx_cachefix.fix(save(synthetic.build(spec), out.with_name("model.onnx")), out, strict=True)


def test_a_new_elementwise_operator_is_one_line(monkeypatch, out):
    monkeypatch.delitem(TABLE, "Mish")
    with pytest.raises(onnx_cachefix.UnfixableError, match=r"Mish .* is not known"):
        fix_with(lambda g, x: g.Mish(x), out)

    monkeypatch.setitem(TABLE, "Mish", elementwise())

    assert fix_with(lambda g, x: g.Mish(x), out)["verification"]["batch_sizes"][-1] >= 3


def test_any_other_new_operator_is_one_row(monkeypatch, out):
    """The row is the manual's, run as it stands there."""

    def determinants(g, x):
        return g.Tile(g.Det(g.Reshape(g.Tanh(x), [0, 0, 4, 2, 2])), [1, 1, 4])

    with pytest.raises(onnx_cachefix.UnfixableError, match=r"Det .* is not known"):
        fix_with(determinants, out)
    monkeypatch.setitem(TABLE, "Det", None)  # so that it goes again after this test

    exec(code_block("docs/architecture.md", "python"), {**vars(table)})

    assert fix_with(determinants, out)["verification"]["batch_sizes"][-1] >= 3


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


@pytest.fixture
def own_purposes():
    """Lets a test add to the tables of purposes and their names."""
    known, names = list(purposes.PURPOSES), dict(purposes.HUB_NAMES)
    yield
    purposes.PURPOSES[:] = known
    for added in purposes.HUB_NAMES.keys() - names.keys():
        del purposes.HUB_NAMES[added]


def fix_adding(add, source, output, **flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onnx_cachefix.targets.build.finish", lambda *arguments: add(finish.finish(*arguments)))
        return onnx_cachefix.fix(source, output, **flags)


@pytest.fixture
def with_lookup(own_purposes, monkeypatch):
    """The manual's recipe, run as it stands there."""
    names = {**vars(purposes)}
    exec(code_block("docs/architecture.md", "python", 1), names)
    monkeypatch.setattr(purposes, "LOOKUP", names["LOOKUP"], raising=False)
    exec(code_block("docs/architecture.md", "python", 2), names := {**vars(finish)})
    return names["with_lookup"]


@pytest.mark.parametrize(("target", "name"), [("onnx", "fixed.lookup.onnx"), ("optimum", "fixed/lookup.onnx")])
def test_a_new_graph_is_one_purpose(target, name, with_lookup, tmp_path, config):
    out, lookup, (tokens, logits, tolerance) = tmp_path / "fixed", tmp_path / name, LLAMA.reference()
    flags = {"target": target, "config": config} if target == "optimum" else {}

    report = fix_adding(with_lookup, LLAMA.model, out, **flags)

    assert report["verified"] and report["lookup"]["outputs"][0]["name"] == "inputs_embeds"
    assert re.search(r"^lookup .*input_ids", summarise(onnx_cachefix.inspect(out), ""), re.MULTILINE)
    assert [(link.giver.model.path, link.name) for link in open_fixed(out).links] == [(lookup, "inputs_embeds")]
    np.testing.assert_allclose(onnx_cachefix.Decoder(out, batch_size=3).feed(tokens), logits[:, -1], atol=tolerance)

    own = lookup.read_bytes()
    shutil.copy(LLAMA.model, lookup)
    with pytest.raises(onnx_cachefix.UsageError, match="is the lookup file of another model"):
        onnx_cachefix.Decoder(out)
    lookup.write_bytes(own)

    assert "lookup" not in onnx_cachefix.fix(LLAMA.model, out, verify=False, **flags)
    assert not lookup.exists()


def test_a_new_graph_is_converted_quantised_and_read_back(with_lookup, out):
    assert fix_adding(with_lookup, LLAMA.model, out, dtype="float16", quantize="int8")["verified"]
    fix_adding(with_lookup, LLAMA.model, out, verify=False)

    onnx_cachefix.fix(out, again := out.with_name("again.onnx"), tie_weights=True)

    assert_matches(again)


def test_a_folder_refuses_a_graph_that_it_has_no_name_for(with_lookup, tmp_path, config):
    with pytest.raises(onnx_cachefix.UnfixableError, match="--target genai has no file for the lookup file"):
        fix_adding(with_lookup, LLAMA.model, tmp_path / "out", target="genai", config=config, verify=False)


def test_a_new_graph_may_share_the_decoders_weights(own_purposes, out):
    purposes.PURPOSES.append(purpose := purposes.Purpose("twin", "twin", is_linked=False, shares_weights=True))
    source, data = save_external(onnx.load(LLAMA.model), out.with_name("model.onnx")), out.with_suffix(".onnx.data")

    def with_twin(fixed):
        model = fixed.model
        leaves = {each: build.twin(each) for each in (*model.inputs, *model.used_values()) if not each.producer()}
        copies = build.clone(upstream(model.outputs), leaves)
        inputs, outputs = (tuple(map(copies.get, side)) for side in (model.inputs, model.outputs))
        return fixed.with_member(Member(purpose, replace(model, inputs=inputs, outputs=outputs)))

    fix_adding(with_twin, source, out, verify=False)

    twin, weights = out.with_suffix(".twin.onnx"), data.read_bytes()
    assert sorted(out.parent.glob("fixed*")) == [out, data, twin]
    assert onnx.load(twin).graph == onnx.load(out).graph
    onnx_cachefix.fix(source, out, verify=False)
    assert sorted(out.parent.glob("fixed*")) == [out, data] and data.read_bytes() == weights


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
