"""Batches of preference pairs: the chosen side as any row of text, and the rejected side beside it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.data.chat.pairs import PAIR, is_pair
from treadle.data.config import DataConfig
from treadle.data.corpus import BatchSource
from treadle.data.sampling.batches import Array, Batches, Evaluation, Training, token_arrays, widen
from treadle.data.sampling.pairs import holds_pairs
from treadle.data.store.dataset import Dataset
from treadle.data.toy_pairs import toy_pairs
from treadle.errors import InputError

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


@dataclass(frozen=True)
class PairSource(BatchSource):
    training = _Training
    evaluation = _Evaluation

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
