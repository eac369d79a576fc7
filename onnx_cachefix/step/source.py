"""Read an export as a program at the sizes that it was made for."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnx_cachefix.errors import NoCacheError, UnfixableError, UsageError
from onnx_cachefix.files.read import Model, read
from onnx_cachefix.graph.fold import fold
from onnx_cachefix.graph.nodes import (
    Program,
    Unsupported,
    constant,
    downstream,
    is_static,
    kind,
    operands,
    optional,
    upstream,
)
from onnx_cachefix.graph.operators import SCATTERS
from onnx_cachefix.graph.shapes import InvalidNode
from onnx_cachefix.graph.tensors import INDEX_TYPES
from onnx_cachefix.metadata import marks_fixed_file
from onnx_cachefix.report.schema import Signature, describe_signature

MAX_GUESSES = 12


@dataclass(frozen=True)
class Source:
    """A folded export, made for `rows` rows of `tokens` tokens."""

    model: Model
    program: Program
    rows: int
    tokens: int
    declared: Signature


def open_source(model: Model) -> Source:
    _refuse_working_caches(model)
    problems: list[Exception] = []
    for guess in _size_guesses(model):
        try:
            return _specialise(read(model.path) if problems else model, *guess)
        except (InvalidNode, Unsupported) as problem:
            problems.append(problem)
    raise UsageError(f"'{model.path}' is not a valid graph: {problems[0]}. Export it again.")


def _refuse_working_caches(model: Model) -> None:
    if marks_fixed_file(model.metadata):
        raise NoCacheError(
            f"The caches of '{model.path}' are inputs already: onnx-cachefix wrote it. "
            "Use it as it is, or start from the original export."
        )
    used = model.used_values()
    for value in model.inputs:
        if value in used and value.shape is not None and len(value.shape) >= 4 and _reaches_cache(model, value):
            raise NoCacheError(
                f"The caches of '{model.path}' are inputs already ('{value.name}' is one). Use it as it is."
            )


def _reaches_cache(model: Model, value: ir.Value) -> bool:
    """Whether the input is extended or written to, as a cache is and an image or a mask is not."""
    views = {value}
    for node in upstream(model.outputs):
        if views.isdisjoint(operands(node)):
            continue
        if kind(node) in (*SCATTERS, "Concat") or node.op_type.endswith("Attention"):
            return value.dtype != ir.DataType.BOOL and "mask" not in str(value.name)
        if kind(node) in ("Transpose", "Identity", "Cast", "Gather", "Slice", "Split", "Squeeze", "Reshape"):
            views.update(node.outputs)
    return any(output.shape == value.shape for output in model.outputs)


def roles(model: Model) -> tuple[ir.Value, ir.Value]:
    """The inputs that hold the token ids and their positions."""
    used = model.used_values()
    inputs = [value for value in model.inputs if value in used]
    if len(inputs) == 2 and all(value.dtype in INDEX_TYPES and value.shape is not None for value in inputs):
        tokens, position = tokens_first(inputs)
        if len(tokens.shape or ()) == 2:
            return tokens, position
    names = ", ".join(f"'{value.name}'" for value in inputs) or "nothing"
    nodes = upstream(model.outputs)
    varying = downstream(nodes, *model.inputs)
    buffers = (optional(node, 0) for node in nodes if kind(node) in SCATTERS)
    if any(buffer not in varying for buffer in buffers):
        raise UnfixableError(
            f"'{model.path}' may hold a frozen cache, but it reads {names}. Export it with two integer inputs: "
            "token ids [batch, sequence] and their positions [sequence]."
        )
    raise no_cache(model.path)


def tokens_first(inputs: Iterable[ir.Value]) -> list[ir.Value]:
    """Token ids have more axes than their positions. Where both have two, the name decides."""
    return sorted(inputs, key=lambda value: (-len(value.shape or ()), "pos" in str(value.name)))


def no_cache(path: Path) -> NoCacheError:
    return NoCacheError(
        f"'{path}' has no frozen KV cache: nothing in it writes keys and values into a buffer by position. "
        "Only an export made with a static cache needs this repair."
    )


def _size_guesses(model: Model) -> list[tuple[int, int]]:
    """One token of one row, unless the inputs say otherwise. Relabelled inputs hide sizes that the inside shows."""
    tokens, _ = roles(model)
    guesses = [(1, 1)]
    nodes = upstream(model.outputs)
    from_tokens = downstream(nodes, tokens)
    for node in (node for node in nodes if node.outputs[0] in from_tokens):
        target = constant(optional(node, 1)) if kind(node) == "Reshape" else None
        for shape in (list(node.outputs[0].shape or ()), [] if target is None else target.ravel().tolist()):
            if len(shape) > 2:
                first, second = (dim if isinstance(dim, int) and dim > 0 else 1 for dim in shape[:2])
                guesses.append((first, second))
    declared = [dim if isinstance(dim, int) and dim > 0 else None for dim in tokens.shape or ()]
    return list(dict.fromkeys((declared[0] or rows, declared[1] or count) for rows, count in guesses))[:MAX_GUESSES]


def _specialise(model: Model, rows: int, count: int) -> Source:
    tokens, position = roles(model)
    signature, declared = describe_signature(model.inputs, model.outputs), list(position.shape or ())
    sizes = [rows, count][2 - len(declared) :]
    tokens.shape = ir.Shape([rows, count])
    position.shape = ir.Shape([d if isinstance(d, int) and d > 0 else n for d, n in zip(declared, sizes, strict=True)])
    program = Program(tokens, position, model.outputs, model.opsets)
    fold(program)
    logits = program.outputs[0]
    if (
        is_static(logits)
        and len(shape := list(logits.shape or ())) == 3
        and (shape[0] != rows or shape[1] not in (1, count))
    ):
        raise InvalidNode(f"tokens of shape {tokens.shape} give logits of shape {logits.shape}")
    return Source(model, program, rows, count, signature)
