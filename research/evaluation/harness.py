"""lm-evaluation-harness's tasks, which write the prompts and judge the answers. Only they may download."""

import contextlib
import difflib
import functools
import io
import logging
import math
import random
import re
import shlex
import sys
import textwrap
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import lm_eval.tasks
import numpy as np
from lm_eval.api import metrics
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from treadle.data.chat.encode import turn_ends
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError, TreadleError
from treadle.research.evaluation import results
from treadle.research.evaluation.results import BITS_PER_BYTE, Result, TaskScore
from treadle.research.evaluation.task import (
    YAML,
    Request,
    Task,
    TaskGroup,
    TaskSettings,
    Unfinished,
    chat_prompt,
    identify,
)
from treadle.terminal import plural, warn

RESAMPLES = 100  # For the standard error of a score that is no mean, such as BLEU.
_said: set[str] = set()


class HarnessTask(Task):
    def __init__(self, task: Any):
        self.name, self._task, self._own_shots = task.task_name, task, task.get_config("num_fewshot")
        if getattr(task, "UNSAFE_CODE", False):
            raise InputError(
                f"{self.name} runs the code that the model writes, which Treadle does not do. In a sandbox, "
                "give treadle.harness_model(lm) to lm_eval.simple_evaluate."
            )
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"{self.name} has images or sound, and only text is scored. Leave it out.")

    def pose(self, settings: TaskSettings, tokenizer: Tokenizer) -> list[Request]:
        task, self._chat, self._shots = self._task, settings.chat, settings.shots
        self._settings = settings
        if self._shots and self._own_shots == 0:
            warn(f"{self.name} is defined with no shots, so it gets none.")
        if self._shots is None or self._own_shots == 0:
            self._shots = self._own_shots or 0

        def template(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
            return chat_prompt(messages, tokenizer, new_turn=add_generation_prompt)

        with contained(self.name), contextlib.redirect_stderr(io.StringIO()):  # It would draw a bar.
            task.set_config("num_fewshot", self._shots)
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            task.build_all_requests(
                limit=settings.limit,
                apply_chat_template=settings.chat,
                fewshot_as_multiturn=settings.chat,
                chat_template=template if settings.chat else None,
            )
            by_item = defaultdict(list)
            for instance in task.instances:
                by_item[instance.doc_id].append(instance)
            self._items = [
                sorted(instances, key=lambda instance: instance.idx) for instances in by_item.values()
            ]
            self._right = [self._right_answer(item) for item in self._items]
            ends = turn_ends(tokenizer) if settings.chat else ()
            stops = [tokenizer.decode([end]) for end in sorted(ends)]
            asked = [
                request_of(instance, stops, settings)
                for instance in task.instances
                for _ in range(instance.repeats)
            ]
        self._warn_of_flaws()
        return asked + [answer for answer in self._right if isinstance(answer, Request)]

    def judge(self, answers: Sequence[Any]) -> Result:
        task, rest = self._task, iter(answers)
        for instance in task.instances:
            given = [next(rest) for _ in range(instance.repeats)]
            rolling = instance.request_type == "loglikelihood_rolling"
            instance.resps, instance.filtered_resps = (
                [answer[0] if rolling else answer for answer in given],
                {},
            )
        rows = [
            {"id": identify(item[0].doc), "responses": [x for instance in item for x in instance.resps]}
            for item in self._items
        ]
        result = Result(self.name, self._shots, self._chat, rows)
        if task.OUTPUT_TYPE == "generate_until":
            result.reasoning_end, result.max_tokens = self._settings.reasoning_end, self._settings.max_tokens
        result.unfinished = sum(any(isinstance(x, Unfinished) for x in row["responses"]) for row in rows)
        with contained(self.name):
            task.apply_filters()
            values: dict[tuple[str, str], list[Any]] = defaultdict(list)
            for name in task.instances[0].filtered_resps:
                for row, item in zip(result.items, self._items, strict=True):
                    scores = task.process_results(
                        item[0].doc, [instance.filtered_resps[name] for instance in item]
                    )
                    for metric, value in scores.items():
                        row[metric_name(metric, name)] = value
                        values[metric, name].append(value)
            for (metric, name), per_item in values.items():
                estimate = _estimate(task.aggregation().get(metric, metrics.mean), per_item)
                result.add(
                    metric_name(metric, name),
                    estimate if len(per_item) == len(rows) else estimate._replace(terms=None),
                    higher_is_better=task.higher_is_better().get(metric) is not False,
                )
        known = [
            (next(rest)[0], right.continuation)
            if isinstance(right, Request)
            else (right.resps[0][0], right.args[1])
            for right in self._right
            if right
        ]
        if known and BITS_PER_BYTE not in result.scores:
            bits = results.bits_per_byte([x for x, _ in known], [len(text.encode()) for _, text in known])
            whole = len(known) == len(rows)
            result.add(BITS_PER_BYTE, bits if whole else bits._replace(terms=None), higher_is_better=False)
        return result

    def _right_answer(self, item: list[Any]) -> Any:
        """The instance that scores an item's right answer, or a further request that does, or None."""
        task, doc, kind = self._task, item[0].doc, self._task.OUTPUT_TYPE
        if kind == "loglikelihood" and len(item) == 1:
            return item[0]
        if self._chooses:
            gold = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
            gold, choices = gold[0] if isinstance(gold, list) and gold else gold, task.doc_to_choice(doc)
            index = choices.index(gold) if isinstance(gold, str) and gold in choices else gold
            return item[index] if isinstance(index, int) and 0 <= index < len(choices) else None
        if kind == "generate_until" and len(item) == 1 and task.config.doc_to_choice is None:
            gold, context = task.doc_to_target(doc), item[0].args[0]
            gold = gold[0] if isinstance(gold, list) and gold else gold
            if isinstance(gold, str | int) and (text := str(gold)):
                joined = (
                    context[-1:].isspace() or text[0].isspace() or (self._chat and not task.config.gen_prefix)
                )
                return Request(
                    "rolling",
                    _place(item[0]),
                    context,
                    text if joined else task.config.target_delimiter + text,
                )
        return None

    @property
    def _chooses(self) -> bool:
        """Whether it is multiple choice, with answers that mean what they usually do."""
        task = self._task
        usual = hasattr(task, "multiple_input") and task.config.process_results is None
        return task.OUTPUT_TYPE == "multiple_choice" and usual

    def _warn_of_flaws(self) -> None:
        """Published tasks have a few of these, and the published scores include them."""
        if not self._chooses:
            return
        items = zip(self._items, self._right, strict=True)
        flaws = {
            "an answer that is out of range, which counts as wrong": [
                item for item, right in items if not right
            ],
            "an empty choice": [item for item in self._items if "" in self._task.doc_to_choice(item[0].doc)],
        }
        for flaw, places in flaws.items():
            if places:
                first = _place(places[0][0])
                warn(f"{self.name} has {plural(len(places), 'item')} with {flaw}. The first is {first}.")


def request_of(instance: Any, stops: Sequence[str], settings: TaskSettings) -> Request:
    """Generation ends at `stops` as well as at the task's own."""
    first, place = instance.args[0], _place(instance)
    if instance.request_type == "loglikelihood_rolling":
        return Request("rolling", place, "", first)
    if instance.request_type == "loglikelihood":
        if not isinstance(instance.args[1], str):
            raise InputError(f"{place}: the target {instance.args[1]!r:.40} is not text. Fix doc_to_target.")
        return Request("score", place, first, instance.args[1])
    given: dict[str, Any] = dict(normalize_gen_kwargs(instance.args[1], DEFAULT_MAX_GEN_TOKS))
    samples, temperature = given.pop("do_sample"), float(given.pop("temperature", 1))
    options = {
        "max_tokens": given.pop("max_gen_toks"),
        "stop": [stop for stop in (*given.pop("until"), *stops) if stop],
        "temperature": temperature if samples else 0.0,
        "top_k": given.pop("top_k", None) or None,
        "top_p": given.pop("top_p", None),
    }
    if settings.max_tokens:
        options["max_tokens"] = settings.max_tokens
    if settings.reasoning_end:
        options["reasoning_end"] = settings.reasoning_end
    neutral = {"num_beams": 1, "repetition_penalty": 1}
    if ignored := [key for key, value in given.items() if value != neutral.get(key)]:
        _say_once(f"{instance.task_name} sets {', '.join(ignored)}, which Treadle's generation does not use.")
    return Request("generate", place, first, options=options)


def metric_name(metric: str, filter_name: str) -> str:
    return metric if filter_name == "none" else f"{metric},{filter_name}"


@contextlib.contextmanager
def contained(name: str) -> Iterator[None]:
    """Runs a task's code with the harness's seeds. Its output, warnings and errors become ours."""
    logger, heard = logging.getLogger("lm_eval"), _Heard(logging.WARNING)
    states, propagates = (random.getstate(), np.random.get_state()), logger.propagate
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    logger.addHandler(heard)
    logger.propagate = False
    try:
        with contextlib.redirect_stdout(sys.stderr), np.errstate(divide="ignore"):  # By an empty choice.
            yield
    except TreadleError:
        raise
    except ImportError as error:
        raise InputError(
            f"The task {name} needs a further package ({cause_of(error)}). Install it."
        ) from error
    except Exception as error:
        raise InputError(
            f"The task {name} fails ({cause_of(error)}). Check its YAML and its data."
        ) from error
    finally:
        logger.removeHandler(heard)
        logger.propagate = propagates
        random.setstate(states[0])
        np.random.set_state(states[1])
        heard.tell(name)


def cause_of(error: BaseException) -> str:
    """In a line, with the error behind it: datasets' own says only that there was one."""
    chain = [error, *([error.__cause__] if error.__cause__ else [])]
    return "; ".join(textwrap.shorten(f"{type(cause).__name__}: {cause}", 250) for cause in chain)


class _Heard(logging.Handler):
    """The first of each of the harness's warnings, and their number: some come once an item."""

    def __init__(self, level: int):
        super().__init__(level)
        self._first: dict[tuple[str, int], str] = {}
        self._times: Counter[tuple[str, int]] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        self._first.setdefault((record.pathname, record.lineno), record.getMessage())
        self._times[record.pathname, record.lineno] += 1

    def tell(self, name: str) -> None:
        for place, text in self._first.items():
            times = f" ({self._times[place]:,} times)" if self._times[place] > 1 else ""
            _say_once(f"The harness, on {name}: {textwrap.shorten(text, 250)}{times}")


def _say_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        warn(text)


def _place(instance: Any) -> str:
    return f"{instance.task_name}, item {instance.doc_id}"


def _estimate(aggregate: Callable[[list[Any]], float], values: list[Any]) -> TaskScore:
    if aggregate is metrics.mean:
        return TaskScore.of(values)
    if aggregate is metrics.perplexity:
        return results.perplexity(values, [1] * len(values))
    if aggregate is metrics.weighted_perplexity:
        return results.perplexity(*zip(*values, strict=True))
    if aggregate is metrics.bits_per_byte:
        return results.bits_per_byte(*zip(*values, strict=True))
    stderr = math.nan
    if len(values) > 1 and metrics.stderr_for_metric(aggregate, RESAMPLES):  # A task's own may be costly.
        draws = [aggregate(random.choices(values, k=len(values))) for _ in range(RESAMPLES)]
        stderr = float(np.std(draws, ddof=1))
    return TaskScore(float(aggregate(values)), stderr)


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
            own = all(isinstance(member, str) and member in beside.task_index for member in entry.cfg["task"])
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
    filters = [
        pipeline["name"] for task in members for pipeline in task.config.filter_list or [{"name": "none"}]
    ]
    by_size = {
        metric_name(aggregate.metric, name): aggregate.weight_by_size
        for aggregate in group.aggregate_metric_list
        for name in aggregate.filter_list or filters
    }
    return TaskGroup(group.name, [task.task_name for task in members], by_size)
