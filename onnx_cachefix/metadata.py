"""What a fixed file says about itself, in its metadata_props."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from onnx_cachefix.errors import UsageError
from onnx_cachefix.version import __version__

PREFIX = "onnx_cachefix."
FORMAT_VERSION = 1


def marks_fixed_file(props: Mapping[str, str]) -> bool:
    return any(key.startswith(PREFIX) for key in props)


@dataclass(frozen=True)
class Metadata:
    target: str = "onnx"
    last_token_logits: bool = False
    converted_to: str | None = None
    max_positions: int | None = None
    min_onnxruntime: str | None = None
    warnings: tuple[str, ...] = ()
    quantized_to: str | None = None

    def to_props(self) -> dict[str, str]:
        entries = {
            "format_version": FORMAT_VERSION,
            "version": __version__,
            "target": self.target,
            "logits": "last" if self.last_token_logits else "all",
            "converted_to": self.converted_to,
            "quantized_to": self.quantized_to,
            "max_positions": self.max_positions,
            "min_onnxruntime": self.min_onnxruntime,
            "warnings": json.dumps(self.warnings) if self.warnings else None,
        }
        return {PREFIX + key: str(value) for key, value in entries.items() if value is not None}

    @classmethod
    def from_props(cls, props: Mapping[str, str]) -> "Metadata":
        """A file without these keys, such as one fixed by hand, gets the defaults."""
        own = {key.removeprefix(PREFIX): value for key, value in props.items() if key.startswith(PREFIX)}
        try:
            if int(own.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
                raise UsageError(
                    f"The file has format version {own['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade onnx-cachefix."
                )
            return cls(
                own.get("target", "onnx"),
                own.get("logits") == "last",
                own.get("converted_to"),
                int(own["max_positions"]) if "max_positions" in own else None,
                own.get("min_onnxruntime"),
                tuple(map(str, json.loads(own.get("warnings", "[]")))),
                own.get("quantized_to"),
            )
        except (ValueError, TypeError) as error:
            raise UsageError(f"The file's {PREFIX}* metadata is damaged. Fix the original export again.") from error
