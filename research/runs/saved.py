"""Finds a run's checkpoints, on a disk or in a bucket. It needs no JAX."""

from pathlib import Path

from treadle.files import Location, locate
from treadle.research.runs.shelf import Shelf


def shelf_of(run: "str | Location") -> Shelf:
    if isinstance(place := locate(run), Path):
        return Shelf(place.absolute())
    from treadle.research.runs.commits import BucketShelf

    return BucketShelf(place)


def saved_steps(run: "str | Location") -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    return shelf_of(run).steps()
