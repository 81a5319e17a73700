"""An image as SmolVLM's processor shows it: in tiles, row by row, and then whole."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from treadle.data.images.layout import ImageLayout
from treadle.data.tokenizer import Tokenizer
from treadle.research.huggingface.vision import EDGE


@dataclass(frozen=True)
class Tiles:
    pixels: np.ndarray
    """float32[views, size, size, 3], normalized. The last is the whole image."""
    ids: list[int]
    """What comes before the whole image's own ids in a prompt."""


def tiles_of(image: Image.Image, edge: int, layout: ImageLayout, tokenizer: Tokenizer) -> Tiles:
    """`edge` is what the longer side is scaled to. Each of the three resizings rounds, as the processor's do."""
    size, resample = layout.size, Image.Resampling[layout.resample.upper()]
    even = _scaled(image.size, edge)
    image = image.resize(tuple(max(1, side + side % 2 * (side != edge)) for side in even), resample)  # type: ignore[arg-type]
    whole_tiles = _scaled(image.size, math.ceil(edge / size) * size)
    columns, rows = (max(1, math.ceil(side / size)) for side in whole_tiles)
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
    return Tiles((np.stack(views, dtype=np.float32) / 255 - mean) / std, ids)


def _scaled(sides: tuple[int, int], longer: int) -> tuple[int, int]:
    """A width and a height in the same ratio, rounded down."""
    ratio = sides[0] / sides[1]
    return (longer, int(longer / ratio)) if ratio >= 1 else (int(longer * ratio), longer)
