"""The images of an agent: those of its row on the way to it, and those of its requests on the way to the model."""

import asyncio
import hashlib
import weakref
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from PIL import Image

from slime.agent.chat import IMAGES, ApiError, ContextFull
from slime.core.errors import RunError
from slime.core.image_tokens import PLACEHOLDER
from slime.core.sample import Sample
from slime.data.image_files import ImageReader
from slime.data.messages import Messages
from slime.rollout.hooks import describe

if TYPE_CHECKING:
    from slime.rollout.images import RolloutImages

# By the digest of their data URI, for as long as any episode or sample has them.
KnownImages = weakref.WeakValueDictionary[bytes, Image.Image]


class EpisodeImages:
    """The `Images` of one episode."""

    def __init__(self, images: "RolloutImages", known: KnownImages, args: Namespace, context_length: int) -> None:
        self._images, self._known, self._context_length = images, known, context_length
        self._reader = ImageReader(args.image_pixel_limit, args.fetch_image_urls)  # without a folder: it reads no file
        self._own: dict[bytes, Image.Image] = {}  # each request repeats the images of its history

    async def prompt_of(self, sample: Sample) -> Any:
        """Return a row's prompt with each of its images as an `image_url` part. A text becomes a list of parts."""
        if not (images := self._images.of(sample)):
            return sample.prompt
        if (count := str(sample.prompt).count(PLACEHOLDER)) != len(images):
            raise RunError(f"The prompt has {count} placeholders for {len(images)} images. It is {describe(sample)}")
        sources = await self._images.data_uris(sample)
        self._own.update(zip(map(_digest, sources), images, strict=True))
        waiting = iter(sources)
        if isinstance(sample.prompt, str):
            return _with_parts(sample.prompt, waiting)
        return [message | {"content": _with_parts(message.get("content"), waiting)} for message in sample.prompt]

    async def decoded(self, messages: Messages) -> Messages:
        decoded, tokens = [], 0
        for message in messages:
            images = []
            for source in message.get(IMAGES, ()):
                images.append(await self._image(source))
                tokens += len(self._images.attach(Sample(), images[-1]))
                if tokens >= self._context_length:  # now, since a small request can hold many large images
                    raise ContextFull(tokens, self._context_length)
            decoded.append(message | {IMAGES: images} if images else message)
        return decoded

    def expanded(self, ids: list[int], images: list[Any]) -> list[int]:
        try:
            return self._images.expanded(Sample(multimodal_inputs={"images": images}), ids)
        except RunError:
            raise ApiError(
                f"A text has {PLACEHOLDER}, which stands for an image, or the chat template has left one out. "
                "Remove it, or send the image as a content part.",
                param="messages",
            ) from None

    async def _image(self, source: str) -> Image.Image:
        if (key := _digest(source)) in self._own:
            return self._own[key]
        if (image := self._known.get(key)) is None:
            try:
                image = await asyncio.to_thread(lambda: self._images.fitted(self._reader.read(source)))
            except ValueError as error:
                raise ApiError(f"The image {error}", param="messages") from None
            if source.startswith("data:"):  # a URL may show another episode something else
                image = self._known.setdefault(key, image)
        return self._own.setdefault(key, image)


def _digest(source: str) -> bytes:
    return hashlib.sha256(source.encode()).digest()


def _with_parts(content: Any, sources: Iterator[str]) -> Any:
    if PLACEHOLDER not in str(content):
        return content
    parts: list[Any] = []
    for part in content if isinstance(content, list) else [content]:
        for position, text in enumerate((part if isinstance(part, str) else part["text"]).split(PLACEHOLDER)):
            if position:
                parts.append({"type": "image_url", "image_url": {"url": next(sources)}})
            if text:
                parts.append({"type": "text", "text": text})
    return parts
