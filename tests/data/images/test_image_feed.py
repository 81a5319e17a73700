import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from captioned import LAYOUT, captions_tar, corpus_of, drawn, encoded, levels_from, write_lines, write_tar
from hypothesis import given
from hypothesis import strategies as st
from jobs import results, run_ranks
from PIL import ImageOps

from treadle.data import feed as feeds
from treadle.data.config import ImagesConfig, MixtureEntry
from treadle.data.feed import open_feed
from treadle.data.images.rows import Decode
from treadle.errors import InputError, TreadleError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DALI has wheels for Linux only")
AUGMENTED = ImagesConfig(crop=0.3, flip=0.5)


@pytest.fixture(scope="module")
def tar(tmp_path_factory):
    return captions_tar(tmp_path_factory.mktemp("images") / "a.tar", 22)


@pytest.fixture(scope="module")
def mixture(tar):
    (text := tar.with_name("a.txt")).write_text("Only words here. " * 40)
    sources = {"pictures": MixtureEntry(str(tar), 3), "words": MixtureEntry(str(text))}
    return corpus_of(sources, replace(LAYOUT, per_row=2), batch_size=8, images=AUGMENTED, holdout=0.25)


def on_mesh(data, tensor=1):
    devices = np.array(jax.devices()[: data * tensor][::-1]).reshape(data, tensor)
    return jax.NamedSharding(jax.sharding.Mesh(devices, ("data", "tensor")), jax.P("data"))


def numbers_in(batch, row):
    text = bytes(batch["targets"][row][batch["weights"][row] > 0].clip(max=255).tolist())
    return [int(caption.split()[1]) for caption in text.split(b"\xff")[:-1]]


def assert_same(batch, expected):
    assert batch.keys() == expected.keys()
    for name, array in batch.items():
        for shard in array.addressable_shards:
            assert np.array_equal(shard.data, expected[name][shard.index])


@pytest.mark.parametrize(
    ("kind", "mesh", "start"),
    [("dali", (1,), 0), pytest.param("dali", (4, 2), 5, marks=pytest.mark.slow), ("numpy", (2, 2), 3)],
    ids=str,
)
def test_augmented_batches_are_the_same_on_any_mesh_and_from_any_step(mixture, kind, mesh, start):
    with open_feed(kind, mixture.train, on_mesh(*mesh), start) as feed:
        held = list(itertools.islice(feed, 10))
    for index, batch in enumerate(held, start):
        assert_same(batch, mixture.train.host_batch(index))


def test_rows_of_text_have_no_image_and_validation_is_not_augmented(mixture):
    batch = mixture.train.host_batch(0)
    filled = batch["images"].any(axis=(2, 3, 4))
    assert filled.sum(axis=0).tolist() == [6, 0]
    assert ((batch["inputs"] == 257).sum(axis=1) == 3 * filled[:, 0]).all()
    assert batch["weights"][~filled[:, 0]].all() and "images" not in mixture.validation["words"].arrays
    [held] = jax.device_get(list(open_feed("dali", mixture.validation["pictures"], on_mesh(2))))
    assert max(levels_from(held["images"][row, 0], drawn(*numbers_in(held, row))) for row in range(6)) < 1
    assert not held["images"][6:].any()


def test_a_crop_and_a_flip_are_pillows_of_the_same_box(tar):
    train = corpus_of(tar, batch_size=22, images=AUGMENTED).train
    batch, mirrored = train.host_batch(0), 0
    for row, (_, (top, left), (bottom, right)) in enumerate(train.stages[-1].views(train.read(0, range(22)))):
        image = drawn(*numbers_in(batch, row))
        if left > right:
            image, left, right, mirrored = ImageOps.mirror(image), 1 - left, 1 - right, mirrored + 1
        assert (
            levels_from(batch["images"][row, 0], image, box=(40 * left, 28 * top, 40 * right, 28 * bottom))
            < 1
        )
    assert 5 < mirrored < 17


@given(st.floats(0.01, 1), st.integers(0, 2**31), st.integers(0, 2**38))
def test_a_box_lies_inside_the_image_and_has_the_area_that_was_asked_for(crop, seed, first):
    boxes = Decode(LAYOUT, ImagesConfig(crop=crop))._boxes(seed, first + np.arange(200))
    areas = (boxes[:, 1] - boxes[:, 0]).prod(axis=1)
    assert boxes.min() > -1e-9 and boxes.max() < 1 + 1e-9 and areas.min() > crop - 1e-9
    assert areas.mean() == pytest.approx((1 + crop) / 2, abs=0.1)


def test_augmentation_follows_the_seed_and_the_place_and_not_the_batch_size(tmp_path):
    same = write_tar(tmp_path / "a.tar", {"a.png": encoded(drawn(0)), "a.txt": "a"})

    def images(steps, **options):
        train = corpus_of(same, images=AUGMENTED, **options).train
        return np.concatenate([train.host_batch(index)["images"] for index in range(steps)])

    plain, branched = images(4, batch_size=2), images(4, batch_size=2, seed={0: 0, 2: 1})
    assert np.array_equal(plain, images(2, batch_size={0: 2, 1: 6}))
    assert len(np.unique(np.concatenate([plain, branched[4:]]), axis=0)) == 12
    assert np.array_equal(plain[:4], branched[:4])


@pytest.mark.parametrize(("per_row", "seq_len", "rows"), [(2, 64, 11), (4, 50, 8)])
def test_a_packed_row_holds_what_both_its_tokens_and_its_slots_allow(tar, per_row, seq_len, rows):
    train = corpus_of(tar, replace(LAYOUT, per_row=per_row), seq_len, rows, pack=True).train
    batch, seen = train.host_batch(0), []
    for row in range(rows):
        seen += (numbers := numbers_in(batch, row))
        assert (batch["inputs"][row] == 257).sum() == 3 * len(numbers)
        assert max(levels_from(batch["images"][row, at], drawn(n)) for at, n in enumerate(numbers)) < 1
    assert sorted(seen) == list(range(22))


def test_a_record_that_does_not_fit_is_told_of_and_no_image_is_cut(tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(encoded(drawn(0)))
    texts = ["fits", "is much too long", "too late for <image> it"]
    records = [{"image": "a.png", "text": text} for text in texts] + [{"image": ["a.png"] * 2, "text": "two"}]
    path = write_lines(tmp_path / "a.jsonl", records)
    with pytest.raises(InputError, match=r"3 of 4 records .*seq_len=21 .*per_row=2.*data\.max_lost=0\.75"):
        corpus_of(path, seq_len=15)
    train = corpus_of(path, seq_len=15, max_lost=0.75).train
    assert train.sources[""].count == 2 and ((train.host_batch(0)["inputs"] == 257).sum(axis=1) == 3).all()
    told = " ".join(capsys.readouterr().err.split())
    assert "1 are cut short at the end, and 2 are left out" in told and "need model.vision.per_row=2" in told
    with pytest.raises(InputError, match="seq_len=21 would fit them all"):
        corpus_of(path, seq_len=4)


@pytest.mark.slow
def test_a_placeholder_past_16_bits_arrives_whole(tar, mixture):
    sources = {"pictures": MixtureEntry(str(tar)), "words": MixtureEntry(str(tar.with_name("a.txt")))}
    corpus = corpus_of(sources, replace(LAYOUT, placeholder=2**16), holdout=0.1)
    for batches in (corpus.train, corpus.validation["pictures"]):
        with open_feed("dali", batches, on_mesh(1)) as feed:
            assert np.max(next(feed)["inputs"].tolist()) == 2**16


@pytest.mark.slow
def test_a_failed_read_of_an_image_is_raised_at_its_own_step(tar, monkeypatch):
    train = corpus_of(tar).train

    def read(index, rows, read=train.read):
        if index == 4:
            raise InputError("a bad shard")
        return read(index, rows)

    monkeypatch.setattr(train, "read", read)
    with open_feed("dali", train, on_mesh(1)) as feed:
        assert len(list(itertools.islice(feed, 4))) == 4
        with pytest.raises(InputError, match="a bad shard"):
            next(feed)


def test_the_check_on_gpus_allows_a_level_and_stops_at_a_wrong_image(mixture):
    fed = [jax.device_put(mixture.train.host_batch(index), on_mesh(2)) for index in range(2)]
    images = np.array(fed[1]["images"])
    fed[1]["images"] = jax.device_put(images + np.float32(1 / 255) / np.float32(LAYOUT.std), on_mesh(2))
    assert len(list(feeds.checked(iter(fed), mixture.train, start=0, hold=2))) == 2
    row = images.any(axis=(1, 2, 3, 4)).argmax()
    images[row] = images[row, :, ::-1]
    fed[1]["images"] = jax.device_put(images, on_mesh(2))
    with pytest.raises(TreadleError, match=r"wrong images .* step 2\. Set data\.feed=numpy"):
        next(feeds.checked(iter(fed), mixture.train, start=0, hold=2))


def test_without_dali_images_are_refused(tar, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    with pytest.raises(InputError, match=r"Images need DALI.*pip install nvidia-dali"):
        corpus_of(tar)


ON_EVERY_DEVICE = f"""
import itertools, sys, jax, numpy as np
sys.path.append({str(Path(__file__).parents[2] / "support")!r})
from captioned import LAYOUT, corpus_of
from treadle.data.config import ImagesConfig
from treadle.data.feed import open_feed
devices = np.array(jax.devices())
train = corpus_of(TAR, batch_size=4 * len(devices), images=ImagesConfig(crop=0.5, flip=0.5)).train
sharding = jax.NamedSharding(jax.sharding.Mesh(np.roll(devices, 1), "rows"), jax.P("rows"))
worst = 0
with open_feed("dali", train, sharding, 7) as feed:
    for index, batch in enumerate(list(itertools.islice(feed, 40)), 7):
        expected = train.host_batch(index)["images"]
        for shard in batch["images"].addressable_shards:
            levels = np.abs(np.asarray(shard.data) - expected[shard.index]) * LAYOUT.std * 255
            worst = max(worst, levels.mean(axis=(2, 3, 4)).max())
print("RESULT", float(worst))
"""


@pytest.mark.slow
def test_two_processes_prepare_one_cache_and_each_decodes_its_own_rows(tar, tmp_path):
    code = f"start(ClusterConfig())\nTAR = {str(tar)!r}\n{ON_EVERY_DEVICE}"
    env = {"JAX_NUM_CPU_DEVICES": "2", "TREADLE_CACHE": str(tmp_path)}
    assert results(run_ranks(code, env=env)) == ["0.0", "0.0"]


@pytest.mark.gpu
def test_the_gpus_decode_images_within_two_levels_of_the_cpu(tmp_path, gpu_environment, gpu_platform):
    from PIL import Image

    pytest.importorskip("nvidia.dali", reason="DALI is not installed")
    (turned := Image.Exif())[0x0112] = 6
    forms = [("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")] + [("PNG", "P", {}), ("WEBP", "RGB", {})]
    forms += [("JPEG", "RGB", {"exif": turned}), ("JPEG", "RGB", {"progressive": True})]
    members = {}
    for n, (kind, mode, options) in enumerate(forms):
        image = encoded(drawn(n, (641, 479)).convert(mode), kind, **options)
        members |= {f"{n}.{kind}": image, f"{n}.txt": "a picture"}
    tar = write_tar(tmp_path / "a.tar", members)
    code = f"TAR = {str(tar)!r}\n{ON_EVERY_DEVICE}\nprint(jax.default_backend())"
    done = subprocess.run(
        [sys.executable, "-c", code], env=gpu_environment, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr
    _, worst, platform = done.stdout.split()
    assert float(worst) <= 2 and platform == gpu_platform
