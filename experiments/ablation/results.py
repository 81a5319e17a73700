"""Reads sweeps and loose runs, and groups them into variants that differ only in seed."""

import functools
import itertools
import json
import math
import os
import re
import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from treadle.code.digests import edited
from treadle.errors import InputError
from treadle.experiments.ablation.folder import FAILURES, SweepFolder, Trial
from treadle.migrations import names_a_class
from treadle.research.config.run import Config, batch_shape
from treadle.research.config.sections import flatten
from treadle.research.loop import identity
from treadle.research.loop.changes import settings
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.metrics import read_all_metrics, read_last_metrics
from treadle.storage import Location, is_url, locate

Source = str | os.PathLike[str]


class RunResult:
    def __init__(self, path: Location, trial: Trial | None = None):
        self.path, self.record = path, trial.read() if trial else None
        self.seed = trial.seed if trial else self.config.get("seed", 0)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return RunFolder(self.path).stored_config() or {}

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        return RunFolder(self.path).stored_facts() or {}

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        return read_all_metrics(self.path)

    @functools.cached_property
    def last_rows(self) -> list[dict[str, Any]]:
        """Those of the last step that it logged, which cost no more to read in a long run."""
        return read_last_metrics(self.path)

    @property
    def reached(self) -> int:
        """The steps that it has done. A trial that stopped between two rows of metrics knows its own."""
        if self.record and self.record.step and self.record.status != "started":
            return self.record.step
        return self.last_rows[-1]["step"] if self.last_rows else 0

    @property
    def scores(self) -> dict[int, float]:
        return self.record.values if self.record else {}

    @property
    def is_pruned(self) -> bool:
        """A pruned trial that was then trained to its end by hand is finished."""
        if not self.record or self.record.status != "pruned":
            return False
        return self.record.rung is None or not any(row["step"] >= self.steps for row in self.last_rows)

    @functools.cached_property
    def steps(self) -> int:
        return self.config.get("steps") or max((row["step"] for row in self.last_rows), default=0)

    @functools.cached_property
    def failure(self) -> str | None:
        """How the run failed, if it did."""
        if self.record and self.record.status in FAILURES:
            cause = textwrap.shorten((self.record.error or "").partition("\n")[0], 80, placeholder="…")
            return f"crashed: {cause}" if self.record.status == "crashed" else "diverged"
        if self.record or self.final("eval_loss"):
            return None
        # A run outside a sweep has no record of its end, so its last rows are judged as the trainer did.
        limit, updates = self.config.get("max_skips", 5), [row for row in self.rows if "loss" in row]
        last = updates[-1]["step"] if updates else 0
        limit = min(limit, 2) if last == self.steps else limit
        skipped = {row["step"] for row in updates if row.get("skipped")}
        if any(all(end - back in skipped for back in range(limit)) for end in skipped):
            return "diverged"
        return None

    def final(self, metric: str) -> float | None:
        """The metric after the last step: NaN if it was not finite, and None if it is not there."""
        for row in reversed(self.last_rows):
            if row["step"] >= self.steps and metric in row:
                return number(row[metric])
        return None

    def size(self, what: str, step: int | None = None) -> float:
        """The run's "steps", "tokens", "flops" or "parameters": in all, or up to `step`."""
        step = self.steps if step is None else step
        if what == "parameters":
            return self.facts.get("parameters", math.nan)
        if not (shape := self._shape):
            return step if what == "steps" else math.nan
        flops, counted = 0.0, 0
        for last, each in self.facts.get("flops_until", {}).items():  # Before each growth.
            so_far = shape.tokens(min(int(last), step))
            flops, counted = flops + each * (so_far - counted), so_far
        flops += (shape.tokens(step) - counted) * self.facts.get("flops_per_token", math.nan)
        return {"steps": step, "tokens": shape.tokens(step), "flops": flops}[what]

    @functools.cached_property
    def _shape(self) -> Config | None:
        if not self.config.keys() >= {"batch_size", "seq_len"}:
            return None
        sizes = ("steps", "batch_size", "seq_len", "skip_batches", "rewinds", "history")
        return _batch_shape(json.dumps({key: self.config[key] for key in sizes if key in self.config}))

    @functools.cached_property
    def is_unidentified(self) -> bool:
        """Whether it may have had code of the user's or starting weights, and did not record them."""
        if "code" in self.facts:
            return identity.UNKNOWN in self.facts
        keys = flatten(self.config)
        return bool(keys.get("init_from") or keys.get("objective.rewards")) or names_a_class(self.config)

    def unlike(self, other: "RunResult") -> dict[str, bool]:
        """How `other` differs beside its config, and for each, whether the configs give no sign of it."""
        if not (self.facts and other.facts):
            return {}
        facts = self.facts, other.facts

        def same(*keys: str) -> bool:
            return all(self.config.get(key) == other.config.get(key) for key in keys)

        differences = {}
        if not (self.is_unidentified or other.is_unidentified):
            differences = dict.fromkeys(identity.edits(*({"code": x.get("code", {})} for x in facts)), True)
        ours, theirs = (x.get("start") for x in facts)
        if ours and theirs and ours.get("fingerprint") != theirs.get("fingerprint"):
            steps = ours.get("step"), theirs.get("step")
            which = f" (step {steps[1]:,}, not {steps[0]:,})" if all(steps) and steps[0] != steps[1] else ""
            differences[f"the starting weights{which}"] = same("init_from", "encoder_from")
        for role in edited(self.facts.get("frozen", {}), other.facts.get("frozen", {})):
            paths = {(run.config.get("objective") or {}).get(role) for run in (self, other)}
            differences[f"the weights of the {role}"] = len(paths) == 1
        ours, theirs = (x.get("data", {}).get("train") for x in facts)
        if ours != theirs:
            differences["the training data"] = same("data", "history", "objective", "model")
        ours, theirs = (x.get("changes", []) for x in facts)
        for change in (change for change in (*ours, *theirs) if (change in ours) != (change in theirs)):
            differences[f"a change after step {change['step']:,} to {', '.join(change['what'])}"] = True
        return differences


@functools.lru_cache
def _batch_shape(keys: str) -> Config:
    """Most of a sweep's trials have the same."""
    return batch_shape(json.loads(keys))


@dataclass
class VariantResults:
    """The runs of one variant, by seed."""

    name: str
    runs: dict[int, RunResult] = field(default_factory=dict)
    home: Location | None = None
    """The sweep or the folder of runs that it came from."""
    swept: bool = False

    def admits(self, run: RunResult) -> bool:
        """Whether `run`, which has the same config, is one more seed."""
        return run.seed not in self.runs and not any(own.unlike(run) for own in self.runs.values())

    def standing(self) -> tuple[int, float]:
        """The rungs at which all its trials were judged, and their mean score at the last of those."""
        scores = [list(run.scores.values()) for run in self.runs.values()]
        rungs = min(map(len, scores))
        return rungs, statistics.fmean(own[rungs - 1] for own in scores) if rungs else 0.0

    def unlike(self, other: "VariantResults") -> dict[str, bool]:
        """As `RunResult.unlike`, for any of their runs."""
        pairs = itertools.product(self.runs.values(), other.runs.values())
        return {what: hidden for ours, theirs in pairs for what, hidden in ours.unlike(theirs).items()}


def number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan


def read_groups(sources: Iterable[Source | Iterable[Source]]) -> list[VariantResults]:
    """The variants in the order given. A source is a trial, a run, a sweep, a folder of runs, or a list."""
    groups: list[VariantResults] = []
    alike: dict[Any, list[VariantResults]] = defaultdict(list)  # By their sweep's variant, or their config.
    seen = set()
    for source, home in _runs_in(sources, functools.cache(_trials_by_path)):
        path = locate(source).absolute()
        if path.resolve() in seen:
            continue
        seen.add(path.resolve())
        trial = source if isinstance(source, Trial) else None
        run = RunResult(path, trial)
        candidates = alike[path.parent if trial else (home, _experiment(run))]
        # A second run with the same seed starts another group, as does one with another identity.
        group = next((group for group in candidates if group.admits(run)), None)
        if group is None:
            group = VariantResults("", home=home)
            if trial:
                number = f" #{len(candidates) + 1}" if candidates else ""
                group = VariantResults(trial.variant + number, home=path.parent.parent, swept=True)
            candidates.append(group)
            groups.append(group)
        group.runs[run.seed] = run
    if not groups:
        raise InputError("There is nothing to compare. Give a sweep's folder, or the folders of runs.")
    return _with_distinct_names(groups)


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
