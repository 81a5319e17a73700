"""A dataset in a bucket gives the batches of its local copy, and only what is used is fetched."""

import gc
import itertools
import json
import re
import threading
import types

import jax
import numpy as np
import pytest
from captioned import captions_tar, corpus_of
from hypothesis import given
from hypothesis import strategies as st
from proxy import PASSING
from seaweed import endpoint, upload
from texts import byte_tokens, prepared, prose, train_tokens, write_jsonl

from treadle.data.config import DataConfig, MixtureEntry
from treadle.data.corpus import open_corpus
from treadle.data.describe import describe, describe_step
from treadle.data.feed import open_feed
from treadle.data.images.records import survey
from treadle.data.paths import find
from treadle.data.prepare import build
from treadle.data.read.sources import find_sources
from treadle.data.sampling.batches import ROWS, read_ahead
from treadle.data.source import Read
from treadle.data.store import remote
from treadle.errors import Conflict, InputError
from treadle.experiments.benchmarks.feed import sparse_dataset
from treadle.storage.url import Url

slow = pytest.mark.slow
TEXTS = [prose(60, seed) for seed in range(300)]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    pairs = [{"prompt": prose(n % 9, n), "completion": prose(n % 7)} for n in [*range(130), *range(70)]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "SMALLEST_SHARD", 2**15)
        prepared(write_jsonl(folder / "text.jsonl", TEXTS), folder / "text", workers=1)
        prepared(write_jsonl(folder / "records.jsonl", pairs), folder / "records", workers=1)
    return folder


def sharding(devices=2):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), "data")
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))


def opened(data, seq_len=64, batch_size=4, **options):
    config = DataConfig(data if isinstance(data, dict) else str(data), **options)
    return open_corpus(config, seq_len=seq_len, batch_size=batch_size, seed=0)


def assert_same(streamed, local, kind="numpy", start=0, count=3):
    assert streamed.remote and not local.remote
    with open_feed(kind, streamed, sharding(), start) as feed:
        batches = list(itertools.islice(feed, count))
    assert len(batches) == min(count, local.count or count)
    for index, batch in enumerate(batches, start):
        np.testing.assert_equal(jax.device_get(batch), local.host_batch(index))


@given(
    st.integers(0, 3),
    st.lists(st.tuples(st.integers(0, 5000), st.integers(1, 1500), st.booleans()), max_size=20),
)
def test_the_cache_reads_as_a_file_does_and_keeps_its_bound(kilobytes, reads):
    content, cache, end = np.random.default_rng(0).bytes(4321), remote.BlockCache(), 0
    cache.bound = kilobytes * 3000
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Url, "read_range", lambda _, start, size, version: content[start : start + size])
        for at, size, onward in reads:
            at, before = end if onward else at, cache.requests
            end = at + size
            assert cache.read("s3://b/k", "v", size, at, 100) == content[at:end]
            assert cache.requests <= before + 1
            assert sum(map(len, cache._blocks.values())) <= cache.held <= cache.bound


def test_rows_are_read_ahead_and_at_once_and_only_those_of_the_host():
    together, asked = threading.Barrier(ROWS), []

    def read(index, rows):
        asked.append((index, *rows))
        if index < 5 + ROWS // 4:
            together.wait(60)
        if index == 7:
            raise InputError("the eighth")
        return Read({"tokens": np.array([[index, *rows]])})

    ahead = read_ahead(types.SimpleNamespace(read=read, count=None, remote=True))
    for index in (5, 6):
        assert ahead.read(index, range(4, 8)).arrays["tokens"].tolist() == [
            [index, row] for row in range(4, 8)
        ]
    for index in (7, 8):
        with pytest.raises(InputError, match="the eighth"):
            ahead.read(index, range(4, 8))
    assert {row for _, row in asked} == {4, 5, 6, 7}
    assert len(asked) == len(set(asked)) <= ROWS + 12


@slow
def test_a_mixture_gives_the_local_batches_through_faults(datasets, bucket, proxy, capsys):
    url = upload(datasets, bucket)
    proxy.rule = lambda request: None if (n := len(proxy.requests)) % 11 else PASSING[n % len(PASSING)]
    local, streamed = (
        opened({name: MixtureEntry(str(root / name)) for name in ("text", "records")}, pack=True, max_lost=1)
        for root in (datasets, url)
    )
    assert streamed.identity == local.identity
    leaks = re.findall(r"(\d+ of the \d+) held-out documents of \S+records", capsys.readouterr().err)
    assert leaks == [leaks[0]] * 2
    assert_same(streamed.train, local.train, "auto", start=1000)
    assert_same(streamed.validation["records"], local.validation["records"], count=99)
    assert_same(streamed.validation["text"], local.validation["text"], "auto")
    assert describe_step(streamed, 3) == describe_step(local, 3)
    assert describe(find(url / "text" / "manifest.json"), 2) == describe(find(datasets / "text"), 2)
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("treadle-ahead"):
            thread.join(60)
            assert not thread.is_alive()


@slow
def test_token_files_give_the_local_batches(bucket, tmp_path):
    ids = byte_tokens(TEXTS[:40]).astype("<u2")
    ends = 1 + np.flatnonzero(ids == 256)
    for name in ("nanogpt.bin", "megatron.bin", "datatrove.ds"):
        ids.tofile(tmp_path / name)
    np.save(tmp_path / "numpy.npy", ids.astype(">i8"))
    ends.astype("<u8").tofile(tmp_path / "datatrove.ds.index")
    sizes = np.diff(ends, prepend=0)
    parts = [np.array([1], "<u8"), np.array([8], "u1"), np.array([40, 41], "<u8"), sizes.astype("<i4")]
    parts += [2 * (ends - sizes), np.arange(41)]
    (tmp_path / "megatron.idx").write_bytes(b"MMIDIDX\0\0" + b"".join(part.tobytes() for part in parts))
    url = upload(tmp_path, bucket)
    for name in ("", "megatron", "megatron.idx", "datatrove.ds", "n*"):
        local, streamed = (opened(root / name, pack=True, holdout=0) for root in (tmp_path, url))
        assert streamed.identity == local.identity
        assert_same(streamed.train, local.train)


@slow
def test_images_are_prepared_into_a_bucket_and_streamed(bucket, tmp_path):
    local = corpus_of(captions_tar(tmp_path / "a.tar", 8))
    source = upload(tmp_path, bucket) / "a.tar"
    prepared(source, source.with_name("out"), images=survey(find_sources([source]), None, None))
    assert_same(corpus_of(source.with_name("out")).train, local.train, "auto")


@slow
def test_a_shard_that_is_changed_deleted_or_damaged_is_noticed(datasets, bucket):
    shard = upload(datasets / "text", bucket) / "shards" / "00001.tokens"
    content = shard.read_bytes()

    def train(change):
        shard.write_bytes(content)
        remote.blocks.clear()
        batches = opened(bucket, holdout=0, seq_len=4096).train
        change()
        with open_feed("numpy", batches, sharding()) as feed:
            list(itertools.islice(feed, 10))

    with pytest.raises(Conflict, match=r"00001\.tokens has changed"):
        train(lambda: shard.write_bytes(content[::-1]))
    with pytest.raises(Conflict, match=r"00001\.tokens has been deleted"):
        train(shard.unlink)
    with pytest.raises(InputError, match=r"00001\.tokens: No such object"):
        find(bucket)
    content = bytes(2) + content[2:]
    with pytest.raises(InputError, match=r"00001\.tokens is damaged"):
        train(lambda: None)


@slow
def test_many_shards_open_for_a_few_requests(bucket, proxy, tmp_path):
    """More than a page of the listing. tests/buckets/measure.py opens 10,000."""
    sparse_dataset(tmp_path, shards=520, tokens=100, checked=True)
    with endpoint(proxy.upstream.geturl()):
        upload(tmp_path, bucket)
    proxy.requests.clear()
    assert train_tokens(opened(bucket, holdout=0)) == 52_000
    assert sum("list-type" in request.query for request in proxy.requests) == 2
    assert len(proxy.requests) < 10


@slow
def test_the_benchmark_counts_what_the_proxy_does_and_little_is_wasted(bucket, proxy, tmp_path, cli):
    upload(sparse_dataset(tmp_path, shards=4, tokens=2**21, checked=True), bucket)
    proxy.requests.clear()
    done = cli("bench", "feed", "--data", bucket, "--batches", 100, "--batch-size", 8, "--json")
    report, used = json.loads(done.stdout), 100 * 8 * 8192 * 2
    assert report["fetched_per_used"] <= proxy.bytes / used <= 1.5
    assert report["fetched_per_used"] > 0.8 * proxy.bytes / used
