"""Imports the files that a user names, and moves slow imports to where Python would only wait."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from treadle.errors import InputError

T = TypeVar("T")

_expected: list[str] = []
named_files: dict[Path, ModuleType] = {}


def import_file(path: str | Path) -> ModuleType:
    """Runs a file that the user named, once. It can import its neighbours, as a script can."""
    path = Path(path).expanduser().absolute()
    if path not in named_files:
        name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(named_files)}"
        spec = importlib.util.spec_from_file_location(name, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise InputError(f"There is no Python file at {path}. Check the path.")
        sys.path.append(str(path.parent))
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        named_files[path] = module
    return named_files[path]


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
