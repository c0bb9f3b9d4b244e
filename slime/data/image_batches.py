"""The images of a round on their way to the tower: each distinct one once, and its place in a packed sequence."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from slime.core.batch import IMAGES, Batch
from slime.core.errors import RunError
from slime.core.image_tokens import Grid, ImageTokens, Tokens

_DERIVED_KEYS = {"mm_token_type_ids", "input_ids", "attention_mask"}  # a processor's outputs that the tokens imply
_PROBED_VALUES = 1024


@dataclass(frozen=True, eq=False)
class Image:
    """An image as the tower reads it. All samples of a shard that have it hold the same object."""

    pixel_values: torch.Tensor  # a row for each patch
    grid: Grid
    tokens: int


class SampleImages(NamedTuple):
    placed: list[tuple[int, Image]]  # each with the position of its first token
    rope_positions: torch.Tensor  # on the host, [tokens, 3]

    @classmethod
    def among(cls, tokens: Tokens, images: Sequence[Image], ids: ImageTokens) -> "SampleImages":
        """Find each image's place. Raise ValueError if the placeholders do not match."""
        spans = ids.locate(tokens, grids := [image.grid for image in images])
        positions = torch.from_numpy(ids.rope_positions(len(tokens), spans, grids))
        return cls([(span.start, image) for span, image in zip(spans, images, strict=True)], positions)

    def before(self, position: int) -> list[tuple[int, Image]]:
        return [item for item in self.placed if item[0] < position]


class PackedImages(NamedTuple):
    """The images of one rank's packed sequence."""

    images: list[Image]  # each once
    sources: torch.Tensor  # on the host: each token's row in those images' features, concatenated, or -1 for text
    rope_positions: torch.Tensor  # [tokens, 3]


def share_images(column: Sequence[Any]) -> list[Any]:
    """Split each sample's `pixel_values` by image, and give equal images one tensor, which a transport sends once."""
    by_probe: dict[Hashable, list[torch.Tensor]] = {}
    by_identity: dict[int, dict[str, Any]] = {}  # a group's samples mostly hold the very same tensor

    def shared(pixels: torch.Tensor, grid: list[int]) -> torch.Tensor:
        flat = pixels.flatten()
        probe = flat[:: len(flat) // _PROBED_VALUES | 1].double().numpy().tobytes()
        alike = by_probe.setdefault((*grid, pixels.dtype, probe), [])
        found = next((other for other in alike if torch.equal(other, pixels)), None)
        if found is None:
            alike.append(found := pixels)
        return found

    def split(inputs: Any) -> dict[str, Any] | None:
        keys = {key for key, value in (inputs or {}).items() if value is not None} - _DERIVED_KEYS
        if others := sorted(keys - {"pixel_values", "image_grid_thw"}):
            raise _unusable(f"{', '.join(others)}, and the trainer reads images, but no video or audio")
        if "pixel_values" not in keys:
            return None
        given, grids = inputs["pixel_values"], _grids(inputs)
        known = by_identity.get(id(given))
        if not known or known["image_grid_thw"] != grids:
            pixels, counts = torch.as_tensor(given).cpu(), [rows * columns for _, rows, columns in grids]
            if pixels.dim() != 2 or len(pixels) != sum(counts):
                raise _unusable(f"pixel_values of shape {list(pixels.shape)} for {sum(counts)} patches")
            parts = list(map(shared, pixels.split(counts), grids))
            known = by_identity[id(given)] = {"pixel_values": parts, "image_grid_thw": grids}
        return known

    return list(map(split, column))


def place_images(batch: Batch, ids: ImageTokens, patch_values: int) -> list[SampleImages]:
    """Find the images of each sample of a shard among its tokens. A patch must have `patch_values` values."""
    lengths, images, found = [len(tokens) for tokens in batch["tokens"]], dict[int, Image](), []
    entries, indices = (batch.get(name, [None] * len(lengths)) for name in (IMAGES, "sample_indices"))
    for tokens, inputs, index in zip(torch.cat(batch["tokens"]).cpu().split(lengths), entries, indices, strict=True):
        own = []
        inputs = inputs or {"pixel_values": [], "image_grid_thw": []}
        for pixels, (_, *sides) in zip(inputs["pixel_values"], inputs["image_grid_thw"], strict=True):
            grid = sides[0], sides[1]
            if pixels.shape[1] != patch_values or any(side % ids.merge_size for side in grid):
                raise _unusable(
                    f"{grid[0]} x {grid[1]} patches of {pixels.shape[1]} values, which the tower cannot read"
                )
            own.append(images.setdefault(id(pixels), Image(pixels, grid, ids.count(grid))))
        try:
            found.append(SampleImages.among(tokens.numpy(), own, ids))
        except ValueError as error:
            raise RunError(f"In sample {index}, {error}. Fix the function that made it.") from None
    return found


def pack_images(
    segments: Iterable[tuple[SampleImages, range]], own: torch.Tensor | slice, device: torch.device
) -> PackedImages | None:
    """Pack the images of these positions of samples, for a rank that has the rows `own`. Without any, return None."""
    offsets: dict[Image, int] = {}
    sources, positions, ends = [], [], [0]
    for sample, span in segments:
        rows = torch.full((len(sample.rope_positions),), -1)
        for start, image in sample.placed:
            if image not in offsets:
                offsets[image] = ends[-1]
                ends.append(ends[-1] + image.tokens)
            rows[start : start + image.tokens] = offsets[image] + torch.arange(image.tokens)
        sources.append(rows[span.start : span.stop])
        positions.append(sample.rope_positions[span.start : span.stop])
    return (
        PackedImages(list(offsets), torch.cat(sources)[own], torch.cat(positions)[own].to(device)) if offsets else None
    )


def _grids(inputs: dict[str, Any]) -> list[list[int]]:
    given = inputs.get("image_grid_thw")
    grids = torch.as_tensor([] if given is None else given)
    if grids.dim() != 2 or grids.shape[1] != 3 or (grids[:, 0] != 1).any() or (grids < 1).any():
        raise _unusable("no image_grid_thw with a row [1, height, width] for each image")
    return grids.long().tolist()


def _unusable(what: str) -> RunError:
    return RunError(f"A sample's {IMAGES} has {what}. Give it the outputs of the model's image processor.")
