"""The coordinate check of muP: a few updates should move each layer's output equally far at any width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import InputError, suggest
from treadle.experiments.ablation.ladder import widths_at
from treadle.research.config import sections
from treadle.research.config.run import Config
from treadle.research.display.table import DisplayTable, escape_html
from treadle.research.model.options import groups_of
from treadle.research.training.optimizer import ScheduleConfig

TOLERANCE = 0.25  # Of a slope: halfway to the 0.5 of a missing square root.
Sizes = dict[str, list[float]]


@dataclass(frozen=True, repr=False)
class CoordinateCheck:
    """Root mean squares by part of the model, one for each width. It shows itself as a table."""

    widths: list[int]
    steps: int
    start: Sizes
    """Of the outputs before training."""
    change: Sizes
    """Of what the updates added to them."""

    def slope(self, sizes: Sequence[float]) -> float:
        """The power of the width that sizes grow with. Zeros have 0, and sizes that overflowed have inf."""
        import numpy as np

        if not np.isfinite(sizes).all():
            return math.inf
        return float(np.polyfit(np.log(self.widths), np.log(sizes), 1)[0]) if all(sizes) else 0.0

    def verdict(self, part: str) -> str:
        """Outputs may start ever smaller, as muP's logits do."""
        slope = self.slope(self.change[part])
        if self.slope(self.start[part]) > TOLERANCE:
            return "starts larger"
        if abs(slope) > TOLERANCE:
            return "grows" if slope > 0 else "shrinks"
        return "steady" if all(self.change[part]) else "does not move"

    @property
    def holds(self) -> bool:
        verdicts = {*map(self.verdict, self.change)}
        return verdicts - {"does not move"} == {"steady"}

    def to_dict(self) -> dict[str, Any]:
        parts = {
            part: {
                "start": self.start[part],
                "change": sizes,
                "slope": self.slope(sizes),
                "verdict": self.verdict(part),
            }
            for part, sizes in self.change.items()
        }
        return {"holds": self.holds, "widths": self.widths, "steps": self.steps, "parts": parts}

    def plot(self) -> Any:
        """Each part's change against the width. Under muP the lines are level."""
        from treadle.research.display.figures import Figure

        figure = Figure()
        axes = figure.subplots()
        for part, sizes in self.change.items():
            axes.loglog(self.widths, sizes, "ko--" if part == "logits" else "o-", label=part)
        axes.set(xlabel="width", ylabel=f"RMS of the change in {self.steps} steps")
        axes.set_xticks(self.widths, list(map(str, self.widths)))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper", ncols=1 + len(self.change) // 16)
        return figure

    def __repr__(self) -> str:
        return f"{self._table()}\n{self._conclusion()}"

    def _repr_html_(self) -> str:
        return f"{self._table()._repr_html_()}<p>{escape_html(self._conclusion())}</p>"

    def _table(self) -> DisplayTable:
        rows = [
            (part, *(f"{size:.3g}" for size in sizes), f"{self.slope(sizes):+.2f}", self.verdict(part))
            for part, sizes in self.change.items()
        ]
        return DisplayTable(
            (f"change in {self.steps} steps", *(f"width {width}" for width in self.widths), "slope", ""), rows
        )

    def _conclusion(self) -> str:
        if self.holds:
            return f"muP holds: every slope is within ±{TOLERANCE}."
        return (
            "muP does not hold. Start at the first part that is not steady, and check its weights' roles and "
            "initial sizes (docs/guides/diagnostics.md)."
        )


def coordinate_check(
    config: Config,
    widths: Iterable[int] | None = None,
    *,
    keys: Sequence[str] = (),
    steps: int = 5,
    mup: bool = True,
) -> CoordinateCheck:
    """Trains `config` for `steps` at its peak rate, at each width: by default 1, 2 and 4 times its own.

    For a model of your own, `keys` lists the keys that grow in proportion, with the width first. By default
    that is `model.width`. `optim.mup_width` is the config's own width unless it is set, or `mup` is False.
    """
    if config.init_from:
        raise InputError("A coordinate check needs new weights at each width. Set init_from=none.")
    if steps < 1:
        raise InputError(f"steps={steps} moves nothing. Use 3 to 10.")
    flat, named = sections.flatten(config.to_dict()), list(keys) or ["model.width"]
    for key in (key for key in named if type(flat.get(key)) is not int):
        sizes = [key for key, value in flat.items() if type(value) is int and key.startswith("model.")]
        raise InputError(
            f"{key} is no size in this config. Name the width with --keys. {suggest(key, sizes)}"
        )
    own = flat[named[0]]
    widths = sorted({own, 2 * own, 4 * own} if widths is None else {*widths})
    if len(widths) < 2 or widths[0] < 1:
        raise InputError("A slope needs two or more widths above 0, such as --widths 64,128,256.")
    config, configs = config.at(0), []
    for width in widths:
        sizes_now = {key: max(1, round(flat[key] * width / own)) for key in named}
        tuned = (
            {"optim.mup_width": (flat["optim.mup_width"] or own) if mup else None}
            if "optim.mup_width" in flat
            else {"own_mup_width": config.own_mup_width if mup else None}
        )
        if keys or not groups_of(config.model):
            wide = config.override(sizes_now | tuned)
        else:
            wide = config.override(widths_at(config.model, width) | tuned)
        configs.append(
            replace(wide, steps=steps, schedule=ScheduleConfig("constant", warmup=0), diagnostics_every=0)
        )
    from treadle.research.analysis.movement import movement

    starts, changes = zip(*map(movement, configs), strict=True)
    start, change = (
        {part: [seed[part] for seed in by_seed] for part in by_seed[0]} for by_seed in (starts, changes)
    )
    return CoordinateCheck(widths, steps, start, change)
