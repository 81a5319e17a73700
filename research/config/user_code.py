"""The user's own Python files and classes. Nothing is imported unless the user names it."""

import dataclasses
import importlib
import sys
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any

from treadle.errors import InputError, explain, suggest
from treadle.imports import import_file, named_files

_named: set[str] = set()  # Functions that the user, and not a stored config, has named in this process.


class FunctionName(str):
    """`FILE.py:FUNCTION` or `MODULE:FUNCTION`, as a config stores it. It holds the function, if given one."""

    function: Callable[..., Any] | None = None
    key = ""
    """The config's key that holds it."""


def was_imported() -> bool:
    """Whether any file of the user's has run in this process."""
    return bool(named_files)


def find_class(name: str, key: str) -> type:
    """The config class that a stored config calls "module:Class", among the modules already imported."""
    module, _, attribute = name.rpartition(":")
    for place in (sys.modules.get(module), *named_files.values(), sys.modules.get("__main__")):
        cls = vars(place).get(attribute) if place else None
        if (
            isinstance(cls, type)
            and dataclasses.is_dataclass(cls)
            and any(hasattr(cls, method) for method in ("build", "factor"))
        ):
            return cls
    raise InputError(
        f"{key} is the class {name}, and Treadle imports no code that you did not name. "
        "Import it first, or pass --code FILE.py."
    )


def function_name(given: Any, key: str) -> FunctionName:
    """For a config's `key`, from a name or a callable. It imports nothing."""
    if isinstance(given, FunctionName):
        return given
    if callable(given):
        inner = getattr(given, "func", given)  # Of a partial.
        name = FunctionName(f"{inner.__module__}:{getattr(inner, '__name__', type(inner).__name__)}")
        name.function, name.key = given, key
        return name
    if not (isinstance(given, str) and all(given.rpartition(":"))):
        raise InputError(f"{key} cannot hold {given!r}. Name a function, as FILE.py:FUNCTION.")
    name = FunctionName(given)
    name.key = key
    return name


def allow(names: Iterable[Any], keys: Container[str]) -> None:
    """Lets `find_function` import those that are under `keys`, which the user has just set."""
    _named.update(name for name in names if isinstance(name, FunctionName) and name.key in keys)


def find_function(name: FunctionName) -> Callable[..., Any]:
    """One that only a stored config names must be defined in a file of the user's that has already run."""
    if name.function:
        return name.function
    place, _, attribute = name.rpartition(":")
    is_file, key = place.endswith(".py"), name.key
    if name not in _named:
        stem = Path(place).stem if is_file else place
        files = [module for path, module in named_files.items() if stem in (path.stem, "__main__")]
        for module in (*files, *([sys.modules["__main__"]] if stem == "__main__" else [])):
            function = vars(module).get(attribute)
            if callable(function) and (
                stem != "__main__" or getattr(function, "__module__", 0) == module.__name__
            ):
                return function
        raise InputError(
            f"{key} holds {name}, and Treadle imports no code that you did not name. "
            f"Set {key} again{f', or pass --code {place}' if is_file else ''}."
        )
    try:
        names = vars(import_file(place) if is_file else importlib.import_module(place))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"In {key}, {place} does not import: {explain(error)}. Fix it.") from None
    functions = [candidate for candidate, value in names.items() if callable(value)]
    if attribute not in functions:
        raise InputError(f"{place} has no function {attribute}. {suggest(attribute, functions or ['none'])}")
    return names[attribute]
