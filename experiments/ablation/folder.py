"""A sweep's folder, which several workers share.

sweep.json              the variants in order: each one's name, folder, seeds, config, data and identity; and
                        what the sweep keeps in place of defaults that are newer than it is; and its `Goal`
VARIANT/seed-N/         an ordinary run
VARIANT/seed-N/cooldowns/STEP/   the branch that judged it at a rung, less its checkpoints
VARIANT/seed-N.json     that trial's `Record`, once a worker has taken it
confirmation/           a sweep of the leaders and the baseline, on fresh seeds
.trunk/                 for a sweep of branches, the checkpoints that they start from
.base/                  the same for the runs that `init_from` names
"""

import itertools
import os
import re
import socket
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from treadle.errors import Held, InputError
from treadle.experiments.ablation.pruning import Score
from treadle.experiments.ablation.variants import comparable
from treadle.migrations import missing, released_values, upgraded
from treadle.research.config.run import Config, with_rate_chosen
from treadle.research.config.sections import flatten
from treadle.research.loop import identity
from treadle.research.loop.changes import differences, left_at_default
from treadle.research.loop.metrics import Metrics
from treadle.research.runs import lock
from treadle.research.runs.folder import RunFolder, write_record, writing
from treadle.research.runs.index import saved_steps
from treadle.research.runs.metrics import read_metrics
from treadle.research.runs.secrets import redacted
from treadle.storage import Location, first_entry, locate, read_json, write_json
from treadle.storage.outputs import check_outside_checkpoints

FORMAT = 1
INDEX = "sweep.json"
REPORT = "report.html"
CONFIRMATION = "confirmation"
FAILURES = ("diverged", "crashed")
UNFINISHED = ("waiting", "started")
MOST_DEATHS = 3
"""A trial is taken to kill its own process once that has died so often with no checkpoint in between."""


@dataclass(frozen=True)
class Goal:
    """What a sweep's variants are ranked by, and whether the worse ones stop early."""

    metric: str = "eval_loss"
    higher_is_better: bool = False
    """True if the user said so. Otherwise the metric's name decides."""
    prune: bool = False


@dataclass(frozen=True)
class Record:
    """What a trial's status file holds."""

    status: str = "waiting"
    error: str | None = None
    worker: str | None = None
    time: float | None = None
    """When it was written."""
    step: int | None = None
    """Where its run stood when a worker last put it down."""
    seconds: float = 0.0
    """For which workers have had it, up to then."""
    devices: int = 1
    scores: tuple[Score, ...] = ()
    rung: int | None = None
    """The number of the rung that pruned it, from 1. None if a callback did."""
    deaths: tuple[int, ...] = ()
    """The step of its newest checkpoint, each time that its process was killed."""
    taken_from: tuple[str, ...] = ()
    """The latest workers that died with it, and whose end no one had recorded when another took over."""

    @property
    def values(self) -> dict[int, float]:
        """Those of the scores, by the step of their rungs."""
        return dict(sorted((score.step, score.value) for score in self.scores if score.value is not None))

    def score_at(self, step: int) -> Score | None:
        return next((score for score in self.scores if score.step == step), None)


@dataclass(frozen=True)
class Trial:
    """One variant with one seed. It can stand wherever the path of its run can."""

    variant: str
    seed: int
    path: Location

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Trial {self}: {self.status}>"

    def __str__(self) -> str:
        return f"{self.variant}, seed {self.seed}"

    @property
    def metrics(self) -> Metrics:
        return Metrics(self.path)

    @property
    def status(self) -> str:
        """One of waiting, started, done, pruned, diverged and crashed."""
        return self.read().status

    @property
    def error(self) -> str | None:
        """Why it failed, with a traceback's files and lines if there was one, or why a callback pruned it."""
        return self.read().error

    @property
    def scores(self) -> dict[int, float]:
        """The sweep's metric after each cooldown, by the step of its rung."""
        return self.read().values

    def cooldown(self, step: int) -> Location:
        return self.path / "cooldowns" / str(step)

    def read(self) -> Record:
        if not (file := self.path.with_suffix(".json")).exists():
            return Record()
        stored = read_json(file, newest_format=FORMAT)
        try:
            stored["scores"] = tuple(Score(**score) for score in stored.get("scores", ()))
            record = Record(**{key: value for key, value in stored.items() if key in Record.__annotations__})
            if record.status not in (*UNFINISHED, *FAILURES, "done", "pruned"):
                raise TypeError
        except TypeError:
            raise InputError(f"{file} is not a trial's status. Restore it, or delete it.") from None
        if record.status == "done" and not self.path.exists():
            return replace(record, status="waiting", step=None)
        return record

    def started_by(self, pid: int) -> bool:
        """Whether that process of this host took the trial and recorded no end."""
        record = self.read()
        return record.status == "started" and record.worker == _worker(pid)

    def was_taken_from(self, pid: int) -> bool:
        """Whether that process of this host died with the trial, and another worker has had it since."""
        return _worker(pid) in self.read().taken_from

    def record(
        self,
        status: str,
        error: str | None = None,
        *,
        seconds: float = 0,
        score: Score | None = None,
        rung: int | None = None,
        **changes: Any,
    ) -> None:
        """`seconds` and `score` add to what is stored, and `changes` replace other fields of the `Record`."""
        old = self.read()
        changes |= {"status": status, "error": error and redacted(error), "rung": rung}
        changes |= {"worker": _worker(os.getpid()), "time": time.time(), "seconds": old.seconds + seconds}
        if old.status == status == "started" and old.worker:
            changes["taken_from"] = (*old.taken_from[-7:], old.worker)
        new = replace(old, scores=(*old.scores, score) if score else old.scores, **changes)
        with writing(self.path.parent):
            write_json(self.path.with_suffix(".json"), {"format": FORMAT} | asdict(new))

    def record_death(self, error: str) -> None:
        """For an end that may have come from outside, such as SIGKILL. The trial is tried again."""
        deaths = (*self.read().deaths, max(saved_steps(self.path), default=0))
        if deaths.count(deaths[-1]) < MOST_DEATHS:
            self.record("waiting", deaths=deaths, step=None)
        else:
            self.record("crashed", error, deaths=(), step=None)

    @property
    def claim_folder(self) -> Location:
        return self.path.with_name(f".{self.path.name}")

    def claim(self, *, wait: bool = True) -> lock.Claim | None:
        """The lock that makes this trial ours, or None if a live worker has it. `wait` is that of `Lease`."""
        with writing(self.claim_folder):
            self.claim_folder.mkdir(parents=True, exist_ok=True)
            try:
                return lock.take(self.claim_folder, wait=wait)
            except Held:
                return None


class SweepFolder:
    def __init__(self, path: str | os.PathLike[str]):
        self.path = locate(path).absolute()

    def exists(self) -> bool:
        return (self.path / INDEX).is_file()

    def trials(self) -> list[Trial]:
        return [self._trial(entry, seed) for entry in self._index()["variants"] for seed in entry["seeds"]]

    def configs(self) -> dict[str, dict[str, Any]]:
        """Each stored variant's config, by its name."""
        return {entry["name"]: entry["config"] for entry in self._entries()}

    def is_confirmation(self) -> bool:
        return self.path.name == CONFIRMATION and SweepFolder(self.path.parent).exists()

    def confirming_trials(self) -> list[Trial]:
        """The confirmation's, if their variants are still this sweep's and their seeds still fresh."""
        confirmation = SweepFolder(self.path / CONFIRMATION)
        if not confirmation.exists():
            return []
        ours, used = self.configs(), {trial.seed for trial in self.trials()}
        theirs = confirmation.configs().items()
        same = {name for name, config in theirs if name in ours and not differences(ours[name], config)}
        return [trial for trial in confirmation.trials() if trial.variant in same and trial.seed not in used]

    def facts(self) -> dict[str, dict[str, Any]]:
        """For each stored variant: its data's hashes, and its trunk if it is a branch."""
        return {entry["name"]: entry["facts"] for entry in self._index()["variants"]}

    def spans(self) -> dict[str, range]:
        """The steps that each stored variant trains. A branch's begin at its trunk's."""
        return {
            entry["name"]: range(
                int(entry["facts"].get("trunk", "step 0").split()[1]), entry["config"]["steps"]
            )
            for entry in self._index()["variants"]
        }

    def models(self) -> list[dict[str, Any]]:
        """What is stored of the trained models that the variants read."""
        return [model for entry in self._entries() for model in _models(entry).values()]

    def as_begun(self, config: Config) -> Config:
        """`config` less the defaults that are newer than the sweep, so that trials old and new compare."""
        kept = left_at_default(config, self._kept())
        return config.override(kept) if kept else config

    def as_accepted(self, variants: dict[str, Config]) -> dict[str, Config]:
        """`variants`, of which the stored ones keep their rates, and what their own sections began with."""
        stored, kept, settled = self.configs(), self._kept(), dict(variants)
        for name in variants.keys() & stored.keys():
            config = variants[name]
            own = {key: value for key, value in released_values(stored[name]).items() if key in kept}
            if changes := left_at_default(config, own):
                config = config.override(changes)
            settled[name] = with_rate_chosen(config) if config.init_from else config
        return settled

    def goal(self) -> Goal | None:
        """None for a sweep that has not stored one."""
        stored = self._index().get("goal")
        try:
            return None if stored is None else Goal(**stored)
        except TypeError:
            raise InputError(f"In {self.path / INDEX}, `goal` is damaged. Fix or restore the file.") from None

    def forget_failures(self, and_pruned: Container[str] = ()) -> None:
        """Lets failed trials run again, and those that a rung pruned of the variants `and_pruned`."""

        def is_forgotten(trial: Trial) -> bool:
            record = trial.read()
            return record.status in FAILURES or (trial.variant in and_pruned and record.rung is not None)

        for trial in filter(is_forgotten, self.trials()):
            if claim := trial.claim():
                try:
                    if is_forgotten(trial):
                        trial.record("waiting")
                finally:
                    claim.release()

    def check_goal(self, goal: Goal) -> None:
        old = self.goal()
        is_other = old and (old.metric, old.higher_is_better) != (goal.metric, goal.higher_is_better)
        if old and is_other and any(trial.scores for trial in self.trials()):
            flags = f"--metric {old.metric}{' --higher-is-better' if old.higher_is_better else ''}"
            raise InputError(f"{self.path} was pruned by {flags}. Keep to that, or choose another --out.")

    def check_usable(self) -> None:
        check_outside_checkpoints(self.path)
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Choose a new or empty folder for --out.")
        if (other := first_entry(self.path)) and not self.exists():
            raise InputError(
                f"{self.path} holds {other} and no {INDEX}, so it is not a sweep. "
                "Choose a new or empty folder for --out."
            )

    def register(
        self,
        variants: dict[str, Config],
        facts: dict[str, Any],
        seeds: list[int],
        prepare: Callable[[], None] = lambda: None,
        identities: Mapping[str, Any] = {},
        goal: Goal | None = None,
    ) -> None:
        """Adds what is new. `facts` holds what each variant's config does not say of its experiment.

        `prepare` runs once the variants are accepted, and before any other worker sees them.
        """
        with self._locked():
            stored = {entry["name"]: entry for entry in self._entries()}
            if goal:
                self.check_goal(goal)
            taken = {INDEX, REPORT, CONFIRMATION, *(entry["folder"].casefold() for entry in stored.values())}
            # A variant that was swept under another name, as before a second key was varied, keeps its runs.
            unnamed = [entry for name, entry in stored.items() if name not in variants]
            asked = {}
            for name, config in variants.items():
                new = {"name": name, "config": config.to_dict() | {"seed": 0}, "facts": facts[name]}
                new["identity"] = identities.get(name, {})
                self._check_same_models(stored.values(), new)
                twins = (x for x in unnamed if _whole(x) == _whole(new) and not self._edits(x, new))
                if (old := stored.get(name)) is not None:
                    self._check_same(old, new)
                elif (old := next(twins, None)) is not None:
                    unnamed.remove(old)
                else:
                    old = {"folder": _folder_for(name, taken), "seeds": []}
                asked[old["folder"]] = new | {
                    "folder": old["folder"],
                    "seeds": sorted({*old["seeds"], *seeds}),
                }
            # A command that names only some of the variants leaves the baseline as it was.
            earlier = {entry["folder"]: entry for entry in stored.values()} if unnamed else {}
            prepare()
            index = {"format": FORMAT, "variants": [*(earlier | asked).values()], "kept": self._kept()}
            write_record(self.path / INDEX, index | ({"goal": asdict(goal)} if goal else {}))

    def _has_trials(self, entry: dict[str, Any]) -> bool:
        """One that stopped before its first step leaves nothing that could go stale."""
        trials = (self._trial(entry, seed) for seed in entry["seeds"])
        return any(trial.status in ("started", "diverged") or read_metrics(trial.path) for trial in trials)

    def _edits(self, old: dict[str, Any], new: dict[str, Any]) -> list[str]:
        """A function that halted a trial may be mended."""
        before, now = old.get("identity", {}), new["identity"]
        if not (edits := identity.edits(before, now)):
            return []
        trials = [RunFolder(trial.path).stored_facts() or {} for trial in self.trials()]
        if any(facts.get(identity.HALTED) for facts in trials):
            rewards = (new["config"].get("objective") or {}).get("rewards", ())
            return identity.edits(before, now, besides=[name.rpartition(":")[2] for name in rewards])
        return edits

    def _check_same_models(self, entries: Iterable[dict[str, Any]], new: dict[str, Any]) -> None:
        for (key, now), old in itertools.product(_models(new).items(), entries):
            before = _models(old).get(key, now)
            is_other = before["name"] == now["name"] and before["fingerprint"] != now["fingerprint"]
            if is_other and self._has_trials(old):
                raise InputError(
                    f"{key}={now['name']} has other weights than the trials in {self.path} had. Choose "
                    "another --out, or restore them. To pin a run that is still training, name a copy of it."
                )

    def _check_same(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        if not any((self.path / old["folder"]).glob("seed-*")):
            return
        changed = differences(old["config"], new["config"])
        lines = [f"  {key}: {before} → {now}" for key, (before, now) in changed.items()]
        if not lines:
            lines = [
                f"  {key}: not as before" for key, now in new["facts"].items() if old["facts"].get(key) != now
            ]
        if not lines and self._has_trials(old):
            lines = [f"  {what}: edited since" for what in self._edits(old, new)]
        if lines:
            raise InputError(
                f"{self.path} holds a different experiment as {old['name']}:\n" + "\n".join(lines) + "\n"
                f"Choose another --out or name, or delete {self.path / old['folder']} to run it afresh."
            )

    def _entries(self) -> list[dict[str, Any]]:
        return [entry | {"config": upgraded(entry["config"])} for entry in self._index()["variants"]]

    def _kept(self) -> dict[str, Any]:
        """The keys that were added after the sweep began, with the values that its trials have."""
        index = self._index()
        kept = dict(index.get("kept", {}))
        for entry in index["variants"]:
            kept |= missing(entry["config"])
        return kept

    def _index(self) -> dict[str, Any]:
        if not self.exists():
            return {"variants": []}
        index = read_json(self.path / INDEX, newest_format=FORMAT)
        entries = index.get("variants")
        kinds = {"name": str, "folder": str, "seeds": list, "config": dict, "facts": dict}
        if not isinstance(index.get("kept", {}), dict):
            raise InputError(f"In {self.path / INDEX}, `kept` is not a dictionary. Fix or restore the file.")
        if not isinstance(entries, list) or not all(
            isinstance(entry, dict)
            and all(isinstance(entry.get(key), kind) for key, kind in kinds.items())
            and re.fullmatch(r"\w[^/]*", entry["folder"])
            and all(isinstance(seed, int) for seed in entry["seeds"])
            for entry in entries
        ):
            raise InputError(f"{self.path / INDEX} does not list a sweep's variants. Fix or restore it.")
        return index

    def _trial(self, entry: dict[str, Any], seed: int) -> Trial:
        return Trial(entry["name"], seed, self.path / entry["folder"] / f"seed-{seed}")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        deadline = time.monotonic() + 120
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            while True:
                try:
                    held = lock.take(self.path)
                    break
                except Held:  # Another worker is registering, which takes a moment.
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)
        except OSError as error:
            raise InputError(f"Cannot use {self.path}: {error.strerror}. Choose another --out.") from None
        try:
            with writing(self.path):
                yield
        finally:
            held.release()


def goal_of(
    folder: SweepFolder,
    configs: Mapping[str, Config],
    metric: str | None,
    higher_is_better: bool,
    prune: bool,
) -> Goal:
    """Without a `metric`, that of the sweep so far. A new one goes by its loss, or for GRPO by its reward."""
    if metric is None and (old := folder.goal()):
        metric, higher_is_better = old.metric, higher_is_better or old.higher_is_better
    if metric is None:
        first = next(iter(configs.values()))
        is_rewarded = flatten(first.to_dict()).get("objective.name") == "grpo"
        metric = "reward" if is_rewarded else "loss"
        if first.data.validation or first.data.holdout:
            metric = f"eval_{metric}"
    goal = Goal(metric, higher_is_better, prune)
    folder.check_goal(goal)
    return goal


def _models(entry: dict[str, Any]) -> dict[str, Any]:
    return entry.get("identity", {}).get("models", {})


def _whole(entry: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A variant's facts and every key, with the defaults of those that were added after it was stored."""
    return entry["facts"], flatten(Config().to_dict()) | comparable(entry["config"])


def _folder_for(name: str, taken: set[str]) -> str:
    """A safe and readable name that is not `taken`, even where the file system ignores case."""
    plain = re.sub(r"[^\w.,=+-]+", "_", name.replace(" ", ",")).encode()[:100].decode(errors="ignore")
    plain = re.sub(r"^\W", "_", plain)
    folder, number = plain, 1
    while folder.casefold() in taken:
        number += 1
        folder = f"{plain}-{number}"
    taken.add(folder.casefold())
    return folder


def _worker(pid: int) -> str:
    return f"process {pid} on {socket.gethostname()}"
