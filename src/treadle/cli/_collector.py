"""Keeps Python's garbage collector from searching the libraries' objects, which costs a run a second."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.research import user_code


@contextmanager
def lasting() -> Iterator[None]:
    """For imports: what exists when this ends is taken to live as long as the process."""
    atexit.register(_before_the_last_collection)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _before_the_last_collection() -> None:
    if user_code.was_imported():
        gc.unfreeze()  # That collection is what flushes a file which the user's code left open.
    else:
        gc.freeze()
