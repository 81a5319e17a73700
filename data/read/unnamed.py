"""Which field is the text when none is named and none has a usual name. In doubt, none is."""

import re
from typing import Any

from treadle.data.read.nested import strings
from treadle.errors import InputError

_TEXT = re.compile(
    r"(text|txt|content|body|document|doc|code|sentence|passage|paragraph|article|story|review|line|message)s?"
)
_LABEL = re.compile(r"label|title|name|source|lang|language|path|file|filename|category|class|split|date")
_NEVER = ("id", "uuid", "url")
_PROSE = 80  # Characters in the average value, from which a field is no label.


def lone_text_field(objects: list[dict[str, Any]], where: str, *, typed: bool) -> str | None:
    """The only string field of `objects`, unless it may be a label beside text that is stored otherwise.

    Without `typed`, the objects are rows of a table under what may or may not be a header.
    """
    names = list(dict.fromkeys(name for record in objects for name in record))
    columns: dict[str, list] = {name: [record.get(name) for record in objects] for name in names}
    found = [name for name in names if any(_is_text(value, typed) for value in columns[name])]
    if len(found) != 1 or found[0].lower() in _NEVER:
        return None
    name, values = found[0], columns.pop(found[0])
    if not typed and not _is_header(name, values, columns):
        raise InputError(
            f"{where} starts with {name[:60]!r}, which is not a header, or not plainly one. Add a first row "
            "that names the columns, with `text` for the text. If it is a header, give it to --text-field."
        )
    lengths = [len(value) for value in values if _is_text(value, typed)]
    lists = (value for column in columns.values() for value in column if isinstance(value, list))
    if any(isinstance(item, dict) for value in lists for item in value[:1]):
        return None  # Messages or sections.
    if _is_named(_TEXT, name):
        return name
    elsewhere = sum(len(text) for _, text in strings(list(columns.values()))) if typed else 0
    if sum(lengths) >= max(_PROSE * len(lengths), 4 * elsewhere):
        return name
    unfilled = any(
        _is_named(_TEXT, other) and all(v in (None, "") for v in columns[other]) for other in columns
    )
    return None if elsewhere or unfilled or (columns and _is_named(_LABEL, name)) else name


def is_named_as_text(name: str) -> bool:
    return _is_named(_TEXT, name)


def lists_of_records(objects: list[dict[str, Any]]) -> list[str]:
    """Paths such as `data.*`, if `objects` are one object that may wrap the records."""
    paths = (path for one in objects for path, _ in strings(one)) if len(objects) == 1 else ()
    return list(dict.fromkeys(path.partition(".*")[0] + ".*" for path in paths if ".*" in path))


def deeper_fields(objects: list[dict[str, Any]]) -> list[str]:
    """The dotted paths of the strings that lie in objects within `objects`."""
    inner = [{name: value for name, value in one.items() if isinstance(value, dict)} for one in objects]
    return list(dict.fromkeys(path for one in inner for path, _ in strings(one) if "*" not in path))


def _is_number(cell: str | bytes) -> bool:
    """Whether a table's cell is a number, date or truth value."""
    return isinstance(cell, str) and bool(re.fullmatch(r"(?i)[-+\d.,:/\se%]+|true|false|nan", cell))


def _is_text(value: Any, typed: bool) -> bool:
    return isinstance(value, str) if typed else bool(value) and not _is_number(value)


def _is_named(kind: re.Pattern, name: str) -> bool:
    """Whether the last word of `name`, as in `page_content` or `reviewText`, is of this kind."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return bool(words and kind.fullmatch(words[-1].lower()))


def _is_header(name: str, values: list, others: dict[str, list]) -> bool:
    """A header differs from the rows: it has words over their numbers, or one word over their sentences."""
    if not re.fullmatch(r"[\w.-]+( [\w.-]+)?", name):
        return False
    if any(other and not _is_number(other) for other in others) or _is_number(name) or [*others] == [""]:
        return True  # pandas calls columns 0, 1, ... and leaves its index unnamed.
    if " " in name or others:
        return not others and name.lower().endswith(" text")
    return _is_named(_TEXT, name) or all(len(value.split()) > 2 for value in values if value)
