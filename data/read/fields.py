"""Which fields of a record are trained on, and the document that they make."""

import re
from typing import Any, NamedTuple

from treadle.data.chat.forms import ALPACA, NAMES, Chat, is_chat, read_chat, with_input
from treadle.data.read.raw import RECORD_LIMIT
from treadle.errors import InputError

Fields = tuple[str, ...]
"""One name, of text or a chat; two, of a prompt and its completion; or Alpaca's three. A string has none."""


class Completion(NamedTuple):
    prompt: str
    completion: str


def choose_fields(records: list[Any], wanted: str | None, where: str, *, typed: bool = True) -> Fields:
    """The fields to read from a file that starts with `records`. Without `typed`, numbers are strings too."""
    objects = [record for record in records if isinstance(record, dict)]
    if not objects:
        return tuple(wanted.split(",")) if wanted else ()
    names = list(dict.fromkeys(name for record in objects for name in record))
    by_lower_case = {name.lower(): name for name in reversed(names)} | {name: name for name in names}
    chats = [[name] for name in names if name.lower() in NAMES and any(is_chat(r.get(name)) for r in objects)]
    usual = [["text"], ["messages"], ["prompt", "completion"], *chats, list(ALPACA)]
    choices = [[wanted], wanted.split(",", 1)] if wanted else usual
    if not wanted:
        by_lower_case.setdefault(ALPACA[1], ALPACA[1])  # Alpaca's input may be absent.
    for choice in choices:
        found = [by_lower_case.get(name) or by_lower_case.get(name.strip().lower()) for name in choice]
        if all(found):
            return tuple(filter(None, found))
    strings = [name for name in names if any(_is_text(record.get(name), typed) for record in objects)]
    # Beside a list of objects, or under such a name, a lone string is a label and the text lies deeper.
    lists = (value for record in objects for value in record.values() if isinstance(value, list))
    deeper = any(isinstance(item, dict) for value in lists for item in value[:1])
    if len(strings) == 1 and not (wanted or deeper or strings[0].lower() in ("id", "uuid", "url")):
        if not typed and not re.fullmatch(r"[\w.-]+( [\w.-]+)?", strings[0]):
            raise InputError(
                f"{where} starts with {strings[0][:60]!r}, not a header. Make `text` its first row."
            )
        return (strings[0],)
    listed = ", ".join(name[:40] for name in names[:30]) or "none"
    problem = f"has no field {wanted!r}" if wanted else "has no plain text field"
    raise InputError(
        f"{where} {problem}. Its fields are: {listed}. Name one with --text-field (data.text_field in "
        "a config), or two as PROMPT,COMPLETION."
    )


def _is_text(value: Any, typed: bool) -> bool:
    return isinstance(value, str) and (
        typed or not re.fullmatch(r"(?i)[-+\d.,:/\se%]*|true|false|nan", value)
    )


def document(record: Any, fields: Fields, *, columnar: bool = False) -> str | Completion | Chat:
    """What `record` holds in `fields`. A null is empty text. Raises ValueError with a reason for a person."""
    if isinstance(record, str) and not fields:
        return _text(record, "the record")
    if not isinstance(record, dict) or not fields:
        raise ValueError(f"the record is not {'an object' if fields else 'a string or an object with text'}")
    if chat := read_chat(record, fields, columnar=columnar):
        return chat
    try:
        value, last = record[fields[0]], record[fields[-1]]
    except KeyError as error:
        raise ValueError(f"the record has no field {error}") from None
    if len(fields) == 1:
        return _text(value, fields[0])
    prompt = _text(value, fields[0])
    if fields[0].lower() == ALPACA[0] and fields[1].lower() != ALPACA[1]:
        prompt = _text(with_input(prompt, record), fields[0])
    return Completion(prompt, _text(last, fields[1]))


def _text(value: Any, name: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise ValueError(f"{name!r} is {type(value).__name__}, not text")
    if len(value) > RECORD_LIMIT:
        raise ValueError(f"{name!r} is over the limit of {RECORD_LIMIT >> 20} MiB")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{name!r} holds half of a surrogate pair, which is not a character") from None
    return value
