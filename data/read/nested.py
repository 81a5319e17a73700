"""Values inside a record, named by dotted paths such as `doc.text` or `answers.0`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from treadle.data.chat.forms import is_chat

MISSING = object()


def dig(value: Any, path: str) -> Any:
    """The value at `path`, or MISSING. A name may hold dots of its own. What lies under a null is null."""
    if value is None:
        return None
    if isinstance(value, list):
        head, _, rest = path.partition(".")
        if not head.isdecimal() or int(head) >= len(value):
            return MISSING
        return dig(value[int(head)], rest) if rest else value[int(head)]
    if not isinstance(value, dict):
        return MISSING
    if path in value:
        return value[path]
    dots = (at for at, character in enumerate(path) if character == "." and path[:at] in value)
    inner = (dig(value[path[:at]], path[at + 1 :]) for at in dots)
    return next((item for item in inner if item is not MISSING), MISSING)


def lift(record: Any, paths: tuple[str, ...]) -> Any:
    """`record` as an object that has the values at `paths` as fields of its own."""
    lifted = {path: value for path in paths if (value := dig(record, path)) is not MISSING}
    return record | lifted if isinstance(record, dict) else lifted or record


def split_at_list(wanted: str | None) -> tuple[str, str | None]:
    """`data.*.text` as the path of a list of records, and the fields in each. Most have no such list."""
    path, star, rest = (wanted or "").partition(".*")
    if not star or rest[:1] not in ("", "."):
        return "", wanted
    return path, rest[1:].replace(f",{path}.*.", ",").replace(f"+{path}.*.", "+") or None


def top_name(path: str, names: list[str]) -> str | None:
    """Which of a record's `names` holds `path`, or one of the paths that it joins."""
    paths = [f"{one}." for one in (path, *path.split("+"))]
    holders = (name for name in names if any(one.startswith(f"{name}.") for one in paths))
    return max(holders, key=len, default=None)


def strings(value: Any) -> Iterator[tuple[str, str | bytes]]:
    """Each string inside `value` in order, with its path. A list adds `*` to the path."""
    pending: list[tuple[str, Any]] = [("", value)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, str | bytes):
            yield path[1:], value
        elif isinstance(value, dict):
            pending += [(f"{path}.{name}", item) for name, item in reversed(value.items())]
        elif isinstance(value, list | tuple):
            pending += [(f"{path}.*", item) for item in reversed(value) if not isinstance(item, int | float)]


def wording(value: Any) -> Iterator[str]:
    """The text inside `value`, without the roles of messages, and without bytes that are not UTF-8."""
    for path, text in strings(value):
        if path.rpartition(".")[2] in ("role", "from"):
            continue
        try:
            text = text if isinstance(text, str) else text.decode()
        except UnicodeDecodeError:
            continue  # An image, say.
        messages = None
        if is_chat(text):
            with suppress(ValueError, RecursionError):
                messages = json.loads(text)
        # JSON that is no chat is text as it stands, with its keys and numbers.
        yield from wording(messages) if messages and messages[0].keys() & {"role", "from"} else [text]
