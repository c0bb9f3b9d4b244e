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
from slime.core.image_tokens import IMAGE_TOKENS

_PAD, _START, _END = _SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_VISION_TOKENS = (*IMAGE_TOKENS, "<|video_pad|>")
_VISION_KEYS = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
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
    """Return the BOS and EOS entries for `config.json`."""
    least = 256 + len(_SPECIAL_TOKENS)
    if vocab_size < least:
        raise UsageError(f"A vocabulary of {vocab_size} cannot hold every byte. Make it at least {least}.")
    ids = dict(zip(_SPECIAL_TOKENS, itertools.count(vocab_size - len(_SPECIAL_TOKENS))))
    return {"bos_token_id": ids[_PAD], "eos_token_id": ids[_END]}


def vision_token_ids(vocab_size: int) -> dict[str, int]:
    """Return the entries for the `config.json` of a model with a vision tower."""
    first = vocab_size - len(_SPECIAL_TOKENS) - len(_VISION_TOKENS)
    if first < 256:
        raise UsageError(
            f"A vocabulary of {vocab_size} has no room for images. Make it at least {vocab_size + 256 - first}."
        )
    return dict(zip(_VISION_KEYS, itertools.count(first)))


def write_tokenizer(folder: Path, vocab_size: int, max_length: int, has_vision: bool = False) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    alphabet = _byte_alphabet()
    special_tokens = [*_VISION_TOKENS, *_SPECIAL_TOKENS] if has_vision else list(_SPECIAL_TOKENS)
    word_count = vocab_size - len(special_tokens) - len(alphabet)
    words = list(itertools.islice(_words(space=alphabet[ord(" ")]), word_count))
    vocab = {token: index for index, token in enumerate(alphabet + words)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, trim_offsets=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END,
        "pad_token": _PAD,
        "model_max_length": max_length,
        "clean_up_tokenization_spaces": False,
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def _byte_alphabet() -> list[str]:
    """Return the character that spells each byte: itself if it is visible, else the next from U+0100.

    `ByteLevel.alphabet()` has the same characters in no order, and here a byte's id is its value.
    """
    stand_ins = map(chr, itertools.count(256))
    return [char if char.isprintable() and char != " " else next(stand_ins) for char in map(chr, range(256))]


def _words(space: str) -> Iterator[str]:
    """Yield all words, shortest first, so that each is an earlier token and one more letter."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield space + "".join(letters)
