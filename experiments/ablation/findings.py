"""What a comparison found: paired t intervals with Bonferroni's correction, as numbers and as a table."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from treadle.errors import InputError, suggest
from treadle.experiments.ablation.results import VariantResults
from treadle.research.config.sections import spell
from treadle.research.display.table import DisplayTable
from treadle.research.loop.changes import under
from treadle.terminal import plural, printable

ALPHA = 0.05
"""The chance that a comparison claims any difference at all, where there is none."""
POWER = 0.8
MOST_SEEDS = 1000
ROUNDING = 1e-5
"""Relative differences below this come from the order of sums, as on another mesh, and mean nothing."""


@dataclass(frozen=True)
class Effect:
    difference: float | None = None
    interval: tuple[float, float] | None = None
    sign: int = 0
    """+1 or -1 if the difference is established, and otherwise 0."""
    more_seeds: int | None = None
    note: str = ""


def paired_effect(baseline: Sequence[float], variant: Sequence[float], comparisons: int) -> Effect:
    """`variant` minus `baseline`, whose entries share seeds, as one of so many `comparisons`."""
    pairs = len(baseline)
    if not pairs:
        return Effect(note="no finished seed in common with the baseline")
    differences = np.subtract(variant, baseline)
    mean, rounding = float(differences.mean()), ROUNDING * float(np.abs(baseline).mean())
    identical = np.abs(differences).max() <= rounding
    if pairs == 1:
        return Effect(mean, more_seeds=2, note="one seed shows no noise: add 2")
    if not identical and np.ptp(baseline) == np.ptp(variant) == 0:
        return Effect(mean, note="every seed gave the same result, so the noise is unknown")
    deviation = float(differences.std(ddof=1))
    half = _critical(pairs, comparisons) * deviation / pairs**0.5
    interval = (mean - half, mean + half)
    if identical:
        return Effect(mean, interval, note="identical results")
    if abs(mean) > half:
        return Effect(mean, interval, sign=int(np.sign(mean)))
    # The seeds with which a difference and a noise like those seen would be found four times in five.
    seeds = range(pairs + 1, MOST_SEEDS + 1)
    enough = next((n for n in seeds if _detectable(n, comparisons) * deviation < abs(mean)), None)
    if enough is None:
        return Effect(mean, interval, note=f"{MOST_SEEDS:,} seeds would not settle it")
    more = enough - pairs
    return Effect(mean, interval, more_seeds=more, note=f"about {plural(more, 'more seed')} would settle it")


def _critical(seeds: int, comparisons: int) -> float:
    return float(special.stdtrit(seeds - 1, 1 - ALPHA / 2 / comparisons))


@functools.cache
def _detectable(seeds: int, comparisons: int) -> float:
    """The smallest difference, in deviations of a pair's, that is found with a chance of POWER."""
    return (_critical(seeds, comparisons) + float(special.stdtrit(seeds - 1, POWER))) / seeds**0.5


@dataclass(frozen=True)
class Variant:
    """One line of a comparison. A number that cannot be known is None."""

    name: str
    mean: float | None
    """Of the metric after the last step, over the seeds that finished."""
    difference: float | None
    """This variant minus the baseline, averaged over the seeds that both finished."""
    interval: tuple[float, float] | None
    """Of the difference. All of a comparison's intervals hold together, 95 times in 100."""
    verdict: str
    """One of baseline, better, worse, inconclusive and failed."""
    more_seeds: int | None
    """About how many more would settle an inconclusive case."""
    note: str
    values: dict[int, float]
    """The metric by seed."""
    changes: dict[str, Any]
    """The keys of the experiment that differ from the baseline's."""
    other_changes: list[str]
    """What else differs: the user's code, the starting weights, a frozen model or the training data."""


@dataclass(frozen=True, repr=False)
class Findings:
    """A verdict on each variant, and the runs behind them."""

    metric: str
    higher_is_better: bool
    baseline: str
    variants: list[Variant]
    warnings: list[str]
    groups: list[VariantResults] = field(compare=False)
    by_item: bool = False
    """Whether the intervals count the noise of a benchmark's items."""

    def __getitem__(self, name: str) -> Variant:
        return self.variants[index_of(name, [variant.name for variant in self.variants])]

    def __repr__(self) -> str:
        warnings = (f"Warning: {printable(warning)}" for warning in self.warnings)
        return "\n".join([repr(self.table()), *map(printable, [self.caption, *self.differences]), *warnings])

    @property
    def caption(self) -> str:
        return (
            f"{'Higher' if self.higher_is_better else 'Lower'} is better. "
            f"Differences are paired by seed{' and by item' if self.by_item else ''}, "
            "and the intervals hold for all variants at once."
        )

    @property
    def differences(self) -> list[str]:
        """A sentence for each variant that differs from the baseline in more than its name says."""
        sentences = []
        for variant in self.variants:
            named = [word.partition("=")[0] for word in variant.name.split() if "=" in word]
            keys = [f"{key}={spell(x)}" for key, x in variant.changes.items() if not under(key, *named)]
            if listed := ", ".join([*keys, *variant.other_changes]):
                sentences.append(f"{variant.name} differs from {self.baseline} in {listed}.")
        return sentences

    def table(self) -> DisplayTable:
        numbers = [abs(variant.mean) for variant in self.variants if variant.mean] or [1]
        decimals = max(0, 4 - math.floor(math.log10(max(min(numbers), 1e-9))))

        def show(value: float | None, sign: str = "+") -> str:
            return "" if value is None else f"{value:{sign},.{decimals}f}"

        rows = [
            (
                variant.name,
                len(variant.values),
                show(variant.mean, ""),
                "" if variant.name == self.baseline else show(variant.difference),
                "" if variant.name == self.baseline else " to ".join(map(show, variant.interval or ())),
                variant.verdict,
                variant.note,
            )
            for variant in self.variants
        ]
        columns = ("variant", "seeds", self.metric, "difference", "95% interval", "verdict", "note")
        kept = None if any(variant.note for variant in self.variants) else -1
        return DisplayTable(columns[:kept], [row[:kept] for row in rows])

    def to_dict(self) -> dict[str, Any]:
        head = {"metric": self.metric, "higher_is_better": self.higher_is_better, "baseline": self.baseline}
        return head | {"variants": [*map(dataclasses.asdict, self.variants)], "warnings": self.warnings}


def index_of(name: str, names: list[str]) -> int:
    if name not in names:
        raise InputError(f"There is no variant {name}. {suggest(name, names)}")
    return names.index(name)
