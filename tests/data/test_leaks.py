import re

import numpy as np
import pytest
from texts import byte_tokens, prepared, prose, write_jsonl

from treadle.data import leaks
from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.data.sampling.holdout import split_text

TEXTS = [prose(20, seed) for seed in range(200)]


@pytest.fixture
def said(capsys):
    def open_(train, **settings):
        open_corpus(DataConfig(str(train), **settings), seq_len=300, batch_size=2, seed=0)
        return capsys.readouterr().err

    return open_


@pytest.fixture(params=["a.jsonl", "a.npy"])
def save(request, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.data.store.dataset.CHUNK", 1000)
    monkeypatch.setattr("treadle.data.prepare.build.SMALLEST_SHARD", 9000)

    def save_(texts):
        path = tmp_path / request.param
        np.save(path, byte_tokens(texts)) if path.suffix == ".npy" else write_jsonl(path, texts)
        return path

    return save_


def test_the_held_out_documents_that_are_also_trained_on_are_counted(save, said, tmp_path):
    assert "also in the training data" not in said(save(TEXTS))
    texts = TEXTS + TEXTS[:77]
    dataset = prepared(write_jsonl(tmp_path / "b.jsonl", texts))
    parts = (dataset.tokenizer.decode(part.read(0, len(part))) for part in split_text(dataset, 0.1))
    training, held = (part.split("<|endoftext|>")[:-1] for part in parts)
    count = sum(text in training for text in held)
    assert 1 < count < len(held)
    assert f": {count} of the {len(held)} held-out documents" in said(save(texts))


def test_validation_data_is_searched_for_too_and_a_partial_search_says_so(save, said, tmp_path, monkeypatch):
    validation = str(write_jsonl(tmp_path / "v.jsonl", [TEXTS[3], TEXTS[190], TEXTS[4] + "!"]))
    assert ": 2 of the 3 validation documents" in said(save(TEXTS), validation=validation)
    monkeypatch.setattr(leaks, "STORED_DOCUMENTS", 50)
    monkeypatch.setattr(leaks, "HASHED_TOKENS", len(byte_tokens(TEXTS[:50])))
    assert re.search(r"first 2\d% of .*\n.*At least 1 of the 3", said(save(TEXTS), validation=validation))


def test_held_out_records_are_compared_whole(said, tmp_path):
    records = [{"prompt": text, "completion": "x"} for text in TEXTS[:40]]
    assert "also in" not in said(write_jsonl(tmp_path / "a.jsonl", records))
    assert "4 of the 4 held-out" in said(write_jsonl(tmp_path / "b.jsonl", records[:2] * 20))
