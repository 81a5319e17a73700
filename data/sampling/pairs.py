"""Rows of preference pairs: the chosen side as any record's row, and then the rejected side."""

from collections.abc import Sequence

import numpy as np

from treadle.data.chat.pairs import is_pair
from treadle.data.sampling.fit import Fit
from treadle.data.sampling.rows import Block, Records
from treadle.data.store.dataset import Dataset, chunks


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


class PairRows(Records):
    def __init__(self, dataset: Dataset, pairs: np.ndarray, seq_len: int) -> None:
        """`pairs` is from `pair_spans`."""
        super().__init__(dataset, pairs[:, [0, 2]], seq_len, pack=False)
        self._rejected = Records(dataset, pairs[:, 2:], seq_len, pack=False)
        self.tokens += self._rejected.tokens

    def read(self, places: Sequence[int]) -> Block:
        """Rows of twice the tokens."""
        (first, ours), (second, theirs) = super().read(places), self._rejected.read(places)
        assert ours is not None and theirs is not None
        return np.hstack([first, second]), np.hstack([ours, np.zeros_like(ours[:, :1]), theirs])


def _edges(dataset: Dataset) -> np.ndarray:
    """int64[pairs, 4]: where the chosen reply starts and stops, and then the rejected one."""
    assert dataset.mask is not None
    found, last = [], np.zeros(1, np.uint8)
    for start, mask in chunks(dataset.mask):
        found.append(start + np.flatnonzero(np.diff(mask, prepend=last)))
        last = mask[-1:]
    return np.concatenate([*found, np.full(last[0], len(dataset.mask))]).reshape(-1, 4)
