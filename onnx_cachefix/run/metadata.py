"""What a fixed file says about itself, in its metadata_props."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from onnx_cachefix.errors import UsageError
from onnx_cachefix.run.purposes import CONTEXT_WORK, PURPOSES, Purpose

PREFIX = "onnx_cachefix."
FORMAT_VERSION = 4
EVIDENCE_KEY, FIRST_WITH_EVIDENCE = f"{PREFIX}evidence", 4
# What takes the place of evidence: the user's word, or nothing.
ASSUMED, NO_EVIDENCE = "assumed", "none"
DAMAGED = f"The file's {PREFIX}* metadata is damaged. Fix the original export again."


def marks_fixed_file(props: Mapping[str, str]) -> bool:
    return any(key.startswith(PREFIX) for key in props)


def digest_key(purpose: Purpose) -> str:
    return f"{PREFIX}{purpose.name}_digest"


@dataclass(frozen=True)
class Metadata:
    """Each field is a key. Its value is JSON, unless it is text. A file fixed by hand has the defaults."""

    format_version: int = 1
    version: str | None = None
    target: str = "onnx"
    # "all" or "last"
    logits: str = "all"
    converted_to: str | None = None
    quantized_to: str | None = None
    # Given if the user named it.
    opset: int | None = None
    max_positions: int | None = None
    # A call that ends a longer text than this gives all its tokens other angles, so a prompt is not cut before it.
    switch_length: int | None = None
    min_onnxruntime: str | None = None
    # Each input's role, by its name.
    roles: Mapping[str, str] | None = None
    cache_length: int | None = None
    # Given where the file would be wrong with a longer cache.
    max_cache_length: int | None = None
    # "split" if there is a context file, and "encoder" if the encoder does that work.
    context: str | None = None
    # A hash of each further graph, under its `digest_key`. That graph holds it too, so no other is taken for it.
    digests: Mapping[Purpose, str] = field(default_factory=dict)
    # As in the report of the run that wrote the file. Missing if that did not verify it, or kept no record.
    evidence: str | None = None
    warnings: Sequence[str] = ()
    # What `Interface.describe` gives.
    interface: Mapping[str, Any] | None = None

    @property
    def purposes(self) -> list[Purpose]:
        """Those of the further graphs that have a file. Early formats have a context file without a digest."""
        return [p for p in PURPOSES if (self.context == "split" if p is CONTEXT_WORK else p in self.digests)]

    @property
    def cache_bound(self) -> int | None:
        """The longest cache that is known to be right. In formats 1 and 2 a pin may hide a bound."""
        is_bound = self.format_version < 3 or any("cache_length stays" in warning for warning in self.warnings)
        return self.max_cache_length or (self.cache_length if is_bound else None)

    @property
    def doubt(self) -> str | None:
        """What stands in for evidence, unless the file had some."""
        evidence = self.evidence or NO_EVIDENCE
        return evidence if evidence in (ASSUMED, NO_EVIDENCE) else None

    @property
    def lossy_flags(self) -> list[str]:
        """The flags whose effect no later run can undo."""
        given = {"--dtype": self.converted_to, "--quantize": self.quantized_to}
        return [
            *(f"{name} {value}" for name, value in given.items() if value),
            *["--last-token-logits"] * (self.logits == "last"),
        ]

    def to_props(self) -> dict[str, str]:
        entries = {PREFIX + key: value for key, value in vars(self).items() if value and key != "digests"}
        entries |= {digest_key(purpose): digest for purpose, digest in self.digests.items()}
        return {key: str(value) if isinstance(value, str) else json.dumps(value) for key, value in entries.items()}

    @classmethod
    def from_props(cls, props: Mapping[str, str]) -> "Metadata":
        own: dict[str, Any] = {each.name: props[key] for each in fields(cls) if (key := PREFIX + each.name) in props}
        try:
            own |= {
                key: int(own[key])
                for key in own.keys()
                & {"format_version", "opset", "max_positions", "switch_length", "cache_length", "max_cache_length"}
            }
            if own.get("format_version", 1) > FORMAT_VERSION:
                raise UsageError(
                    f"The file has format version {own['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade onnx-cachefix."
                )
            own |= {key: dict(json.loads(own[key])) for key in own.keys() & {"roles", "interface"}}
            own["warnings"] = tuple(map(str, json.loads(own.get("warnings", "[]"))))
            own["digests"] = {each: props[key] for each in PURPOSES if (key := digest_key(each)) in props}
            return cls(**own)
        except (ValueError, TypeError) as error:
            raise UsageError(DAMAGED) from error
