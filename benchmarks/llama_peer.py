"""Make llama.cpp's quantised files, and call them through its C interface, in the process that times ours."""

import ctypes
import logging
import os
import subprocess
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import numpy as np
import peers
from timing import THREADS, Work, feeds_for, ratio, take_turns

# The source package of llama-cpp-python, which the Makefile builds in place.
SOURCE = peers.ENVIRONMENTS / "llama.cpp"
LIBRARIES = SOURCE / "build" / "bin"
sys.path.append(str(SOURCE))
os.environ["LLAMA_CPP_LIB_PATH"] = str(LIBRARIES)

import llama_cpp as llama  # noqa: E402

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
llama.llama_backend_init()

SLOTS = 1024
ATTENTIONS = {"flash": llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, "plain": llama.LLAMA_FLASH_ATTN_TYPE_DISABLED}
DOWNLOAD = "import huggingface_hub as hub, sys; print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
CHECKPOINT_FILES = ("*.json", "*.safetensors", "*.model")


def require(succeeded: object, what: str) -> None:
    if not succeeded:
        raise SystemExit(f"llama.cpp could not {what}")


def converted(model: str) -> Path:
    """The checkpoint as an unquantised GGUF file."""
    path, python = peers.WORK / f"{peers.short_name(model)}-f32.gguf", peers.python("tf5.27")
    if not path.exists():
        folder = subprocess.check_output([python, "-c", DOWNLOAD, model, *CHECKPOINT_FILES], text=True).strip()
        script, unfinished = SOURCE / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py", path.with_suffix(".part")
        command = [python, script, folder, "--outtype", "f32", "--outfile", unfinished]
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"PYTHONPATH": str(SOURCE)})
        unfinished.rename(path)
    return path


def quantised(model: str, kind: str) -> Path:
    """The file that llama-quantize writes for a kind such as Q4_0, with no importance matrix. It is made once."""
    path = peers.WORK / f"{peers.short_name(model)}-{kind}.gguf"
    if not path.exists():
        settings, unfinished = llama.llama_model_quantize_default_params(), path.with_suffix(".part")
        settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
        status = llama.llama_model_quantize(bytes(converted(model)), bytes(unfinished), ctypes.byref(settings))
        require(status == 0, f"write {path}")
        unfinished.rename(path)
    return path


class PoolSettings(ctypes.Structure):
    """ggml_threadpool_params, which the Python package does not wrap."""

    _fields_ = (
        ("cpumask", ctypes.c_bool * 512),
        ("n_threads", ctypes.c_int),
        ("prio", ctypes.c_int),
        ("poll", ctypes.c_uint32),
        ("strict_cpu", ctypes.c_bool),
        ("paused", ctypes.c_bool),
    )


def lend_threads(context: int) -> Callable[[], None]:
    """Give a context threads that outlive a call, as llama.cpp's own programs do. Return what ends them.

    They do not poll between calls, since that would take the cores that the next file needs.
    """
    library = llama.llama_cpp._lib
    library.ggml_threadpool_new.restype = ctypes.c_void_p
    pool = ctypes.c_void_p(library.ggml_threadpool_new(ctypes.byref(PoolSettings(n_threads=THREADS, poll=0))))
    library.llama_attach_threadpool(ctypes.c_void_p(context), pool, pool)
    return lambda: library.ggml_threadpool_free(pool)


class Context:
    """One set of caches, in float16, on a model's weights."""

    # By kind of attention and position. A model's files all have the same caches, so only one reads a long prompt.
    _pasts: ClassVar[dict[tuple[str, int], ctypes.Array]] = {}

    def __init__(self, model: int, attention: str) -> None:
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = SLOTS, THREADS, THREADS
        settings.flash_attn_type = ATTENTIONS[attention]
        self._handle, self._attention = llama.llama_init_from_model(model, settings), attention
        require(self._handle, "make a context")
        self._memory, self._end_threads = llama.llama_get_memory(self._handle), lend_threads(self._handle)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def free(self) -> None:
        llama.llama_free(self._handle)
        self._end_threads()

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        self._call(tokens, 0, each_token=True)()
        return np.ctypeslib.as_array(llama.llama_get_logits(self._handle), (len(tokens), self._vocabulary)).copy()

    def bind(self, work: Work, *, each_token: bool) -> Callable[[], None]:
        if work.position:
            self._fill(work)
        return self._call(feeds_for(work)["input_ids"][0], work.position, each_token=each_token)

    def _fill(self, work: Work) -> None:
        if past := self._pasts.get(key := (self._attention, work.position)):
            require(llama.llama_state_seq_set_data(self._handle, past, len(past), 0), "restore its caches")
            return
        self._call(np.arange(work.position) % work.vocabulary, 0, each_token=False)()
        past = self._pasts[key] = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self._handle, 0))()
        llama.llama_state_seq_get_data(self._handle, past, len(past), 0)

    def _call(self, tokens: np.ndarray, position: int, *, each_token: bool) -> Callable[[], None]:
        ids, wanted = (llama.llama_token * len(tokens))(*tokens), (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        # It goes on from what the caches hold, and by default has the last token's logits.
        batch = llama.llama_batch_get_one(ids, len(tokens))
        if each_token:
            batch.logits = wanted

        def call(_alive: object = (ids, wanted)) -> None:
            llama.llama_memory_seq_rm(self._memory, 0, position, -1)
            require(llama.llama_decode(self._handle, batch) == 0, "make a call")
            require(llama.llama_memory_seq_pos_max(self._memory, 0) == position + len(ids) - 1, "reach the position")

        return call


class Session:
    """A loaded file. Flash attention wins at some work and loses at other, so each work gets the faster kind."""

    _faster: ClassVar[dict[Work, str]] = {}

    def __init__(self, path: Path) -> None:
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        require(model, f"load {path}")
        self._contexts = {attention: Context(model, attention) for attention in ATTENTIONS}
        weakref.finalize(self, free, model, *self._contexts.values())

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        """Return the prediction after each token of a text, with flash attention as by default."""
        return self._contexts["flash"].logits(tokens)

    def bind(self, work: Work, *, each_token: bool) -> Callable[[], None]:
        """One call, ready to repeat until the next is bound."""
        if work not in self._faster:
            calls = {name: context.bind(work, each_token=each_token) for name, context in self._contexts.items()}
            times = take_turns(calls, rounds=40 if work.tokens == 1 else 3)
            self._faster[work] = "flash" if (share := ratio(times, "flash", "plain")) < 1 else "plain"
            where = f"{work.tokens} at position {work.position}"
            print(f"llama.cpp, {where}: flash attention takes {share:.2f} of plain's time", file=sys.stderr)
        return self._contexts[self._faster[work]].bind(work, each_token=each_token)


def free(model: int, *contexts: Context) -> None:
    for context in contexts:
        context.free()
    llama.llama_model_free(model)
