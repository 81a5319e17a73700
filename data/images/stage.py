"""The stage that makes a batch's `images`: which part of which image fills each slot."""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.data.config import ImagesConfig
from treadle.data.images import decode
from treadle.data.images.decode import View
from treadle.data.images.layout import ImageLayout
from treadle.data.sampling.order import epoch_keys
from treadle.data.source import Arrays, Read, Share, Stage
from treadle.terminal import say

LEVELS = 2.0
"""Of 255: how far an image from a GPU may be from the CPU's, on average over its pixels."""


class Decode(Stage):
    def __init__(self, layout: ImageLayout, config: ImagesConfig) -> None:
        decode.dali()  # Its absence is told before the model is built.
        self.layout, self.arrays, self._config = layout, {"images": layout.array()}, config

    def views(self, read: Read) -> list[View]:
        """One for each slot of each row."""
        rows, slots = read.arrays["encoded"], self.layout.per_row
        views = [View(None)] * (len(rows) * slots)
        boxes = None if read.seed is None else self._boxes(read.seed, read.first + np.arange(len(rows)))
        for row, images in enumerate(rows):
            for at, encoded in enumerate(images, row * slots):
                views[at] = View(encoded) if boxes is None else View(encoded, *boxes[at])
        return views

    def on_host(self, read: Read) -> Arrays:
        return {
            "images": decode.on_host(self.views(read), self.layout).reshape(-1, *self.arrays["images"].shape)
        }

    def on_device(self, groups: Iterator[list[Read]], share: Share) -> Iterator[dict[str, Any]]:
        views = ([view for read in group for view in self.views(read)] for group in groups)
        count = share.steps * share.rows * self.layout.per_row
        threads = min(16, max(1, len(os.sched_getaffinity(0)) // share.peers))
        if share.gpu is not None:
            _tell_of_the_decoder()
        return ({"images": x} for x in decode.on_device(views, self.layout, count, share.gpu, threads))

    def agree(self, found: np.ndarray, expected: np.ndarray) -> bool:
        """Whether two decoders could have made these from the same images."""
        levels = np.abs(found - expected) * 255 * np.array(self.layout.std, np.float32)
        return bool((levels.mean(axis=(-3, -2, -1)) <= LEVELS).all())

    def _boxes(self, seed: int, positions: np.ndarray) -> np.ndarray:
        """float[slots of all rows, start or end, y or x], from the seed and each row's place in the order."""
        names = itertools.product(range(self.layout.per_row), range(5))
        keys = np.stack([epoch_keys(seed, f"image/{slot}/{draw}", positions) for slot, draw in names], axis=1)
        area, shape, y, x, flip = (keys >> np.uint64(11)).reshape(-1, 5).T / 2**53
        area = 1 - area * (1 - self._config.crop)
        # The part's shape differs from the image's by up to 4:3, as far as its area leaves room for that.
        stretch = np.minimum(4 / 3, 1 / area) ** (2 * shape - 1)
        size = np.sqrt(np.stack([area / stretch, area * stretch], axis=1))
        start = np.stack([y, x], axis=1) * (1 - size)
        boxes, mirrored = np.stack([start, start + size], axis=1), flip < self._config.flip
        boxes[mirrored, :, 1] = boxes[mirrored, ::-1, 1]
        return boxes


@functools.cache
def _tell_of_the_decoder() -> None:
    say("Images are decoded on the GPU, whose pixels may differ from the CPU's by a level or two.")
