import itertools
import sys
import threading

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jobs import results, run_ranks
from sources import random_batches
from texts import prose

from treadle.data import feed as feeds
from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.data.feed import open_feed
from treadle.data.source import Array
from treadle.errors import InputError, TreadleError

needs_dali = pytest.mark.skipif(sys.platform != "linux", reason="DALI has wheels for Linux only")
KINDS = [pytest.param("dali", marks=needs_dali), "numpy"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("feed") / "a.txt").write_text(prose(1500))
    return path


@pytest.fixture
def corpus(text):
    return open_corpus(DataConfig(str(text)), seq_len=16, batch_size=8, seed=0)


def layout(shape=(2, 1), spec=("rows",), order=1):
    devices = np.array(jax.devices()[: np.prod(shape)][::order]).reshape(shape)
    return NamedSharding(Mesh(devices, ("rows", "columns")), P(*spec))


def assert_is_batch(batch, expected, sharding):
    assert batch.keys() == expected.keys()
    for name, array in batch.items():
        assert (array.sharding, array.dtype) == (sharding, expected[name].dtype)
        for shard in array.addressable_shards:
            assert np.array_equal(shard.data, expected[name][shard.index])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"shape": (1, 1)},
        {"shape": (4, 1), "order": -1},
        {"shape": (2, 2)},
        {"shape": (2, 2), "spec": ("rows", "columns")},
        {"shape": (2, 4), "spec": (("columns", "rows"),)},
    ],
    ids=["one device", "devices out of order", "rows repeated", "columns sharded", "two axes"],
)
def test_each_device_has_exactly_its_slice_even_when_50_batches_are_held(corpus, kind, arguments):
    sharding = layout(**arguments)
    with open_feed(kind, corpus.train, sharding, start=37) as feed:
        held = list(itertools.islice(feed, 50))
    assert (feed.name, len(held)) == (kind, 50)
    for index, batch in enumerate(held, 37):
        assert_is_batch(batch, corpus.train.host_batch(index), sharding)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_with_weights_ends_after_its_last_batch(corpus, kind):
    batches, sharding = corpus.validation[""], layout((2, 2), ("rows", "columns"))
    fed = list(open_feed(kind, batches, sharding))
    assert len(fed) == batches.count > 1
    for index, batch in enumerate(fed):
        assert_is_batch(batch, batches.host_batch(index), sharding)


def declared():
    arrays = {
        "pair": Array((2, 6), np.int32, (None, "length")),
        "whole": Array((6,), np.uint8),
        "score": Array((), np.float32),
    }
    return random_batches(arrays, batch_size=4, count=11, most=99)


@pytest.mark.parametrize("kind", KINDS)
def test_any_declared_arrays_arrive_each_split_by_its_own_axes(kind):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "context"))
    fed = list(open_feed(kind, declared(), NamedSharding(mesh, P("data"))))
    assert len(fed) == 11
    for index, batch in enumerate(fed):
        shapes = {name: x.addressable_shards[0].data.shape for name, x in batch.items()}
        assert shapes == {"pair": (2, 2, 3), "whole": (2, 6), "score": (2,)}
        for name, expected in declared().host_batch(index).items():
            assert_is_batch({name: batch[name]}, {name: expected}, batch[name].sharding)


@pytest.mark.parametrize("kind", KINDS)
def test_a_failed_read_is_raised_at_its_own_step(corpus, kind, monkeypatch):
    def read(index, rows, read=corpus.train.read):
        if index == 11:
            raise InputError("a bad shard")
        return read(index, rows)

    monkeypatch.setattr(corpus.train, "read", read)
    with open_feed(kind, corpus.train, layout()) as feed:
        assert len(list(itertools.islice(feed, 11))) == 11
        with pytest.raises(InputError, match="a bad shard"):
            next(feed)


@pytest.mark.parametrize("kind", KINDS)
def test_a_feed_that_is_closed_or_dropped_leaves_no_thread(corpus, kind):
    before = set(threading.enumerate())
    open_feed(kind, corpus.train, layout()).close()
    next(open_feed(kind, corpus.train, layout()))
    assert set(threading.enumerate()) <= before


def test_without_dali_the_numpy_feed_says_that_it_is_in_use(corpus, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "nvidia.dali.plugin.jax", None)
    with open_feed("auto", corpus.train, layout()) as feed:
        assert feed.name == "numpy"
    assert "NumPy feed is in use, because DALI is not installed" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"set data\.feed=numpy"):
        open_feed("dali", corpus.train, layout())


@needs_dali
def test_the_check_on_gpus_passes_right_batches_and_stops_at_a_wrong_one(corpus):
    with open_feed("auto", corpus.train, layout(), start=3) as feed:
        assert feed.name == "dali"
        fed = list(itertools.islice(feed, 12))
    assert list(map(id, feeds.checked(iter(fed), corpus.train, start=3, hold=8))) == list(map(id, fed))
    fed[5] = fed[7]  # As if its buffer had been used again.
    with pytest.raises(TreadleError, match=r"step 9\. Set data\.feed=numpy"):
        next(feeds.checked(iter(fed), corpus.train, start=3, hold=8))


ON_EVERY_DEVICE = """
import itertools, jax, numpy as np
from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.data.feed import open_feed
devices = np.array(jax.devices())
train = open_corpus(DataConfig(TEXT), seq_len=16, batch_size=2 * len(devices), seed=0).train
sharding = jax.NamedSharding(jax.sharding.Mesh(np.roll(devices, 1), "rows"), jax.P("rows"))
right = 0
for kind in ("dali", "numpy"):
    with open_feed(kind, train, sharding) as feed:
        for index, batch in enumerate(list(itertools.islice(feed, 50))):
            expected, shards = train.host_batch(index)["targets"], batch["targets"].addressable_shards
            right += all(np.array_equal(shard.data, expected[shard.index]) for shard in shards)
print("RESULT", right)
"""


@needs_dali
@pytest.mark.slow
def test_two_processes_prepare_one_cache_and_each_feeds_its_own_devices(text, tmp_path):
    code = f"start(ClusterConfig())\nTEXT = {str(text)!r}\n{ON_EVERY_DEVICE}"
    env = {"JAX_NUM_CPU_DEVICES": "2", "TREADLE_CACHE": str(tmp_path)}
    assert results(run_ranks(code, env=env)) == ["100", "100"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dali", "numpy"])
def test_both_feeds_are_right_on_the_gpus(text, gpu_environment, gpu_platform, kind):
    import subprocess

    if kind == "dali":
        pytest.importorskip("nvidia.dali", reason="DALI is not installed")
    code = ON_EVERY_DEVICE.replace('("dali", "numpy")', repr([kind]))
    command = [sys.executable, "-c", f"TEXT = {str(text)!r}\n{code}\nprint(jax.default_backend())"]
    done = subprocess.run(command, env=gpu_environment, capture_output=True, text=True, timeout=500)
    assert done.stdout.split() == ["RESULT", "50", gpu_platform], done.stderr


@pytest.mark.parametrize("kind", ["numpy", pytest.param("dali", marks=pytest.mark.slow)])
def test_a_ramp_gives_the_rows_of_a_constant_batch_in_other_groups(tmp_path, kind):
    (tmp_path / "text.txt").write_text("".join(map(str, range(300))))
    data, sizes = DataConfig(str(tmp_path / "text.txt")), {0: 8, 2: 24, 5: 16}
    plain, ramp = (open_corpus(data, seq_len=16, batch_size=each, seed=0).train for each in (8, sizes))
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    with open_feed(kind, ramp, jax.NamedSharding(mesh, jax.P("data")), start=1) as feed:
        found = [np.array(next(feed)["inputs"]) for _ in range(6)]
    assert [len(batch) for batch in found] == [8, 24, 24, 24, 16, 16]
    expected = [plain.host_batch(index)["inputs"] for index in range(1, 15)]
    assert np.array_equal(np.concatenate(found), np.concatenate(expected))
    assert ramp.epochs(7) == plain.epochs(15)
