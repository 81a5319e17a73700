"""The `rewind` policy. It sees every step's loss, so logging, saving and restarts do not bear on it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from treadle.errors import Diverged
from treadle.parallel.cluster import group
from treadle.research.config.run import Config
from treadle.research.loop.changes import planned_changes
from treadle.research.runs.checkpoints import Checkpoints
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.index import saved_steps
from treadle.storage import Location
from treadle.terminal import warn

USUAL = "usual_loss"
"""The name under which a checkpoint keeps the recent average of the loss."""
_KEPT = 0.9  # What a step keeps of that average.


class Rewound(Exception):
    """The steps since the newest checkpoint are void, and the run must be opened again."""

    def __init__(self, rewinds: tuple[tuple[int, int], ...]) -> None:
        self.rewinds = rewinds


@dataclass(frozen=True)
class Skip:
    step: int
    sign: str
    """What was seen, in words."""
    first: int
    """The first step whose batch is to be skipped."""
    batches: int


class Watch:
    def __init__(self, config: Config, usual: float | None) -> None:
        self._config, self._usual = config, usual
        self._changes = planned_changes(config)

    @property
    def memory(self) -> dict[str, float]:
        return {} if self._usual is None else {USUAL: self._usual}

    def first_spike(self, losses: Iterable[tuple[int, float]]) -> Skip | None:
        """Takes in the next steps' losses, with NaN for a step that was not finite."""
        config = self._config
        for step, loss in losses:
            policy, usual = config.at(step - 1).rewind, self._usual
            if not policy:
                self._usual = None
                continue
            if any(0 < step - change <= policy.settle for change in self._changes):
                self._usual = usual = None  # The loss is finding a new level, and its average starts afresh.
            sign = f"Step {step:,} was not finite" if math.isnan(loss) else ""
            if usual is not None and loss > usual + policy.margin:
                sign = f"The loss of step {step:,} was {loss:.4g}, against a recent {usual:.4g}"
            if sign and len(config.rewinds) < policy.times:
                # It stops short of the last change of config, since a branch has no checkpoint before that.
                first = max(step - policy.before, 1 + max(start for start in config.eras if start < step))
                already = sum(count for done, count in config.skips.items() if first <= done < step)
                return Skip(step, sign, first, step - first + 1 + policy.after + already)
            if not math.isnan(loss):
                self._usual = loss if usual is None else _KEPT * usual + (1 - _KEPT) * loss
                if sign:
                    warn(f"{sign}. Training goes on, since rewind.times={policy.times} is used up.")
        return None


def rewind(spike: Skip, config: Config, path: Location, checkpoints: Checkpoints) -> Config:
    """Leaves the run's newest checkpoint before the skip, and records the skip in its config."""
    checkpoints.wait()
    steps = group.once(lambda: saved_steps(path))
    if steps and steps[0] >= spike.first:
        raise Diverged(
            f"{spike.sign}, and no checkpoint is left from before step {spike.first:,} to rewind to. Lower "
            "rewind.before and repeat the command, or keep more with checkpoint.keep."
        )
    checkpoints.remove_from(spike.first)
    config = replace(config, rewinds=(*config.rewinds, (spike.first, spike.batches)))
    group.once(lambda: RunFolder(path).amend({"rewinds": config.rewinds}))
    warn(
        f"{spike.sign}. Rewinding to step {checkpoints.newest or 0:,}, and skipping "
        f"{spike.batches:,} batch{'es' if spike.batches > 1 else ''} at step {spike.first:,}."
    )
    return config
