"""Where the images of a sequence are among its tokens, and the M-RoPE positions that follow from that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Grid = tuple[int, int]  # rows and columns of an image's patches
Tokens = Sequence[int] | np.ndarray

IMAGE_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
PLACEHOLDER = "".join(IMAGE_TOKENS)  # what Qwen's chat templates write for an image


@dataclass(frozen=True)
class ImageTokens:
    """A model's ids for an image: `start`, a `pad` for each square of `merge_size` patches, and `end`.

    A `pad` without that frame is text, since a model may sample any token.
    """

    start: int
    pad: int
    end: int
    merge_size: int

    def count(self, grid: Grid) -> int:
        return grid[0] * grid[1] // self.merge_size**2

    def of_image(self, grid: Grid) -> list[int]:
        return [self.start, *[self.pad] * self.count(grid), self.end]

    def placeholders(self, tokens: Tokens) -> list[range]:
        """Return the positions of each run of `pad` between a `start` and an `end`."""
        ids = np.asarray(tokens)
        edges = np.flatnonzero(np.diff(ids == self.pad, prepend=False, append=False)).reshape(-1, 2)
        return [
            range(first, stop)
            for first, stop in edges.tolist()
            if first > 0 and stop < len(ids) and ids[first - 1] == self.start and ids[stop] == self.end
        ]

    def locate(self, tokens: Tokens, grids: Sequence[Grid], unexpanded: bool = False) -> list[range]:
        """Return the positions of each image's tokens, or raise ValueError. With `unexpanded`, one `pad` will do."""
        spans = self.placeholders(tokens)
        if len(spans) != len(grids):
            raise ValueError(f"the count of images, {len(grids)}, is not that of their placeholders, {len(spans)}")
        for number, (span, grid) in enumerate(zip(spans, grids, strict=True), 1):
            if len(span) != self.count(grid) and not (unexpanded and len(span) == 1):
                raise ValueError(f"image {number} takes {self.count(grid)} tokens, and its placeholder has {len(span)}")
        return spans

    def expanded(self, tokens: Sequence[int], grids: Sequence[Grid]) -> list[int]:
        """Return the tokens with each placeholder as long as its image."""
        return self._resized(tokens, self.locate(tokens, grids, unexpanded=True), [self.count(grid) for grid in grids])

    def collapsed(self, tokens: Sequence[int], grids: Sequence[Grid]) -> list[int]:
        """Return the tokens with a single `pad` for each image."""
        return self._resized(tokens, self.locate(tokens, grids, unexpanded=True), [1] * len(grids))

    def rope_positions(self, length: int, spans: Sequence[range], grids: Sequence[Grid]) -> np.ndarray:
        """Return each token's position in time, height and width. An image advances the text by its longer side."""
        positions = np.repeat(np.arange(length)[:, None], 3, axis=1)
        for span, grid in zip(spans, grids, strict=True):
            rows, columns = (side // self.merge_size for side in grid)
            positions[span.start : span.stop] = positions[span.start] + np.indices((1, rows, columns)).reshape(3, -1).T
            positions[span.stop :] -= len(span) - max(rows, columns)
        return positions

    def _resized(self, tokens: Sequence[int], spans: Sequence[range], counts: Sequence[int]) -> list[int]:
        resized = list(tokens)
        for span, count in reversed(list(zip(spans, counts, strict=True))):
            resized[span.start : span.stop] = [self.pad] * count
        return resized
