"""Put a mixture of experts, in any of several spellings, before the output projection of the Llama fixture."""

from dataclasses import dataclass

import numpy as np
import onnx
import synthetic
from onnx import TensorProto
from support import LLAMA, save

COUNT, K, OUTER = 5, 2, 32


@dataclass(frozen=True)
class Spelling:
    # gathered, masked or separate
    form: str = "gathered"
    # halves, reversed halves, neighbours, two stacks or none
    pairing: str = "halves"
    # silu, gelu, relu, or one that no record holds: tanh, capped
    curve: str = "silu"
    flipped: bool = False
    biases: bool = False
    # softmax, or raw logits, which can be negative
    shares: str = "softmax"
    # A factor on the last expert's result.
    odd_one: float = 1.0
    width: int = OUTER
    inner: int = 32
    # Of the first products' weights.
    gain: float = 1.0


class Graph(synthetic.Graph):
    def __init__(self):
        super().__init__("moe_")
        self.rng = np.random.default_rng(0)

    def weights(self, *shape):
        return self.rng.standard_normal(shape) / np.sqrt(shape[-2])


def activate(g, spelling, results):
    if spelling.pairing == "neighbours":
        results = [g.Slice(results[0], [start], [1 << 30], [-1], [2]) for start in (0, 1)]
    elif spelling.pairing.endswith("halves"):
        results = g.Split(results[0], outputs=2, axis=-1, num_outputs=2)
    gate, *linear = results[::-1] if spelling.pairing == "reversed halves" else results
    curved = {
        "silu": lambda: g.Mul(gate, g.Sigmoid(gate)),
        "capped": lambda: g.Min(g.Mul(gate, g.Sigmoid(gate)), 5000.0),
        "gelu": lambda: g.Mul(g.Mul(gate, 0.5), g.Add(g.Erf(g.Div(gate, np.sqrt(2))), 1.0)),
        "relu": lambda: g.Relu(gate),
        "tanh": lambda: g.Tanh(gate),
    }[spelling.curve]()
    return g.Mul(curved, *linear) if linear else curved


def experts(g, spelling, x, chosen, shares):
    """`x` is [1, width], and the other two are [k]."""
    inner, width = spelling.inner, spelling.width
    widths = {"none": [inner], "two stacks": [inner, inner]}.get(spelling.pairing, [2 * inner])
    stacks = [*(spelling.gain * g.weights(COUNT, width, each) for each in widths), g.weights(COUNT, inner, width)]
    biases = [g.weights(COUNT, 1, stack.shape[2]) for stack in stacks]
    factors = np.array([*[1.0] * (COUNT - 1), spelling.odd_one])

    def expert(select):
        def product(data, index):
            weights = select(stacks[index].swapaxes(1, 2) if spelling.flipped else stacks[index])
            if spelling.flipped:
                weights = g.Transpose(weights, perm=[1, 0] if spelling.form == "separate" else [0, 2, 1])
            result = g.MatMul(data, weights)
            return g.Add(result, select(biases[index])) if spelling.biases else result

        result = product(activate(g, spelling, [product(x, index) for index in range(len(widths))]), -1)
        return result if spelling.odd_one == 1 else g.Mul(result, select(factors[:, None, None]))

    if spelling.form == "separate":
        masks = (g.Cast(g.Equal(chosen, number), to=TensorProto.FLOAT) for number in range(COUNT))
        gates = (g.ReduceSum(g.Mul(mask, shares)) for mask in masks)
        return g.Sum(*(g.Mul(expert(lambda stack, n=n: stack[n]), gate) for n, gate in enumerate(gates)))
    if spelling.form == "masked":
        results, shares = expert(lambda stack: stack), g.ScatterElements(np.zeros(COUNT), chosen, shares)
    else:
        results = expert(lambda stack: g.Gather(stack, chosen))
    return g.ReduceSum(g.Mul(results, g.Reshape(shares, [-1, 1, 1])), [0], keepdims=0)


def llama_with(spelling, path):
    model, g = onnx.load(LLAMA.model), Graph()
    head = model.graph.node.pop()
    x = g.MatMul(g.Reshape(head.input[0], [1, OUTER]), g.weights(OUTER, spelling.width))
    scores, chosen = g.TopK(g.Reshape(g.MatMul(x, g.weights(spelling.width, COUNT)), [-1]), [K], outputs=2)
    shares = g.Softmax(scores) if spelling.shares == "softmax" else g.Sub(scores, 1.0)
    mixed = g.MatMul(experts(g, spelling, x, chosen, shares), g.weights(spelling.width, OUTER) / spelling.gain**2)
    head.input[0] = g.Add(head.input[0], mixed)
    model.graph.node.extend([*g.nodes, head])
    model.graph.initializer.extend(g.initializers)
    return save(model, path)
