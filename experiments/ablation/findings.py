"""What a comparison found: paired t intervals with Bonferroni's correction, as numbers and as a table."""

import dataclasses
import functools
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from treadle.errors import InputError, suggest
from treadle.experiments.ablation.results import VariantResults
from treadle.experiments.ablation.space import Axis
from treadle.research.config.sections import spell
from treadle.research.display.table import DisplayTable
from treadle.research.loop.changes import under
from treadle.storage import Location
from treadle.terminal import plural, printable

ALPHA = 0.05
"""The chance that a comparison claims any difference at all, where there is none."""
POWER = 0.8
MOST_SEEDS = 1000
ROUNDING = 1e-5
"""Relative differences below this come from the order of sums, as on another mesh, and mean nothing."""
MOST_ROWS = 20
"""Of the table in a terminal or a notebook. A file has them all."""
ONE_SEED, UNPAIRED = "one seed shows no noise: add 2", "no finished seed in common with the baseline"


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
        return Effect(note=UNPAIRED)
    differences = np.subtract(variant, baseline)
    mean, rounding = float(differences.mean()), ROUNDING * float(np.abs(baseline).mean())
    identical = np.abs(differences).max() <= rounding
    if pairs == 1:
        return Effect(mean, more_seeds=2, note=ONE_SEED)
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


def t_quantile(degrees: Any, share: Any) -> Any:
    from scipy import special  # It is slow to import, and a search with one seed has no use for it.

    return special.stdtrit(degrees, share)


def _critical(seeds: int, comparisons: int) -> float:
    return float(t_quantile(seeds - 1, 1 - ALPHA / 2 / comparisons))


@functools.cache
def _detectable(seeds: int, comparisons: int) -> float:
    """The smallest difference, in deviations of a pair's, that is found with a chance of POWER."""
    return (_critical(seeds, comparisons) + float(t_quantile(seeds - 1, POWER))) / seeds**0.5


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
    """One of baseline, better, worse, inconclusive, pruned and failed."""
    more_seeds: int | None
    """About how many more would settle an inconclusive case."""
    note: str
    values: dict[int, float]
    """The metric by seed."""
    changes: dict[str, Any]
    """The keys of the experiment that differ from the baseline's."""
    other_changes: list[str]
    """What else differs: the user's code, the starting weights, a frozen model or the training data."""
    rank: int | None = None
    """From 1, the best. None if it failed, was pruned or has no result yet."""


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
    axes: list[Axis] = field(default_factory=list)
    """The keys that the variants differ in."""
    scored_by: str | None = None
    """The metric of the rungs' scores."""
    search: Location | None = None
    """The sweep's folder, if all the variants are of one whose leaders can be confirmed."""
    confirmation: "Findings | None" = None
    """The leaders and the baseline on fresh seeds, once `confirm` has trained them."""

    def __getitem__(self, name: str) -> Variant:
        return self.variants[index_of(name, [variant.name for variant in self.variants])]

    def __repr__(self) -> str:
        return "\n".join([self.text(), *(f"Warning: {printable(warning)}" for warning in self.warnings)])

    def text(self) -> str:
        """The head of the table and what follows from it, without the warnings."""
        shown = self.ranked(MOST_ROWS)
        lines = [repr(self.table(shown)), *self.left_out(shown), self.caption, *self.differences_of(shown)]
        if self.confirmation:
            lines += ["", "On fresh seeds:", repr(self.confirmation.table()), ""]
        return printable("\n".join([*lines, *self.conclusions]))

    def ranked(self, most: int | None = None) -> list[Variant]:
        """The best first, and then the pruned by how far they got. The baseline is always among `most`."""

        def place(pair: tuple[Variant, VariantResults]) -> tuple[float, ...]:
            variant, group = pair
            if variant.rank:
                return 0, variant.rank
            if variant.verdict == "failed":
                return (2,)
            rungs, score = group.standing()
            return 1, -rungs, -score if self.higher_is_better else score

        order = [variant for variant, _ in sorted(zip(self.variants, self.groups, strict=True), key=place)]
        return [x for n, x in enumerate(order) if most is None or n < most or x.name == self.baseline]

    @property
    def best(self) -> str | None:
        """The name of the best variant: on the fresh seeds alone, if there is a confirmation."""
        if self.confirmation:
            return self.confirmation.best
        return next((variant.name for variant in self.variants if variant.rank == 1), None)

    @property
    def edges(self) -> dict[str, str]:
        """The keys whose best value is at the "low" or the "high" end of those that were tried."""
        best = self.best
        return {axis.key: side for axis in self.axes if best and (side := axis.edge(best))}

    @property
    def conclusions(self) -> list[str]:
        """Sentences that name the best variant, and say how far to trust that."""
        if (best := self.best) is None or len(self.variants) == 1:
            return []
        judge = self.confirmation or self
        winner, seeds = judge[best], " on fresh seeds" if self.confirmation else ""
        sentences = [f"Best{seeds}: {best}, with {self.metric} {judge.show(winner.mean, '')}."]
        if self.confirmation and winner.verdict == "better":
            sentences[0] += " It is better than the baseline."
        elif self.confirmation and winner.verdict == "inconclusive":
            sentences[0] += " Its lead over the baseline is not established."
        if self.search and not self.confirmation and len(self.variants) > 2:
            sentences.append(
                f"The best of {len(self.variants)} is flattered by its seeds. For a verdict from fresh ones: "
                f"treadle sweep --confirm 3 --out {shlex.quote(str(self.search))}"
            )
        edges = self.edges
        return sentences + [axis.advice(best) for axis in self.axes if axis.key in edges]

    @property
    def caption(self) -> str:
        direction = f"{'Higher' if self.higher_is_better else 'Lower'} is better."
        if self._reason_for_no_verdicts == ONE_SEED:
            return f"{direction} One seed shows no noise, so there is a ranking and no verdict."
        if self._reason_for_no_verdicts:
            return f"{direction} The baseline has no final result, so there is a ranking and no verdict."
        return (
            f"{direction} Differences are paired by seed{' and by item' if self.by_item else ''}, "
            "and the intervals hold for all variants at once."
        )

    @functools.cached_property
    def _reason_for_no_verdicts(self) -> str | None:
        """If it is the same for all of several variants, it is said once and not on every row."""
        notes = {x.note for x in self.variants if x.rank and x.name != self.baseline}
        return notes.pop() if notes in ({ONE_SEED}, {UNPAIRED}) and len(self.variants) > 2 else None

    @property
    def differences(self) -> list[str]:
        """A sentence for each variant that differs from the baseline in more than its name says."""
        return self.differences_of(self.variants)

    def differences_of(self, variants: list[Variant]) -> list[str]:
        sentences = []
        for variant in variants:
            named = [word.partition("=")[0] for word in variant.name.split() if "=" in word]
            keys = [f"{key}={spell(x)}" for key, x in variant.changes.items() if not under(key, *named)]
            if listed := ", ".join([*keys, *variant.other_changes]):
                sentences.append(f"{variant.name} differs from {self.baseline} in {listed}.")
        return sentences

    def left_out(self, shown: list[Variant]) -> list[str]:
        """A sentence on the variants that are not `shown`, if there are any."""
        names = {variant.name for variant in shown}
        verdicts = [variant.verdict for variant in self.variants if variant.name not in names]
        kinds = [f"{verdicts.count(kind)} {kind}" for kind in ("pruned", "failed") if kind in verdicts]
        which = f" ({', '.join(kinds)})" if kinds else ""
        return [f"… and {len(verdicts)} more{which}. A saved report has them all."] if verdicts else []

    def show(self, value: float | None, sign: str = "+") -> str:
        """A number, with as many decimals as the means need."""
        return "" if value is None else f"{value:{sign},.{self._decimals}f}"

    @functools.cached_property
    def _decimals(self) -> int:
        numbers = [abs(variant.mean) for variant in self.variants if variant.mean] or [1]
        return max(0, 4 - math.floor(math.log10(max(min(numbers), 1e-9))))

    def table(self, variants: list[Variant] | None = None) -> DisplayTable:
        """Of these `variants`, or of all with the best first."""
        rows, common = [], self._reason_for_no_verdicts
        for variant in self.ranked() if variants is None else variants:
            is_other = variant.name != self.baseline
            rows.append(
                (
                    variant.name,
                    "" if variant.verdict == "pruned" else len(variant.values),
                    self.show(variant.mean, ""),
                    self.show(variant.difference) if is_other else "",
                    " to ".join(map(self.show, variant.interval or ())) if is_other else "",
                    "" if common and variant.verdict == "inconclusive" else variant.verdict,
                    "" if common and variant.note in (ONE_SEED, UNPAIRED) else variant.note,
                )
            )
        columns = ("variant", "seeds", self.metric, "difference", "95% interval", "verdict", "note")
        optional = ("difference", "95% interval", "note") if common else ("note",)
        kept = [n for n, name in enumerate(columns) if name not in optional or any(row[n] for row in rows)]
        return DisplayTable([columns[n] for n in kept], [[row[n] for n in kept] for row in rows])

    def to_dict(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "higher_is_better": self.higher_is_better,
            "baseline": self.baseline,
            "best": self.best,
            "edges": self.edges,
            "variants": [*map(dataclasses.asdict, self.variants)],
            "confirmation": self.confirmation.to_dict() if self.confirmation else None,
            "warnings": self.warnings,
        }


def index_of(name: str, names: list[str]) -> int:
    if name not in names:
        raise InputError(f"There is no variant {name}. {suggest(name, names)}")
    return names.index(name)
