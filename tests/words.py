"""A tokenizer whose tokens can be read off a text, and a way to an answer's end."""

import json

SPECIAL = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]


def added_token(number, text, **traits):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"id": number, "content": text, **plain, **traits}


def word_tokenizer(folder, size=96, *, tags=(), template="", config=None):
    """In the style of Llama 2's: the word w7 is token 7, and its space is part of it. The tags come after the words."""
    words = [*SPECIAL, *(f"▁w{n}" for n in range(len(SPECIAL), size))]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    definition = {
        "version": "1.0",
        "added_tokens": [added_token(*each) for each in (*enumerate(SPECIAL), *enumerate(tags, size))],
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "model": {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(words)}, "unk_token": "<unk>"},
    }
    files = {"tokenizer": definition, "tokenizer_config": {"chat_template": template}, "config": config or {}}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def finished(answer):
    """Read an answer to its end, and return it."""
    list(answer)
    return answer
