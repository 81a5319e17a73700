"""The core's seams, as docs/internals/architecture.md describes them."""

from dataclasses import dataclass

import numpy as np
import pytest
from bigram import Bigram
from runs import config, losses, trained, write_text
from texts import byte_level_tokenizer, prepared

import treadle
from treadle.data.corpus import BatchSource, Corpus, batches_of
from treadle.data.describe import describe_step
from treadle.data.sampling.rows import Shift, blank
from treadle.data.source import Source
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError
from treadle.research.loop.experiment import resolve
from treadle.research.objectives.next_token import next_token


class Counting(Source):
    """Row n counts up from n."""

    def __init__(self, count, seq_len, tokenizer):
        self.count, self.stages = count, [Shift(seq_len, masked=True)]
        self._seq_len, self._tokenizer = seq_len, tokenizer

    def read(self, places):
        arrays = self.padding(len(places))
        arrays["tokens"][:] = np.add.outer(places, np.arange(self._seq_len + 1))
        arrays["weights"][:] = 1
        return arrays

    def padding(self, rows):
        return blank(rows, self._seq_len, self._tokenizer)


class CountingData(BatchSource):
    def arrays(self, seq_len, *, held_out=False):
        return Shift(seq_len, masked=True).arrays

    def open(self, config, *, seq_len, tokenizer, **order):
        tokenizer = tokenizer or load_tokenizer(config.tokenizer)
        train, held = ({"": Counting(count, seq_len, tokenizer)} for count in (32, 5))
        identity = {"tokenizer": tokenizer.identity, "train": {"": "32 rows"}, "validation": {"": "5 rows"}}
        return Corpus(tokenizer, *batches_of(config, train, held, **order), identity)


@dataclass(frozen=True)
class Count:
    def source(self):
        return CountingData()

    def build(self):
        return next_token()


def test_a_plain_source_is_shuffled_evaluated_and_resumed(tmp_path):
    counting = config("unread").override({"model": Bigram(), "objective": Count(), "steps": 4})
    with treadle.Trainer(counting, tmp_path / "parts") as trainer:
        epoch = np.concatenate([trainer.batch(step)["inputs"][:, 0] for step in range(1, 5)])
        assert sorted(epoch) == list(range(32)) != list(epoch)
        with pytest.raises(InputError, match="no dataset"):
            describe_step(trainer.corpus, 1)
        trainer.train(2)
    for name in ("parts", "whole"):
        trained(treadle.Trainer(counting, tmp_path / name))
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    assert list(treadle.Metrics(tmp_path / "whole")["eval_loss"]) == [4]


def test_a_plan_sizes_the_model_for_a_prepared_datasets_vocabulary(tmp_path):
    tokenizer = byte_level_tokenizer(tmp_path / "tokenizer")
    dataset = prepared(write_text(tmp_path / "text.txt"), tokenizer=tokenizer)
    asked = config(dataset.folder)
    with treadle.Trainer(asked, tmp_path / "run") as trainer:
        assert resolve(asked).sized().model == trainer.config.model
        assert trainer.config.model.vocab_size > 257
