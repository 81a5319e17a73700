"""Preference pairs, in the forms that TRL reads. A bad one raises ValueError with a reason."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle.data.chat.forms import ALPACA, Message, is_chat, read_chat, read_messages, strings

PAIR = ("prompt", "chosen", "rejected")
_TURN = "\n\nAssistant:"  # What opens a reply in a dialogue that is stored as text, as HH-RLHF's are.


class Pair(NamedTuple):
    """The first three are all text, or all lists of messages."""

    prompt: Any
    chosen: Any
    rejected: Any
    tools: Any = None
    chat_template_kwargs: dict[str, Any] | None = None


def is_pair(fields: Sequence[str]) -> bool:
    """Any three fields but Alpaca's, to which others may be joined, are a prompt and two replies."""
    if len(fields) != len(PAIR):
        return False
    return not all(usual in name.lower().split("+") for usual, name in zip(ALPACA, fields, strict=True))


def read_pair(
    record: dict[str, Any], fields: Sequence[str], as_text: Callable[[Any, str], str], *, columnar: bool
) -> Pair:
    """Without a prompt, it is what the two sides start with. `as_text(value, name)` checks text."""
    prompt, *sides = (record.get(name) for name in fields)
    for name in (name for name, side in zip(fields[1:], sides, strict=True) if side is None):
        raise ValueError(f"the record has no {name!r}")
    asked, *replies = map(_messages, (prompt, *sides))
    if asked is None and None in replies and not any(isinstance(side, list | dict) for side in sides):
        chosen, rejected = map(as_text, sides, fields[1:])
        if prompt is not None:
            return Pair(as_text(prompt, fields[0]), chosen, rejected)
        shared = _shared(chosen, rejected)
        shared -= chosen[:shared].endswith(" ") and chosen[shared:][:1] != rejected[shared:][:1]
        if not shared and (chosen or rejected):
            raise _unprompted(fields)
        return Pair(chosen[:shared], chosen[shared:], rejected[shared:])
    first, second = (
        [{"role": "assistant", "content": as_text(side, name)}] if reply is None else reply
        for reply, side, name in zip(replies, sides, fields[1:], strict=True)
    )
    # Many data sets give the prompt in a field of its own, and again at the start of both sides.
    if asked is None or asked == first[: len(asked)] == second[: len(asked)]:
        shared = len(asked) if asked else _shared(first, second)
        if not shared and not prompt:
            raise _unprompted(fields)
        asked = first[:shared] or [{"role": "user", "content": as_text(prompt, fields[0])}]
        first, second = first[shared:], second[shared:]
    else:  # Or its last messages again, without the system's.
        sizes = range(_shared(first, second), 0, -1)
        again = next((size for size in sizes if asked[-size:] == first[:size]), 0)
        first, second = first[again:], second[again:]
    chats: Any = [
        read_chat(record | {fields[0]: asked, name: side}, (fields[0], name), columnar=columnar)
        for name, side in zip(fields[1:], (first, second), strict=True)
    ]
    start = chats[0].first_reply
    for name, chat in zip(fields[1:], chats, strict=True):
        if not any(one["role"] == "assistant" for one in chat.messages[start:]):
            raise ValueError(f"{name!r} has no message with the role 'assistant' after the prompt")
        if not all(one.get("weight", 1) for one in chat.messages[start:] if one["role"] == "assistant"):
            raise ValueError(f"{name!r} keeps a reply out of the loss, and a pair is scored whole")
    ends = (chat.messages[start:] for chat in chats)
    return Pair(chats[0].messages[:start], *ends, chats[0].tools, chats[0].variables)  # type: ignore[call-arg]


def as_completion(record: dict[str, Any], fields: Sequence[str]) -> dict[str, Any]:
    """The record with a prompt and one reply, in any form of a pair's, as both text or both messages."""
    prompt, reply = (record.get(name) for name in fields)
    is_chosen = fields[1].rpartition(".")[2].lower() == PAIR[1]
    if isinstance(prompt, str) and isinstance(reply, str) and not is_chosen:
        return record  # Nearly every record is such.
    asked, replied = _messages(prompt), _messages(reply)
    if fields[1] not in record or (asked is None and not isinstance(prompt, str | None)):
        return record
    if replied is None:
        if asked and is_chat(asked):
            return record | {fields[0]: asked, fields[1]: [{"role": "assistant", "content": reply}]}
        rejected = next((value for name, value in record.items() if name.lower() == PAIR[2]), None)
        if prompt is None and is_chosen and isinstance(reply, str) and isinstance(rejected, str):
            return record | dict(zip(fields, _parted(reply, rejected, fields), strict=True))
        return record
    if not is_chat(replied) or not replied[0].keys() & {"role", "from"}:
        return record
    if asked is not None:
        repeats = len(replied) > len(asked) and replied[: len(asked)] == asked
        return record | {fields[0]: asked, fields[1]: replied[len(asked) :] if repeats else replied}
    roles = [message["role"] for message in read_messages(replied, fields[1])]
    start = roles.index("assistant") if "assistant" in roles else len(roles)
    asked = replied[:start]
    if set(roles[:start]) <= {"system", "developer"}:
        if not prompt:
            raise ValueError(f"the record has no {fields[0]!r}")
        asked = [*asked, {"role": "user", "content": prompt}]
    elif prompt and not is_chosen and not any(prompt.strip() in text for text in strings(replied)):
        raise ValueError(f"{fields[1]!r} starts with a prompt of its own, which is not {fields[0]!r}")
    return record | {fields[0]: asked, fields[1]: replied[start:]}


def _parted(chosen: str, rejected: str, fields: Sequence[str]) -> tuple[str, str]:
    """The prompt that two texts start with, and the whole of the first one's reply."""
    shared = chosen[: _shared(chosen, rejected)]
    cut = shared.rindex(_TURN) + len(_TURN) if _TURN in shared else len(shared.removesuffix(" "))
    if chosen and not cut:
        raise ValueError(f"the record has no {fields[0]!r}, and its two sides do not start alike")
    return chosen[:cut], chosen[cut:]


def _unprompted(fields: Sequence[str]) -> ValueError:
    return ValueError(
        f"the record has no {fields[0]!r}, and its two sides do not start alike (if another field holds the "
        f"prompt, give FIELD,{','.join(fields[1:])} to --text-field, or data.text_field)"
    )


def common_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two sequences start with alike."""
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _shared(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """As in TRL, each side keeps at least its last item."""
    return max(0, min(common_start(chosen, rejected), len(chosen) - 1, len(rejected) - 1))


def _messages(value: Any) -> list[Message] | None:
    """The messages in a list, a lone object, or their JSON, as a table's cell holds them. None for text."""
    if isinstance(value, str) and is_chat(value):
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            if parsed and all(isinstance(one, dict) and one.keys() & {"role", "from"} for one in parsed):
                return parsed
    return [value] if isinstance(value, dict) else value if isinstance(value, list) else None
