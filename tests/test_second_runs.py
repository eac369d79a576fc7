"""A second run replaces or removes what the first wrote, and nothing of the user's."""

import json
import shutil

import onnx
import pytest
import synthetic
from contract import Export
from pairs import BART
from support import FIXTURES, assert_refused, run, save, save_external, snapshot

import onnx_cachefix

RECORD = ".onnx-cachefix.json"
MODEL = synthetic.build(synthetic.Spec(layers=1))
WHISPER = Export("inputs", "tf5.27-whisper").model


class Runs:
    """Two sources, with external weights and without, and two configurations, a full one and a bare one."""

    def __init__(self, root):
        self.out, self.full, self.bare = root / "out", root / "full", root / "bare"
        self.inline = save(MODEL, root / "inline.onnx")
        self.external = save_external(onnx.load(self.inline), root / "external.onnx")
        for config in (self.full, self.bare):
            config.mkdir()
            (config / "config.json").write_text('{"eos_token_id": 2, "n_positions": 64}')
        (self.full / "generation_config.json").write_text('{"eos_token_id": 3}')
        (self.full / "chat_template.jinja").write_text("{{ messages }}")

    def fix(self, source, target, config, out=None):
        """Return the warnings about files that were kept."""
        report = onnx_cachefix.fix(source, out or self.out, target=target, config=config, verify=False)
        return " ".join(warning for warning in report["warnings"] if "kept" in warning)

    def names(self):
        return snapshot(self.out).keys() - {RECORD, "config.json"}


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path)


def append(path, content):
    path.write_bytes(path.read_bytes() + content)


@pytest.mark.parametrize(
    ("first", "second"),
    [("genai", "transformers-js"), ("transformers-js", "optimum"), ("transformers-js", "transformers-js")],
)
def test_a_folder_ends_as_if_it_were_new(first, second, runs, tmp_path, monkeypatch):
    monkeypatch.setattr("onnx_cachefix.graph.write.CHUNK_BYTES", 2000)
    runs.fix(runs.external, first, runs.full)
    assert first == "genai" or "onnx/model.onnx_data_1" in runs.names()

    assert runs.fix(runs.inline, second, runs.bare) == ""

    runs.fix(runs.inline, second, runs.bare, tmp_path / "new")
    assert snapshot(runs.out) == snapshot(tmp_path / "new")


@pytest.mark.parametrize("edited", ["model.onnx", "model.onnx.data"])
def test_edited_and_added_files_stay_with_a_warning(edited, runs):
    runs.fix(runs.external, "genai", runs.full)
    for name in (edited, "genai_config.json"):
        append(runs.out / name, b" ")
    (runs.out / "special_tokens_map.json").write_text("{}")

    warning = runs.fix(runs.inline, "transformers-js", runs.bare)

    kept = {"model.onnx", "genai_config.json", "special_tokens_map.json"}
    assert runs.names() == {*kept, "model.onnx.data", "onnx", "onnx/model.onnx"}
    assert all(f"'{name}'" in warning for name in kept)


def test_the_configurations_own_files_never_become_ours(runs):
    shutil.copytree(runs.full, runs.out)
    runs.fix(runs.inline, "genai", runs.out / "config.json")

    warning = runs.fix(runs.inline, "optimum", runs.bare)

    assert runs.names() == {"model.onnx", "generation_config.json", "chat_template.jinja"}
    assert "'generation_config.json'" in warning


@pytest.mark.parametrize("record", ['{"../inline.onnx": "%s", "notes.txt": "%s"}', "[", "[]"])
def test_a_damaged_record_removes_nothing_of_the_users(record, runs):
    runs.fix(runs.inline, "genai", runs.bare)
    shutil.copy(runs.out / "model.onnx", runs.out / "notes.txt")
    shutil.copy(runs.out / "model.onnx", runs.out.parent / "inline.onnx")
    (runs.out / RECORD).write_text(record.replace("%s", json.loads((runs.out / RECORD).read_text())["model.onnx"]))

    runs.fix(runs.external, "optimum", runs.bare)

    assert runs.inline.exists() and "notes.txt" in runs.names()


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_folder_with_no_record_loses_only_what_is_plainly_ours(is_edited, runs):
    runs.fix(runs.external, "genai", runs.full)
    (runs.out / RECORD).unlink()
    settings = runs.out / "genai_config.json"
    settings.write_text(settings.read_text().replace("64", "32" if is_edited else "64"))

    warning = runs.fix(runs.inline, "transformers-js", runs.bare)

    doubtful = ["generation_config.json", "chat_template.jinja", "config.json", *["genai_config.json"] * is_edited]
    kept = {f"{name}.old" for name in doubtful}
    assert runs.names() == {*kept, "onnx", "onnx/model.onnx"} and all(name in warning for name in kept)


def test_a_source_in_the_folder_stays(runs):
    source = save_external(onnx.load(runs.inline), runs.out / "model.onnx", location="model.onnx.data")

    assert "'model.onnx'" in runs.fix(source, "transformers-js", runs.bare)
    assert {"model.onnx", "model.onnx.data"} <= runs.names()


def test_a_data_file_goes_only_with_the_graph_that_read_it(runs, out):
    data = out.with_name("fixed.onnx.data")
    runs.fix(runs.external, "onnx", None, out)
    ours = data.read_bytes()

    runs.fix(runs.inline, "onnx", None, out)
    assert not data.exists()

    data.write_bytes(ours)
    runs.fix(runs.inline, "onnx", None, out)
    assert data.exists()

    runs.fix(runs.external, "onnx", None, out)
    data.write_text("mine")
    runs.fix(runs.inline, "onnx", None, out)
    assert data.read_text() == "mine"


def test_a_context_file_goes_with_the_last_graph_that_read_it(runs):
    out, twin = runs.out / "m.onnx", runs.out / "m"
    source = save_external(onnx.load(WHISPER), runs.full / "model.onnx")
    onnx_cachefix.fix(source, out, split_context=True, verify=False)
    shutil.copy(out, twin)

    runs.fix(runs.inline, "onnx", None, twin)
    assert runs.names() == {"m", "m.onnx", "m.onnx.data", "m.context.onnx", "m.context.onnx.data"}

    runs.fix(runs.inline, "onnx", None, out)
    assert runs.names() == {"m", "m.onnx"}


def no_work(*_):
    raise AssertionError("the refusal comes too late")


@pytest.mark.parametrize(
    ("target", "name"),
    [
        *(("genai", name) for name in ("model.onnx", "model.onnx.data", "genai_config.json", "config.json")),
        ("optimum", "chat_template.jinja"),
        ("transformers-js", "onnx/model.onnx"),
    ],
)
@pytest.mark.parametrize("was_ours", [False, True])
def test_a_foreign_or_edited_file_stops_a_folder_before_any_work(target, name, was_ours, runs, monkeypatch):
    if was_ours:
        runs.fix(runs.external, target, runs.full)
    (runs.out / name).parent.mkdir(parents=True, exist_ok=True)
    with (runs.out / name).open("ab") as file:
        file.write(b" ")
    before = snapshot(runs.out)
    monkeypatch.setattr("onnx_cachefix.frontends.export.recover", no_work)

    with pytest.raises(onnx_cachefix.UsageError, match=f"would overwrite '{runs.out / name}', and"):
        runs.fix(runs.external, target, runs.full)
    assert snapshot(runs.out) == before


def test_a_file_that_appears_during_verification_stays(runs, monkeypatch):
    def arrive(*_):
        runs.out.mkdir()
        (runs.out / "config.json").write_text("mine")

    monkeypatch.setattr("onnx_cachefix.api._verify", arrive)

    with pytest.raises(onnx_cachefix.UsageError, match="would overwrite"):
        onnx_cachefix.fix(runs.inline, runs.out, target="optimum", config=runs.bare, assume_complete=True)
    assert snapshot(runs.out) == {"config.json": b"mine"}


def test_the_users_own_copy_of_a_file_is_left_alone_and_stays_theirs(runs):
    runs.out.mkdir()
    (runs.out / "config.json").symlink_to(runs.full / "config.json")
    shutil.copy(runs.full / "chat_template.jinja", runs.out)
    for _ in range(2):
        runs.fix(runs.inline, "optimum", runs.full)
    (runs.full / "chat_template.jinja").write_text("{{ other }}")

    with pytest.raises(onnx_cachefix.UsageError, match=r"would overwrite .*chat_template"):
        runs.fix(runs.inline, "optimum", runs.full)
    assert (runs.out / "config.json").is_symlink()


def test_our_folder_can_be_its_own_configuration(runs, tmp_path):
    runs.fix(runs.inline, "transformers-js", runs.bare)

    for target in ("genai", "transformers-js"):
        runs.fix(runs.inline, target, runs.out)

    assert runs.names() == {"onnx", "onnx/model.onnx"}


@pytest.mark.parametrize("has_record", [True, False])
def test_a_released_folder_is_written_again_and_again(has_record, runs):
    shutil.copytree(FIXTURES / "released" / "format-3" / "genai", runs.out)
    old = (runs.out / "chat_template.jinja").read_bytes()
    if not has_record:
        (runs.out / RECORD).unlink()
        shutil.copy(FIXTURES / "released" / "format-1" / "genai.onnx", runs.out / "model.onnx")

    for config in (runs.full, runs.bare):
        runs.fix(runs.external, "genai", config)

    assert onnx_cachefix.verify(runs.external, runs.out, assume_complete=True)["verified"]
    assert "chat_template.jinja" not in runs.names()
    assert snapshot(runs.out).get("chat_template.jinja.old") == (None if has_record else old)


def test_a_released_folder_with_an_encoder_is_written_again(tmp_path):
    shutil.copytree(FIXTURES / "released" / "format-3" / "paired-folder", tmp_path / "folder")

    folder, _ = BART.fix(tmp_path, "transformers-js", verify=False)

    assert {path.parent.name for path in folder.rglob("*.onnx")} == {"onnx"}


@pytest.mark.parametrize("suffix", [".onnx.data", ".context.onnx", ".context.onnx.data", ".encoder.onnx"])
def test_a_foreign_file_beside_the_output_stays(suffix, tmp_path, out):
    source = save_external(onnx.load(BART.model), tmp_path / "in" / "model.onnx")
    theirs = shutil.copy(BART.encoder, out.with_suffix(suffix))
    before = snapshot(tmp_path)

    result = run(source, "-o", out, "--encoder", BART.encoder, "--split-context", "--no-verify")

    assert_refused(result, 2, "would overwrite", theirs.name)
    assert snapshot(tmp_path) == before


def test_a_file_is_replaced_with_its_own_weights_but_not_with_those_of_one_that_was_renamed(runs, out):
    save_external(onnx.load(BART.encoder), out, location="fixed.onnx.data")
    runs.fix(runs.external, "onnx", None, out)
    out.rename(out.with_stem("first"))

    with pytest.raises(onnx_cachefix.UsageError, match=r"would overwrite .*fixed.onnx.data"):
        onnx_cachefix.fix(runs.external, out, dtype="float16", verify=False)
    assert onnx_cachefix.verify(runs.external, out.with_stem("first"), assume_complete=True)["verified"]
