"""Chats to tokens: with a loss mask for training, or as a prompt for generation.

Each function raises ValueError with a reason for a person.
"""

import functools
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

import numpy as np

from treadle.data.chat.forms import CONTINUE, REASONING, ROLES, Chat, Message, map_strings, strings
from treadle.data.chat.options import VARIABLES, template_source
from treadle.data.chat.spans import COLOURS, Rendering
from treadle.data.chat.template import PLAIN, Refused, compiled
from treadle.data.rules import OR_LENIENT, RECORD_LIMIT, Doubt
from treadle.data.tokenizer import Tokenizer
from treadle.terminal import warn

Result = TypeVar("Result")
STOPS = "stop_token_ids"  # Among a tokenizer's settings: the ids other than its own that end a model's text.
_OTHER_TEMPLATE = "Give a template that writes it to --chat-template (data.chat.template in a config)."
_GOES_ON = "TreadleGoesOnHere"  # Marks where an unfinished reply ends.


def encode_chat(
    chat: Chat, tokenizer: Tokenizer, counts: Counter[str] | None = None, *, strict: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The template's tokens, and a mask that is 1 on each reply and the token that ends its turn.

    `counts` gains what the account should tell of. With `strict`, a loss of text raises a Doubt.
    """
    replies = {
        number
        for number, one in enumerate(chat.messages)
        if one["role"] == "assistant" and number >= max(1, chat.first_reply) and one.get("weight", 1)
    }
    if not replies:
        raise ValueError(
            "no message with the role 'assistant' and a weight follows a prompt, so there is nothing to learn"
        )
    job, special = _Job(chat, tokenizer), tokenizer.special_text
    rendering = job.attempt(lambda messages: Rendering(job.template, messages, job.variables, special))
    text, spans = rendering.text, rendering.spans(replies)
    if strict:
        job.check_roles(chat.first_reply)
        job.check_written(text, rendering)
    if any(match.end() == len(text.rstrip()) for match in list(special.finditer(text))[-1:]):
        text = text.rstrip()  # The newline after the last turn's end would come before a second separator.
    ids = job.encode(text)
    edges = [min(edge, len(text)) for span in spans for edge in span]
    ranges = token_ranges(text, ids, edges, job.encode, tokenizer.decode)
    mask = np.zeros(len(ids) + 1, bool)
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        for edge, outside in ((start, start - 1), (stop, stop)):
            if len(ranges[edge]) and (owner := rendering.owners[outside]) >= 0 and owner not in replies:
                raise ValueError(f"the chat template lets one token join a reply to message {owner + 1}")
        mask[ranges[start].start : ranges[stop].stop] = True
    if not mask[1:].any():
        raise ValueError("the chat template leaves out the assistant's replies")
    if ids[-1] != tokenizer.eos_id:
        mask[-1] = len(chat.messages) - 1 in replies and ids[-1] not in tokenizer.special.values()
        ids.append(tokenizer.eos_id)
    if counts is not None:
        whole, partly = rendering.left_out()
        counts["chats"] += 1
        counts["messages_left_out"] += whole
        counts["messages_cut"] += partly
        counts["tools_left_out"] += bool(chat.tools) and "tools" not in job.template.variables
        counts["unknown_roles"] += sum(one["role"] not in ROLES for one in chat.messages)
        counts["special_as_text"] += job.spelled
    return np.array(ids), mask[: len(ids)]


def encode_chat_prompt(
    chat: Chat, tokenizer: Tokenizer, *, today: bool = True, strict: bool = False
) -> list[int]:
    """The ids of the chat with the template's generation prompt. Without `today`, they hold on any day.

    With the variable `continue_final_message`, a reply that ends the chat is left open instead.
    """
    job = _Job(chat, tokenizer)
    clock = {"strftime_now": datetime.now().strftime} if today else {}
    continues = job.variables.get(CONTINUE) is True and chat.messages[-1]["role"] == "assistant"
    asked = job.variables | {"add_generation_prompt": not continues} | clock

    def render(messages: list[Message]) -> str:
        if not continues:
            return job.template.render(messages, asked)
        marked = messages[-1] | {"content": f"{messages[-1]['content']}{_GOES_ON} "}
        before, mark, after = job.template.render([*messages[:-1], marked], asked).rpartition(_GOES_ON)
        if not mark:
            raise ValueError("the chat template leaves out the reply that is to be continued")
        return before if after.startswith(" ") else before.rstrip()  # As the template trims a reply.

    text = job.attempt(render)
    if strict:
        job.check_roles(len(chat.messages) - 1)
        job.check_written(text)
    return job.encode(text)


def encode_whole(chat: Chat, tokenizer: Tokenizer, *, new_turn: bool, strict: bool = False) -> list[int]:
    """The ids of the template's text, which is the same on any day."""
    job = _Job(chat, tokenizer)
    asked = job.variables | {"add_generation_prompt": new_turn}
    text = job.attempt(lambda messages: job.template.render(messages, asked))
    if strict:
        job.check_written(text)
    return job.encode(text)


def render_chat(chat: Chat, tokenizer: Tokenizer, *, new_turn: bool) -> str:
    """The template's text, which is the same on any day. `new_turn` adds the generation prompt."""
    job = _Job(chat, tokenizer)
    asked = job.variables | {"add_generation_prompt": new_turn}
    return job.attempt(lambda messages: job.template.render(messages, asked)).replace(job._cut, "")


def rest_after(chat: Chat, mark: str, times: int, tokenizer: Tokenizer) -> list[int]:
    """The ids of what follows `mark`, once it has come so many `times`, with the generation prompt."""
    job = _Job(chat, tokenizer)
    asked = job.variables | {"add_generation_prompt": True}
    *before, rest = job.attempt(lambda messages: job.template.render(messages, asked)).split(mark, times)
    if len(before) < times:
        raise ValueError("the chat template writes a reply otherwise for what follows it")
    ends = [token for token in tokenizer.special if mark.endswith(token)]
    return job.encode(max(ends, key=len) + rest)[1:] if ends else job.encode(rest, goes_on=True)


def ends_of(tokenizer: Tokenizer, *, chat: bool) -> set[int]:
    """The ids that end what the model writes."""
    return {tokenizer.eos_id, *tokenizer.settings.get(STOPS, []), *(turn_ends(tokenizer) if chat else ())}


@functools.lru_cache(maxsize=4)
def turn_ends(tokenizer: Tokenizer) -> frozenset[int]:
    """The special tokens with which a model that was tuned on the template ends a reply. It only warns."""
    chat, special = (
        Chat([{"role": role, "content": "Yes"} for role in ("user", "assistant") * 2]),
        tokenizer.special_text,
    )
    try:
        job = _Job(chat, tokenizer)
        rendering = Rendering(job.template, job.messages, job.variables, special)
        spans = rendering.spans({1, 3})
    except ValueError as error:
        warn(f"Replies may run past the end of their turn. With a plain chat of two turns, {error}.")
        return frozenset()
    for start, stop in reversed(spans):  # With no end of its own, the last is no guide.
        reply = rendering.text[start:stop].rstrip()
        if ends := [match[0] for match in special.finditer(reply) if match.end() == len(reply)]:
            return frozenset({tokenizer.special[ends[0]]})
    return frozenset()


class _Job:
    """A chat made ready for its template."""

    def __init__(self, chat: Chat, tokenizer: Tokenizer) -> None:
        self._tokenizer, source = tokenizer, template_source(tokenizer, tools=chat.tools is not None)
        self.template = compiled(source or PLAIN)
        messages, tools = chat.messages, chat.tools
        texts = "\n".join(strings([messages, tools]))
        if len(texts) > RECORD_LIMIT:
            raise ValueError(f"the chat is over the limit of {RECORD_LIMIT >> 20} MiB")
        try:
            texts.encode()
        except UnicodeEncodeError:
            raise ValueError("a message holds half of a surrogate pair, which is not a character") from None
        # Only the template may write special tokens. Where a message spells one, it is encoded in two parts.
        self.spelled, self._cut = tokenizer.count_special([texts]), ""
        if self.spelled:
            used = set(texts)
            self._cut = next(chr(code) for code in reversed(COLOURS) if chr(code) not in used)
            messages, tools = map_strings(self._cut_special, [messages, tools], keys=True)
        self.messages = list(map(_with_reasoning_names, messages))
        names = {key: value for key, value in tokenizer.settings.items() if key.endswith("_token")}
        if source is None:
            names["bos_token"] = "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id])
        own = tokenizer.settings.get(VARIABLES, {}) | (chat.variables or {})
        self.variables = names | {"documents": None} | own | {"tools": tools, "add_generation_prompt": False}

    def attempt(self, render: Callable[[list[Message]], Result]) -> Result:
        """Most templates take a call's arguments as an object. A few add them to a string."""
        try:
            return render(self.messages)
        except Refused as error:
            if not isinstance(error.__cause__, TypeError):
                raise
        return render(list(map(_with_json_arguments, self.messages)))

    def check_roles(self, start: int) -> None:
        """Raises a Doubt if a message from `start` on may be a reply, under a role that nothing knows."""
        for message in self.messages[start:]:
            role = message["role"]
            if role not in ROLES and role not in self.template.literals and message.get("weight", 1):
                raise Doubt(
                    f"the role {role[:40]!r} is unknown, so its message is not taken for a reply",
                    "Name its role 'user', 'assistant', 'system' or 'tool'. To keep the role, and the "
                    f"message out of the loss, give it a 'weight' of 0. {OR_LENIENT}",
                    skippable=True,
                )

    def check_written(self, text: str, rendering: Rendering | None = None) -> None:
        """Raises a Doubt if the template's `text` lacks the tools, a message or a tool call."""
        tools = self.variables["tools"] or []
        if "tools" not in self.template.variables and not all(
            _is_told(tool, self.messages) for tool in tools
        ):
            raise Doubt(
                "the chat template leaves out the list of tools",
                f"{_OTHER_TEMPLATE} To pass over it, add --ignore-field tools (data.ignore_fields=tools).",
            )
        is_plain = rendering or all(
            message["content"].strip() in text and "tool_calls" not in message for message in self.messages
        )
        if not is_plain:
            with suppress(ValueError):  # It rewrites the messages in a way that cannot be followed.
                special = self._tokenizer.special_text
                rendering = self.attempt(lambda chat: Rendering(self.template, chat, self.variables, special))
        if rendering and (lost := rendering.lost()):
            raise Doubt(f"the chat template leaves out {lost}", f"{_OTHER_TEMPLATE} {OR_LENIENT}")

    def encode(self, text: str, *, goes_on: bool = False) -> list[int]:
        first, *rest = text.split(self._cut) if self._cut else [text]
        later = [i for part in rest for i in self._tokenizer.encode_rest(part, special=True).tolist()]
        if goes_on:
            return self._tokenizer.encode_rest(first, special=True).tolist() + later
        return self._tokenizer.encode(first, special=True) + later

    def _cut_special(self, text: str) -> str:
        return self._tokenizer.special_text.sub(lambda match: match[0][0] + self._cut + match[0][1:], text)


def _is_told(tool: dict[str, Any], messages: list[Message]) -> bool:
    """Whether the system's message names the tool, as in chats made for templates that take none."""
    function = tool.get("function")
    name = (function if isinstance(function, dict) else tool).get("name")
    return bool(name) and any(one["role"] == "system" and str(name) in one["content"] for one in messages)


def _with_reasoning_names(message: Message) -> Message:
    """As in transformers, reasoning under any of its names reaches a template that knows only one."""
    reasoning = next((message[name] for name in REASONING if name in message), None)
    return (
        message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}
    )


def _with_json_arguments(message: Message) -> Message:
    def as_json(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(as_json, calls))} if calls else message


_REACH = 64  # A cut in the text changes no more tokens than this.


def token_ranges(
    text: str,
    ids: list[int],
    positions: list[int],
    encode: Callable[[str], list[int]],
    decode: Callable[[list[int]], str],
) -> dict[int, range]:
    """For each position, the token that lies across it, or an empty range where one token ends there.

    The tokens before a position are counted from those before the last one, by encoding only the text around
    the two. Each count is checked against `ids`, the whole text's. Raises ValueError if one is wrong.
    """

    @functools.lru_cache(maxsize=2)
    def between(start: int, stop: int) -> list[int]:
        return ids if stop - start == len(text) else encode(text[start:stop]) if start < stop else []

    ranges = {0: range(0)}
    window = last = count = 0
    for position in sorted({*positions, len(text)} - {0}):
        count -= len(between(window, last))
        count += len(tokens := between(window, position))
        ranges[position] = _locate(ids, count, tokens[-_REACH:], decode)
        window, last = last, position
    if count != len(ids):
        raise ValueError("the tokenizer does not show where the replies are")
    return ranges


def _locate(ids: list[int], count: int, tail: list[int], decode: Callable[[list[int]], str]) -> range:
    """The text up to some position would have `count` tokens, ending in `tail`."""
    if ids[max(0, count - 1) : count] == tail[-1:]:
        return range(count, count)
    # Go back to where the two agree, and then on until the whole text's tokens spell as much.
    back = next(
        (n for n in range(1, min(len(tail), count)) if ids[count - n - 1 : count - n] == [tail[-n - 1]]),
        len(tail),
    )
    start = max(0, count - back)
    wanted = decode(tail[-back:])
    for stop in range(start + 1, min(len(ids), count + _REACH) + 1):
        if (spelled := decode(ids[start:stop])).startswith(wanted):
            return range(stop - (spelled != wanted), stop)
    raise ValueError("the tokenizer does not show where the replies are")
