import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from texts import byte_level_tokenizer, byte_tokens, prepared, prose, train_tokens, write_jsonl

from treadle.data import cutting
from treadle.data.config import DataConfig, MixtureEntry
from treadle.data.corpus import open_corpus, open_evaluation, unprepared_bytes
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError

TEXTS = [prose(20, seed) for seed in range(300)]


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """The config of a dataset in which each token is its own position."""
    folder = tmp_path_factory.mktemp("counting")
    np.save(folder / "a.npy", np.arange(1000))
    return {"train": str(folder / "a.npy"), "tokenizer": str(byte_level_tokenizer(folder / "bpe", size=1000))}


def opened(train=None, *, seq_len=16, batch_size=4, seed=0, **settings):
    train = train if isinstance(train, dict | None) else str(train)
    return open_corpus(DataConfig(train, **settings), seq_len=seq_len, batch_size=batch_size, seed=seed)


def joined(batches, count=None):
    all_ = [batches.host_batch(index) for index in range(count or batches.count)]
    return {name: np.concatenate([batch[name] for batch in all_]) for name in all_[0]}


def counted(batches):
    rows = joined(batches)
    return rows["targets"][rows["weights"] == 1]


def test_each_epoch_has_every_training_token_in_a_new_order_and_none_that_is_held_out(counting):
    corpus = opened(**counting, seq_len=29, batch_size=31)
    assert (train_tokens(corpus), corpus.epochs(3)) == (899, {"": 3})
    epochs = [corpus.train.host_batch(index) for index in range(3)]
    for batch in epochs:
        assert sorted(batch["targets"].ravel()) == list(range(899))
        assert np.array_equal((batch["inputs"] + 1) % 899, batch["targets"])
    assert len({frozenset(batch["inputs"][:, 0]) for batch in epochs}) > 1
    assert sorted(counted(corpus.validation[""])) == list(range(900, 1000))


def test_a_batch_depends_on_seed_and_position_alone(source):
    rows = joined(opened(source, batch_size=6).train, 2000)["inputs"]
    assert np.array_equal(opened(source, batch_size=4).train.host_batch(2999)["inputs"], rows[-4:])
    assert not np.array_equal(opened(source, seed=1).train.host_batch(0)["inputs"], rows[:4])


def test_one_text_is_split_at_the_usual_nine_tenths(tmp_path):
    (tmp_path / "a.txt").write_text(text := prose(999))
    ids = text.encode()
    for shape in ({}, {"seed": 5, "seq_len": 7, "batch_size": 3}):
        corpus = opened(tmp_path / "a.txt", **shape)
        assert train_tokens(corpus) == int(len(ids) * 0.9)
        assert sorted(counted(corpus.validation[""])) == sorted([*ids[train_tokens(corpus) + 1 :], 256])


def test_of_many_documents_whole_ones_from_all_over_are_held_out(source):
    decode = load_tokenizer("byte").decode
    dataset = prepared(source)
    parts = (dataset.tokens.select(ranges.tolist()) for ranges in cutting.split_text(dataset, 0.1))
    training, held = (decode(part.read(0, len(part))).split("<|endoftext|>")[:-1] for part in parts)
    assert sorted(training + held) == sorted(TEXTS)
    assert 22 <= len(held) <= 38
    assert {TEXTS.index(text) // 75 for text in held} == {0, 1, 2, 3}


def test_the_holdout_is_capped(counting, monkeypatch):
    monkeypatch.setattr(cutting, "MOST_TOKENS", 20)
    assert train_tokens(opened(**counting)) == 980


@given(seq_len=st.integers(1, 1100), fraction=st.floats(0, 1), batch_size=st.integers(20, 50))
def test_evaluation_has_each_token_after_the_first_once_with_its_context(
    counting, seq_len, fraction, batch_size
):
    stride, tokenizer = max(1, int(seq_len * fraction)), load_tokenizer(counting["tokenizer"])
    batches = open_evaluation(
        counting["train"], tokenizer, seq_len=seq_len, batch_size=batch_size, stride=stride
    )
    rows = joined(batches)
    chosen = rows["weights"] == 1
    assert rows["targets"][chosen].tolist() == list(range(1, 1000))
    assert rows["inputs"][chosen].tolist() == list(range(999))
    assert not chosen[1:, : seq_len - stride].any()
    assert batches.host_batch(batches.count - 1)["weights"].any()


def test_a_mixture_follows_its_weights_by_step_and_reports_epochs(tmp_path):
    for name, size in (("a", 160), ("b", 320)):
        np.save(tmp_path / f"{name}.npy", np.full(size, ord(name)))
    train = {
        "b": MixtureEntry(str(tmp_path / "b.npy"), {0: 0, 5: 3}),
        "a": MixtureEntry(str(tmp_path / "a.npy")),
    }
    corpus = opened(train, holdout=0)
    from_b = (joined(corpus.train, 15)["inputs"] == ord("b")).all(axis=1).reshape(15, 4).sum(axis=1)
    assert from_b.tolist() == [0] * 5 + [3] * 10
    assert (corpus.epochs(15), corpus.validation) == ({"a": 3, "b": 1.5}, {})
    assert list(opened(train).validation) == ["a", "b"]


@pytest.mark.parametrize("weight", [-1, 0, float("nan"), {5: 1}, {0: 1, 9: 0}])
def test_weights_that_make_no_mixture_are_refused(weight):
    with pytest.raises(InputError, match="weight"):
        DataConfig({"a": MixtureEntry("a", weight)}).check()


def test_named_validation_sets_take_nothing_from_training(source, tmp_path):
    sets = {name: str(write_jsonl(tmp_path / f"{name}.jsonl", [name])) for name in ("news", "code")}
    corpus = opened(source, validation=sets)
    assert train_tokens(corpus) == len(byte_tokens(TEXTS))
    assert {name: counted(batches).tolist() for name, batches in corpus.validation.items()} == {
        name: byte_tokens([name])[1:].tolist() for name in sets
    }


def test_the_cache_notices_a_changed_source_or_tokenizer(source, tmp_path):
    config = DataConfig(str(source))
    assert unprepared_bytes(config) == source.stat().st_size
    first, times = opened(source).identity, source.stat()
    assert unprepared_bytes(config) == 0
    assert (
        opened(source, tokenizer=str(byte_level_tokenizer(tmp_path / "bpe"))).identity["train"]
        != first["train"]
    )
    source.write_bytes(source.read_bytes().replace(b"the", b"she"))
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert opened(source).identity["train"] != first["train"]


def test_identity_goes_by_content_not_by_path(source, tmp_path):
    shutil.copy(source, tmp_path / "moved.jsonl")
    assert (
        opened(source).identity
        == opened(tmp_path / "moved.jsonl").identity
        == opened(prepared(source).folder).identity
    )


def test_a_dataset_brings_its_tokenizer_and_refuses_another(source, tmp_path):
    dataset = prepared(source, tokenizer=(own := byte_level_tokenizer(tmp_path / "own")))
    shutil.rmtree(own)
    for named in ("byte", str(own)):
        corpus = opened(dataset.folder, tokenizer=named, validation=str(source), score_leaked=True)
        assert corpus.tokenizer.identity == dataset.tokenizer.identity
    with pytest.raises(InputError, match="was prepared with the tokenizer"):
        opened(dataset.folder, tokenizer=str(byte_level_tokenizer(tmp_path / "other", size=1)))


def test_too_short_data_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("x" * 17)
    with pytest.raises(InputError, match="too short: it has 15 tokens to train on, and seq_len=16 needs 17"):
        opened(tmp_path / "a.txt")


def test_the_default_corpus_is_two_megabytes_of_the_standard_library():
    corpus = opened(seq_len=512, batch_size=64)
    assert 1_500_000 < train_tokens(corpus) < 2_000_000
    assert "import " in corpus.tokenizer.decode(corpus.train.host_batch(0)["inputs"].ravel())
