"""From a config to batches: the one door through which training and evaluation get their data."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from treadle.data.chat.options import configure
from treadle.data.config import DataConfig, ImagesConfig, OwnPart
from treadle.data.cutting import Cutter, cutter_for
from treadle.data.leaks import Selection, find_leaks, without
from treadle.data.paths import Opener, find
from treadle.data.prepare.account import warn_of_splits
from treadle.data.read.sources import Sources
from treadle.data.rules import STRICT, Rules
from treadle.data.sampling.batches import Batches, Evaluation, LiveEvaluation, LiveTraining, Training
from treadle.data.sampling.order import BatchSchedule, SampleOrder
from treadle.data.sampling.pairs import holds_pairs
from treadle.data.sampling.rows import Shift
from treadle.data.source import Array, Source
from treadle.data.store.dataset import Dataset
from treadle.data.store.foreign import has_separators
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.terminal import say, warn

if TYPE_CHECKING:
    from treadle.data.images.layout import ImageLayout
    from treadle.data.images.rows import Decode
    from treadle.data.own.sources import Vocabulary

Found = dict[str, Dataset | Sources]
Sets = dict[str, tuple[Cutter, np.ndarray]]
"""Each validation set's dataset, and the ranges of it that are scored."""


@dataclass(frozen=True)
class Corpus:
    """The data of a run. A lone source or validation set has the name ""."""

    tokenizer: Tokenizer | None
    """None if no row is text, and the model does not take a tokenizer's ids."""
    train: Training | LiveTraining
    validation: Mapping[str, Batches | LiveEvaluation]
    """Those that are held out have the names of their sources."""
    identity: dict[str, Any]
    """Hashes of the content of `tokenizer`, `train` and `validation`, which hold wherever the files move.

    `leaked`, if there is one, has a hash of what is left out of each validation set for being trained on.
    """
    datasets: dict[str, Dataset] = field(default_factory=dict)
    """What each training source is read from, if it is a prepared dataset."""
    images: "ImageLayout | None" = None
    """If a training source has any."""

    @property
    def readable(self) -> Training:
        """The training batches, for a tool that reads them without training."""
        if isinstance(self.train, LiveTraining):
            raise InputError(
                "This run's batches are written by its model as it trains, so they cannot be read again. "
                "See its completions/ folder, or call trainer.batch() for the next one."
            )
        return self.train

    @property
    def text_tokenizer(self) -> Tokenizer:
        """`tokenizer`, for a tool that reads or writes text."""
        if self.tokenizer is None:
            raise InputError("This run has no tokenizer, so it reads and writes no text. Set data.tokenizer.")
        return self.tokenizer

    def epochs(self, steps: int) -> dict[str, float]:
        """How many times `steps` batches go through each source."""
        return self.train.epochs(steps)


@dataclass(frozen=True)
class BatchSource:
    """Makes a run's batches: rows of text, unless the objective's `source()` gives a subclass."""

    takes_images: ClassVar[bool] = True

    @property
    def cache_tokens(self) -> int | None:
        """If the model writes the batches: the most tokens that a shard writes at once."""
        return None

    def arrays(self, seq_len: int, *, held_out: bool = False) -> dict[str, Array]:
        """What a batch holds, for tools that open no data."""
        return Shift(seq_len, masked=held_out).arrays

    def settled(self, config: DataConfig) -> DataConfig:
        """`config` with what this source decides for it. It refuses what it cannot do."""
        return config

    def open(self, config: DataConfig, **options: Any) -> Corpus:
        """`config` is settled, and `options` are those of `open_corpus`."""
        return open_corpus(config, source=self, **options)

    def check(self, dataset: Dataset) -> None:
        """Refuses a dataset of another kind."""
        if holds_pairs(dataset):
            raise InputError(
                f"{dataset.name} holds preference pairs. Train on it with objective.name=dpo, or prepare the "
                "chosen replies alone with --text-field prompt,chosen."
            )


def open_corpus(
    config: DataConfig,
    *,
    source: BatchSource = BatchSource(),
    seq_len: int,
    batch_size: int | dict[int, int],
    seed: int | dict[int, int],
    skips: dict[int, int] | None = None,
    tokenizer: Tokenizer | None = None,
    images: "ImageLayout | Callable[[Tokenizer], ImageLayout | None] | None" = None,
    vocabulary: "Vocabulary | None" = None,
) -> Corpus:
    """Opens the data, and prepares raw text that is not in the cache. `tokenizer` overrules the config's.

    A dictionary's keys are numbers of finished steps. Validation keeps the first batch size.
    `images` is what the model asks of them, or gives that from the tokenizer. `vocabulary` is what it asks
    of rows that the user's code makes.
    """
    opener, train, validation = _find_all(config, tokenizer, bool(images))
    tokenizer = opener.tokenizer
    decode = _decoding(images(tokenizer) if callable(images) else images, opener)
    holdout = config.holdout if config.validation is None else 0
    identity: dict[str, Any] = {"tokenizer": tokenizer.identity, "train": {}, "validation": {}}

    def opened(origin: Dataset | Sources) -> Cutter:
        source.check(dataset := opener.open(origin))
        if config.pack:
            _check_separators(dataset)
        return cutter_for(dataset, seq_len, decode, config.max_lost)

    sources: dict[str, Any] = {}
    trained: dict[str, Selection] = {}
    sets: Sets = {}
    for name, origin in train.items():
        if isinstance(origin, Sources):
            warn_of_splits(origin, strict=config.strict)
        cutter = opened(origin)
        # A run that gains tokens goes on holding out the same text, or it would be scored on what it knows.
        is_anew = holdout and tokenizer.earlier and isinstance(origin, Sources)
        first = replace(opener, tokenizer=tokenizer.earlier[0]).open(origin) if is_anew else cutter.dataset
        ranges, held_ranges = cutter.split(holdout, first)
        sources[name], trained[name] = cutter.training(ranges, config.pack), Selection(cutter.dataset, ranges)
        identity["train"][name] = cutter.dataset.identity
        if holdout:
            sets[name] = cutter, held_ranges
            identity["validation"][name] = f"{holdout} of {cutter.dataset.identity}"
    for name, origin in validation.items():
        cutter = opened(origin)
        sets[name], identity["validation"][name] = (cutter, cutter.whole()), cutter.dataset.identity
    has_images = any(part.dataset.images for part in trained.values())
    if decode and trained and not has_images:
        warn(
            "The training data has no images for the model's encoder. `treadle prepare --images` keeps them."
        )
    if trained and not config.score_leaked:
        sets, leaked = _without_leaks(sets, [*trained.values()], named=config.validation is not None)
        identity |= {"leaked": leaked} if leaked else {}
    held: dict[str, Source] = {
        name: cutter.evaluation(ranges, seq_len) for name, (cutter, ranges) in sets.items()
    }
    if config.has_own_parts:
        from treadle.data.own.joining import Joined

        own = Joined(config, sources, held, identity, tokenizer, vocabulary, seq_len)
        sources, held, identity, tokenizer = own.train, own.validation, own.identity, own.tokenizer
    return Corpus(
        tokenizer,
        *batches_of(config, sources, held, batch_size=batch_size, seed=seed, skips=skips),
        identity,
        {name: part.dataset for name, part in trained.items()},
        decode.layout if decode and has_images else None,
    )


def batches_of(
    config: DataConfig,
    train: Mapping[str, Source],
    validation: Mapping[str, Source],
    *,
    batch_size: int | dict[int, int],
    seed: int | dict[int, int],
    skips: dict[int, int] | None = None,
) -> tuple[Training, dict[str, Evaluation]]:
    """A corpus's `train` and `validation`, from sources by name: shuffled and mixed, or in order."""
    sizes, seeds = (setting if isinstance(setting, dict) else {0: setting} for setting in (batch_size, seed))
    order = SampleOrder(train, config.phases(), BatchSchedule(sizes, skips or {}), seeds)
    held = {
        name: Evaluation(rows, batch_size=sizes[0], mixed=True, readers=config.readers)
        for name, rows in validation.items()
    }
    return Training(train, order, config.readers), held


def open_evaluation(
    path: str | Path,
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    batch_size: int,
    stride: int | None = None,
    text_field: str | None = None,
    skip_bad: bool = False,
    rules: Rules = STRICT,
    images: "ImageLayout | None" = None,
    image_field: str | None = None,
    max_lost: float = DataConfig.max_lost,
) -> Evaluation:
    """Batches, in order, in which each token of `path` after the first is a target with weight 1 once.

    Rows start `stride` tokens apart (by default `seq_len`), so each target after the first row has at least
    `seq_len - stride` tokens of context. Of fine-tuning records, only the completions have weight.
    """
    if stride is not None and not 1 <= stride <= seq_len:
        raise InputError(f"The stride is {stride}. It must be from 1 to the sequence length, {seq_len}.")
    opener = Opener(tokenizer, text_field, skip_bad, ImagesConfig(image_field) if images else None, rules)
    BatchSource().check(dataset := opener.open(find(path)))
    cutter = cutter_for(dataset, seq_len, _decoding(images, opener), max_lost)
    rows = cutter.evaluation(cutter.whole(), stride or seq_len)
    return Evaluation(rows, batch_size=batch_size, mixed=False)


def tokenizer_of(config: DataConfig, images: object = None) -> Tokenizer:
    """The one that `open_corpus` would use, found without preparing anything."""
    return _find_all(config, None, bool(images))[0].tokenizer


def unprepared_bytes(config: DataConfig, tokenizer: Tokenizer | None = None, images: object = None) -> int:
    """The bytes of raw text that `open_corpus` would have to prepare now."""
    opener, train, validation = _find_all(config, tokenizer, bool(images))
    return sum(map(opener.unprepared_bytes, [*train.values(), *validation.values()]))


def _find_all(
    config: DataConfig, tokenizer: Tokenizer | None, images: bool = False
) -> tuple[Opener, Found, Found]:
    """Finds the text. Every path is looked at before any is prepared, so a mistyped one is told at once."""
    config.check()
    if config.images and not images:
        raise InputError("data.images is set, and this run reads no images. Set model.vision, or drop it.")
    train, validation = (
        {name: find(path) for name, path in paths.items() if not isinstance(path, OwnPart)}
        for paths in (config.sources, config.validation_sets)
    )
    if tokenizer is None:
        own = [
            origin.tokenizer
            for origin in (*train.values(), *validation.values())
            if isinstance(origin, Dataset)
        ]
        # A dataset's own copy serves for the name that it was prepared with, with no need of the network.
        name = config.tokenizer
        named = own and (name == "byte" or (name == own[0].name and not Path(name).exists()))
        tokenizer = own[0] if named else load_tokenizer(config.tokenizer)
    prepared = [origin for origin in train.values() if isinstance(origin, Dataset)]
    tokenizer = configure(tokenizer, config.chat, config.special_tokens, prepared, strict=config.strict)
    options = (config.images or ImagesConfig()) if images else None
    return Opener(tokenizer, config.text_field, config.skip_bad, options, config.rules), train, validation


def _decoding(layout: "ImageLayout | None", opener: Opener) -> "Decode | None":
    if not (layout and opener.images):
        return None
    from treadle.data.images.rows import Decode

    return Decode(layout, opener.images)


def _without_leaks(sets: Sets, trained: list[Selection], *, named: bool) -> tuple[Sets, dict[str, str]]:
    """`sets` less the documents that are trained on, and a hash of what each lost.

    Where nothing of a set is left, one that the user `named` is refused, and a held-out one is dropped.
    """
    leaks = find_leaks(trained, [Selection(cutter.dataset, ranges) for cutter, ranges in sets.values()])
    clean, hashes = dict(sets), {}
    for (name, (cutter, ranges)), (documents, spans) in zip(sets.items(), leaks, strict=True):
        if not len(spans):
            continue
        hashes[name] = hashlib.sha256(spans.tobytes()).hexdigest()
        problem = (
            f"{len(spans):,} of the {documents:,} {'validation' if named else 'held-out'} documents of "
            f"{cutter.dataset.name} {'is' if len(spans) == 1 else 'are'} also in the training data"
        )
        if len(spans) < documents:
            say(f"{problem}, and so left out of the validation loss.")
            clean[name] = cutter, without(ranges, spans)
        elif named:
            raise InputError(
                f"{problem}, so none is left to validate on. Give other validation data, or set "
                "data.score_leaked=true to score what is trained on."
            )
        else:
            warn(f"{problem}, so it has no validation loss. Prepare it with --dedup, or give --val-data.")
            del clean[name]
    return clean, hashes


def _check_separators(dataset: Dataset) -> None:
    """The step finds documents by the separator, so packing needs it at each one's end and nowhere else."""
    tokenizer, manifest = dataset.tokenizer, dataset.manifest
    separator = f"{tokenizer.decode([tokenizer.eos_id])} (id {tokenizer.eos_id})"
    if not manifest and not has_separators(dataset):
        raise InputError(
            f"data.pack needs each document to end with {separator}, and those of {dataset.name} do not. "
            "Check data.tokenizer, or set data.pack=false."
        )
    if manifest and manifest["separators"] > manifest["documents"] * (
        1 + (tokenizer.bos_id == tokenizer.eos_id)
    ):
        raise InputError(
            f"data.pack would cut the records of {dataset.name} apart, since {separator} occurs inside them, "
            "as when it ends each turn of a chat. Set data.pack=false, which gives each record a row."
        )
