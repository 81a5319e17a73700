"""Fine-tuning records to tokens and a loss mask, which is 1 on what the model should learn to write."""

import functools
import json
import re
from collections.abc import Sequence
from datetime import date
from typing import Any

import numpy as np

from treadle.data.read.fields import Chat, Completion
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
"""For a tokenizer that has no chat template."""
_BREAK = "\ufdd0"  # Unicode keeps this code point for a program's own use.


def encode_completion(record: Completion, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The prompt is encoded alone, as it will be when the model is asked to complete it."""
    prompt = ([] if tokenizer.bos_id is None else [tokenizer.bos_id]) + tokenizer.encode(record.prompt)
    rest = (
        tokenizer.encode_rest(record.completion).tolist()
        if record.prompt
        else tokenizer.encode(record.completion)
    )
    ids = np.array([*prompt, *rest, tokenizer.eos_id])
    return ids, np.arange(len(ids)) >= max(1, len(prompt))


def encode_chat(chat: Chat, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of the chat template. The loss is on each reply and the token that ends its turn.

    Raises ValueError with a reason for a person.
    """
    special = _special_text(tokenizer)
    # Only the template may write special tokens. Where a message spells one, it is encoded in two parts.
    messages = [
        one | {"content": special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], one["content"])}
        for one in chat.messages
    ]
    replies = [
        i for i, one in enumerate(messages) if one["role"] == "assistant" and i >= max(1, chat.first_reply)
    ]
    if not replies:
        raise ValueError(
            "no message with the role 'assistant' follows a prompt, so there is nothing to learn"
        )

    def encode(text: str) -> list[int]:
        first, *rest = text.split(_BREAK)
        later = [i for part in rest for i in tokenizer.encode_rest(part, special=True).tolist()]
        return tokenizer.encode(first, special=True) + later

    whole = _render(messages, chat.tools, tokenizer, prompt=False)
    if special.fullmatch(
        whole.rstrip(), max((found.start() for found in special.finditer(whole)), default=0)
    ):
        whole = whole.rstrip()  # The newline after the last turn's end would come before a second separator.
    ids = encode(whole)
    mask = np.zeros(len(ids) + 1, bool)
    for reply in replies:
        start = _shared(_render(messages[:reply], chat.tools, tokenizer, prompt=True), whole)
        content = messages[reply]["content"].strip()
        found = whole.find(content, start)
        stop = found + len(content) if found >= 0 else start
        # A template may rewrite the content or add tool calls to it. Then the reply runs to the turn's end.
        end = special.search(whole, stop)
        if end and (found < 0 or "tool_calls" in messages[reply] or not whole[stop : end.start()].strip()):
            stop = end.end()
        mask[_shared(encode(whole[:start]), ids) : len(encode(whole[:stop]))] = True
    if ids[-1] != tokenizer.eos_id:
        mask[-1] = messages[-1]["role"] == "assistant" and ids[-1] not in tokenizer.special.values()
        ids.append(tokenizer.eos_id)
    if not mask[1:].any():
        raise ValueError("the chat template leaves out the assistant's replies")
    return np.array(ids), mask[: len(ids)]


def _shared(a: Sequence, b: Sequence) -> int:
    """The length of the start that they share."""
    if b[: len(a)] == a:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))


@functools.lru_cache(maxsize=4)
def _special_text(tokenizer: Tokenizer) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(tokenizer.special, key=len, reverse=True))))


def _render(messages: list[dict[str, Any]], tools: Any, tokenizer: Tokenizer, *, prompt: bool) -> str:
    import jinja2

    names = {key: value for key, value in tokenizer.settings.items() if key.endswith("_token")}
    if tokenizer.chat_template is None:
        names["bos_token"] = "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id])
    template = _compile(tokenizer.chat_template or PLAIN_TEMPLATE)
    try:
        return template.render(messages=messages, tools=tools, add_generation_prompt=prompt, **names)
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template refuses the messages ({error})") from None


@functools.lru_cache(maxsize=4)
def _compile(source: str) -> Any:
    """The template, with the settings and helpers that transformers gives it."""
    import jinja2.sandbox

    def refuse(reason: str) -> None:
        raise jinja2.TemplateError(reason)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # The date is fixed, so that the same records give the same tokens on any day.
    environment.globals.update(raise_exception=refuse, strftime_now=date(2025, 1, 1).strftime)
    # transformers' own tags for marking replies, which are found here without them.
    source = re.sub(
        r"(\{%-?\s*)(end)?generation(\s*-?%\})",
        lambda m: m[1] + ("endif" if m[2] else "if true") + m[3],
        source,
    )
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise InputError(f"The tokenizer's chat template does not compile: {error}. Mend it.") from None
