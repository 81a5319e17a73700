"""Rows of preference pairs: the chosen side as any record's row, and the rejected side beside it."""

from collections.abc import Sequence

import numpy as np

from treadle.data.chat.pairs import is_pair
from treadle.data.sampling.rows import Fit, RecordRows, Shift, TokenSource
from treadle.data.source import Arrays
from treadle.data.store.dataset import Dataset, chunks

SIDES = ("", "rejected_")
"""What comes before `inputs`, `targets` and `weights` in the names of each side's arrays."""


def holds_pairs(dataset: Dataset) -> bool:
    return any(is_pair(source.get("fields", ())) for source in dataset.manifest.get("sources", ()))


def pair_spans(dataset: Dataset, spans: np.ndarray) -> np.ndarray:
    """int64[pairs, 4]: where each starts, where its chosen reply starts and stops, and where it stops."""
    edges = _edges(dataset)
    reply, middle, _, end = edges[np.searchsorted(edges[:, 0], spans[:, 0])].T
    return np.stack([spans[:, 0], reply, middle, end], axis=1)


def fit_pairs(pairs: np.ndarray, seq_len: int) -> Fit:
    """As in TRL, a long side loses its end, and a pair whose prompt fills the row is left out."""
    start, reply, middle, end = pairs.T
    sides = np.stack([middle - start, end - middle])
    return Fit(sides.max(axis=0), reply - start <= seq_len, (sides > seq_len + 1).sum(axis=0))


class PairRows(TokenSource):
    def __init__(self, dataset: Dataset, pairs: np.ndarray, seq_len: int) -> None:
        """`pairs` is from `pair_spans`."""
        super().__init__(dataset.tokens, dataset.tokenizer, seq_len, masked=True)
        chosen, rejected = (
            RecordRows(dataset, pairs[:, ends], seq_len, pack=False) for ends in ([0, 2], [2, 3])
        )
        self._sides = dict(zip(SIDES, (chosen, rejected), strict=True))
        self.stages = [Shift(seq_len, masked=True, sides=SIDES)]
        self.tokens, self.count = chosen.tokens + rejected.tokens, chosen.count

    def read(self, places: Sequence[int]) -> Arrays:
        return {side + name: x for side, rows in self._sides.items() for name, x in rows.read(places).items()}

    def padding(self, rows: int) -> Arrays:
        return {side + name: x for side, own in self._sides.items() for name, x in own.padding(rows).items()}

    def spans(self, place: int) -> list[tuple[int, int]]:
        return self._sides[""].spans(place)


def _edges(dataset: Dataset) -> np.ndarray:
    """int64[pairs, 4]: where the chosen reply starts and stops, and then the rejected one."""
    assert dataset.mask is not None
    edges, last = [], np.zeros(1, np.uint8)
    for start, mask in chunks(dataset.mask):
        edges.append(start + np.flatnonzero(np.diff(mask, prepend=last)))
        last = mask[-1:]
    return np.concatenate([*edges, np.full(last[0], len(dataset.mask))]).reshape(-1, 4)
