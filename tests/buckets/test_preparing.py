"""Raw files and `prepare --out` in buckets give what local ones give."""

import gzip
import io
import json
import lzma
import os
import signal
import subprocess
import sys
import tarfile
import threading

import hub
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from proxy import PASSING
from seaweed import READER, endpoint, upload
from texts import byte_level_tokenizer, documents, prepared, prose, write_jsonl

from treadle.data.paths import find
from treadle.data.prepare import build
from treadle.data.prepare.curation import Curation
from treadle.data.read.sources import find_sources
from treadle.data.store.dataset import verify
from treadle.data.tokenizer import load_tokenizer
from treadle.data.vocabulary import train_tokenizer
from treadle.errors import Conflict, InputError
from treadle.storage import locate

pytestmark = pytest.mark.slow
TEXTS = [prose(60, seed) for seed in range(100)]


@pytest.fixture
def raw(tmp_path):
    """A file for each reader, and some that are left out."""
    (folder := tmp_path / "raw" / "deep er").mkdir(parents=True)
    lines, table = write_jsonl(folder / "a.jsonl", TEXTS).read_bytes(), pyarrow.table({"text": TEXTS})
    (folder.parent / "b.jsonl.gz").write_bytes(gzip.compress(lines))
    (folder.parent / "c.json.xz").write_bytes(lzma.compress(json.dumps(TEXTS[:9]).encode()))
    (folder.parent / "d.csv").write_text("n,text\r\n1,one row\r\n", "utf-16")
    (folder.parent / "e.txt").write_text(prose(9000), "utf-8-sig")
    pyarrow.parquet.write_table(table, folder / "f.pq", row_group_size=20, compression="none")
    pyarrow.feather.write_feather(table, folder / "g.arrow")
    (folder.parent / "tars").mkdir()
    with tarfile.open(folder.parent / "tars" / "h.tar", "w") as archive:
        header = tarfile.TarInfo("0.txt")
        header.size = 4
        archive.addfile(header, io.BytesIO(b"text"))
    for name in ("README.md", ".hidden.jsonl", "deep er/.also.jsonl"):
        (folder.parent / name).write_text("not data")
    return folder.parent


def without_places(manifest, root):
    return json.dumps(manifest | {"fingerprint": None}).replace(str(root), "")


def test_every_reader_gives_the_local_dataset_through_faults(raw, bucket, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SMALLEST_SHARD", 2**14)
    source, out = upload(raw, f"{bucket}/raw"), locate(f"{bucket}/out")
    tokenizer = upload(byte_level_tokenizer(tmp_path / "bpe"), f"{bucket}/bpe")
    local = prepared(raw, tokenizer=tokenizer, workers=1)
    proxy.rule = lambda request: None if (n := len(proxy.requests)) % 23 else PASSING[n % len(PASSING)]
    remote = prepared(source, out, tokenizer, workers=2)
    assert len({each["format"] for each in local.manifest["sources"]}) == 7
    assert len(local.manifest["shards"]) > 4
    assert without_places(remote.manifest, source) == without_places(local.manifest, raw)
    verify(remote)
    assert documents(remote) == documents(local)
    assert {str(url.relative_to(out)) for url in out.files()} == {
        str(path.relative_to(local.folder)) for path in local.folder.rglob("*") if path.is_file()
    }


def test_globs_match_as_on_a_disk_for_one_listing(raw, bucket, proxy):
    source = upload(raw, f"{bucket}/raw")
    for pattern in ["", "*", "**", "**/*.jsonl", "*/?.*", "[b-d].*", ".h*", "deep er/a.jsonl", "t*/"]:
        proxy.requests.clear()
        local, remote = (find_sources([f"{root}/{pattern}"]) for root in (raw, source))
        assert [(str(f.path.relative_to(raw)), f.size, f.named, f.left_out) for f in local.files] == [
            (str(f.path.relative_to(source)), f.size, f.named, f.left_out) for f in remote.files
        ], pattern
        assert len(proxy.requests) <= 2
    with pytest.raises(InputError, match=r"no file or folder at 's3://.*\.zip'. Check the path"):
        find_sources([f"{source}/*.zip"])


def test_copies_and_an_evaluation_set_are_dropped_as_locally(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SMALLEST_SHARD", 2**14)
    (folder := tmp_path / "raw").mkdir()
    write_jsonl(folder / "train.jsonl", TEXTS * 2)
    write_jsonl(folder / "quiz.jsonl", TEXTS[:3])
    made = [
        prepared(root / "train.jsonl", curation=Curation(None, find_sources([root / "quiz.jsonl"]), 13, True))
        for root in (folder, upload(folder, f"{bucket}/raw"))
    ]
    assert documents(made[1]) == documents(made[0]) == TEXTS[3:]
    assert made[1].tokens.remote


def test_a_source_that_changes_is_noticed_and_prepared_anew(bucket, tmp_path):
    (source := locate(bucket) / "a.txt").write_bytes(b"first")
    found = find_sources([source])
    source.write_bytes(b"other")
    with pytest.raises(Conflict, match=r"a\.txt has changed"):
        build.prepare(found, tmp_path / "out", load_tokenizer("byte"))
    assert documents(prepared(source, tmp_path / "out")) == ["other"]
    source.write_bytes(b"third")
    with pytest.raises(InputError, match="already holds a dataset"):
        prepared(source, tmp_path / "out")


def test_a_change_is_not_skipped_as_damage(bucket, tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"text": TEXTS * 9}), tmp_path / "a.pq", 100, compression="none"
    )
    source = upload(tmp_path, bucket) / "a.pq"
    found = find_sources([source])
    found.files[0].path.open().read(1)  # Its start is now cached, so the change meets Parquet's own reads.
    source.write_bytes(b"other")
    with pytest.raises(Conflict, match=r"a\.pq has changed"):
        build.prepare(found, tmp_path / "out", load_tokenizer("byte"), skip_bad=True)


def test_a_place_that_cannot_be_shared_or_written_is_refused(bucket, proxy, tmp_path):
    source, out = write_jsonl(tmp_path / "a.jsonl", TEXTS[:2]), locate(bucket)
    (out / "used" / "mine.txt").touch()
    with pytest.raises(InputError, match="neither an empty folder"):
        prepared(source, out / "used")
    with endpoint(proxy.url, **READER), pytest.raises(InputError, match="access is denied"):
        prepared(source, out / "a")
    proxy.ignore_conditions = True
    with pytest.raises(InputError, match="ignores conditional writes"):
        prepared(source, out / "b")
    with pytest.raises(InputError, match="is unfinished"):
        find(out / "b")


def test_a_tokenizer_is_trained_from_a_bucket_into_one(bucket, tmp_path):
    source, url = write_jsonl(tmp_path / "a.jsonl", TEXTS), upload(tmp_path, bucket)
    train_tokenizer(find_sources([source]), tmp_path / "bpe", 280)
    train_tokenizer(find_sources([url / "a.jsonl"]), url / "bpe", 280)
    assert load_tokenizer(f"{url}/bpe").identity == load_tokenizer(tmp_path / "bpe").identity


def test_hosts_share_the_shards_and_take_over_from_one_that_stalls(bucket, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SMALLEST_SHARD", 2**13)
    local = prepared(write_jsonl(tmp_path / "a.jsonl", TEXTS), workers=1)
    (source := locate(bucket) / "a.jsonl").upload(tmp_path / "a.jsonl")
    code = "import treadle.cli, treadle.data.prepare.build as b; b.SMALLEST_SHARD = 2**13; treadle.cli.main()"
    command = [sys.executable, "-c", code, "prepare", str(source), "--out", f"{bucket}/out", "--workers", "1"]
    stalled = threading.Event()

    def stall(request):
        if request.path.endswith("00001.tokens") and not stalled.is_set():
            other.send_signal(signal.SIGSTOP)
            stalled.set()

    proxy.rule = stall
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TREADLE_LEASE_SECONDS": "2"}) as other:
        try:
            while not stalled.wait(0.1):
                assert other.poll() is None
            remote = prepared(source, locate(bucket) / "out", workers=1)
            other.send_signal(signal.SIGCONT)
            assert other.wait(200) == 0
        finally:
            other.kill()
    verify(remote)
    assert remote.identity == local.identity
    written = [
        each.path[-12:-7] for each in proxy.requests if each.method == "PUT" and ".tokens" in each.path
    ]
    assert sorted(written) == sorted([shard["name"] for shard in local.manifest["shards"]] + ["00001"])
    assert not (locate(bucket) / "out" / "unfinished").files()


def test_the_hub_is_a_source(raw, tmp_path, cli):
    files = {f"data/{p.relative_to(raw)}": p.read_bytes() for p in raw.rglob("*") if p.is_file()}
    with hub.serving({"made-up/set": files}) as address:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": address, "HF_TOKEN": "hf_made_up", "HF_HOME": str(tmp_path / "home")}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        root, out = "hf://datasets/made-up/set@main/data", tmp_path / "out"
        cli("prepare", f"{root}/e.txt", f"{root}/*.gz", f"{root}/deep er", "--out", out, env=env)
        absent = cli("inspect", "hf://datasets/made-up/absent", env=env, status=2)
        assert "is not a dataset" in cli("inspect", f"{root}/*.gz", env=env, status=2).stderr
    sources = find_sources([raw / "e.txt", raw / "*.gz", raw / "deep er"])
    build.prepare(sources, tmp_path / "local", load_tokenizer("byte"))
    assert find(out).identity == find(tmp_path / "local").identity
    assert "no such repository" in absent.stderr
