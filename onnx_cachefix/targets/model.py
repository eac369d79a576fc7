"""The fixed model around its nodes: interface, versions and metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.graph.assemble import assemble
from onnx_cachefix.graph.nodes import Opsets
from onnx_cachefix.graph.ort import version_tuple
from onnx_cachefix.metadata import Metadata
from onnx_cachefix.options import Options
from onnx_cachefix.step.source import Source
from onnx_cachefix.targets.sizes import Sizes
from onnx_cachefix.targets.standard import LLM_OPSET
from onnx_cachefix.version import __version__

# The first onnxruntime that loads each opset, from the first that was not widely supported.
OPSET_VERSIONS = {23: "1.23.2", 24: "1.24.4", 25: "1.24.4", 26: "1.25.1"}
LATER_OPSETS_VERSION = "1.32.0"


@dataclass(frozen=True)
class Fixed:
    model: ir.Model
    sizes: Sizes
    metadata: Metadata


def finish(
    source: Source,
    options: Options,
    sizes: Sizes,
    inputs: Sequence[ir.Value],
    results: Mapping[ir.Value, ir.Value],
    opsets: Opsets,
    warnings: Sequence[str],
    max_positions: int | None,
    operators_need: str | None,
) -> Fixed:
    names = [value.name for value in (*inputs, *results)]
    if clash := next((name for index, name in enumerate(names) if name in names[:index]), None):
        raise UnfixableError(
            f"The name '{clash}' would stand twice among the inputs and outputs. Rename it in the export."
        )
    opset = opsets[""]
    opset_needs = OPSET_VERSIONS.get(opset, LATER_OPSETS_VERSION) if opset >= min(OPSET_VERSIONS) else None
    minimum = max(filter(None, (operators_need, opset_needs)), key=version_tuple, default=None)
    metadata = Metadata(
        options.target, options.last_token_logits, options.dtype, max_positions, minimum, tuple(warnings)
    )
    model = ir.Model(
        assemble(inputs, results, opsets),
        ir_version=max(source.model.ir_version, 11 if opset >= LLM_OPSET else 8),
        producer_name="onnx-cachefix",
        producer_version=__version__,
        metadata_props={**source.model.metadata, **metadata.to_props()},
    )
    return Fixed(model, sizes, metadata)
