"""The forms in which chats are stored, each read as the messages that a chat template takes.

Every function raises ValueError with a reason for a person.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Message = dict[str, Any]

NAMES = ("messages", "conversations", "conversation")
"""Fields that hold a chat, as a list or as its JSON."""
ALPACA = ("instruction", "input", "output")
BESIDE = ("tools", "system", "input", "history", "chat_template_kwargs")
"""Fields that belong to a chat without being named."""
CONTINUE = "continue_final_message"
"""transformers' name for whether a reply that ends a prompt is the start of what the model writes."""
REASONING = ("reasoning_content", "thinking", "reasoning")
ROLES = (
    "system",
    "developer",
    "user",
    "assistant",
    "tool",
    "function",
    "observation",
    "ipython",
    "environment",
)
"""Those that templates know. Any other may be a reply under a name of its own."""

_REPLIES = ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "chatbot", "ai", "function_call")
_SPEAKERS = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(_REPLIES, "assistant"),
    **dict.fromkeys(["observation", "function_response", "function", "tool"], "tool"),
    "system": "system",
}
_UNTRAINED = {"weight": 0, "train": 0, "training": 0, "loss": 0, "loss_mask": 0, "masked": 1}
"""The keys by which tools keep a reply out of the loss, each with the value that does."""
_TEXT_PARTS = ("text", "input_text", "output_text")


class Chat(NamedTuple):
    messages: list[Message]
    first_reply: int = 0
    """Replies before this message are part of the prompt."""
    tools: Any = None
    variables: dict[str, Any] | None = None
    """For the template."""


def read_chat(record: dict[str, Any], fields: tuple[str, ...], *, columnar: bool = False) -> Chat | None:
    """The chat in `fields` of `record`, or None if they hold text.

    A `columnar` format gives each object the keys of all the others, with nulls, which are dropped.
    """
    if len(fields) == len(ALPACA):
        parts = [_alpaca(record, fields)]
    elif isinstance(first := record.get(fields[0]), list):
        parts = [_field(record, name) for name in fields]
        if is_chat(first) and isinstance(record[fields[-1]], str):
            raise ValueError(f"{fields[0]!r} is a list of messages, so {fields[-1]!r} must be one too")
    elif fields[0].lower() in NAMES and not fields[1:] and is_chat(first):
        parts, columnar = [parsed(first, fields[0])], False
    else:
        return None
    clean: Callable[[Any], Any] = _without_nulls if columnar else lambda value: value
    prompt, *rest = (read_messages(clean(part), name) for part, name in zip(parts, fields, strict=False))
    if prompt and (system := _content(record.get("system"), "system")):
        if prompt[0]["role"] != "system":
            prompt.insert(0, {"role": "system", "content": system})
        elif prompt[0]["content"] != system:
            raise ValueError("'system' and the first message give two different system prompts")
    tools = parsed(clean(record.get("tools")), "tools")
    if tools is not None:
        tools = [parsed(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
        if not all(isinstance(tool, dict) for tool in tools):
            raise ValueError("'tools' is not a list of objects")
    variables = parsed(clean(record.get("chat_template_kwargs")), "chat_template_kwargs")
    if not isinstance(variables, dict | None):
        raise ValueError("'chat_template_kwargs' is not an object")
    return Chat(prompt + rest[0] if rest else prompt, len(prompt) if rest else 0, tools, variables)


def is_chat(value: Any) -> bool:
    """Whether `value` is a list of objects, or starts as the JSON of one."""
    if isinstance(value, list):
        return any(isinstance(one, dict) for one in value[:1])
    return isinstance(value, str) and bool(re.match(r"\s*\[\s*(\{|\]\s*$)", value))


def with_input(instruction: str, record: dict[str, Any]) -> str:
    """Alpaca's prompt: the instruction, a blank line, and the input if there is one."""
    given = next((value for name, value in record.items() if name.lower() == "input"), None)
    given = _content(given, "input")
    return f"{instruction}\n\n{given}" if given.strip() and instruction else instruction or given


def read_messages(value: Any, name: str) -> list[Message]:
    """Each with a `role`, a `content` that is text, and any `tool_calls` with their arguments parsed."""
    if not isinstance(value, list) or not all(
        isinstance(one, dict) and isinstance(one.get("role") or one.get("from"), str) for one in value
    ):
        raise ValueError(f"{name!r} is neither text nor a list of messages, each with a role and a content")
    # Templates test for a key's presence, so transformers too drops a message's nulls.
    return [_message({key: item for key, item in one.items() if item is not None}) for one in value]


def strings(value: Any) -> Iterator[str]:
    """Every string in a value from JSON, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from strings(item)


def beyond_content(messages: list[Message]) -> list[str]:
    """The text of the messages' reasoning and tool calls."""
    return list(strings([one.get(key) for one in messages for key in (*REASONING, "tool_calls")]))


def map_strings(change: Callable[[str], str], value: Any, *, keys: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            change(key) if keys else key: map_strings(change, item, keys=keys) for key, item in value.items()
        }
    if isinstance(value, list):
        return [map_strings(change, item, keys=keys) for item in value]
    return change(value) if isinstance(value, str) else value


def _message(one: Message) -> Message:
    if not one.get("role"):  # ShareGPT.
        speaker = one.pop("from").lower()
        if speaker not in _SPEAKERS:
            raise ValueError(
                f"a message is from {speaker[:40]!r}, not from human, gpt, system or observation"
            )
        one["role"] = _SPEAKERS[speaker]
        if "value" in one:
            one["content"] = one.pop("value")
    elif (speaker := one["role"].strip().lower()) in ROLES:  # Or `Assistant` would go untrained.
        one["role"] = speaker
    else:
        one["role"] = _SPEAKERS.get(speaker, one["role"])
    if speaker == "function_call" and one.get("content"):
        one["tool_calls"] = one.pop("content")
    if one.get("refusal") and not one.get("content"):  # OpenAI's.
        one["content"] = one.pop("refusal")
    if "function_call" in one:
        one.setdefault("tool_calls", one.pop("function_call"))
    if calls := parsed(one.pop("tool_calls", None), "tool_calls"):
        one["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if "content" not in one and (others := one.keys() & {"value", "text", "parts"}):
        raise ValueError(f"a message has {min(others)!r} where 'content' belongs")
    if not _is_trained(one):
        one["weight"] = 0
    return one | {"content": _content(one.get("content"), "content")}


def _is_trained(one: Message) -> bool:
    """Whether no key of the message keeps it out of the loss."""
    is_reply = one["role"] == "assistant"
    if is_reply and "mask" in one and "weight" not in one:
        raise ValueError("a reply's 'mask' may mean to train it or not to; give it a 'weight' of 1 or 0")
    marks = {key: one[key] for key in (_UNTRAINED if is_reply else ["weight"]) if key in one}
    for key, value in marks.items():
        if value not in (0, 1):
            raise ValueError(f"a message has the {key} {value!r:.40}, which is neither 0 nor 1")
    return all(value != _UNTRAINED[key] for key, value in marks.items())


def _call(call: Any) -> dict[str, Any]:
    call = parsed(call, "tool_calls")
    if isinstance(call, dict) and not call.get("function"):
        call = {key: call[key] for key in ("id",) if key in call} | {"function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call names no function")
    arguments = function.get("arguments")
    # Other text is an argument as it stands, such as code for an interpreter.
    if arguments is None or (isinstance(arguments, str) and arguments.lstrip()[:1] in "{"):
        arguments = parsed(arguments, "arguments") or {}
    kind = {} if "type" in call else {"type": "function"}
    return kind | call | {"function": function | {"arguments": arguments}}


def _content(value: Any, name: str) -> str:
    if isinstance(value, list):
        return "".join(map(_part, value))
    if not isinstance(value, str | None):
        raise ValueError(f"{name!r} is {type(value).__name__}, not text")
    return value or ""


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise ValueError(f"a message has a part of the type {kind!r:.40} with no text, and only text is read")
    return part["text"]


def _alpaca(record: dict[str, Any], fields: tuple[str, ...]) -> list[Message]:
    instruction, output = (_content(_field(record, name), name) for name in (fields[0], fields[-1]))
    history = parsed(record.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(one, list) and len(one) == 2 for one in history):
        raise ValueError("'history' is not a list of pairs, each an instruction and its output")
    pairs = [*history, [with_input(instruction, record), output]] if output.strip() else []
    return [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _field(record: dict[str, Any], name: str) -> Any:
    if name not in record:
        raise ValueError(f"the record has no field {name!r}")
    return record[name]


def parsed(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{name!r} is a string that is not valid JSON ({error})") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
