"""The manual's table of kinds against targets, held to what `inspect --target` says."""

import json

import onnx
import pytest
from seeing import QWEN
from support import FIXTURES, ROOT, assert_refused, run

import onnx_cachefix

# By the start of the row's title.
EXAMPLES = {
    "keys and values": "cases/tf5.27-llama",
    "attention and convolutions": "state/tf5.27-lfm2-merged",
    "attention and recurrences": "state/tf5.27-qwen3.5",
    "no attention": "state/tf5.27-mamba",
    "a latent cache": "state/tf5.27-deepseek-v3",
    "an int8 cache": "state/int8-token-scales",
    "text encoder-decoders": "pairs/pair-t5",
    "Whisper": "pairs/pair-whisper",
    "other embeddings as input": "inputs/tf5.27-qwen2-vl-mrope",
}
TABLE = (ROOT / "docs" / "runtimes.md").read_text().split("\n\n| kind of model")[1].split("\n\n")[0].splitlines()
(_, *TARGETS), _, *ROWS = (
    [cell.strip(" `") for cell in line.split("|")[index > 0 : -1]] for index, line in enumerate(TABLE)
)


def example(kind, folder):
    """Return the kind's decoder, and the flags that name its other graphs. Writes its configuration into `folder`."""
    if kind == "vision-language models":
        files = {"embeddings": "embed_tokens.onnx", "vision": "vision_encoder.onnx"}
        return QWEN.write(folder) / "decoder.onnx", {flag: folder / name for flag, name in files.items()}
    case = FIXTURES / EXAMPLES[kind]
    others = {path.stem: path for path in case.glob("encoder.onnx")}
    (folder / "config.json").write_text(json.dumps({"eos_token_id": 2, "is_encoder_decoder": bool(others)}))
    return case / "model.onnx", others


@pytest.mark.thorough
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_the_table_says_what_is_written(row, tmp_path):
    model, flags = example(row[0].split(" (")[0], tmp_path)
    *able, last = (target for target, cell in zip(TARGETS, row[1:], strict=True) if cell == "yes")
    cure = ", or with --embeddings and --vision genai or transformers-js" * row[0].startswith("other embeddings")

    for target in TARGETS:
        if target in (*able, last):
            assert onnx_cachefix.inspect(model, target=target, **flags)["target"] == target
        else:
            with pytest.raises(
                onnx_cachefix.UnfixableError, match=rf"Use --target {', '.join(able)} or {last}{cure}\.$"
            ):
                onnx_cachefix.inspect(model, target=target, **flags)


QUICK = {("text encoder-decoders", "optimum"), ("no attention", "genai")}
WRITTEN = [
    pytest.param(*each, marks=() if each in QUICK else pytest.mark.thorough)
    for title, *cells in ROWS
    for each in ((title.split(" (")[0], target) for target, cell in zip(TARGETS, cells, strict=True) if cell == "yes")
]


@pytest.mark.parametrize(("kind", "target"), WRITTEN)
def test_every_graph_passes_the_full_checker(kind, target, tmp_path):
    (model, others), is_file = example(kind, tmp_path), target.startswith("onnx")
    splits = is_file and "encoder" in others
    flags = {"split_context": splits} if is_file else {"config": tmp_path}
    output = tmp_path / "out" / ("fixed.onnx" if is_file else "folder")

    onnx_cachefix.fix(model, output, target=target, verify=False, **others, **flags)

    graphs = list(map(onnx.load, output.parent.rglob("*.onnx")))
    assert len(graphs) == 1 + len(others) + splits
    for graph in graphs:
        graph.ir_version = min(graph.ir_version, onnx.IR_VERSION)  # a later one is there to keep older runtimes out
        onnx.checker.check_model(graph, full_check=True)


def test_a_refusal_gives_the_reason_and_what_would_work():
    model = FIXTURES / "pairs" / "pair-t5" / "model.onnx"

    assert_refused(
        run("inspect", model, "--target", "optimum"),
        4,
        "--encoder FILE",
        "or with --encoder optimum or transformers-js.",
    )
    assert_refused(
        run("inspect", model, "--target", "genai", "--encoder", model.with_name("encoder.onnx")), 4, "Whisper's"
    )
