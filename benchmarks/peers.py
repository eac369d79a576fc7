"""Make the files that the benchmarks compare, and the exports of the real-model tests.

Exports and peers are made once and kept in the work folder.
"""

import os
import subprocess
import sys
from pathlib import Path

import onnx_cachefix

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
WORK = Path(os.environ.get("WORK", ROOT / "build" / "work"))
ENVIRONMENTS = Path(os.environ.get("ENVS", ROOT / "build" / "envs")).absolute()


def python(environment: str) -> Path:
    return ENVIRONMENTS / environment / "bin" / "python"


def export(
    environment: str, name: str, *arguments: object, script: str = "export.py", timeout: float | None = None
) -> Path:
    folder = WORK / f"{name}-{environment}"
    if not (folder / "case.json").exists():
        command = [python(environment), ROOT / "fixtures" / script, folder, *map(str, arguments)]
        subprocess.run([*command, "--external-data"], check=True, stdout=sys.stderr, timeout=timeout)
    return folder / "model.onnx"


def pretrained(model: str, environment: str, timeout: float | None = None) -> Path:
    arguments = "--pretrained", model, "--cache-len", 1024, "--reference-len", 96
    return export(environment, model.partition("/")[2], *arguments, timeout=timeout)


def builder(
    provider: str = "cpu",
    *,
    pruned: bool = False,
    precision: str | None = None,
    block_size: int | None = None,
    checkpoint: Path | None = None,
) -> Path:
    """The graph that onnxruntime-genai's builder writes: by default from `MODEL`, in float32 or for CUDA float16."""
    parent, source = (checkpoint.parent, ["-i", checkpoint]) if checkpoint else (WORK, ["-m", MODEL])
    folder = parent / "-".join(
        map(str, filter(None, ("builder", provider, pruned and "pruned", precision, block_size)))
    )
    if not (folder / "genai_config.json").exists():
        command = [python("tf5.27"), "-m", "onnxruntime_genai.models.builder", *source, "-o", folder, "-e", provider]
        command += ["-p", precision or ("fp16" if provider == "cuda" else "fp32"), "-c", WORK / "builder-cache"]
        options = ["--extra_options", "hf_token=false", "exclude_embeds=false", f"prune_lm_head={str(pruned).lower()}"]
        options += [f"block_size={block_size}"] if block_size else []
        subprocess.run([*command, *options], check=True, stdout=sys.stderr)
    return folder / "model.onnx"


def fixed(source: Path, name: str, **options: object) -> Path:
    """Made afresh each time, since it is what is being measured."""
    onnx_cachefix.fix(source, WORK / name, verify=False, **options)
    return WORK / name


def megabytes(path: Path) -> float:
    return sum(each.stat().st_size for each in (path, path.with_name(f"{path.name}.data"))) / 1e6


def settle() -> None:
    """Let the disk finish, so that it does not take a core from what is timed next."""
    if hasattr(os, "sync"):
        os.sync()
