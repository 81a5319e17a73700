"""Moves slow imports to where Python would only wait, such as a compilation."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_expected: list[str] = []


def expect(*modules: str) -> None:
    """Names modules that this process will import, the soonest needed first."""
    _expected.extend(name for name in modules if name not in sys.modules and name not in _expected)


def while_importing(work: Callable[[], T]) -> T:
    """The result of `work`, which should release the GIL. Expected modules are imported until it ends.

    It is `work` that goes to another thread, since two threads that import can see each other's modules
    half made.
    """
    if not _expected:
        return work()
    with ThreadPoolExecutor(1, "meanwhile") as pool:
        job = pool.submit(work)
        while _expected and not job.done():
            with contextlib.suppress(Exception):  # Whoever needs the module meets the error, and explains it.
                importlib.import_module(_expected.pop(0))
        return job.result()
