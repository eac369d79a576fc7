"""The report that the functions return and `--json` prints: plain dictionaries, whose keys stay."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    import onnx_ir as ir


class Tensor(TypedDict):
    name: str
    dtype: str
    shape: list[int | str | None] | None


class Signature(TypedDict):
    inputs: list[Tensor]
    outputs: list[Tensor]


class AttentionLayer(TypedDict):
    cache: int
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    softcap: float | None
    window: int | None
    chunk: int | None
    distance_bias: bool
    sinks: bool


class Check(TypedDict):
    provider: str
    precision: str
    widened: bool
    streamed: bool
    metric: str
    error: float
    tolerance: float
    arithmetic_on_cpu: list[str]


class Loss(TypedDict):
    kl_divergence: float
    top_token_agreement: float
    tokens: int
    # Whether the file ran in float32, so that the rounding of activations is left out.
    widened: bool


class Verification(TypedDict):
    provider: str
    # The strongest witness that no state was left frozen: "reference", "signature", "prompt" or "none".
    evidence: str
    positions: list[list[int]]
    batch_sizes: list[int]
    sequence_lengths: list[int]
    cache_lengths: list[int]
    frozen_error: float
    checks: list[Check]
    notes: list[str]
    # What --quantize cost.
    loss: Loss | None


class Report(TypedDict):
    source: str | None
    output: str | None
    target: str
    caches: int
    # The number of states that are no layer's keys or values.
    other_states: int
    # Each input's role, by its name.
    roles: dict[str, str]
    layers: list[AttentionLayer]
    before: Signature | None
    after: Signature
    # The second file's, with --split-context.
    context: Signature | None
    # Each of batch_size, sequence_length and cache_length: its size, or None where it is free.
    dimensions: dict[str, int | None]
    max_positions: int | None
    min_onnxruntime: str | None
    quantized_to: str | None
    warnings: list[str]
    verified: bool
    verification: Verification | None


def type_name(element: "ir.DataType | None") -> str:
    name = "unknown" if element is None else element.name.lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def _describe_tensor(value: "ir.Value") -> Tensor:
    shape = None if value.shape is None else [dim if isinstance(dim, int) else dim.value for dim in value.shape]
    return Tensor(name=str(value.name), dtype=type_name(value.dtype), shape=shape)


def describe_signature(inputs: Sequence["ir.Value"], outputs: Sequence["ir.Value"]) -> Signature:
    return Signature(inputs=list(map(_describe_tensor, inputs)), outputs=list(map(_describe_tensor, outputs)))
