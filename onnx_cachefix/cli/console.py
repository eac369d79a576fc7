"""What the command prints, and how it ends."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import NoReturn, TextIO

from onnx_cachefix import progress
from onnx_cachefix.errors import CacheFixError, CannotVerifyError, UnfixableError, brief
from onnx_cachefix.verification.schema import Report
from onnx_cachefix.verification.summary import printable, summarise

TRACEBACK_VARIABLE = "ONNX_CACHEFIX_TRACEBACK"
SIGNAL_STATUS = 128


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


def show(report: Report, verdict: str, *, as_json: bool, quiet: bool) -> None:
    for warning in report["warnings"]:
        say(f"warning: {printable(warning)}", sys.stderr)
    if as_json:
        say(json.dumps(report, indent=2), sys.stdout)
    elif not quiet:
        say(summarise(report, verdict), sys.stdout)


def end_with_error(status: int, message: str, *, as_json: bool) -> NoReturn:
    say(f"error: {printable(message)}", sys.stderr)
    if as_json:
        say(json.dumps({"status": status, "error": message}, indent=2), sys.stdout)
    sys.exit(status)


@contextlib.contextmanager
def running(*, as_json: bool, quiet: bool, can_skip_verifying: bool = False) -> Iterator[None]:
    """Shows progress on a terminal, and turns each failure into one message and its status."""

    fail = partial(end_with_error, as_json=as_json)

    def terminate(number: int, _: FrameType | None) -> NoReturn:
        raise KeyboardInterrupt(number)

    signal.signal(signal.SIGTERM, terminate)
    try:
        with _progress_bar() if sys.stderr and sys.stderr.isatty() and not quiet else contextlib.nullcontext():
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
        task = bar.add_task("Reading", total=None)
        with progress.listening(lambda activity, done: bar.update(task, description=activity, completed=done, total=1)):
            yield
