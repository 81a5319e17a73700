"""A batch's `images`: which part of which image fills each slot, and the check of a GPU's decoder."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.data.config import ImagesConfig
from treadle.data.images import decode
from treadle.data.images.decode import View
from treadle.data.images.layout import ImageLayout
from treadle.data.sampling.batches import Batches
from treadle.data.sampling.order import epoch_keys
from treadle.storage import overlapped

LEVELS = 2.0
"""Of 255: how far an image from a GPU may be from the CPU's, on average over its pixels."""


class ImageFeed:
    def __init__(self, layout: ImageLayout, config: ImagesConfig) -> None:
        decode.dali()  # Its absence is told before the model is built.
        self.layout, self.array, self._config = layout, layout.array(), config

    def views(self, batches: Batches, index: int, rows: range) -> list[View]:
        """One for each slot of these rows of batch `index`."""
        slots = self.layout.per_row
        views = [View(None)] * (len(rows) * slots)
        boxes = self._boxes(*order) if (order := batches.order(index, rows)) else None
        drawn = [
            (row, *each) for row, each in enumerate(batches.drawn(index, rows)) if hasattr(each[0], "images")
        ]
        remote = any(source.remote for _, source, _ in drawn)
        for row, images in overlapped(lambda each: (each[0], each[1].encoded(each[2])), drawn, remote, 64):
            for at, encoded in enumerate(images, row * slots):
                views[at] = View(encoded) if boxes is None else View(encoded, *boxes[at])
        return views

    def on_host(self, batches: Batches, index: int, rows: range) -> np.ndarray:
        found = decode.on_host(self.views(batches, index, rows), self.layout)
        return found.reshape(len(rows), *self.array.shape)

    def on_device(
        self, batches: Batches, start: int, rows: range, gpu: int | None, peers: int
    ) -> Iterator[Any]:
        """These rows of each batch from `start`, as JAX arrays. `peers` pipelines share the host's cores."""
        count, failures = len(rows) * self.layout.per_row, dict[int, Exception]()

        def source() -> Iterator[list[View]]:
            for index in itertools.count(start):
                views = [View(None)] * count
                try:
                    if batches.count is None or index < batches.count:
                        views = self.views(batches, index, rows)
                except (
                    Exception
                ) as error:  # DALI reads ahead, and would raise it before steps that are sound.
                    failures[index] = error
                yield views

        threads = min(16, max(1, len(os.sched_getaffinity(0)) // peers))
        for index, found in enumerate(decode.on_device(source(), self.layout, count, gpu, threads), start):
            if index in failures:
                raise failures[index]
            yield found.reshape(len(rows), *self.array.shape)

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
