"""What the flags mean when the source is a file that this tool wrote."""

from dataclasses import fields, replace

from onnx_cachefix.errors import NoCacheError, UnfixableError
from onnx_cachefix.files.read import Model
from onnx_cachefix.interface.fixed import encoder_path
from onnx_cachefix.interface.metadata import Metadata, marks_fixed_file
from onnx_cachefix.options import Options, VerifyOptions

# These say how to check the result or to read the source, and ask for no change.
NEUTRAL = {"verify", "strict", "target", *(each.name for each in fields(VerifyOptions))} - {"encoder"}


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
    options = replace(options, target=options.target or earlier.target)
    if earlier.encoder_digest and options.encoder is None:
        options = replace(options, encoder=encoder_path(model.path, earlier))
    options = replace(options, quantize=None, block_size=None) if earlier.quantized_to else options
    return replace(options, last_token_logits=options.last_token_logits or earlier.logits == "last")
