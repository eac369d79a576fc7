"""What a model's configuration and tokenizer files say, read as transformers reads them."""

import io
import json
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx_cachefix.errors import UsageError

GENAI_CONFIG = "genai_config.json"
# What transformers calls each setting of that file: those of its `model`, and those of the `decoder` in there.
TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
IMAGE_TOKEN_SETTINGS = ("image_token_id", "video_token_id", "vision_start_token_id")
GENAI_SETTINGS = {
    "type": "model_type",
    "context_length": "max_position_embeddings",
    "head_size": "head_dim",
    **{name: name for name in ("vocab_size", "hidden_size", "num_hidden_layers", "layer_types", *TOKEN_SETTINGS)},
    **{name: name for name in ("num_attention_heads", "num_key_value_heads", *IMAGE_TOKEN_SETTINGS)},
}
# Shares of a model's vocabulary: what padding or added tokens may come to, and how far two models' paddings differ.
SPARE_TOKENS, OTHER_PADDING = 0.05, 0.01
# Padding ends at a multiple of this. A fine-tuned model may have as many rows more for tokens of its own.
PADDING_STEP = 8
# What stands for the numbers that JSON lacks.
STRICT_NUMBERS = {"Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max, "NaN": None}
# The settings that choose a token, each with its type.
SAMPLING = {
    "do_sample": bool,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "no_repeat_ngram_size": int,
}
LENGTH_SETTINGS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "n_ctx",
    "max_target_positions",
    "block_size",
)
# These stretch the positions by a factor that the stated length may leave out. Llama 3's and LongRoPE's include
# theirs, and an export cannot follow dynamic scaling past the stated length.
STRETCHING = ("linear", "yarn")


def as_text(content: bytes, name: str) -> str:
    """Return the text without a byte-order mark, and with `\\n` at the end of each line."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8. Save it again as UTF-8.") from None


@dataclass(frozen=True)
class Configuration:
    """A missing file counts as empty, and a null as a setting that is not there."""

    files: Mapping[str, bytes]

    def text(self, name: str) -> str:
        return as_text(self.files[name], name)

    def parse(self, name: str) -> dict[str, Any]:
        where = ""
        try:
            parsed = json.loads(self.files.get(name, b"{}"))
        except json.JSONDecodeError as error:
            parsed, where = None, f": its syntax breaks at line {error.lineno}, column {error.colno}"
        except (ValueError, RecursionError):
            parsed = None
        if not isinstance(parsed, dict):
            raise UsageError(f"{name} is not a JSON object{where}. Mend it, or copy it from the model again.")
        return parsed

    @cached_property
    def model(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal configuration keeps in a section of their own."""
        settings = self.parse("config.json")
        sections = settings, *(_section(settings, name) for name in ("llm_config", "language_config", "text_config"))
        return {name: value for section in sections for name, value in section.items() if value is not None}

    @property
    def family(self) -> str:
        """The whole model's type."""
        return str(self.parse("config.json").get("model_type"))

    @property
    def image_token(self) -> int | None:
        """The id of the tokens that stand for an image's features."""
        return stated[1] if (stated := self.size(("image_token_index", "image_token_id"))) else None

    def section(self, file: str, name: str) -> dict[str, Any]:
        return _section(self.parse(file), name)

    def genai_section(self, name: str) -> dict[str, Any]:
        return _section(self.section(GENAI_CONFIG, "model"), name)

    def without_genai(self) -> "Configuration":
        """Return transformers' files alone. Where config.json is missing, genai_config.json gives their content."""
        files = {name: content for name, content in self.files.items() if name != GENAI_CONFIG}
        if "config.json" in files or GENAI_CONFIG not in self.files:
            return Configuration(files)
        model, search = (_section(self.parse(GENAI_CONFIG), name) for name in ("model", "search"))
        stated = model | self.genai_section("decoder")
        settings = {GENAI_SETTINGS[name]: value for name, value in stated.items() if name in GENAI_SETTINGS}
        settings |= {"is_encoder_decoder": True} if "encoder" in model else {}
        settings |= {"vision_config": self.genai_section("vision")} if "vision" in model else {}
        generation = {name: value for name, value in (model | search).items() if name in (*TOKEN_SETTINGS, *SAMPLING)}
        return Configuration({"generation_config.json": dump(generation), **files, "config.json": dump(settings)})

    def size(self, names: Sequence[str]) -> tuple[str, int] | None:
        """Return the first of `names` that has one value for the whole model, and that value."""
        for name in names:
            if name in self.model and not isinstance(self.model[name], list):
                return name, _whole_number(self.model[name], name, "config.json")
        return None

    @property
    def trained_length(self) -> int | None:
        """How many positions the model was made for, if its configuration says."""
        if (stated := self.size(LENGTH_SETTINGS)) is None or stated[1] < 1:
            return None
        length, scaling = stated[1], self.model.get("rope_parameters") or self.model.get("rope_scaling")
        if isinstance(scaling, dict) and scaling.get("rope_type", scaling.get("type")) in STRETCHING:
            original, factor = scaling.get("original_max_position_embeddings") or length, scaling.get("factor")
            if isinstance(original, int) and isinstance(factor, int | float) and 1 < factor < 2**31:
                return max(length, int(original * factor))
        return length

    def token_ids(self, name: str) -> list[int]:
        """Return the ids under `name`, such as `eos_token_id`, from the first place that has any."""
        for file in ("generation_config.json", "config.json"):
            settings = self.parse(file)
            for stated in (settings.get(name), _section(settings, "text_config").get(name)):
                listed = stated if isinstance(stated, list) else [stated]
                numbers = [_whole_number(each, name, file) for each in listed if each not in (None, "")]
                if ids := [number for number in numbers if number >= 0]:  # some models write -1 for none
                    return ids
        return []

    @cached_property
    def end_tokens(self) -> list[int]:
        """The ids that end an answer: the configuration's, and the tokenizer's own, with which a chat's turn ends."""
        text, tokenizer = self.special_tokens.get("eos_token"), self.parse("tokenizer.json")
        words, added = _vocabulary(tokenizer)
        named = [number for number, word in (*added.items(), *words.items()) if text and word == text]
        return list(dict.fromkeys((*self.token_ids("eos_token_id"), *named[:1])))

    @cached_property
    def sampling(self) -> dict[str, Any]:
        """The checkpoint's own settings of `SAMPLING`. An old one has them in config.json."""
        file = "generation_config.json" if "generation_config.json" in self.files else "config.json"
        stated = {name: value for name, value in self.parse(file).items() if name in SAMPLING and value is not None}
        for name, value in stated.items():
            is_switch = SAMPLING[name] is bool
            if not isinstance(value, int | float) or isinstance(value, bool) != is_switch or not math.isfinite(value):
                wanted = "true or false" if is_switch else "a number"
                raise UsageError(f"{file} says {name} is {json.dumps(value)}. Write {wanted} there, without quotes.")
        return {name: SAMPLING[name](value) for name, value in stated.items()}

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The text of each named token, such as `bos_token`."""
        settings = self.parse("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # a tokenizer saved with that key has no need of the older file
            settings |= self.parse("special_tokens_map.json")
        named = {name: token for name, token in settings.items() if name.endswith("_token")}
        named |= _section(settings, "extra_special_tokens")
        texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @cached_property
    def chat_template(self) -> str | None:
        """The tokenizer's template, or else the one that a processor saved."""
        if "chat_template.jinja" in self.files and (text := self.text("chat_template.jinja")).strip():
            return text
        for file in ("tokenizer_config.json", "chat_template.json"):
            found = self.parse(file).get("chat_template")
            if isinstance(found, list):
                found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
            if isinstance(found, dict):
                found = found.get("default")
            if found and isinstance(found, str):
                return found
        return None

    def require_tokenizer_for(self, vocabulary: int) -> None:
        """Refuse a tokenizer.json that cannot belong to a model with this many logits. No tokenizer passes."""
        if "tokenizer.json" not in self.files:
            return
        words, added = _vocabulary(self.parse("tokenizer.json"))
        ordinary, size = (max(ids, default=-1) + 1 for ids in (words.keys() - added.keys(), words | added))
        stated, spare = self.model.get("vocab_size"), vocabulary - size
        is_padded = spare <= PADDING_STEP or (vocabulary % PADDING_STEP == 0 and spare <= SPARE_TOKENS * vocabulary)
        if ordinary > vocabulary or -spare > SPARE_TOKENS * vocabulary or not (is_padded or stated == vocabulary):
            sign = f"it has {size} tokens"
        elif spare and isinstance(stated, int) and abs(stated - vocabulary) > OTHER_PADDING * vocabulary + PADDING_STEP:
            sign = f"its config.json says that vocab_size is {stated}"
        else:
            return
        raise UsageError(
            f"The tokenizer is another model's: {sign}, and this model has {vocabulary} logits. "
            "Name the folder or the id of the model that was exported."
        )


def dump(content: Mapping[str, Any]) -> bytes:
    """Return JSON that every parser reads."""
    strict = json.loads(json.dumps(content), parse_constant=STRICT_NUMBERS.__getitem__)
    return (json.dumps(strict, indent=2) + "\n").encode()


def is_strict(text: str) -> bool:
    """Return whether JSON that Python reads has none of the words that only Python takes for numbers."""
    words: list[str] = []
    json.loads(text, parse_constant=words.append)
    return not words


def _vocabulary(tokenizer: Mapping[str, Any]) -> tuple[dict[int, str], dict[int, str]]:
    """Return a tokenizer's own tokens and the added ones, by their ids."""
    words = _section(tokenizer, "model").get("vocab") or {}
    try:
        added = {int(token["id"]): token["content"] for token in tokenizer.get("added_tokens") or ()}
        if isinstance(words, dict):
            return {int(number): word for word, number in words.items()}, added
        return {number: word for number, (word, _) in enumerate(words)}, added
    except (KeyError, TypeError, ValueError, OverflowError):
        raise UsageError("tokenizer.json does not give each token an id. Copy it from the model again.") from None


def _section(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    found = settings.get(name)
    return found if isinstance(found, dict) else {}


def _whole_number(value: object, name: str, file: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 != 0:
        raise UsageError(f"{file} says {name} is {json.dumps(value)}. Write a whole number there, without quotes.")
    return int(value)
