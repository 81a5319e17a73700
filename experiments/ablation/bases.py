"""The runs that a sweep's trials start from.

The sweep keeps each one's checkpoint in OUT/.base/, as a run of its own. So trials that start later, or are
added later, start from the same weights, however far the run has trained on.
"""

from collections.abc import Iterable
from typing import Any

from treadle.code.digests import digest
from treadle.errors import InputError
from treadle.research.config.run import Config
from treadle.research.inference.loading import open_source
from treadle.research.inference.origin import open_origin
from treadle.research.loop import identity
from treadle.research.runs.index import saved_steps
from treadle.research.runs.source import Run
from treadle.storage import Location


class Bases:
    def __init__(self, out: Location) -> None:
        self._out = out

    def kept(self, config: Config) -> str | None:
        """What to read in place of `init_from`, if the sweep has a copy."""
        folder = self._folder(config)
        if not config.init_from or not (steps := saved_steps(folder)):
            return None
        checkpoint = folder / "checkpoints" / str(steps[-1])
        return str(
            checkpoint / "weights" if config.init_from.rstrip("/").endswith("/weights") else checkpoint
        )

    def check(self, configs: Iterable[Config]) -> None:
        """Refuses a base that another model has replaced."""
        for config in {config.init_from: config for config in configs}.values():
            copy = self.kept(config)
            if copy and identity.other_start(config, identity.start_of(open_origin(config, copy))):
                raise InputError(
                    f"{config.init_from} is not the model that the trials in {self._out} started from. "
                    "Choose another --out, or restore that model."
                )

    def keep(self, configs: dict[str, Config], identities: dict[str, Any]) -> None:
        """Takes hold of the checkpoints that these variants were examined with. It needs the sweep's lock."""
        for name, config in configs.items():
            start = identities[name]["models"].get("init_from")
            if not start or "step" not in start or not config.init_from:
                continue
            source = open_source(self.kept(config) or config.init_from)
            assert isinstance(source, Run)
            if source.step != start["step"]:
                raise InputError(f"{config.init_from} saved a step as the sweep began. Repeat the command.")
            if not self.kept(config):
                source.copy_to(self._folder(config))

    def _folder(self, config: Config) -> Location:
        return self._out / ".base" / digest(config.init_from)
