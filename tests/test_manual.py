"""The manual's service and chat run as they are printed, and its links lead somewhere."""

import re
import shutil
import threading
from http.client import HTTPConnection
from wsgiref.simple_server import WSGIServer

import pytest
from support import LLAMA, ROOT, code_block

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


def test_the_service(chat, monkeypatch):
    service, servers, questions = code_block("docs/generating.md", "python", 1), [], ["Why?", "Where to?", "Why?"]
    monkeypatch.setattr(WSGIServer, "serve_forever", lambda server: servers.append(server))

    exec(service.replace("8000", "0"), {})  # any free port
    with servers[0] as server:
        answers = [post(server, question) for question in questions]

    assert len(service.splitlines()) <= 15
    assert answers == ["".join(chat().ask(question, 100)) for question in questions] and answers[0] != answers[1]


def post(server, text):
    serving = threading.Thread(target=server.handle_request, daemon=True)
    serving.start()
    connection = HTTPConnection(*server.server_address, timeout=60)
    connection.request("POST", "/", text)
    with connection.getresponse() as response:
        answer = response.read().decode()
    serving.join()
    return answer


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_each_link_leads_somewhere():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())]
    targets = [(page.name, (page.parent / path).resolve() if path else page, anchor) for page, path, anchor in links]

    assert not [each for each in targets if not each[1].exists() or (each[2] and each[2] not in anchors(each[1]))]
    assert set(PAGES[1:]) <= {target for _, target, _ in targets}
