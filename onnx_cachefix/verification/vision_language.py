"""Check the graph of embeddings and the vision encoder that were written against their exports."""

from dataclasses import replace

import numpy as np

from onnx_cachefix import progress
from onnx_cachefix.analysis.program import Analysis
from onnx_cachefix.frontends.embeddings import image_token, read_embeddings, text_ids
from onnx_cachefix.frontends.vision import Vision, read_vision
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.backends import HOST, Backend
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.embeddings import Embeddings
from onnx_cachefix.run.encoder import Evaluate
from onnx_cachefix.run.encoding import load_graph
from onnx_cachefix.run.purposes import EMBEDDINGS, VISION
from onnx_cachefix.verification.members import check_widened, running, within
from onnx_cachefix.verification.packed import packed_matrices
from onnx_cachefix.verification.rotated import rotated_matrices
from onnx_cachefix.verification.rounded import round_like
from onnx_cachefix.verification.tolerance import Tolerance, failure

# The whole vocabulary is looked up, in calls of this many rows and tokens.
ROWS, TOKENS = 2, 1024


def check_feeders(analysis: Analysis, fixed: Bundle, backend: Backend) -> list[str]:
    """Return notes on what was compared. The two graphs have free sizes, which some devices leave to the CPU."""
    runner = HOST if backend.needs_static_shapes else backend
    notes = _check_embeddings(analysis.embeddings, fixed.embeddings, runner)
    notes += _check_vision(analysis.vision, fixed.graph_for(VISION), runner)
    return [*notes, f"those ran on the CPU, and not on {backend.name}"] if notes and runner is not backend else notes


def _check_embeddings(source: Embeddings | None, written: Embeddings | None, backend: Backend) -> list[str]:
    """Return notes on what was compared: every token id, and where an image's features go."""
    if source is None or written is None:
        return [] if written is None else ["the embeddings were not checked: pass their export as --embeddings"]
    progress.advance("Checking the embeddings", 0)
    oracle, vocabulary = read_embeddings(source.model.path), source.vocabulary
    round_like(written.model, oracle.model)
    look_up = Embeddings(oracle.model).look_up()

    def error_within(tolerance: Tolerance, model: Model, where: str, evaluate: Evaluate | None = None) -> float:
        evaluate, errors = evaluate or _widened(model), []
        for first in range(0, vocabulary, ROWS * TOKENS):
            ids = text_ids(source, (first + np.arange(ROWS * TOKENS).reshape(ROWS, -1)) % vocabulary)
            wanted = look_up(text_ids(written, ids))
            (found,) = evaluate(*written.inputs_for(text_ids(written, ids), wanted[0, :0]))
            errors.append(within(tolerance, found, wanted, f"{where} its {EMBEDDINGS.noun}", f"from the id {first}"))
        return max(errors)

    with running(EMBEDDINGS, backend):
        tolerance = check_widened(source.model, read_embeddings(written.model.path).model, error_within)
        error = error_within(tolerance, written.model, f"on {backend.name}", load_graph(written.model, backend))
        token = image_token(written)
        if written.features is not None and (token is None or image_token(source) not in (None, token)):
            raise failure(f"its {EMBEDDINGS.noun} does not put an image's features in the place of its tokens")
    return [
        f"the embeddings of {vocabulary:,} token ids are within {error:.1g} standard deviations of their export's"
        + _rounded_alike(written.model)
    ]


def _check_vision(source: Vision | None, written: Model | None, backend: Backend) -> list[str]:
    """Return notes on what was compared. A runtime may take the features with fewer axes."""
    if source is None or written is None:
        return [] if written is None else ["the vision encoder was not checked: pass its export as --vision"]
    progress.advance("Checking the vision encoder", 0)
    oracle = replace(read_vision(source.model.path, source.features.name), size=source.size)
    round_like(written, oracle.model)

    def error_within(tolerance: Tolerance, model: Model, where: str, evaluate: Evaluate | None = None) -> float:
        found = _by_token((evaluate or _widened(model))(*inputs)[0])
        return within(tolerance, found, wanted, f"{where} its {VISION.noun}", "on a random image")

    with running(VISION, backend):
        # Calibration has seen the samples of the first seeds.
        inputs = oracle.sample(seed=100)
        if len(inputs) != len(written.inputs):
            raise failure(f"its {VISION.noun} takes {', '.join(written.input_names)}, and that export does not")
        wanted = _by_token(oracle.widened()(*inputs)[0])
        tolerance = check_widened(source.model, read_vision(written.path, None).model, error_within)
        error = error_within(tolerance, written, f"on {backend.name}", load_graph(written, backend))
    return [
        f"the vision encoder is within {error:.1g} standard deviations of its export, on random pixels of the shape "
        f"{list(inputs[0].shape)}{_rounded_alike(written)}"
    ]


def _rounded_alike(written: Model) -> str:
    return ", with the same rounded weights" if packed_matrices(written) or rotated_matrices(written) else ""


def _widened(model: Model) -> Evaluate:
    return Region(model.inputs, model.outputs, model.opsets, whole_model=True)


def _by_token(features: Array) -> Array:
    return features.reshape(-1, features.shape[-1])
