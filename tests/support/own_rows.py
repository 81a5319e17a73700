"""Sources and models of a user's, which take no tokens."""

from dataclasses import dataclass

import numpy as np
from flax import nnx

import treadle
from treadle.research.loop.corpus import open_data

GIVEN = {}
"""What `Given` builds, by name."""


@dataclass(frozen=True)
class Given:
    name: str = "rows"

    def build(self):
        return GIVEN[self.name]


def given(rows, name="rows"):
    GIVEN[name] = rows
    return Given(name)


class Points:
    """Row i is a point that i fixes. `faults` has other rows, or exceptions to raise."""

    def __init__(self, count=50, first=0, faults=None):
        self.count, self.first, self.faults, self.asked = count, first, faults or {}, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.asked.append(index)
        if isinstance(fault := self.faults.get(index), Exception):
            raise fault
        x = np.sin((self.first + index) * np.arange(1.0, 4.0))
        return fault or {"id": self.first + index, "x": x, "y": x.sum()}


@dataclass(frozen=True)
class Line:
    def build(self, rngs):
        return nnx.Linear(3, 1, rngs=rngs)


@dataclass(frozen=True)
class Squares:
    def build(self):
        def objective(model, batch):
            return treadle.mean((model.module(batch["x"])[:, 0] - batch["y"]) ** 2)

        return objective


SETTINGS = {"steps": 12, "batch_size": 8, "log_every": 1, "model": Line(), "objective": Squares()}


def config(train, changes=None):
    settings = SETTINGS | {"data.train": train, "data.feed": "numpy"}
    return treadle.Config().override(settings).override(changes or {})


def corpus(train, changes=None):
    return open_data(config(train, changes))


def drawn(batches, steps, name="id"):
    return np.concatenate([batches.host_batch(index)[name] for index in range(steps)]).tolist()
