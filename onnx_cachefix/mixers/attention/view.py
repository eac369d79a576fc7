"""A probe's tensors by row, token and head, whatever their layout in the source."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph.nodes import Unsupported, dims, kind, size
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.mixers.attention.probe import Probe, ScoreProbe, Step


class View:
    """`owned` gives, for each of the probe's data values, the flat indices of each token: [rows, tokens, elements]."""

    def __init__(self, probe: Probe, scores: ScoreProbe, owned: Mapping[ir.Value, Array]) -> None:
        site = probe.site
        self.probe, self.scores, self.owned = probe, scores, owned
        self.key_dim, self.slot_count = dims(site.keys)[-2:]
        self.value_dim = dims(site.values)[-1]
        # For each row, token and head, its row in the query, the scores and the output.
        self.head_rows = owned[probe.query][..., :: self.key_dim] // self.key_dim
        self.rows, self.tokens, self.heads = self.head_rows.shape

    @property
    def fingerprint(self) -> bytes:
        layout = b"".join(self.owned[value].tobytes() for value in self.probe.data)
        return self.probe.region.fingerprint + self.scores.region.fingerprint + layout

    def filled(self, fill: float) -> list[Array]:
        return [np.full(dims(value), fill, np.float32) for value in self.probe.data]

    def per_token(self, data: Sequence[Array], value: ir.Value) -> Array:
        """[rows, tokens, elements]"""
        picked: Array = data[self.probe.data.index(value)].ravel()[self.owned[value]]
        return picked

    def output(self, step: Step) -> Array:
        """[rows, tokens, heads, dim]"""
        picked: Array = step.output.reshape(-1, self.value_dim)[self.head_rows]
        return picked

    def caches(self, step: Step, heads: Array) -> tuple[Array, Array]:
        """The keys and the values that `heads` read, each [rows, heads, slots, dim]."""

        def read(matrices: Array, product: ir.Node) -> Array:
            *batch, rows_each, _ = dims(product.outputs[0])
            which = np.broadcast_to(np.arange(math.prod(matrices.shape[:-2])).reshape(matrices.shape[:-2]), batch)
            flat = matrices.reshape(-1, *matrices.shape[-2:])
            picked: Array = flat[which.ravel()[self.head_rows[:, 0, heads] // rows_each]]
            return picked

        site = self.probe.site
        return read(step.keys, site.product).swapaxes(-1, -2), read(step.values, site.mix)

    def logits(self, start: int, products: Array | None = None) -> Array:
        """[rows, tokens, heads, slots], with one more slot where the layer has sinks."""
        given = np.zeros(self.scores.shape, np.float32) if products is None else products
        picked: Array = self.scores(given, start)[self.head_rows]
        return picked


def require_products(probe: Probe) -> None:
    """Both products are MatMuls with the cache on the right, and with a row for each head of each token."""
    site = probe.site
    for node, cache in ((site.product, site.keys), (site.mix, site.values)):
        if kind(node) != "MatMul" or node.inputs[1] is not cache or min(len(dims(v)) for v in node.inputs if v) < 2:
            raise Unsupported(node, "is attention in a form other than a MatMul with the cache on its right")
    rows = {size(value) // dims(value)[-1] for value in (site.query, *site.product.outputs, *site.mix.outputs)}
    if len(rows) != 1 or dims(site.keys)[-1] != dims(site.values)[-2]:
        raise Unsupported(site.mix, "does not give one output for each head of the query")
