import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from texts import byte_level_tokenizer, byte_tokens, prepared, write_jsonl

from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.data.describe import describe_step
from treadle.data.prepare import build
from treadle.data.prepare.curation import Curation


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(build, "SMALLEST_SHARD", 500)


def stretches(path, *, seq_len=40, **settings):
    """Each stretch of each row in some epochs, with the text that the row has there."""
    corpus = open_corpus(DataConfig(str(path), **settings), seq_len=seq_len, batch_size=100, seed=0)
    for row in describe_step(corpus, 1)["rows"]:
        ids, at = [row["inputs"][0], *row["targets"]], 0
        assert row["position"] == row["documents"][0]["position"]
        for one in row["documents"]:
            own, at = ids[at : at + one["tokens"]], at + one["tokens"]
            assert corpus.datasets[""].tokens.read(one["position"], one["tokens"]).tolist() == own
            yield one, corpus.tokenizer.decode(own).removesuffix("<|endoftext|>")
        assert at == seq_len + 1 or "weights" in row


@pytest.mark.parametrize("dedup", [False, True])
def test_each_stretch_of_a_row_is_found_at_its_file_and_line(tmp_path, dedup):
    (raw := tmp_path / "raw").mkdir()
    texts = {
        name: [f"{name[0]}{n % 50}," * 5 for n in range(70)] for name in ("a.jsonl", "b.csv", "c.parquet")
    }
    lines = [json.dumps({"text": text}) + "\n\n" for text in texts["a.jsonl"]]
    (raw / "a.jsonl").write_text('{"text": ""}\nbroken\n' + "".join(lines))
    with (raw / "b.csv").open("w") as file:
        csv.writer(file).writerows([("text", "note"), *((text, "two\nlines") for text in texts["b.csv"])])
    pyarrow.parquet.write_table(
        pyarrow.table({"text": texts["c.parquet"]}), raw / "c.parquet", row_group_size=9
    )
    by_line = {str(raw / "a.jsonl"): (3, 2), str(raw / "b.csv"): (2, 2), str(raw / "c.parquet"): (1, 1)}
    dataset, seen = prepared(raw, skip_bad=True, workers=1, curation=Curation(dedup=dedup)), set()
    assert len(dataset.manifest["shards"]) > 6
    for one, text in stretches(dataset.folder, holdout=0.2):
        first, step = by_line[one["file"]]
        number, rest = divmod(one["line"] - first, step)
        assert text in texts[one["file"].rpartition("/")[2]][number]
        assert not rest and number < (50 if dedup else 70)
        seen.add((one["file"], one["unit"]))
    assert sorted(unit for _, unit in seen) == ["line", "line", "row"]


def test_in_a_plain_text_the_line_is_where_the_row_begins(tmp_path):
    lines = [f"line {n} in the text\n" + "\n" * (n % 2) for n in range(150)]
    (tmp_path / "a.txt").write_text(whole := "".join(lines))
    dataset = prepared(tmp_path / "a.txt", tokenizer=byte_level_tokenizer(tmp_path / "bpe"), workers=1)
    assert len(dataset.manifest["shards"]) > 3
    for one, text in stretches(dataset.folder):
        before = dataset.tokenizer.decode(dataset.tokens.read(0, one["position"]))
        assert whole.startswith(before + text)
        assert one["line"] == 1 + before.count("\n")


@pytest.mark.parametrize("pack", [False, True])
def test_records_are_found_past_those_that_are_held_out(tmp_path, pack):
    source = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "line ", "completion": str(n)} for n in range(1, 60)]
    )
    assert all(text == f"line {one['line']}" for one, text in stretches(source, pack=pack, holdout=0.3))


def test_token_files_give_the_file_and_the_token(tmp_path):
    parts = {str(tmp_path / f"{n}.npy"): byte_tokens([f"{n}{i}" for i in range(99)]) for n in "ab"}
    for name, ids in parts.items():
        np.save(name, ids)
    for one, text in stretches(tmp_path):
        ids = parts[one["file"]][one["line"] :][: one["tokens"]]
        assert bytes(ids[ids < 256].tolist()).decode() == text.replace("<|endoftext|>", "")
