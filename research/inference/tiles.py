"""An image as SmolVLM's processor shows it: in tiles, row by row, and then whole."""

import math

import numpy as np
from PIL import Image

from treadle.data.images.layout import ImageLayout
from treadle.data.tokenizer import Tokenizer
from treadle.research.huggingface.vision import EDGE


def tiles_of(
    image: Image.Image, edge: int, layout: ImageLayout, tokenizer: Tokenizer
) -> tuple[np.ndarray, list[int]]:
    """Normalized views, float32[views, size, size, 3], and the ids that stand for them all in a prompt.

    The longer side is scaled to `edge`, and then both to whole tiles. Each resizing rounds the pixels, so
    one in place of the two would give others than the processor's.
    """
    size, resample = layout.size, Image.Resampling[layout.resample.upper()]
    width, height = _scaled(image.size, edge)
    even = (width, height + height % 2) if image.width >= image.height else (width + width % 2, height)
    image = image.resize((max(1, even[0]), max(1, even[1])), resample)
    columns, rows = (math.ceil(side / size) for side in _scaled(image.size, math.ceil(edge / size) * size))
    columns, rows = max(1, columns), max(1, rows)
    image = image.resize((columns * size, rows * size), resample)

    views, ids, text = [], [], ""
    for row, column in np.ndindex(rows, columns) if rows * columns > 1 else ():
        views.append(image.crop((column * size, row * size, (column + 1) * size, (row + 1) * size)))
        marker = f"{text}{EDGE}<row_{row + 1}_col_{column + 1}>"
        ids += tokenizer.encode(marker, special=True) + [layout.placeholder] * layout.tokens
        text = "\n" * (column + 1 == columns)
    ids += tokenizer.encode("\n\n") if views else []
    views.append(image.resize((size, size), resample))
    mean, std = np.array([layout.mean, layout.std], np.float32)
    return (np.array(views, np.float32) / 255 - mean) / std, ids + layout.ids(tokenizer)


def _scaled(sides: tuple[int, int], longer: int) -> tuple[int, int]:
    """A width and a height in the same ratio, rounded down."""
    ratio = sides[0] / sides[1]
    return (longer, int(longer / ratio)) if ratio >= 1 else (int(longer * ratio), longer)
