"""A batch's images side by side, as the model gets them."""

import math
import textwrap
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from treadle.data.images.layout import ImageLayout

MOST = 256
_SIDE, _GAP, _LABEL = 160, 8, 40  # Pixels.


def contact_sheet(
    images: np.ndarray, layout: ImageLayout, captions: Mapping[tuple[int, int], str] = {}
) -> Image.Image:
    """The first `MOST` used slots of a batch's `images`, each over its row's number and its own caption."""
    used = np.argwhere(np.asarray(images).any(axis=(2, 3, 4)))[:MOST]
    columns = max(1, math.ceil(math.sqrt(2 * len(used))) if len(used) > 4 else len(used))
    width, height = _SIDE + _GAP, _SIDE + _LABEL + _GAP
    sheet = Image.new("RGB", (_GAP + columns * width, _GAP + -(-len(used) // columns) * height), "#eee")
    resample = Image.Resampling.NEAREST if layout.size <= _SIDE else Image.Resampling.LANCZOS
    for number, (row, slot) in enumerate(used.tolist()):
        levels = (np.asarray(images[row, slot]) * layout.std + layout.mean) * 255
        cell = Image.new("RGB", (_SIDE, _SIDE + _LABEL), "#eee")  # Which a long label cannot leave.
        cell.paste(
            Image.fromarray(levels.round().clip(0, 255).astype(np.uint8)).resize((_SIDE, _SIDE), resample)
        )
        label = f"{row}: {captions[row, slot][:200]}" if (row, slot) in captions else str(row)
        ImageDraw.Draw(cell).text((0, _SIDE + 2), textwrap.fill(label, 30, max_lines=3), "black", spacing=2)
        sheet.paste(cell, (_GAP + number % columns * width, _GAP + number // columns * height))
    return sheet
