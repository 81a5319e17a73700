"""Which checkpoints a run has, and how one comes to exist or ceases to. It knows nothing of their content.

On a file system, checkpoints/STEP is written under a hidden name and renamed when complete, so a folder with
a step's name is always a finished save.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from treadle.errors import InputError, TreadleError
from treadle.files import Location, read_json
from treadle.folders import copy_tree
from treadle.terminal import say

SAVED = ".saved"
"""An empty file beside checkpoints/. It tells a run that lost them from one that never saved."""
KEEP = "KEEP"
"""An empty file in a milestone. It outlasts a resume that forgets `keep_every`, and users may add it."""
COMMITS = "commits.json"
"""Beside checkpoints/ in a bucket, and in a copy from one. See commits.py."""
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


class Shelf:
    """Anyone may read it. Changes are for rank 0 of the job that holds the run."""

    def __init__(self, run: Location) -> None:
        self.folder: Any = run / "checkpoints"

    def names(self) -> list[str]:
        return [path.name for path in self.folder.glob("*") if re.fullmatch(NAME, path.name)]

    def steps(self) -> list[int]:
        return sorted(int(name) for name in self.names() if name != BASE)

    def path(self, name: Name) -> Location:
        """The folder that has this checkpoint's files."""
        inner = read_commits(self.folder.parent)["steps"].get(str(name))
        return self.folder / (inner if inner and (self.folder / inner).is_dir() else str(name))

    def is_kept(self, name: Name) -> bool:
        """In a copy from a bucket, a step's folder may hold several saves, and any may have the mark."""
        folder = self.folder / str(name)
        return (folder / KEEP).exists() or any((inner / KEEP).exists() for inner in folder.glob("*/"))

    def take_over(self) -> None:
        """Removes what a killed job left, which would take the next save's room."""
        self._remove(".saving-*")
        self._remove(".removing-*")

    def partial(self, name: Name, tag: str) -> Location:
        """Where to write a checkpoint that is to be committed. No other job has the same `tag`."""
        return self.folder / f".saving-{name}-{tag}"

    def abandon(self, partial: Any) -> None:
        self._remove(f"{partial.name}*")

    def commit(self, name: Name, partial: Any, *, keep: bool = False) -> None:
        if keep:
            (partial / KEEP).touch()
        partial.rename(self.folder / str(name))
        descriptor = os.open(self.folder, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            os.fsync(descriptor)  # The new name must outlast a power cut before the old ones go.
        os.close(descriptor)
        self._remove(".saving-*")

    def copy_in(self, name: Name, other: "Shelf") -> None:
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
                place = self._retire(name)
                say(
                    f"The run has left checkpoint {name} behind. As it is marked {KEEP}, it stays in {place}."
                )
            else:
                self._delete(name, tag)

    def drop_base(self, tag: str) -> None:
        self.delete([BASE] * (BASE in self.names()), tag)

    def set_aside(self, step: int, tag: str) -> Location:
        """Ends a checkpoint and keeps its files. Returns where they are."""
        return (self.folder / str(step)).rename(self.folder / f"damaged-{step}-{tag}")

    def _delete(self, name: str, tag: str) -> None:
        # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
        (self.folder / name).rename(self.folder / f".removing-{name}-{tag}")
        self._remove(".removing-*")

    def _retire(self, name: str) -> Location:
        """Frees the name of a checkpoint that has the mark. Returns where its files are."""
        return (self.folder / name).rename(self.folder / f"kept-{name}-{uuid.uuid4().hex[:8]}")

    def _copy(self, source: Location, partial: Any) -> None:
        if isinstance(source, Path):
            shutil.copytree(source, partial, ignore=shutil.ignore_patterns(KEEP), copy_function=_link)
        else:
            copy_tree(source, partial, skip=KEEP)

    def _remove(self, pattern: str) -> None:
        for path in self.folder.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)


def _link(source: str, target: str) -> None:
    """A checkpoint's files are never rewritten, so two runs on one file system can share them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
