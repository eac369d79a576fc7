"""A model's configuration and tokenizer files, in the one form that each runtime reads."""

from onnx_cachefix.files.configuration import Configuration, dump, is_strict

TEMPLATE, PROCESSOR, EXTRACTOR = "chat_template.jinja", "processor_config.json", "preprocessor_config.json"


def copies_of(config: Configuration) -> dict[str, bytes]:
    """Return the files as plain UTF-8 and strict JSON, with the chat template and the feature extractor in sight."""
    copies = dict(config.files)
    for name in config.files:
        if name.endswith(".json"):
            settings, text = config.parse(name), config.text(name)
            copies[name] = text.encode() if is_strict(text) else dump(settings)
    # A runtime would prefer an empty file to the template in tokenizer_config.json.
    if (copies.pop(TEMPLATE, None) is not None or "chat_template.json" in copies) and config.chat_template is not None:
        copies[TEMPLATE] = config.chat_template.encode()
    # transformers 5 keeps it inside the processor's file, where older readers do not look.
    if isinstance(extractor := config.parse(PROCESSOR).get("feature_extractor"), dict) and EXTRACTOR not in copies:
        copies[EXTRACTOR] = dump(extractor)
    return copies
