"""Cuts a dataset into rows, as its kind asks: running text, records, pairs, or records with images.

A part of a dataset is given by its ranges, int64[n, 2]: starts and stops, in order. Each record is a range.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np

from treadle.data.sampling.order import epoch_keys, permute
from treadle.data.sampling.pairs import PairRows, fit_pairs, holds_pairs, pair_spans
from treadle.data.sampling.rows import (
    RecordRows,
    Ring,
    Sliding,
    TokenSource,
    check_losses,
    fit_records,
    record_spans,
)
from treadle.data.store.dataset import Dataset
from treadle.errors import InputError

if TYPE_CHECKING:
    from treadle.data.images.rows import Decode, ImageRows


_OWN_VALIDATION = "or give validation data of its own (--val-data)"


class Cutter(ABC):
    def __init__(self, dataset: Dataset, seq_len: int) -> None:
        self.dataset, self._seq_len = dataset, seq_len

    @abstractmethod
    def whole(self) -> np.ndarray:
        """The ranges of all that rows can hold."""

    @abstractmethod
    def split(self, holdout: float, first: Dataset | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The ranges to train on, and those held out. They are chosen in the text's `first` tokens."""

    @abstractmethod
    def training(self, ranges: np.ndarray, pack: bool) -> TokenSource: ...

    @abstractmethod
    def evaluation(self, ranges: np.ndarray, stride: int) -> TokenSource: ...


def cutter_for(dataset: Dataset, seq_len: int, decode: "Decode | None", max_lost: float) -> Cutter:
    """It refuses records of which more than `max_lost` do not fit."""
    if dataset.mask is None:
        return _Text(dataset, seq_len)
    if holds_pairs(dataset):
        return _Pairs(dataset, seq_len, max_lost)
    if not dataset.images:
        return _Records(dataset, seq_len, max_lost)
    if not decode:
        raise InputError(
            f"{dataset.name} has images, and the model has no vision encoder. Use the recipe vision-tiny, "
            "set model.vision, or prepare the text alone."
        )
    return _WithImages(dataset, seq_len, max_lost, decode)


class _Text(Cutter):
    def whole(self) -> np.ndarray:
        return np.array([[0, len(self.dataset.tokens)]])

    def split(self, holdout: float, first: Dataset | None = None) -> tuple[np.ndarray, np.ndarray]:
        train, held = self.whole(), self.whole()[:0]
        if holdout:
            first = first or self.dataset
            train, held = (_same_text(ranges, first, self.dataset) for ranges in split_text(first, holdout))
        tokens, seq_len = int(np.diff(train).sum()), self._seq_len
        if tokens <= seq_len or (holdout and np.diff(held).sum() < 2):
            raise InputError(
                f"{self.dataset.name} is too short: it has {tokens:,} tokens to train on, and "
                f"seq_len={seq_len} needs {seq_len + 1:,}. Add text, lower seq_len, "
                f"{_OWN_VALIDATION if holdout else 'or check the path'}."
            )
        return train, held

    def training(self, ranges: np.ndarray, pack: bool) -> TokenSource:
        return Ring(self.dataset.tokens.select(ranges.tolist()), self.dataset.tokenizer, self._seq_len)

    def evaluation(self, ranges: np.ndarray, stride: int) -> TokenSource:
        if len(tokens := self.dataset.tokens.select(ranges.tolist())) < 2:
            raise InputError(f"{self.dataset.name} is too short: it has no token to predict. Add text.")
        return Sliding(tokens, self.dataset.tokenizer, self._seq_len, stride)


class _Records(Cutter):
    """Their losses are judged before any are held out, so that one `seq_len` suits both parts."""

    def __init__(self, dataset: Dataset, seq_len: int, max_lost: float) -> None:
        super().__init__(dataset, seq_len)
        self._spans = record_spans(dataset)
        self._kept = self._fitting(max_lost)

    def whole(self) -> np.ndarray:
        return self._spans[self._kept]

    def split(self, holdout: float, first: Dataset | None = None) -> tuple[np.ndarray, np.ndarray]:
        name = self.dataset.name
        if not holdout:
            return self.whole(), self._spans[:0]
        if len(self._spans) < 2:
            raise InputError(
                f"{name} has one record, and validation needs another. Add more, {_OWN_VALIDATION}."
            )
        held = held_records(
            record_spans(first) if first and first is not self.dataset else self._spans, holdout
        )
        for part, chosen in (("training", ~held), ("held-out", held)):
            if not self._kept[chosen].any():
                raise InputError(
                    f"No record in the {part} part of {name} fits a row. Raise seq_len, {_OWN_VALIDATION}."
                )
        return self._spans[self._kept & ~held], self._spans[self._kept & held]

    def training(self, ranges: np.ndarray, pack: bool) -> TokenSource:
        return RecordRows(self.dataset, ranges, self._seq_len, pack)

    def evaluation(self, ranges: np.ndarray, stride: int) -> TokenSource:
        return self.training(ranges, pack=False)

    def _fitting(self, max_lost: float) -> np.ndarray:
        """Which records are kept."""
        fit = fit_records(self.dataset, self._spans, self._seq_len)
        check_losses(self.dataset, fit, self._seq_len, max_lost)
        return fit.kept


class _Pairs(_Records):
    def training(self, ranges: np.ndarray, pack: bool) -> TokenSource:
        pairs = self._pairs[np.searchsorted(self._spans[:, 0], ranges[:, 0])]
        return PairRows(self.dataset, pairs, self._seq_len)

    def _fitting(self, max_lost: float) -> np.ndarray:
        self._pairs = pair_spans(self.dataset, self._spans)
        fit = fit_pairs(self._pairs, self._seq_len)
        check_losses(self.dataset, fit, self._seq_len, max_lost, "pairs")
        return fit.kept


class _WithImages(_Records):
    def __init__(self, dataset: Dataset, seq_len: int, max_lost: float, decode: "Decode") -> None:
        self._decode = decode
        super().__init__(dataset, seq_len, max_lost)

    def training(self, ranges: np.ndarray, pack: bool) -> "ImageRows":
        from treadle.data.images.rows import ImageRows

        return ImageRows(self.dataset, ranges, self._seq_len, pack, self._decode)

    def _fitting(self, max_lost: float) -> np.ndarray:
        fit, advice = self.training(self._spans, pack=False).fit()
        check_losses(self.dataset, fit, self._seq_len, max_lost, other_fix=advice)
        return fit.kept


MOST_TOKENS = 2**22


def split_text(dataset: Dataset, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """The ranges of training and of validation tokens, each int64[n, 2].

    Validation takes whole documents from up to 64 evenly spaced places, since a corpus is often sorted
    by origin. Where the documents are too long for that, it takes the end.
    """
    total = len(dataset.tokens)
    size = min(total - int((total - 1) * (1 - fraction)), MOST_TOKENS)
    candidates = (_edges(dataset, size // places, places) for places in (64, 32, 16, 8, 4, 2, 1))
    edges = next(filter(None, candidates), [total - size, total])
    return np.array([0, *edges[:-1]]).reshape(-1, 2), np.array(edges).reshape(-1, 2)


def _same_text(positions: np.ndarray, first: Dataset, dataset: Dataset) -> np.ndarray:
    """Where positions in the tokens of `first` lie in `dataset`, which has its documents in other tokens."""
    if first.identity == dataset.identity:
        return positions
    was, now = (np.concatenate([[0], *one.document_ends()]) for one in (first, dataset))

    def moved(position: int) -> int:
        if was[document := np.searchsorted(was, position)] == position:
            return now[document]
        size = first.tokenizer.byte_lengths()[first.tokens.read(position, was[document] - position)].sum()
        start = max(now[document - 1], now[document] - size - 1)
        rest = dataset.tokenizer.byte_lengths()[dataset.tokens.read(start, now[document] - start)]
        return now[document] - np.count_nonzero(np.cumsum(rest[::-1]) <= size)

    return np.vectorize(moved, [np.int64])(positions)


def _edges(dataset: Dataset, size: int, places: int) -> list[int] | None:
    """The starts and stops of runs of whole documents of about `size` tokens, if there are such."""
    total, edges = len(dataset.tokens), []

    def run(place: int) -> tuple[int | None, int | None]:
        stop = total if place == places else _document_edge(dataset, total * place // places, size // 4)
        return stop and _document_edge(dataset, stop - size, size // 4), stop

    for start, stop in dataset.tokens.map(run, range(1, places + 1)):
        if not start or not stop:
            return None
        edges += [start, stop]
    return edges


def _document_edge(dataset: Dataset, position: int, reach: int) -> int | None:
    first = max(0, position - reach)
    nearby = dataset.tokens.read(first, position + reach - first)
    edges = first + 1 + np.flatnonzero(nearby == dataset.tokenizer.eos_id)
    return int(edges[np.abs(edges - position).argmin()]) if len(edges) else None


def held_records(spans: np.ndarray, fraction: float) -> np.ndarray:
    """bool[records]: which are for validation. `spans` is int64[records, 2]."""
    count = max(1, round(len(spans) * min(fraction, MOST_TOKENS / spans[-1, 1])))
    held = np.zeros(len(spans), bool)
    held[permute(np.arange(count), len(spans), epoch_keys(0, "holdout", np.zeros(1)))] = True
    return held
