"""What a run of `fix` has given its user, and what they can do with it."""

import shlex
from collections.abc import Iterator

from onnx_cachefix.verification.schema import Report
from onnx_cachefix.verification.summary import Row, counted, labelled


def outcome(report: Report, seconds: float, tokenizer: str | None) -> Iterator[Row]:
    """Yield the rows that lead the summary. `tokenizer` is where a file's could be found, if that is known."""
    from rich.filesize import decimal

    models = {path: size for path, size in report["files"].items() if _is_model(path, report)}
    lines = [f"{path} ({decimal(size)})" for path, size in models.items()]
    if others := report["files"].keys() - models.keys():
        size = decimal(sum(report["files"][path] for path in others))
        lines.append(f"and {counted(len(others), 'file')} of configuration and tokenizer ({size})")
    yield from labelled("wrote", lines)
    yield "took", f"{seconds:.1f} s"
    yield "next", _next_step(report, tokenizer)
    yield "", ""


def _is_model(path: str, report: Report) -> bool:
    return not report["is_folder"] or ".onnx" in path.removeprefix(str(report["output"])) or path.endswith(".npz")


def _next_step(report: Report, tokenizer: str | None) -> str:
    output = str(report["output"])
    if report["answers"] != "text":
        call = "generate" if report["answers"] == "tokens" else "feed"
        return f"in Python, onnx_cachefix.Decoder({output!r}).{call}(...)"
    flags = [] if report["is_folder"] else ["--tokenizer", tokenizer or "DIR_OR_ID"]
    return shlex.join(["onnx-cachefix", "generate", output, *flags, "--prompt", "Hello"])
