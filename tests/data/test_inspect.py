import json

import numpy as np
import pytest
from texts import byte_level_tokenizer, prepared, prose, write_jsonl
from typer.testing import CliRunner

import treadle
from treadle.cli import application
from treadle.errors import InputError

TEXTS = ["a", "bb", "[bold]c\x1b[2J", prose(30), "é" * 300]


def inspect(*arguments, stream="stdout"):
    app = application()
    return getattr(CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False), stream)


@pytest.fixture
def folder(tmp_path):
    return prepared(write_jsonl(tmp_path / "a.jsonl", TEXTS)).folder


def test_it_shows_counts_a_histogram_and_samples(folder):
    report, lengths = json.loads(inspect(folder, "--json", "--verify")), [len(t.encode()) + 1 for t in TEXTS]
    assert (report["documents"], report["tokens"], report["longest"]) == (5, sum(lengths), 601)
    assert sum(row["documents"] for row in report["histogram"]) == 5
    for row in report["histogram"]:
        assert row["documents"] == sum(row["from"] <= length <= row["to"] for length in lengths)
    assert [sample["text"][:14] for sample in report["samples"]] == ["a<|endoftext|>", "é" * 14]
    assert "[bold]c\\x1b[2J" in inspect(folder, "--samples", 500)


def test_it_prints_each_document_as_a_line_of_json(folder, cli):
    assert list(map(json.loads, cli("inspect", folder, "--documents").stdout.splitlines())) == TEXTS


def test_it_reads_other_tools_files_with_the_tokenizer_named(tmp_path):
    np.array([97, 264, 98, 99, 264, 100], "<u2").tofile(tmp_path / "a.bin")
    report = json.loads(
        inspect(tmp_path / "a.bin", "--json", "--tokenizer", byte_level_tokenizer(tmp_path / "t"))
    )
    assert (report["documents"], report["tokens"], report["longest"]) == (3, 6, 3)


def test_it_refuses_what_it_cannot_show(folder):
    for arguments, problem in [
        ([folder.parent / "a.jsonl"], "not a dataset"),
        ([folder, "--step", 1], "not a run"),
    ]:
        with pytest.raises(InputError, match=problem):
            inspect(*arguments)


@pytest.mark.slow
def test_it_shows_the_very_batch_that_a_step_trained_on(tmp_path, monkeypatch):
    from treadle.data.feed import Feed

    fed, take = [], Feed.__next__
    monkeypatch.setattr(Feed, "__next__", lambda feed: fed.append(take(feed)) or fed[-1])
    source = write_jsonl(tmp_path / "a.jsonl", [prose(30, seed) for seed in range(20)])
    sizes = {
        "steps": 3,
        "batch_size": 8,
        "seq_len": 16,
        "model.layers": 1,
        "model.width": 16,
        "optim.name": "adamw",
    }
    config = treadle.recipe("tiny").override(
        sizes | {"seed": 4, "data.train": source.name, "data.holdout": 0}
    )
    monkeypatch.chdir(tmp_path)
    with treadle.Trainer(config, tmp_path / "run") as trainer:
        trainer.train()
    monkeypatch.chdir(tmp_path.parent)
    rows = json.loads(inspect(tmp_path / "run", "--step", 2, "--json"))["rows"]
    for name in ("inputs", "targets"):
        assert [row[name] for row in rows] == np.asarray(fed[1][name]).tolist()
    assert f"row 7: epoch 1, position {rows[7]['position']:,}\n" in inspect(tmp_path / "run", "--step", 2)
    assert "The run has 3 steps" in inspect(tmp_path / "run", "--step", 4, stream="stderr")
    write_jsonl(source, [prose(300)])
    with pytest.raises(InputError, match="has changed"):
        inspect(tmp_path / "run", "--step", 2)
