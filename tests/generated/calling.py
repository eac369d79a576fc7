"""Feed a text to an export or to a fixed file, in plain onnxruntime and as the manual says."""

from itertools import cycle

import numpy as np
import onnx
import onnxruntime as ort

from generated.cases import VOCABULARY
from generated.exports import STATES
from generated.reference import Text

PLAIN_INPUTS = ("input_ids", "cache_position", "attention_mask", "position_ids", "prefix_length")


def open_session(source):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def thawed(frozen):
    """The same nodes, with the frozen buffers as inputs and their next values as outputs."""
    model = onnx.ModelProto()
    model.CopyFrom(frozen)
    for name in STATES:
        buffer = next(each for each in model.graph.initializer if each.name == f"past_{name}")
        model.graph.input.append(onnx.helper.make_tensor_value_info(buffer.name, buffer.data_type, buffer.dims))
        model.graph.output.append(onnx.helper.make_tensor_value_info(f"present_{name}", buffer.data_type, buffer.dims))
        model.graph.initializer.remove(buffer)
    return model


def random_text(rng, rows, length, *, padded, shift):
    """The first row has the most padding, and the last row's positions begin at `shift`."""
    padding = rng.integers(1, length // 3 + 2, (rows, 1)) // (1 + 9 * np.arange(rows)[:, None]) * padded
    from_first = np.arange(length) - padding
    positions = np.maximum(from_first, 0)
    positions[-1] += shift
    prefix = rng.integers(2, 40, rows)
    return Text(rng.integers(VOCABULARY, size=(rows, length)), from_first >= 0, positions, prefix)


def split(length, sizes):
    calls, start, sizes = [], 0, cycle(sizes)
    while start < length:
        calls.append(range(start, min(start + next(sizes), length)))
        start = calls[-1].stop
    return calls


def converse(session, text, calls, *, cache_length=None, dirty=False, mask_grows=False):
    """Yields each call's logits. With no `cache_length` the past grows, and so does the mask.

    A `dirty` cache holds an earlier conversation, and its mask leaves the unwritten slots to the causal one.
    """
    rows, rng = len(text.ids), np.random.default_rng(0)
    inputs = {each.name: each for each in session.get_inputs()}

    def blank(state):
        shape = [rows, *(size if isinstance(size, int) else cache_length or 0 for size in state.shape[1:])]
        return (dirty * rng.standard_normal(shape)).astype("f2" if "float16" in state.type else "f4")

    states = {name: blank(each) for name, each in inputs.items() if name not in PLAIN_INPUTS}
    for call in calls:
        mask = np.full((rows, call.stop if mask_grows else cache_length or call.stop), dirty)
        mask[:, : call.stop] = text.real[:, : call.stop]
        known = text.ids[:, call], np.array(call), mask, text.positions[:, call], text.prefix
        feeds = {name: value for name, value in zip(PLAIN_INPUTS, known, strict=True) if name in inputs}
        if "cache_position" in feeds and len(inputs["cache_position"].shape) == 2:
            feeds["cache_position"] = np.tile(call, (rows, 1))
        if declared := "prefix_length" in feeds and inputs["prefix_length"].shape:
            feeds["prefix_length"] = np.resize(text.prefix, [1 if size == 1 else rows for size in declared])
        feeds = {name: np.ascontiguousarray(value, np.int64) for name, value in feeds.items()}
        logits, *presents = session.run(None, feeds | states)
        states = dict(zip(states, presents, strict=True))
        yield logits
