"""A run as a trained model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.code.digests import digest
from treadle.data.sampling.order import BatchSchedule
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.research.config.records import CONFIG, FORMAT, read_record
from treadle.research.config.run import batch_shape, stored_model, stored_wrapper
from treadle.research.config.sections import flatten
from treadle.research.runs import checksums, tokenizers
from treadle.research.runs.folder import RunFolder, writing
from treadle.research.runs.index import BASE, index_of, saved_steps
from treadle.research.runs.metrics import copy_metrics, last_loss
from treadle.research.runs.stored import DamagedCheckpoint
from treadle.research.source import SIDE_FOLDER, ModelSource, for_inference
from treadle.storage import Location, copy_tree, remove_tree, write_json
from treadle.terminal import plural, warn

if TYPE_CHECKING:
    from treadle.research.model.runtime.network import Network
    from treadle.research.model.weights import Weights


def _steps_apart(stored: dict[str, Any], step: int) -> int:
    """The steps of a DiLoCo run since its last round ended, as of `step`."""
    if not stored.get("diloco"):
        return 0
    then = {"steps": stored["steps"], "diloco.every": stored["diloco"]["every"]}
    for last, entry in sorted((stored.get("history") or {}).items(), key=lambda item: -int(item[0])):
        if step <= int(last):
            then |= flatten(entry)
    return 0 if step == then["steps"] else step % then["diloco.every"]


class Run(ModelSource):
    """A run's newest checkpoint, or that of `step`. A moving average comes first, unless `raw`."""

    def __init__(
        self, name: str, folder: Location, step: int | None = None, *, raw: bool = False, grown: bool = False
    ):
        """With `grown`, its config is the one that the run ends with, whatever the checkpoint's is."""
        self.name, self._folder, self._step, self._raw = name, folder, step, raw
        stored = read_record(folder / "config.json", CONFIG)
        if stored.get("history") and step is None:  # Its checkpoints may differ in their models.
            self._step = max(saved_steps(folder), default=None)
        # The rest is left unread, so an optimizer or a loss of the user's own need not be imported.
        config = stored_model(stored, None if grown else self._step)
        self.config = for_inference(config)
        tokenizer = self.tokenizer if stored.get("init_from") else None
        inherited = tokenizer.settings.get("model_max_length", 0) if tokenizer else 0
        self.context = max(config.seq_len, inherited)
        self.stored, self.wrapper = stored, stored_wrapper(stored)
        if self.wrapper:  # What it adds fits only the family that its base came in.
            self.model_type = self.facts.get("base_model_type")

    @cached_property
    def facts(self) -> dict[str, Any]:
        return RunFolder(self._folder).stored_facts() or {}

    @property
    def step(self) -> int:
        """Once it is asked for, newer checkpoints are passed over."""
        steps = saved_steps(self._folder) if self._step is None else [self._step]
        if not steps:
            raise InputError(f"{self._folder} has no checkpoint yet. Train it until it saves one.")
        self._step = steps[-1]
        return self._step

    def stamp(self) -> str:
        """From the checksums that were saved with the weights."""
        index = index_of(self._folder)
        try:
            saved = [
                checksums.listing(index.path(name))
                for name in (self.step, BASE)
                if str(name) in index.names()
            ]
        except DamagedCheckpoint as fault:
            raise InputError(f"{index.folder}/{self.step} is damaged ({fault}). Restore it.") from None
        return digest([saved, self._raw])

    def progress(self) -> dict[str, Any]:
        return {"step": self.step, "mark": last_loss(self._folder, self.step)}

    def has_passed(self, step: int, mark: list[float] | None) -> bool:
        return self.step > step and (not mark or last_loss(self._folder, int(mark[0])) == mark)

    def rows_drawn(self) -> int:
        """How far its sample order had come, with what it passed over."""
        shape = batch_shape(self.stored)
        skips = shape.skips_after(self.facts.get("start", {}).get("rows", 0))
        return BatchSchedule(shape.batch_sizes, skips).passed(self.step)

    def copy_to(self, folder: Location) -> None:
        """Makes `folder` a run that has this checkpoint alone. The caller keeps other processes out."""
        theirs, ours = index_of(self._folder), index_of(folder)
        with writing(folder):
            remove_tree(folder)
            folder.mkdir(parents=True)
            write_json(folder / "config.json", {"format": FORMAT} | self.stored)
            write_json(folder / "facts.json", {"format": FORMAT} | self.facts)
            if self.tokenizer:
                copy_tree(self._folder / "tokenizer", folder / "tokenizer", skip=".*")
            copy_metrics(self._folder, folder, self.step)
            ours.take_over()
            for name in (BASE, self.step):
                if str(name) in theirs.names():
                    ours.copy_in(name, theirs)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.facts.get("data", {}).get("tokenizer", "unknown") is None:
            return None
        return load_tokenizer(tokenizers.folder_at(self._folder, self._step or 0))

    def side_files(self) -> dict[str, Location]:
        folder = self._folder / SIDE_FOLDER
        return {file.name: file for file in folder.iterdir()} if folder.is_dir() else {}

    def read_base(self, like: Mapping[str, Any]) -> Weights:
        """Of the weights that no step changes, those that are `like` these."""
        from treadle.research.runs.checkpoints import read_base

        return read_base(self._folder, dict(like))

    def read_changing(self, network: Network) -> Weights:
        """The weights of `network` that are not fixed."""
        fixed = network.fixed
        return self._read_like({name: array for name, array in network.abstract.items() if name not in fixed})

    def _read_like(self, like: dict[str, Any]) -> Weights:
        from treadle.research.runs.checkpoints import read_weights

        self._step, weights = read_weights(self._folder, like, self._step, raw=self._raw)
        if apart := _steps_apart(self.stored, self._step):
            warn(
                f"Step {self._step:,} of {self._folder} is in mid-round. This is DiLoCo's joined model, "
                f"which lacks the workers' last {plural(apart, 'step')}."
            )
        return weights

    def _read(self, network: Network) -> Weights:
        if not self.wrapper:  # It saved them all, whichever `network` would keep fixed.
            return self._read_like(network.abstract)
        return self.wrapper.unwrap(network, lambda own: self.read_changing(own) | self.read_base(own.fixed))
