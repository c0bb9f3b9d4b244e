"""Scales images and cuts them into patches, with the model's own image processor."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from slime.config.sections import DataConfig
from slime.core import heartbeat
from slime.core.errors import UsageError
from slime.core.image_tokens import Grid
from slime.data.image_files import ImageReader
from slime.data.prompt_rows import PromptRow

if TYPE_CHECKING:
    import torch

Size = tuple[int, int]  # width and height
_READERS = 8


class ImageProcessor:
    """Transformers' processor for Qwen's images, in its form that needs Pillow and no torchvision.

    An image is scaled once, by `fit`. The engines and the trainer then get the same pixels, which none scales again.
    """

    def __init__(self, folder: Path, max_pixels: int | None = None) -> None:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

        try:
            self._processor = processor = Qwen2VLImageProcessorPil.from_pretrained(folder, local_files_only=True)
        except (OSError, ValueError):
            raise UsageError(f"{folder} has no usable preprocessor_config.json. Download the model again.") from None
        self.patch_size, self.merge_size = processor.patch_size, processor.merge_size
        least, most = processor.size["shortest_edge"], processor.size["longest_edge"]  # areas, despite the names
        self._scaled = functools.partial(
            smart_resize, factor=self.patch_size * self.merge_size, min_pixels=least, max_pixels=most
        )
        self._max_pixels = max_pixels or most
        if not least <= self._max_pixels <= most:
            raise UsageError(
                f"--image-max-pixels {max_pixels} is outside the {least} to {most} pixels that the model's processor "
                "scales an image to. Choose a number between them."
            )

    def fitted_size(self, size: Size) -> Size:
        """Return the size at which the model reads an image. Raise ValueError if it has none."""
        if max(size) > 200 * min(size):
            raise ValueError(f"is {size[0]} x {size[1]}, and no side may be over 200 times the other. Crop it.")
        # Rounding may leave an area outside the processor's range, and an engine would then scale it again.
        fitted = self._scaled(*self._scaled(*size, max_pixels=self._max_pixels))
        if self._scaled(*fitted) != fitted:
            raise ValueError(
                f"is {size[0]} x {size[1]}, which the model's processor cannot scale to its range. Crop it."
            )
        return fitted

    def grid(self, fitted_size: Size) -> Grid:
        return fitted_size[1] // self.patch_size, fitted_size[0] // self.patch_size

    def fit(self, image: Image.Image) -> Image.Image:
        """Return an RGB image at its `fitted_size`."""
        size = self.fitted_size(image.size)
        return mark_fitted(image if size == image.size else image.resize(size, self._processor.resample))

    def pixel_values(self, fitted: Image.Image) -> "torch.Tensor":
        return self._processor(images=[fitted], do_resize=False, return_tensors="pt")["pixel_values"]


class PromptImages:
    """Measures the images of prompt rows from their headers, and decodes them when a row is taken."""

    def __init__(self, data: DataConfig, folder: Path) -> None:
        self._data, self._processor = data, ImageProcessor(folder, data.image_max_pixels)

    def added_tokens(self, rows: list[PromptRow]) -> list[int]:
        """Return how many tokens each row has beyond its text, in which a placeholder has one for its image."""
        with ThreadPoolExecutor(_READERS) as pool:  # a file or a URL may be far away
            return [sum(counts) for counts in pool.map(lambda row: self._each(row, self._added_tokens), rows)]

    def decoded(self, row: PromptRow) -> PromptRow:
        if not row.images:
            return row
        images = self._each(row, lambda reader, item: self._processor.fit(reader.read(item)))
        return replace(row, images=row.images._replace(items=images))

    def _added_tokens(self, reader: ImageReader, item: Any) -> int:
        rows, columns = self._processor.grid(self._processor.fitted_size(reader.size(item)))
        return rows * columns // self._processor.merge_size**2 - 1

    def _each(self, row: PromptRow, work: Callable[[ImageReader, Any], Any]) -> list[Any]:
        if not row.images:
            return []
        reader, results = ImageReader(self._data.image_pixel_limit, self._data.fetch_image_urls, row.images.folder), []
        for number, item in enumerate(row.images.items, 1):
            try:
                results.append(work(reader, item))
            except ValueError as error:
                raise UsageError(f"{row.place}, image {number}: the image {error}") from None
            heartbeat.beat()
        return results


def mark_fitted(image: Image.Image) -> Image.Image:
    """Note on an image that it has its final size. A copy of it lacks the note."""
    vars(image)["is_fitted"] = True
    return image


def is_fitted(image: Image.Image) -> bool:
    return "is_fitted" in vars(image)


def build_processor_kwargs(multimodal_inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the arguments with which a plugin calls the model's whole processor: ids as lists, images as tensors."""
    inputs = {name: value for name, value in (multimodal_inputs or {}).items() if value is not None}
    return inputs | {"text_kwargs": {"return_tensors": None}, "images_kwargs": {"return_tensors": "pt"}}
