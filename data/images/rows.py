"""Rows of records with images. A dataset suits any model, since its placeholders are put in only here."""

from collections.abc import Sequence

import numpy as np

from treadle.data.images.feed import ImageFeed
from treadle.data.sampling.fit import Fit, count_replies
from treadle.data.sampling.rows import Block, blank, record_spans
from treadle.data.store.dataset import Dataset, chunks
from treadle.data.store.stream import Stream


class Index:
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


class ImageRows:
    """A row is one record, or with `pack` as many as its tokens and its slots for images hold."""

    masked = True

    def __init__(
        self, dataset: Dataset, spans: np.ndarray, seq_len: int, pack: bool, images: ImageFeed
    ) -> None:
        """`spans` is int64[records, 2]: starts and stops, from `record_spans`. Only what fits is read."""
        self._dataset, self._seq_len, self.images = dataset, seq_len, images
        self._index, self._run = Index(dataset), np.array(images.layout.ids(dataset.tokenizer))
        records = np.searchsorted(record_spans(dataset)[:, 0], spans[:, 0])
        self._records, self._spans, self.remote = records, spans, dataset.tokens.remote
        self._counts = self._index.firsts[records + 1] - self._index.firsts[records]
        self._lengths = spans[:, 1] - spans[:, 0] + self._counts * len(self._run)
        filled, held = (
            np.cumsum(np.append(0, x)) for x in (self._lengths.clip(max=seq_len + 1), self._counts)
        )
        self._firsts: Sequence[int] = range(len(filled))
        if pack:
            self._firsts = firsts = [0]
            limits = ((filled, seq_len + 1), (held, images.layout.per_row))
            while (at := firsts[-1]) < len(self._records):
                firsts.append(min(int(np.searchsorted(x, x[at] + most, "right")) for x, most in limits) - 1)
        self.tokens, self.count = int(filled[-1]), len(self._firsts) - 1

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return rows

    def read(self, places: Sequence[int]) -> Block:
        tokens, weights = blank(len(places), self._seq_len, self._dataset.tokenizer)
        tokens = tokens.astype(
            np.promote_types(tokens.dtype, np.min_scalar_type(self._run.max())), copy=False
        )
        for row, place in enumerate(places):
            column = 0
            for at in range(self._firsts[place], self._firsts[place + 1]):
                ids, mask = (each[: self._seq_len + 1] for each in self._record(at))
                tokens[row, column : column + len(ids)] = ids
                weights[row, column : column + len(ids) - 1] = mask[1:]
                column += len(ids)
        return tokens, weights

    def spans(self, place: int) -> list[tuple[int, int]]:
        return self._spans[self._firsts[place] : self._firsts[place + 1]].tolist()

    def added(self, place: int) -> list[int]:
        """For each of a row's `spans`, the tokens that its images add."""
        return (self._counts[self._firsts[place] : self._firsts[place + 1]] * len(self._run)).tolist()

    def encoded(self, place: int) -> list[bytes]:
        """A row's images, in the order of their placeholders."""
        records, firsts = self._records[self._firsts[place] : self._firsts[place + 1]], self._index.firsts
        return [self._index.encoded(n) for record in records for n in range(*firsts[record : record + 2])]

    def fit(self) -> tuple[Fit, str]:
        """What becomes of the records, and the advice if some have more images than a row holds.

        A long record loses its end, unless that has an image or all of the loss.
        """
        assert self._dataset.mask is not None
        seq_len, counts, most = self._seq_len, self._counts, self.images.layout.per_row
        kept, lost = counts <= most, np.zeros(len(counts), np.int32)
        for at in np.flatnonzero(~kept | (self._lengths > seq_len + 1)).tolist():
            added = counts[at] * len(self._run)
            runs_end = self._index.positions(self._records[at]).max(initial=0) + added
            start, stop = self._spans[at].tolist()
            mask, room = self._dataset.mask.read(start, stop - start), seq_len + 1 - added
            kept[at] &= runs_end <= seq_len and self._record(at)[1][1 : seq_len + 1].any()
            lost[at] = count_replies(mask[room:] if kept[at] else mask)
        advice = (
            f"{(counts > most).sum():,} have more images than the {most} that a row holds, and need "
            f"model.vision.per_row={counts.max()}."
        )
        return Fit(self._lengths, kept, lost), advice if counts.max() > most else ""

    def _record(self, at: int) -> tuple[np.ndarray, np.ndarray]:
        assert self._dataset.mask is not None
        (start, stop), positions = self._spans[at].tolist(), self._index.positions(self._records[at])
        ids, mask = (
            stream.read(start, stop - start) for stream in (self._dataset.tokens, self._dataset.mask)
        )
        before, runs = np.repeat(positions, len(self._run)), np.tile(self._run, len(positions))
        return np.insert(ids.astype(np.int64), before, runs), np.insert(mask, before, 0)
