"""Where the prompts of `generate` come from, and how its answers are printed."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnx_cachefix
from onnx_cachefix.cli.console import say
from onnx_cachefix.errors import UsageError
from onnx_cachefix.run.answer import Answer
from onnx_cachefix.run.bundle import NotFixed, model_in
from onnx_cachefix.run.configuration import as_text
from onnx_cachefix.run.contents import contents_of
from onnx_cachefix.run.purposes import ENCODER
from onnx_cachefix.run.text import Chat
from onnx_cachefix.run.tokenizer import Tokenizer
from onnx_cachefix.verification.summary import counted, printable

STANDARD_INPUT = "-"
CUE = "> "
FOR_A_CHAT: dict[str, Any] = {"target": "onnxruntime", "batch_size": 1, "last_token_logits": True}


def read_prompt(text: str | None, file: Path | None) -> str | None:
    """Return the one prompt, or None where prompts are to be typed at the terminal."""
    if text is not None and file is not None:
        raise UsageError("--prompt cannot go with --prompt-file. Give one of them.")
    if text not in (None, STANDARD_INPUT):
        return text
    if file is not None and str(file) != STANDARD_INPUT:
        try:
            content, name = file.read_bytes(), f"'{file}'"
        except OSError as error:
            raise UsageError(f"Cannot read '{file}': {error.strerror}. Check the path.") from error
    elif text is None and file is None and sys.stdin and sys.stdin.isatty():
        return None
    else:
        content, name = sys.stdin.buffer.read() if sys.stdin else b"", "Standard input"
    # Editors and `echo` end the last line, and that is no part of the prompt.
    if not (prompt := as_text(content, name).removesuffix("\n")):
        raise UsageError(f"{name} holds no prompt. Give it some text.")
    return prompt


def uses_template(tokenizer: Tokenizer, *, chat: bool | None, has_system: bool, is_typed: bool) -> bool:
    """Return whether prompts go into the chat template. By default they do where there is one."""
    if tokenizer.has_template and chat is not False:
        return True
    reason = "--no-chat turns it off" if tokenizer.has_template else "the tokenizer has none"
    if has_system:
        raise UsageError(f"--system needs the chat template, and {reason}. Put that text in the prompt.")
    if chat:
        raise UsageError("The tokenizer has no chat template. Drop --chat.")
    if is_typed:
        raise UsageError(f"A chat needs the chat template, and {reason}. Pass --prompt TEXT.")
    return False


@contextlib.contextmanager
def chat_with(
    path: Path, load: Callable[..., Chat], *, provider: str, device: int | None, quiet: bool
) -> Iterator[Chat]:
    """Yield a chat with the model. An exporter's folder that is no fixed model is fixed for this run alone."""
    load, chat = partial(load, provider=provider, device=device), None
    if not path.is_dir():
        chat = load(path)
    elif model_in(path).is_file():
        with contextlib.suppress(NotFixed):
            chat = load(path)
    if chat is not None:
        yield chat
        return
    if not quiet:
        note = f"'{path}' is fixed first. To do that only once, fix it yourself with `onnx-cachefix {path} -o OUT`"
        say(f"note: {printable(note)}", sys.stderr)
    with tempfile.TemporaryDirectory(prefix="onnx-cachefix-", ignore_cleanup_errors=True) as folder:
        fixed = Path(folder) / "fixed.onnx"
        flags = FOR_A_CHAT | {"split_context": ENCODER in contents_of(path).members}
        for warning in onnx_cachefix.fix(path, fixed, provider=provider, device=device, **flags)["warnings"]:
            say(f"warning: {printable(warning)}", sys.stderr)
        yield load(fixed)


def typed_prompts(*, quiet: bool) -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Windows has no readline, and edits lines itself
        import readline  # noqa: F401 - importing it gives `input` editing and a history
    if not quiet:
        say("Type a message and press Enter. Ctrl-D ends the chat.", sys.stderr)
    # `input` writes its cue to standard output, which must hold only answers once it is redirected.
    is_redirected = not (sys.stdout and sys.stdout.isatty())
    while True:
        if is_redirected:
            say(CUE, sys.stderr, end="")
        try:
            line = input("" if is_redirected else CUE)
        except EOFError:
            say("", sys.stderr)
            return
        if line.strip():
            yield line


def converse(
    ask: Callable[..., Answer], prompts: Iterable[str], seed: int | None, *, as_json: bool, quiet: bool
) -> None:
    for turn, prompt in enumerate(prompts):
        answer = ask(prompt, seed=None if seed is None else seed + turn)  # or each answer would draw the same numbers
        for piece in answer:
            _stream(piece, as_json=as_json)
        say(json.dumps(answer.report(), indent=2) if as_json else "", sys.stdout)
        if answer.stopped == "cache_full":
            say("warning: stopped because there is no room for more positions", sys.stderr)
        if not quiet and not as_json:
            if answer.note and not turn:
                say(f"note: {printable(answer.note)}", sys.stderr)
            say(_statistics(answer), sys.stderr)


def _stream(text: str, *, as_json: bool) -> None:
    shown = "".join(char if char in "\n\t" else printable(char) for char in text)
    if not as_json and not say(shown, sys.stdout, end=""):
        sys.exit(0)


def _statistics(answer: Answer) -> str:
    limit = " (the limit for an answer)" if answer.stopped == "max_new_tokens" else ""
    speed = "" if answer.tokens_per_second is None else f", {answer.tokens_per_second:.1f} tokens/s"
    read = counted(len(answer.prompt_tokens) - answer.cached_tokens, "prompt token")
    return (
        f"{counted(len(answer.tokens), 'token')}{limit}{speed} on {answer.provider}; "
        f"{read} in {answer.prompt_seconds:.2f} s"
    )
