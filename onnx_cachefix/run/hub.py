"""Fetch a model's configuration and tokenizer files, from a folder or from the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from onnx_cachefix.errors import UsageError, brief
from onnx_cachefix.graph.validate import LFS_POINTER

TEXT_EXTRA = "Install the extra: pip install 'onnx-cachefix[text]' (from a checkout, pip install '.[text]')."
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
CONFIG_FILES = ("config.json", "generation_config.json")
# All that a folder for a runtime takes from the model's own.
COPIED_FILES = (
    *CONFIG_FILES,
    *TOKENIZER_FILES,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    # What models read their audio, their images or their text with.
    "preprocessor_config.json",
    "processor_config.json",
    "normalizer.json",
    "spiece.model",
    "source.spm",
    "target.spm",
)
MODEL_ID = re.compile(r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\w[\w./-]*))?")


def fetch(source: str, names: Sequence[str]) -> dict[str, bytes]:
    """Return those of `names` that exist. This is the only use of the network, and only for what is not a folder."""
    try:
        folder = _folder_of(source, names)
        files = {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
    except OSError as error:
        raise UsageError(f"Cannot read '{error.filename}': {error.strerror}.") from error
    for name, content in files.items():
        if content.startswith(LFS_POINTER):
            raise UsageError(f"'{folder / name}' is a Git LFS pointer, not the file. Run `git lfs pull`.")
    return files


def local_folder(source: str) -> Path | None:
    """Return the folder that `source` is or lies in, or None if it can only be a model id."""
    path = Path(source)
    return (path if path.is_dir() else path.parent) if path.exists() else None


def _folder_of(source: str, names: Sequence[str]) -> Path:
    if (folder := local_folder(source)) is not None:
        return folder
    model_id = MODEL_ID.fullmatch(source)
    if model_id is None:
        raise UsageError(f"'{source}' is neither a folder nor a model id. Check the path.")
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars
    except ImportError:
        raise UsageError(f"'{source}' is no folder, and a model id needs huggingface_hub. {TEXT_EXTRA}") from None
    disable_progress_bars()
    try:
        return Path(snapshot_download(model_id["repository"], revision=model_id["revision"], allow_patterns=[*names]))
    except Exception as error:  # its errors come from whichever HTTP library this version uses
        raise UsageError(
            f"'{source}' is no folder, and cannot be fetched as a model id: {brief(error)} Pass a folder instead."
        ) from error
