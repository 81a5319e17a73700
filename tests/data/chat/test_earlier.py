"""Chats that the first release prepared. Its masks are stood in for by turning a bit of today's."""

import hashlib
import json
import re
from pathlib import Path

import pytest
from chats import reply, user
from texts import write_jsonl

from treadle.data.cache import earlier_tokens
from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))


def identity(path):
    return open_corpus(DataConfig(str(path)), seq_len=32, batch_size=1, seed=0).identity


def as_first_release(tmp_path):
    """Rewrites the cache's only entry, and returns its folder."""
    [file] = tmp_path.glob("cache/datasets/*/manifest.json")
    manifest = json.loads(file.read_text())
    del manifest["masks"], manifest["checksums"]
    if manifest["masked"]:
        mask = file.parent / "shards" / "00000.mask"
        mask.write_bytes(b"\0\1" + mask.read_bytes()[2:])
        manifest["shards"][0]["sha256"]["mask"] = hashlib.sha256(mask.read_bytes()).hexdigest()
    file.write_text(json.dumps(manifest))
    return file.parent.rename(file.parent.with_name("first"))  # It had another key.


def test_a_new_run_gets_new_masks_and_an_old_one_is_told_how_to_go_on(tmp_path, capsys):
    chats = write_jsonl(
        tmp_path / "a.jsonl", [{"messages": [user("Tree?"), reply(f"Elm {i}")]} for i in range(9)]
    )
    new = identity(chats)
    entry = as_first_release(tmp_path)
    old = identity(entry)
    assert "An earlier Treadle prepared" in capsys.readouterr().err
    assert identity(chats) == new != old
    assert "earlier" not in capsys.readouterr().err
    assert Path(re.search(r"give data.train=(\S+)\.$", earlier_tokens(old, new))[1]) == entry
    (entry / "manifest.json").unlink()
    assert earlier_tokens(old, new) == ""
    changed = identity(write_jsonl(chats, [{"messages": [user("a"), reply("b")]}] * 2))
    assert earlier_tokens(new, changed).startswith("The cache still holds")


def test_plain_text_keeps_its_identity(tmp_path):
    before = identity(text := write_jsonl(tmp_path / "a.jsonl", ["Some text. " * 9] * 9))
    entry = as_first_release(tmp_path)
    assert identity(text) == identity(entry) == before
