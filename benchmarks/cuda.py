"""Time fixed files on an NVIDIA card against the graph that onnxruntime-genai's builder writes for it."""

import argparse
import statistics
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import count
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import peers
import shapes
from timing import Times, Work, feeds_for, over_loads, present_name, ratio, state_shape, take_turns

import onnx_cachefix
from onnx_cachefix.run.backends import CUDA

PEER, CONTROL, ONE_ROW = "builder", "builder again", "fused, one row"
FUSED = {"target": "onnxruntime", "last_token_logits": True}
FILES = {ONE_ROW: {**FUSED, "batch_size": 1}, "fused": FUSED, "default": {"last_token_logits": True}}
# Each row's work, and whether it is captured in a CUDA graph.
TABLE = {
    "token": ({"position": 128}, False),
    "token, captured": ({"position": 128}, True),
    "at 4,000 of 4,096, captured": ({"position": 4000, "cache": 4096}, True),
    "batch 8, captured": ({"position": 128, "batch": 8}, True),
    "prompt of 512": ({"position": 0, "tokens": 512}, False),
}
ROUNDS, ANSWER = 30, 100
HALF = {"tensor(float16)": np.float16, "tensor(bfloat16)": ml_dtypes.bfloat16}
GRAPH_NUMBERS = count(1)


def files_of(name: str, quantize: str | None) -> dict[str, Path]:
    source, is_bfloat16 = shapes.export(name, "--checkpoint"), shapes.SHAPES[name][1] == "bfloat16" and not quantize
    precision = quantize or ("bf16" if is_bfloat16 else "fp16")
    builder = peers.builder("cuda", pruned=True, precision=precision, checkpoint=source.with_name("checkpoint"))
    flags = {"dtype": None if is_bfloat16 else "float16", "quantize": quantize}
    labels = [ONE_ROW] if quantize else FILES
    own = {label: peers.fixed(source, f"cuda-{n}.onnx", **flags, **FILES[label]) for n, label in enumerate(labels)}
    return {PEER: builder, **own, CONTROL: builder}


def load(path: Path) -> ort.InferenceSession:
    return ort.InferenceSession(path, providers=[(CUDA.name, {"enable_cuda_graph": "1"})], enable_fallback=False)


@cache
def noise(shape: tuple[int, ...], element: str) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(HALF[element])


def on_card(array: np.ndarray) -> ort.OrtValue:
    return CUDA.upload(array, ir.tensor(array).dtype)


class Call:
    """One call, ready to repeat, with every input and output in the card's memory."""

    def __init__(self, session: ort.InferenceSession, work: Work, *, captured: bool) -> None:
        self._session, self._binding, self._options = session, session.io_binding(), ort.RunOptions()
        feeds, self._held, logits = feeds_for(work), [], session.get_outputs()[0].name
        if captured:  # a captured call cannot change its shapes, so the builder's mask has every slot
            feeds["attention_mask"] = np.pad(feeds["attention_mask"], [(0, 0), (0, work.cache - work.position - 1)])
        self._binding.bind_output(logits, "cuda")
        for each in session.get_inputs():
            array = feeds[each.name] if each.name in feeds else noise(tuple(state_shape(each, work)), each.type)
            self._held.append(on_card(array))
            self._binding.bind_ortvalue_input(each.name, self._held[-1])
            if each.name not in feeds:
                self._binding.bind_ortvalue_output(present_name(each.name), self._held[-1])
        self._options.add_run_config_entry("gpu_graph_id", "-1")
        self()
        self._logits = self._binding.get_outputs()[0]
        if captured:
            self._options = ort.RunOptions()
            self._options.add_run_config_entry("gpu_graph_id", str(next(GRAPH_NUMBERS)))

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding, self._options)
        self._binding.synchronize_outputs()

    def logits(self) -> np.ndarray:
        return CUDA.download(self._logits, ir.DataType(self._logits.element_type())).astype(np.float32).ravel()


def race(sessions: Mapping[str, ort.InferenceSession], work: Work, captured: bool, limit: float) -> Times:
    names = [name for name in sessions if work.batch == 1 or name != ONE_ROW]
    calls = {name: Call(sessions[name], work, captured=captured) for name in names}
    times, expected = take_turns(calls, ROUNDS), calls[PEER].logits()
    for name, call in calls.items():
        # A race between files that compute different things would say nothing.
        if not (error := np.std(call.logits() - expected) / expected.std()) < limit:
            raise SystemExit(f"'{name}' is {error:.2g} standard deviations from the builder's logits at {work}")
    return times


def answering(path: Path) -> Callable[[], None]:
    decoder = onnx_cachefix.Decoder(path, provider="cuda")
    decoder.feed([range(78)])

    def answer() -> None:
        decoder.rewind(78)
        list(decoder.generate([1], ANSWER, speculate=False))

    return answer


def measure(files: Mapping[str, Path], label: str, loads: int, limit: float) -> None:
    sizes = peers.sizes(files[PEER])
    jobs = [partial(race, work=Work(**w, **sizes), captured=captured, limit=limit) for w, captured in TABLE.values()]
    pooled = dict(zip(TABLE, over_loads(files, load, jobs, loads), strict=True))
    # Its mean position is that of the first row, whose builder it is held against.
    answers = take_turns({name: answering(files[name]) for name in FILES if name in files}, 3)
    peer = statistics.median(pooled["token"][PEER])
    pooled["token in `Decoder`"] = {n: [each / ANSWER for each in t] for n, t in answers.items()} | {PEER: [peer] * 3}
    for work, times in pooled.items():
        shares = " | ".join(f"{ratio(times, name, PEER):.2f}" if name in times else "" for name in (*FILES, CONTROL))
        print(f"| {label} | {work} | {statistics.median(times[PEER]) * 1e3:.2f} | {shares} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=shapes.SHAPES, action="append", help="default: the two smaller ones")
    parser.add_argument("--quantize", choices=["int4", "int8"])
    parser.add_argument("--loads", type=int, default=2, help="how often each file is loaded afresh")
    arguments = parser.parse_args()
    ort.preload_dlls()
    ort.set_default_logger_severity(3)
    print(f"| model | work | builder, ms | {' | '.join(FILES)} | {CONTROL} |\n" + "| --- " * 7 + "|")
    for name in arguments.model or list(shapes.SHAPES)[:2]:
        label = ", ".join(filter(None, (name, arguments.quantize)))
        measure(files_of(name, arguments.quantize), label, arguments.loads, 0.9 if arguments.quantize else 0.1)


if __name__ == "__main__":
    main()
