"""From what the user named to tasks."""

import importlib.util
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from treadle.errors import InputError
from treadle.research.evaluation.choices import Choices
from treadle.research.evaluation.task import YAML, Task, TaskGroup
from treadle.storage import locate

Names = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Opened:
    tasks: list[Task]
    groups: list[TaskGroup]

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.tasks] + [each.name for each in self.groups]


def open_tasks(names: Names) -> Opened:
    """Reads the data of the harness's tasks and YAML files, and of files of choices."""
    own, others = check_tasks(names)
    tasks: list[Task] = [*own]
    groups: list[TaskGroup] = []
    if others:
        from treadle.research.evaluation.catalogue import load

        theirs, groups = load(others)
        tasks += theirs
    opened = Opened(tasks, groups)
    for name in (name for name, times in Counter(opened.names).items() if times > 1):
        raise InputError(f"Two tasks have the name {name}. Rename a file, or leave one out.")
    return opened


def check_tasks(names: Names) -> tuple[list[Choices], list[str]]:
    """The files of choices, and what is left for the harness. It is quick, and needs no network."""
    own, others = [], []
    for name in _listed(names):
        path = locate(name)
        if path.suffix.lower() in YAML:
            if not isinstance(path, Path):
                raise InputError(f"The harness reads its YAML files from a disk, not from {path}. Copy it.")
            if not path.is_file():
                raise InputError(f"There is no file {name}. Check the task's path.")
            others.append(str(path))
        elif _is_file(name):
            own.append(Choices(path))
        else:
            others.append(name)
    if others:
        require_harness(others[0])
    return own, others


def require_harness(user: str) -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError(
            f'{user} needs lm-evaluation-harness. Install it: pip install ".[eval]". '
            "A .jsonl file of your own needs no extra."
        )


def _listed(names: Names) -> list[str]:
    """Commas part names, except in the path of a file that exists."""
    given = [os.fspath(each) for each in ([names] if isinstance(names, str | os.PathLike) else names)]
    parts = (part for each in given for part in ([each] if os.path.isfile(each) else each.split(",")))  # noqa: PTH113 (It takes any length.)
    if not (listed := list(dict.fromkeys(filter(None, map(str.strip, parts))))):
        raise InputError("No task is named. Give names such as hellaswag, or .jsonl or .yaml files.")
    return listed


def _is_file(name: str) -> bool:
    """Some of the harness's names have dots, but none has a slash or a data file's suffix."""
    from treadle.data.read.readers import RECORD_SUFFIXES, suffix_of

    path = Path(name)
    return "/" in name or suffix_of(path) in RECORD_SUFFIXES or bool(path.suffix and path.is_file())
