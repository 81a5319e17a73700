"""Fill in the middle (Bavarian and others, 2022): a row's middle moves to its end, after its suffix."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import treadle

PREFIX, SUFFIX, MIDDLE, END = 257, 258, 259, 256  # New ids, after the bytes and the separator.


@dataclass(frozen=True)
class FillInTheMiddle:
    rate: float = 0.5

    def build(self) -> Any:
        def transform(row: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
            if rng.random() >= self.rate:
                return row
            text = row["inputs"][:-3]  # Inputs and targets hold one more token, and four are added.
            prefix, middle, suffix = np.split(text, np.sort(rng.integers(len(text) + 1, size=2)))
            tokens = np.r_[PREFIX, prefix, SUFFIX, suffix, MIDDLE, middle, END].astype(text.dtype)
            return {"inputs": tokens[:-1], "targets": tokens[1:]}

        return transform


def recipe() -> treadle.Config:
    return treadle.recipe("tiny").override({"data.transform": FillInTheMiddle(), "model.vocab_size": 260})
