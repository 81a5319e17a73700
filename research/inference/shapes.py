"""Sizes that many requests share, so that few shapes are compiled."""

from collections.abc import Sequence

import numpy as np


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def bucket(number: int, least: int = 16) -> int:
    """The next power of two."""
    return max(least, 1 << max(number - 1, 0).bit_length())


def padded(rows: Sequence[Sequence[int]], length: int, *, left: bool = False, fill: int = 0) -> np.ndarray:
    """int32 [row, length]."""
    array = np.full((len(rows), length), fill, np.int32)
    for into, row in zip(array, rows, strict=True):
        start = length - len(row) if left else 0
        into[start : start + len(row)] = row
    return array
