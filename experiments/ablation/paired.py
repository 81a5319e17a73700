"""The paired t interval, corrected for the number of variants by Bonferroni's rule."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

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
    return Effect(
        mean, interval, more_seeds=more, note=f"about {more} more seed{'s' * (more > 1)} would settle it"
    )


def _critical(seeds: int, comparisons: int) -> float:
    return float(special.stdtrit(seeds - 1, 1 - ALPHA / 2 / comparisons))


@functools.cache
def _detectable(seeds: int, comparisons: int) -> float:
    """The smallest difference, in deviations of a pair's, that is found with a chance of POWER."""
    return (_critical(seeds, comparisons) + float(special.stdtrit(seeds - 1, POWER))) / seeds**0.5
