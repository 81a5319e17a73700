"""Joins the user's sources and transform to a run's text."""

from collections.abc import Mapping
from typing import Any

from treadle.data.config import DataConfig, OwnPart
from treadle.data.own.reader import Reader
from treadle.data.own.sources import OwnRows, RowSource, TextRows, Vocabulary, make_alike, split
from treadle.data.sampling.rows import TokenSource
from treadle.data.source import Source
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError


class Joined:
    """All of a run's sources and validation sets, from those that are text and their `identity`."""

    def __init__(
        self,
        config: DataConfig,
        text: Mapping[str, TokenSource],
        held_text: Mapping[str, Source],
        identity: dict[str, Any],
        tokenizer: Tokenizer,
        vocabulary: Vocabulary | None,
        seq_len: int,
    ) -> None:
        size, ids = vocabulary or Vocabulary()
        self._config, self._vocabulary = config, Vocabulary(size or tokenizer.vocab_size, ids)
        self._transform = config.transform.build() if config.transform else None
        if config.transform and not callable(self._transform):
            raise InputError("The build() of data.transform must return a function, f(row, rng) → row.")
        self.validation = dict(held_text)
        self.identity = identity | {part: dict(identity[part]) for part in ("train", "validation")}
        self.train: dict[str, Any] = dict(text)
        if self._transform or text.keys() != config.sources.keys():
            self.train = {name: self._source(name, part, text) for name, part in config.sources.items()}
            make_alike(list(self.train.values()))
        for name, part in config.validation_sets.items():
            if isinstance(part, OwnPart):
                self._add_validation(name, part)
        if "targets" in ids:
            self._check_next_tokens(seq_len)
        # Bytes are the default, which says nothing of a model that has no vocabulary, or another.
        is_named = config.tokenizer != "byte" or text or held_text
        self.tokenizer = tokenizer if is_named or (ids and size in (None, tokenizer.vocab_size)) else None
        if not self.tokenizer:
            self.identity["tokenizer"] = None
            if config.pack:
                raise InputError("data.pack finds documents by a tokenizer's separator. Set data.tokenizer.")

    def _source(self, name: str, part: Any, text: Mapping[str, TokenSource]) -> RowSource:
        config, key = self._config, _key("train", name)
        if name in text:
            if len(text[name].stages) > 1:
                raise InputError(
                    f"{key} has images, so it takes no data.transform and mixes with no source of your own. "
                    "To crop or mirror them, set data.images."
                )
            return TextRows(text[name], key, self._transform, self._vocabulary)
        reader = Reader(part, key, config.readers)
        trained, held = split(reader, config.holdout if config.validation is None else 0)
        self.identity["train"][name] = reader.identity
        if held:
            self.validation[name] = OwnRows(reader, held, self._vocabulary, training=False)
            self.identity["validation"][name] = f"{config.holdout} of {reader.identity}"
        return OwnRows(reader, trained, self._vocabulary, training=True, transform=self._transform)

    def _add_validation(self, name: str, part: OwnPart) -> None:
        reader = Reader(part, _key("validation", name), self._config.readers)
        rows = reader.identity.partition(" ")[2]
        is_trained = any(known.partition(" ")[2] == rows for known in self.identity["train"].values())
        if is_trained and len(set(rows.split())) > 1 and not self._config.score_leaked:
            raise InputError(
                f"{reader.name} has the rows of data.train. Give other rows, leave data.validation out to "
                "hold some out, or set data.score_leaked=true to score what is trained on."
            )
        self.validation[name] = OwnRows(reader, None, self._vocabulary, training=False)
        self.identity["validation"][name] = reader.identity

    def _check_next_tokens(self, seq_len: int) -> None:
        sources = (*self.train.values(), *self.validation.values())
        for source in (source for source in sources if isinstance(source, RowSource)):
            arrays = {name: array for stage in source.stages for name, array in stage.arrays.items()}
            if not {"inputs", "targets"} <= arrays.keys():
                raise InputError(
                    f"{source.name} has {', '.join(arrays)}, and next-token prediction needs inputs and "
                    "targets. Give those, or an objective of your own."
                )
            if (shapes := {arrays["inputs"].shape, arrays["targets"].shape}) != {(seq_len,)}:
                raise InputError(
                    f"The inputs and targets of {source.name} have the shape {min(shapes - {(seq_len,)})}, "
                    f"and seq_len={seq_len}. Set seq_len to their length, or give an objective of your own."
                )


def _key(part: str, name: str) -> str:
    return f"data.{part}.{name}".rstrip(".")
