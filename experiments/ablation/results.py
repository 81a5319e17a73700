"""Reads sweeps and loose runs, and groups them into variants that differ only in seed."""

import functools
import json
import math
import os
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from treadle.errors import InputError
from treadle.experiments.ablation.folder import FAILURES, SweepFolder, Trial
from treadle.research.config.run import Config
from treadle.research.config.sections import from_tree
from treadle.research.loop.changes import settings, under
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.metrics import read_all_metrics
from treadle.storage import Location, is_url, locate

Source = str | os.PathLike[str]


class RunResult:
    def __init__(self, path: Location, trial: Trial | None = None):
        self.path, self._trial = path, trial
        self.config = RunFolder(path).stored_config() or {}
        self.facts = RunFolder(path).stored_facts() or {}
        self.seed = trial.seed if trial else self.config.get("seed", 0)
        self.rows = read_all_metrics(path)

    @functools.cached_property
    def steps(self) -> int:
        return self.config.get("steps") or max((row["step"] for row in self.rows), default=0)

    @functools.cached_property
    def failure(self) -> str | None:
        """How the run failed, if it did."""
        if self._trial and self._trial.status in FAILURES:
            cause = textwrap.shorten((self._trial.error or "").partition("\n")[0], 80, placeholder="…")
            return f"crashed: {cause}" if self._trial.status == "crashed" else "diverged"
        # A run outside a sweep has no record of its end, so its last rows are judged as the trainer did.
        limit, updates = self.config.get("max_skips", 5), [row for row in self.rows if "loss" in row]
        last = updates[-1]["step"] if updates else 0
        limit = min(limit, 2) if last == self.steps else limit
        skipped = {row["step"] for row in updates if row.get("skipped")}
        if any(all(end - back in skipped for back in range(limit)) for end in skipped) and not self.final(
            "eval_loss"
        ):
            return "diverged"
        return None

    def final(self, metric: str) -> float | None:
        """The metric after the last step: NaN if it was not finite, and None if it is not there."""
        for row in reversed(self.rows):
            if row["step"] >= self.steps and metric in row:
                return number(row[metric])
        return None

    def size(self, what: str, step: int | None = None) -> float:
        """The run's "steps", "tokens", "flops" or "parameters": in all, or up to `step`."""
        step = self.steps if step is None else step
        if what == "parameters":
            return self.facts.get("parameters", math.nan)
        tokens = self._shape.tokens(step) if self._shape else math.nan
        flops = tokens * self.facts.get("flops_per_token", math.nan)
        return {"steps": step, "tokens": tokens, "flops": flops}[what]

    @functools.cached_property
    def _shape(self) -> Config | None:
        """The keys that count tokens, and no others, so that no class of the user's need be imported."""

        def shape(keys: Any) -> Any:
            if not isinstance(keys, dict):
                return keys
            return {key: value for key, value in keys.items() if under(key, "steps", "batch_size", "seq_len")}

        if not self.config.keys() >= {"batch_size", "seq_len"}:
            return None
        history = {step: shape(entry) for step, entry in (self.config.get("history") or {}).items()}
        return from_tree(Config, shape(self.config) | {"history": history})


@dataclass
class VariantResults:
    """The runs of one variant, by seed."""

    name: str
    runs: dict[int, RunResult] = field(default_factory=dict)
    home: Location | None = None
    """The sweep or the folder of runs that it came from."""


def number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan


def read_groups(sources: Iterable[Source | Iterable[Source]]) -> list[VariantResults]:
    """The variants in the order given. A source is a trial, a run, a sweep, a folder of runs, or a list."""
    groups: dict[Any, VariantResults] = {}
    seen = set()
    repeats: Counter[Any] = Counter()
    for source, home in _runs_in(sources, functools.cache(_trials_by_path)):
        path = locate(source).absolute()
        if path.resolve() in seen:
            continue
        seen.add(path.resolve())
        if isinstance(source, Trial):
            run = RunResult(path, source)
            group = groups.setdefault(path.parent, VariantResults(source.variant, home=path.parent.parent))
        else:
            run = RunResult(path)
            experiment = home, _experiment(run)
            repeats[experiment, run.seed] += 1  # A second run with the same seed starts another group.
            group = groups.setdefault(
                (experiment, repeats[experiment, run.seed]), VariantResults("", home=home)
            )
        group.runs[run.seed] = run
    if not groups:
        raise InputError("There is nothing to compare. Give a sweep's folder, or the folders of runs.")
    return _with_distinct_names(list(groups.values()))


def _runs_in(
    sources: Iterable[Any], trials_of: Callable[[Location], dict[Location, Trial]]
) -> Iterator[tuple[Source, Location | None]]:
    def as_trial(path: Location) -> Source:
        """A sweep knows the name of a run inside it, and how it ended."""
        return trials_of(path.parent.parent).get(path, path)

    for source in sources:
        if isinstance(source, Trial):
            yield source, None
        elif isinstance(source, str | os.PathLike):
            path = locate(source).absolute()
            if SweepFolder(path).exists():
                yield from ((trial, None) for trial in SweepFolder(path).trials())
            elif (path / "config.json").is_file():
                yield as_trial(path), None
            elif inside := [file.parent for file in path.glob("*/config.json")]:
                yield from ((as_trial(run), path) for run in cast(list[Location], sorted(inside)))
            else:
                problem = "holds no run and no sweep" if path.is_dir() else "is not a folder"
                raise InputError(f"{path} {problem}. Give the --out folder of a sweep or of a run.")
        elif isinstance(source, Iterable):
            yield from _runs_in(source, trials_of)
        else:
            raise InputError(f"Cannot compare {source!r}. Give what sweep returned, or paths of folders.")


def _trials_by_path(sweep: Location) -> dict[Location, Trial]:
    return {trial.path: trial for trial in SweepFolder(sweep).trials()}


def is_seed(key: str) -> bool:
    """A branch with another seed keeps its trunk's in its history."""
    return bool(re.fullmatch(r"(history\.\d+\.)?seed", key))


def _experiment(run: RunResult) -> str:
    """The same text for runs that differ only in seed."""
    keys = {key: value for key, value in settings(run.config).items() if not is_seed(key)}
    described = json.dumps([keys, run.facts.get("data", run.config.get("data")), run.facts.get("frozen")])
    return json.dumps(json.loads(described, parse_int=float), sort_keys=True)  # So that 1 equals 1.0.


def _with_distinct_names(groups: list[VariantResults]) -> list[VariantResults]:
    places = {}
    parents = Counter(next(iter(group.runs.values())).path.parent for group in groups)
    for group in groups:
        paths = [run.path for run in group.runs.values()]
        if group.name:
            places[id(group)] = (*paths[0].parent.parent.parts, group.name)
            continue
        # Runs such as muon-seed0 and muon-seed1, or muon/0 and muon/1, are called muon.
        shared = os.path.commonprefix([str(path) for path in paths])  # noqa: RUF071 (Letters are meant.)
        stem = re.sub(r"((?<![a-z])(s|seed))?[-_=]?$", "", shared).rstrip("-_.,/ ") if paths[1:] else shared
        # What runs in two buckets share may be no URL.
        place = (
            locate(stem)
            if is_url(stem) and stem.startswith(f"{[paths[0], *paths[0].parents][-1]}/")
            else Path(stem)
        )
        places[id(group)] = place.parts or paths[0].parts
        if parents[place] > (paths[0].parent == place):  # Another group's runs are there too.
            places[id(group)] = paths[0].parts
    endings = Counter(place[-n:] for place in places.values() for n in range(1, len(place) + 1))
    for group in groups:
        own = places[id(group)]
        depth = next((n for n in range(1, len(own)) if endings[own[-n:]] == 1), 0)
        group.name = "/".join(own[-depth:]) if depth else str(next(iter(group.runs.values())).path)
    return groups
