"""Drive the command and its output as a user would, with none of the package's own runtime code."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sysconfig
from collections import Counter
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import forked
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, numpy_helper

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "fixtures"
COMMAND = shutil.which("onnx-cachefix", path=sysconfig.get_path("scripts"))
NUMPY_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
CHUNKS = (7, 1, 17, 2, 4, 1)
HAS_BATCHED_CHUNKS = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 32)
needs_batched_chunks = pytest.mark.skipif(not HAS_BATCHED_CHUNKS, reason="the fused target needs onnxruntime 1.32")
FUSED = pytest.param("onnxruntime", marks=needs_batched_chunks)


@dataclass(frozen=True)
class Case:
    name: str

    @property
    def model(self):
        return FIXTURES / "cases" / self.name / "model.onnx"

    @property
    def facts(self):
        return json.loads(self.model.with_name("case.json").read_text())

    def reference(self):
        """PyTorch's tokens and logits, and the largest error allowed."""
        with np.load(self.model.with_name("reference.npz")) as stored:
            tokens, logits = stored["tokens"], stored["logits"]
        share = 2e-3 if self.facts["dtype"] == "float32" else 0.1
        return tokens, logits, self.facts.get("tolerance") or share * logits.std()


LLAMA = Case("tf5.27-llama")


def run(*arguments, env=None, **options):
    """With an environment or options, the installed program in a new interpreter. Otherwise a fork, to save time."""
    command = [COMMAND, *map(str, arguments)]
    environment = {**os.environ, "ONNX_CACHEFIX_TRACEBACK": "1", **(env or {})}
    if forked.AVAILABLE and env is None and options.keys() <= {"input"}:
        return forked.run(command, environment, timeout=120, stdin=options.get("input", ""))
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment, **options)


def assert_refused(result, status, *words):
    """One message on stderr, with the status and the words that tell the user what is wrong."""
    assert result.returncode == status, result.stderr
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1, result.stderr
    for word in words:
        assert word in result.stderr


def pack_with_onnxruntime(source, path):
    """Four-bit weights and table, with products that may round their activations to 8 bits."""
    module = importlib.import_module("onnxruntime.quantization.matmul_nbits_quantizer")
    config = module.DefaultWeightOnlyQuantConfig(
        block_size=32, is_symmetric=True, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
    )
    quantiser = module.MatMulNBitsQuantizer(onnx.load(source), algo_config=config)
    quantiser.process()
    return save(quantiser.model.model, path)


def snapshot(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def save(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, format="protobuf", **options)
    return path


def save_external(model, path, **options):
    settings = {"location": "weights.bin", "size_threshold": 512, **options}
    return save(model, path, save_as_external_data=True, **settings)


def dimensions(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def reached_by(graph, names):
    """The values that depend on the contents of `names`, not only on their shapes."""
    reached = set(names)
    for node in graph.node:
        if node.op_type != "Shape" and reached.intersection(node.input):
            reached.update(filter(None, node.output))
    return reached


def widen_bfloat16(model):
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.BFLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "to" and attribute.i == TensorProto.BFLOAT16:
            attribute.i = TensorProto.FLOAT
    return model


def open_session(path, options=None):
    options = options or ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    model = onnx.load(path, format="protobuf")
    return ort.InferenceSession(widen_bfloat16(model).SerializeToString(), options, ["CPUExecutionProvider"])


class Driver:
    """A file with the default interface, its caches full of noise and bound in place."""

    def __init__(self, path, batch, length):
        self.session = open_session(path)
        self.tokens, self.position, *others = self.session.get_inputs()
        self.binding, self.caches = self.session.io_binding(), {}
        rng = np.random.default_rng(0)
        for cache in (each for each in others if "_cache_" in each.name or each.name.startswith("state_")):
            shape = [{"batch_size": batch, "cache_length": length}.get(dim, dim) for dim in cache.shape]
            self.caches[cache.name] = (3 * rng.standard_normal(shape)).astype(NUMPY_TYPES[cache.type])

    def __call__(self, tokens, positions):
        self.binding.clear_binding_outputs()
        self.binding.bind_output(self.session.get_outputs()[0].name)
        buffers = {name: ort.OrtValue.ortvalue_from_numpy(cache) for name, cache in self.caches.items()}
        for name, buffer in buffers.items():
            self.binding.bind_ortvalue_input(name, buffer)
            self.binding.bind_ortvalue_output(f"present_{name}", buffer)
        feeds = [
            np.ascontiguousarray(array, np.int32 if declared.type == "tensor(int32)" else np.int64)
            for declared, array in ((self.tokens, tokens), (self.position, positions))
        ]
        self.binding.bind_cpu_input(self.tokens.name, feeds[0])
        self.binding.bind_cpu_input(self.position.name, feeds[1])
        self.session.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[0].numpy().astype(np.float32)


def assert_follows(path, tokens, logits, tolerance, *, batch=3, length=None, chunks=CHUNKS):
    """Fill the cache to its last slot, or the reference to its end."""
    length = length or tokens.shape[1]
    driver, rows, start = Driver(path, batch, length), np.arange(batch) % len(tokens), 0
    end = min(length, tokens.shape[1])
    for size in cycle(chunks):
        span = np.arange(start, min(start + size, end))
        if len(span) < min(chunks):
            return
        np.testing.assert_allclose(driver(tokens[rows][:, span], span), logits[rows][:, span], rtol=0, atol=tolerance)
        start += len(span)


def assert_matches(path, case=LLAMA, **options):
    assert_follows(path, *case.reference(), **options)


# Its token table has an even number of blocks, and so gets zero points of its own in int4.
WIDE = FIXTURES / "fused" / "mobius-default" / "model.onnx"


def wide_and_tied(folder):
    """WIDE with its token table as its output projection. In int4 that has bytes for scales, and no zero points."""
    model = onnx.load(WIDE)
    table, head = (next(each for each in model.graph.initializer if each.dims == dims) for dims in ([96, 64], [64, 96]))
    head.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table).T, head.name))
    return save(model, folder / "tied.onnx")


def write_configuration(folder, case=LLAMA, **changes):
    """A configuration and a byte-level tokenizer for a fixture's vocabulary of 96."""
    special = ["<pad>", "<s>", "</s>"]
    vocabulary = {token: index for index, token in enumerate([*special, "Ġ", *map(chr, range(33, 125))])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    traits = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token, **traits} for index, token in enumerate(special)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if case.facts["architecture"] == "gpt2":
        sizes = {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 128}
    else:
        sizes = {"model_type": "llama", "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
        sizes |= {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048}
    config = {**sizes, "vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **changes}
    (folder / "config.json").write_text(json.dumps(config))
    names = {"tokenizer_class": "GPT2Tokenizer", "pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**names, "unk_token": "<pad>"}))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ bos_token }}{{ m['content'] }}{% endfor %}{% if add_generation_prompt %}:{% endif %}"
    )
    return folder


def sections(page):
    """For each heading's anchor in a page of the manual, the text from there on."""
    text = (ROOT / page).read_text()
    headings = re.finditer(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each[1]).lower().replace(" ", "-"): text[each.start() :] for each in headings}


def code_block(link, language, index=0):
    """One of the fenced blocks of that language in the manual, counted from `PAGE` or `PAGE#ANCHOR`."""
    page, _, anchor = link.partition("#")
    text = sections(page)[anchor] if anchor else (ROOT / page).read_text()
    return text.split(f"```{language}\n")[1 + index].split("```")[0]


def with_logits_far_from_zero(path):
    """A bfloat16 export whose logits lie far below zero, as GPT-2's do. That type rounds them to whole numbers."""
    model = onnx.load(Case("tf4.52-gemma-bf16").model)
    (logits,), model.graph.node[-1].output[0] = model.graph.node[-1].output, "near_zero"
    model.graph.initializer.append(onnx.helper.make_tensor("offset", TensorProto.BFLOAT16, [1], [-200]))
    model.graph.node.append(onnx.helper.make_node("Add", ["near_zero", "offset"], [logits]))
    return save(model, path)
