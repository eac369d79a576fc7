"""What the flags mean when the source is a file that this tool wrote."""

from collections.abc import Mapping
from dataclasses import fields, replace

from onnx_cachefix.errors import NoCacheError, UnfixableError
from onnx_cachefix.frontends.paired.own import tied_lookups
from onnx_cachefix.graph.read import Model
from onnx_cachefix.options import PINS, Options, Quantization, VerifyOptions, flag
from onnx_cachefix.run.bundle import Bundle, as_fixed
from onnx_cachefix.run.metadata import Metadata, marks_fixed_file
from onnx_cachefix.run.purposes import CONTEXT_WORK, PURPOSES

# These say how to check the result or to read the source, and ask for no change.
NEUTRAL = {"verify", "strict", "target", *(each.name for each in fields(VerifyOptions))} - {p.name for p in PURPOSES}


def inherit(options: Options, model: Model) -> Options:
    """Return the options with the file's target, and with what it cannot get back. Refuses if nothing would change."""
    if not marks_fixed_file(model.metadata):
        return options
    earlier = Metadata.from_props(model.metadata)
    if options.quantize and earlier.quantized_to not in (None, options.quantize):
        raise UnfixableError(
            f"The weights of '{model.path}' are rounded to {earlier.quantized_to} already. "
            "Drop --quantize, or start from the original export."
        )
    flags = (each for each in fields(Options) if each.name not in NEUTRAL)
    if options.target in (None, earlier.target) and all(getattr(options, each.name) == each.default for each in flags):
        raise NoCacheError(
            f"The caches of '{model.path}' are inputs already: onnx-cachefix wrote it. "
            "Use it as it is, or give a flag that changes it, such as --target or --quantize."
        )
    if earlier.quantized_to == Quantization.W8A8:
        raise UnfixableError(
            f"'{model.path}' was written with --quantize w8a8, whose rounding of activations would hide a fault in "
            "fixing it again. Start from the original export."
        )
    options = replace(options, target=options.target or earlier.target)
    options = replace(options, quantize=None, block_size=None) if earlier.quantized_to else options
    return replace(options, last_token_logits=options.last_token_logits or earlier.logits == "last")


def undoable_flags(model: Model) -> dict[str, int]:
    """Return the flags of an earlier run that last only if they are given again, with their values."""
    return _flags_in_effect(as_fixed(model)) if marks_fixed_file(model.metadata) else {}


def undone_warnings(earlier: Mapping[str, int], fixed: Bundle) -> list[str]:
    """Return a warning that names each of the `earlier` flags whose effect the new file lacks."""
    kept = set(_flags_in_effect(fixed))
    # A runtime that pads has these in its own way, and quantising stores a tied table once.
    kept |= {"per_row_positions", "split_context"} if fixed.padding else set()
    kept |= {"tie_weights"} if fixed.metadata.quantized_to else set()
    kept |= {"sequence_length"} if fixed.prefill else set()
    undone = [flag(name) + f" {value}" * (value is not True) for name, value in earlier.items() if name not in kept]
    warning = f"this run undoes the source's {', '.join(undone)}: a pinned size or a flag stays only if given again"
    return [warning] if undone else []


def _flags_in_effect(fixed: Bundle) -> dict[str, int]:
    found = {
        **{name: getattr(fixed, name) for name in PINS},
        **({"sequence_length": None, "prefill_length": fixed.prefill_length} if fixed.prefill else {}),
        "opset": fixed.metadata.opset,
        "per_row_positions": fixed.per_row and not fixed.padding,
        "window_caches": any(port.window for port in fixed.ports),
        "split_context": CONTEXT_WORK in fixed.files,
        "tie_weights": any(tied_lookups(fixed.model)),
    }
    return {name: value for name, value in found.items() if value}
