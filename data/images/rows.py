"""Rows of records with images, and the stage that decodes them. Placeholders are put in only here."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from treadle.data.config import ImagesConfig
from treadle.data.images import decode
from treadle.data.images.decode import View
from treadle.data.images.layout import ImageLayout
from treadle.data.sampling.order import epoch_keys
from treadle.data.sampling.rows import Fit, RecordRows, count_replies, record_spans
from treadle.data.source import Arrays, Read, Share, Stage
from treadle.data.store.dataset import Dataset, chunks
from treadle.data.store.stream import Stream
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

    def agree(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        """Whether two decoders could have made these from the same images."""
        levels = np.abs(actual - expected) * 255 * np.array(self.layout.std, np.float32)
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


class ImageIndex:
    """Finds the images of a dataset's records. It holds one number for each record."""

    def __init__(self, dataset: Dataset) -> None:
        assert dataset.images
        self._bytes, self._places = dataset.images
        shards = dataset.manifest["shards"]
        documents, self._counts, self._sizes = (
            np.cumsum([0, *(shard.get(key, 0) for shard in shards)])
            for key in ("documents", "images", "image_bytes")
        )
        own = np.zeros(documents[-1] + 1, np.int64)
        holding = [first for first, shard in zip(documents, shards, strict=False) if shard.get("images")]
        for first, extent in zip(holding, self._places.extents, strict=True):
            for start, numbers in chunks(Stream([extent])):
                np.add.at(own, first + 1 + numbers[-start % 3 :: 3].astype(np.int64), 1)
        self.firsts = np.cumsum(own)
        """For each record and one more, the number of its first image."""

    def positions(self, record: int) -> np.ndarray:
        """For each of a record's images, how many of the record's stored tokens come before it."""
        first, stop = self.firsts[record : record + 2].tolist()
        return self._places.read(3 * first, 3 * (stop - first))[1::3].astype(np.int64)

    def sizes(self) -> np.ndarray:
        """uint64[records]: the bytes of each one's images."""
        ends = [numbers[(2 - start) % 3 :: 3] for start, numbers in chunks(self._places)]
        before_shard = np.repeat(self._sizes[:-1], np.diff(self._counts))
        before_image = np.append(0, np.concatenate(ends).astype(np.int64) + before_shard)
        return np.diff(before_image[self.firsts]).astype(np.uint64)

    def encoded(self, number: int) -> bytes:
        shard = int(np.searchsorted(self._counts, number, "right")) - 1
        if number == self._counts[shard]:
            start, stop = 0, int(self._places.read(3 * number + 2, 1)[0])
        else:
            start, stop = self._places.read(3 * number - 1, 4)[::3].tolist()
        return self._bytes.read(int(self._sizes[shard]) + start, stop - start).tobytes()


class ImageRows(RecordRows):
    """A row is one record, or with `pack` as many as its tokens and its slots for images hold.

    It also reads `encoded`: for each row, a tuple of its images' bytes in the order of their placeholders.
    """

    def __init__(self, dataset: Dataset, spans: np.ndarray, seq_len: int, pack: bool, decode: Decode) -> None:
        """`spans` is int64[records, 2]: starts and stops, from `record_spans`. Only what fits is read."""
        self._layout, self._index = decode.layout, ImageIndex(dataset)
        self._run = np.array(decode.layout.ids(dataset.tokenizer))
        self._records = np.searchsorted(record_spans(dataset)[:, 0], spans[:, 0])
        self._counts = self._index.firsts[self._records + 1] - self._index.firsts[self._records]
        self._lengths = spans[:, 1] - spans[:, 0] + self._counts * len(self._run)
        super().__init__(dataset, spans, seq_len, pack)
        self.stages = [*self.stages, decode]

    def read(self, places: Sequence[int]) -> Arrays:
        arrays, firsts = super().read(places), self._index.firsts
        for row, place in enumerate(places):
            records = self._records[self._firsts[place] : self._firsts[place + 1]]
            numbers = (number for record in records for number in range(*firsts[record : record + 2]))
            arrays["encoded"][row] = tuple(map(self._index.encoded, numbers))
        return arrays

    def padding(self, rows: int) -> Arrays:
        arrays, encoded = super().padding(rows), np.empty(rows, object)
        encoded.fill(())
        wide_enough = np.promote_types(arrays["tokens"].dtype, np.min_scalar_type(self._run.max()))
        return arrays | {"tokens": arrays["tokens"].astype(wide_enough, copy=False), "encoded": encoded}

    def added(self, place: int) -> list[int]:
        return (self._counts[self._firsts[place] : self._firsts[place + 1]] * len(self._run)).tolist()

    def fit(self) -> tuple[Fit, str]:
        """What becomes of the records, and the advice if some have more images than a row holds.

        A long record loses its end, unless that has an image or all of the loss.
        """
        seq_len, counts, most = self.seq_len, self._counts, self._layout.per_row
        kept, lost = counts <= most, np.zeros(len(counts), np.int32)
        for at in np.flatnonzero(~kept | (self._lengths > seq_len + 1)).tolist():
            added = counts[at] * len(self._run)
            runs_end = self._index.positions(self._records[at]).max(initial=0) + added
            start, stop = self._spans[at].tolist()
            mask, room = self._mask.read(start, stop - start), seq_len + 1 - added
            kept[at] &= runs_end <= seq_len and self._record(at)[1][1:].any()
            lost[at] = count_replies(mask[room:] if kept[at] else mask)
        advice = (
            f"{(counts > most).sum():,} have more images than the {most} that a row holds, and need "
            f"model.vision.per_row={counts.max()}."
        )
        return Fit(self._lengths, kept, lost), advice if counts.max() > most else ""

    def _limits(self) -> list[tuple[np.ndarray, int]]:
        row = self.seq_len + 1
        return [(self._lengths.clip(max=row), row), (self._counts, self._layout.per_row)]

    def _record(self, at: int) -> tuple[np.ndarray, np.ndarray]:
        (start, stop), positions = self._spans[at].tolist(), self._index.positions(self._records[at])
        ids, mask = (stream.read(start, stop - start) for stream in (self._stream, self._mask))
        before, runs = np.repeat(positions, len(self._run)), np.tile(self._run, len(positions))
        row = slice(self.seq_len + 1)
        return np.insert(ids.astype(np.int64), before, runs)[row], np.insert(mask, before, 0)[row]
