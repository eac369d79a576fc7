"""A report as a few lines of text."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, repeat
from pathlib import Path
from typing import cast

from onnx_cachefix.options import Quantization
from onnx_cachefix.run.purposes import PREFILL, PURPOSES
from onnx_cachefix.verification.schema import AttentionLayer, LongPrompt, Report, Tensor, Tensors, Verification

# A label, and its text.
Row = tuple[str, str]
Paint = Callable[[str, str], str]
LABEL_WIDTH = 8
BFLOAT16_NOTE = "onnxruntime has no bfloat16 on a CPU: --dtype float32 makes the file run there"
# From this many, numbered tensors are given by their first and their last.
SERIES = 4
METRICS = {"max": "largest", "rms": "root mean square"}
# What shows that no state was left frozen.
EVIDENCE = {
    "source": "the logits also match those of the source as it is, run with its own cache",
    "reference": "the logits also match your reference",
    "signature": "each buffer that the export lists as changed was found",
    "prompt": "the logits also match the export's for a whole prompt in one call",
}
BEYOND_EVIDENCE = "only --reference can show what the exporter has lost, such as state in a plain attribute"
# The verdicts without it.
DOUBTS = {
    "assumed": "verified on the assumption that the export shows all state. To test that, pass --reference",
    "none": "verified against its source only. Other frozen state cannot be ruled out: pass --reference",
}


def printable(text: str) -> str:
    """Names come from the file, and must not reach a terminal as escapes or as lines of their own."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def verdict_of(report: Report) -> str:
    if report["verification"] is None:
        return "not verified"
    return DOUBTS.get(report["verification"]["evidence"], "verified")


def finding_of(report: Report) -> str:
    """What `inspect` concludes about a file."""
    free = ", ".join(name for name, size in report["dimensions"].items() if size is None) or "no dimension"
    state = "can be fixed" if report["before"] else f"is a fixed file, written by --target {report['target']}"
    return f"{state}, with {free} free"


def summarise(report: Report, verdict: str, lead: Iterable[Row] = (), paint: Paint = lambda text, _: text) -> str:
    """Return the report's rows, after those that `lead`. `paint` is given each label and the verdict, with a colour."""
    lines, rows = [], (*lead, *_rows(report))
    width = max(LABEL_WIDTH, *(len(label) for label, _ in rows))
    for label, text in rows:
        lines.append(f"{paint(label, 'cyan')} {' ' * (width - len(label))}{printable(text)}".rstrip())
    is_doubtful = report["verification"] is None or report["verification"]["evidence"] in DOUBTS
    return "\n".join([*lines, paint(printable(verdict), "yellow" if is_doubtful and report["files"] else "green")])


def _rows(report: Report) -> Iterator[Row]:
    origin = "frozen " if report["form"] == "frozen" else ""
    each = "" if report["caches"] == 1 else "each "
    if report["source"] and report["passed_over"]:
        yield "source", f"{report['source']}, in preference to {', '.join(Path(p).name for p in report['passed_over'])}"
    states = {
        f"{counted(report['caches'], f'{origin}cache')}, {each}with the keys and the values of a layer": report[
            "caches"
        ],
        counted(report["other_states"], f"{'other ' * bool(report['caches'])}{origin}state"): report["other_states"],
    }
    yield from labelled("found", (text for text, count in states.items() if count))
    for description, count in Counter(map(_layer, report["layers"])).items():
        yield "", f"{counted(count, 'layer')} with {description}"
    if report["before"] is not None:
        yield from _signature("before", report["before"], 0)
    ports = 2 * report["caches"] + report["other_states"]
    yield from _signature("after" if report["before"] else "has", report["after"], ports)
    for purpose in PURPOSES:
        if (tensors := cast("Tensors | None", report.get(purpose.name))) is not None:
            yield from _signature(purpose.name, tensors, ports if purpose is PREFILL else 0)
    if not {"tokens", "positions"}.issuperset(report["roles"].values()):
        roles = Counter(report["roles"].values())
        firsts = {role: name for name, role in reversed(report["roles"].items())}
        named = (f"{firsts[role]}{f' and {count - 1} more' * (count > 1)}: {role}" for role, count in roles.items())
        yield from labelled("roles", named)
    if report["quantized_to"]:
        yield "weights", report["quantized_to"] + ", for CPUs alone" * (report["quantized_to"] == Quantization.W8A8)
    if report["inherited"]:
        yield "kept", f"{', '.join(report['inherited'])}, as in the source: what was rounded or cut away stays so"
    if report["min_onnxruntime"]:
        yield "needs", f"onnxruntime {report['min_onnxruntime']} or later"
    if report["verification"] is not None:
        yield from _verification(report["verification"], was_frozen=report["form"] == "frozen")
    elif any(tensor["dtype"] == "bfloat16" for tensor in report["after"]["outputs"]):
        yield "note", BFLOAT16_NOTE


def labelled(label: str, lines: Iterable[str]) -> Iterator[Row]:
    """Return the lines as rows, of which only the first has the label."""
    return zip(chain([label], repeat("")), lines, strict=False)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _layer(layer: AttentionLayer) -> str:
    traits = [
        counted(layer["heads"], "attention head"),
        counted(layer["kv_heads"], "key/value head"),
        f"head size {layer['key_dim']}",
        layer["window"] and f"sliding window {layer['window']}",
        layer["chunk"] and f"attention in chunks of {layer['chunk']}",
        layer["softcap"] and f"scores soft-capped at {layer['softcap']:g}",
        layer["distance_bias"] and "a relative position bias",
        layer["sinks"] and "attention sinks",
    ]
    return ", ".join(str(trait) for trait in traits if trait)


def _tensor(tensor: Tensor) -> str:
    return f"{tensor['name']} {tensor['dtype']}[{', '.join(map(str, tensor['shape'] or ()))}]"


def _signature(label: str, signature: Tensors, caches: int) -> Iterator[Row]:
    for arrow, tensors in (("in ", signature["inputs"]), ("out", signature["outputs"])):
        own, cached = tensors[: len(tensors) - caches], tensors[len(tensors) - caches :]
        for line in [*_lines(own), *([_series(cached)] if cached else [])]:
            yield label, f"{arrow} {line}"
            label, arrow = "", "   "


def _lines(tensors: Sequence[Tensor]) -> Iterator[str]:
    """Yield the tensors in their order. Numbered ones, which a model has for each layer, are given as a series."""
    for is_numbered, group in groupby(tensors, lambda tensor: any(map(str.isdigit, tensor["name"]))):
        run = list(group)
        yield from [_series(run)] if is_numbered and len(run) >= SERIES else map(_tensor, run)


def _series(tensors: Sequence[Tensor]) -> str:
    return f"{_tensor(tensors[0])} ... {tensors[-1]['name']}"


def _numbers(values: Sequence[int]) -> str:
    return ", ".join(map(str, values))


def placement_of(prompt: LongPrompt) -> str:
    """Return what sets the prompt's second row apart. Without one, that is empty."""
    traits = {"left padding": prompt["left_padding"], "shifted positions": prompt["shifted_positions"]}
    return " and ".join(name for name, is_there in traits.items() if is_there)


def _verification(found: Verification, *, was_frozen: bool) -> Iterator[Row]:
    positions = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in found["positions"])
    lengths = _numbers(found["cache_lengths"]) or "growing"
    sizes = f"batch size {_numbers(found['batch_sizes'])}; sequence length {_numbers(found['sequence_lengths'])}"
    yield "checked", f"at positions {positions}{', skipping those between' if len(found['positions']) > 1 else ''}"
    yield "", f"with {sizes}; cache length {lengths}"
    if prompt := found["prompt"]:
        also = f", also with {placement}" if (placement := placement_of(prompt)) else ""
        source = "the source's expansion" if found["expanded"] else "the untouched source"
        yield "", f"and against {source} on a prompt of {prompt['tokens']} tokens{also}"
    yield "error", "the logits' difference from the export's, in units of their standard deviation:"
    for check in found["checks"]:
        how = "cast to" if check["widened"] else "in"
        if len(found["checks"]) > 1 and not check["widened"]:
            how = "with all arithmetic in" if check["streamed"] else "as it is, in"
        where = f"{how} {check['precision']} on {check['provider']}"
        limit = f"{METRICS.get(check['metric'], check['metric'])}; limit {check['tolerance']:.1e}"
        yield "", f"{check['error']:.1e} for the fixed file {where} ({limit})"
        if check["arithmetic_on_cpu"]:
            yield "", f"        these operators ran on the CPU: {', '.join(check['arithmetic_on_cpu'])}"
    control = "if the cache were left frozen" if was_frozen else "for a model with no memory"
    yield "", f"{found['frozen_error']:.1e} {control}"
    if found["evidence"] in EVIDENCE:
        shown = EVIDENCE[found["evidence"]]
        yield "evidence", shown.replace("the source as it is", "the source's expansion") if found["expanded"] else shown
        if found["evidence"] != "reference":
            yield "", BEYOND_EVIDENCE
    if loss := found["loss"]:
        top = f"the same top token at {loss['top_token_agreement']:.0%} of {loss['tokens']} positions"
        yield "loss", f"KL divergence {loss['kl_divergence']:.2g} from the model before quantising; {top}"
    for note in found["notes"]:
        yield "note", note
