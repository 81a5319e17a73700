"""Finds the largest spike in a run's metrics, and shows what a replay learned of it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from treadle.data.describe import origin_of
from treadle.errors import InputError
from treadle.research.display.table import DisplayTable, escape_html
from treadle.terminal import printable

RECENT_ROWS = 5
SHOWN_ROWS = 8
SHOWN_TEXT = 300


def largest_spike(rows: Sequence[dict[str, Any]], changes: Sequence[int] = ()) -> int:
    """The first step that was skipped, or else the one whose loss most exceeds that of the rows before.

    No step is compared with a row from before one of the `changes`, which are planned.
    """
    rows = [row for row in rows if "loss" in row]
    if skipped := [row["step"] for row in rows if row.get("skipped") or row["loss"] is None]:
        return skipped[0]
    rises = {}
    for at, row in enumerate(rows[1:], 1):
        step = row.get("loss_max_step", row["step"])
        since = max((change for change in changes if change < step), default=0)
        recent = [each["loss"] for each in rows[max(0, at - RECENT_ROWS) : at] if each["step"] > since]
        if recent:
            # While the loss falls fast, the median lags. The last row then bounds what counts as a rise.
            rises[step] = row.get("loss_max", row["loss"]) - min(statistics.median(recent), recent[-1])
    if max(rises.values(), default=0) <= 0:
        raise InputError(
            "The logged loss never rises, so there is no spike to find. Name a step with --step."
        )
    return max(rises, key=rises.__getitem__)


@dataclass(frozen=True, repr=False)
class Spike:
    """One step of a run, replayed. It shows itself as a report."""

    step: int
    checkpoint: int
    """The step that the replay began from. At 0, it began from the first weights."""
    steps: list[dict[str, Any]]
    """This step and those around it: `step`, `loss`, `grad_norm`, `update_norm` and the `logged_loss`."""
    rows: list[dict[str, Any]]
    """The batch's rows, the largest `gradient_share` first. Each has its `loss`, `text` and `documents`."""
    sizes: dict[str, dict[str, dict[str, float]]]
    """By layer or weight, and then by diagnostic: its `value`, and the `usual` one of the steps around."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return "\n\n".join(f"{printable(words)}\n{table or ''}".rstrip() for words, table in self._sections())

    def _repr_html_(self) -> str:
        return "".join(
            f'<p style="white-space:pre-wrap">{escape_html(words)}</p>{table._repr_html_() if table else ""}'
            for words, table in self._sections()
        )

    def _sections(self) -> list[tuple[str, DisplayTable | None]]:
        start = f"the checkpoint of step {self.checkpoint:,}" if self.checkpoint else "the first weights"
        measures = ("loss", "logged_loss", "grad_norm", "update_norm")
        steps = [
            (
                f"{each['step']:,}{' *' * (each['step'] == self.step)}",
                *(_number(each[name]) for name in measures),
            )
            for each in self.steps
        ]
        rows = [
            (
                each["row"],
                _number(each["loss"]),
                _number(each["grad_norm"]),
                f"{share:z.0%}" if math.isfinite(share := each["gradient_share"]) else None,
                origin_of(_worst(each)),
            )
            for each in self.rows[:SHOWN_ROWS]
        ]
        kinds = list(dict.fromkeys(kind for each in self.sizes.values() for kind in each))
        sizes = [
            (part, *(_beside_usual(each.get(kind)) for kind in kinds)) for part, each in self.sizes.items()
        ]
        first, losses = self.rows[0], [each["loss"] for each in self.rows]
        text = _worst(first)["text"]
        text = text[:SHOWN_TEXT] + "…" * (len(text) > SHOWN_TEXT)
        return [
            (f"Step {self.step:,}, replayed from {start}:", DisplayTable(("step", *measures), steps)),
            (
                f"Its rows, by their share of the gradient ({len(rows)} of {len(self.rows):,}). "
                f"The median row's loss is {_number(statistics.median(losses))}.",
                DisplayTable(("row", "loss", "grad_norm", "share", "worst document"), rows),
            ),
            (
                "Its layers, and each size as a multiple of its median in the steps around:",
                DisplayTable(("", *kinds), sizes),
            ),
            (
                f"Row {first['row']}, from {origin_of(_worst(first))}:\n{text}",
                None,
            ),
        ]


def badness(value: float) -> float:
    """For sorting, where NaN is worst of all."""
    return math.inf if math.isnan(value) else value


def _worst(row: dict[str, Any]) -> dict[str, Any]:
    return max(row["documents"], key=lambda each: badness(each["excess_nats"]))


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.4g}"


def _beside_usual(size: dict[str, float] | None) -> str | None:
    if size is None:
        return None
    return f"{size['value']:.3g}" + (f" ({size['value'] / size['usual']:.1f}×)" if size["usual"] > 0 else "")
