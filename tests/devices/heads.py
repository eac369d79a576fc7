"""Decoders with the heads of real models. A card chooses its attention kernel by those, and the fixtures' are tiny."""

from dataclasses import dataclass

import numpy as np
import synthetic
from onnx import TensorProto
from support import save


@dataclass(frozen=True)
class Heads:
    size: int
    kv_heads: int
    group: int
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    # The share of each head that is turned by its position.
    turned: float = 1.0

    def write(self, path):
        effects = [synthetic.Effect("queries", lambda g, queries, _: self._turn(g, queries), None)]
        effects += [synthetic.Effect("weights", self._beside_sinks, None)] * self.sinks
        spec = synthetic.Spec(
            length=max(40, 2 * (self.window or 0)),
            kv_heads=self.kv_heads,
            groups=self.group,
            dim=self.size,
            width=128,
            window=self.window,
            softcap=self.softcap,
            scale=2 * self.size**-0.5,  # sharp, so that one key among a thousand moves the logits
            effects=tuple(effects),
            store=lambda g, spec, layer, keys, values: synthetic._store(g, spec, layer, self._turn(g, keys), values),
            signature=True,
        )
        return save(synthetic.build(spec), path)

    def _turn(self, g, heads):
        if not (pairs := int(self.size * self.turned) // 2):
            return heads
        angles = g.Mul(g.Cast("position", to=TensorProto.FLOAT), np.tile(1e4 ** -(np.arange(pairs) / pairs), 2))
        part = g.Slice(heads, [0], [2 * pairs], [3]) if self.turned < 1 else heads
        first, second = g.Split(part, outputs=2, axis=3, num_outputs=2)
        turned = g.Add(g.Mul(part, g.Cos(angles)), g.Mul(g.Concat(g.Neg(second), first, axis=3), g.Sin(angles)))
        return g.Concat(turned, g.Slice(heads, [2 * pairs], [self.size], [3]), axis=3) if self.turned < 1 else turned

    def _beside_sinks(self, g, _, spec):
        scores, sinks = g.nodes.pop().input[0], np.linspace(3, 7, spec.heads).reshape(1, -1, 1, 1)
        return g.Slice(g.Softmax(g.Concat(scores, sinks, axis=-1), axis=-1), [0], [-1], [-1])


# Each has the heads of the model that it is named after, though fewer of them, and a shorter window.
REAL = {
    "gpt2": Heads(64, 2, 1, turned=0),
    "smollm2": Heads(64, 3, 3),
    "llama3.2": Heads(64, 2, 4),
    "qwen2.5": Heads(64, 2, 7),
    "gpt-oss": Heads(64, 2, 8, window=128, sinks=True),
    "gpt-oss-full": Heads(64, 2, 8, sinks=True),
    "phi2": Heads(80, 2, 1, turned=0.4),
    "phi3": Heads(96, 2, 1, window=127),
    "llama2": Heads(128, 2, 1),
    "qwen3": Heads(128, 2, 2),
    "mistral": Heads(128, 2, 4, window=100),
    "phi4-mini": Heads(128, 2, 3, turned=0.75),
    "gemma": Heads(256, 1, 8),
    "gemma2": Heads(256, 2, 2, window=100, softcap=2.0),
    "gemma3": Heads(256, 1, 4, window=64),
    "gemma4": Heads(512, 1, 8, turned=0.25),
}
