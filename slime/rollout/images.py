"""Turns a sample's images into tokens, an engine's `image_data` and the trainer's pixels, once for all who share them.

A sample's images are the list `multimodal_inputs["images"]`, in the order of their placeholders. The samples of a group
hold the same objects, and what is computed from an image stays on it. So an image must not be changed in place.
"""

import asyncio
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from slime.config.sections import DataConfig
from slime.core.errors import RunError, UsageError
from slime.core.image_tokens import IMAGE_TOKENS, Grid
from slime.core.sample import Sample
from slime.data.image_files import ImageReader, encode_image_for_rollout_engine
from slime.data.image_processor import ImageProcessor, is_fitted, mark_fitted
from slime.models import load_spec

_WORKERS = ThreadPoolExecutor(4, thread_name_prefix="images")
_STORED = "slime_png"


class DerivedInputs(dict[str, Any]):
    """A `multimodal_train_inputs` that follows from the sample's images, so that no file needs to hold it."""


class RolloutImages:
    def __init__(self, folder: Path, tokenizer: Any, data: DataConfig, bf16: bool) -> None:
        tower = load_spec(folder).vision
        assert tower
        self.tokens, self._dtype = tower.tokens, torch.bfloat16 if bf16 else torch.float32
        self._processor = processor = ImageProcessor(folder, data.image_max_pixels)
        self._reader = ImageReader(data.image_pixel_limit, data.fetch_image_urls, Path())
        ids = [self.tokens.start, self.tokens.pad, self.tokens.end]
        if tokenizer.convert_tokens_to_ids(list(IMAGE_TOKENS)) != ids:
            raise UsageError(
                f"The config.json of {folder} gives {', '.join(IMAGE_TOKENS)} the ids {ids}, and its tokenizer does "
                "not. Use the model's own tokenizer."
            )
        if (processor.patch_size, processor.merge_size) != (tower.patch_shape[-1], self.tokens.merge_size):
            raise UsageError(
                f"The preprocessor_config.json of {folder} has another patch_size or merge_size than its "
                "vision_config. Download the model again."
            )
        # SGLang cannot be sent these as text beside an image, so a response ends with one.
        self.reserved_ids = {self.tokens.pad, tokenizer.get_added_vocab().get("<|video_pad|>", self.tokens.pad)}
        self._joined = weakref.WeakValueDictionary[tuple[object, ...], torch.Tensor]()

    def of(self, sample: Sample) -> list[Image.Image]:
        """Return a sample's images at the size at which the model reads them, and leave them so in the sample."""
        inputs = sample.multimodal_inputs or {}
        if others := [name for name, items in inputs.items() if name != "images" and items]:
            raise _bad_sample(sample, f"multimodal_inputs has {others[0]}, and slime reads only images")
        try:
            images = list(map(self.fitted, inputs.get("images") or ()))
        except ValueError as error:
            raise _bad_sample(sample, f"the image {str(error).rstrip('.')}") from None
        if images:
            sample.multimodal_inputs = inputs | {"images": images}
        return images

    def fitted(self, source: Any) -> Image.Image:
        """Return an image, or what `ImageReader` takes, at the size at which the model reads it."""

        def fit(item: Any) -> Image.Image:
            return self._processor.fit(self._reader.read(item))

        if not isinstance(source, Image.Image):
            return fit(source)
        return source if is_fitted(source) else _once(source, "fitted", fit).result()

    def expanded(self, sample: Sample, tokens: list[int]) -> list[int]:
        """Return `tokens` with the placeholder of each of the sample's images at its full length."""
        return self._resized(self.tokens.expanded, sample, tokens)

    def attach(self, sample: Sample, source: Any) -> list[int]:
        """Add an image to the sample's, and return the tokens that stand for it."""
        inputs = sample.multimodal_inputs or {}
        sample.multimodal_inputs = inputs | {"images": [*(inputs.get("images") or ()), source]}
        return self.tokens.of_image(self._grids(sample)[-1])

    async def request_inputs(self, sample: Sample) -> dict[str, Any]:
        """Return `input_ids` and `image_data` for /generate.

        Each image has one placeholder token. Given more, SGLang would decode the ids and tokenize the text anew.
        """
        ids = self._resized(self.tokens.collapsed, sample, sample.tokens)
        image_data = await self.data_uris(sample)
        return {"input_ids": ids, "image_data": image_data} if image_data else {"input_ids": ids}

    async def data_uris(self, sample: Sample) -> list[str]:
        futures = [asyncio.wrap_future(_png(image)) for image in self.of(sample)]
        return [await asyncio.shield(future) for future in futures]  # the others of the group wait for it too

    def prefetch(self, samples: Iterable[Sample]) -> None:
        """Start to compute the pixels that the trainer will need of these samples."""
        for sample in filter(_lacks_own_inputs, samples):
            for image in self.of(sample):
                self._pixel_values(image)

    def add_train_inputs(self, samples: list[Sample]) -> None:
        """Set `multimodal_train_inputs` of each sample that has images, unless a plugin has."""
        self.prefetch(samples)
        for sample in filter(_lacks_own_inputs, samples):
            parts = [self._pixel_values(image) for image in self.of(sample)]
            if not parts:
                sample.multimodal_train_inputs = None
                continue
            if (pixels := self._joined.get(key := tuple(map(weakref.ref, parts)))) is None:
                tensors = [part.result() for part in parts]
                pixels = self._joined[key] = torch.cat(tensors) if tensors[1:] else tensors[0]
            grids = torch.tensor([(1, *grid) for grid in self._grids(sample)])
            sample.multimodal_train_inputs = DerivedInputs(pixel_values=pixels, image_grid_thw=grids)

    def _pixel_values(self, image: Image.Image) -> Future[torch.Tensor]:
        return _once(image, "pixel_values", lambda image: self._processor.pixel_values(image).to(self._dtype))

    def _grids(self, sample: Sample) -> list[Grid]:
        return [self._processor.grid(image.size) for image in self.of(sample)]

    def _resized(self, resize: Callable[..., list[int]], sample: Sample, tokens: list[int]) -> list[int]:
        try:
            return resize(tokens, self._grids(sample))
        except ValueError as error:
            raise _bad_sample(sample, str(error)) from None


def stored_fields(sample: Sample) -> dict[str, Any]:
    """Return the fields of a sample with images as a dump or a checkpoint holds them."""
    fields: dict[str, Any] = {}
    if isinstance(sample.multimodal_train_inputs, DerivedInputs):
        fields["multimodal_train_inputs"] = None
    if isinstance(inputs := sample.multimodal_inputs, dict) and isinstance(inputs.get("images"), list):
        images = [
            {_STORED: _png(item).result(), "is_fitted": is_fitted(item)} if isinstance(item, Image.Image) else item
            for item in inputs["images"]
        ]
        fields["multimodal_inputs"] = inputs | {"images": images}
    return fields


def restore_images(sample: Sample, decoded: dict[str, Image.Image]) -> None:
    """Undo `stored_fields`. `decoded` keeps the images that a file's samples share."""

    def restored(item: Any) -> Any:
        if not (isinstance(item, dict) and _STORED in item):
            return item
        if item[_STORED] not in decoded:
            image = decoded[item[_STORED]] = ImageReader(Image.MAX_IMAGE_PIXELS or 0).read(item[_STORED])
            if item.get("is_fitted"):
                mark_fitted(image)
        return decoded[item[_STORED]]

    if isinstance(inputs := sample.multimodal_inputs, dict) and isinstance(inputs.get("images"), list):
        sample.multimodal_inputs = inputs | {"images": list(map(restored, inputs["images"]))}


def _png(image: Image.Image) -> Future[str]:
    return _once(image, "png", encode_image_for_rollout_engine)


def _once(image: Image.Image, name: str, compute: Callable[[Image.Image], Any]) -> Future[Any]:
    """Compute something of an image in the background, the first time that anyone asks. Copies start afresh."""
    results = vars(image).setdefault("derived_values", {})
    if name not in results:
        results[name] = _WORKERS.submit(compute, image)
    return results[name]


def _lacks_own_inputs(sample: Sample) -> bool:
    return sample.multimodal_train_inputs is None or isinstance(sample.multimodal_train_inputs, DerivedInputs)


def _bad_sample(sample: Sample, fault: str) -> RunError:
    return RunError(f"In sample {sample.index} (group {sample.group_index}), {fault}. Fix the function that made it.")
