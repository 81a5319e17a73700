"""What a chat template writes between the model's reply and its next one. No reply is encoded again.

Each function raises ValueError with a reason for a person.
"""

from contextlib import suppress

from treadle.data.chat.encode import ends_of, render_chat, rest_after
from treadle.data.chat.forms import Chat, Message
from treadle.data.chat.template import Refused
from treadle.data.tokenizer import Tokenizer, any_of

_REPLY, _ANSWER = "TreadleRepliesHere", "TreadleAnswersHere"


def tokens_between(
    prompt: Chat, answer: list[Message], tokenizer: Tokenizer, *, is_closed: bool
) -> list[int]:
    """The end of a reply's turn, the messages of `answer`, and the generation prompt.

    A reply that `is_closed` has drawn its own end token. One that was cut off gets the template's.
    """
    before = prompt.messages[:-1] if prompt.messages[-1]["role"] == "assistant" else prompt.messages
    reply: Message = {"role": "assistant", "content": _REPLY}

    def after(reply: Message) -> list[int]:
        return _after(prompt._replace(messages=[*before, reply, *answer]), len(answer), tokenizer, is_closed)

    if answer[0]["role"] != "tool":
        return after(reply)
    with suppress(Refused, _LeftOut):
        return after(reply)
    # Some templates write a tool's result only after a call, and take the tool's name from that.
    calls = [
        {
            "type": "function",
            "id": message.get("tool_call_id", "call00000"),
            "function": {"name": message.get("name", "tool"), "arguments": {"text": _REPLY}},
        }
        for message in answer
        if message["role"] == "tool"
    ]
    return after({"role": "assistant", "content": "", "tool_calls": calls})


class _LeftOut(ValueError):
    """The template does not write a message."""


def _after(chat: Chat, count: int, tokenizer: Tokenizer, is_closed: bool) -> list[int]:
    """The last `count` messages are the answer. A marked copy shows where the reply's turn ends."""
    *_, reply = earlier = chat.messages[:-count]
    marked = [message | {"content": _ANSWER} for message in chat.messages[-count:]]
    text = render_chat(chat._replace(messages=earlier + marked), tokenizer, new_turn=True)
    _, found, rest = text.rpartition(_REPLY)
    if not found or rest.count(_ANSWER) < count:
        roles = " or ".join(dict.fromkeys(repr(message["role"]) for message in marked))
        raise _LeftOut(
            f"the chat template leaves out a message with the role {roles}, or the reply before it"
        )
    ends = any_of(tokenizer.decode([end]) for end in ends_of(tokenizer, chat=True))
    end = ends.search(rest.partition(_ANSWER)[0])
    closing = rest[: end.end()] if end else ""
    if end and not is_closed:  # What ends the made-up call is no part of the model's reply.
        closing = rest[: end.start()] if "tool_calls" in reply else ""
    return rest_after(chat, _REPLY + closing, text.count(_REPLY + closing), tokenizer)
