"""Finds the images of a prompt, and puts the model's placeholder in the text for each. No image is opened."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from slime.core.image_tokens import PLACEHOLDER

Prompt = str | list[dict[str, Any]]

_IMAGE_PARTS = ("image", "image_url", "input_image")
_REFUSED_PARTS = {
    "video": "video",
    "video_url": "video",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
}
_MARKS = re.compile(f"<image>|{re.escape(PLACEHOLDER)}")
_REFUSED_MARKS = {"<|video_pad|>": "video", "<|audio_pad|>": "audio"}
_LACKING: Any = object()


class RowImages(NamedTuple):
    items: list[Any]  # as the file gives them or, once the row is taken, decoded
    folder: Path  # of that file


def take_images(prompt: Prompt, column: list[Any] | None = None) -> tuple[Prompt, list[Any]]:
    """Return the prompt with a placeholder for each image, and the images in order. Raise ValueError on a mismatch.

    An image is a content part. With a `column`, each `<image>`, placeholder or empty part takes its next item.
    """
    waiting, images = iter(column or ()), list[Any]()
    if isinstance(prompt, str):
        marked: Prompt = _marked_text(prompt, waiting if column is not None else None, images)
    else:
        marked = [_marked_message(message, waiting if column is not None else None, images) for message in prompt]
    given = len(column or ())
    wanted = given - len(list(waiting)) + sum(image is _LACKING for image in images)
    if wanted != given:
        raise ValueError(f"the count of images, {given}, is not that of <image> placeholders, {wanted}. Give each one.")
    return marked, images


def _marked_message(message: dict[str, Any], waiting: Iterator[Any] | None, images: list[Any]) -> dict[str, Any]:
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": _marked_text(content, waiting, images)}
    if isinstance(content, list):
        return message | {"content": [_marked_part(part, waiting, images) for part in content]}
    return message if content is None else message | {"content": _marked_part(content, waiting, images)}


def _marked_part(part: Any, waiting: Iterator[Any] | None, images: list[Any]) -> Any:
    if isinstance(part, str):
        return _marked_text(part, waiting, images)
    if not isinstance(part, dict):
        return part
    fields = {key: value for key, value in part.items() if value is not None}  # Parquet gives each part all fields
    kind = fields.pop("type", None) or next((key for key in (*_IMAGE_PARTS, *_REFUSED_PARTS) if key in fields), "text")
    if not isinstance(kind, str):
        return part
    if kind in _REFUSED_PARTS:
        raise _refused(_REFUSED_PARTS[kind])
    if kind in _IMAGE_PARTS:
        has_image = any(value for key, value in fields.items() if key not in ("index", "detail"))
        images.append(fields if has_image else next(waiting or iter(()), _LACKING))
        return {"type": "text", "text": PLACEHOLDER}
    return part | {"text": _marked_text(text, waiting, images)} if isinstance(text := part.get("text"), str) else part


def _marked_text(text: str, waiting: Iterator[Any] | None, images: list[Any]) -> str:
    for mark, kind in _REFUSED_MARKS.items():
        if mark in text:
            raise _refused(kind)
    if waiting is None:  # `<image>` is then plain text
        images += [_LACKING] * text.count(PLACEHOLDER)
        return text
    text, count = _MARKS.subn(PLACEHOLDER, text)
    images += [next(waiting, _LACKING) for _ in range(count)]
    return text


def _refused(kind: str) -> ValueError:
    return ValueError(f"the prompt has {kind}, and slime trains only on text and images. Remove it.")
