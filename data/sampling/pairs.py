"""Rows of preference pairs: the chosen side as any record's row, and then the rejected side."""

from collections.abc import Sequence

import numpy as np

from treadle.data.chat.pairs import is_pair
from treadle.data.sampling.rows import Block, Records
from treadle.data.store.dataset import Dataset, chunks
from treadle.errors import InputError
from treadle.terminal import warn


def holds_pairs(dataset: Dataset) -> bool:
    return any(is_pair(source.get("fields", ())) for source in dataset.manifest.get("sources", ()))


class PairRows(Records):
    """As in TRL, a long side loses its end, and a pair whose prompt fills the row is left out."""

    def __init__(self, dataset: Dataset, spans: np.ndarray, seq_len: int, name: str) -> None:
        edges = _edges(dataset)
        reply, middle, _, end = edges[np.searchsorted(edges[:, 0], spans[:, 0])].T
        starts, stops = np.stack([spans[:, 0], middle]), np.stack([middle, end])
        long, useless = (stops - starts > seq_len + 1).any(0), reply - spans[:, 0] > seq_len
        if long.any():
            fix = f"seq_len={(stops - starts).max() - 1} would fit them all."
            if useless.all():
                raise InputError(f"In {name}, every prompt is longer than seq_len={seq_len}. {fix}")
            warn(
                f"{long.sum():,} of {len(spans):,} pairs in {name} are longer than seq_len={seq_len}: "
                f"{long.sum() - useless.sum():,} are cut short at the end, and {useless.sum():,} are left "
                f"out because the prompt fills the row. {fix}"
            )
        chosen, rejected = np.stack([starts, np.minimum(stops, starts + seq_len + 1)], 2)[:, ~useless]
        super().__init__(dataset, chosen, seq_len, pack=False)
        self._rejected = Records(dataset, rejected, seq_len, pack=False)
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
