"""A sweep whose variants are branches of one trunk.

The sweep keeps each checkpoint that it needs in OUT/.trunk/, as a run of its own. So trials that start
later, or are added later, do not depend on what the trunk still holds.
"""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from treadle.errors import InputError
from treadle.experiments.ablation.variants import Changes, expand
from treadle.research.config.run import Config
from treadle.research.config.sections import flatten
from treadle.research.loop.trunk import Trunk, fork, is_replaced, locate, open_trunk
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.index import saved_steps
from treadle.research.training.optimizer import ScheduleConfig
from treadle.storage import Location


class Branches:
    """`changes` apply to every variant. With `cooldowns`, each length leaves the trunk at its own step."""

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        changes: Changes,
        cooldowns: Iterable[int | str] | None,
        out: Location,
    ) -> None:
        self._checkpoint, self._changes, self._kept = checkpoint, changes, out / ".trunk"
        self._lengths = None if cooldowns is None else list(cooldowns)
        self._trunks: dict[str, Trunk] = {}
        self._trunk = open_trunk(checkpoint, min(self._kept.glob("*"), default=None))
        eras = self._trunk.config.eras
        self.base = eras[max(eras)].override(changes)
        """The trunk's newest settings with the changes, and without its history."""

    def expand(self, grid: Changes | None, **design: Any) -> tuple[dict[str, Config], list[int]]:
        """As `variants.expand`, with the config of a branch for each variant."""
        if design.get("ladder") is not None:
            raise InputError("A branch keeps its trunk's model, so it has no --ladder. Try --cooldowns.")
        if any(isinstance(variant, Config) for variant in (design.get("variants") or {}).values()):
            raise InputError("A variant of a branch is a dictionary of changes, and not a whole config.")
        if self._lengths is not None:
            if "steps" in {*(grid or {}), *self._changes} or design.get("samples"):
                raise InputError("--cooldowns lists each run's `steps`. Leave out `steps` and --samples.")
            grid = {"steps": self._lengths, **(grid or {})}
        return expand(self.base, grid, derive=self._derive, **design)

    def trunk(self, config: Config) -> Trunk:
        """Where the variant with this config leaves the trunk."""
        limit = None if self._lengths is None else _decay_start(config)
        name = "checkpoint" if limit is None else f"by-{limit}"
        if name not in self._trunks:
            kept = self._kept / name
            begun = saved_steps(kept) or limit is None
            trunk = (
                open_trunk(self._checkpoint, kept) if begun else self._last_stable(limit or 0, config.steps)
            )
            self._trunks[name] = replace(trunk, copy=kept)
        return self._trunks[name]

    def check(self, configs: Iterable[Config]) -> None:
        """Refuses a trunk that another run has replaced."""
        for trunk in {trunk.copy: trunk for trunk in map(self.trunk, configs)}.values():
            if trunk.copy and is_replaced(trunk, trunk.copy):
                raise InputError(
                    f"{trunk.path} is not the run that the trials in {self._kept.parent} branched from. "
                    "Choose another --out, or restore that run."
                )

    def keep(self, configs: Iterable[Config]) -> None:
        """Takes hold of these variants' checkpoints. It is for rank 0, under the sweep's lock."""
        for trunk in map(self.trunk, configs):
            assert trunk.copy
            fork(replace(trunk, copy=None), trunk.config, RunFolder(trunk.copy))

    def _derive(self, base: Config, own: Changes) -> Config:
        changes, plain = {**self._changes, **own}, base.override(own)
        if self._lengths is not None:
            if not isinstance(plain.schedule, ScheduleConfig):
                raise InputError("--cooldowns needs a built-in schedule. With yours, sweep `steps` instead.")
            if "schedule.decay_steps" not in flatten(changes):
                changes["schedule.decay_steps"] = round(plain.schedule.decay * plain.steps)
        trunk = self.trunk(self.base.override(changes))
        return trunk.continued(changes)

    def _last_stable(self, limit: int, length: int) -> Trunk:
        """The newest checkpoint up to `limit`, from before the trunk's own decay."""
        path, named = locate(self._checkpoint)
        config, steps = self._trunk.config, saved_steps(path) if named is None else [named]
        usable = [step for step in steps if step <= min(limit, _decay_start(config.at(step - 1)))]
        if not usable:
            raise InputError(
                f"A cooldown to step {length:,} needs a checkpoint from step {limit:,} or earlier, from "
                f"before the trunk's own decay. {path} offers {', '.join(map(str, steps)) or 'none'}. Train "
                "the trunk with schedule.kind=constant and checkpoint.keep_every, or lower schedule.decay."
            )
        return open_trunk(path / "checkpoints" / str(usable[-1]))


def describe(trunk: Trunk) -> str:
    """How a sweep's index names a variant's trunk."""
    return f"step {trunk.step} of {trunk.path}"


def kept_trunk(sweep: Location, description: str | None) -> Trunk | None:
    """The trunk that `describe` named, as that sweep keeps it. None for a variant that is no branch."""
    if description is None:
        return None
    for kept in (sweep / ".trunk").glob("*"):
        if begun := RunFolder(kept).stored_branch():
            trunk = replace(open_trunk(begun["trunk"], kept), copy=kept)
            if describe(trunk) == description:
                return trunk
    raise InputError(f"{sweep / '.trunk'} has lost {description}. Repeat the sweep, which keeps it again.")


def _decay_start(config: Config) -> int:
    ours = isinstance(config.schedule, ScheduleConfig)
    return config.steps - (config.schedule.decay_length(config.steps) if ours else 0)
