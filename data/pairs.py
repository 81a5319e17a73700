"""Batches of preference pairs: the chosen side as any row of text, and the rejected side beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.data.chat.pairs import PAIR, is_pair
from treadle.data.config import DataConfig
from treadle.data.corpus import BatchSource, holds_pairs
from treadle.data.sampling.batches import Array, Batches, Evaluation, Training, token_arrays, widen
from treadle.data.sampling.rows import Block, Records, Rows
from treadle.data.store.dataset import Dataset, chunks
from treadle.data.toy_pairs import toy_pairs
from treadle.errors import InputError
from treadle.terminal import warn

SIDES = ("", "rejected_")
"""What comes before `inputs`, `targets` and `weights` in the names of each side's arrays."""


def pair_arrays(seq_len: int) -> dict[str, Array]:
    return {side + name: each for side in SIDES for name, each in token_arrays(seq_len, True).items()}


class _Halved(Batches):
    """Its rows are read as both sides end to end, and then parted."""

    def __init__(self, *given: Any, seq_len: int, **options: Any) -> None:
        super().__init__(*given, seq_len=2 * seq_len + 1, **options)  # type: ignore[call-arg]
        self._side = seq_len

    @property
    def arrays(self) -> dict[str, Array]:
        return pair_arrays(self._side)

    def read_arrays(self, index: int, rows: range) -> dict[str, np.ndarray]:
        whole, halves = widen(self.read(index, rows)), (slice(self._side), slice(-self._side, None))
        return {
            side + name: x[:, half]
            for side, half in zip(SIDES, halves, strict=True)
            for name, x in whole.items()
        }


class _Training(_Halved, Training):
    pass


class _Evaluation(_Halved, Evaluation):
    pass


class PairRows(Records):
    """Its `spans` are the chosen sides'."""

    def __init__(self, dataset: Dataset, sides: np.ndarray, seq_len: int) -> None:
        """`sides` is int64[pairs, 2, 2]: the start and stop of each."""
        super().__init__(dataset, sides[:, 0], seq_len, pack=False)
        self._rejected = Records(dataset, sides[:, 1], seq_len, pack=False)
        self.tokens += self._rejected.tokens

    def read(self, places: Sequence[int]) -> Block:
        (first, ours), (second, theirs) = super().read(places), self._rejected.read(places)
        assert ours is not None and theirs is not None
        return np.hstack([first, second]), np.hstack([ours, np.zeros_like(ours[:, :1]), theirs])


@dataclass(frozen=True)
class PairSource(BatchSource):
    training, evaluation = _Training, _Evaluation

    def arrays(self, seq_len: int, *, held_out: bool = False) -> dict[str, Array]:
        return pair_arrays(seq_len)

    def settled(self, config: DataConfig) -> DataConfig:
        if config.pack:
            raise InputError("Each side of a preference pair needs a row of its own. Set data.pack=false.")
        fields = config.text_field or ",".join(PAIR)
        if not is_pair(fields.split(",")):
            raise InputError(f"data.text_field={fields} names no pair. Give PROMPT,CHOSEN,REJECTED, or none.")
        return replace(config, text_field=fields, train=toy_pairs() if config.train is None else config.train)

    def check(self, dataset: Dataset) -> None:
        if not holds_pairs(dataset):
            raise InputError(
                f"{dataset.name} does not hold preference pairs. Give records with `chosen` and `rejected`, "
                f"or prepare them with --text-field {','.join(PAIR)}."
            )

    def records(self, dataset: Dataset, spans: np.ndarray, seq_len: int, pack: bool, name: str) -> Rows:
        """As in TRL, a long side loses its end, and a pair whose prompt fills the row is left out."""
        edges = _edges(dataset)
        reply, middle, _, end = edges[np.searchsorted(edges[:, 0], spans[:, 0])].T
        starts, stops = np.stack([spans[:, 0], middle], 1), np.stack([middle, end], 1)
        long, useless = (stops - starts > seq_len + 1).any(1), reply - spans[:, 0] > seq_len
        if long.any():
            fix = f"seq_len={(stops - starts).max() - 1} would fit them all."
            if useless.all():
                raise InputError(f"In {name}, every prompt is longer than seq_len={seq_len}. {fix}")
            warn(
                f"{long.sum():,} of {len(spans):,} pairs in {name} are longer than seq_len={seq_len}: "
                f"{long.sum() - useless.sum():,} are cut short at the end, and {useless.sum():,} are left "
                f"out because the prompt fills the row. {fix}"
            )
        sides = np.stack([starts, np.minimum(stops, starts + seq_len + 1)], 2)
        return PairRows(dataset, sides[~useless], seq_len)


def _edges(dataset: Dataset) -> np.ndarray:
    """int64[pairs, 4]: where the chosen reply starts and stops, and then the rejected one."""
    assert dataset.mask is not None
    found, last = [], np.zeros(1, np.uint8)
    for start, mask in chunks(dataset.mask):
        found.append(start + np.flatnonzero(np.diff(mask, prepend=last)))
        last = mask[-1:]
    return np.concatenate([*found, np.full(last[0], len(dataset.mask))]).reshape(-1, 4)
