"""Which checkpoints a run has, and how one comes to exist or ceases to. It knows nothing of their content.

On a disk, checkpoints/STEP is written under a hidden name and renamed when complete. Each rename goes through
the job's fence. In a bucket nothing can be renamed, so a save goes to checkpoints/STEP/TAG/ and exists once
commits.json names it. That object changes only by conditional writes, and each job begins by changing it.
Either way, no earlier job can then commit or remove a checkpoint, wherever it stalled.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from treadle.errors import InputError, TreadleError
from treadle.research.runs import checksums, lock
from treadle.storage import Location, copy_tree, each_at_once, locate, read_json, storage_of
from treadle.terminal import say, warn

INTERIM = "interim.json"
"""In a checkpoint that is only for a restart, and goes once there is a newer one."""
SAVED = ".saved"
"""An empty file beside checkpoints/. It tells a run that lost them from one that never saved."""
KEEP = "KEEP"
"""An empty file in a milestone. It outlasts a resume that forgets `keep_every`, and users may add it."""
COMMITS = "commits.json"
"""Beside checkpoints/ in a bucket, and in a copy from one."""
BASE = "base"
"""The name of weights that never change, and are saved once for all of a run's steps."""
NAME = f"0|[1-9][0-9]*|{BASE}"

Name = int | str
"""A step, or BASE."""


def read_commits(run: Location) -> dict[str, Any]:
    """Under "steps", each one's folder in checkpoints/. "damaged" and "kept" list folders set aside."""
    if not (file := run / COMMITS).is_file():
        return {"format": 1, "steps": {}, "damaged": []}
    commits = read_json(file, newest_format=1)
    steps, damaged = commits.get("steps"), commits.get("damaged")
    kept = commits.get("kept", [])
    if not (isinstance(steps, dict) and isinstance(damaged, list) and isinstance(kept, list)) or not all(
        re.fullmatch(r"\w+(/[0-9a-f]{8})?", str(folder)) for folder in (*steps.values(), *damaged, *kept)
    ):
        raise InputError(f"{file} does not list a run's checkpoints. Fix or restore the file.")
    return commits


class CheckpointIndex(ABC):
    """Anyone may read it. Changes are for rank 0 of the job that holds the run."""

    def __init__(self, run: Location) -> None:
        self.folder: Any = run / "checkpoints"

    @abstractmethod
    def names(self) -> list[str]: ...

    def steps(self) -> list[int]:
        return sorted(int(name) for name in self.names() if name != BASE)

    @abstractmethod
    def path(self, name: Name) -> Location:
        """The folder that has this checkpoint's files."""

    def is_interim(self, step: int) -> bool:
        return (self.path(step) / INTERIM).exists()

    @abstractmethod
    def is_kept(self, name: Name) -> bool: ...

    @abstractmethod
    def take_over(self) -> None:
        """Removes what a killed job left, which would take the next save's room."""

    @abstractmethod
    def partial(self, name: Name, tag: str) -> Location:
        """Where to write a checkpoint that is to be committed. No other job has the same `tag`."""

    @abstractmethod
    def abandon(self, partial: Any) -> None: ...

    @abstractmethod
    def commit(self, name: Name, partial: Any, *, keep: bool = False) -> None: ...

    @abstractmethod
    def set_aside(self, step: int, tag: str) -> Location:
        """Ends a checkpoint and keeps its files. Returns where they are."""

    def copy_in(self, name: Name, other: "CheckpointIndex") -> None:
        """Commits a copy of another run's checkpoint, which is no milestone here."""
        partial = self.partial(name, uuid.uuid4().hex[:8])
        try:
            self._copy(other.path(name), partial)
            if str(name) not in other.names():  # Its removal may have begun before its files were listed.
                raise FileNotFoundError
        except (OSError, TreadleError):
            self.abandon(partial)
            raise
        self.commit(name, partial)

    def delete(self, names: Iterable[Name], tag: str) -> None:
        """Ends these checkpoints. One that is marked KEEP loses only its name, and none of its files."""
        for name in map(str, names):
            if self.is_kept(name):
                place = self.retire(name)
                say(
                    f"The run has left checkpoint {name} behind. As it is marked {KEEP}, it stays in {place}."
                )
            else:
                self._delete(name, tag)

    def drop_base(self, tag: str) -> None:
        if BASE in self.names():
            self.delete([BASE], tag)

    @abstractmethod
    def _delete(self, name: str, tag: str) -> None: ...

    @abstractmethod
    def retire(self, name: str) -> Location:
        """Frees the name of a checkpoint, and keeps it. Returns where its files are."""

    def _copy(self, source: Location, partial: Any) -> None:
        copy_tree(source, partial, skip=KEEP)


class DiskIndex(CheckpointIndex):
    def names(self) -> list[str]:
        return [path.name for path in self.folder.glob("*") if re.fullmatch(NAME, path.name)]

    def path(self, name: Name) -> Path:
        """A copy from a bucket keeps its commits.json."""
        inner = read_commits(self.folder.parent)["steps"].get(str(name))
        return self.folder / (inner if inner and (self.folder / inner).is_dir() else str(name))

    def is_kept(self, name: Name) -> bool:
        """In a copy from a bucket, a step's folder may hold several saves, and any may have the mark."""
        folder = self.folder / str(name)
        return (folder / KEEP).exists() or any((inner / KEEP).exists() for inner in folder.glob("*/"))

    def take_over(self) -> None:
        self._remove(".saving-*")
        self._remove(".removing-*")

    def partial(self, name: Name, tag: str) -> Path:
        return self.folder / f".saving-{name}-{tag}"

    def abandon(self, partial: Path) -> None:
        for path in self.folder.glob(f"{partial.name}*"):  # They are this job's alone, so they need no fence.
            shutil.rmtree(path, ignore_errors=True)

    def commit(self, name: Name, partial: Path, *, keep: bool = False) -> None:
        if keep:
            (partial / KEEP).touch()
        self._rename(partial.name, str(name))
        descriptor = os.open(self.folder, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            os.fsync(descriptor)  # The new name must outlast a power cut before the old ones go.
        os.close(descriptor)
        self._remove(".saving-*")

    def set_aside(self, step: int, tag: str) -> Path:
        return self._rename(str(step), f"damaged-{step}-{tag}")

    def _delete(self, name: str, tag: str) -> None:
        # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
        self._rename(name, f".removing-{name}-{tag}")
        self._remove(".removing-*")

    def retire(self, name: str) -> Path:
        return self._rename(name, f"kept-{name}-{uuid.uuid4().hex[:8]}")

    def _copy(self, source: Location, partial: Path) -> None:
        if isinstance(source, Path):
            shutil.copytree(source, partial, ignore=shutil.ignore_patterns(KEEP), copy_function=_link)
        else:
            super()._copy(source, partial)

    def _rename(self, old: str, new: str) -> Path:
        fenced = lock.fenced(self.folder)
        try:
            (fenced / old).rename(fenced / new)
        except FileNotFoundError:
            lock.fenced(self.folder)  # It raises Lost, if that is the cause.
            raise
        return self.folder / new

    def _remove(self, pattern: str) -> None:
        for path in lock.fenced(self.folder).glob(pattern):
            shutil.rmtree(path, ignore_errors=True)


def _link(source: str, target: str) -> None:
    """A checkpoint's files are never rewritten, so two runs on one file system can share them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


class BucketIndex(CheckpointIndex):
    def names(self) -> list[str]:
        """A checkpoint that was copied from a disk has no tag. Its checksums.json stands for its commit."""
        listed = [entry.name for entry in self.folder.iterdir() if re.fullmatch(NAME, entry.name)]
        commits = read_commits(self.folder.parent)
        others = [name for name in listed if name not in (*commits["steps"], *_aside(commits))]
        copied = [name for name in others if (self.folder / name / checksums.NAME).is_file()]
        # A job writes commits.json before it saves, and without it would sweep every save away.
        unnamed = () if "change" in commits else set(others) - set(copied)
        if any(any((self.folder / name).glob(f"*/{checksums.NAME}")) for name in unnamed):
            raise InputError(
                f"{self.folder.parent} has lost its {COMMITS}, which names its checkpoints. Restore it, or "
                'write one that names each: {"format": 1, "steps": {"STEP": "STEP/TAG"}, "damaged": [], '
                '"change": ""}.'
            )
        return [name for name in listed if name in commits["steps"]] + copied

    def path(self, name: Name) -> Any:
        return self.folder / read_commits(self.folder.parent)["steps"].get(str(name), str(name))

    def is_kept(self, name: Name) -> bool:
        return (self.folder / str(name) / KEEP).is_file() or (self.path(name) / KEEP).is_file()

    def take_over(self) -> None:
        self.names()  # It refuses a run that has lost commits.json.
        files = self.folder.files()  # Listed first, so that a job that stalls here has none of a later job's.
        commits = self._change(lambda commits: None)
        named = {*commits["steps"].values(), *_aside(commits)}
        saves = {
            file: re.match(r"\w+/[0-9a-f]{8}(?=/)", str(file.relative_to(self.folder))) for file in files
        }
        for save in {save[0] for save in saves.values() if save} - named:
            step = save.partition("/")[0]
            if self.folder / step / KEEP in files or self.folder / save / KEEP in files:  # As from a backup.
                named.add(save)
                warn(
                    f'{self.folder}/{save} is kept, but {COMMITS} does not name it. To use it, add "{step}": '
                    f'"{save}" to its steps while no job runs.'
                )
        _unlink_all([file for file, save in saves.items() if save and save[0] not in named])

    def partial(self, name: Name, tag: str) -> Any:
        return self.folder / str(name) / tag

    def abandon(self, partial: Any) -> None:
        """It is left to the next job: a commit whose reply never came may yet have been made."""

    def commit(self, name: Name, partial: Any, *, keep: bool = False) -> None:
        if keep:
            partial.with_name(KEEP).touch()
        lock.flush(self.folder)  # A resume needs the metrics up to this step.
        self._change(lambda commits: commits["steps"].update({str(name): f"{name}/{partial.name}"}))

    def set_aside(self, step: int, tag: str) -> Any:
        folder = self.path(step)
        self._change(lambda commits: commits["damaged"].append(commits["steps"].pop(str(step), str(step))))
        return folder

    def _delete(self, name: str, tag: str) -> None:
        folder = self.path(name)
        files = folder.files()
        self._change(lambda commits: commits["steps"].pop(name, None))
        (folder / checksums.NAME).unlink()
        _unlink_all(files)

    def retire(self, name: str) -> Any:
        folder, mark = self.path(name), self.folder / name / KEEP
        (folder / KEEP).touch()  # The mark goes with this save, and not with the step's next one.
        self._change(lambda commits: commits.setdefault("kept", []).append(commits["steps"].pop(name, name)))
        if mark != folder / KEEP:
            mark.unlink()
        return folder

    def _change(self, edit: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        commits: dict[str, Any] = {}

        def changed() -> bytes:
            commits.update(read_commits(self.folder.parent))
            edit(commits)
            # A version may be a hash of the content, and none may come twice.
            return json.dumps(commits | {"change": uuid.uuid4().hex}, indent=2).encode() + b"\n"

        lock.write(self.folder.with_name(COMMITS), changed)
        return commits


def _unlink_all(files: Iterable[Location]) -> None:
    each_at_once(lambda file: file.unlink(), files)


def _aside(commits: dict[str, Any]) -> list[str]:
    """The folders that are no checkpoints of the run any more, and that stay."""
    return [*commits["damaged"], *commits.get("kept", [])]


def index_of(run: "str | Location") -> CheckpointIndex:
    place = locate(run).absolute()
    return BucketIndex(place) if storage_of(place).remote else DiskIndex(place)


def saved_steps(run: "str | Location") -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    return index_of(run).steps()


def lasting_steps(run: "str | Location") -> list[int]:
    """`saved_steps`, less an interim checkpoint."""
    index = index_of(run)
    steps = index.steps()
    return steps[:-2] + [step for step in steps[-2:] if not index.is_interim(step)]
