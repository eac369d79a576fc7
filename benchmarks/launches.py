"""Count what one decode step does on onnxruntime's CUDA provider, over the stand-in in tests/devices/standin."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime as ort
import peers

# The genai builder leaves its head size as a symbol. This is SmolLM2's.
BUILDER_HEAD = {"kv_cache_dim": 64}


@dataclass(frozen=True)
class Trace:
    """What the stand-in saw: the names of kernels, the sizes of copies in bytes, and the card of each allocation."""

    launch: list[str]
    copy: list[int]
    upload: list[int]
    download: list[int]
    allocate: list[int]
    replay: list[str]


def take_trace() -> Trace:
    """Return the events since the last call."""
    take = ctypes.CDLL("libcudart.so.13").standin_take_trace
    take.restype = ctypes.c_char_p
    trace = Trace([], [], [], [], [], [])
    for event in take().decode().splitlines():
        kind, _, detail = event.partition(" ")
        getattr(trace, kind).append(int(detail) if detail.isdigit() else detail)
    return trace


def trace_step(path: Path, *, length: int = 32, capture: bool = False) -> Trace:
    """Return the trace of a warm decode step of one row, with all tensors on the device and the caches in place."""
    ort.set_default_logger_severity(4)
    providers = [("CUDAExecutionProvider", {"enable_cuda_graph": str(int(capture))})]
    session = ort.InferenceSession(path, providers=providers, enable_fallback=False)
    graph, sizes = onnx.load(path, load_external_data=False).graph, {"batch_size": 1, "sequence_length": 1}
    binding, buffers = session.io_binding(), {}

    def buffer(value: onnx.ValueInfoProto) -> ort.OrtValue:
        name, tensor = (
            value.name.replace("present_", "").replace("present.", "past_key_values."),
            value.type.tensor_type,
        )
        shape = [dim.dim_value or (sizes | BUILDER_HEAD).get(dim.dim_param, length) for dim in tensor.shape.dim]
        if name not in buffers:
            buffers[name] = ort.OrtValue.ortvalue_from_shape_and_type(shape, tensor.elem_type, "cuda", 0)
        return buffers[name]

    for value in graph.input:
        binding.bind_ortvalue_input(value.name, buffer(value))
    for value in graph.output:
        binding.bind_ortvalue_output(value.name, buffer(value))
    for _ in range(3):
        session.run_with_iobinding(binding)
    take_trace()
    session.run_with_iobinding(binding)
    return take_trace()


def is_captured(path: Path) -> bool:
    try:
        return bool(trace_step(path, capture=True).replay)
    except (ort.capi.onnxruntime_pybind11_state.Fail, RuntimeError):
        return False


def main() -> None:
    source = peers.pretrained(peers.MODEL, "tf5.27")
    fused = {"target": "onnxruntime", "last_token_logits": True}
    variants = {
        "`--target onnxruntime --last-token-logits --batch-size 1`": {**fused, "batch_size": 1},
        "`--target onnxruntime --last-token-logits`": fused,
        "`--target genai --last-token-logits`": {**fused, "target": "genai", "config": peers.MODEL},
        "default": {},
    }
    files = {"builder": peers.builder("cuda")}
    for index, (name, options) in enumerate(variants.items()):
        path = peers.fixed(source, f"launches-{index}", dtype="float16", **options)
        files[name] = path / "model.onnx" if path.is_dir() else path
    print("| file | launches | copies on the device | copies to or from the host | CUDA graph |")
    print("| --- | --- | --- | --- | --- |")
    for name, path in files.items():
        step, captured = trace_step(path), "yes" if is_captured(path) else "no"
        print(f"| {name} | {len(step.launch)} | {len(step.copy)} | {len(step.upload + step.download)} | {captured} |")


if __name__ == "__main__":
    main()
