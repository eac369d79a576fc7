"""The report that the functions return and `--json` prints: plain dictionaries, whose keys stay."""

from typing import TypedDict


class Tensor(TypedDict):
    name: str
    dtype: str
    shape: list[int | str | None] | None


class Tensors(TypedDict):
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


class LongPrompt(TypedDict):
    tokens: int
    # Whether a second row began with padding, and had positions that differ from its slots.
    left_padding: bool
    shifted_positions: bool


class Verification(TypedDict):
    provider: str
    # The strongest witness that no state was left frozen: "reference", "source", "signature" or "prompt".
    # Without one it is "assumed", on the user's word, or "none".
    evidence: str
    # Whether the source's fused operators were spelled out for that, since the CPU cannot run them.
    expanded: bool
    # The first and the last of each run of positions that the source was stepped through.
    positions: list[list[int]]
    # The prompt on which the file was compared with the untouched source, if there was one.
    prompt: LongPrompt | None
    batch_sizes: list[int]
    sequence_lengths: list[int]
    cache_lengths: list[int]
    frozen_error: float
    checks: list[Check]
    # Those that the file passed, but that a frozen cache would have passed too.
    inconclusive_checks: list[Check]
    notes: list[str]
    # What --quantize cost.
    loss: Loss | None


class Report(TypedDict):
    source: str | None
    # The other decoders in the source's folder.
    passed_over: list[str]
    output: str | None
    # The size in bytes of each file that was written, by its path.
    files: dict[str, int]
    # Whether they were written as a folder for a runtime, which `output` names.
    is_folder: bool
    # What the file answers: "text", as `generate` gives it, or "tokens" or "logits", which take a `Decoder`.
    answers: str
    # Where the source keeps its state: "frozen", "given", "growing", or nowhere if it is "whole".
    form: str | None
    target: str
    caches: int
    # The number of states that are no layer's keys or values.
    other_states: int
    # Each input's role, and each of the source's outputs', by name.
    roles: dict[str, str]
    output_roles: dict[str, str]
    layers: list[AttentionLayer]
    before: Tensors | None
    after: Tensors
    # Each further file's, under the name of its purpose: those of --split-context and of the flags so named.
    context: Tensors | None
    encoder: Tensors | None
    embeddings: Tensors | None
    vision: Tensors | None
    # The second graph of a static pair.
    prefill: Tensors | None
    # Each of batch_size, sequence_length and cache_length: its size, or None where it is free.
    dimensions: dict[str, int | None]
    max_positions: int | None
    min_onnxruntime: str | None
    quantized_to: str | None
    # The flags of an earlier run that stay in effect, since what they rounded or cut away is gone.
    inherited: list[str]
    warnings: list[str]
    verified: bool
    verification: Verification | None
