import errno
import fcntl
import hashlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from texts import (
    byte_level_tokenizer,
    byte_tokens,
    documents,
    prepared,
    prose,
    sentencepiece_tokenizer,
    tokens,
    write_jsonl,
)

from treadle.data.prepare import build, share
from treadle.data.store.dataset import open_prepared
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError, TreadleError

TEXTS = [prose(40, seed) for seed in range(150)]
SMALL_SHARDS = "from treadle.data.prepare import build, share; build.SMALLEST_SHARD = 2000\n"
MAIN = "from treadle.cli import main; main()"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SMALLEST_SHARD", 2000)
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


@pytest.fixture
def made(monkeypatch):
    """The names of the shards that this process makes."""
    names, make = [], share.make_shard
    monkeypatch.setattr(share, "make_shard", lambda *call: names.append(call[1].name) or make(*call))
    return names


def content(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_files_are_as_the_format_specifies(source):
    folder = prepared(source, workers=1).folder
    manifest, expected, found, ends = (
        json.loads((folder / "manifest.json").read_text()),
        byte_tokens(TEXTS),
        [],
        [],
    )
    for shard in manifest["shards"]:
        for kind, checksum in shard["sha256"].items():
            assert (
                hashlib.sha256((folder / "shards" / f"{shard['name']}.{kind}").read_bytes()).hexdigest()
                == checksum
            )
        ends += (len(found) + np.fromfile(folder / "shards" / f"{shard['name']}.ends", "<u8")).tolist()
        found += np.fromfile(folder / "shards" / f"{shard['name']}.tokens", "<u2").tolist()
    assert found == expected.tolist()
    assert ends == (1 + np.flatnonzero(expected == 256)).tolist()
    assert (manifest["format"], manifest["tokens"], manifest["documents"]) == (1, len(expected), 150)
    assert len(manifest["shards"]) > 10
    assert sorted(path.name for path in folder.iterdir()) == ["manifest.json", "shards", "tokenizer"]


def test_the_output_is_identical_for_any_number_of_workers(source, tmp_path):
    tokenizer = byte_level_tokenizer(tmp_path / "bpe")
    one, three = (prepared(source, tokenizer=tokenizer, workers=n).folder for n in (1, 3))
    assert content(one) == content(three)


def test_a_worker_makes_the_same_shard_and_passes_on_an_error(source, tmp_path):
    from treadle.data.prepare.shard import Job, make_shard
    from treadle.data.read.sources import find_sources

    job = Job(tmp_path, load_tokenizer(sentencepiece_tokenizer(tmp_path / "spm")), None, False)
    for name in ("shards", "unfinished"):
        (tmp_path / name).mkdir()
    (tmp_path / "bad.jsonl").write_text("oops")
    task, bad = (build._plan(job, find_sources([path]).files)[0] for path in (source, tmp_path / "bad.jsonl"))
    worker, told = share.Worker(job, threads=1), []
    try:
        assert worker.make_shard(task, told.append) == make_shard(job, task, lambda size: None)
        assert sum(told) == task.pieces[0].size
        with pytest.raises(InputError, match=r"bad\.jsonl, line 1"):
            worker.make_shard(bad, told.append)
        worker.stop()
        with pytest.raises(TreadleError, match="worker ended"):
            worker.make_shard(task, told.append)
    finally:
        worker.close()


@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_long_document_cut_into_parts_and_shards_has_the_tokens_of_the_whole(
    tmp_path, monkeypatch, make, name
):
    monkeypatch.setattr(build, "SMALLEST_SHARD", 5000)
    monkeypatch.setattr("treadle.data.read.text.BLOCK", 300)
    monkeypatch.setattr("treadle.data.read.text._SEARCH", 200)
    text = prose(5000) + "世界。\n" * 2000 + "世界，" * 1000
    (tmp_path / name).write_text(text if name == "a.txt" else json.dumps({"text": text}))
    dataset = prepared(tmp_path / name, tokenizer=make(tmp_path / "tokenizer"), workers=1)
    tokenizer = dataset.tokenizer
    start = [1] if make is sentencepiece_tokenizer else []
    assert tokens(dataset).tolist() == [*start, *tokenizer.encode(text), tokenizer.eos_id]
    assert dataset.manifest["documents"] == 1
    assert len(dataset.manifest["shards"]) > 5 or name == "a.jsonl"


def test_the_token_width_follows_the_vocabulary(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS[:3])
    dataset = prepared(source, tokenizer=byte_level_tokenizer(tmp_path / "wide", size=2**16))
    assert (dataset.manifest["dtype"], documents(dataset)) == ("uint32", TEXTS[:3])
    assert tokens(dataset).min() >= 2**16


def test_every_document_is_accounted_for(tmp_path, cli):
    source = write_jsonl(
        tmp_path / "a.jsonl", ["a<|endoftext|>b", "", {"text": None}, " \n", {"text": 1}, "q"]
    )
    tokenizer = byte_level_tokenizer(tmp_path / "bpe", without="q")
    done = cli("prepare", source, "--out", tmp_path / "out", "--tokenizer", tokenizer, "--skip-bad", "--json")
    report, dataset = json.loads(done.stdout), open_prepared(tmp_path / "out")
    assert [report[key] for key in ("documents", "empty", "skipped", "unknown")] == [2, 3, 1, 1]
    assert "2 documents kept, 3 empty, 1 skipped" in done.stderr
    assert "a.jsonl, line 5" in done.stderr
    assert "dropped or replaced 1 character" in done.stderr
    assert np.count_nonzero(tokens(dataset) == dataset.tokenizer.eos_id) == 2


def test_a_killed_prepare_goes_on_where_it_stopped(source, tmp_path, made):
    die = (
        "import os; make = share.make_shard\n"
        "share.make_shard = lambda job, task, advance: make(\n"
        "    job, task, lambda size: os.kill(os.getpid(), 9) if task.name == '00005' else None)\n"
    )
    out = tmp_path / "out"
    command = [
        sys.executable,
        "-c",
        SMALL_SHARDS + die + MAIN,
        "prepare",
        source,
        "--out",
        out,
        "--workers",
        "1",
    ]
    assert subprocess.run(command, timeout=200).returncode == -9
    with pytest.raises(InputError, match="unfinished"):
        open_prepared(out)
    prepared(source, out, workers=1)
    assert made[0] == "00005"
    assert content(out) == content(prepared(source, workers=1).folder)


def test_after_a_broken_file_is_mended_only_its_shards_are_made_again(source, tmp_path, made):
    (raw := tmp_path / "raw").mkdir()
    source.rename(raw / "a.jsonl")
    (raw / "b.jsonl").write_text("oops\n" * 1500)
    with pytest.raises(InputError, match=r"b\.jsonl, line 1"):
        prepared(raw, tmp_path / "out", workers=1)
    made.clear()
    write_jsonl(raw / "b.jsonl", ["mended"])
    assert documents(prepared(raw, tmp_path / "out", workers=1)) == [*TEXTS, "mended"]
    assert len(made) == 1


@pytest.mark.parametrize(
    "variables", [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]
)
def test_ranks_share_the_work_through_the_file_system(source, tmp_path, variables):
    # Each rank logs its shards, and stays in its first until the other has one too.
    log = (
        "import os, pathlib, time; make = share.make_shard\n"
        "def logged(job, task, advance):\n"
        "    pathlib.Path(f'{os.getpid()}-{task.name}.made').touch()\n"
        "    while len({p.name.split('-')[0] for p in pathlib.Path().glob('*.made')}) < 2: time.sleep(0.05)\n"
        "    return make(job, task, advance)\n"
        "share.make_shard = logged\n"
    )
    command = [
        sys.executable,
        "-c",
        SMALL_SHARDS + log + MAIN,
        "prepare",
        source,
        "--out",
        "out",
        "--workers",
        "1",
    ]
    ranks = [
        subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | dict(zip(variables, (rank, "2"), strict=True))
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    alone = prepared(source, workers=1)
    assert content(tmp_path / "out") == content(alone.folder)
    assert len(list(tmp_path.glob("*.made"))) == len(alone.manifest["shards"])


def test_many_at_once_give_one_dataset_even_on_a_file_system_without_locks(source, tmp_path, monkeypatch):
    def no_locks(*arguments):
        time.sleep(0.001)
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with ThreadPoolExecutor(6) as pool:
        datasets = list(pool.map(lambda _: prepared(source, tmp_path / "out", workers=1), range(6)))
    assert all(documents(dataset) == TEXTS for dataset in datasets)
    assert content(tmp_path / "out") == content(prepared(source, workers=1).folder)


def test_a_full_disk_leaves_nothing_that_looks_complete(tmp_path):
    # Past this limit the kernel fails a write, as it does on a full disk.
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))\n"
    source, out = write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "out"
    command = [sys.executable, "-c", limit + MAIN, "prepare", source, "--out", out]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1
    assert "Cannot write" in done.stderr
    assert "Traceback" not in done.stderr
    assert not any(content(out).values())
    assert documents(prepared(source, out)) == TEXTS


def test_nothing_is_overwritten(source, tmp_path, made):
    out = prepared(source, workers=1).folder
    before, _ = content(out), made.clear()
    prepared(source, out)
    with pytest.raises(InputError, match="already holds a dataset"):
        prepared(write_jsonl(tmp_path / "b.jsonl", ["other"]), out)
    for occupied in (tmp_path, source):
        with pytest.raises(InputError, match="neither an empty folder"):
            prepared(source, occupied)
    assert (content(out), made) == (before, [])
