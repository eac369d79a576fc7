"""Tiny vision-language models: a fixture's decoder without its token table, that table, and a vision encoder."""

import json
import struct
import zlib
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser
from support import FIXTURES, LLAMA, dimensions, open_session, save, write_configuration

from onnx_cachefix import Decoder

WIDTH, IMAGE, START = 32, 95, 94
IN_PARTS = FIXTURES / "inputs" / "tf5.27-qwen2-vl-mrope" / "model.onnx"
HYBRID = FIXTURES / "state" / "tf5.27-lfm2-merged" / "model.onnx"
# Each brings its inputs to `x`, which has 48 numbers for each of an image's 4 tokens.
TOWERS = {
    "images": ("float[n, 3, 8, 8] pixels", "x = Reshape(pixels, by_token)"),
    "tiles": (
        "float[b, n, 3, 8, 8] pixels, bool[b, n, 8, 8] shown",
        "m = Cast<to = 1>(shown) u = Unsqueeze(m, two) p = Mul(pixels, u) x = Reshape(p, by_token)",
    ),
    "patches": (
        "float[p, 12] pixels, int64[n, 3] grid",
        "c = ReduceProd(grid, one) s = ReduceSum(c, zero) k = Squeeze(s, zero) all = Concat<axis = 0>(k, twelve)"
        " p = Reshape(pixels, all) x = Reshape(p, by_token)",
    ),
    "lists": (
        "float[n, 16, 12] pixels, int64[n, 16] shown",
        "m = Cast<to = 1>(shown) u = Unsqueeze(m, two) p = Mul(pixels, u) x = Reshape(p, by_token)",
    ),
}


def graph(path, signature, body, **constants):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> graph {signature} {{ {body} }}')
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(constants[n]), n) for n in used & set(constants))
    return save(model, path)


def weights(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[0]))


def write_vision(path, tower="images", width=WIDTH, gain=1, loudness=1):
    inputs, body = TOWERS[tower]
    body += " h = MatMul(x, w0) big = Mul(h, gain) g = Div(big, gain) a = Tanh(g) b = MatMul(a, w1) c2 = Tanh(b)"
    matrices = {
        "w0": weights(0, 48, 64),
        "w1": weights(1, 64, 64),
        "w2": loudness * weights(2, 64, width),
        "gain": np.float32(gain),
    }
    numbers = {"by_token": [-1, 4, 48], "zero": [0], "one": [1], "two": [2], "twelve": [12]}
    signature = f"({inputs}) => (float[m, 4, {width}] features)"
    return graph(path, signature, f"{body} features = MatMul(c2, w2)", **matrices, **numbers)


def write_embeddings(path, table, body="embeds = Gather(table, ids)", inputs="int64[1, 1] ids"):
    numbers = {"image": np.int64(IMAGE), "two": np.float32(2), "one": np.int64(1)}
    return graph(path, f"({inputs}) => (float[b, s, {table.shape[1]}] embeds)", body, table=table, **numbers)


def write_merging(path, table, ending="embeds = Identity(merged)"):
    """As onnxruntime-genai's folders have it."""
    body = "text = Gather(table, ids) is = Equal(ids, image) at = NonZero(is) places = Transpose(at)"
    body += f" merged = ScatterND(text, places, features) {ending}"
    return write_embeddings(path, table, body, f"int64[b, s] ids, float[n, {WIDTH}] features")


def write_decoder(path, source=LLAMA.model):
    """Write the export with embeddings in the place of its token ids. Returns its table, or else a random one."""
    model = onnx.load(source)
    lookup = next((node for node in model.graph.node if list(node.input[1:]) == ["input_ids"]), None)
    if lookup is None:
        save(model, path)
        return 4 * weights(3, 96, WIDTH)
    table = next(each for each in model.graph.initializer if each.name == lookup.input[0])
    ids = model.graph.input[0]
    ids.CopyFrom(helper.make_tensor_value_info("states", table.data_type, [*dimensions(ids), table.dims[1]]))
    lookup.CopyFrom(helper.make_node("Identity", ["states"], lookup.output))
    save(model, path)
    return numpy_helper.to_array(table)


@dataclass(frozen=True)
class Seer:
    family: str
    tower: str
    pixels: tuple[int, ...]
    decoder: object = LLAMA.model

    def __str__(self):
        return self.family

    def write(self, folder):
        """Write the three graphs and the configuration, as an exporter would."""
        write_embeddings(folder / "embed_tokens.onnx", write_decoder(folder / "decoder.onnx", self.decoder))
        write_vision(folder / "vision_encoder.onnx", self.tower)
        text = json.loads((write_configuration(folder) / "config.json").read_text())
        text |= {"head_dim": 8} if self.decoder is IN_PARTS else {}
        tokens = {"image_token_id": IMAGE, "vision_start_token_id": START, "video_token_id": 93}
        config = {"model_type": self.family, "text_config": text, "vision_config": {"spatial_merge_size": 2}, **tokens}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def inputs(self):
        """What a runtime's processor would give for a prompt with one image."""
        pixels = np.random.default_rng(0).standard_normal(self.pixels, np.float32)
        more = {
            "tiles": {"pixel_attention_mask": np.ones((1, 1, 8, 8), bool)},
            "lists": {"pixel_attention_mask": np.ones((1, 16), np.int64)},
            "patches": {"image_grid_thw": np.array([[1, 4, 4]])},
        }
        ids = np.array([[5, 6, START, *[IMAGE] * 4, 7, 8]])
        return {"input_ids": ids, "pixel_values": pixels, **more.get(self.tower, {})}

    def greedy(self, source, fixed, count):
        """The tokens after that prompt, from the source's vision encoder and a `Decoder`. The end is suppressed."""
        ids, *image = self.inputs().values()
        session, decoder = open_session(source / "vision_encoder.onnx"), Decoder(fixed)
        (features,) = session.run(None, {each.name: a for each, a in zip(session.get_inputs(), image, strict=True)})
        places = 3 + np.array([[[0, 0, 0, 0]], [[0, 0, 1, 1]], [[0, 1, 0, 1]]]) if self.decoder is IN_PARTS else None
        decoder.feed(ids[:, :3])
        decoder.feed(features, positions=places)
        tokens, pending = [], ids[:, 7:]
        for _ in range(count):
            logits = decoder.feed(pending)
            logits[:, 2] = -np.inf
            tokens.append(int(logits.argmax()))
            pending = [tokens[-1:]]
        return tokens


SMOLVLM = Seer("idefics3", "tiles", (1, 1, 3, 8, 8))
GEMMA = Seer("gemma3", "images", (1, 3, 8, 8))
QWEN = Seer("qwen2_5_vl", "patches", (16, 12), IN_PARTS)
LFM = Seer("lfm2_vl", "lists", (1, 16, 12), HYBRID)


def write_png(path, picture):
    """`picture` is bytes of the shape [height, width, 3]."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.astype(np.uint8).tobytes() for row in picture)
    header = struct.pack(">IIBBBBB", picture.shape[1], len(picture), 8, 2, 0, 0, 0)
    parts = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
