"""Scores `eval.tasks` as a run trains. A mistake stops the run before step 1, and no later failure does."""

import dataclasses
import logging
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from treadle import errors
from treadle.errors import InputError, TreadleError
from treadle.parallel.cluster import group
from treadle.research.config.run import Config
from treadle.research.evaluation import results
from treadle.research.evaluation.results import Result
from treadle.research.evaluation.suite import Suite, check_tasks, open_tasks
from treadle.research.evaluation.task import TaskSettings
from treadle.research.loop.actions import Action
from treadle.research.runs.folder import writing
from treadle.research.runs.metrics import TASKS
from treadle.storage import Location, read_json, remove_tree, write_json
from treadle.terminal import say, warn

if TYPE_CHECKING:
    from treadle.research.loop.trainer import Trainer

T = TypeVar("T")
MOST_DEATHS = 2
"""Jobs in a row that may end while scoring, before a run scores only its last step."""


def check_new_tasks(config: Config, run: Location) -> None:
    """Refuses at once what takes no time to check."""
    if config.eval.tasks and not (run / TASKS / "state.json").exists():
        check_tasks(config.eval.tasks)


class Tasks(Action):
    """Scores `eval.tasks`. With none, it is never due."""

    _suite: Suite | None = None

    def __init__(self, trainer: "Trainer") -> None:
        config, self._attempt = trainer.config, trainer.attempt
        self._config, self._watchdog = config, trainer.attempt.watchdog
        self._folder, self._record = trainer.path / TASKS, trainer.path / TASKS / "state.json"
        names = (field.name for field in dataclasses.fields(TaskSettings))
        self._settings = TaskSettings(**{name: getattr(config.eval, name) for name in names})
        self._asked = {"tasks": list(config.eval.tasks)} | dataclasses.asdict(self._settings)
        for name in ("delimiter", "reasoning_end", "max_tokens"):
            if not self._asked[name]:  # Then the same is asked as by a run that has no such key.
                del self._asked[name]
        if group.rank() == 0:  # As with the rows of metrics, what came after the checkpoint is dropped.
            for folder in self._folder.glob("*"):
                if folder.name.isdecimal() and int(folder.name) > trainer.step:
                    remove_tree(folder)
        if config.eval.tasks:
            # Not `trainer.lm`, for which the watchdog has patience: ranks that lost one would wait for ever.
            self._lm = self._attempt.language_model(lambda: trainer.program.averaged(trainer.state))
            self._open(trainer.step)

    def _open(self, step: int) -> None:
        """`step` is the one that the run goes on from."""
        record = group.once(self._recall) if step else {}
        proven = record.get("asked") == self._asked
        self._deaths = record.get("unfinished", 0) if proven else 0
        try:
            self._suite = self._load()
        except TreadleError as error:
            if not proven:
                raise
            warn(f"The run goes on without eval.tasks, which worked before. {error}")
            return
        if not proven:
            self._warn_of_other_settings(record.get("asked", {}), step)
            self._suite.rehearse(self._lm)
            group.once(lambda: self._note(0))
        if self._deaths >= MOST_DEATHS:
            warn(
                f"{self._deaths} jobs in a row ended while scoring eval.tasks, so only the last step will be "
                "scored. To score the checkpoints in another job, use `treadle eval --follow`."
            )

    def due(self, step: int, *, last: bool) -> bool:
        if not (self._suite and step):
            return False
        config = self._config
        every = config.eval.every if config.eval.tasks_every is None else config.eval.tasks_every
        return step == config.steps or bool(every and step % every == 0 and self._deaths < MOST_DEATHS)

    def done(self, step: int) -> bool:
        if not (self._suite and self.due(step, last=True)):
            return True
        return group.once(partial(is_scored, self._folder, step, self._suite))

    def run(self, trainer: "Trainer") -> None:
        """Logs a row of metrics, unless scoring fails or a signal comes: then it says so."""
        step, stop = trainer.step, trainer.stop
        self._attempt.checkpoints.wait()  # If memory is short, the kernel may kill this process outright.
        self._watchdog.beat()
        final, scored = step == self._config.steps, None
        try:
            group.once(lambda: self._note(self._deaths + 1))
            # After a signal, the time that is left is for the checkpoint. The last step's is safe already.
            scored = self._results(lambda: not final and any(group.gather(bool(stop.signal))))
            if scored is None:
                say(f"A signal stopped the scoring of step {step:,}.")
        except TreadleError as error:
            then = "Repeat the command to try again." if final else "The run goes on."
            warn(f"eval.tasks has no scores for step {step:,}. {error}\n{then}")
        self._deaths = 0
        if scored:
            trainer.log({"step": step} | results.row_of(scored))
        try:
            group.once(lambda: self._note(0))
            if scored:
                _together(
                    lambda: results.save(scored, self._folder / str(step)) if group.rank() == 0 else None
                )
        except TreadleError as error:
            warn(f"The items' results for step {step:,} are not kept. {error}")

    def _load(self) -> Suite:
        names, corpus = self._config.eval.tasks, self._attempt.corpus
        # Rank 0 goes first, so that ranks which share a cache download once.
        first = _together(lambda: open_tasks(names) if group.rank() == 0 else None)
        opened = _together(lambda: first or open_tasks(names))
        for name in opened.names:
            if name in corpus.validation:
                raise InputError(f"A task and a validation set have the name {name}. Rename either.")
        suite = _together(lambda: Suite(opened, self._settings, corpus.text_tokenizer, self._lm.context))
        suite.agree()
        return suite

    def _results(self, stopped: Callable[[], bool]) -> list[Result] | None:
        suite = self._suite
        assert suite
        parts = suite.answers(self._lm, self._watchdog.beat)
        answers: list[Any] = []
        while len(answers) < suite.size:
            if stopped():
                return None
            answers += _together(lambda: next(parts))
        with self._watchdog.patient("judging"):
            return _together(lambda: suite.judge(answers))

    def _warn_of_other_settings(self, before: dict[str, Any], step: int) -> None:
        now = dataclasses.asdict(self._settings)
        changed = [f"eval.{key}" for key, value in now.items() if before.get(key, value) != value]
        if changed and {*before.get("tasks", ())} & {*self._config.eval.tasks}:
            warn(
                f"{' and '.join(changed)} changed at step {step:,}. Earlier scores stay in the metrics under "
                "the same names, and do not compare with the new ones."
            )

    def _recall(self) -> dict[str, Any]:
        try:
            return read_json(self._record)
        except InputError:  # Without it, the tasks are checked as if they were new.
            return {}

    def _note(self, unfinished: int) -> None:
        with writing(self._record):
            self._folder.mkdir(exist_ok=True)
            write_json(self._record, {"asked": self._asked, "unfinished": unfinished})


def is_scored(folder: Location, step: int, suite: Suite) -> bool:
    """Whether a run's folder of tasks has this step's results, for the same items and settings."""
    try:
        stored = [(results.read(folder / str(step), outline.name), outline) for outline in suite.outlines]
    except InputError:  # Scoring again replaces a damaged file.
        return False
    return all(old and old.is_like(new) for old, new in stored)


def _together(work: Callable[[], T]) -> T:
    """The result of `work` on this rank. If it fails on any, all raise the same TreadleError."""
    failure = None
    try:
        result = work()
    except TreadleError as error:
        failure = type(error).__name__, str(error)
    except Exception as error:
        failure = "TreadleError", "".join(traceback.format_exception_only(error)).strip()[:500]
        # Logged now: if the other ranks wait for this one's devices, the watchdog will end the job.
        trace = "".join(traceback.format_exception(error, limit=-3))
        logging.getLogger("treadle").info("eval.tasks failed:\n%s", trace)
    for kind, message in filter(None, group.gather(failure)):
        raise getattr(errors, kind, TreadleError)(message)
    return result
