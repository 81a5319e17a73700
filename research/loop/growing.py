"""A run that grows, as the stretches between its growths. Each is trained as a run that does not.

A checkpoint has the model that took its step. So the state grows whenever a run is opened at such a step,
and a branch comes to its new model by the same road as its config does from step 0.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.data.config import DataConfig
from treadle.data.corpus import Corpus, tokenizer_of
from treadle.data.sampling.batches import Evaluation, Training
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.research.config.declared import DeclaredModel
from treadle.research.config.run import SURGERY, TOKENIZER, Config, in_force, under
from treadle.research.config.sections import spell
from treadle.research.loop.changes import differences
from treadle.research.loop.corpus import data_options, open_data, whole_data
from treadle.research.loop.experiment import Experiment, in_first_directory, resolve_stored
from treadle.research.loop.resume import stored_experiment
from treadle.research.model.config import vision_of
from treadle.research.runs import tokenizers
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.index import saved_steps
from treadle.storage import Location
from treadle.terminal import say

if TYPE_CHECKING:
    from treadle.research.training.program import Program, State

SAME = 1e-3
"""How far rounding may move the loss of a model that has only more layers or experts."""
_MOVES_THE_LOSS = (
    *("loss", "objective", "model.vocab_size", "model.window", "model.yarn", "model.longrope"),
    *("model.rope_theta", "model.rope_linear", "model.rope_scaling"),
)


class Course:
    """Making it opens the data of every stretch, so that what a later one would refuse is refused now."""

    def __init__(self, experiment: Experiment, run: Location | None = None) -> None:
        self._tokenizers = _tokenizers(experiment, run)
        if self._tokenizers:
            first, *_, last = self._tokenizers.values()
            # The model that it starts from knows the data by its first tokens.
            start = replace(experiment, config=experiment.config.until_growth(0), tokenizer=first)
            experiment = replace(experiment, tokenizer=last, known_rows=start.rows_used)
        self.experiment = experiment
        """That of the last stretch, with the whole history."""
        config = experiment.config
        cuts = [step for step in config.growths if self._cut(step - 1) != self._cut(step)]
        self._corpora = {
            start: open_data(
                config.until_growth(stop - 1),
                in_force(self._tokenizers, start) if self._tokenizers else experiment.corpus.tokenizer,
                experiment.rows_used,
                _data_until(config, stop),
            )
            for start, stop in itertools.pairwise([0, *cuts])
        } | {max(cuts, default=0): experiment.corpus}
        self._restarted: dict[int, list[str]] = {}
        for (_, earlier), (step, later) in itertools.pairwise(self._corpora.items()):
            if isinstance(earlier.train, Training) and isinstance(later.train, Training):
                self._restarted[step] = later.train.order.follow(earlier.train.order, step)

    def corpus(self, done: int) -> Corpus:
        """The data of the update that follows `done` others."""
        return in_force(self._corpora, done)

    def program(self, whole: "Program", done: int) -> "Program":
        """Of the stretch that has the update after `done` others. `whole` is the experiment's."""
        corpus = self.corpus(done)
        ids = corpus.tokenizer.vocab_size if corpus.tokenizer else None
        return whole.until_growth(done, written_ids=ids, arrays=whole.arrays and corpus.train.arrays)

    @property
    def identities(self) -> list[dict[str, Any]]:
        """The data's hashes under each of the run's tokenizers, oldest first."""
        return [
            *{corpus.identity["tokenizer"]: corpus.identity for corpus in self._corpora.values()}.values()
        ]

    def epochs(self) -> dict[str, float]:
        """How many times the run goes through each source."""
        epochs: Counter[str] = Counter()
        for start, stop in itertools.pairwise([*self._corpora, self.experiment.config.steps]):
            epochs.update(self._corpora[start].epochs(stop))
            epochs.subtract(self._corpora[start].epochs(start))
        return dict(epochs)

    def save_tokenizers(self, run: Location) -> None:
        starts = self._tokenizers or [max(self._corpora)]
        if self.experiment.corpus.tokenizer:
            tokenizers.save(run, {start: self.corpus(start).text_tokenizer for start in starts})

    def grow(self, whole: "Program", state: "State", step: int) -> "State":
        """From the state in the checkpoint of `step`, that of the next update. It says what changes."""
        from treadle.research.training.growth import grow

        old, new, surgery = whole.at(step - 1), whole.at(step), whole.config.surgeries.get(step)
        say(f"After step {step:,}, the run grows: {', '.join(self._changes(step))}.")
        if names := self._restarted.get(step):
            which = ", ".join(name or "the data" for name in names)
            say(f"Its rows are cut anew, so a new epoch of {which} begins, and text may come again.")
        grown = grow(old, new, state, surgery)
        has_own = any(under(key, "model") for key in new.config.own_parts())
        if grown is state or not (surgery or has_own):
            return grown
        # Only running the user's code tells what it does. The old model may not fit the new rows.
        corpus = self.corpus(step - 1)
        if not isinstance(corpus.train, Training):
            return grown
        source = next(iter(corpus.train.sources.values()))
        rows = Evaluation(source, batch_size=new.config.largest_batch, mixed=True)
        before = _loss(old, state, rows, corpus.tokenizer, step)
        after = _loss(new, grown, rows, self.corpus(step).tokenizer, step)
        losses = f"On one batch, the loss goes from {before:.5g} to {after:.5g}."
        if math.isfinite(before) and not math.isfinite(after):
            raise InputError(f"{losses} Give a `surgery` that makes finite weights.")
        changed = differences(old.config.to_dict(), new.config.to_dict())
        may_move = surgery or any(under(key, *_MOVES_THE_LOSS) for key in changed)
        if not (may_move or math.isclose(before, after, rel_tol=SAME, abs_tol=SAME)):
            raise InputError(
                f"{losses} Treadle cannot tell which of your model's new weights must start at zero. Give a "
                "`surgery` that makes them (docs/guides/growth.md)."
            )
        say(losses)
        return grown

    def _changes(self, step: int) -> Iterator[str]:
        config = self.experiment.config
        for key, pair in differences(config.at(step - 1).to_dict(), config.at(step).to_dict()).items():
            if under(key, "model", "seq_len"):
                yield f"{key} {spell(pair[0])} → {spell(pair[1])}"
        if step in self._tokenizers:
            yield f"{TOKENIZER} {config.at(step).data.tokenizer}"
        if step in config.surgeries:
            yield f"{SURGERY} {type(config.surgeries[step]).__name__}"

    def _cut(self, done: int) -> tuple[Any, ...]:
        """All that decides how the data is made into rows."""
        config = self.experiment.config.at(done)
        tokenizer = in_force(self._tokenizers, done) if self._tokenizers else None
        return config.seq_len, tokenizer, DeclaredModel(config.model).vocab_size, vision_of(config.model)


def stored_course(run: Location, config: Config) -> Course:
    """As `resolve_stored`, for a tool that only reads a run."""
    experiment = resolve_stored(run, config)
    with in_first_directory(run):
        return Course(experiment, run)


def _loss(
    program: "Program", state: "State", rows: Evaluation, tokenizer: Tokenizer | None, step: int
) -> float:
    from treadle.research.training.evaluation import score

    given = (program, program.objective, state["weights"], rows, tokenizer)
    return score(*given, done=step, frozen=program.frozen, limit=1).metrics["loss"]


def _tokenizers(experiment: Experiment, run: Location | None) -> dict[int, Tokenizer]:
    """By the steps that are done when each takes over. It is empty for a run that has just one."""
    config = experiment.config
    if not (steps := config.changes_of(TOKENIZER)):
        return {}
    taken = max(saved_steps(run), default=0) if run else 0
    if run and stored_experiment(RunFolder(run)):
        first = load_tokenizer(tokenizers.folder_at(run, 0))
    else:
        era = config.at(0)
        data = replace(_data_until(config, steps[0]), tokenizer=era.data.tokenizer)
        first = experiment.tokenizer or tokenizer_of(data, **data_options(era))
    chosen = {0: first}
    for step in steps:
        name, earlier = config.at(step).data.tokenizer, chosen[max(chosen)]
        is_kept = run and step < taken and not Path(name).exists()  # A resume then needs no network.
        later = load_tokenizer(tokenizers.folder_at(run, step + 1) if run and is_kept else name)
        chosen[step] = later.succeeding(earlier)
        if later.vocab_size > (size := DeclaredModel(config.at(step).model).vocab_size or later.vocab_size):
            raise InputError(
                f"{name} has {later.vocab_size:,} tokens. Raise model.vocab_size={size} to that."
            )
    return chosen


def _data_until(config: Config, stop: int) -> DataConfig:
    """Without the sources that come later, which may need a longer row or more tokens."""
    data = whole_data(config)
    if not isinstance(data.train, dict):
        return data
    train = {}
    for name, entry in data.train.items():
        weights = {step: weight for step, weight in entry.weights().items() if step < stop}
        if any(weights.values()):
            train[name] = replace(entry, weight=weights)
    return replace(data, train=train)
