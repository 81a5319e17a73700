"""A source of another kind than text."""

import numpy as np

from treadle.data.sampling.batches import Evaluation
from treadle.data.source import Copy, Source


class RandomRows(Source):
    """Whole numbers below `most`, in the arrays that are given."""

    def __init__(self, arrays, count, most):
        self.stages, self.count, random = [Copy(arrays)], count, np.random.default_rng(0)
        self._rows = {
            name: random.integers(most, size=(count, *each.shape)).astype(each.dtype)
            for name, each in arrays.items()
        }

    def read(self, places):
        return {name: x[places] for name, x in self._rows.items()}

    def padding(self, rows):
        return {name: np.zeros_like(x[:rows]) for name, x in self._rows.items()} | {"weights": np.zeros(rows)}


def random_batches(arrays, *, batch_size, count, most):
    return Evaluation(RandomRows(arrays, batch_size * count, most), batch_size=batch_size, mixed=False)
