"""A byte-level BPE tokenizer of any size, with a ChatML template, made without training or a download.

The vocabulary is the 256 bytes, then the words " a", " b" ... " aa", " ab" ..., then the special tokens. No id is
padding, so whatever a random model samples shows in its text.
"""

import itertools
import json
import string
from collections.abc import Iterator
from pathlib import Path

from slime.core.errors import UsageError

_PAD, _START, _END = _SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_CHAT_TEMPLATE = (
    "{% if tools %}{{ '<|im_start|>system\\nTools: ' ~ (tools | tojson) ~ '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' ~ message.role ~ '\\n' ~ message.content ~ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
    "{% endif %}"
)


def special_token_ids(vocab_size: int) -> dict[str, int]:
    """The entries for `config.json`."""
    least = 256 + len(_SPECIAL_TOKENS)
    if vocab_size < least:
        raise UsageError(f"A vocabulary of {vocab_size} cannot hold every byte. Make it at least {least}.")
    ids = dict(zip(_SPECIAL_TOKENS, itertools.count(vocab_size - len(_SPECIAL_TOKENS))))
    return {"bos_token_id": ids[_PAD], "eos_token_id": ids[_END]}


def write_tokenizer(folder: Path, vocab_size: int, max_length: int) -> None:
    alphabet = _byte_alphabet()
    plain_count = vocab_size - len(_SPECIAL_TOKENS)
    words = list(itertools.islice(_words(space=alphabet[ord(" ")]), plain_count - len(alphabet)))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "special": True, **switches}
            for index, token in enumerate(_SPECIAL_TOKENS, plain_count)
        ],
        "pre_tokenizer": byte_level,
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(alphabet + words)},
            "merges": [[word[:-1], word[-1]] for word in words],
        },
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END,
        "pad_token": _PAD,
        "model_max_length": max_length,
        "clean_up_tokenization_spaces": False,
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def _byte_alphabet() -> list[str]:
    """Byte-level BPE spells each byte as a visible character: itself if it is one, else the next from U+0100."""
    stand_ins = map(chr, itertools.count(256))
    return [char if char.isprintable() and char != " " else next(stand_ins) for char in map(chr, range(256))]


def _words(space: str) -> Iterator[str]:
    """Shortest first, so that each is an earlier token and one more letter."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield space + "".join(letters)
