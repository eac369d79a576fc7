"""What a fixed file says about itself, in its metadata_props."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx_cachefix.errors import UsageError
from onnx_cachefix.version import __version__

PREFIX = "onnx_cachefix."
# The newest that this release reads. A file has the oldest version whose readers can drive it.
FORMAT_VERSION = 2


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
    # Each input's role, by its name.
    roles: Mapping[str, str] = field(default_factory=dict)
    cache_length: int | None = None
    has_context_file: bool = False
    format_version: int = FORMAT_VERSION

    def to_props(self) -> dict[str, str]:
        entries = {
            "format_version": self.format_version,
            "version": __version__,
            "target": self.target,
            "logits": "last" if self.last_token_logits else "all",
            "converted_to": self.converted_to,
            "quantized_to": self.quantized_to,
            "max_positions": self.max_positions,
            "min_onnxruntime": self.min_onnxruntime,
            "roles": json.dumps(self.roles),
            "cache_length": self.cache_length,
            "context": "split" if self.has_context_file else None,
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
                target=own.get("target", "onnx"),
                last_token_logits=own.get("logits") == "last",
                converted_to=own.get("converted_to"),
                max_positions=int(own["max_positions"]) if "max_positions" in own else None,
                min_onnxruntime=own.get("min_onnxruntime"),
                warnings=tuple(map(str, json.loads(own.get("warnings", "[]")))),
                quantized_to=own.get("quantized_to"),
                roles={name: str(role) for name, role in dict(json.loads(own.get("roles", "{}"))).items()},
                cache_length=int(own["cache_length"]) if "cache_length" in own else None,
                has_context_file=own.get("context") == "split",
                format_version=int(own.get("format_version", FORMAT_VERSION)),
            )
        except (ValueError, TypeError) as error:
            raise UsageError(f"The file's {PREFIX}* metadata is damaged. Fix the original export again.") from error
