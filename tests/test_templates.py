"""Chat templates give the tokens that they give in transformers."""

import codecs
import json

import pytest
from outside import SCRIPTS, output_of
from peers import python
from support import LLAMA, assert_refused, run, write_configuration

import onnx_cachefix

PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
# Each template, and its text for the prompt "Hi".
TEMPLATES = {
    "generation": (
        "{% set a = 1 %}{% for m in messages %}{%- generation -%}{% set a = 2 %}{{ m.content }}{{ a }}"
        "{%- endgeneration %}{{ a }}{% endfor %}",
        "Hi21",
    ),
    "tools": ("{% if tools is not none or documents is not none %}tools{% else %}none{% endif %}", "none"),
    "blocks": ("a\r\n  {% if add_generation_prompt %}\r\nb\r\n  {% endif %}\r\nc", "a\nb\nc"),
    "json": ("{{ {'b': '<', 'a': 1} | tojson(false, none, (';', '=')) | trim('{}') }}", '"b"="<";"a"=1'),
    "loops": ("{% for n in range(5) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
    "names": ("{{ unk_token[1:] }}{{ sep_token is defined }}{{ strftime_now('%%') }}", "pad>False%"),
}
# Two of the fixtures' tokens stand for a line's end and for a byte-order mark's first byte, or both would vanish.
STAND_INS = {"|": "Ċ", "`": "ï"}


def tokenizer_folder(folder, template):
    write_configuration(folder)
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["vocab"] = {STAND_INS.get(key, key): n for key, n in definition["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "chat_template.jinja").write_bytes(template.encode())
    return folder


def update(path, **changes):
    path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **changes}))


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    fixed = tmp_path_factory.mktemp("templates") / "fixed.onnx"
    onnx_cachefix.fix(LLAMA.model, fixed, verify=False)
    return lambda folder, *flags: run("generate", fixed, "--tokenizer", folder, "--max-new-tokens", 1, *flags)


@pytest.fixture
def tokens(generate):
    return lambda *arguments: json.loads(generate(*arguments, "--json").stdout)["prompt_tokens"]


def test_each_feature_of_the_language(tokens, tmp_path):
    template, text = (">".join(parts) for parts in zip(*TEMPLATES.values(), strict=True))
    folder = tokenizer_folder(tmp_path, template)

    assert tokens(folder, "--prompt", "Hi") == tokens(folder, "--prompt", text, "--no-chat")


def test_the_template_is_found_in_each_place(tokens, tmp_path):
    folder = tokenizer_folder(tmp_path, PLAIN)
    expected = tokens(folder, "--prompt", "user:Hi\n", "--no-chat")
    for path in folder.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    update(folder / "chat_template.json", chat_template="overruled")
    assert tokens(folder, "--prompt", "Hi") == expected

    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PLAIN}), encoding="utf-16")
    assert tokens(folder, "--prompt", "Hi") == expected


def test_a_template_that_fails_says_where(generate, tmp_path):
    assert_refused(generate(tokenizer_folder(tmp_path, "a\n{% if %}"), "--prompt", "Hi"), 2, "fails at line 2")
    assert_refused(generate(tokenizer_folder(tmp_path, "{{ 1 // 0 }}"), "--prompt", "Hi"), 2, "template fails")


@pytest.mark.parametrize(
    "environment", [pytest.param("optimum", marks=pytest.mark.runtimes), pytest.param("tf5.27", marks=pytest.mark.real)]
)
def test_transformers_gives_the_same_tokens(environment, tokens, tmp_path):
    folders = [tokenizer_folder(tmp_path / name, template) for name, (template, _) in TEMPLATES.items()]
    listed = tokenizer_folder(tmp_path / "listed", "")
    (listed / "chat_template.jinja").unlink()
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": PLAIN}]
    update(listed / "tokenizer_config.json", chat_template=named)
    old, new = (tokenizer_folder(tmp_path / name, "{{ bos_token }}") for name in ("old", "new"))
    for folder in (old, new):
        update(folder / "special_tokens_map.json", bos_token={"content": "</s>"})
    update(new / "tokenizer_config.json", added_tokens_decoder={})
    folders += [listed, old, new]
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]

    printed = output_of(python(environment), SCRIPTS / "run_templates.py", json.dumps(messages), *folders)

    found = [tokens(folder, "--system", "Be brief", "--prompt", "Hi") for folder in folders]
    assert found == json.loads(printed.splitlines()[-1])
