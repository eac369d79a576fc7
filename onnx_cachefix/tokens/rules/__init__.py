"""How each operator of the one-token step works on many tokens. A rule that cannot be sure raises `Unsupported`."""

from onnx_cachefix.tokens.mapper import Rule
from onnx_cachefix.tokens.rules import contraction, elementwise, indexing, layout, quantised, reduction

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **layout.RULES,
    **reduction.RULES,
    **contraction.RULES,
    **indexing.RULES,
    **quantised.RULES,
}
