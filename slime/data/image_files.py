"""Reads an image from wherever a prompt says that it is, and writes one as text."""

import base64
import binascii
import contextlib
import io
import os
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from PIL import Image, ImageOps, UnidentifiedImageError

# Not all that Pillow knows: for some it runs another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_SOURCE_KEYS = ("bytes", "image", "image_url", "source", "data", "url", "path")
_FETCH_SECONDS = 30
_LARGEST_DOWNLOAD = 256 << 20
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class ImageReader:
    """Opens images. Its methods raise ValueError, with the end of a sentence that begins "The image"."""

    pixel_limit: int
    may_fetch: bool = False
    folder: Path | None = None  # in which a relative path is tried before the current one. Without it, no file is read

    def size(self, source: Any) -> tuple[int, int]:
        """Return the width and height from the header alone, as they are before any EXIF rotation."""
        with self._opened(source) as image:
            return image.size

    def read(self, source: Any) -> Image.Image:
        """Decode an image upright and in RGB, as transformers' `load_image` does."""
        with self._opened(source) as image:
            upright: Any = ImageOps.exif_transpose(image)
            return upright if upright.mode == "RGB" else upright.convert("RGB")

    @contextlib.contextmanager
    def _opened(self, source: Any) -> Iterator[Image.Image]:
        source = _unwrapped(source)
        name = f"of {len(source)} bytes" if isinstance(source, bytes) else _shortened(source)
        with contextlib.ExitStack() as stack:
            file = None if isinstance(source, Image.Image) else self._file(source, name)
            try:
                image = source if file is None else stack.enter_context(Image.open(file, formats=_FORMATS))
                if image.width * image.height > self.pixel_limit:
                    raise Image.DecompressionBombError
                yield image
            except Image.DecompressionBombError:
                raise ValueError(
                    f"{name} has more than the {self.pixel_limit:,} pixels of --image-pixel-limit. Scale it down."
                ) from None
            except UnidentifiedImageError:
                raise ValueError(f"{name} is damaged, or none of {', '.join(_FORMATS)}. Replace it.") from None
            except Exception as error:  # what a damaged file raises depends on where it is damaged
                raise ValueError(f"{name} cannot be read: {error}. Replace it.") from None

    def _file(self, source: Any, name: str) -> Path | io.BytesIO:
        if isinstance(source, bytes):
            return io.BytesIO(source)
        if not isinstance(source, str | Path) or not (text := str(source).strip()):
            raise ValueError(f"{name} is no path, URL, base64 text or bytes. Make it one of those.")
        if text.lower().startswith(("http://", "https://")):
            return io.BytesIO(self._fetch(text, name))
        if self.folder and len(text) < _LONGEST_PATH and not text.startswith("data:"):
            path = os.path.expanduser(unquote(urlsplit(text).path) if text.startswith("file://") else text)
            for candidate in self.folder / path, Path(path):
                if os.path.isfile(candidate):  # Path.is_file raises for a long name, such as base64
                    return candidate
        try:
            encoded = "".join(text.partition(",")[2].split() if text.startswith("data:") else text.split())
            data = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        except (binascii.Error, ValueError):
            data = b""
        # A short path without a dot is base64 too, but no image is so small.
        if len(data) >= 32 or (data and text.startswith("data:")):
            return io.BytesIO(data)
        if self.folder and not text.startswith("data:"):
            raise ValueError(f"{name} is no file, in {self.folder} or the current folder. Correct the path.")
        raise ValueError(f"{name} is not base64. Send the image itself, as in data:image/png;base64,...")

    def _fetch(self, url: str, name: str) -> bytes:
        if not self.may_fetch:
            raise ValueError(f"{name} is a URL. Download it, or allow that with --fetch-image-urls.")
        data = bytearray()
        try:
            with requests.get(url, timeout=_FETCH_SECONDS, stream=True) as reply:
                if not reply.ok:
                    raise ValueError(f"{name} cannot be fetched: the server answers {reply.status_code}. Correct it.")
                for chunk in reply.iter_content(1 << 20):
                    data += chunk
                    if len(data) > _LARGEST_DOWNLOAD:
                        raise ValueError(f"{name} has more than {_LARGEST_DOWNLOAD >> 20} MiB. Scale it down.")
        except requests.RequestException as error:
            raise ValueError(f"{name} cannot be fetched ({type(error).__name__}). Correct it.") from None
        return bytes(data)


def encode_image_for_rollout_engine(image: Image.Image) -> str:
    """Return an image as an item of /generate's `image_data`: a PNG in a data URI."""
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    rgb.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _unwrapped(source: Any) -> Any:
    """Return what a content part of OpenAI, Anthropic or Qwen holds, or a cell of a Hugging Face data set."""
    while isinstance(source, dict) and (key := next((key for key in _SOURCE_KEYS if source.get(key)), None)):
        source = source[key]
    return source


def _shortened(source: Any) -> str:
    if not isinstance(source, str | Path):
        return reprlib.repr(source)
    text = str(source)
    if text.lower().startswith("http"):  # a URL's user and query may be secrets
        text = text.partition("://")[0] + "://" + text.partition("://")[2].partition("?")[0].rpartition("@")[2]
    return repr(text if len(text) <= 200 else f"{text[:40]}...")
