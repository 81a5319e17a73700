"""A checkpoint to branch from, and the making of a branch's folder: a run that has reached that step."""

import contextlib
import math
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError, TreadleError
from treadle.parallel.cluster import group
from treadle.research.config.declared import DeclaredModel
from treadle.research.config.records import FORMAT
from treadle.research.config.run import TOKENIZER, Config, stored_form, unstored
from treadle.research.config.sections import flatten
from treadle.research.loop.changes import continued
from treadle.research.loop.resume import ADD_A_SOURCE, altered_data, comparable_data, stored_experiment
from treadle.research.runs import checksums, lock
from treadle.research.runs.folder import BRANCH, RunFolder, write_record, writing
from treadle.research.runs.index import BASE, COMMITS, SAVED, index_of, saved_steps
from treadle.research.runs.metrics import copy_metrics, last_loss, read_metrics
from treadle.research.runs.stored import NoneIntact
from treadle.research.runs.tokenizers import folder_at
from treadle.research.training.optimizer import ScheduleConfig
from treadle.storage import Location, copy_tree, remove_tree, storage_of
from treadle.terminal import say, warn


@dataclass(frozen=True)
class Trunk:
    """One checkpoint of a run."""

    path: Location
    """The run's folder."""
    step: int
    stored: dict[str, Any]
    """Its config.json, as it was when the branch began."""
    tokenizer: Location
    """The folder of the checkpoint's tokenizer."""
    copy: Location | None = None
    """A run that holds the same checkpoint, and is read in place of `path` once it exists."""

    @property
    def config(self) -> Config:
        """Less the rewinds that came after the checkpoint. A branch's policy finds its own."""
        config = unstored(self.stored)
        rewinds = list(config.rewinds)
        while rewinds and rewinds[-1][0] > self.step and config.at(rewinds[-1][0] - 1).rewind:
            rewinds.pop()
        return replace(config, rewinds=tuple(rewinds))

    def continued(self, changes: Mapping[str, Any]) -> Config:
        """The config of a branch. A tokenizer with more tokens makes room for them in the model."""
        era = self.config.at(self.step)
        name = str(flatten(changes).get(TOKENIZER, era.data.tokenizer))
        if name == era.data.tokenizer:
            return continued(self.config, self.step, changes)
        old, new = load_tokenizer(self.tokenizer), load_tokenizer(name)
        if new.vocab_size > (DeclaredModel(era.model).vocab_size or 0) and "model.vocab_size" not in flatten(
            changes
        ):
            changes = {**changes, "model.vocab_size": new.vocab_size}
        return continued(self.config, self.step, changes, new_tokens=new.identity != old.identity)

    @property
    def source(self) -> Location:
        return self.copy if self.copy and saved_steps(self.copy) else self.path


def locate(checkpoint: str | os.PathLike[str]) -> tuple[Location, int | None]:
    """The run and the step that RUN/checkpoints/STEP names. RUN alone names no step."""
    path = RunFolder(checkpoint).path
    if path.parent.name == "checkpoints" and path.name.isdecimal():
        return path.parent.parent.resolve(), int(path.name)
    return path.resolve(), None


def open_trunk(checkpoint: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Trunk:
    """RUN means its newest checkpoint. If `out` is already a branch of it, the run itself is not read."""
    path, step = locate(checkpoint)
    begun = RunFolder(out).stored_branch() if out else None
    if out and begun and begun["trunk"] == str(path) and step in (None, begun["step"]) and _is_made(out):
        return Trunk(path, begun["step"], begun["config"], folder_at(RunFolder(out).path, begun["step"]))
    stored = RunFolder(path).stored_config() if (path / "attempts").is_dir() or saved_steps(path) else None
    if stored is None:
        raise InputError(
            f"{path} is not a run. Name RUN/checkpoints/STEP. To start from other weights, use "
            "`train --init-from`."
        )
    steps = saved_steps(path)
    if not steps:
        raise InputError(f"{path} has no checkpoint yet. Train it until it saves one.")
    if step is not None and step not in steps:
        raise InputError(f"{path} has no checkpoint of step {step}. It has {', '.join(map(str, steps))}.")
    step = steps[-1] if step is None else step
    if not step:
        raise InputError(
            f"{path} has taken no step by that checkpoint. Start from it with `train --init-from`."
        )
    return Trunk(path, step, stored, folder_at(path, step))


def is_replaced(trunk: Trunk, out: str | os.PathLike[str]) -> bool:
    """Whether `out` is a branch of `trunk` already, and another run has taken the trunk's place since."""
    begun, path = RunFolder(out).stored_branch(), RunFolder(out).path
    if not (begun and begun["trunk"] == str(trunk.path) and saved_steps(path) and saved_steps(trunk.path)):
        return False
    ours, theirs, step = index_of(path), index_of(trunk.path), begun["step"]
    if (mark := last_loss(path, step)) and read_metrics(trunk.path):
        return last_loss(trunk.path, int(mark[0])) != mark
    if step in ours.steps() and step in theirs.steps():
        return checksums.listing(ours.path(step)) != checksums.listing(theirs.path(step))
    return False


def check_same_trunk(trunk: Trunk, out: str | os.PathLike[str]) -> None:
    if is_replaced(trunk, out):
        name = shlex.quote(os.fspath(out))
        raise InputError(
            f"{trunk.path} is not the run that {out} branched from: it was trained again since. Choose "
            "another --out for a branch of the new one. To go on with the old branch, use "
            f"`treadle train {name}/config.json --out {name}`."
        )


def check_same_data(trunk: Trunk, config: Config, identities: list[dict[str, Any]]) -> None:
    """What opening the branch would say of its data, without making it."""
    facts = RunFolder(trunk.source).stored_facts() or {}
    if "data" not in facts:
        return
    for part in altered_data(*comparable_data(facts, identities, config, trunk.step), config, trunk.step):
        raise InputError(f"data.{part} is not the same content as in {trunk.path}. {ADD_A_SOURCE}")


def check_changes(trunk: Trunk, config: Config) -> None:
    """Refuses a new branch whose changes would not do what they seem to."""
    old, new = trunk.config.at(trunk.step), config.at(trunk.step)
    ours = isinstance(old.schedule, ScheduleConfig) and isinstance(new.schedule, ScheduleConfig)
    if ours and new.schedule.decay != old.schedule.decay:
        follows = new.schedule.decay_length(new.steps) == round(new.schedule.decay * new.steps)
        if not follows and new.schedule.decay_steps in (None, old.schedule.decay_steps):
            raise InputError(
                "schedule.decay does nothing unless schedule.kind=wsd and schedule.decay_steps=none. To cool "
                "down, set schedule.decay_steps."
            )
    if isinstance(old.data.train, str) and isinstance(new.data.train, dict):
        places = {
            os.path.realpath(source.path)
            for source in new.data.train.values()
            if isinstance(source.path, str)
        }
        if os.path.realpath(old.data.train) not in places:
            raise InputError(
                f"The branch would stop training on {old.data.train}. To keep it, add "
                f"data.train.NAME.path={old.data.train}. To drop it, also add data.train.NAME.weight=0."
            )


@contextlib.contextmanager
def forked(trunk: Trunk, config: Config, out: str | os.PathLike[str]) -> Iterator[None]:
    """Makes `out` a branch, unless it is that one already. A refusal in the block takes a new one back."""
    folder = RunFolder(out)
    existed, was_run = folder.path.exists(), (folder.path / "config.json").exists()
    folder.claim()
    try:
        try:
            group.once(lambda: fork(trunk, config, folder))
        finally:
            folder.release()
        yield
    except InputError as error:
        if group.rank() == 0 and not was_run:
            _take_back(folder.path, keep_folder=existed)
            index = index_of(trunk.source)
            suspect = isinstance(error, NoneIntact) and trunk.step in index.steps()
            if suspect and (fault := checksums.damage(index.path(trunk.step), together=False)):
                raise InputError(
                    f"{index.folder}/{trunk.step} is damaged ({fault}). Branch from another one."
                ) from None
        raise


def _is_made(out: str | os.PathLike[str]) -> bool:
    path = RunFolder(out).path
    return bool(saved_steps(path)) or (path / SAVED).exists()


def fork(trunk: Trunk, config: Config, folder: RunFolder) -> None:
    """It is for one process, which keeps others out of the folder.

    The checkpoint comes last. Until it is there, repeating the command does all of this again.
    """
    out, source, begun = folder.path, trunk.source, folder.stored_branch()
    if begun and (begun["trunk"], begun["step"]) == (str(trunk.path), trunk.step):
        if _is_made(out):
            return
    elif stored_experiment(folder):
        held = f"a branch of {begun['trunk']} at step {begun['step']:,}" if begun else "another run"
        raise InputError(f"{out} holds {held}. Choose a new --out for this branch.")
    if not trunk.copy:  # A sweep has checked its variants.
        check_changes(trunk, config)
    theirs, ours = index_of(source), index_of(out)
    if (facts := RunFolder(source).stored_facts()) is None:
        raise InputError(
            f"{source} has lost its facts.json, so its data cannot be checked. Restore that file."
        )
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        write_record(out / "config.json", stored_form(config, config))
        record = {"trunk": str(trunk.path), "step": trunk.step, "config": trunk.stored}
        write_record(out / BRANCH, {"format": FORMAT} | record)
        write_record(out / "facts.json", {"format": FORMAT} | facts)
        ours.take_over()
        ours.drop_base("trunk")
        try:
            if (source / "tokenizer").is_dir():
                copy_tree(source / "tokenizer", out / "tokenizer", skip=".*")
            copy_metrics(source, out, trunk.step)
            if BASE in theirs.names():
                ours.copy_in(BASE, theirs)
            ours.copy_in(trunk.step, theirs)
        except OSError:
            if trunk.step in theirs.steps():
                raise
            raise InputError(
                f"{theirs.folder}/{trunk.step} was removed meanwhile. Branch from another, and keep such "
                "ones with checkpoint.keep_every."
            ) from None
        (out / SAVED).touch()
    if not trunk.copy:
        say(f"Branching from {trunk.path} at step {trunk.step:,}.")
    _warn_of_rates(trunk.config, config, trunk.step)


def _warn_of_rates(trunk: Config, branch: Config, step: int) -> None:
    """A schedule counts from step 0, so a change to it can do what was not meant."""
    old, new = trunk.at(step - 1), branch.at(step)
    before, planned = (old.schedule.factor(done, old.steps) for done in (step - 1, min(step, old.steps - 1)))
    after, later = (new.schedule.factor(done, new.steps) for done in (step, min(step + 1, new.steps - 1)))
    makes_up_for_it = math.isclose(branch.learning_rate(step), trunk.learning_rate(step))
    jump = abs(after - before) > 2 * max(abs(planned - before), abs(later - after), 0.01 * before)
    if jump and not (makes_up_for_it and step < old.steps):
        warn(
            f"The schedule counts from step 0, so the learning rate jumps from "
            f"{branch.learning_rate(step - 1):.3g} at step {step:,} to {branch.learning_rate(step):.3g}."
        )


def _take_back(out: Location, *, keep_folder: bool) -> None:
    with contextlib.suppress(TreadleError, OSError):  # Another job may have the folder by now.
        held = lock.take(out)
        try:
            for name in ("checkpoints", "tokenizer", "attempts", "tensorboard"):
                remove_tree(out / name)
            for name in (SAVED, COMMITS, "metrics.jsonl", "facts.json", BRANCH, "config.json"):
                (out / name).unlink(missing_ok=True)
        finally:
            held.release()
        if not keep_folder:
            storage_of(out).remove_if_empty(out)
