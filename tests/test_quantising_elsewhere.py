"""--quantize beyond the main graph: in the context file, and in subgraphs."""

import onnx
import pytest
from contract import Export
from onnx import helper
from support import LLAMA, save

import onnx_cachefix

T5 = Export("inputs", "tf5.27-t5")


def products(graph):
    return [node.op_type for node in graph.node if node.op_type.startswith(("MatMul", "Gemm"))]


def test_the_context_file_is_quantised_and_verified(out):
    report = onnx_cachefix.fix(T5.model, out, quantize="int4", split_context=True)

    context = onnx.load(path := out.with_suffix(".context.onnx"))
    assert set(products(context.graph)) == {"MatMulNBits"}
    assert report["verification"]["checks"][0]["tolerance"] == 0.002
    first, second = [node for node in context.graph.node if node.op_type == "MatMulNBits"][:2]
    first.input[1:], second.input[1:] = second.input[1:], list(first.input[1:])
    save(context, path)
    with pytest.raises(onnx_cachefix.VerificationError):
        onnx_cachefix.verify(T5.model, out)


@pytest.mark.thorough
def test_a_matrix_that_subgraphs_read_is_quantised_and_verified(tmp_path, out):
    model = onnx.load(LLAMA.model)
    head = model.graph.node.pop()

    def branch(name):
        result = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 1, 96])
        return helper.make_graph([helper.make_node("MatMul", head.input, [name])], name, [], [result])

    model.graph.node.extend(
        [
            helper.make_node("ReduceMax", head.input[:1], ["peak"], keepdims=0),
            helper.make_node("IsNaN", ["peak"], ["odd"]),
            helper.make_node("If", ["odd"], head.output, then_branch=branch("one"), else_branch=branch("other")),
        ]
    )

    report = onnx_cachefix.fix(save(model, tmp_path / "source.onnx"), out, quantize="int4")

    (choice,) = (node for node in onnx.load(out).graph.node if node.op_type == "If")
    assert [products(each.g) for each in choice.attribute] == [["MatMulNBits"]] * 2
    assert report["verification"]["checks"][0]["tolerance"] == 0.002
    onnx.checker.check_model(out, full_check=True)
