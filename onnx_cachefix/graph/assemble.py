"""Make what the outputs need ready to be written: names are unique, and each repeated node or small constant is one."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence

import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import kind, made_by, operands, read_by, subgraphs, upstream
from onnx_cachefix.graph.paths import behind, stored_constants
from onnx_cachefix.graph.shapes import attributes_key
from onnx_cachefix.graph.tensors import raw_bytes

MERGED_BYTES = 4096
# Under this key of its `meta`, a value has the type and the shape that the file is to state for it.
DECLARED = "declared"


def assemble(inputs: Sequence[ir.Value], results: Mapping[ir.Value, ir.Value]) -> tuple[ir.Value, ...]:
    """Return the outputs. `results` maps each one's declaration (a name, a type and a shape) to what computes it."""
    holders = [build.op("Identity", value) for value in results.values()]
    merge_repeats(upstream(holders), set(holders))
    outputs: list[ir.Value] = []
    for declared, holder in zip(results, holders, strict=True):
        value = behind(holder, lambda node: kind(node) == "Identity")[-1]
        # A present must be the very output of its write, or binding it to its input would copy the cache.
        if value.producer() is None or value in outputs:
            value = build.op("Identity", value)
        value.name, value.type, value.shape = declared.name, declared.type, declared.shape
        outputs.append(value)
    nodes = upstream(outputs)
    constants = [v for v in read_by(nodes) if v.const_value is not None]
    _name_uniquely([*inputs, *outputs], constants, nodes)
    return tuple(outputs)


def merge_repeats(nodes: Sequence[ir.Node], kept: Collection[ir.Value]) -> None:
    """Make the readers of each repeated node or small constant read its first copy."""
    constants: dict[Hashable, ir.Value] = {}
    computed: dict[Hashable, ir.Node] = {}
    # A CPU packs a quantised product's constants on loading, and gets float16 scales wrong that two products share.
    products = (node for node in nodes if node.op_type == "MatMulNBits")
    packed = set(stored_constants(value for node in products for value in operands(node)[1:]))
    for node in nodes:
        for value in operands(node):
            tensor = value.const_value
            if tensor is not None and tensor.nbytes <= MERGED_BYTES and value not in packed:
                first = constants.setdefault((tensor.dtype, str(tensor.shape), raw_bytes(tensor)), value)
                if first is not value:
                    build.replace(value, first)
        if subgraphs(node) or node.outputs[0] in kept:
            continue
        present = tuple(value.name != "" for value in node.outputs)
        twin = computed.setdefault((kind(node), attributes_key(node), tuple(node.inputs), present), node)
        if twin is not node:
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                build.replace(old, new)


def _name_uniquely(fixed: Sequence[ir.Value], constants: Sequence[ir.Value], nodes: Sequence[ir.Node]) -> None:
    """Keep the source's names where possible, since profiles and quantisers show them."""
    graphs = [graph for outer in nodes for graph in subgraphs(outer)]
    inner = [value for graph in graphs for value in (*graph.inputs, *made_by(graph.all_nodes()))]
    taken = {str(value.name) for value in (*fixed, *inner)}
    counts: Counter[str] = Counter()

    def claim(stem: str) -> str:
        name = stem
        while name in taken:
            counts[stem] += 1
            name = f"{stem}_{counts[stem]}"
        taken.add(name)
        return name

    interface = set(fixed)
    for value in constants:
        value.name = claim(value.name or "constant")
    for node in nodes:
        for value in node.outputs:
            if value not in interface and value.name != "":
                value.name = claim(value.name or node.op_type.lower())
                value.type = value.shape = None
                if DECLARED in value.meta:
                    build.typed(value, *value.meta[DECLARED])
        node.name = claim(node.name or f"node_{node.outputs[0].name}")
        node.doc_string = None
        node.metadata_props.clear()
