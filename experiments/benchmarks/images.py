"""The feed of images beside a Pillow loader, and its memory when the dataset grows."""

import io
import json
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from treadle.data.config import DataConfig, ImagesConfig
from treadle.data.corpus import open_corpus
from treadle.data.images.layout import ImageLayout
from treadle.experiments.benchmarks.harness import (
    on_first_device,
    peak_host_bytes,
    python,
    run_process,
    take_turns,
    timed,
)

BATCH_SIZE, SOURCE = 32, (500, 375)
LAYOUT = ImageLayout(size=224, tokens=16, placeholder=257)
SETTINGS = {"whole": ImagesConfig(), "cropped": ImagesConfig(crop=0.08, flip=0.5)}


def bench(count: int) -> dict[str, Any]:
    """A loader's turn is `count` images, and memory is taken over an epoch of each dataset."""
    photos, batches = _photographs(), -(-count // BATCH_SIZE)
    with tempfile.TemporaryDirectory() as scratch:
        tars = [_write_tar(Path(scratch, f"{n}.tar"), photos, n) for n in (count, 10 * count)]
        peaks = [_in_a_process(tar, "memory", batches * n) for tar, n in zip(tars, (1, 10), strict=True)]
        rates = _in_a_process(tars[0], "rates", batches)
    return {
        "images_per_cpu_second": rates,
        "dali_against_pillow": {name: rate["dali"] / rate["pillow"] for name, rate in rates.items()},
        "peak_mb": dict(zip((count, 10 * count), peaks, strict=True)),
    }


def _photographs() -> list[bytes]:
    """JPEGs of parts of the photograph that comes with matplotlib."""
    from matplotlib.cbook import get_sample_data

    photo, photos = Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False))), []
    for top in range(0, 192, 6):
        photo.crop((0, top, SOURCE[0], top + SOURCE[1])).save(file := io.BytesIO(), "JPEG", quality=90)
        photos.append(file.getvalue())
    return photos


def _write_tar(path: Path, photos: list[bytes], count: int) -> Path:
    with tarfile.open(path, "w") as tar:
        for number in range(count):
            for suffix, content in (("jpg", photos[number % len(photos)]), ("txt", b"a portrait")):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return path


def _in_a_process(tar: Path, part: str, batches: int) -> Any:
    _, output = run_process(python("-m", __name__, tar, part, batches), {"TREADLE_CACHE": str(tar.parent)})
    return json.loads(output)


def _open(tar: str, setting: ImagesConfig) -> tuple[Any, Any]:
    """The batches, and their feed to one device."""
    from treadle.data.feed import open_feed

    config = DataConfig(tar, holdout=0, images=setting)
    train = open_corpus(config, seq_len=32, batch_size=BATCH_SIZE, seed=0, images=LAYOUT).readable
    return train, open_feed("dali", train, on_first_device())


def _memory(tar: str, batches: int) -> float:
    """The peak in MB of preparing the tar and feeding from it."""
    with _open(tar, SETTINGS["whole"])[1] as feed:
        for _ in range(batches):
            next(feed)
    return peak_host_bytes() / 1e6


def _pillow_loader(train: Any) -> Iterator[Any]:
    """It makes the same crops of images that it already holds in memory, and no tokens."""
    import jax

    views, size = train.stages[-1].views(train.read(0, range(BATCH_SIZE))), (LAYOUT.size, LAYOUT.size)
    mean, std = np.array([LAYOUT.mean, LAYOUT.std], np.float32)
    while True:
        images = []
        for encoded, (top, left), (bottom, right) in views:
            image = Image.open(io.BytesIO(encoded)).convert("RGB")
            box = np.array([min(left, right), top, max(left, right), bottom]) * (image.size * 2)
            image = image.resize(size, Image.Resampling.BILINEAR, tuple(box))
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if left > right else image
            images.append((np.asarray(image, np.float32) / 255 - mean) / std)
        yield jax.device_put(np.stack(images))


def _rates(tar: str, batches: int) -> dict[str, dict[str, float]]:
    """Images for each second of the host's CPU, in all threads. The loaders take turns."""
    import jax

    def drain(loader: Iterator[Any]) -> None:
        for _ in range(batches):
            jax.block_until_ready(next(loader))
        _wait_until_idle()  # A feed refills behind us, and that is its own cost.

    rates = {}
    for name, setting in SETTINGS.items():
        train, feed = _open(tar, setting)
        loaders = {"dali": feed, "pillow": _pillow_loader(train)}
        with feed:
            times = take_turns({kind: timed(partial(drain, own), "cpu") for kind, own in loaders.items()}, 3)
        rates[name] = {kind: batches * BATCH_SIZE / own.median for kind, own in times.items()}
    return rates


def _wait_until_idle() -> None:
    used = -1.0
    while time.process_time() - used > 0.01:
        used = time.process_time()
        time.sleep(0.5)


if __name__ == "__main__":
    from treadle.parallel.cluster.start import start

    start()
    print(json.dumps({"memory": _memory, "rates": _rates}[sys.argv[2]](sys.argv[1], int(sys.argv[3]))))
