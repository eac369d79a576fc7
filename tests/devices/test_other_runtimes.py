"""The default target outside onnxruntime: TensorRT-RTX builds it, with no card, and OpenVINO runs it on the CPU."""

import ctypes
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from agreement import assert_agrees
from support import Case

import onnx_cachefix

pytestmark = pytest.mark.devices
FILES = [
    ("tf5.27-llama", None),
    ("tf5.27-llama", "float16"),
    ("tf5.27-gemma2-softcap", "float16"),
    ("tf4.52-gemma-bf16", None),
    ("tf5.27-gpt2", None),
    ("tf5.27-gpt-oss", None),
    ("tf5.27-qwen3-moe-bf16", "float16"),
]
# The least, the usual and the greatest size.
PROFILE = {"batch_size": (1, 1, 4), "sequence_length": (1, 1, 16), "cache_length": (16, 64, 128)}


@pytest.fixture(scope="module")
def tensorrt():
    """The bindings, with the libraries that come in onnxruntime's TensorRT-RTX plugin."""
    folder = Path(find_spec("onnxruntime_ep_nv_tensorrt_rtx").origin).parent
    for name in ("libtensorrt_rtx", "libtensorrt_onnxparser_rtx"):
        ctypes.CDLL(next(folder.glob(f"{name}.so.*")), ctypes.RTLD_GLOBAL)
    import tensorrt_rtx_bindings

    return tensorrt_rtx_bindings


@pytest.mark.parametrize(("name", "dtype"), FILES)
def test_tensorrt_rtx_builds_an_engine_with_all_sizes_free(name, dtype, tensorrt, out):
    report = onnx_cachefix.fix(Case(name).model, out, verify=False, dtype=dtype)
    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    network, config, profile = (
        builder.create_network(),
        builder.create_builder_config(),
        builder.create_optimization_profile(),
    )
    parser = tensorrt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(out)), parser.get_error(0)
    for tensor in report["after"]["inputs"]:
        ranges = [PROFILE.get(dim, (dim,) * 3) for dim in tensor["shape"]]
        profile.set_shape(tensor["name"], *zip(*ranges, strict=True))
    config.add_optimization_profile(profile)
    config.num_compute_capabilities = 1
    config.set_compute_capability(tensorrt.ComputeCapability.SM89, 0)

    assert builder.build_serialized_network(network, config) is not None


@pytest.mark.parametrize(("name", "dtype"), [*FILES, ("tf4.52-gemma-bf16", "float32")])
def test_openvino_gives_pytorchs_logits(name, dtype, out):
    import openvino

    onnx_cachefix.fix(Case(name).model, out, verify=False, dtype=dtype)
    tokens, logits, _ = Case(name).reference()
    model = openvino.Core().compile_model(out, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request, caches = model.create_infer_request(), []
    for cache in model.inputs[2:]:
        heads, width = (cache.partial_shape[axis].get_length() for axis in (1, 3))
        caches.append(openvino.Tensor(cache.element_type, [3, heads, 32, width]))
        caches[-1].data[:] = 0

    for start, end in ((0, 9), (9, 10), (10, 32)):
        request.infer([tokens[:, start:end].astype(np.int64), np.arange(start, end), *caches])
        for index, cache in enumerate(caches, 1):
            request.get_output_tensor(index).copy_to(cache)
        found = request.get_output_tensor(0)
        is_half = found.element_type.size == 2
        assert_agrees(found.data.view(numpy_type(found)).astype(np.float32), logits[:, start:end], half=is_half)


def numpy_type(tensor):
    """OpenVINO hands out bfloat16 as if it were float16."""
    return ml_dtypes.bfloat16 if tensor.element_type.get_type_name() == "bf16" else tensor.data.dtype
