"""Run the command in a fork of a process that has done the imports, which take longer than most runs."""

import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from onnx_cachefix import cli

AVAILABLE = sys.platform == "linux"


def _command(arguments, environment, stdin, stdout, stderr):
    os.environ.update(environment)
    sys.stdin = io.TextIOWrapper(io.BytesIO(stdin.encode()))
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = arguments
    cli.main()


def run(arguments, environment, timeout, stdin=""):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["onnx_cachefix.api", "onnx_cachefix.cli"])
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdout", "stderr")]
        process = context.Process(target=_command, args=(arguments, environment, stdin, *streams))
        process.start()
        process.join(timeout)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(arguments, timeout)
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in streams))
