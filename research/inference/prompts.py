"""Prompts to tokens, as training would have seen them, and new tokens back to text."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from treadle.data.chat.encode import encode_chat_prompt, turn_ends
from treadle.data.chat.forms import Chat, read_messages
from treadle.data.prompts import text_prompt
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.source import STOPS

Prompt = str | Sequence[Mapping[str, Any]]
Ids = Sequence[int]


def is_one_prompt(prompts: Any) -> bool:
    return not isinstance(prompts, list | tuple) or (bool(prompts) and isinstance(prompts[0], Mapping))


def encode_prompt(prompt: Prompt | Ids, tokenizer: Tokenizer) -> tuple[list[int], set[int]]:
    """The prompt's ids, and the ids that end what follows it."""
    stops = ends_of(tokenizer, chat=False)
    if isinstance(prompt, str):
        return text_prompt(require_utf8(prompt, "prompt"), tokenizer), stops
    if isinstance(prompt, list | tuple | np.ndarray) and len(prompt) and isinstance(prompt[0], Integral):
        return checked_ids(prompt, tokenizer.vocab_size), stops
    if not (isinstance(prompt, list | tuple) and prompt and all(map(_is_message, prompt))):
        raise InputError(
            'A prompt is text, or a list of messages like {"role": "user", "content": "Hello"}. '
            "Give token ids as a list of prompts, [ids]."
        )
    try:
        ids = encode_chat_prompt(Chat(read_messages([*map(dict, prompt)], "prompt")), tokenizer)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"Cannot prompt with these messages: {error}. Change them.") from None
    return ids or [tokenizer.eos_id], ends_of(tokenizer, chat=True)


def ends_of(tokenizer: Tokenizer, *, chat: bool) -> set[int]:
    """The ids that end what the model writes."""
    return {tokenizer.eos_id, *tokenizer.settings.get(STOPS, []), *(turn_ends(tokenizer) if chat else ())}


def text_after(prompt: list[int], new: list[int], tokenizer: Tokenizer) -> str:
    """Decoded with the prompt, since some tokenizers drop a space from the start of what they decode."""
    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + new)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new)


def require_utf8(text: str, what: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"The {what} is not valid UTF-8. Check the encoding of its file or terminal."
        ) from None
    return text


def checked_ids(ids: Any, vocab_size: int) -> list[int]:
    found = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(found, list | tuple | range) or not all(
        isinstance(each, int | np.integer) for each in found
    ):
        raise InputError(
            f"{repr(ids)[:40]} is neither text nor token ids. Give a string or a list of integers."
        )
    if wrong := [each for each in found if not 0 <= each < vocab_size]:
        raise InputError(f"The id {wrong[0]} is outside the vocabulary. Use ids from 0 to {vocab_size - 1}.")
    return [*map(int, found)]


def _is_message(one: Any) -> bool:
    return isinstance(one, Mapping) and "role" in one and ("content" in one or "tool_calls" in one)
