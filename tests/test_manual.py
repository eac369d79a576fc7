"""The manual's service and chat run as they are printed, and its links lead somewhere."""

import itertools
import re
import shutil
import socket
import threading

import pytest
from support import LLAMA, ROOT, code_block, sections
from words import finished

import onnx_cachefix
from onnx_cachefix import Chat

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def chat(out, config, monkeypatch):
    """The examples' files, with a folder in the place of the model's id, and a chat on them."""
    onnx_cachefix.fix(LLAMA.model, out, verify=False)
    shutil.copytree(config, out.parent / MODEL_ID)
    monkeypatch.chdir(out.parent)
    return lambda: Chat(out, config, "Answer briefly.")


def test_the_chat(chat, capsys):
    exec(code_block("docs/generating.md", "python"), {})

    assert capsys.readouterr().out.startswith("".join(chat().ask("What is the capital of France?")))


@pytest.fixture
def client(chat):
    """OpenAI's client, on the manual's service."""
    import openai
    import uvicorn

    exec(code_block("docs/generating.md", "python", 1), service := {})
    server = uvicorn.Server(uvicorn.Config(service["app"], log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = threading.Thread(target=server.run, args=([listener],), daemon=True)
        serving.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=address, api_key="none", http_client=direct, max_retries=0) as opened:
            yield opened
        server.should_exit = True
        serving.join()


@pytest.mark.thorough
def test_the_service(chat, client):
    import openai

    def complete(question, **options):
        messages = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": question}]
        return client.chat.completions.create(model="any", messages=messages, **{"max_tokens": 30, **options})

    questions = "Why?", [{"type": "text", "text": "Where "}, {"type": "text", "text": "to?"}]
    first, second = (finished(chat().ask(question, 30)) for question in ("Why?", "Where to?"))
    streams = [complete(question, stream=True) for question in questions]
    chunks = list(zip(*itertools.zip_longest(*streams), strict=True))
    whole, cut = complete("Why?", temperature=0, top_p=1), complete("Why?", stop=[first.text[5:8]])

    for expected, own in zip((first, second), chunks, strict=True):
        *pieces, last = filter(None, own)
        assert "".join(each.choices[0].delta.content or "" for each in pieces) == expected.text
        assert [each.choices[0].finish_reason for each in (pieces[-1], last)] == [None, "length"]
        assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(expected.prompt_tokens), 30)
    assert whole.choices[0].message.content == first.text != second.text
    assert (whole.choices[0].finish_reason, cut.choices[0].finish_reason) == ("length", "stop")
    with pytest.raises(openai.BadRequestError, match="temperature"):
        complete("Why?", temperature=-1)


def test_each_link_leads_somewhere():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())]
    targets = [(page.name, (page.parent / path).resolve() if path else page, anchor) for page, path, anchor in links]

    assert not [each for each in targets if not each[1].exists() or (each[2] and each[2] not in sections(each[1]))]
    assert set(PAGES[1:]) <= {target for _, target, _ in targets}
