"""Families of operators that behave alike."""

ELEMENTWISE = frozenset(
    """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip
    Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
    com.microsoft.Gelu com.microsoft.QuickGelu
    """.split()  # noqa: SIM905
)
REDUCTIONS = frozenset(
    f"Reduce{name}" for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
# These work along the axis that their `axis` attribute names. The value is its default.
ALONG_AXIS = {
    "Softmax": -1,
    "LogSoftmax": -1,
    "Hardmax": -1,
    "LpNormalization": -1,
    "TopK": -1,
    "ArgMax": 0,
    "ArgMin": 0,
    "Split": 0,
}
# These work on all axes from `axis` on.
NORMS = frozenset({"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})
# These work on the last axis of their first input, with weights as their other inputs.
ON_LAST_AXIS = frozenset(
    f"com.microsoft.{name}"
    for name in ("MatMulNBits", "MatMulBnb4", "DynamicQuantizeMatMul", "FastGelu", "BiasGelu", "MatMulIntegerToFloat")
) | {"QLinearMatMul"}
SKIP_NORMS = frozenset({"com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization"})
# Each loops over its first axis, with this many states.
CELLS = {"LSTM": 2, "GRU": 1, "RNN": 1}
GATHERS = frozenset({"Gather", "com.microsoft.GatherBlockQuantized"})
SCATTERS = frozenset({"ScatterND", "ScatterElements", "TensorScatter"})
TABLE_READS = frozenset({"Gather", "GatherElements", "GatherND"})
# Their last output holds the indices that they chose.
CHOICES = frozenset({"TopK", "ArgMax"})
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
PRODUCTS = frozenset({"MatMul", "Einsum", "Gemm", "Conv", "MatMulInteger", "com.microsoft.FusedMatMul"}) | ON_LAST_AXIS
# These pass on elements of their first input, and compute nothing.
VIEWS = frozenset(
    {
        "Reshape",
        "Squeeze",
        "Unsqueeze",
        "Flatten",
        "Identity",
        "Transpose",
        "Expand",
        "Tile",
        "Slice",
        "Split",
        "Gather",
    }
)
