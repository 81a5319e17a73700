"""The changes of layout that would help a compiled plan most, judged by formula."""

from typing import Any

from treadle.experiments.plan.figures import Change, Figures, layout_of
from treadle.experiments.plan.formula import Sizes, guess
from treadle.experiments.plan.layouts import layouts
from treadle.research.model.weights import Weight

LEAST_GAIN = 1.05  # The formula cannot be trusted with less.
FEW_KEYS = 2
HEADROOM = 0.95  # Of the limit, since a peak is a guess too.


def advise(plan: Figures, weights: dict[str, Weight]) -> list[Change]:
    """Two at most: the best change of a few keys, and a larger one if that is clearly better.

    The formula gives only ratios to the plan's own layout, whose time and memory are the compiled step's.
    """
    sizes, layout = Sizes.of(plan.config, weights), plan.layout
    now = guess(sizes, plan.config, plan.cluster)
    state = (plan.weight_bytes + plan.optimizer_bytes) / now.state_bytes
    # The compiler's excess over the formula may be in any part, so a smaller one is not counted on.
    temporaries = max(1.0, plan.temporary_bytes / now.temporary_bytes)
    changes = []
    for config in layouts(plan.config, weights, plan.gpus, moved=FEW_KEYS):
        then = guess(sizes, config, plan.cluster)
        peak = state * then.state_bytes + temporaries * then.temporary_bytes
        keys = {key: value for key, value in layout_of(config).items() if value != layout[key]}
        if keys and peak <= HEADROOM * plan.limit_bytes:
            changes.append(Change(keys, now.seconds / then.seconds, round(peak)))

    chosen, to_beat = [], LEAST_GAIN if plan.fits else 0.0
    for among in ([each for each in changes if _size(each.overrides) <= FEW_KEYS], changes):
        # Each further key must earn its place.
        best = max(among, key=lambda each: each.speedup * 0.99 ** _size(each.overrides), default=None)
        if best and best.speedup >= to_beat:
            chosen.append(best)
            to_beat = LEAST_GAIN * best.speedup
    return chosen[::-1]


def _size(overrides: dict[str, Any]) -> int:
    return len(overrides.keys() - {"mesh.data"})  # It follows from the other axes.
