"""Differences on a benchmark, whose noise comes from its items as well as from the seeds."""

import math
from collections.abc import Sequence

import numpy as np

from treadle.experiments.ablation.findings import (
    ALPHA,
    MOST_SEEDS,
    POWER,
    ROUNDING,
    Effect,
    paired_effect,
    t_quantile,
)
from treadle.experiments.ablation.results import RunResult
from treadle.research.evaluation import results
from treadle.research.evaluation.results import Result
from treadle.research.runs.metrics import TASKS
from treadle.terminal import count, plural


class TaskMetric:
    """A metric of `runs` that may be a task's, such as eval_acc/piqa. It is true if it is."""

    def __init__(self, name: str, runs: Sequence[RunResult]):
        self._metric, _, task = name.removeprefix("eval_").partition("/")
        stored = {run: results.read(run.path / TASKS / str(run.steps), task) for run in runs if task}
        self._results: dict[RunResult, Result] = {
            run: result
            for run, result in stored.items()
            if result and self._metric in result.higher_is_better
        }
        error = f"eval_{results.stderr_of(self._metric)}/{task}"
        self._logged = any(error in row for run in runs for row in run.last_rows)

    def __bool__(self) -> bool:
        return self._logged

    @property
    def higher_is_better(self) -> bool:
        return any(result.higher_is_better[self._metric] for result in self._results.values())

    @property
    def by_item(self) -> bool:
        return any(self._metric in result.terms for result in self._results.values())

    def warnings(self) -> list[str]:
        notes = []
        if len({(result.shots, result.chat) for result in self._results.values()}) > 1:
            notes.append("The runs were scored with different shots, or not all with a chat template.")
        if self._results and not self.by_item:
            notes.append(
                f"{self._metric} is no mean over items, so the intervals leave out the items' noise."
            )
        return notes

    def effect(
        self, runs: Sequence[Sequence[RunResult]], values: Sequence[Sequence[float]], comparisons: int
    ) -> Effect:
        """`runs` and their `values` are the baseline's and then the variant's, with the same seeds."""
        plain = paired_effect(values[0], values[1], comparisons)
        if not self or not runs[0]:
            return plain
        both = [self._results.get(run) for side in runs for run in side]
        if None in both:
            return Effect(plain.difference, note="a run has lost its items' results")
        scored = [result for result in both if result]
        ids = [np.array([item["id"] for item in result.items]) for result in scored]
        orders = [np.argsort(own_ids, kind="stable") for own_ids in ids]
        if not all(
            np.array_equal(ids[0][orders[0]], own[order]) for own, order in zip(ids, orders, strict=True)
        ):
            return Effect(plain.difference, note="scored on other items than the baseline")
        if not all(self._metric in result.terms for result in scored):
            return plain
        terms = [
            np.array(result.terms[self._metric], float)[order]
            for result, order in zip(scored, orders, strict=True)
        ]
        baseline, variant = np.split(np.array(terms), 2)
        return crossed_effect(baseline, variant, comparisons)


def crossed_effect(baseline_SxN: np.ndarray, variant_SxN: np.ndarray, comparisons: int) -> Effect:
    """The mean difference, where both the S seeds and the N items could have been others.

    A two-way analysis of variance parts the noise of each. Each part gets its own t quantile, and they add
    in squares (Banerjee's interval), which holds its level with as few as two seeds.
    """
    differences = variant_SxN - baseline_SxN
    (seeds, items), mean = differences.shape, float(differences.mean())
    differing = int((np.abs(differences) > ROUNDING * np.abs(baseline_SxN).mean()).any(0).sum())
    small = f"the benchmark is too small to tell: {plural(items, 'item')}"
    if items < 2:
        return Effect(mean, note=small)
    if not differing:
        return Effect(mean, (mean, mean), note="identical results on every item")
    by_seed, by_item = differences.mean(1), differences.mean(0)
    # Variances: of one seed's mean over these items, and of the mean over items that no seeds would lessen.
    of_seed, of_items = 0.0, float(by_item.var(ddof=1)) / items
    if seeds > 1:
        residual = ((differences - by_seed[:, None] - by_item + mean) ** 2).sum() / (seeds - 1) / (items - 1)
        of_seed = max(float(by_seed.var(ddof=1)), residual / items)
        of_items = max(0.0, of_items - residual / seeds / items)

    def reach(seeds: int, power: float = 0.5) -> float:
        """The smallest difference that is found with a chance of `power`."""
        quantiles = t_quantile([[max(seeds - 1, 1)], [items - 1]], [1 - ALPHA / 2 / comparisons, power])
        return math.hypot(*quantiles.sum(1) * np.sqrt([of_seed / seeds, of_items]))

    half = reach(seeds)
    interval = (mean - half, mean + half)
    if (
        2.0 ** (1 - differing) > ALPHA / comparisons
    ):  # Even if all go one way, a coin would do that too often.
        return Effect(mean, interval, note=f"{small}, of which {differing} differ")
    if abs(mean) > half:
        if seeds == 1:
            note = "more than the items' noise, but one seed shows no noise between seeds: add 2"
            return Effect(mean, interval, more_seeds=2, note=note)
        return Effect(mean, interval, sign=int(np.sign(mean)))
    enough = next((n for n in range(seeds + 1, MOST_SEEDS + 1) if reach(n, POWER) < abs(mean)), None)
    if enough:
        more = enough - seeds
        return Effect(
            mean, interval, more_seeds=more, note=f"about {plural(more, 'more seed')} would settle it"
        )
    if not of_items:
        return Effect(mean, interval, note=f"{MOST_SEEDS:,} seeds would not settle it")
    least = reach(MOST_SEEDS, POWER)
    needed = (
        f"; this one needs about {count(math.ceil(items * (least / mean) ** 2))}"
        if abs(mean) > least / 100
        else ""
    )
    return Effect(mean, interval, note=f"{small} show no difference under {least:.2g}{needed}")
