"""A model's configuration and tokenizer files, from a folder or from the Hugging Face Hub."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_cachefix.errors import UsageError, brief

TEXT_EXTRA = "Install the extra: pip install 'onnx-cachefix[text]' (from a checkout, pip install '.[text]')."
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
CONFIG_FILES = ("config.json", "generation_config.json")


def fetch(source: str, names: Sequence[str]) -> dict[str, bytes]:
    """Those of `names` that exist. This is the only use of the network, and only for what is not a folder."""
    folder = Path(source)
    if folder.is_file():
        folder = folder.parent
    if not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
            raise UsageError(f"'{source}' is neither a folder nor a model id. Check the path.")
        folder = _download(source, names)
    try:
        return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
    except OSError as error:
        raise UsageError(f"Cannot read '{error.filename}': {error.strerror}.") from error


def _download(repository: str, names: Sequence[str]) -> Path:
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars
    except ImportError:
        raise UsageError(f"'{repository}' is no folder, and a model id needs huggingface_hub. {TEXT_EXTRA}") from None
    disable_progress_bars()
    try:
        return Path(snapshot_download(repository, allow_patterns=list(names)))
    except Exception as error:  # its errors come from whichever HTTP library this version uses
        raise UsageError(
            f"'{repository}' is no folder, and cannot be fetched as a model id: {brief(error)} Pass a folder instead."
        ) from error


def parse(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """A missing file counts as empty."""
    try:
        parsed = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise UsageError(f"{name} is not a JSON object. Copy it from the model again.")
    return parsed


def end_tokens(files: Mapping[str, bytes]) -> list[int]:
    for name in ("generation_config.json", "config.json"):
        config = parse(files, name)
        found = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
        if found is not None:
            return [token for token in (found if isinstance(found, list) else [found]) if isinstance(token, int)]
    return []
