"""Time and peak memory of a verified `--quantize int4`, in this checkout and in another commit of it."""

import argparse
import shutil
import subprocess
from pathlib import Path

import peers
import shapes
from size import SCRATCH, fixing, in_turns, row

SOURCES = {
    "real": lambda: peers.pretrained(peers.MODEL, "tf5.27"),
    "large": lambda: shapes.export("gemma-2b", environment="tf4.52"),
}


def package_at(commit: str) -> Path:
    """Return a folder that holds the package as it was."""
    folder = peers.WORK / f"commit-{commit}"
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "-C", peers.ROOT, "archive", commit, "onnx_cachefix"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--part", choices=SOURCES, action="append", help="may be repeated; default: all")
    arguments = parser.parse_args()
    with_other = ["env", f"PYTHONPATH={package_at(arguments.commit)}"]
    row("input", "cost", arguments.commit, "ratio")
    row(*["---"] * 4)
    for source in (SOURCES[name]() for name in arguments.part or SOURCES):
        command = fixing(source, "--quantize", "int4")
        own, other = in_turns(command, [*with_other, *command], rounds=1)
        row(source.parent.name, own, other, f"{own.seconds / other.seconds:.2f}")
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
