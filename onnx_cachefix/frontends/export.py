"""The file or folder that the user names as a source."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from onnx_cachefix.errors import NoCacheError, UnfixableError, UsageError
from onnx_cachefix.frontends.encoder import paired_encoder
from onnx_cachefix.frontends.source import Hints, Source
from onnx_cachefix.frontends.table import recover
from onnx_cachefix.graph.read import Model, read
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.options import SourceOptions
from onnx_cachefix.run.bundle import member_path
from onnx_cachefix.run.contents import Contents, contents_of
from onnx_cachefix.run.encoder import Encoder
from onnx_cachefix.run.metadata import Metadata, marks_fixed_file
from onnx_cachefix.run.purposes import Purpose, given_purposes

Given = TypeVar("Given", bound=SourceOptions)


@dataclass(frozen=True)
class Export:
    contents: Contents
    # The decoder that shows most.
    model: Model

    def completed(self, options: Given) -> Given:
        """Return the options with each export that came with the decoder, unless they name another."""
        found: dict[str, Any] = {
            p.name: path for p, path in self._members().items() if p not in given_purposes(options)
        }
        return replace(options, **found)

    def _members(self) -> Mapping[Purpose, Path]:
        if marks_fixed_file(self.model.metadata):
            earlier = Metadata.from_props(self.model.metadata)
            own = (each for each in earlier.purposes if hasattr(SourceOptions, each.name))
            return {each: member_path(self.model.path, earlier, each) for each in own}
        takes_states = any(value.dtype in FLOATS and len(value.shape or ()) == 3 for value in self.model.inputs)
        return self.contents.members if takes_states else {}

    def left_out(self, taken: Collection[Purpose]) -> list[str]:
        """Return a warning for each graph of the folder that has none of these purposes."""
        found = {} if marks_fixed_file(self.model.metadata) else self.contents.members
        return [
            f"'{path}' was left out: the decoder takes nothing that the {purpose.noun} makes"
            for purpose, path in found.items()
            if purpose not in taken
        ]

    def recovered(self, options: SourceOptions) -> tuple[Source, Encoder | None]:
        """Return the first decoder that can be read, with its encoder. If none can, the first one's refusal stands."""
        try:
            return _with_encoder(self.model, options)
        except (NoCacheError, UnfixableError):
            for path in () if marks_fixed_file(self.model.metadata) else self.contents.decoders[1:]:
                with contextlib.suppress(NoCacheError, UnfixableError, UsageError):
                    model = read(path)
                    # The output's graphs are settled by now, so one that needs further exports cannot stand in.
                    is_served = replace(self, model=model).completed(options) == options
                    if is_served and not marks_fixed_file(model.metadata):
                        return _with_encoder(model, options)
            raise


def _with_encoder(model: Model, options: SourceOptions) -> tuple[Source, Encoder | None]:
    source = recover(model, Hints.of(options))
    return source, None if options.encoder is None else paired_encoder(Path(options.encoder), source)


def open_export(source: Path) -> Export:
    contents = contents_of(source)
    return Export(contents, read(contents.decoders[0]))
