"""An export that sorts its tokens by their experts is freed only where that sort can be undone."""

import numpy as np
import onnx
import pytest
from contract import Export, assert_equals_pytorch
from support import needs_batched_chunks, save
from synthetic import Graph

import onnx_cachefix
from onnx_cachefix.frontends.sorted_experts import with_unsorted_experts
from onnx_cachefix.graph.read import read

EXPORT = Export("pasts", "exporters-qwen3-moe-decode")


@needs_batched_chunks
def test_the_experts_are_fused_and_the_sorting_source_is_the_witness(out):
    report = onnx_cachefix.fix(EXPORT.model, out, target="onnxruntime", strict=True)

    assert [node.op_type for node in onnx.load(out).graph.node].count("MoE") == 1
    assert report["verification"]["evidence"] == "source" and not report.get("expanded")
    assert_equals_pytorch(out, EXPORT, length=32)


def last(model, kind):
    return next(node for node in reversed(model.graph.node) if node.op_type == kind)


def changed(kind, index, change):
    """Put `change(g, value)` before one input of the last node of a kind. Its shape stays."""

    def edit(model):
        g, node = Graph("edit"), last(model, kind)
        declared = next(each for each in model.graph.value_info if each.name == node.input[index])
        node.input[index] = change(g, node.input[index])
        model.graph.value_info.add(name=node.input[index], type=declared.type)
        g.insert(model, node)

    return edit


def with_swapped_experts(model):
    split = next(node for node in model.graph.node if node.op_type == "Split" and len(node.output) == 4)
    split.output[0], split.output[1] = split.output[1], split.output[0]


def with_merged_bins(model):
    g, tally = Graph("edit"), last(model, "ScatterElements")
    clip = next(node for node in model.graph.node if node.output[0] == tally.input[1])
    clip.input[2] = g.constant(2)
    g.insert(model, clip)


EDITS = {
    "a capacity": changed("CumSum", 0, lambda g, counts: g.Min(counts, np.int32(100_000))),
    "rows that meet": changed("ScatterND", 2, lambda g, rows: g.CumSum(rows, 0)),
    "a factor by the sorted place": changed("ScatterND", 2, lambda g, rows: g.Mul(rows, np.ones((2, 1)))),
    "runs in another order": with_swapped_experts,
    "two experts in one run": with_merged_bins,
}


@pytest.mark.parametrize("name", [None, *EDITS])
def test_a_sort_stays_unless_each_row_is_computed_alone_by_its_own_expert(name, out):
    model = onnx.load(EXPORT.model)
    if name:
        EDITS[name](model)

    assert (with_unsorted_experts(read(save(model, out))) is None) == bool(name)
