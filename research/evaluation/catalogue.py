"""Finds and loads lm-evaluation-harness's tasks. This is the only place where a task may download."""

import difflib
import functools
import re
import shlex
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import lm_eval.tasks
from lm_eval.tasks import TaskManager

from treadle.errors import InputError
from treadle.research.evaluation.harness import HarnessTask, cause_of, contained, metric_name
from treadle.research.evaluation.task import YAML, TaskGroup

_LOCAL_FORMATS = ("json", "csv", "parquet", "arrow", "text")


def load(names: list[str]) -> tuple[list[HarnessTask], list[TaskGroup]]:
    """`names` are of tasks, groups and tags, patterns of them, or the paths of YAML files."""
    tasks, groups = [], []
    for name in names:
        # Left to itself, datasets reports each load to a server, even that of a local file.
        with contained(name), mock.patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False):
            manager, specs = _find(name)
            try:
                loaded = manager.load(specs)
            except Exception as error:
                if (source := _remote_source(error)) is None:
                    raise
                raise InputError(
                    f"Cannot download {source}, the data of {name} ({cause_of(error)}).\n"
                    "For a cluster with no internet, run this on a machine that has it:\n"
                    f"  HF_HOME=hf-cache treadle eval --download --tasks {shlex.quote(','.join(names))}\n"
                    "Copy hf-cache to the cluster, and there set HF_HOME to the copy and HF_HUB_OFFLINE=1. "
                    "A gated data set needs HF_TOKEN too."
                ) from None
            tasks += [HarnessTask(task) for task in loaded["tasks"].values()]
            groups += [_group(group) for group in loaded["groups"].values() if group.aggregate_metric_list]
    return tasks, groups


def _find(name: str) -> tuple[Any, list[str]]:
    """Indexing the harness's 15,000 files takes ten seconds, and a single task does without it."""
    if Path(name).suffix.lower() in YAML:
        if not _is_group(Path(name).read_bytes()):
            return TaskManager(include_defaults=False), [name]
        return _group_in(Path(name))
    files = [file for file, text in _mentions(name) if not _is_group(text)]
    if len(files) == 1:
        return TaskManager(include_defaults=False), [str(files[0])]
    if matches := _everything().match_tasks([name]):
        return _everything(), matches
    near = difflib.get_close_matches(name, _everything().all_tasks, n=1)
    raise InputError(
        f"The harness has no task {name}. {f'Did you mean {near[0]}? ' if near else ''}"
        "The names are in the harness's lm_eval/tasks folder. A task of your own is a .jsonl or .yaml file."
    )


def _group_in(file: Path) -> tuple[Any, list[str]]:
    """A group's members lie beside it, or are the harness's."""
    beside = TaskManager(include_path=file.parent, include_defaults=False)
    for entry in beside.task_index.values():
        if entry.yaml_path == file and entry.cfg:
            own = all(isinstance(each, str) and each in beside.task_index for each in entry.cfg["task"])
            return beside if own else TaskManager(include_path=file.parent), [entry.name]
    raise InputError(f"The harness finds no group in {file}. Check its syntax, and end its name with .yaml.")


def _mentions(name: str) -> list[tuple[Path, bytes]]:
    wanted = name.encode(errors="replace")
    defines = re.compile(rb"""^["']?task["']?: *["']?%b["']?\s*$""" % re.escape(wanted), re.MULTILINE)
    texts = ((file, file.read_bytes()) for file in Path(lm_eval.tasks.__file__).parent.rglob("*.yaml"))
    return [(file, text) for file, text in texts if wanted in text and defines.search(text)]


def _is_group(text: bytes) -> bool:
    return bool(re.search(rb"""^(\xef\xbb\xbf)?["']?group["']?:""", text, re.MULTILINE))


@functools.cache
def _everything() -> Any:
    return TaskManager()


def _remote_source(error: Exception) -> str | None:
    """The data set that a task was fetching when it met `error`. The errors' types are too many to list."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is datasets.load_dataset.__code__:
            path, files = frame.f_locals["path"], str(frame.f_locals["data_files"])
            if path in _LOCAL_FORMATS:
                return files if "://" in files else None
            return path if isinstance(path, str) and not Path(path).exists() else None
    return None


def _group(group: Any) -> TaskGroup:
    members = group.get_all_tasks()
    filters = [each["name"] for task in members for each in task.config.filter_list or [{"name": "none"}]]
    by_size = {
        metric_name(each.metric, name): each.weight_by_size
        for each in group.aggregate_metric_list
        for name in each.filter_list or filters
    }
    return TaskGroup(group.name, [task.task_name for task in members], by_size)
