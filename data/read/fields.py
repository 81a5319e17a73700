"""Which fields of a record are trained on, and the document that they make."""

import itertools
import re
import shlex
from typing import Any, NamedTuple

from treadle.data.chat.forms import ALPACA, NAMES, Chat, is_chat, read_chat, with_input
from treadle.data.chat.pairs import PAIR, Pair, is_pair, read_pair
from treadle.data.read.nested import MISSING, dig, strings
from treadle.data.read.raw import undecodable
from treadle.data.rules import RECORD_LIMIT
from treadle.errors import InputError

Fields = tuple[str, ...]
"""One name, of text or a chat; two, of a prompt and its completion; three, of Alpaca or a pair; or none.

A name such as `question+context` stands for those fields' texts, with a blank line between them.
"""
SYSTEMS = ("system", "system_prompt", "system_message")
QUESTIONS = ("prompt", "question", "query", "problem")
TEXT_PARTS = {*SYSTEMS, "instruction", "context", "passage", "input", "documents", "choices", "options"}
"""Fields that can be joined to a prompt."""
THOUGHTS = {"reasoning", "reasoning_content", "thinking", "thought", "cot", "complex_cot", "chain_of_thought"}
"""Fields that can be joined to a reply."""
KEY = "(data.text_field in a config)"


class Completion(NamedTuple):
    prompt: str
    completion: str


Document = str | Completion | Chat | Pair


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
    elif wanted and wanted.count(",") == 2:  # Alpaca's, with others joined to them.
        choices = [*choices, wanted.split(",")]
        by_lower_case.setdefault(ALPACA[1], ALPACA[1])
    elif wanted == ",".join(PAIR[:2]) and PAIR[2] in by_lower_case:
        by_lower_case.setdefault(PAIR[0], PAIR[0])
    if list(ALPACA) in choices:
        by_lower_case.setdefault(ALPACA[1], ALPACA[1])  # Alpaca's input may be absent.
    for path in itertools.chain(*choices) if wanted else []:
        is_inner = "." in path and any(dig(record, path) is not MISSING for record in objects)
        is_joined = "+" in path and path.strip().lower() not in by_lower_case and _can_join(path, objects)
        if is_inner or is_joined:
            by_lower_case[path] = path
    for choice in choices:
        matched = [by_lower_case.get(name) or by_lower_case.get(name.strip().lower()) for name in choice]
        if all(matched):
            return tuple(filter(None, matched))
    if not wanted and (lone := lone_text_field(objects, where, typed=typed)) is not None:
        return (lone,)
    deeper = ", ".join(path[:80] for path in (deeper_fields(objects) + lists_of_records(objects))[:30])
    listed = ", ".join(name[:40] for name in names[:30]) or "none"
    if wanted and is_pair(wanted.split(",")):
        raise InputError(
            f"{where} has no pairs in {wanted!r}. Its fields are: {listed}. Name three with --text-field "
            "(data.text_field in a config), as PROMPT,CHOSEN,REJECTED."
        )
    problem = f"has no field {wanted!r}" if wanted else "has no plain text field"
    if not wanted and {*PAIR[1:]} <= by_lower_case.keys():
        advice = pair_advice(objects[0], by_lower_case[PAIR[1]], by_lower_case[PAIR[2]])
        raise InputError(f"{where} {problem}. Its fields are: {listed}. {advice}")
    raise InputError(
        f"{where} {problem}. Its fields are: {listed}. Name one with --text-field {KEY}, or two as "
        "PROMPT,COMPLETION. A + joins fields, as in question+context,answer."
        f"{deeper and f' It also takes the inner fields: {deeper}.'}"
    )


def _can_join(path: str, objects: list[dict[str, Any]]) -> bool:
    """Whether no name in `path` is misspelled. A usual part of a prompt or reply may first come later."""
    names = {name.lower() for record in objects for name in record}
    parts = path.split("+")
    absent = [
        part
        for part in parts
        if part.strip().lower() not in names and all(dig(record, part) is MISSING for record in objects)
    ]
    is_usual = (part.rpartition(".")[2].lower() in TEXT_PARTS | THOUGHTS for part in absent)
    return len(absent) < len(parts) and all(is_usual)


def joined_text(record: dict[str, Any], parts: list[str]) -> str:
    """The texts in `parts` that are not blank, with a blank line between them. Raises ValueError."""
    by_lower_case = {name.lower(): name for name in record} | {name: name for name in record}
    names = [by_lower_case.get(part) or by_lower_case.get(part.strip().lower()) for part in parts]
    if not any(names):
        raise ValueError(f"the record has no field {parts[0]!r}")
    texts = (_text(record[name], name) for name in names if name)
    return "\n\n".join(text for text in texts if text.strip())


def whole_prompt(field: str, record: dict[str, Any]) -> str:
    """`field` joined with the other parts of the record's prompt, as --text-field takes them."""
    parts = field.split("+")
    text = "\n".join(value for name in (field, *parts) if isinstance(value := record.get(name), str))
    parent, dot, _ = parts[0].rpartition(".")
    read = {part.rpartition(".")[2].lower() for part in parts}
    if ALPACA[0] in read:
        read.add(ALPACA[1])
    before, after = list[str](), list[str]()
    for name, value in record.items():
        lower = name.lower()
        if lower in TEXT_PARTS - read and isinstance(value, str) and value.strip() not in text:
            inner = f"{parent}{dot}{name}"
            path = name if dig(record, inner) is MISSING else inner
            (before if lower in (*SYSTEMS, ALPACA[0]) else after).append(path)
    return "+".join([*before, *parts, *after])


def pair_advice(record: dict[str, Any], chosen: str, rejected: str) -> str:
    """The sentences that name the fields of a preference pair."""
    filled = {name.lower(): name for name, value in record.items() if value}
    usual = (*QUESTIONS, ALPACA[0], ALPACA[1], *NAMES)
    prompt = next((filled[name] for name in usual if name in filled), PAIR[0])
    if all(isinstance(text := record.get(name), str) and not is_chat(text) for name in (prompt, chosen)):
        prompt = whole_prompt(prompt, record)
    return (
        f"For preference pairs, give {shlex.quote(f'{prompt},{chosen},{rejected}')} to --text-field {KEY}. "
        f"To train on the chosen replies alone, give it {shlex.quote(f'{prompt},{chosen}')}."
    )


def has_usual_fields(record: Any, wanted: str | None) -> bool:
    """Whether `record` has the first field that is `wanted`, or else one that is read with none named."""
    if not isinstance(record, dict):
        return False
    if wanted:
        first = wanted.split(",")[0]
        return any(dig(record, path) is not MISSING for path in (first, *first.split("+")))
    return any(name.lower() in ("text", "completion", ALPACA[0], *NAMES) for name in record)


def choose_prompt(records: list[Any], wanted: str | None, where: str) -> Fields:
    """The one field that holds the prompts. Where no record has it, reading each will say so."""
    objects = [record for record in records if isinstance(record, dict)]
    names = [name for record in objects for name in record]
    for choice in [wanted] if wanted else ["prompt", *NAMES, ALPACA[0]]:
        if spellings := [name for name in names if name.lower() == choice.lower()]:
            return (choice if choice in spellings else spellings[0],)
    if wanted and "," in wanted:
        raise InputError(
            f"data.text_field={wanted} names several fields of {where}, and a prompt must not hold its "
            "answer. Name the prompt's field alone. The rewards get all the others."
        )
    if wanted and "+" in wanted and objects and not _can_join(wanted, objects):
        listed = ", ".join(name[:40] for name in list(dict.fromkeys(names))[:30])
        raise InputError(f"{where} lacks a field of data.text_field={wanted}. Its fields are: {listed}.")
    return (wanted or "prompt",)


def document(record: Any, fields: Fields, *, columnar: bool = False) -> Document:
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
    candidates = [name for name in names if any(_is_text(value, typed) for value in columns[name])]
    if len(candidates) != 1 or candidates[0].lower() in _NEVER:
        return None
    name, values = candidates[0], columns.pop(candidates[0])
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
