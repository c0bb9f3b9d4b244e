"""The images of requests. Equal ones are decoded once, and are one object for as long as a request holds them."""

import hashlib
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

from slime.config.sections import DataConfig
from slime.core.image_tokens import ImageTokens
from slime.data.image_batches import Image
from slime.data.image_files import ImageReader
from slime.data.image_processor import ImageProcessor
from slime.engines.embedded.messages import Refusal


class RequestImages:
    def __init__(self, folder: Path, tokens: ImageTokens, most_tokens: int) -> None:
        self.tokens, self._most_tokens = tokens, most_tokens
        self._processor = ImageProcessor(folder)
        self._reader = ImageReader(DataConfig().image_pixel_limit)  # a request may name no file and no URL
        self._known = weakref.WeakValueDictionary[bytes, Image]()
        self._lock = threading.Lock()

    def read(self, image_data: Sequence[str]) -> tuple[Image, ...]:
        images: list[Image] = []
        with self._lock:
            for text in image_data:
                if text.lower().startswith(("http://", "https://")):
                    raise Refusal("The embedded engine fetches no URL. Send the image in image_data, as base64.")
                if (image := self._known.get(key := hashlib.sha256(text.encode()).digest())) is None:
                    image = self._known[key] = self._decode(text, self._most_tokens - sum(i.tokens for i in images))
                images.append(image)
        return tuple(images)

    def _decode(self, text: str, most_tokens: int) -> Image:
        try:
            fitted = self._processor.fit(self._reader.read(text))
        except ValueError as error:
            raise Refusal(f"The image {error}") from None
        grid = self._processor.grid(fitted.size)
        if self.tokens.count(grid) > most_tokens:
            raise Refusal(f"The images take more than the {self._most_tokens} tokens that a prompt may have.")
        return Image(self._processor.pixel_values(fitted), grid, self.tokens.count(grid))
