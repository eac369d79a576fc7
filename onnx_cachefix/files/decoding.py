"""Turn a user's text file into a string."""

import io

from onnx_cachefix.errors import UsageError


def as_text(content: bytes, name: str) -> str:
    """Return the text without a byte-order mark, and with `\\n` at the end of each line."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8. Save it again as UTF-8.") from None
