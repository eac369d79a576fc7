"""One layer of attention, between any front and any spelling of its mask."""

import re

import numpy as np
import onnx
from onnx import numpy_helper
from support import save

WIDTH, VOCABULARY = 32, 50
FLOAT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL
# Each front is an input, and the nodes that make `x` of it.
TOKENS = "int64[B, L] data", "x = Gather(words, data)"
STRIDED = (
    "float[B, 8, L] data",
    "c = Conv<strides=[2], pads=[1, 1]>(data, kernel) x = Transpose<perm=[0, 2, 1]>(c)",
)
RAW = (
    "float[B, L] data",
    "u = Unsqueeze(data, at1) c = Conv<strides=[64]>(u, wide) x = Transpose<perm=[0, 2, 1]>(c)",
)
STACKED = "float[B, L, 8] data", "s = Reshape(data, by_five) x = MatMul(s, stacked)"
COUNT = "size = Shape(x) count = Gather(size, one) at = Range(zero, count, one)"
# Each mask is an input, and the nodes that make `bias` of it.
HIDE = "keys = Unsqueeze(keep, at1) bias = Where(keys, nought, hidden)"
NO_MASK = "", "bias = Identity(nought)"
ONES = "int64[B, L] mask", f"keep = Cast<to={BOOL}>(mask) {HIDE}"


def write_encoder(path, front, mask=NO_MASK, positions="y = Identity(x)", end="states = Identity(z)", queries="y"):
    """`positions` make `y` of `x` and its positions `at`, and `end` makes the states of the layer's output `z`."""
    inputs = ", ".join(filter(None, (mask[0], front[0])))
    body = f"""{front[1]} {COUNT} {positions} {mask[1]}
        q = MatMul({queries}, query) k = Transpose<perm=[0, 2, 1]>(y) v = MatMul(y, value)
        scores = MatMul(q, k) masked = Add(scores, bias) shares = Softmax(masked) mixed = MatMul(shares, v)
        z = Add({queries}, mixed) {end}"""
    results = f"float[B, S, {WIDTH}] states" + ", int64[B] ends" * ("ends =" in end)
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> encoder ({inputs}) => ({results}) {{ {body} }}'
    )
    used = set(re.findall(r"\w+", body))
    model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in _constants().items() if name in used)
    return save(model, path)


def _constants():
    rng = np.random.default_rng(0)
    shapes = {
        **{"words": (VOCABULARY, WIDTH), "places": (20, WIDTH), "more_places": (700, WIDTH), "latents": (32, WIDTH)},
        **{"query": (WIDTH, WIDTH), "value": (WIDTH, WIDTH), "stacked": (40, WIDTH)},
        **{"kernel": (WIDTH, 8, 3), "wide": (WIDTH, 1, 127)},
    }
    rates = 0.9 ** np.arange(WIDTH)[None]
    floats = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    floats |= {"nought": 0, "unit": 1, "hidden": -1e9, "rates": rates, "angles": np.arange(4000)[:, None] * rates}
    integers = {"zero": 0, "one": 1, "two": 2, "at0": [0], "at1": [1], "at2": [2], "far": [1 << 40]}
    integers |= {"by_five": [0, -1, 40], "kept_shape": [0, 41, WIDTH]}
    return {k: np.array(v, np.float32) for k, v in floats.items()} | {k: np.array(v) for k, v in integers.items()}
