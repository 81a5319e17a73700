"""Trees of frozen dataclasses: to and from plain dictionaries, validated, with dotted keys."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import GenericAlias, NoneType
from typing import Any

import pydantic

from treadle.errors import InputError, suggest
from treadle.keys import OPTIONS, Mark, field_types, marked, members
from treadle.research.config.user_code import find_class
from treadle.terminal import warn

TYPE = "type"  # The key that names a section's class, where that is the user's own.
NAME = "name"  # The key that chooses among our own classes for a section.
_NONE = ("none", "null")


class _Typed(str):
    """Text from an override, which may spell a number, a list or None."""


class _Section(dict[str, Any]):
    """A dictionary that stands for a dataclass, into which an override's dictionary is merged."""

    assigned: frozenset[str] = frozenset()  # The fields that an override has named.
    choices: Mapping[str, type] = {}  # The classes that its NAME may choose.
    may_be_entries = False  # Whether its key could hold named entries instead, as data.train can.


class _Options(dict[str, Any]):
    """A dictionary that leaves its config hashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


def to_tree(value: Any, kind: Any = None) -> Any:
    """Nested dictionaries. A section whose class is not the one that `kind` names keeps it under "type"."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        cls: Any = type(value)
        tree = {name: to_tree(getattr(value, name), hint) for name, hint in field_types(cls).items()}
        for name in marked(cls, OPTIONS):
            tree[name] = _options_tree(cls, getattr(value, name)) or tree[name]
        section = _Section(tree if kind is None or cls in _members(kind) else {TYPE: cls, **tree})
        section.choices = {} if {TYPE, NAME} <= section.keys() else _choices(kind)
        section.may_be_entries = _entry_type(kind) is not Any
        return section
    if isinstance(value, Mapping):
        return {str(key): to_tree(item, _entry_type(kind)) for key, item in value.items()}
    if isinstance(value, list | tuple) and any(isinstance(item, Mapping | os.PathLike) for item in value):
        return [to_tree(item, _item_type(kind)) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def from_tree(kind: Any, value: Any, key: str = "") -> Any:
    """The validated value of type `kind`. Errors name its dotted `key`."""
    if isinstance(value, dict):
        if value.get(TYPE) and hasattr(kind, "holds"):
            value = _held_by(kind, value, key)
        cls = value.get(TYPE) or _our_class(kind, value)
        if cls is not None:
            return _section(_class_named(cls, key), value, key)
        if choices := _choices(kind):
            raise InputError(
                f"{key}.{NAME} is {value.get(NAME, 'not set')}. {suggest(str(value.get(NAME, '')), choices)} "
                f"For a class of your own, set {key}.{TYPE}."
            )
        if (entry := _entry_type(kind)) is not Any:
            value = {name: from_tree(entry, item, f"{key}.{name}") for name, item in value.items()}
    elif all(map(dataclasses.is_dataclass, _members(kind))):
        first = dataclasses.fields(_members(kind)[0])[0].name
        raise InputError(f"{key} is a section. Set one of its keys, such as {key}.{first}.")
    if isinstance(value, _Typed) and value.lower() in _NONE:
        if any(value in typing.get_args(member) for member in _members(kind)):
            value = str(value)  # It is one of the key's own choices.
        elif {str, NoneType} <= {*_members(kind)} and Path(value).exists():
            raise InputError(
                f"{key}={value} may mean no value, or the path of that name. For the path, write ./{value}. "
                f"For no value, write {'null' if value.lower() == 'none' else 'none'}."
            )
    reason, many = "not true or false", any(typing.get_origin(member) is tuple for member in _members(kind))
    for reading in _readings(value, many):
        if isinstance(reading, bool) and not {bool, Any} & {*_members(kind)}:
            continue
        try:
            return _adapter(kind).validate_python(reading)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            reason = fault["msg"].replace("Input should be", "it should be").removeprefix("Value error, ")
            if (
                len(fault["loc"]) <= (len(_members(kind)) > 1)
                and not many
                and fault["type"].startswith(("less_than", "greater_than"))
            ):
                break  # It was read as a number, and another reading would hide that it is out of range.
    raise InputError(f"{key} cannot be {value!r:.200}: {reason}.")


def assign_all(tree: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """Sets several dotted keys, none of which may throw another's value away."""
    before, order = flatten(tree), list(changes)
    for key in order:
        for outer in itertools.accumulate(key.split(".")[:-1], "{}.{}".format):
            if outer not in changes:
                continue
            value = changes[outer]
            merges = _merges(value, _at(tree, outer))
            entry = key.removeprefix(f"{outer}.").partition(".")[0].isdecimal()  # Of a list.
            has_parts = entry or value is None or isinstance(to_tree(value), dict)
            if not merges and not (has_parts and order.index(outer) < order.index(key)):
                raise InputError(
                    f"{outer} and {key} are both set, and one would replace the other. "
                    f"Drop {outer}, and give each of its parts as {key} is given."
                )
    for key, value in changes.items():
        assign(tree, key, value)
    for key, old in before.items():
        now = _at(tree, key)
        split = isinstance(old, str) and isinstance(now, dict) and key not in changes
        if split and old not in flatten(now).values():
            warn(f"{key} was {old}, and now holds only {', '.join(now)}. To keep {old}, give it a name too.")


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key in a tree from `to_tree`."""
    *parents, name = key.split(".")
    for at, parent in enumerate(parents):
        _note(tree, parent)
        if isinstance(tree.get(parent), list | tuple | _Typed) and [*parents, name][at + 1].isdecimal():
            entries = dict(enumerate(from_tree(tuple[dict[str, Any], ...], tree[parent], parent)))
            numbered = {str(number): entry for number, entry in entries.items()}
            if (number := [*parents, name][at + 1]) not in numbered:
                raise InputError(
                    f"{key} names entry {number}, but {parent} has {len(entries)} here. Give the whole list."
                )
            assign(numbered, ".".join([*parents, name][at + 1 :]), value)
            tree[parent] = list(numbered.values())
            return
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    _note(tree, name)
    renamed = name == NAME and getattr(tree, "choices", None) and value != tree.get(NAME)
    if isinstance(tree, _Section) and (name == TYPE or renamed):  # Another class has other fields.
        cls = tree.choices.get(str(value)) if renamed else value and _class_named(value, key)
        kept = tree.assigned.intersection(field_types(cls) if cls else ())
        for field in tree.keys() - kept:
            del tree[field]
    if _merges(value, tree.get(name)):
        for inner, item in value.items():
            assign(tree[name], inner, item)
    else:
        tree[name] = _Typed(value) if isinstance(value, str) else to_tree(value, Any)


def _merges(value: Any, held: Any) -> bool:
    """Whether an override's `value` changes some keys of what is `held`, and does not replace it."""
    if not (isinstance(value, Mapping) and isinstance(held, _Section)):
        return False
    return (
        not held.may_be_entries or TYPE in value or all(str(key).partition(".")[0] in held for key in value)
    )


def _held_by(holder: Any, tree: dict[str, Any], key: str) -> dict[str, Any]:
    """A user's class in the place of one that `holds` such, as a source in that of a mixture's entry."""
    theirs, ours = field_types(_class_named(tree[TYPE], key)), field_types(holder).keys() - {holder.holds}
    held = {name: value for name, value in tree.items() if name in theirs or name not in ours}
    return {holder.holds: held} | {name: tree[name] for name in ours & tree.keys()}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A tree's leaves by dotted key."""
    leaves = {}
    for name, value in tree.items():
        nested = isinstance(value, Mapping) and value
        leaves.update(flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value})
    return leaves


def to_json(tree: Any) -> Any:
    """A tree as it reads back from JSON, with classes by name."""

    def name(value: Any) -> str:
        if not isinstance(value, type):
            raise InputError(
                f"A config is stored as JSON, which cannot hold {value!r}. Use a number or a name."
            )
        return f"{value.__module__}:{value.__name__}"

    return json.loads(json.dumps(tree, default=name))


def spell(value: Any) -> str:
    """A JSON value as it would be typed after `key=`."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def without(mark: Mark, kind: Any, value: Any) -> Any:
    """A tree of JSON values, of type `kind`, less the keys that have `mark` and the sections left empty.

    A key of the user's class also has the marks of its namesake in ours, if it holds a value of that one's.
    """
    if isinstance(value, list):
        return [without(mark, _item_type(kind), item) for item in value]
    if not isinstance(value, dict):
        return value
    cls = _our_class(kind, value)
    dropped: tuple[str, ...] = ()
    if isinstance(value.get(TYPE), str):
        namesakes = value.keys() & marked(cls, mark) if cls else ()
        dropped = tuple(name for name in namesakes if _holds(field_types(cls)[name], value[name]))
        with contextlib.suppress(InputError):
            cls = find_class(value[TYPE], TYPE)
    kinds = dict.fromkeys(value, _entry_type(kind))
    if cls:
        dropped += marked(cls, mark)
        kinds |= field_types(cls) | dict.fromkeys(marked(cls, OPTIONS), GenericAlias(list, cls))
    kept = {}
    for name, item in value.items():
        # Where a key holds a value or a section, as data.train does, the value alone may have the mark.
        alone = not isinstance(item, dict) and any(mark in marks for _, marks in members(kinds[name]))
        if name not in dropped and not alone and ((rest := without(mark, kinds[name], item)) or rest == item):
            kept[name] = rest
    return kept


def _holds(kind: Any, value: Any) -> bool:
    try:
        from_tree(kind, value)
    except InputError:
        return False
    return True


def _at(tree: Any, key: str) -> Any:
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def own_classes(tree: Any, key: str) -> dict[str, type]:
    """The user's own classes in a tree from `to_tree`, by dotted key."""
    if not isinstance(tree, dict | list):
        return {}
    classes = {key: tree[TYPE]} if isinstance(tree, dict) and TYPE in tree else {}
    for name, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        classes |= own_classes(item, f"{key}.{name}")
    return classes


def _options(cls: type, entry: dict[str, Any], key: str) -> dict[str, Any]:
    """Some of a section's keys, validated. A section among them is whole, and starts from its defaults."""
    tree: dict[str, Any] = {}
    for name, value in entry.items():
        assign(tree, name, value)
    kinds = field_types(cls)
    for name in tree.keys() - kinds.keys():
        raise InputError(f"Unknown key {key}.{name}. {suggest(name, kinds)}")
    return _Options(
        {name: from_tree(kinds[name], tree[name], f"{key}.{name}") for name in kinds if name in tree}
    )


def _options_tree(cls: type, entries: Any) -> list[dict[str, Any]]:
    """A section in an entry has the class of its namesake in `cls`, and so needs no "type"."""
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, Mapping) for entry in entries):
        return []
    kinds = field_types(cls)
    return [{name: to_tree(x, kinds.get(name, Any)) for name, x in entry.items()} for entry in entries]


def _note(tree: dict[str, Any], field: str) -> None:
    if isinstance(tree, _Section):
        tree.assigned |= {field}


def name_of(cls: Any) -> str | None:
    """What chooses a dataclass, if its NAME has just one value."""
    kind = field_types(typing.cast(Any, cls)).get(NAME) if dataclasses.is_dataclass(cls) else None
    names = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
    return names[0] if len(names) == 1 else None


def _choices(kind: Any) -> dict[str, type]:
    return {name: member for member in _members(kind) if (name := name_of(member))}


def _our_class(kind: Any, tree: dict[str, Any]) -> Any:
    """The dataclass of `kind` that `tree` stands for, if there is one."""
    if choices := _choices(kind):
        return choices.get(str(tree.get(NAME)))
    return next(filter(dataclasses.is_dataclass, _members(kind)), None)


def _class_named(value: Any, key: str) -> type:
    if isinstance(value, type) and dataclasses.is_dataclass(value):
        return value
    if not isinstance(value, str):
        raise InputError(f"{key} cannot be {value!r}. Name a dataclass, as module:Class.")
    return find_class(value, key.removesuffix(f".{TYPE}"))


def _section(cls: Any, tree: dict[str, Any], key: str) -> Any:
    kinds, prefix = field_types(cls), f"{key}." if key else ""
    for name in tree.keys() - kinds.keys() - {TYPE}:
        wrong = next(iter(flatten({name: tree[name]}, prefix)))
        known = flatten({kind: tree.get(kind) for kind in kinds}, prefix)
        elsewhere = [candidate for candidate in known if candidate.endswith(f".{name}")]
        meant = elsewhere[0] if len(elsewhere) == 1 else wrong
        raise InputError(f"Unknown key {wrong}. {suggest(meant, elsewhere or known)}")
    values = {name: from_tree(kinds[name], tree[name], prefix + name) for name in kinds if name in tree}
    for name in values.keys() & marked(cls, OPTIONS):
        values[name] = tuple(
            _options(cls, entry, f"{prefix}{name}.{at}") for at, entry in enumerate(values[name])
        )
    for field in dataclasses.fields(cls):
        is_needed = field.init and field.default is field.default_factory is dataclasses.MISSING
        if is_needed and field.name not in values:
            raise InputError(f"{key} is incomplete. Set {prefix}{field.name}.")
    try:
        section = cls(**values)
    except TypeError as error:
        raise InputError(f"{key} is incomplete: {error}.") from None
    if hasattr(section, "check"):
        section.check()
    return section


def _readings(value: Any, many: bool) -> Iterator[Any]:
    """What a value may mean, most specific first. Where there may be `many`, commas part them."""
    if isinstance(value, _Typed):
        if value.lower() in _NONE:
            yield None
        for spelling in (value, f"[{value}]") if "," in value else (value,):
            with contextlib.suppress(ValueError, RecursionError):
                yield json.loads(spelling)
        yield str(value)
        if many and not value.startswith(("[", "{")):
            yield [part.strip() for part in value.split(",")]
    else:
        yield value


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind, config={"allow_inf_nan": False, "arbitrary_types_allowed": True})


def _members(kind: Any) -> list[Any]:
    return [member for member, _ in members(kind)]


def _item_type(kind: Any) -> Any:
    lists = (member for member in _members(kind) if typing.get_origin(member) in (tuple, list))
    return next((item for listed in lists for item in typing.get_args(listed)), Any)


def _entry_type(kind: Any) -> Any:
    return next(
        (typing.get_args(member)[1] for member in _members(kind) if typing.get_origin(member) is dict), Any
    )
