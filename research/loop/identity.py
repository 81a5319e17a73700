"""What decides an experiment's result and is not in its config or its data. A run keeps it in facts.json.

    code      for each class and function that the config names, a digest of each definition that it uses
    tasks     a digest of each task's files
    start     the trained model that it starts from
    changes   those of the above that the run went on with, and after which step

A run without the key `code` did not record any of it.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from treadle.code.digests import digest, digests, edited
from treadle.code.syntax import read_file
from treadle.errors import InputError
from treadle.research.config import user_code
from treadle.research.config.declared import DeclaredObjective
from treadle.research.config.run import Config
from treadle.research.evaluation.suite import check_tasks
from treadle.research.runs.source import Run
from treadle.research.source import ModelSource
from treadle.terminal import say

Facts = dict[str, Any]

HALTED = "halted"
"""A key of the facts: the latest attempt stopped at one of the objective's functions."""
UNKNOWN = "unknown_before"
"""Another: the step up to which a run did not record its identity."""


def own_parts(config: Config) -> Facts:
    """The `code` and the `tasks`, as they are now."""
    return {"code": code_of(config), "tasks": dict(_task_digests(config.eval.tasks))}


def code_of(config: Config) -> dict[str, dict[str, str]]:
    classes = {type(x).__name__: type(x) for era in config.eras.values() for x in era.own_parts().values()}
    return {name: digests(part) for name, part in (classes | functions_of(config)).items()}


def functions_of(config: Config) -> dict[str, Any]:
    """Those that the objective calls outside the step, such as rewards, by name."""
    named = (
        x for x in DeclaredObjective(config.objective).functions() if isinstance(x, user_code.FunctionName)
    )
    return {name.rpartition(":")[2]: user_code.find_function(name) for name in named}


def edits(before: Facts, now: Facts, *, besides: Iterable[str] = ()) -> list[str]:
    """What was edited in the code and the task files that both have, `besides` the code of some parts."""
    old, new = before.get("code", {}), now.get("code", {})
    parts = sorted(old.keys() & new.keys() - {*besides})
    names = dict.fromkeys(name for part in parts for name in edited(old[part], new[part]))
    tasks = edited(before.get("tasks", {}), now.get("tasks", {}))
    return [*(f"the code of {name}" for name in names), *(f"the task {name}" for name in tasks)]


def start_of(source: ModelSource, known: Iterable[Facts | None] = ()) -> Facts:
    """The `start`. No weights are read for it if one of those `known` has the same files."""
    stamp = source.stamp()
    same = (start["fingerprint"] for start in known if start and start.get("stamp") == stamp)
    start = {"name": source.name, "fingerprint": next(same, None) or source.fingerprint(), "stamp": stamp}
    return start | source.progress()


def other_start(config: Config, start: Facts | None, copy: str | None = None) -> list[str]:
    """Whether `init_from` names other weights than `start`. One that is gone, or has trained on, does not."""
    if not start or any(str(name).startswith("hf:") for name in (config.init_from, config.encoder_from)):
        return []  # The Hub is not asked again.
    from treadle.research.inference.origin import open_origin  # It would slow `compare` and `status` by half.

    try:
        source = open_origin(config, copy)
        if start_of(source, [start])["fingerprint"] == start["fingerprint"]:
            return []
    except InputError:
        return []
    if "step" in start and source.has_passed(start["step"], start["mark"]):
        say(f"{config.init_from} has trained on. This work keeps the weights of its step {start['step']:,}.")
        return []
    return [f"the weights of {config.init_from}"]


def rows_used(config: Config, source: ModelSource, data: Facts) -> int:
    """The rows that `source` has trained on, if this config and `data` would give it the same ones again."""
    if not isinstance(source, Run) or config.init_replays or source.stored.get("seed") != config.seed:
        return 0
    theirs = source.facts.get("data", {}).get("train", {})
    if not {*theirs.items()} & {*data["train"].items()}:
        return 0
    return source.rows_drawn()


def _task_digests(names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Of the tasks that are files, and can be read."""
    for name in names:
        try:
            own, others = check_tasks([name])
            for task in own:
                yield task.name, task.digest
            for path in (Path(other) for other in others if Path(other).is_file()):
                yield path.stem, digest(_yaml_content(path))
        except (InputError, OSError):  # Whoever scores it says why.
            continue


def _yaml_content(path: Path) -> list[Any]:
    """Its lines, and the data and the Python files that they name."""
    lines = [line.rstrip() for line in path.read_text("utf-8-sig", "replace").splitlines()]
    text = "\n".join(line for line in lines if line and not line.lstrip().startswith("#"))
    content: list[Any] = []
    for module in re.findall(r"!function\s+([\w.]+)\.\w+", text):
        content.append(read_file(path.parent / f"{module.replace('.', '/')}.py")[0])
    for word in re.findall(r"[^\s'\"\[\],]{1,250}\.[a-z]{2,8}\b", text):
        if file := next((file for file in (Path(word), path.parent / word) if file.is_file()), None):
            text = text.replace(word, file.name)  # It may move.
            content.append(digest(file.read_bytes()))
    return [text, *content]
