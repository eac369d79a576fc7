"""Choose the few matrices of a decoder that keep 8 bits under `--quantize int4`, since their errors cost most."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_cachefix.weights.layout import Matrix, source_name

# They hold at most this share of the weights that are rounded.
SHARE = 0.04
# An input spikes if some token's is this many times as long as the median one's.
SPIKE = 32


def sensitive_matrices(matrices: Sequence[Matrix], nodes: Sequence[ir.Node], spikes: Mapping[str, float]) -> list[str]:
    """Return the names of those whose input spikes, and then of the last among `nodes`, as far as they fit in `SHARE`.

    A spike writes the massive activations (Sun et al., 2024) of a token that all others attend to, so its error reaches
    them all. The last products' errors reach the logits with no later layer to dilute them.
    """
    places = {node: place for place, node in enumerate(nodes)}

    def urgency(matrix: Matrix) -> tuple[float, int]:
        spike = spikes.get(source_name(matrix.name), 0)
        return max(spike, SPIKE), max(places.get(node, -1) for node in matrix.products)

    chosen, room = [], SHARE * sum(matrix.tensor.size for matrix in matrices)
    for matrix in sorted((matrix for matrix in matrices if matrix.products), key=urgency, reverse=True):
        if matrix.tensor.size <= room:
            chosen.append(matrix.name)
            room -= matrix.tensor.size
    return chosen
