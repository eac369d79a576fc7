"""Each node of a half-precision file has a CUDA kernel, by onnxruntime's own table. No GPU is needed.

A node without one runs on the host, with a copy each way on every call. In bfloat16 the file may not load at all.
An operator that is not in cuda_kernels.json fails too: add it from the document that the file names.
"""

import json
from pathlib import Path

import onnx
import onnx.parser
import pytest
from support import Case, reached_by

import onnx_cachefix

KERNELS = json.loads(Path(__file__).with_name("cuda_kernels.json").read_text())["kernels"]
STANDARD = "ai.onnx"

# Each case, and the type to convert it to.
SOURCES = {
    "tf4.52-qwen2-fp16": None,
    "tf4.57-qwen3-bf16": None,
    "tf5.27-gemma2-softcap": "float16",
    "tf5.27-gpt2": "float16",
    "hand-alibi": "float16",
    "hand-interleaved": "float16",
    "hand-sinks": "float16",
}
VARIANTS = [
    "onnx",
    "onnx+last_token_logits+per_row_positions",
    "onnxruntime",
    "onnxruntime+last_token_logits+per_row_positions",
    "genai",
    "genai+last_token_logits",
    "optimum",
    "optimum+last_token_logits",
]


def opsets_of(model):
    return {entry.domain: entry.version for entry in model.opset_import}


def element_types(model):
    """Infer node by node, because whole-graph inference stops at the first com.microsoft operator."""
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    types |= {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.domain == "com.microsoft":
            types |= dict.fromkeys(node.output, types[node.input[0]])
            continue
        schema = onnx.defs.get_schema(node.op_type, opsets_of(model)[""])
        inputs = {name: onnx.helper.make_tensor_type_proto(types[name], None) for name in node.input if name}
        outputs = onnx.shape_inference.infer_node_outputs(schema, node, inputs)
        types |= {name: found.tensor_type.elem_type for name, found in outputs.items()}
    return {name: onnx.TensorProto.DataType.Name(element).lower() for name, element in types.items()}


def device_nodes(model):
    """The nodes that read the inputs' data. Work on constants and shapes alone is folded, or left on the host."""
    data = reached_by(model.graph, (value.name for value in model.graph.input))
    return [node for node in model.graph.node if data.intersection(node.input)]


def signature(node, types):
    """The types that choose the kernel."""
    if node.op_type == "Cast":
        return [types[node.input[0]], types[node.output[0]]]
    return [types[node.input[1 if node.op_type == "Where" else 0]]]


def covers(opsets, version):
    """A kernel for "13+" serves the definition of opset 13 for as long as that stands, and no later one."""
    if opsets.endswith("+"):
        return version == int(opsets[:-1])
    first, last = map(int, opsets.split("-"))
    return first <= version <= last


def has_kernel(node, opset, wanted):
    version = opset if node.domain else onnx.defs.get_schema(node.op_type, opset).since_version
    return any(
        all(each in offered.split() for each, offered in zip(wanted, types.split("->"), strict=True))
        for opsets, types in KERNELS.get(f"{node.domain or STANDARD}.{node.op_type}", {}).items()
        if covers(opsets, version)
    )


def missing_kernels(model):
    """A float16 node must have a bfloat16 kernel too: a bfloat16 export of the same model gets the same node."""
    types, opsets, missing = element_types(model), opsets_of(model), set()
    for node in device_nodes(model):
        own, opset = signature(node, types), opsets[node.domain]
        for wanted in (own, ["bfloat16" if each == "float16" else each for each in own]):
            if not has_kernel(node, opset, wanted):
                missing.add(f"{node.op_type}({' -> '.join(wanted)}) at opset {opset}")
    return sorted(missing)


def fixed_model(case, variant, dtype, folder):
    target, *flags = variant.split("+")
    options = dict.fromkeys(flags, True)
    output = path = folder / "fixed.onnx"
    if target in ("genai", "optimum"):
        (folder / "config.json").write_text('{"eos_token_id": 2}')
        options["config"], output, path = folder, folder / "fixed", folder / "fixed" / "model.onnx"
    onnx_cachefix.fix(Case(case).model, output, verify=False, target=target, dtype=dtype, **options)
    return onnx.load(path, load_external_data=False)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("case", SOURCES)
def test_every_node_has_a_cuda_kernel(case, variant, tmp_path):
    model = fixed_model(case, variant, SOURCES[case], tmp_path)
    assert {"float16", "bfloat16"} & set(element_types(model).values())
    assert missing_kernels(model) == []


@pytest.mark.parametrize(
    ("opset", "element", "body", "missing"),
    [
        (20, "float", "y = Reciprocal(x)", []),
        (20, "bfloat16", "y = Reciprocal(x)", ["Reciprocal(bfloat16) at opset 20"]),
        (20, "float16", "y = Reciprocal(x)", ["Reciprocal(bfloat16) at opset 20"]),
        (20, "float16", "y = Cos(x)", ["Cos(bfloat16) at opset 20"]),
        (22, "float16", "y = Cos(x)", []),
        (20, "float", "a = com.microsoft.GroupQueryAttention(x) y = Neg(a)", ["GroupQueryAttention(float) at opset 1"]),
        (20, "float", "y = Atan(x)", ["Atan(float) at opset 20"]),
        (20, "float", "s = Shape(x) f = Cast<to=1>(s) a = Atan(f) y = Add(x, a)", []),
    ],
)
def test_the_check_names_the_nodes_without_a_kernel(opset, element, body, missing):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({element}[n] x) => ({element}[n] y) {{ {body} }}")
    assert missing_kernels(model) == missing
