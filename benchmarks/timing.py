"""Time single calls of several models that take turns in one process, with their caches bound in place."""

import os
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort

TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
THREADS = 2
Model = TypeVar("Model")
Times = dict[str, list[float]]


@dataclass(frozen=True)
class Work:
    position: int
    tokens: int = 1
    batch: int = 1
    cache: int = 1024
    # The builder leaves it a symbol. `peers.sizes` has it and the vocabulary for any model.
    head_size: int = 64
    vocabulary: int = 30000


@dataclass(frozen=True)
class Job:
    work: Work
    names: tuple[str, ...]
    rounds: int

    def run(self, sessions: Mapping[str, ort.InferenceSession]) -> Times:
        return take_turns({name: bind(sessions[name], self.work) for name in self.names}, self.rounds)


def load(path: Path, threads: int = THREADS) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Otherwise an idle session's threads keep spinning on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def feeds_for(work: Work) -> dict[str, np.ndarray]:
    """The inputs that are no state, for our interface and the builder's."""
    positions = work.position + np.arange(work.tokens)
    return {
        "input_ids": np.random.default_rng(0).integers(work.vocabulary, size=(work.batch, work.tokens)),
        "cache_position": positions,
        # Of the builder's graphs here only Qwen3.5's takes these, in three parts.
        "position_ids": np.tile(positions, (3, work.batch, 1)),
        "attention_mask": np.ones((work.batch, work.position + work.tokens), np.int64),
    }


def state_shape(declared: ort.NodeArg, work: Work) -> list[int]:
    sizes = {"batch_size": work.batch, "kv_cache_dim": work.head_size}
    return [dim if isinstance(dim, int) else sizes.get(dim, work.cache) for dim in declared.shape]


def present_name(state: str) -> str:
    return re.sub("^past(_key_values)?", "present", state) if "." in state else f"present_{state}"


def bind(
    session: ort.InferenceSession, work: Work, given: Mapping[str, np.ndarray] | None = None
) -> Callable[[], None]:
    """One call, ready to repeat. `given` takes the place of the usual inputs."""
    binding = session.io_binding()
    feeds, kept = given or feeds_for(work), []
    for declared in session.get_inputs():
        name = declared.name
        if name in feeds:
            kept.append(ort.OrtValue.ortvalue_from_numpy(feeds[name]))
        else:
            # The same in whatever order a file lists its states, since a mixture's time depends on the experts chosen.
            cache = np.random.default_rng(0).standard_normal(state_shape(declared, work), np.float32)
            kept.append(ort.OrtValue.ortvalue_from_numpy(cache.astype(TYPES[declared.type])))
            binding.bind_ortvalue_output(present_name(name), kept[-1])
        binding.bind_ortvalue_input(name, kept[-1])
    binding.bind_output(session.get_outputs()[0].name)

    def call(_alive: object = kept) -> None:
        session.run_with_iobinding(binding)

    return call


def take_turns(calls: Mapping[str, Callable[[], None]], rounds: int) -> Times:
    """Seconds for each call in each round. The order is shuffled, so that nobody always follows the same neighbour."""
    names = list(calls)
    times: Times = {name: [] for name in names}
    rng = np.random.default_rng(0)
    for turn in range(-2, rounds):
        for name in rng.permutation(names).tolist():
            start = time.perf_counter()
            calls[name]()
            if turn >= 0:
                times[name].append(time.perf_counter() - start)
    return times


def over_loads(
    files: Mapping[str, Path],
    open_model: Callable[[Path], Model],
    jobs: Sequence[Callable[[Mapping[str, Model]], Times]],
    loads: int,
) -> list[Times]:
    """Each job's times, pooled over fresh loads: where its weights land moves a session's time by some 3%."""
    pooled: list[Times] = [{} for _ in jobs]
    rng = np.random.default_rng(0)
    for _ in range(loads):
        models = {name: open_model(files[name]) for name in rng.permutation(list(files)).tolist()}
        for job, times in zip(jobs, pooled, strict=True):
            for name, seconds in job(models).items():
                times.setdefault(name, []).extend(seconds)
        models.clear()
    return pooled


def ratio(times: Mapping[str, list[float]], name: str, peer: str) -> float:
    return statistics.median(own / other for own, other in zip(times[name], times[peer], strict=True))
