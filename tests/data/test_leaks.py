import random
import sys

import numpy as np
import pytest
from captioned import corpus_of, drawn, encoded, write_lines
from texts import byte_level_tokenizer, byte_tokens, prepared, prose, write_jsonl

from treadle.data import leaks
from treadle.data.config import DataConfig, MixtureEntry
from treadle.data.corpus import open_corpus
from treadle.errors import InputError

END = "<|endoftext|>"
TEXTS = [prose(20, seed) for seed in range(200)]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(leaks, "CHUNK", 1000)
    monkeypatch.setattr(leaks, "_AT_ONCE", 16)
    monkeypatch.setattr(leaks, "_USUAL", 50)
    monkeypatch.setattr("treadle.data.prepare.build.SMALLEST_SHARD", 9000)


@pytest.fixture(params=["jsonl", "npy", "ds"])
def save(request, tmp_path):
    """With stored hashes, with neither hashes nor an index, and with only an index."""

    def save_(texts, name="a"):
        path, tokens = tmp_path / f"{name}.{request.param}", byte_tokens(texts)
        if request.param == "jsonl":
            return write_jsonl(path, texts)
        if request.param == "npy":
            np.save(path, tokens)
        else:
            tokens.astype("<u2").tofile(path)
            (1 + np.flatnonzero(tokens == 256)).astype("<u8").tofile(f"{path}.index")
        return path

    return save_


def opened(train, validation=None, **settings):
    config = DataConfig(
        train if isinstance(train, dict) else str(train), validation and str(validation), **settings
    )
    return open_corpus(config, seq_len=300, batch_size=2, seed=0)


def scored(corpus, name=""):
    """The documents of a validation set of text, from its rows in order."""
    rows = corpus.validation[name].source
    tokens, weights = rows.read(range(0, 300 * rows.count, 300)).values()
    return corpus.tokenizer.decode([tokens[0, 0], *tokens[:, 1:][weights == 1]]).split(END)[:-1]


@pytest.mark.parametrize("seed", range(3))
def test_held_out_documents_that_are_also_trained_on_are_counted_and_not_scored(save, capsys, seed):
    texts = TEXTS + TEXTS[:77]
    random.Random(seed).shuffle(texts)
    path = save(texts)
    asked, corpus = opened(path, score_leaked=True), opened(path)
    held, training = scored(asked), list(texts)
    for text in held:
        training.remove(text)
    clean = [text for text in held if text not in training]
    assert scored(corpus) == clean and 1 < len(clean) < len(held)
    assert f"{len(held) - len(clean)} of the {len(held)} held-out documents" in capsys.readouterr().err
    assert np.array_equal(corpus.train.host_batch(3)["inputs"], asked.train.host_batch(3)["inputs"])
    assert corpus.identity == asked.identity | {"leaked": corpus.identity["leaked"]}


def test_data_without_copies_is_scored_whole_and_keeps_its_identity(save, capsys):
    path = save(TEXTS)
    asked, corpus = opened(path, score_leaked=True), opened(path)
    assert scored(corpus) == scored(asked) and corpus.identity == asked.identity
    assert "also in" not in capsys.readouterr().err


def test_validation_data_is_searched_for_in_every_source(save, tmp_path, capsys):
    validation = write_jsonl(tmp_path / "v.jsonl", [TEXTS[0], TEXTS[4] + "!", TEXTS[199], TEXTS[5][1:]])
    sources = {"a": MixtureEntry(str(save(TEXTS[:100]))), "b": MixtureEntry(str(save(TEXTS[100:], "b")))}
    assert scored(opened(sources, validation)) == [TEXTS[4] + "!", TEXTS[5][1:]]
    assert "2 of the 4 validation documents" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"100 of the 100 .*data\.score_leaked=true"):
        opened(sources, sources["b"].path)


@pytest.mark.parametrize("longest", [2**18, 700])
def test_a_text_that_spans_shards_is_found_however_its_copy_is_stored(save, tmp_path, monkeypatch, longest):
    monkeypatch.setattr(leaks, "LONGEST", longest)
    (raw := tmp_path / "raw").mkdir()
    texts = [prose(9000, seed) for seed in range(2)]
    for number, text in enumerate(texts):
        (raw / f"{number}.txt").write_text(text)
    spanning = prepared(raw)
    assert len(spanning.manifest["shards"]) > 4
    assert scored(opened(spanning.folder, save([texts[1], TEXTS[0]]))) == [TEXTS[0]]
    assert scored(opened(save([TEXTS[0], texts[0], TEXTS[1]], "b"), spanning.folder)) == [texts[1]]


def test_the_end_of_a_text_is_not_scored_when_a_copy_of_the_text_is_trained_on(tmp_path, capsys):
    (raw := tmp_path / "raw").mkdir()
    for name in "ab":
        (raw / f"{name}.txt").write_text(prose(900))
    assert opened(raw / "a.txt").validation and not opened(raw).validation
    assert "has no validation loss" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{}, {"bos_token": END, "add_bos_token": True}])
def test_documents_that_one_text_separates_by_the_token_are_told_apart(tmp_path, settings):
    (path := tmp_path / "a.txt").write_text((END * (1 + len(settings) // 2)).join(TEXTS))
    tokenizer = str(byte_level_tokenizer(tmp_path / "bpe", **settings))
    validation = write_jsonl(tmp_path / "v.jsonl", [TEXTS[0], "Another.", TEXTS[77], TEXTS[-1]])
    corpus = opened(path, validation, tokenizer=tokenizer, special_tokens=True)
    assert [text for text in scored(corpus) if text] == ["Another."]


def test_held_out_records_are_compared_whole(tmp_path, capsys):
    records = [{"prompt": f"{number % 70}?", "completion": "x"} for number in range(100)]
    path = write_jsonl(tmp_path / "a.jsonl", records)

    def prompts(corpus):
        rows = corpus.validation[""].source
        return [
            int(corpus.tokenizer.decode(row).partition("?")[0])
            for row in rows.read(range(rows.count))["tokens"]
        ]

    held = prompts(opened(path, score_leaked=True))
    clean = [number for number in held if number >= 30 or held.count(number) == 2]
    assert prompts(opened(path)) == clean and 0 < len(clean) < 10
    assert f"{10 - len(clean)} of the 10 held-out" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="DALI has wheels for Linux only")
def test_a_record_with_images_is_a_copy_only_with_the_same_images(tmp_path):
    for number in range(4):  # Uncompressed, so that all have one size.
        (tmp_path / f"{number}.png").write_bytes(encoded(drawn(number), compress_level=0))

    def captions(name, *pairs):
        return write_lines(tmp_path / name, [{"image": f"{n}.png", "text": text} for n, text in pairs])

    train = captions("a.jsonl", (0, "cat"), (1, "cat"), (2, "dog"))
    validation = captions("v.jsonl", (3, "cat"), (1, "cat"), (2, "cat"))
    rows = corpus_of(train, validation=str(validation)).validation[""].source
    assert list(map(list, rows.read(range(rows.count))["encoded"])) == [
        [(tmp_path / f"{number}.png").read_bytes()] for number in (3, 2)
    ]


@pytest.mark.parametrize("ranks", [1, 3])
def test_ranks_share_a_long_search_and_the_next_start_recalls_it(save, tmp_path, monkeypatch, ranks):
    path = save(TEXTS + TEXTS[:77])
    alone, posted = opened(path), []
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(leaks, "QUICK", 0)
    monkeypatch.setattr(leaks.group, "size", lambda: ranks)
    monkeypatch.setattr(leaks.group, "once", lambda function: function())

    def gather(own):
        posted.append(own)
        return posted

    monkeypatch.setattr(leaks.group, "gather", gather)
    for rank in reversed(range(ranks)):  # Rank 0 comes last, and so gathers from all.
        monkeypatch.setattr(leaks.group, "rank", lambda rank=rank: rank)
        together = opened(path)
    assert scored(together) == scored(alone) and together.identity == alone.identity
    assert len({tuple(own) for own in posted}) == ranks
    monkeypatch.setattr(leaks, "_search", pytest.fail)
    assert scored(opened(path)) == scored(alone)
