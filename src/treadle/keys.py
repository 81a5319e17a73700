"""Marks that a config key declares on its type: `scan: Annotated[bool, FREE] = False`.

A mark on a section holds for all its keys. A subclass that declares a field again keeps the field's marks.
"""

import dataclasses
import enum
import functools
import types
import typing
from typing import Annotated, Any


class Mark(enum.Enum):
    """What a config key declares of itself, as in `Annotated[int, FREE]`."""

    FREE = enum.auto()
    """It changes rounding at most, so it may change on a resume."""
    RUNNING = enum.auto()
    """A model's key that says how the model is trained or run. The others are its architecture."""
    INFERENCE = enum.auto()
    """It has an effect on a model that is loaded and not trained."""
    OPTIONS = enum.auto()
    """It holds dictionaries of its own section's keys, which have the same marks there."""


FREE, RUNNING, INFERENCE, OPTIONS = Mark.FREE, Mark.RUNNING, Mark.INFERENCE, Mark.OPTIONS


def marked(cls: type, mark: Mark) -> tuple[str, ...]:
    """The names of a dataclass's fields that have `mark`, whatever they hold."""
    return _marked(cls, mark)


@functools.cache
def _marked(cls: type, mark: Mark) -> tuple[str, ...]:
    sections = [field_types(base) for base in cls.__mro__ if dataclasses.is_dataclass(base)]

    def has(kind: Any) -> bool:
        return all(mark in marks for member, marks in members(kind) if member is not types.NoneType)

    return tuple(
        name for name in field_types(cls) if any(has(section.get(name, Any)) for section in sections)
    )


def patterns(cls: type, mark: Mark) -> list[str]:
    """The dotted keys under a dataclass that have `mark`. `mesh.*` stands for a whole section."""
    matched = []
    for name, kind in field_types(cls).items():
        section: Any = next((member for member, _ in members(kind) if dataclasses.is_dataclass(member)), None)
        if name in marked(cls, mark):
            matched.append(f"{name}.*" if section else name)
        elif section and section is not cls:
            matched += [f"{name}.{inner}" for inner in patterns(section, mark)]
    return matched


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(cls, include_extras=True)
    except NameError:  # A user's annotation may name something that is not imported at run time.
        hints = {}
    return {field.name: hints.get(field.name, Any) for field in dataclasses.fields(cls) if field.init}


def members(kind: Any, marks: frozenset[Mark] = frozenset()) -> list[tuple[Any, frozenset[Mark]]]:
    """Each type that `kind` allows, without annotations, and its marks."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return members(
            arguments[0], marks | {argument for argument in arguments if isinstance(argument, Mark)}
        )
    if origin in (typing.Union, types.UnionType):
        return [member for argument in arguments for member in members(argument, marks)]
    return [(kind, marks)]
