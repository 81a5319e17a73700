"""The checkpoints of a run in a bucket, where nothing can be renamed.

A save goes to checkpoints/STEP/TAG/, and exists once commits.json names it. That one object changes only by
conditional writes, and each job begins by changing it. From then on no earlier job can commit or remove a
checkpoint, wherever it stalled.
"""

import json
import re
import uuid
from collections.abc import Callable
from typing import Any

from treadle.buckets.url import Url
from treadle.errors import InputError
from treadle.folders import copy_tree, each_at_once
from treadle.research.runs import checksums, lock
from treadle.research.runs.shelf import COMMITS, KEEP, NAME, Name, Shelf, read_commits
from treadle.terminal import warn


class BucketShelf(Shelf):
    folder: Url

    def names(self) -> list[str]:
        """A checkpoint that was copied from a disk has no tag. Its checksums.json stands for its commit."""
        listed = [each.name for each in self.folder.iterdir() if re.fullmatch(NAME, each.name)]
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

    def path(self, name: Name) -> Url:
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
        each_at_once(Url.unlink, [file for file, save in saves.items() if save and save[0] not in named])

    def partial(self, name: Name, tag: str) -> Url:
        return self.folder / str(name) / tag

    def abandon(self, partial: Any) -> None:
        """It is left to the next job: a commit whose reply never came may yet have been made."""

    def commit(self, name: Name, partial: Any, *, keep: bool = False) -> None:
        if keep:
            partial.with_name(KEEP).touch()
        lock.flush(self.folder)  # A resume needs the metrics up to this step.
        self._change(lambda commits: commits["steps"].update({str(name): f"{name}/{partial.name}"}))

    def set_aside(self, step: int, tag: str) -> Url:
        folder = self.path(step)
        self._change(lambda commits: commits["damaged"].append(commits["steps"].pop(str(step), str(step))))
        return folder

    def _delete(self, name: str, tag: str) -> None:
        folder = self.path(name)
        files = folder.files()
        self._change(lambda commits: commits["steps"].pop(name, None))
        (folder / checksums.NAME).unlink()
        each_at_once(Url.unlink, files)

    def _retire(self, name: str) -> Url:
        folder, mark = self.path(name), self.folder / name / KEEP
        (folder / KEEP).touch()  # The mark goes with this save, and not with the step's next one.
        self._change(lambda commits: commits.setdefault("kept", []).append(commits["steps"].pop(name, name)))
        if mark != folder / KEEP:
            mark.unlink()
        return folder

    def _copy(self, source: Any, partial: Any) -> None:
        copy_tree(source, partial, skip=KEEP)

    def _change(self, edit: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        commits: dict[str, Any] = {}

        def changed() -> bytes:
            commits.update(read_commits(self.folder.parent))
            edit(commits)
            # A version may be a hash of the content, and none may come twice.
            return json.dumps(commits | {"change": uuid.uuid4().hex}, indent=2).encode() + b"\n"

        lock.write(self.folder.with_name(COMMITS), changed)
        return commits


def _aside(commits: dict[str, Any]) -> list[str]:
    """The folders that are no checkpoints of the run any more, and that stay."""
    return [*commits["damaged"], *commits.get("kept", [])]
