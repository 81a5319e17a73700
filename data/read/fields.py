"""Which fields of a record are trained on, and the document that they make."""

import itertools
from typing import Any, NamedTuple

from treadle.data.chat.forms import ALPACA, NAMES, Chat, is_chat, read_chat, with_input
from treadle.data.chat.pairs import PAIR, Pair, is_pair, read_pair
from treadle.data.limits import RECORD_LIMIT
from treadle.data.read.nested import MISSING, dig
from treadle.data.read.raw import undecodable
from treadle.data.read.unnamed import deeper_fields, lone_text_field
from treadle.errors import InputError

Fields = tuple[str, ...]
"""One name, of text or a chat; two, of a prompt and its completion; three, of Alpaca or a pair; or none."""
_PROMPT_PARTS = ("system", "system_prompt", "system_message", "context", "input", "history", "tools")


class Completion(NamedTuple):
    prompt: str
    completion: str


def choose_fields(records: list[Any], wanted: str | None, where: str, *, typed: bool = True) -> Fields:
    """The fields to read from a file that starts with `records`. Without `typed`, numbers are strings too."""
    objects = [record for record in records if isinstance(record, dict)]
    if not objects:
        if not wanted and any(isinstance(record, list) for record in records):
            raise InputError(
                f"{where} has a list for each record, and no names for its items. Give the text's place, "
                "counted from 0, to --text-field (data.text_field in a config)."
            )
        return tuple(wanted.split(",")) if wanted else ()
    names = list(dict.fromkeys(name for record in objects for name in record))
    by_lower_case = {name.lower(): name for name in reversed(names)} | {name: name for name in names}
    chats = [[name] for name in names if name.lower() in NAMES and any(is_chat(r.get(name)) for r in objects)]
    usual = [["text"], ["messages"], ["prompt", "completion"], *chats, list(ALPACA)]
    choices = [[wanted], wanted.split(",", 1)] if wanted else usual
    if wanted == ",".join(ALPACA):
        choices = [list(ALPACA)]
    elif wanted and is_pair(wanted.split(",")):
        choices = [*choices, wanted.split(",")]
        by_lower_case.setdefault(PAIR[0], PAIR[0])  # The two sides may hold the prompt.
    if list(ALPACA) in choices:
        by_lower_case.setdefault(ALPACA[1], ALPACA[1])  # Alpaca's input may be absent.
    for path in itertools.chain(*choices) if wanted else []:
        if "." in path and any(dig(record, path) is not MISSING for record in objects):
            by_lower_case[path] = path
    for choice in choices:
        found = [by_lower_case.get(name) or by_lower_case.get(name.strip().lower()) for name in choice]
        if all(found):
            return tuple(filter(None, found))
    if not wanted and (lone := lone_text_field(objects, where, typed=typed)) is not None:
        return (lone,)
    deeper = ", ".join(path[:80] for path in deeper_fields(objects)[:30])
    listed = ", ".join(name[:40] for name in names[:30]) or "none"
    if wanted and is_pair(wanted.split(",")):
        raise InputError(
            f"{where} has no pairs in {wanted!r}. Its fields are: {listed}. Name three with --text-field "
            "(data.text_field in a config), as PROMPT,CHOSEN,REJECTED."
        )
    problem = f"has no field {wanted!r}" if wanted else "has no plain text field"
    raise InputError(
        f"{where} {problem}. Its fields are: {listed}. Name one with --text-field (data.text_field in "
        f"a config), or two as PROMPT,COMPLETION.{deeper and f' It also takes the inner fields: {deeper}.'}"
    )


def doubt_about(records: list[Any], fields: Fields, *, named: bool) -> str | None:
    """A warning, if `fields` pass over a prompt or its mask in a file that starts with `records`."""
    objects = [record for record in records if isinstance(record, dict)]
    own = [name.lower() for name in fields]
    if (fields[1:] or not named) and any(
        {"image", "images"} & record.keys() - {*fields} for record in objects
    ):
        return (
            "Any images are left out. `treadle prepare --images` reads them, as does a model with an encoder"
        )
    if own == ["text"] and not named:
        # Of a columnar file only the text is sampled, and the other fields are null.
        cells = ((name.lower(), value) for record in objects for name, value in record.items())
        names = {name for name, value in cells if name not in NAMES or value is None or is_chat(value)}
        forms = [*((name,) for name in NAMES), Completion._fields, ALPACA]
        form = next((",".join(form) for form in forms if {*form} - {"input"} <= names), None)
        return form and (
            f"All of {fields[0]!r} is under the loss, prompts included. To train on the replies alone, give "
            f"{form} to --text-field (data.text_field in a config). If all is meant, give it {fields[0]!r}"
        )
    if is_pair(fields):
        return _doubt_about_pairs(objects, fields)
    chat = len(fields) == len(ALPACA) or any(is_chat(r.get(name)) for r in objects for name in fields[:1])
    if not chat and len(fields) < 2:
        return None
    if any(record.get("label") is False for record in objects):
        return "Replies whose 'label' is false are trained on like the rest. Leave the unwanted ones out"
    read = {*fields, *(["system", "tools"] * chat), *(["history"] * (len(fields) == len(ALPACA)))}
    unread = (
        name
        for record in objects
        for name, value in record.items()
        if name.lower() in _PROMPT_PARTS and name not in read and value
        if (own[0], name.lower()) != ALPACA[:2]  # `with_input` adds it.
    )
    name = next(unread, None)
    return name and f"The field {name!r} is not read. If the model should see it, move it into the prompt"


def _doubt_about_pairs(objects: list[dict[str, Any]], fields: Fields) -> str | None:
    if any({"image", "images"} & record.keys() for record in objects):
        return "The images are left out, since a pair is read as text"
    chat = any(is_chat(record.get(name)) for record in objects for name in fields)
    unread = {*_PROMPT_PARTS} - ({"system", "tools"} if chat else set())
    names = [name for record in objects for name, value in record.items() if value and name not in fields]
    if not chat and (fields[0].lower() in _PROMPT_PARTS or not any(r.get(fields[0]) for r in objects)):
        for name in (name for name in names if name.lower() in ("question", "instruction", "query", *NAMES)):
            return (
                f"The field {name!r} is not read. If it is the prompt, give {name},{','.join(fields[1:])} to "
                "--text-field (data.text_field in a config)"
            )
    for name in (name for name in names if name.lower() in unread):
        return f"The field {name!r} is not read. If the model should see it, move it into the prompt"
    if any(record.get(fields[1]) and record[fields[1]] == record.get(fields[2]) for record in objects):
        return "Some pairs have the same reply on both sides. They teach nothing, and count as wrong"
    return None


def document(record: Any, fields: Fields, *, columnar: bool = False) -> str | Completion | Chat | Pair:
    """What `record` holds in `fields`. A null is empty text. Raises ValueError with a reason for a person."""
    if isinstance(record, str) and not fields:
        return _text(record, "the record")
    if not isinstance(record, dict) or not fields:
        raise ValueError(f"the record is not {'an object' if fields else 'a string or an object with text'}")
    if len(fields) == 1 and isinstance(text := record.get(fields[0]), str) and fields[0].lower() not in NAMES:
        return _text(text, fields[0])  # Nearly every record is such.
    if is_pair(fields):
        return read_pair(record, fields, _text, columnar=columnar)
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
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError as error:
            raise ValueError(f"in {name!r}, {undecodable(error)}") from None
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
