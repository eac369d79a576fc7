"""The growing decoders of `texts`, with their pasts and presents turned into each other kind."""

import numpy as np
import texts
from onnx import helper
from synthetic import Graph
from texts import FLOAT, Form

END = 2**40
WITH_POSITIONS = Form("growing", positions="input")


def growing(spec, form=WITH_POSITIONS):
    return texts.build(spec, form)


def pairs(model):
    """The declarations of each past and its present."""
    pasts = [each for each in model.graph.input if each.name.startswith("past_")]
    return list(zip(pasts, model.graph.output[1:], strict=False))


def declare(model, name, shape, following, element=FLOAT):
    """Add an input, and the output that continues it."""
    model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
    model.graph.output.append(helper.make_tensor_value_info(following, element, shape))
    return model


def append(model, g):
    model.graph.node.extend(g.nodes)
    model.graph.initializer.extend(g.initializers)
    return model


def with_presents(model, change):
    """`change(g, present, new)` makes each present from the longer past and the call's own tokens."""
    g, joins = Graph("present"), {node.output[0]: node for node in model.graph.node}
    for _, present in pairs(model):
        present.name = change(g, present.name, joins[present.name].input[1])
        present.type.tensor_type.shape.dim[2].dim_param = f"length_of_{present.name}"
    return append(model, g)


def trimmed(model, *counts):
    """Each layer keeps so many tokens, or with None all."""
    left = iter(np.repeat(counts, len(pairs(model)) // len(counts)))
    return with_presents(
        model, lambda g, present, _: g.Slice(present, [-n], [END], [2]) if (n := next(left)) else present
    )


def kept_by_caller(model):
    return with_presents(model, lambda g, _, new: g.Identity(new))


def shifted(model):
    return with_presents(model, lambda g, present, _: g.Slice(present, [1], [END], [2]))


def pinned(model, **sizes):
    for each in (*model.graph.input, *model.graph.output):
        for dim in (dim for dim in each.type.tensor_type.shape.dim if dim.dim_param in sizes):
            dim.dim_value = sizes[dim.dim_param]
    return model


def padded(model, slots):
    """For one token after a past of a fixed length, with a mask of so many slots."""
    return pinned(model, tokens=1, past=slots - 1, total=slots)


def _shape(declared):
    return [dim.dim_param or dim.dim_value for dim in declared.type.tensor_type.shape.dim]


def reordered(model, order):
    """With the axes of each past and present in another order."""
    before, after = Graph("before"), Graph("after")
    for past, present in pairs(model):
        before.Transpose(f"{past.name}_given", perm=np.argsort(order).tolist(), name=past.name)
        for each, name in ((past, f"{past.name}_given"), (present, after.Transpose(present.name, perm=order))):
            each.CopyFrom(helper.make_tensor_value_info(name, FLOAT, [_shape(each)[axis] for axis in order]))
    return before.insert(append(model, after), model.graph.node[0])


def stacked(model, axis, *, split=False):
    """With one past and one present for all layers, which lie along a new axis."""
    before, after, own = Graph("unstack"), Graph("stack"), pairs(model)
    parts = before.Split("past", axis=axis, num_outputs=len(own), outputs=len(own)) if split else None
    for number, (past, _) in enumerate(own):
        if parts:
            before.Squeeze(parts[number], [axis], name=past.name)
        else:
            before.Gather("past", number, axis=axis, name=past.name)
    after.Concat(*(after.Unsqueeze(present.name, [axis]) for _, present in own), axis=axis, name="present")
    for ports, name, first in zip((model.graph.input, model.graph.output), ("past", "present"), own[0], strict=True):
        shape = _shape(first)
        del ports[-len(own) :]
        ports.append(helper.make_tensor_value_info(name, FLOAT, [*shape[:axis], len(own), *shape[axis:]]))
    return before.insert(append(model, after), model.graph.node[0])
