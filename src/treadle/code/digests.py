"""Follows a class or a function of the user's to all that it uses of their own. It imports nothing.

A library's function or class counts by its name alone, so that a newer version is no edit.
"""

import argparse
import collections
import dataclasses
import enum
import functools
import hashlib
import numbers
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from treadle.code.syntax import origin_of, read_file, text_of, uses_of

_LIBRARIES = {"treadle", "jax", "jaxlib", "flax", "optax", "numpy"}  # Even from a checkout.
_STANDARD = sysconfig.get_path("stdlib")
_CONSTRUCTORS = ("__init__", "__post_init__")
_CONTAINERS = (dict, list, set, collections.deque)
_PLAIN = (str, bytes, numbers.Number, type(None), range, slice)


def digests(root: Any) -> dict[str, str]:
    """By name: each function, class and constant that `root` reaches. A config's class leaves out its fields.

    What that code itself changes, such as a cache or a counter, is state. It counts by how it was made.
    """
    first = _Walk(root, set(), set())
    walk = _Walk(root, first.assigned, first.filled) if first.assigned or first.filled else first
    return {name: digest(sorted(forms)) for name, forms in sorted(walk.definitions.items())}


def digest(value: Any) -> str:
    """Of plain values in lists and tuples."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:16]


def edited(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """The names that both have, with other digests. Whatever uses a new name is among them."""
    return [name for name in now if before.get(name, now[name]) != now[name]]


class _Walk:
    def __init__(self, root: Any, assigned: set[str], filled: set[str]):
        self.definitions: dict[str, set[str]] = {}
        self.assigned, self.filled = set[str](), set[str]()
        """The names that the code changes, as in `Uses`. A second walk is given them."""
        self._root, self._assigned, self._filled = root, assigned, filled
        self._seen: dict[int, tuple[Any, Any]] = {}  # It holds each value, so that no id is used again.
        self._files: set[str] = set()
        self._home = str(getattr(getattr(root, "func", root), "__module__", ""))
        form = self._form(root)
        if not (isinstance(form, str) and form in self.definitions):
            self._define(getattr(getattr(root, "func", root), "__name__", type(root).__name__), form)

    def _define(self, name: str, form: Any) -> None:
        self.definitions.setdefault(name, set()).add(digest(form))

    def _is_own(self, module: str | None) -> bool:
        """The root's own package counts even where it is installed."""
        package = (module := module or "").partition(".")[0]
        if package in _LIBRARIES:
            return package == "treadle" and module == self._home  # One of the examples.
        file = getattr(sys.modules.get(module), "__file__", None)
        if package in sys.stdlib_module_names and package != "__main__":
            return _is_own_file(file)  # The user's file may have such a name.
        return package in ("__main__", self._home.partition(".")[0]) or not file or _is_own_file(file)

    def _form(self, value: Any) -> Any:
        """What stands for `value` in the digest of whatever holds it."""
        if isinstance(value, PurePath) or (isinstance(value, str) and value.startswith(os.sep)):
            return _place(value)
        if isinstance(value, _PLAIN) and not isinstance(value, enum.Enum):
            return [type(value).__name__, value if isinstance(value, bytes) else str(value)]
        if id(value) not in self._seen:
            self._seen[id(value)] = value, getattr(value, "__qualname__", "") if _is_definition(value) else ""
            self._seen[id(value)] = value, self._describe(value)
        return self._seen[id(value)][1]

    def _describe(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and self._is_own(value.__globals__.get("__name__")):
            return self._named(value.__code__.co_qualname, self._function(value))
        if isinstance(value, type):
            is_own = self._is_own(value.__module__)
            return self._named(value.__qualname__, self._class(value)) if is_own else _library_name(value)
        if isinstance(value, ModuleType):
            return self._file(value.__name__, "") if self._is_own(value.__name__) else value.__name__
        if isinstance(value, dict):
            items = [(self._form(key), self._form(item)) for key, item in value.items()]
            return digest([items, self._form(getattr(value, "default_factory", None))])
        if isinstance(value, list | tuple):
            return digest([self._form(type(value)), *map(self._form, value)])
        if isinstance(value, set | frozenset):
            return digest(sorted(map(repr, map(self._form, value))))
        if isinstance(value, functools.partial):
            return [self._form(part) for part in (value.func, value.args, value.keywords)]
        if isinstance(value, MethodType):
            return [self._form(value.__self__), self._form(value.__func__)]
        if isinstance(value, property):
            return self._form(value.fget)
        if isinstance(value, enum.Enum):
            return [value.name, self._form(value.value)]
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags]
        if hasattr(type(value), "__array__") and hasattr(type(value), "shape"):
            return self._array(value)
        return self._instance(value)

    def _named(self, name: str, form: Any) -> Any:
        """One that has no name of its own, or may be made many times, counts as a part of what holds it."""
        if "<" in name:
            return digest(form)
        self._define(name, form)
        return name

    def _function(self, function: FunctionType) -> Any:
        code, outer = function.__code__, _closure(function)
        uses = uses_of(code)
        if code.co_name not in _CONSTRUCTORS:
            self.assigned |= uses.assigned
            self.filled |= uses.filled
        used = []
        for chain in sorted(uses.names):
            scope = outer if chain[0] in code.co_freevars else function.__globals__
            if chain[0] not in scope or chain[0].startswith("__"):
                continue
            name, value = self._follow(scope[chain[0]], chain)
            if scope is outer or _is_definition(value) or isinstance(value, ModuleType):
                used.append((name, self._held(name.rpartition(".")[2], value)))
            else:
                self._global(name, value, code)
        if any(
            chain[0] in ("globals", "eval") and chain[0] not in function.__globals__ for chain in uses.names
        ):
            used.append(("any name", digest(read_file(Path(code.co_filename))[0])))
        package = function.__globals__.get("__package__") or ""
        for module in sorted(uses.imported):
            self._file(module, package)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        fixed = [self._form(x) for x in defaults if not isinstance(x, _CONTAINERS)]  # Others may be caches.
        attributes = {name: x for name, x in vars(function).items() if not name.startswith("__")}
        return [text_of(code), used, fixed, self._members(attributes)]

    def _global(self, name: str, value: Any, code: CodeType) -> None:
        """Where its value says too little or too much, the statement that made it counts."""
        origin, is_passing = origin_of(name, code)
        last = name.rpartition(".")[2]
        if not is_passing:
            self._define(name, self._held(last, value))
        is_generator = "random" in type(value).__module__
        if origin and (is_passing or is_generator or self._is_state(last, value)):
            self._define(f"{name} as it starts", origin)

    def _held(self, name: str, value: Any) -> Any:
        """Of state, only the functions and classes count, since it may be a registry."""
        if not self._is_state(name, value):
            return self._form(value)
        items = value.values() if isinstance(value, dict) else value if isinstance(value, _CONTAINERS) else ()
        return sorted(repr(self._form(item)) for item in items if _is_definition(item))

    def _follow(self, value: Any, chain: tuple[str, ...]) -> tuple[str, Any]:
        """Of a module or a namespace, only the attribute that is read counts."""
        name = chain[0]
        for attribute in chain[1:]:
            is_library = isinstance(value, ModuleType) and not self._is_own(value.__name__)
            if is_library or _is_definition(value) or attribute not in _attributes(value):
                break
            name, value = f"{name}.{attribute}", _attributes(value)[attribute]
        return name, value

    def _is_state(self, name: str, value: Any) -> bool:
        if name in self._filled and (isinstance(value, _CONTAINERS) or type(value).__name__ == "ndarray"):
            return True
        return name in self._assigned and not (_is_definition(value) or isinstance(value, ModuleType))

    def _class(self, cls: type) -> Any:
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        in_config = {field.name for field in fields if field.init and issubclass(_class_of(self._root), cls)}
        members = {field.name: field.default_factory for field in fields if callable(field.default_factory)}
        for name, member in vars(cls).items():
            if self._is_written(member) or not ("__" in name or name.startswith("_abc")):
                members[name] = member
        left_out = in_config if isinstance(self._root, type) else ()
        return [[*map(self._form, cls.__bases__)], self._members(members, left_out)]

    def _is_written(self, member: Any) -> bool:
        """Whether it is a method of the user's, and not one that a library made for the class."""
        function = getattr(member, "__wrapped__", member)
        return (
            isinstance(function, FunctionType)
            and self._is_own(function.__globals__.get("__name__"))
            and not function.__code__.co_qualname.startswith("__create_fn__")
            and not function.__globals__.get("__name__", "").startswith("namedtuple_")
        )

    def _members(self, members: dict[str, Any], left_out: Iterable[str] = ()) -> list[Any]:
        held = [(name, self._held(name, members[name])) for name in sorted(members.keys() - {*left_out})]
        return [(name, form) for name, form in held if form != []]  # State may not have been set yet.

    def _instance(self, value: Any) -> Any:
        cls, attributes = type(value), _attributes(value)
        if self._is_own(cls.__module__) or isinstance(value, argparse.Namespace | SimpleNamespace):
            cached = [
                name for name in attributes if isinstance(vars(cls).get(name), functools.cached_property)
            ]
            return [self._form(cls), self._members(attributes, cached)]
        if dataclasses.is_dataclass(cls):
            fields = {field.name: field.default for field in dataclasses.fields(cls) if field.init}
            chosen = {name: x for name, x in attributes.items() if name in fields and x is not fields[name]}
            return [_library_name(cls), self._members(chosen)]
        if isinstance(value, staticmethod | classmethod):
            return self._form(value.__func__)
        if (
            "__wrapped__" in attributes
            and not isinstance(value, FunctionType)
            and not self._own_in(attributes)
        ):
            return self._form(attributes["__wrapped__"])
        if isinstance(value, FunctionType) and "<locals>" in value.__code__.co_qualname:
            return self._made(value)
        if own := self._own_in(attributes):  # A wrapper, such as jax.jit's or jax.custom_vjp's.
            return own
        return _library_name(value if hasattr(value, "__name__") else cls)

    def _own_in(self, attributes: dict[str, Any]) -> list[Any]:
        functions = (x for x in attributes.values() if isinstance(x, FunctionType) and self._is_written(x))
        return sorted({repr(self._form(function)) for function in functions})

    def _made(self, function: FunctionType) -> Any:
        """A function that a library made, such as a schedule or an initializer: what it was made from."""
        if wrapped := vars(function).get("__wrapped__"):  # That of `singledispatch` has a registry.
            return [self._form(wrapped), self._form(dict(vars(function).get("registry", {})))]
        given = [
            x for x in _closure(function).values() if isinstance(x, (*_PLAIN, FunctionType, list, tuple))
        ]
        maker = function.__code__.co_qualname.partition(".")[0]
        return [maker, sorted(repr(self._form(x)) for x in given if x is not None)]

    def _array(self, value: Any) -> Any:
        import numpy as np

        try:
            array = np.asarray(value)
        except (TypeError, RuntimeError):  # A random key, or an array that other hosts hold.
            return repr(value)
        if array.dtype.hasobject:
            return [array.shape, array.dtype.name, self._form(array.tolist())]
        # It may be a data set. So it is never copied whole, and of a large file only so much is read.
        rows, content = np.atleast_1d(array), hashlib.sha256()
        size = max(1, len(rows) * 2**22 // max(1, rows.nbytes))
        apart = max(1, rows.nbytes // 2**28) if isinstance(value, np.memmap) else 1
        for first in range(0, len(rows), size * apart):
            content.update(rows[first : first + size].tobytes())
        return [array.shape, array.dtype.name, content.digest()]

    def _file(self, module: str, package: str) -> str:
        """A module that is used whole, or is imported inside a function. It is read, and does not run."""
        dots = len(module) - len(module.lstrip("."))
        parts = [*(package.rsplit(".", dots - 1)[0].split(".") if dots else ()), *module[dots:].split(".")]
        parts, places, spec = [part for part in parts if part], None, None
        for count in range(1, len(parts) + 1):
            if parts[0] in _LIBRARIES or not (spec := PathFinder.find_spec(parts[count - 1], places)):
                return ""
            places = list(spec.submodule_search_locations or ())
        file = spec.origin if spec else None
        is_own = (
            file and file.endswith(".py") and (_is_own_file(file) or self._home.startswith(f"{parts[0]}."))
        )
        if file and is_own and file not in self._files:
            self._files.add(file)
            tree, imported = read_file(Path(file))
            self._define(f"{parts[-1]}.py", tree)
            for name in sorted(imported):
                self._file(name, ".".join(parts if places else parts[:-1]))
        return "module"


def _is_own_file(file: str | None) -> bool:
    if not file:
        return False
    return not (file.startswith(_STANDARD) or {"site-packages", "dist-packages"} & {*Path(file).parts})


def _is_definition(value: Any) -> bool:
    return isinstance(value, type) or (isinstance(value, FunctionType) and "<" not in value.__qualname__)


def _class_of(root: Any) -> type:
    return root if isinstance(root, type) else type(root)


def _attributes(value: Any) -> dict[str, Any]:
    slots = getattr(type(value), "__slots__", ())
    held = {
        name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)
    }
    return held | dict(vars(value)) if hasattr(value, "__dict__") else held


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # It is not yet set.
            continue
    return values


def _library_name(value: Any) -> str:
    """Without the modules inside the library, which a newer version may move."""
    return f"{str(getattr(value, '__module__', '')).partition('.')[0]}.{value.__name__}"


def _place(path: str | PurePath) -> Any:
    """A path that exists may move with the code, so only a file's own name counts."""
    if not os.path.exists(path):  # noqa: PTH110 (It takes any text.)
        return os.fspath(path)
    return Path(path).name if Path(path).is_file() else "folder"
