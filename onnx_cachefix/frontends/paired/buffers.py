"""Pair the buffers that an export takes with the outputs that return them, and give them sizes."""

from collections.abc import Iterator, Mapping
from itertools import product

import onnx_ir as ir

from onnx_cachefix.errors import refusal
from onnx_cachefix.frontends.paired.pairs import are_alike
from onnx_cachefix.graph.nodes import kind, operands
from onnx_cachefix.graph.paths import reached
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.tensors import FLOATS
from onnx_cachefix.graph.values import declared_shape, is_static
from onnx_cachefix.operators.table import PRODUCTS, SCATTERS, VIEWS
from onnx_cachefix.step.inputs import BATCH, CACHE, CACHE_RANK
from onnx_cachefix.step.uses import Uses, data_operands, is_attention

# Each past with its present.
Pairs = Mapping[ir.Value, ir.Value]
# By an input's name. Each size is a number, BATCH or CACHE.
Sizes = Mapping[str, list[int | str]]


def is_cache(value: ir.Value, uses: Uses, pairs: Pairs) -> bool:
    """Whether the input is extended or written to, as a cache is and an image or a mask is not."""
    rank = len(value.shape or ())
    if (rank < CACHE_RANK and value not in pairs) or not uses.is_read(value) or uses.attentions_masked_by(value):
        return False
    views = reached(uses.nodes, [value], lambda node: kind(node) in (*VIEWS, "Cast"))
    readers = [node for node in uses.nodes if not views.isdisjoint(operands(node))]
    if rank < CACHE_RANK:
        is_written = any(kind(node) in (*SCATTERS, "Where") for node in readers)
        return is_written and bool(uses.attentions) and not _is_before_attention(value, uses)
    for node in readers:
        if kind(node) in (*SCATTERS, "Concat") or (is_attention(node) and views.isdisjoint(node.inputs[:3])):
            return True
    return value in pairs or any(output.shape == value.shape for output in uses.outputs)


def find_pairs(model: Model, uses: Uses) -> dict[ir.Value, ir.Value]:
    """Return each input that comes back in its own shape. An output that holds its very elements is preferred."""
    pairs: dict[ir.Value, ir.Value] = {}
    ranked = ((value, len(value.shape or ())) for value in model.inputs)
    candidates = [value for value, rank in ranked if rank >= CACHE_RANK - (value.dtype in FLOATS)]
    for value in (each for each in candidates if is_static(each) or not _may_be_tokens(each, uses)):
        held = holders(value, uses)
        free = (each for each in model.outputs[1:] if each in held and each not in pairs.values())
        if (found := next((each for each in free if each.shape and are_alike(value, each)), None)) is not None:
            pairs[value] = found
    for value in (each for each in candidates if is_static(each) and each not in pairs):
        free = (each for each in model.outputs[1:] if value in uses.sources(each) and each not in pairs.values())
        if (found := next((e for e in free if (e.shape, e.dtype) == (value.shape, value.dtype)), None)) is not None:
            pairs[value] = found
    return {value: pairs[value] for value in candidates if value in pairs}


def holders(value: ir.Value, uses: Uses) -> set[ir.Value]:
    """Return the values that an input's contents reach before any product. Attention hands its past on beside one."""
    found = {value}
    for node in uses.nodes:
        if is_attention(node):
            found.update(
                present for past, present in zip(node.inputs[4:6], node.outputs[1:], strict=False) if past in found
            )
        elif kind(node) not in PRODUCTS and not found.isdisjoint(data_operands(node)):
            found.update(node.outputs)
    return found


def _is_before_attention(value: ir.Value, uses: Uses) -> bool:
    return any(value in uses.sources(uses.keys_of(node)[1]) for node in uses.attentions[:1])


def _may_be_tokens(value: ir.Value, uses: Uses) -> bool:
    """Embeddings come back in their own shape too, as hidden states."""
    return _is_before_attention(value, uses) and isinstance(declared_shape(value)[1], str)


def buffer_sizes(pairs: Pairs, rows: int | str) -> Iterator[Sizes]:
    """Yield each reading of the buffers' symbols, the likeliest first. `rows` is what the tokens declare."""
    shapes: dict[str, list[int | str]] = {}
    for past, present in pairs.items():
        sizes = zip(declared_shape(past), declared_shape(present), strict=True)
        shapes[str(past.name)] = [next((n for n in both if isinstance(n, int)), both[0]) for both in sizes]
    unknown = {name: [n for n in shape if isinstance(n, str) and n != rows] for name, shape in shapes.items()}
    for name, symbols in unknown.items():
        if len(symbols) > 1 + (rows not in shapes[name]):
            raise refusal(
                f"The buffer '{name}' has more free sizes than its rows and its slots",
                "Export it again with the others fixed",
            )
    # Where the rows have a symbol of their own, only a valid graph tells it from the slots'.
    for first, only in product((BATCH, CACHE), (CACHE, BATCH)):
        found = {}
        for name, shape in shapes.items():
            meanings = iter([first, CACHE if first == BATCH else BATCH] if len(unknown[name]) > 1 else [only])
            found[name] = [n if isinstance(n, int) else BATCH if n == rows else next(meanings) for n in shape]
        yield found
