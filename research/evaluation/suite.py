"""From what the user named to tasks that are made ready once, and scored any number of times."""

from __future__ import annotations

import hashlib
import importlib.util
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.research.evaluation import questions, results
from treadle.research.evaluation.choices import Choices
from treadle.research.evaluation.questions import Question
from treadle.research.evaluation.results import BITS_PER_BYTE, Result, TaskScore
from treadle.research.evaluation.task import YAML, Task, TaskGroup, TaskSettings
from treadle.storage import Location, locate
from treadle.terminal import plural, warn

if TYPE_CHECKING:
    from treadle.research.inference.language_model import LanguageModel


Names = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Opened:
    tasks: list[Task]
    groups: list[TaskGroup]

    @property
    def names(self) -> list[str]:
        return [task.name for task in self.tasks] + [averaged.name for averaged in self.groups]


def open_tasks(names: Names) -> Opened:
    """Reads the data of the harness's tasks and YAML files, and of files of choices."""
    own, others = check_tasks(names)
    tasks: list[Task] = [*own]
    groups: list[TaskGroup] = []
    if others:
        from treadle.research.evaluation.harness import load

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
    given = [os.fspath(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]
    parts = (part for name in given for part in ([name] if os.path.isfile(name) else name.split(",")))  # noqa: PTH113 (It takes any length.)
    if not (listed := list(dict.fromkeys(filter(None, map(str.strip, parts))))):
        raise InputError("No task is named. Give names such as hellaswag, or .jsonl or .yaml files.")
    return listed


def _is_file(name: str) -> bool:
    """Some of the harness's names have dots, but none has a slash or a data file's suffix."""
    from treadle.data.read.readers import RECORD_SUFFIXES, suffix_of

    path = Path(name)
    return "/" in name or suffix_of(path) in RECORD_SUFFIXES or bool(path.suffix and path.is_file())


class Suite:
    """Making one finds every mistake in the tasks that can be found without the model's weights."""

    def __init__(self, opened: Opened, settings: TaskSettings, tokenizer: Tokenizer, context: int):
        self._opened = opened
        self._questions = [
            questions.encode(task.pose(settings, tokenizer), tokenizer, context, task.name)
            for task in opened.tasks
        ]
        self.size = sum(map(len, self._questions))
        """The number of questions."""
        blank = ["" if question.request.kind == "generate" else (-1.0, False) for question in self._all()]
        self.outlines = self.judge(blank)
        """The results for made-up answers, which have the real ones' items and settings."""

    def agree(self) -> None:
        """Refuses ranks that would ask different questions, and so wait for each other for ever."""
        digests = {}
        for task, own in zip(self._opened.tasks, self._questions, strict=True):
            digest = hashlib.sha256(repr([question.request.options for question in own]).encode())
            for window in (window for question in own for window in question.windows):
                digest.update(b"|".join(ids.tobytes() for ids in window))
            digests[f"the items of {task.name}"] = digest.hexdigest()[:12]
        group.agree(digests)

    def rehearse(self, lm: LanguageModel) -> None:
        """Asks the longest question of each kind."""
        longest = {
            question.request.kind: question
            for question in sorted(self._all(), key=lambda asked: asked.tokens)
        }
        for question in longest.values():
            questions.ask(lm, [question])

    def answers(self, lm: LanguageModel, on_batch: Callable[[], None] = lambda: None) -> Iterator[list[Any]]:
        """A part at a time."""
        import jax

        for own in self._questions:  # Task by task, so that no score depends on what else is scored.
            for part in questions.parts(own, jax.device_count()):
                yield questions.ask(lm, part, on_batch)

    def judge(self, answers: Sequence[Any]) -> list[Result]:
        """From all of `answers`. Groups come last."""
        judged, rest = {}, iter(answers)
        for task, own in zip(self._opened.tasks, self._questions, strict=True):
            judged[task.name] = task.judge([next(rest) for _ in own])
            judged[task.name].truncated = len(
                {question.request.item for question in own if question.truncated}
            )
        for result in (result for result in judged.values() if result.unfinished):
            warn(
                f"{result.name} has {plural(result.unfinished, 'item')} whose reply was cut off before "
                f"{result.reasoning_end}, and so gave no answer. To let the model finish, raise max_tokens."
            )
        groups = [
            _averaged(averaged, [judged[name] for name in averaged.members])
            for averaged in self._opened.groups
        ]
        return [*judged.values(), *groups]

    def score(self, lm: LanguageModel, on_part: Callable[[int], None] = lambda done: None) -> list[Result]:
        answers: list[Any] = []
        for part in self.answers(lm):
            answers += part
            on_part(len(answers))
        return self.judge(answers)

    def _all(self) -> Iterator[Question]:
        return (question for own in self._questions for question in own)


def evaluate_tasks(
    lm: LanguageModel,
    tasks: Names,
    *,
    shots: int | None = None,
    limit: int | None = None,
    chat: bool = False,
    delimiter: str | None = None,
    reasoning_end: str | None = None,
    max_tokens: int | None = None,
    out: str | os.PathLike[str] | None = None,
) -> dict[str, dict[str, Any]]:
    """Scores a model on benchmarks: `{"piqa": {"acc": 0.63, "acc_stderr": 0.011, ...}}`.

    `tasks` are lm-evaluation-harness's names or YAML files, or files of `context`, `choices` and `answer`.
    `shots` overrules each task's number of solved examples, `limit` keeps its first items, and `chat` uses
    the chat template. `delimiter` goes before each choice in such a file. A reply has up to `max_tokens`, and
    what it has up to `reasoning_end` is skipped. The folder `out` gets each item's result. Every rank
    of a job must call it.
    """
    settings = TaskSettings(shots, limit, chat, delimiter, reasoning_end, max_tokens)
    opened = open_tasks(tasks)
    if out is not None:
        results.check_outputs(opened.names, locate(out))
        make_folder(locate(out))
    suite = Suite(opened, settings, lm.tokenizer, lm.context)
    suite.agree()
    scored = suite.score(lm)
    if out is not None:
        keep(scored, locate(out))
    return {result.name: result.summary() for result in scored}


def harness_model(lm: LanguageModel, *, reasoning_end: str | None = None) -> Any:
    """`lm` as a model of lm-evaluation-harness, for `lm_eval.simple_evaluate(model=...)`."""
    require_harness("harness_model")
    from treadle.research.evaluation.adapter import HarnessModel

    return HarnessModel(lm, TaskSettings(reasoning_end=reasoning_end))


def make_folder(folder: Location) -> None:
    """Rank 0 makes the results' folder, so that a bad path is told before the work."""

    def make() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot write in {folder}: {error.strerror}. Make room, or fix the path."
            ) from None

    group.once(make)


def keep(scored: list[Result], folder: Location) -> None:
    """Rank 0 saves the results."""
    group.once(lambda: results.save(scored, folder))


def _averaged(tasks: TaskGroup, members: list[Result]) -> Result:
    items = [{"id": item["id"], "task": member.name} for member in members for item in member.items]
    shots = members[0].shots if len({member.shots for member in members}) == 1 else None
    result = Result(tasks.name, shots, members[0].chat, items, sum(member.truncated for member in members))
    result.reasoning_end = next(filter(None, (member.reasoning_end for member in members)), None)
    result.max_tokens = next(filter(None, (member.max_tokens for member in members)), None)
    result.unfinished = sum(member.unfinished for member in members)
    for metric, by_size in ({BITS_PER_BYTE: any(tasks.by_size.values())} | tasks.by_size).items():
        having = [member for member in members if metric in member.scores]
        if not having or (having != members and metric not in tasks.by_size):
            continue
        sizes = np.array([len(member.items) if by_size else 1 for member in having])
        shares = sizes / sizes.sum()
        value = float(shares @ [member.scores[metric] for member in having])
        stderr = math.hypot(*shares * [member.scores[results.stderr_of(metric)] for member in having])
        terms = None
        if all(metric in member.terms for member in members):
            terms = [
                float(value + share * len(items) / len(member.items) * (term - member.scores[metric]))
                for share, member in zip(shares, members, strict=True)
                for term in member.terms[metric]
            ]
        result.add(
            metric, TaskScore(value, stderr, terms), higher_is_better=having[0].higher_is_better[metric]
        )
    return result
