"""What the command prints, and how it ends."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from types import FrameType
from typing import NoReturn, TextIO

import typer

from onnx_cachefix import progress
from onnx_cachefix.errors import CacheFixError, CannotVerifyError, UnfixableError, brief
from onnx_cachefix.verification.schema import Report
from onnx_cachefix.verification.summary import Row, printable, summarise

TRACEBACK_VARIABLE = "ONNX_CACHEFIX_TRACEBACK"
SIGNAL_STATUS = 128
# The time between two lines of progress in a log. A shorter run writes none.
LOG_SECONDS = 20.0


def say(text: str, stream: TextIO | None, end: str = "\n") -> bool:
    """Returns False once nobody reads the stream. That is no failure: the work is done all the same."""
    if stream is None:
        return False
    try:
        stream.write((text + end).encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python would try again as it exits
        return False
    return True


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def _painted(stream: TextIO | None, text: str, colour: str) -> str:
    is_wanted = _is_terminal(stream) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return typer.style(text, fg=colour) if is_wanted and text else text


def show(report: Report, verdict: str, *, as_json: bool, quiet: bool, lead: Iterable[Row] = ()) -> None:
    for warning in report["warnings"]:
        say(f"{_painted(sys.stderr, 'warning:', 'yellow')} {printable(warning)}", sys.stderr)
    if as_json:
        say(json.dumps(report, indent=2), sys.stdout)
    elif not quiet:
        say(summarise(report, verdict, lead, partial(_painted, sys.stdout)), sys.stdout)


def end_with_error(status: int, message: str, *, as_json: bool) -> NoReturn:
    say(f"{_painted(sys.stderr, 'error:', 'red')} {printable(message)}", sys.stderr)
    if as_json:
        say(json.dumps({"status": status, "error": message}, indent=2), sys.stdout)
    sys.exit(status)


@contextlib.contextmanager
def running(*, as_json: bool, quiet: bool, can_skip_verifying: bool = False) -> Iterator[None]:
    """Shows progress, and turns each failure into one message and its status."""

    fail = partial(end_with_error, as_json=as_json)

    def terminate(number: int, _: FrameType | None) -> NoReturn:
        raise KeyboardInterrupt(number)

    signal.signal(signal.SIGTERM, terminate)
    try:
        with (contextlib.nullcontext if quiet else _progress_bar if _is_terminal(sys.stderr) else _progress_log)():
            yield
    except CacheFixError as error:
        fail(error.status, str(error))
    except KeyboardInterrupt as interrupt:
        fail(SIGNAL_STATUS + (interrupt.args[0] if interrupt.args else signal.SIGINT), "Interrupted.")
    except MemoryError:
        advice = "Pass --no-verify, or use" if can_skip_verifying else "Use"
        fail(CannotVerifyError.status, f"Memory ran out. {advice} a larger machine.")
    except Exception as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):  # as when it arrives in an import
            fail(SIGNAL_STATUS + signal.SIGINT, "Interrupted.")
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        fail(
            UnfixableError.status,
            f"Internal error ({type(error).__name__}: {brief(error)}). The file may be damaged. "
            f"If it is not, please report this, with the output of a run with {TRACEBACK_VARIABLE}=1.",
        )


@contextlib.contextmanager
def _progress_bar() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Starting", total=None)
        with progress.listening(lambda activity, done: bar.update(task, description=activity, completed=done, total=1)):
            yield


@contextlib.contextmanager
def _progress_log() -> Iterator[None]:
    latest, ended, started = "Starting", threading.Event(), time.monotonic()

    def note(activity: str, done: float) -> None:
        nonlocal latest
        latest = f"{activity}, {done:.0%}" if done else activity

    def write() -> None:
        while not ended.wait(LOG_SECONDS):
            say(f"[{time.monotonic() - started:.0f} s] {latest}", sys.stderr)

    threading.Thread(target=write, daemon=True).start()
    try:
        with progress.listening(note):
            yield
    finally:
        ended.set()
