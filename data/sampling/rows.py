"""The ways in which a dataset is cut into rows of seq_len + 1 tokens."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from treadle.data.store.dataset import Dataset
from treadle.data.store.stream import Stream
from treadle.data.tokenizer import Tokenizer

Block = tuple[np.ndarray, np.ndarray | None]
"""Narrow tokens [n, seq_len + 1], and uint8 weights [n, seq_len] unless every target counts."""


class Rows(Protocol):
    count: int
    """Rows in an epoch."""
    tokens: int
    masked: bool

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """What `read` needs to find each row, in the epoch that has the key beside it."""

    def read(self, places: Sequence[int]) -> Block: ...

    def spans(self, place: int) -> list[tuple[int, int]]:
        """The (start, stop) ranges of the dataset's tokens that make a row, in the row's order."""


class Ring:
    """Training text. Rows tile the tokens as a ring, which each epoch turns, so that no tail is left out."""

    masked = False

    def __init__(self, stream: Stream, tokenizer: Tokenizer, seq_len: int) -> None:
        self._stream, self._dtype, self._seq_len = stream, tokenizer.dtype, seq_len
        self.tokens, self.remote = len(stream), stream.remote
        self.count = -(-self.tokens // seq_len)

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return (rows * self._seq_len + (keys % np.uint64(self._seq_len)).astype(np.int64)) % self.tokens

    def read(self, places: Sequence[int]) -> Block:
        return self._stream.gather(places, self._seq_len + 1, self._dtype), None

    def spans(self, place: int) -> list[tuple[int, int]]:
        return self._stream.origins(place, self._seq_len + 1)


class Sliding:
    """Evaluation text. Rows start `stride` apart, and each token after the first is a target in just one."""

    masked = True

    def __init__(self, stream: Stream, tokenizer: Tokenizer, seq_len: int, stride: int) -> None:
        self._stream, self._tokenizer, self._seq_len, self._stride = stream, tokenizer, seq_len, stride
        self.tokens, self.remote = len(stream), stream.remote
        self.count = 1 + -(-max(0, self.tokens - 1 - seq_len) // stride)

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return rows * self._stride

    def read(self, places: Sequence[int]) -> Block:
        tokens, weights = blank(len(places), self._seq_len, self._tokenizer)
        for row, start in enumerate(places):
            length = min(self._seq_len + 1, self.tokens - start)
            tokens[row, :length] = self._stream.read(start, length)
            weights[row, self._seq_len - self._stride if start else 0 : length - 1] = 1
        return tokens, weights

    def spans(self, place: int) -> list[tuple[int, int]]:
        return self._stream.origins(place, min(self._seq_len + 1, self.tokens - place))


class Records:
    """Fine-tuning. A row is one record from its start, or with `pack` as many whole records as fit."""

    masked = True

    def __init__(self, dataset: Dataset, spans: np.ndarray, seq_len: int, pack: bool) -> None:
        """`spans` is int64[records, 2]: starts and stops, from `record_spans`. A long one loses its end."""
        assert dataset.mask is not None
        spans = np.minimum(spans, spans[:, :1] + seq_len + 1)
        self._dataset, self._mask, self._spans, self._seq_len = dataset, dataset.mask, spans, seq_len
        filled = np.concatenate([[0], np.cumsum(spans[:, 1] - spans[:, 0])])
        self._firsts: Sequence[int] = range(len(spans) + 1)
        if pack:
            self._firsts = firsts = [0]
            while firsts[-1] < len(spans):
                firsts.append(int(np.searchsorted(filled, filled[firsts[-1]] + seq_len + 1, "right")) - 1)
        self.tokens, self.count = int(filled[-1]), len(self._firsts) - 1
        self.remote = dataset.tokens.remote

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return rows

    def read(self, places: Sequence[int]) -> Block:
        tokens, weights = blank(len(places), self._seq_len, self._dataset.tokenizer)
        for row, place in enumerate(places):
            column = 0
            for start, stop in self.spans(place):
                length = stop - start
                tokens[row, column : column + length] = self._dataset.tokens.read(start, length)
                weights[row, column : column + length - 1] = self._mask.read(start + 1, length - 1)
                column += length
        return tokens, weights

    def spans(self, place: int) -> list[tuple[int, int]]:
        return self._spans[self._firsts[place] : self._firsts[place + 1]].tolist()


def blank(rows: int, seq_len: int, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Rows of padding: separators with no weight."""
    return np.full((rows, seq_len + 1), tokenizer.eos_id, tokenizer.dtype), np.zeros(
        (rows, seq_len), np.uint8
    )


def record_spans(dataset: Dataset) -> np.ndarray:
    """int64[records, 2]: where each record starts and stops."""
    edges = np.concatenate([[0], *dataset.document_ends()])
    return np.stack([edges[:-1], edges[1:]], axis=1)
