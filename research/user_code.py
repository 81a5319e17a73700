"""The user's own Python files and classes. Nothing is imported unless the user names it."""

import dataclasses
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from treadle.errors import InputError

_named: dict[Path, ModuleType] = {}


def import_file(path: str | Path) -> ModuleType:
    """Runs a file that the user named, once. It can import its neighbours, as a script can."""
    path = Path(path).expanduser().absolute()
    if path not in _named:
        name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(_named)}"
        spec = importlib.util.spec_from_file_location(name, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise InputError(f"There is no Python file at {path}. Check the path.")
        sys.path.append(str(path.parent))
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        _named[path] = module
    return _named[path]


def was_imported() -> bool:
    """Whether any file of the user's has run in this process."""
    return bool(_named)


def find_class(name: str, key: str) -> type:
    """The config class that a stored config calls "module:Class", among the modules already imported."""
    module, _, attribute = name.rpartition(":")
    for place in (sys.modules.get(module), *_named.values(), sys.modules.get("__main__")):
        found = vars(place).get(attribute) if place else None
        if isinstance(found, type) and dataclasses.is_dataclass(found) and hasattr(found, "build"):
            return found
    raise InputError(
        f"{key} is the class {name}, and Treadle imports no code that you did not name. "
        "Import it first, or pass --code FILE.py."
    )
