"""Sources of tokens: the ways to cut a dataset into rows, what a long record loses, and the shift."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.data.source import Array, Arrays, Copy, Read, Source
from treadle.data.store.dataset import Dataset, chunks
from treadle.data.store.stream import Stream
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.terminal import warn


class Shift(Copy):
    """Makes int32 `inputs` and `targets` of `tokens`, which DALI does after the copy to the device.

    Each of `sides` is a prefix of all those names, for a row that holds several texts.
    """

    def __init__(self, seq_len: int, masked: bool = False, sides: Sequence[str] = ("",)) -> None:
        self._seq_len, self._sides = seq_len, sides
        self._weights = [f"{side}weights" for side in sides if masked]
        texts = {side + name: Array((seq_len,), np.int32) for side in sides for name in ("inputs", "targets")}
        super().__init__(texts | dict.fromkeys(self._weights, Array((seq_len,), np.uint8)))

    def on_host(self, read: Read) -> Arrays:
        arrays = {}
        for side in self._sides:
            tokens = read.arrays[f"{side}tokens"]
            arrays[f"{side}inputs"] = tokens[:, :-1].astype(np.int32)
            arrays[f"{side}targets"] = tokens[:, 1:].astype(np.int32)
        return arrays | {name: read.arrays[name] for name in self._weights}

    @property
    def inputs(self) -> int:
        return len(self._sides) + len(self._weights)

    def cut(self, read: Arrays, within: dict[str, tuple]) -> list[np.ndarray]:
        columns = self._columns(within)
        tokens = [read[f"{side}tokens"][:, columns.start : columns.stop + 1] for side in self._sides]
        return tokens + [read[name][:, columns.start : columns.stop] for name in self._weights]

    def operators(self, given: list[Any], within: dict[str, tuple]) -> tuple:
        from nvidia.dali import fn, types

        width, shifted = len(self._columns(within)), []
        for tokens in given[: len(self._sides)]:
            wide = fn.cast(tokens, dtype=types.DALIDataType.INT32)
            shifted += [fn.slice(wide, start=[first], shape=[width], axes=[1]) for first in (0, 1)]
        return *shifted, *given[len(self._sides) :]

    def _columns(self, within: dict[str, tuple]) -> range:
        return range(self._seq_len)[within[f"{self._sides[0]}inputs"][1]]


class TokenSource(Source):
    tokens: int
    """In an epoch."""

    def __init__(self, stream: Stream, tokenizer: Tokenizer, seq_len: int, *, masked: bool) -> None:
        self._stream, self._tokenizer, self.seq_len = stream, tokenizer, seq_len
        self.tokens, self.remote, self.stages = len(stream), stream.remote, [Shift(seq_len, masked)]

    def padding(self, rows: int) -> Arrays:
        return blank(rows, self.seq_len, self._tokenizer)

    @abstractmethod
    def spans(self, place: int) -> list[tuple[int, int]]:
        """The (start, stop) ranges of the dataset's tokens that make a row, in the row's order."""

    def added(self, place: int) -> list[int]:
        """For each of a row's `spans`, the tokens that the row has beyond the dataset's."""
        return [0] * len(self.spans(place))


class Ring(TokenSource):
    """Training text. Rows tile the tokens as a ring, which each epoch turns, so that no tail is left out."""

    def __init__(self, stream: Stream, tokenizer: Tokenizer, seq_len: int) -> None:
        super().__init__(stream, tokenizer, seq_len, masked=False)
        self.count = -(-self.tokens // seq_len)

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return (rows * self.seq_len + (keys % np.uint64(self.seq_len)).astype(np.int64)) % self.tokens

    def read(self, places: Sequence[int]) -> Arrays:
        return {"tokens": self._stream.gather(places, self.seq_len + 1, self._tokenizer.dtype)}

    def spans(self, place: int) -> list[tuple[int, int]]:
        return self._stream.origins(place, self.seq_len + 1)


class Sliding(TokenSource):
    """Evaluation text. Rows start `stride` apart, and each token after the first is a target in just one."""

    def __init__(self, stream: Stream, tokenizer: Tokenizer, seq_len: int, stride: int) -> None:
        super().__init__(stream, tokenizer, seq_len, masked=True)
        self._stride, self.count = stride, 1 + -(-max(0, self.tokens - 1 - seq_len) // stride)

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return rows * self._stride

    def read(self, places: Sequence[int]) -> Arrays:
        arrays = self.padding(len(places))
        for row, start in enumerate(places):
            length = min(self.seq_len + 1, self.tokens - start)
            arrays["tokens"][row, :length] = self._stream.read(start, length)
            arrays["weights"][row, self.seq_len - self._stride if start else 0 : length - 1] = 1
        return arrays

    def spans(self, place: int) -> list[tuple[int, int]]:
        return self._stream.origins(place, min(self.seq_len + 1, self.tokens - place))


class RecordRows(TokenSource):
    """Fine-tuning. A row is one record from its start, or with `pack` as many whole records as fit."""

    def __init__(self, dataset: Dataset, spans: np.ndarray, seq_len: int, pack: bool) -> None:
        """`spans` is int64[records, 2]: starts and stops, from `record_spans`. A long one loses its end."""
        super().__init__(dataset.tokens, dataset.tokenizer, seq_len, masked=True)
        assert dataset.mask is not None
        self._mask, self._spans = dataset.mask, spans
        limits = [(np.cumsum(np.append(0, sizes)), most) for sizes, most in self._limits()]
        self._firsts: Sequence[int] = range(len(spans) + 1)
        if pack:
            self._firsts = firsts = [0]
            while (at := firsts[-1]) < len(spans):
                firsts.append(min(int(np.searchsorted(x, x[at] + most, "right")) for x, most in limits) - 1)
        self.tokens, self.count = int(limits[0][0][-1]), len(self._firsts) - 1

    def read(self, places: Sequence[int]) -> Arrays:
        arrays = self.padding(len(places))
        for row, place in enumerate(places):
            column = 0
            for at in range(self._firsts[place], self._firsts[place + 1]):
                ids, mask = self._record(at)
                arrays["tokens"][row, column : column + len(ids)] = ids
                arrays["weights"][row, column : column + len(ids) - 1] = mask[1:]
                column += len(ids)
        return arrays

    def spans(self, place: int) -> list[tuple[int, int]]:
        spans = self._spans[self._firsts[place] : self._firsts[place + 1]]
        return np.minimum(spans, spans[:, :1] + self.seq_len + 1).tolist()

    def _limits(self) -> list[tuple[np.ndarray, int]]:
        """What each record takes of a row, and how much a row has: first of tokens, and then of all else."""
        return [((self._spans[:, 1] - self._spans[:, 0]).clip(max=self.seq_len + 1), self.seq_len + 1)]

    def _record(self, at: int) -> tuple[np.ndarray, np.ndarray]:
        """As many of a record's tokens as a row holds, and their mask."""
        start, stop = self._spans[at].tolist()
        length = min(stop - start, self.seq_len + 1)
        return self._stream.read(start, length), self._mask.read(start, length)


def blank(rows: int, seq_len: int, tokenizer: Tokenizer) -> Arrays:
    """Rows of padding: separators with no weight."""
    tokens = np.full((rows, seq_len + 1), tokenizer.eos_id, tokenizer.dtype)
    return {"tokens": tokens, "weights": np.zeros((rows, seq_len), np.uint8)}


def record_spans(dataset: Dataset) -> np.ndarray:
    """int64[records, 2]: where each record starts and stops."""
    edges = np.concatenate([[0], *dataset.document_ends()])
    return np.stack([edges[:-1], edges[1:]], axis=1)


class Fit(NamedTuple):
    """What rows make of a dataset. Each array has an entry for every record."""

    lengths: np.ndarray
    """The tokens that it needs. A row holds `seq_len + 1`."""
    kept: np.ndarray
    """Whether any of it goes into a row."""
    lost: np.ndarray
    """How many of its replies are cut or left out. A reply is a stretch of tokens under the loss."""


def fit_records(dataset: Dataset, spans: np.ndarray, seq_len: int) -> Fit:
    """A long record loses its end, so that no prompt is lost. One whose prompt fills the row is left out."""
    stream = dataset.mask
    assert stream is not None
    lengths = spans[:, 1] - spans[:, 0]
    kept, lost = np.ones(len(spans), bool), np.zeros(len(spans), np.int32)
    long = np.flatnonzero(lengths > seq_len + 1)
    masks = stream.map(lambda span: stream.read(span[0], span[1] - span[0]), spans[long].tolist())
    for record, mask in zip(long.tolist(), masks, strict=True):
        kept[record], lost[record] = mask[1 : seq_len + 1].any(), count_replies(mask[seq_len + 1 :])
    return Fit(lengths, kept, lost)


def count_replies(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask[1:] > mask[:-1])) + int(mask[:1].sum())


def check_losses(
    dataset: Dataset, fit: Fit, seq_len: int, max_lost: float, noun: str = "records", other_fix: str = ""
) -> None:
    """Refuses to lose more than `max_lost` of the records or of the replies, and tells of a smaller loss.

    `other_fix` is advice for those records that no `seq_len` would fit.
    """
    harmed = (fit.lost > 0) | ~fit.kept
    if not harmed.any():
        return
    records, left_out, lost = len(harmed), int((~fit.kept).sum()), int(fit.lost.sum())
    longest = int(fit.lengths[harmed].max())
    fixes = [f"seq_len={longest - 1} would fit them all."] if longest > seq_len + 1 else []
    fix = " ".join([*fixes, other_fix]).strip()
    if left_out == records:
        fault = "no record fits a row of" if other_fix else "every prompt is longer than"
        raise InputError(f"In {dataset.name}, {fault} seq_len={seq_len}. {fix}")
    problem = (
        f"{harmed.sum():,} of {records:,} {noun} in {dataset.name} do not fit a row of seq_len={seq_len}: "
        f"{harmed.sum() - left_out:,} are cut short at the end, and {left_out:,} are left out."
    )
    # Each record has a reply, so a loss this small is settled without reading all of the mask.
    if max_lost == 1 or max(lost, harmed.sum()) / records <= max_lost:
        warn(f"{problem} {fix}")
        return
    replies = _replies_in(dataset)
    share = max(harmed.sum() / records, lost / replies)
    if share <= max_lost:
        warn(f"{problem} {fix}")
        return
    if not other_fix and (enough := _enough(fit, harmed, replies, max_lost)) < longest:
        fix += f" seq_len={enough - 1} would fit enough."
    raise InputError(
        f"{problem} That loses {lost:,} of {replies:,} replies, whole or in part, and "
        f"data.max_lost={max_lost:g} allows {100 * max_lost:g}% of either. {fix} "
        f"To accept the loss, set data.max_lost={math.ceil(100 * share) / 100:g}."
    )


def _replies_in(dataset: Dataset) -> int:
    assert dataset.mask is not None
    replies, last = 0, 0
    for _, mask in chunks(dataset.mask):
        replies += count_replies(mask) - int(last and mask[0])
        last = mask[-1]
    return max(replies, dataset.manifest["documents"])  # With no prompt between them, two look like one.


def _enough(fit: Fit, harmed: np.ndarray, replies: int, max_lost: float) -> int:
    """A row's tokens with which the records that are still too long lose no more than `max_lost`."""
    longest_first = np.flatnonzero(harmed)[np.argsort(-fit.lengths[harmed])]
    of_records = np.arange(1, len(longest_first) + 1) / len(harmed)
    of_replies = np.cumsum(fit.lost[longest_first]) / replies
    return int(fit.lengths[longest_first[np.argmax(np.maximum(of_records, of_replies) > max_lost)]])
