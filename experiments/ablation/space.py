"""The keys that a search varied, and whether its best values lie at the edges of what it tried."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from treadle.experiments.ablation.variants import BASELINE
from treadle.research.config.sections import spell

NEAR = 0.1
"""Among many values, the share of their range at each end that counts as its edge."""
MANY = 12


@dataclass(frozen=True)
class Axis:
    key: str
    values: dict[str, Any]
    """By variant."""

    @property
    def is_numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values.values())

    @cached_property
    def tried(self) -> list[float]:
        """The numbers in order. An unchanged config, which a random search adds, is no part of the range."""
        return sorted({value for name, value in self.values.items() if name != BASELINE})

    @property
    def is_logarithmic(self) -> bool:
        """Whether the values lie more evenly on that scale."""
        if not self.is_numeric or len(self.tried) < 3 or min(self.values.values()) <= 0:
            return False
        if len(self.tried) > MANY and self.tried[-1] < 20 * self.tried[0]:  # Random draws could say either.
            return False
        linear = statistics.fmean(self._place(x, False) for x in self.tried)
        logarithmic = statistics.fmean(self._place(x, True) for x in self.tried)
        return abs(logarithmic - 0.5) < abs(linear - 0.5)

    def edge(self, name: str) -> str | None:
        """Which end that variant's value is at, if any: low or high. Of two values, either would be."""
        if not self.is_numeric or len(self.tried) < 3 or name not in self.values:
            return None
        place = self._place(self.values[name], self.is_logarithmic)
        margin = NEAR if len(self.tried) > MANY else 0
        if place <= margin and self.values[name] != 0:  # Most keys cannot go below zero.
            return "low"
        return "high" if place >= 1 - margin else None

    def advice(self, name: str) -> str:
        side, best = self.edge(name), self.values[name]
        tried = f"{spell(min(best, self.tried[0]))} to {spell(max(best, self.tried[-1]))}"
        return (
            f"The best {self.key}, {spell(best)}, is at the {side} edge of what was tried, {tried}. "
            f"Try {side}er values."
        )

    def _place(self, value: float, logarithmic: bool) -> float:
        """0 at the lowest value that was tried, and 1 at the highest."""
        tried = self.tried
        low, high, value = (math.log(x) if logarithmic else x for x in (tried[0], tried[-1], value))
        return (value - low) / (high - low)


def axes_of(configs: Mapping[str, dict[str, Any]], changes: Mapping[str, Iterable[str]]) -> list[Axis]:
    """The keys in the variants' names, or for a name that has none, the keys that it `changes`."""
    keys: dict[str, None] = {}
    for name in configs:
        named = [word.partition("=")[0] for word in name.split() if "=" in word]
        keys |= dict.fromkeys(named or changes[name])
    axes = [Axis(key, {name: _at(tree, key) for name, tree in configs.items() if tree}) for key in keys]
    return [axis for axis in axes if len(set(map(repr, axis.values.values()))) > 1]


def _at(tree: Any, key: str) -> Any:
    for name in key.split("."):
        if isinstance(tree, list):
            tree = {str(index): item for index, item in enumerate(tree)}
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree
