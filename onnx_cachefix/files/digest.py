"""Tell files apart by their content."""

import hashlib
from pathlib import Path


def file_digest(path: Path) -> str:
    """Return the file's SHA-256, or for one that cannot be read a text that is no file's."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except PermissionError:
        return "unreadable"
