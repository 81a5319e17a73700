"""The tables of a trainer's shardings and collectives."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle.research.display.table import Table, escape_html
from treadle.terminal import count

if TYPE_CHECKING:
    from treadle.parallel.compiled.collectives import Collective
    from treadle.research.model.weights import Weight

MOST_DEVICES_DRAWN = 16


def sharding_table(weights: dict[str, Weight]) -> Table:
    rows = []
    for name, weight in weights.items():
        shard = weight.sharding.shard_shape(weight.shape)
        dimensions = (
            f"{axis or ''} {size}".strip() for axis, size in zip(weight.axes, weight.shape, strict=True)
        )
        splits = (
            f"{axis or f'dimension {index}'} over {over if isinstance(over, str) else ' × '.join(over)}"
            for index, (axis, over) in enumerate(zip(weight.axes, weight.sharding.spec, strict=False))
            if over
        )
        held = f"{' × '.join(map(str, shard))}, {count(math.prod(shard) * weight.dtype.itemsize)}B"
        role = weight.role + ", frozen" * (weight.parameter and not weight.trained)
        rows.append(
            (name, " × ".join(dimensions), ", ".join(splits) or "replicated", held, _Tiles(weight), role)
        )
    return Table(("weight", "shape", "split", "on each device", "", "role"), rows)


def collective_table(found: list[Collective]) -> Table:
    totals: dict[tuple[str, str], tuple[int, float]] = {}
    for each in (each for each in found if each.axes):  # XLA leaves some in whose groups are one device.
        runs, sent = totals.get(key := (each.op, " × ".join(each.axes)), (0, 0))
        totals[key] = runs + each.count, sent + each.sent_bytes
    ordered = sorted(totals.items(), key=lambda item: -item[1][1])
    rows = [(*key, runs, f"{count(sent)}B") for key, (runs, sent) in ordered]
    return Table(("collective", "over", "times a step", "sent by each device"), rows)


@dataclass
class _Tiles:
    """A picture of which devices hold each piece of a weight's last two dimensions."""

    weight: Weight

    def __str__(self) -> str:
        return ""

    def _repr_html_(self) -> str:
        sharding = self.weight.sharding
        if sharding.is_fully_replicated or sharding.num_devices > MOST_DEVICES_DRAWN:
            return ""
        holders: dict[tuple[int, ...], list[int]] = {}
        for number, index in enumerate(sharding.devices_indices_map(self.weight.shape).values()):
            holders.setdefault(tuple(part.start or 0 for part in index[-2:]), []).append(number)
        tiles = "".join(
            f'<span style="background:hsl({360 * numbers[0] // sharding.num_devices},60%,82%);color:#000;'
            f'padding:0 .6em;text-align:center">{escape_html(",".join(map(str, numbers)))}</span>'
            for _, numbers in sorted(holders.items())
        )
        columns = len({corner[-1] for corner in holders})
        return f'<div style="display:grid;gap:1px;grid-template-columns:repeat({columns},1fr)">{tiles}</div>'
