"""Measures many prompts without rendering and tokenizing each one, which would take minutes for a million.

Both shortcuts are exact, and each first tests that it holds for the model's template or tokenizer. They only measure:
the text and the ids that reach the model always come from the template and the tokenizer themselves.
"""

import functools
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from slime.core.errors import UsageError
from slime.data.chat_template import Tools
from slime.data.messages import END_THINK, THINK, Messages
from slime.data.tokenizer import encode_prompts

_AWKWARD_TEXT = 'So it\'s 12345 "A" <b> & \\ {c},  d.\n\n e\t f :\r\n   g ( é 中文 。 \u0301h of the\u00a0 i  ...  End'
_WORD_START, _WIDE_GAP = re.compile(r" (?<=\S )"), re.compile(r" (?<!\S )")
_MARKER = re.compile(r"Zq9text\d+Z")
_WORDS_KEPT = 200_000
_TEXTS_TO_COMPARE = 1024
_ROWS_BEFORE_A_FRAME = 256  # making a frame costs about as much as rendering that many rows
_SHAPES_KEPT = 1024


class _WordLengths(dict[str, int]):
    """The tokens of each word after `prefix`. A new word counts 0 until `add_missing` tokenizes all such at once."""

    def __init__(self, tokenizer: Any, prefix: str) -> None:
        self._tokenizer, self._prefix = tokenizer, prefix
        self.text = 0  # the index of the text that is being counted
        self._missing: list[tuple[int, str]] = []

    def __missing__(self, word: str) -> int:
        self._missing.append((self.text, word))
        return 0

    def add_missing(self, lengths: list[int]) -> None:
        if len(self) > _WORDS_KEPT:
            self.clear()
        new = list({word for _, word in self._missing})
        words = [self._prefix + word for word in new]
        encoded = self._tokenizer.backend_tokenizer.encode_batch_fast(words, add_special_tokens=False)
        self.update(zip(new, map(len, encoded), strict=True))
        for index, word in self._missing:
            lengths[index] += self[word]
        self._missing.clear()


class TokenCounter:
    """Counts tokens word by word, and tokenizes each distinct word once.

    Almost no tokenizer has a token that reaches from one word into the next. One that does, on a probe or on the
    first texts, gets all texts whole.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._first_words, self._words = _WordLengths(tokenizer, ""), _WordLengths(tokenizer, " ")
        self._compared = 0
        self._adds_up = hasattr(tokenizer, "backend_tokenizer")  # one in Python has none

    def lengths(self, texts: Sequence[str]) -> list[int]:
        if self._compared >= _TEXTS_TO_COMPARE and self._adds_up and self._passes_probe:
            return self._by_words(texts)
        lengths = self._whole(texts)
        if self._compared < _TEXTS_TO_COMPARE:
            self._adds_up = self._adds_up and self._by_words(texts) == lengths
            self._compared += len(texts)
        return lengths

    def is_within(self, text: str, size: int, tokens: int) -> bool:
        """Return whether a text of `size` bytes is sure to have no more than that many tokens."""
        return size <= tokens and self._is_byte_level and unicodedata.is_normalized("NFC", text)

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        """Whether each token stands for at least one byte of a text that is in NFC."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return False
        backend = self._tokenizer.backend_tokenizer
        normalizer, splitter = _settings_of(backend.normalizer), _settings_of(backend.pre_tokenizer)
        changes = {step.get("type") for step in normalizer.get("normalizers", [normalizer])} - {None, "NFC"}
        last = splitter.get("pretokenizers", [splitter])[-1]
        return not changes and last.get("type") == "ByteLevel" and not last["add_prefix_space"]

    @functools.cached_property
    def _passes_probe(self) -> bool:
        added = [token.content for token in self._tokenizer.added_tokens_decoder.values()]
        probes = [_AWKWARD_TEXT, *(f"a {token} b{token}  {token}\n c " for token in added)]
        return self._by_words(probes) == self._whole(probes)

    def _whole(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, encode_prompts(self._tokenizer, list(texts)))) if texts else []

    def _by_words(self, texts: Sequence[str]) -> list[int]:
        """Count the words that all texts begin with, such as a system prompt, once, and then the others."""
        common = os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)
        cut = max((space.start() for space in _WORD_START.finditer(common)), default=0)
        lengths = [0] * (len(texts) + 1)
        first_words, words = self._first_words, self._words
        for index, text in enumerate([common[:cut], *(text[cut:] for text in texts)]):
            # White space may share a token with the space after it.
            is_plain = not _WIDE_GAP.search(text, 1)
            first, *rest = text.split(" ") if is_plain else _WORD_START.split(text)
            first_words.text = words.text = index
            lengths[index] = first_words[first] + sum(map(words.__getitem__, rest))
        first_words.add_missing(lengths)
        words.add_missing(lengths)
        return [lengths[0] + length for length in lengths[1:]]


def _settings_of(step: Any) -> dict[str, Any]:
    return json.loads(step.__getstate__()) if step else {}


@dataclass(frozen=True)
class _Frame:
    pattern: str  # the template's output, with %s for each text
    triggers: list[str]  # what the template looks for in a text, such as `</think>`


class FramedTemplate:
    """Renders plain conversations by putting their texts into a frame, which all rows of one shape share.

    A shape is the roles, the tools, and the white space around each text, which a template may trim. A rare shape,
    and a text that holds something the template reacts to, go through the template.
    """

    def __init__(self, render: Callable[[Messages, Tools], str], source: str) -> None:
        self._render, self._source = render, source
        self._seen: Counter[tuple[str, ...]] = Counter()
        self._frames: dict[tuple[str, ...], _Frame | None] = {}

    def text(self, messages: Messages, tools: Tools) -> str:
        parts, texts = [repr(tools)], []
        for message in messages:
            content = message.get("content")
            if len(message) != 2 or not isinstance(content, str) or not (text := content.strip()):
                return self._render(messages, tools)
            start = content.find(text[0])
            parts += message["role"], content[:start], content[start + len(text) :]
            texts.append(text)
        shape = tuple(parts)
        if shape not in self._frames and (shape in self._seen or len(self._seen) < _SHAPES_KEPT):
            self._seen[shape] += 1
            if self._seen[shape] == _ROWS_BEFORE_A_FRAME:
                self._frames[shape] = self._frame(messages, tools)
        frame = self._frames.get(shape)
        if frame and not any(map("\0".join(texts).__contains__, frame.triggers)):
            return frame.pattern % tuple(texts)
        return self._render(messages, tools)

    def _frame(self, messages: Messages, tools: Tools) -> _Frame | None:
        """Render the conversation with markers for its texts, and try each string of the template in their place."""

        def rendered(texts: list[str]) -> str:
            changed = [
                message | {"content": message["content"].replace(message["content"].strip(), text, 1)}
                for message, text in zip(messages, texts, strict=True)
            ]
            try:
                return self._render(changed, tools)
            except UsageError:
                return ""

        def holds(text: str) -> bool:
            return rendered([text] * len(messages)) == pattern % ((text,) * len(messages))

        markers = [f"Zq9text{index}Z" for index in range(len(messages))]
        marked = rendered(markers)
        if _MARKER.findall(marked) != markers:
            return None
        pattern = _MARKER.sub("%s", marked.replace("%", "%%"))
        if not (holds(_AWKWARD_TEXT) and holds(_AWKWARD_TEXT * 1000) and holds("1")):
            return None
        triggers = [string.strip() or string for string in self._strings if not all(map(holds, _texts_with(string)))]
        return _Frame(pattern, triggers)

    @functools.cached_property
    def _strings(self) -> set[str]:
        tokens = jinja2.Environment().lexer.tokenize(self._source)
        return {token.value for token in tokens if token.type == "string" and token.value} | {THINK, END_THINK}


def _texts_with(string: str) -> Iterator[str]:
    yield f"a{string}b"
    if word := string.strip():
        yield from (word, f"{word} b", f"a {word}", f"{word}a</{word[1:]}")  # the last is a pair of tags
