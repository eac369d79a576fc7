"""The law: the tool refuses by name, or its file is right. What is plain is not refused, and has all sizes free."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import onnx_cachefix
from generated import reference
from generated.calling import converse, open_session, random_text, split, thawed
from generated.cases import HEAD_SIZE, VOCABULARY, WIDTH
from generated.exports import Export

POSITIONS = 600
REFUSALS = (3, 4)
# In standard deviations of the logits.
TOLERANCE, HALF_TOLERANCE = 1e-3, 0.1
# The sizes of calls. Both have single tokens, and calls that are longer than a capacity or a window.
PROMPT_FIRST, STEPS_FIRST = (290, 1, 1, 45), (7, 1, 17, 2, 4, 1, 170, 33)


class GeneratorError(Exception):
    """An export differs from its own reference, so it cannot judge the tool."""


@dataclass(frozen=True)
class Verdict:
    # "right", "refused", or how the law was broken.
    kind: str
    detail: str = ""

    @property
    def failed(self):
        return self.kind not in ("right", "refused")


def judge(case):
    source = checked_export(case.model)
    with tempfile.TemporaryDirectory() as name:
        folder, flags = Path(name), {"verify": False, **case.flags}
        onnx.save(source, folder / "model.onnx")
        output = fixed = folder / "fixed.onnx"
        if case.writes_folder:
            output, flags["config"] = folder / "fixed", _configuration(case.model, folder / "config")
        try:
            report = onnx_cachefix.fix(folder / "model.onnx", output, **flags)
        except onnx_cachefix.CacheFixError as error:
            if error.status not in REFUSALS or "Internal error" in str(error):
                return Verdict(f"status {error.status}", str(error))
            return Verdict("plain but refused" if case.is_plain else "refused", str(error))
        except Exception as error:  # the command would call this an internal error
            return Verdict("internal error", repr(error))
        if case.writes_folder:
            [fixed] = output.rglob("*.onnx")
        return judge_file(case, fixed, report)


def checked_export(model):
    source, rng = Export(model).proto(), np.random.default_rng(model.seed)
    onnx.checker.check_model(source)
    session = open_session((thawed(source) if model.form == "frozen" else source).SerializeToString())
    rows, length = model.rows or 2, min(POSITIONS, model.limit, model.slots or np.inf)
    shift = 5 * (model.has_position_ids and not (model.form == "whole" and model.tokens))
    text = random_text(rng, rows, length - shift, padded=model.has_mask, shift=shift)
    sizes = [length] if model.form == "whole" else [model.tokens] if model.tokens else STEPS_FIRST
    calls = split(length - shift, sizes)
    found = list(converse(session, text, calls, cache_length=model.slots))
    if difference := _difference(model, text, calls, found, TOLERANCE / 4):
        raise GeneratorError(f"{model}: {difference}")
    return source


def judge_file(case, path, report):
    model, sizes, rng = case.model, report["dimensions"], np.random.default_rng(case.model.seed)
    tolerance = HALF_TOLERANCE if case.flags.get("dtype") == "float16" else TOLERANCE
    limit = min(model.limit, report["max_positions"] or np.inf)

    # A folder's runtime places the tokens in its own way, so that padding and shifts mean something else there.
    padded, shifted = (trait and not case.writes_folder for trait in (model.has_mask, model.has_position_ids))
    for rows, chunks, awkward in ((1, PROMPT_FIRST, False), (2, STEPS_FIRST, True)):
        shift = min(int(rng.integers(1, 90)), limit // 3) if awkward and shifted else 0
        length = min(POSITIONS, limit - shift, sizes["cache_length"] or np.inf)
        if pinned := sizes["sequence_length"]:
            chunks, length = [pinned], length - length % pinned
        caches = {"cache_length": sizes["cache_length"] or min(length + 3, limit), "dirty": awkward}
        if case.flags.get("target") == "genai":  # its runtime gives a batch no second call of several tokens
            rows, caches["mask_grows"] = 1, True
        elif case.writes_folder:
            caches = {}
        text = random_text(rng, sizes["batch_size"] or rows, length, padded=awkward and padded, shift=shift)
        if model.rows == 1:  # such an export does not show whether the prefix is for each row or for all
            text.prefix[:] = text.prefix[0]
        calls = split(length, chunks)
        try:
            found = list(converse(open_session(path), text, calls, **caches))
        except Exception as error:  # onnxruntime's errors have no base of their own
            return Verdict("does not run", str(error))
        if difference := _difference(model, text, calls, found, tolerance, case.flags.get("last_token_logits")):
            return Verdict("wrong", f"{difference}; padding {(~text.real).sum(1).tolist()}, shift {shift}")

    if case.is_plain:
        kept = [f"{name} is {size}" for name, size in sizes.items() if size != case.flags.get(name)]
        kept += [f"max_positions is {limit}"] * (limit < min(model.limit, POSITIONS))
        if kept:
            return Verdict("plain but not free", "; ".join(kept + report["warnings"]))
    return Verdict("right")


def _difference(model, text, calls, found, tolerance, last_only=False):
    """Where the calls' logits leave the reference, in words, or None."""
    slots = np.array([slot for call in calls for slot in (call[-1:] if last_only else call)])
    expected, found = reference.logits(model, text, calls)[:, slots], np.concatenate(found, axis=1)
    if found.shape != expected.shape:
        return f"logits of {found.shape}, not {expected.shape}"
    real = text.real[:, slots]
    errors = np.where(real, np.abs(found - expected).max(-1), 0) / expected[real].std()
    wrong = ~(errors <= tolerance).all(0)
    return f"off by {errors.max():.2g}, from slot {slots[wrong][0]}" if wrong.any() else None


def _configuration(model, folder):
    sizes = {"hidden_size": WIDTH, "vocab_size": VOCABULARY, "num_hidden_layers": 1, "head_dim": HEAD_SIZE}
    sizes |= {"num_attention_heads": model.heads, "num_key_value_heads": model.kv_heads}
    settings = {"model_type": "llama", "max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(sizes | settings))
    return str(folder)
