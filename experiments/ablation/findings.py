"""What a comparison found, as numbers and as a table."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import InputError, suggest
from treadle.experiments.ablation.results import VariantResults
from treadle.research.display.table import DisplayTable
from treadle.terminal import printable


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
        warnings = (f"Warning: {printable(each)}" for each in self.warnings)
        return "\n".join([repr(self.table()), printable(self.caption), *warnings])

    @property
    def caption(self) -> str:
        return (
            f"{'Higher' if self.higher_is_better else 'Lower'} is better. "
            f"Differences are paired by seed{' and by item' * self.by_item}, "
            "and the intervals hold for all variants at once."
        )

    def table(self) -> DisplayTable:
        numbers = [abs(each.mean) for each in self.variants if each.mean] or [1]
        decimals = max(0, 4 - math.floor(math.log10(max(min(numbers), 1e-9))))

        def show(value: float | None, sign: str = "+") -> str:
            return "" if value is None else f"{value:{sign},.{decimals}f}"

        rows = [
            (
                each.name,
                len(each.values),
                show(each.mean, ""),
                "" if each.name == self.baseline else show(each.difference),
                "" if each.name == self.baseline else " to ".join(map(show, each.interval or ())),
                each.verdict,
                each.note,
            )
            for each in self.variants
        ]
        columns = ("variant", "seeds", self.metric, "difference", "95% interval", "verdict", "note")
        kept = None if any(each.note for each in self.variants) else -1
        return DisplayTable(columns[:kept], [row[:kept] for row in rows])

    def to_dict(self) -> dict[str, Any]:
        head = {"metric": self.metric, "higher_is_better": self.higher_is_better, "baseline": self.baseline}
        return head | {"variants": [*map(dataclasses.asdict, self.variants)], "warnings": self.warnings}


def index_of(name: str, names: list[str]) -> int:
    if name not in names:
        raise InputError(f"There is no variant {name}. {suggest(name, names)}")
    return names.index(name)
