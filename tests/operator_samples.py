"""For each row of the operator table, nodes to hold it against onnxruntime. A `Draw` chooses sizes and numbers."""

from dataclasses import dataclass, field

import numpy as np

MS = "com.microsoft."


@dataclass
class Sample:
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    # The inputs that depend on the token, for the rule that maps it.
    varying: tuple = (0,)


def node(*inputs, outputs=1, varying=(0,), **attributes):
    """Lists of whole numbers become int64, and single floats float32."""
    arrays = [
        each if each is None else np.asarray(each, np.float32 if isinstance(each, float) else None) for each in inputs
    ]
    return Sample(arrays, attributes, outputs, varying)


class Draw:
    """`a`, `b`, `c` and `d` are sizes from 2 to 4."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.a, self.b, self.c, self.d = self.rng.integers(2, 5, 4).tolist()
        self.abc = self.a, self.b, self.c

    def floats(self, *shape):
        return self.rng.uniform(0.1, 0.9, shape or self.abc).astype(np.float32)

    def signed(self, *shape):
        return 8 * self.floats(*shape) - 4

    def whole(self, below, *shape, dtype=np.int64):
        return self.rng.integers(below, size=shape or self.abc).astype(dtype)

    def bytes(self, *shape):
        return self.whole(100, *shape, dtype=np.uint8)

    def truths(self, *shape):
        return self.whole(2, *shape, dtype=bool)

    def axis(self, rank=3):
        return int(self.rng.integers(-rank, rank))

    def flag(self):
        return int(self.rng.integers(2))

    def orders(self, *shape):
        """Along the last axis, each index once."""
        return np.argsort(self.rng.random(shape))

    def with_extremes(self):
        """Each slice along each axis holds the largest and the smallest number, so all parts get one scale."""
        places = np.indices((self.a, 3, 3)).sum(axis=0) % 3
        return np.choose(places, [-1, 1, self.floats(self.a, 3, 3)]).astype(np.float32)


def broadcasting(make):
    return [
        lambda d: node(make(d, d.a, d.b, d.c), make(d, d.b, 1)),
        lambda d: node(make(d, d.a, 1, d.c), make(d, 1, d.b, d.c), varying=(0, 1)),
    ]


def unsigned(d, *shape):
    return d.whole(5, *shape, dtype=np.uint32)


def quantised(d, *shape):
    return d.bytes(*shape), 0.02, np.uint8(3)


def cell(gates):
    def sample(d):
        weights = d.floats(1, gates * d.d, d.c), d.floats(1, gates * d.d, d.d)
        return node(d.floats(), *weights, None, None, d.floats(1, d.b, d.d), hidden_size=d.d, outputs=2)

    return [sample]


def rotary(d, ids):
    return d.floats(d.a, d.b, d.c, 8), *(
        [d.floats(9, 4), d.floats(9, 4), ids] if ids is not None else [d.floats(d.a, d.c, 4)] * 2
    )


def attention(d, mask=None, **attributes):
    keys, values = (d.floats(d.a, 2, d.d, 8) for _ in range(2))
    return node(d.signed(d.a, 4, d.c, 8), keys, values, *[mask] * (mask is not None), **attributes)


MATMULS = [
    lambda d: node(d.floats(), d.floats(d.c, d.d)),
    lambda d: node(d.floats(d.a, 1, d.b, d.c), d.floats(d.d, d.c, d.b), varying=(0, 1)),
    lambda d: node(d.floats(), d.floats(d.c)),
    lambda d: node(d.floats(d.b), d.floats()),
]
CONVOLUTIONS = [
    lambda d: node(d.floats(), d.floats(d.b, d.b, 1)),
    lambda d: node(d.floats(), d.floats(d.b, d.b, 2)),
    lambda d: node(d.floats(), d.floats(d.b, d.b, 3), pads=[1, 1]),
]
GROUPS = {
    """Neg Abs Sign Ceil Floor Round Sin Cos Tan Atan Sinh Cosh Tanh Asinh Erf IsInf IsNaN Exp Relu LeakyRelu Elu Celu
    ThresholdedRelu Selu Gelu Swish Mish Shrink Sigmoid HardSigmoid HardSwish Softplus Softsign Identity Dropout
    com.microsoft.Gelu com.microsoft.QuickGelu""": [lambda d: node(d.signed())],
    "Sqrt Log Asin Acos Atanh Reciprocal": [lambda d: node(d.floats())],
    "Acosh": [lambda d: node(1 + d.floats())],
    "Add Sub Mul Div Sum Mean Max Min Pow Less LessOrEqual Greater GreaterOrEqual": broadcasting(Draw.floats),
    "Equal BitwiseAnd BitwiseOr BitwiseXor": broadcasting(unsigned),
    "Mod": broadcasting(lambda d, *shape: 1 + d.whole(9, *shape)),
    "And Or Xor": broadcasting(Draw.truths),
    "Not": [lambda d: node(d.truths())],
    "BitwiseNot": [lambda d: node(unsigned(d))],
    "BitShift": [lambda d: node(unsigned(d), unsigned(d, d.c), direction="LEFT")],
    "BitCast": [lambda d: node(d.floats(), to=6)],
    "Cast": [lambda d: node(d.floats(), to=11)],
    "Clip": [lambda d: node(d.floats(), 0.3, 0.7)],
    "PRelu": [lambda d: node(d.signed(), d.floats(d.b, 1))],
    "Where": [lambda d: node(d.truths(d.b, 1), d.floats(), d.floats(d.c), varying=(0, 1))],
    "Reshape": [
        lambda d: node(d.floats(d.a, d.b * d.c), [d.a * d.b, 1, d.c]),
        lambda d: node(d.floats(d.a, 1, 2, 3, d.b), [d.a, 3, 2 * d.b, 1]),
        lambda d: node(d.floats(6, 4), [4, 6]),
    ],
    "Flatten": [lambda d: node(d.floats(), axis=d.axis())],
    "Squeeze": [lambda d: node(d.floats(1, d.a, 1, d.b), [-2]), lambda d: node(d.floats(1, d.a, 1, d.b))],
    "Unsqueeze": [lambda d: node(d.floats(), [d.axis(4)])],
    "Transpose": [lambda d: node(d.floats(), perm=d.orders(3).tolist()), lambda d: node(d.floats())],
    "Expand": [lambda d: node(d.floats(d.b, 1), [d.a, 1, d.c])],
    "Tile": [lambda d: node(d.floats(), [1, 2, 3])],
    "Slice": [
        lambda d: node(d.floats(), [1], [9], [d.axis()]),
        lambda d: node(d.floats(), [-1, 0], [-9, 9], [1, 2], [-1, 1]),
        lambda d: node(d.floats(), [0, -1], [9, -9], None, [1, -1]),
    ],
    "Split": [lambda d: node(d.floats(d.a, 4, d.c), axis=1, num_outputs=2, outputs=2)],
    "Concat": [lambda d: node(d.floats(), d.floats(), axis=d.axis())],
    "Pad": [lambda d: node(d.floats(), [0, 1, 0, 0, -1, 0], 0.5), lambda d: node(d.floats(), [1, 0], 0.5, [d.axis()])],
    "Trilu": [lambda d: node(d.floats(), upper=d.flag())],
    "Range": [lambda d: node(d.a, 9, 1, varying=())],
    "Shape Size": [lambda d: node(d.floats())],
    "ConstantOfShape": [lambda d: node(d.abc)],
    "EyeLike": [lambda d: node(d.floats(d.a, d.b))],
    "Gather": [
        lambda d: node(d.floats(), d.whole(2, d.d, 2), axis=d.axis()),
        lambda d: node(d.floats(), d.whole(2, d.d), axis=d.axis(), varying=(1,)),
        lambda d: node(d.floats(), d.whole(2, d.d), axis=d.axis(), varying=(0, 1)),
    ],
    f"{MS}GatherBlockQuantized": [
        lambda d: node(d.bytes(9, 32), d.whole(9, d.a, d.b), d.floats(9, 2), bits=8, block_size=16, varying=(1,))
    ],
    "GatherND": [
        lambda d: node(d.floats(), d.whole(2, d.d, 2)),
        lambda d: node(d.floats(), d.whole(2, d.a, d.d, 1), batch_dims=1, varying=()),
    ],
    "GatherElements": [
        lambda d: node(d.floats(), d.whole(2), axis=d.axis()),
        lambda d: node(d.floats(4, d.b, d.c), d.whole(2, 2, d.b, d.d), axis=2),
    ],
    "ScatterND": [lambda d: node(d.floats(4, d.b, d.c), d.orders(4)[:2, None], d.floats(2, d.b, d.c))],
    "ScatterElements": [
        lambda d: node(d.floats(d.a, d.b, 4), d.orders(d.a, d.b, 4)[..., :2], d.floats(d.a, d.b, 2), axis=-1)
    ],
    "TensorScatter": [lambda d: node(d.floats(d.a, d.b, 6, d.c), d.floats(d.a, d.b, 2, d.c), d.whole(4, d.a))],
    "OneHot": [lambda d: node(d.whole(5), 5, np.float32([0, 1]), axis=d.axis(4))],
    """ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum
    ReduceLogSumExp""": [lambda d: node(d.floats(), [d.axis()], keepdims=d.flag()), lambda d: node(d.floats())],
    "Softmax LogSoftmax Hardmax LpNormalization": [
        lambda d: node(d.signed(), axis=d.axis()),
        lambda d: node(d.signed()),
    ],
    "TopK": [lambda d: node(d.floats(), [2], axis=d.axis(), outputs=2)],
    "ArgMax ArgMin": [lambda d: node(d.floats(), axis=d.axis(), keepdims=d.flag()), lambda d: node(d.floats())],
    "CumSum CumProd": [lambda d: node(d.floats(), d.axis(), reverse=d.flag())],
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": [
        lambda d: node(d.floats(), d.floats(d.c)),
        lambda d: node(d.floats(), d.floats(d.b, d.c), axis=1),
    ],
    f"{MS}SkipLayerNormalization {MS}SkipSimplifiedLayerNormalization": [
        lambda d: node(d.floats(), d.floats(), d.floats(d.c), varying=()),
        lambda d: node(d.floats(1, 1, 8), d.floats(1, 1, 8), d.floats(8), varying=(0, 1)),
    ],
    f"{MS}FastGelu {MS}BiasGelu": [lambda d: node(d.signed(), d.floats(d.c))],
    "BatchNormalization": [lambda d: node(d.floats(), *(d.floats(d.b) for _ in range(4)))],
    "InstanceNormalization": [lambda d: node(d.floats(), d.floats(d.b), d.floats(d.b))],
    "GroupNormalization": [lambda d: node(d.floats(d.a, 4, d.c), d.floats(4), d.floats(4), num_groups=2)],
    "DepthToSpace SpaceToDepth": [lambda d: node(d.floats(d.a, 4, 2, 4), blocksize=2)],
    "GlobalAveragePool GlobalMaxPool": [lambda d: node(d.floats())],
    "AveragePool MaxPool LpPool": [lambda d: node(d.floats(*d.abc, d.d), kernel_shape=[1, 2])],
    "LRN": [lambda d: node(d.signed(*d.abc, d.d), size=3, alpha=1.0)],
    "Conv ConvTranspose": CONVOLUTIONS,
    "ConvInteger": [lambda d: node(d.bytes(), d.bytes(d.d, d.b, 1 + d.flag()))],
    "QLinearConv": [lambda d: node(*quantised(d), *quantised(d, d.d, d.b, 1 + d.flag()), 0.05, np.uint8(0))],
    "MatMul": MATMULS,
    "Gemm": [
        lambda d: node(d.floats(d.a, d.b), d.floats(d.c, d.b), d.floats(d.c), transB=1, alpha=0.5),
        lambda d: node(d.floats(d.b, d.a), d.floats(d.b, d.c), d.floats(d.a, 1), transA=1, varying=()),
    ],
    "Einsum": [
        lambda d: node(d.floats(), d.floats(d.b, d.c, d.d), equation="...hi,hio->...oh"),
        lambda d: node(d.floats(d.a, d.b, d.b), equation="aii->ai"),
    ],
    "MatMulInteger": [lambda d: node(d.bytes(), d.bytes(d.c, d.d), np.uint8(3))],
    "QLinearMatMul": [
        lambda d: node(*quantised(d), *quantised(d, d.c, d.d), 0.05, np.uint8(0)),
        lambda d: node(*quantised(d), *quantised(d, d.a, d.c, d.d), 0.05, np.uint8(0)),
    ],
    f"{MS}MatMulIntegerToFloat": [lambda d: node(d.bytes(), d.bytes(d.c, d.d), 0.1, d.floats(d.d))],
    f"{MS}DynamicQuantizeMatMul": [lambda d: node(d.with_extremes(), d.bytes(3, d.d), d.floats(d.d))],
    f"{MS}MatMulNBits": [
        lambda d: node(
            d.floats(d.a, d.b, 32), d.bytes(d.d, 1, 16), d.floats(d.d, 1), K=32, N=d.d, bits=4, block_size=32
        )
    ],
    f"{MS}MatMulBnb4": [
        lambda d: node(
            d.floats(d.a, d.b, 16), d.bytes(8 * d.d), d.floats(d.d), K=16, N=d.d, block_size=16, quant_type=1
        )
    ],
    "QuantizeLinear": [lambda d: node(d.floats(), 0.01), lambda d: node(d.floats(), d.floats(d.b) / 50, d.bytes(d.b))],
    "DequantizeLinear": [
        lambda d: node(d.bytes(), d.floats(d.c), d.bytes(d.c), axis=-1),
        lambda d: node(d.bytes(d.a, 4), d.floats(d.a, 2), block_size=2, varying=()),
    ],
    "DynamicQuantizeLinear": [lambda d: node(d.with_extremes(), outputs=3, varying=())],
    "Attention": [
        lambda d: attention(d, softcap=2.0),
        lambda d: attention(d, d.signed(d.a, 1, d.c, d.d)),
        lambda d: attention(d, is_causal=1),
    ],
    "RotaryEmbedding": [
        lambda d: node(*rotary(d, None), interleaved=d.flag()),
        lambda d: node(*rotary(d, d.whole(9, d.a, d.c))),
    ],
    f"{MS}RotaryEmbedding": [
        lambda d: node(d.floats(d.a, d.b, d.c, 8), d.whole(9, d.a, d.c), d.floats(9, 4), d.floats(9, 4)),
        lambda d: node(d.floats(d.a, d.c, 16), [2], d.floats(9, 4), d.floats(9, 4)),
    ],
    f"{MS}FusedMatMul": [*MATMULS[:2], lambda d: node(d.floats(), d.floats(d.d, d.b), transA=1, transB=1, alpha=0.5)],
    "LSTM": cell(4),
    "GRU": cell(3),
    "RNN": cell(1),
}
SAMPLES = {name: samples for names, samples in GROUPS.items() for name in names.split()}
