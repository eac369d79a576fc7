"""Give the inputs and outputs the source's layouts again, which `frontends/layouts.py` took from them."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.values import declared_shape, dtype
from onnx_cachefix.interface.ports import Interface
from onnx_cachefix.step.layout import TokenLayout


def with_layouts(
    interface: Interface, computed: Mapping[ir.Value, ir.Value], layouts: Mapping[str, TokenLayout]
) -> tuple[Interface, dict[ir.Value, ir.Value]]:
    """Return the interface and what computes its outputs. Rewires the inputs' readers in place."""
    inputs, computed, moved = [each.value for each in interface.inputs], dict(computed), {}
    for old in (value for value in (*inputs, *interface.results) if value.name in layouts):
        layout, shape = layouts[str(old.name)], declared_shape(old)
        moved[old] = build.variable(dtype(old), layout.shape_in_file(shape), old.name)
        if old in inputs:
            build.replace(old, op("Transpose", moved[old], perm=layout.to_step(len(shape))))
        else:
            computed[old] = op("Transpose", computed[old], perm=layout.from_step(len(shape)))
    interface = replace(
        interface,
        inputs=tuple(replace(each, value=moved.get(each.value, each.value)) for each in interface.inputs),
        results=tuple(moved.get(value, value) for value in interface.results),
        layouts=layouts,
    )
    return interface, {moved.get(value, value): result for value, result in computed.items()}
