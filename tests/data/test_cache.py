import gc
import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from captioned import corpus_of, drawn, encoded, write_lines
from texts import prose, write_jsonl
from typer.testing import CliRunner

from treadle.cli import application
from treadle.data import cache
from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.errors import InputError


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))


def command(*arguments):
    done = CliRunner().invoke(application(), ["cache", *arguments], catch_exceptions=False)
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


def batches(path):
    if not path.exists():
        write_jsonl(path, [prose(99)])
    return open_corpus(DataConfig(str(path)), seq_len=8, batch_size=2, seed=0).train


def names():
    gc.collect()
    return {entry["sources"][0].rpartition("/")[2]: entry["name"] for entry in command("--json")["entries"]}


def test_pruning_spares_what_can_still_be_read_and_takes_the_rest(tmp_path):
    assert command("prune", "--json")["removed"] == []
    live, _ = batches(tmp_path / "live.jsonl"), batches(tmp_path / "done.jsonl").count
    entries = names()
    assert f"byte: {tmp_path / 'done.jsonl'}" in command() and command("list").count("in use on") == 1
    assert entries["done.jsonl"] in command("prune", "--dry-run") and names() == entries
    command("prune")
    assert list(names()) == ["live.jsonl"]
    by_path = batches(cache.folder() / entries["live.jsonl"])
    del live
    assert names() and command("prune", "--json")["removed"] == []
    del by_path
    assert names() and len(command("prune", "--json")["removed"]) == 1
    assert [path.name for path in cache.folder().rglob("*") if path.is_file()] == ["turn"]


def test_entries_are_chosen_by_name_or_by_their_last_use(tmp_path):
    for name in ("a.jsonl", "b.jsonl", "c.jsonl"):
        batches(tmp_path / name)
    entries = names()
    for name in ("a.jsonl", "b.jsonl"):
        os.utime(cache.folder() / entries[name], (0, time.time() - 3 * 86400))
    batches(tmp_path / "b.jsonl")
    names()
    command("prune", "--older-than", "2")
    command("prune", entries["c.jsonl"])
    assert list(names()) == ["b.jsonl"]
    with pytest.raises(InputError, match="no entry"):
        command("prune", "..")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (shutil.rmtree, "gone"),
        (lambda raw: write_jsonl(raw / "a.jsonl", [prose(99, 1)]), "changed"),
        (lambda raw: write_jsonl(raw / "b.jsonl", [prose(99, 1)]), "changed"),
        (lambda _: next(cache.folder().glob(f"*/{cache.NOTE}")).unlink(), "does not record"),
    ],
)
@pytest.mark.slow
def test_the_last_copy_of_some_tokens_goes_only_by_force(tmp_path, monkeypatch, change, reason):
    (raw := tmp_path / "raw").mkdir()
    write_jsonl(raw / "a.jsonl", [prose(99)])
    monkeypatch.chdir(tmp_path)
    first = batches(raw.relative_to(tmp_path)).host_batch(0)["inputs"].tolist()
    monkeypatch.chdir(raw.anchor)
    [name] = names().values()
    assert name in command("prune", "--dry-run")
    change(raw)
    [kept] = command("prune", "--json")["last_copies"]
    assert reason in kept["reason"]
    with pytest.raises(InputError, match=r"last copy .*--force"):
        command("prune", name)
    assert batches(cache.folder() / name).host_batch(0)["inputs"].tolist() == first
    assert names() and command("prune", "--force") and not names()


def test_tokens_that_this_release_would_make_otherwise_are_kept(tmp_path, monkeypatch):
    batches(tmp_path / "a.jsonl")
    monkeypatch.setattr("treadle.data.prepare.build._READERS", 0)
    assert names() and not command("prune") and names()


def test_an_entry_whose_files_only_moved_is_no_last_copy(tmp_path):
    batches(tmp_path / "a.jsonl")
    batches((tmp_path / "a.jsonl").rename(tmp_path / "b.jsonl"))
    assert len(names()) == 2 and command("prune") and not names()


def test_the_built_in_text_can_be_prepared_again():
    open_corpus(DataConfig(holdout=0), seq_len=8, batch_size=2, seed=0)
    assert names() and command("prune") and not names()


@pytest.mark.skipif(sys.platform != "linux", reason="DALI has wheels for Linux only")
def test_the_last_copy_of_an_image_is_kept(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(drawn(0)))
    corpus_of(write_lines(tmp_path / "a.jsonl", [{"image": "a.png", "text": "a"}]))
    assert names() and command("prune", "--dry-run")
    (tmp_path / "a.png").unlink()
    assert not command("prune") and names()


def test_a_hold_ends_with_its_process_even_a_killed_one(tmp_path):
    batches(tmp_path / "a.jsonl")
    [name] = names().values()
    code = f"from treadle.data import cache; hold = cache.Hold(cache.folder() / {name!r}); print(); input()"
    with subprocess.Popen(
        [sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        assert not cache.remove(name)
        other.kill()
    assert cache.remove(name)


def test_where_locks_do_not_reach_another_host_its_pulse_keeps_the_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(cache, "PULSE", 0.01)
    with monkeypatch.context() as patch:
        patch.setattr(cache.socket, "gethostname", lambda: "far")
        (entry := cache.folder() / "entry").mkdir(parents=True)
        hold = cache.Hold(entry)
    [file] = cache.folder().glob(".holds/*@far@*")
    os.utime(file, (0, 0))
    deadline = time.monotonic() + 60
    while not file.stat().st_mtime and time.monotonic() < deadline:
        time.sleep(0.01)
    monkeypatch.setattr(cache, "PULSE", 30)
    assert not cache.remove("entry")
    del hold
    file.touch()  # What a host that died leaves behind.
    os.utime(file, (0, time.time() - 301))
    assert cache.remove("entry")
