"""What a model scored on a task: the totals with their standard errors, and each item's part in them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import orjson

from treadle.errors import InputError
from treadle.storage import Location, read_json
from treadle.storage.outputs import Output

FORMAT = 1
BITS_PER_BYTE = "bits_per_byte"
OUTPUT = Output("treadle eval", rb'\{"format":\d+,"name":".*?","shots":\w+,"chat":\w+,"items":\[')


class TaskScore(NamedTuple):
    value: float
    stderr: float
    terms: list[float] | None = None
    """A number for each item, whose mean is `value` and whose spread gives `stderr`."""

    @classmethod
    def of(cls, terms: Sequence[float] | np.ndarray) -> "TaskScore":
        """The mean."""
        x = np.asarray(terms, np.float64)
        stderr = float(x.std(ddof=1)) / math.sqrt(len(x)) if len(x) > 1 else math.nan
        return cls(float(x.mean()), stderr, x.tolist())


def ratio(totals: Sequence[float], sizes: Sequence[float]) -> TaskScore:
    """One sum over another. The terms are its linearization, as in the delta method."""
    top, bottom = np.asarray(totals, np.float64), np.asarray(sizes, np.float64)
    value = top.sum() / bottom.sum()
    return TaskScore.of(value + (top - value * bottom) / bottom.mean())


def perplexity(log_probs: Sequence[float], sizes: Sequence[float]) -> TaskScore:
    nats = ratio([-log_prob for log_prob in log_probs], sizes)
    if nats.value > 300:  # Its variance would overflow.
        return TaskScore(math.exp(nats.value) if nats.value < 700 else math.inf, math.nan)
    return TaskScore.of(math.exp(nats.value) * (1 + np.asarray(nats.terms) - nats.value))


def bits_per_byte(log_probs: Sequence[float], sizes: Sequence[float]) -> TaskScore:
    return ratio([-log_prob / math.log(2) for log_prob in log_probs], sizes)


@dataclass
class Result:
    """Of one task, or of a group of tasks."""

    name: str
    shots: int | None
    chat: bool
    items: list[dict[str, Any]]
    """Each has an `id`, which is a hash of its content, and the model's `responses`."""
    truncated: int = 0
    """Items of which the model did not see the start."""
    scores: dict[str, float] = field(default_factory=dict)
    """Each metric, and its standard error."""
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    """It has every metric."""
    terms: dict[str, list[float]] = field(default_factory=dict)
    """For each metric that has them, as in `TaskScore`."""
    reasoning_end: str | None = None
    max_tokens: int | None = None
    """These two are the settings, if the task has the model write."""
    unfinished: int = 0
    """Items with a reply that was cut off before its reasoning ended, and so gave no answer."""

    def add(self, metric: str, estimate: TaskScore, *, higher_is_better: bool) -> None:
        self.scores |= {metric: estimate.value, stderr_of(metric): estimate.stderr}
        self.higher_is_better[metric] = higher_is_better
        if estimate.terms is not None:
            self.terms[metric] = estimate.terms

    def summary(self) -> dict[str, Any]:
        counts = {"items": len(self.items), "shots": self.shots, "truncated": self.truncated}
        return self.scores | counts | ({"unfinished": self.unfinished} if self.reasoning_end else {})

    def is_like(self, other: "Result") -> bool:
        """Whether both asked the same questions in the same way."""
        asked = [
            (
                result.shots,
                result.chat,
                result.reasoning_end,
                result.max_tokens,
                [item["id"] for item in result.items],
            )
            for result in (self, other)
        ]
        return asked[0] == asked[1]


def stderr_of(metric: str) -> str:
    """As the harness names it: before the filter, as in `exact_match_stderr,strict-match`."""
    name, comma, rest = metric.partition(",")
    return f"{name}_stderr{comma}{rest}"


def row_of(results: Iterable[Result]) -> dict[str, float]:
    """The scores under their names in a run's metrics."""
    return {
        f"eval_{metric}/{result.name}": value for result in results for metric, value in result.scores.items()
    }


def file_of(folder: Location, task: str) -> Location:
    return folder / f"{quote(task, safe=' ')}.json"


def check_outputs(tasks: Iterable[str], folder: Location) -> None:
    """Refuses a folder where results would replace other files."""
    for task in tasks:
        OUTPUT.check(file_of(folder, task))


def save(results: Iterable[Result], folder: Location) -> None:
    """A file for each task. A number that is not finite is stored as null."""
    for result in results:
        content = orjson.dumps(
            {"format": FORMAT} | vars(result),
            default=str,
            option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS,
        )
        OUTPUT.write(file_of(folder, result.name), content + b"\n")


def read(folder: Location, task: str) -> Result | None:
    if not (file := file_of(folder, task)).is_file():
        return None
    stored = read_json(file, newest_format=FORMAT)
    try:
        stored = {"reasoning_end": None, "max_tokens": None, "unfinished": 0} | stored
        result = Result(**{member.name: stored[member.name] for member in fields(Result)})
        ids = [item["id"] for item in result.items]
        if all(len(terms) == len(ids) for terms in result.terms.values()):
            return result
    except (KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"{file} does not hold a task's results. Restore it, or delete it and score again.")
