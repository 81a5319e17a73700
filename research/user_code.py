"""The user's own Python files and classes. Nothing is imported unless the user names it."""

import dataclasses
import sys

from treadle.errors import InputError
from treadle.imports import import_file, named_files

__all__ = ["find_class", "import_file", "was_imported"]


def was_imported() -> bool:
    """Whether any file of the user's has run in this process."""
    return bool(named_files)


def find_class(name: str, key: str) -> type:
    """The config class that a stored config calls "module:Class", among the modules already imported."""
    module, _, attribute = name.rpartition(":")
    for place in (sys.modules.get(module), *named_files.values(), sys.modules.get("__main__")):
        found = vars(place).get(attribute) if place else None
        if (
            isinstance(found, type)
            and dataclasses.is_dataclass(found)
            and any(hasattr(found, each) for each in ("build", "factor"))
        ):
            return found
    raise InputError(
        f"{key} is the class {name}, and Treadle imports no code that you did not name. "
        "Import it first, or pass --code FILE.py."
    )
