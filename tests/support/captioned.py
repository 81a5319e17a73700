"""Pictures with captions, in each form that `prepare` reads, and Pillow's account of their pixels."""

import io
import json
import tarfile

import numpy as np
from PIL import Image

from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.data.images.layout import ImageLayout

LAYOUT = ImageLayout(16, 3, 257, before="[", after="]", mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
RUN = [ord("["), 257, 257, 257, ord("]")]


def drawn(number, size=(40, 28)):
    """Smooth, and unlike itself when it is turned or mirrored."""
    coarse = np.random.default_rng(number).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def captions_tar(path, count):
    pairs = ({f"{n}.png": encoded(drawn(n)), f"{n}.txt": f"picture {n}\n"} for n in range(count))
    return write_tar(path, {name: content for pair in pairs for name, content in pair.items()})


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def corpus_of(path, layout=LAYOUT, seq_len=32, batch_size=4, seed=0, **data):
    config = DataConfig(path if isinstance(path, dict) else str(path), **{"holdout": 0} | data)
    return open_corpus(config, seq_len=seq_len, batch_size=batch_size, seed=seed, images=layout)


def levels_from(pixels, image, layout=LAYOUT, box=None):
    """The mean distance, of 255, from what Pillow makes of `image`."""
    resized = image.resize((layout.size,) * 2, Image.Resampling[layout.resample.upper()], box)
    return np.abs((pixels * layout.std + layout.mean) * 255 - np.asarray(resized)).mean()
