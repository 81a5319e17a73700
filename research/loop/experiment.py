"""From a config to what it names: the starting model, the tokenizer, the data and the frozen models.

Training, replays, sweeps, `launch`, `plan` and the benchmarks all come through `resolve`, so that they agree.
Each part is opened when it is first asked for, and nothing here needs JAX until then.
"""

import contextlib
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.data.cache import earlier_tokens
from treadle.data.corpus import Corpus, tokenizer_of
from treadle.data.source import Array, same_content
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.research.config.declared import DeclaredModel
from treadle.research.config.run import Config, load_config
from treadle.research.inference.origin import Origin, inherit, open_frozen
from treadle.research.loop import identity
from treadle.research.loop.corpus import data_options, open_data, whole_data
from treadle.research.loop.resume import stored_tokenizer
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.index import saved_steps
from treadle.research.source import ModelSource
from treadle.storage import Location, read_json

if TYPE_CHECKING:
    from treadle.research.training.program import Program

NO_SEPARATOR = 2**31 - 1  # No token has this id.


def resolve(config: Config, run: Location | None = None, base: str | None = None) -> "Experiment":
    """What `config` stands for. A `run` that has begun brings its own copies of its source and tokenizer.

    `base` is a copy of `init_from`, to read in its place.
    """
    config = config.unramped()
    if not config.init_from:
        return Experiment(config, tokenizer=stored_tokenizer(config, RunFolder(run)) if run else None)
    has_begun = run is not None and group.once(lambda: saved_steps(run))
    origin = inherit(config, run if has_begun else None, base)
    rows = _stored_rows(run) if run and has_begun else None
    return Experiment(origin.config, origin, origin.tokenizer, known_rows=rows)


@dataclass(frozen=True)
class Experiment:
    config: Config
    """With the architecture of `init_from`. Its vocabulary may still be open."""
    origin: Origin | None = None
    tokenizer: Tokenizer | None = None
    """One that overrules the config's."""
    opened: Corpus | None = None
    """The corpus, if another experiment on the same data has opened it. It is not for training."""
    known_rows: int | None = None
    """`rows_used`, for a run that has begun."""

    @cached_property
    def corpus(self) -> Corpus:
        """Asking prepares any raw text that is not in the cache."""
        if self.opened or self.rows_used == (self.known_rows or 0):
            return self._first_opened
        return open_data(self.config, self.tokenizer, self.rows_used)

    @cached_property
    def rows_used(self) -> int:
        """The rows that training passes over, since the run that it starts from has had them."""
        if self.known_rows is not None or not self.origin:
            return self.known_rows or 0
        return identity.rows_used(self.config, self.origin.source, self._first_opened.identity)

    @cached_property
    def _first_opened(self) -> Corpus:
        if self.origin:
            self.origin.check_fits()  # A misfit is refused before data is read.
        return self.opened or open_data(self.config, self.tokenizer, self.known_rows or 0)

    @cached_property
    def frozen(self) -> dict[str, ModelSource]:
        """The trained models that the objective names."""
        return open_frozen(self.config, self.corpus.tokenizer)

    def program(self, devices: Sequence[Any], hosts: list[str] | None = None) -> "Program":
        """The step, for this data. Its frozen models are yet to be read."""
        from treadle.research.training.diloco.program import program_for

        tokenizer = self.corpus.tokenizer
        return program_for(
            _with_vocabulary(self.config, tokenizer),
            devices,
            hosts=hosts,
            separator=tokenizer.eos_id if tokenizer else NO_SEPARATOR,
            frozen={name: source.config.model for name, source in self.frozen.items()},
            frozen_steps={name: source.step or 0 for name, source in self.frozen.items()},
            written_ids=tokenizer.vocab_size if tokenizer else None,
            arrays=self.own_arrays(),
        )

    def own_arrays(self) -> dict[str, Array] | None:
        """A batch's arrays, if the user's code makes its rows, so that the config cannot tell."""
        return self.corpus.train.arrays if whole_data(self.config).has_own_parts else None

    def read_frozen(self, program: "Program") -> None:
        program.frozen = {
            name: source.read(program.objective.frozen[name]) for name, source in self.frozen.items()
        }

    def detached(self) -> "Program":
        """A step on all the devices, ready to run, for tools that train a little and keep nothing."""
        import jax

        program = self.program(jax.devices(), group.gather(socket.gethostname()))
        self.read_frozen(program)
        return program

    def sized(self) -> Config:
        """The config with the vocabulary that `program` would give it. It prepares no text."""
        config = self.config
        if DeclaredModel(config.model).vocab_size or not DeclaredModel(config.model).takes_tokens:
            return config
        if self.tokenizer:
            return _with_vocabulary(config, self.tokenizer)
        try:
            tokenizer = tokenizer_of(whole_data(config), **data_options(config))
        except InputError as error:  # The data may be on the cluster alone.
            if config.data.tokenizer == "byte":  # It is the default, which a prepared dataset overrules.
                raise InputError(
                    f"{error}\nWithout the data, set model.vocab_size or data.tokenizer."
                ) from None
            tokenizer = load_tokenizer(config.data.tokenizer)
        return _with_vocabulary(config, tokenizer)


def stored_config(run: Location) -> Config:
    if not (run / "config.json").is_file():
        raise InputError(f"{run} has no config.json, so it is not a run. Name a run's folder.")
    return load_config(run / "config.json")


def resolve_stored(run: Location, config: Config) -> Experiment:
    """For a tool that only reads a run. It refuses training data that has changed since."""
    tokenizer = load_tokenizer(run / "tokenizer") if (run / "tokenizer").is_dir() else None
    experiment = Experiment(config, tokenizer=tokenizer, known_rows=_stored_rows(run))
    with in_first_directory(run):
        data = experiment.corpus.identity
    stored = (RunFolder(run).stored_facts() or {}).get("data", data)
    names = stored["train"].keys() | data["train"].keys()
    if not all(same_content(stored["train"].get(name), data["train"].get(name)) for name in names):
        advice = earlier_tokens(stored, data)
        raise InputError(f"{advice}The training data of {run} has changed since the run began. Restore it.")
    return experiment


def in_first_directory(run: Location) -> contextlib.AbstractContextManager[None]:
    """The run's paths may be relative to where it was started."""
    starts = [read_json(path).get("directory", ".") for path in run.glob("attempts/1/attempt.json")]
    return contextlib.chdir(next((start for start in starts if Path(start).is_dir()), "."))


def _stored_rows(run: Location) -> int:
    return (RunFolder(run).stored_facts() or {}).get("start", {}).get("rows", 0)


def _with_vocabulary(config: Config, tokenizer: Tokenizer | None) -> Config:
    """`config` with a model whose vocabulary holds the tokenizer's."""
    if not (tokenizer and DeclaredModel(config.model).takes_tokens):
        return config
    size = config.model.vocab_size or tokenizer.vocab_size
    if size < tokenizer.vocab_size:
        raise InputError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, but model.vocab_size is {size:,}. "
            f"Set model.vocab_size={tokenizer.vocab_size}, or choose another data.tokenizer."
        )
    return replace(config, model=replace(config.model, vocab_size=size))
