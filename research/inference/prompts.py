"""Prompts to tokens, as training would have seen them, and new tokens back to text."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.data.chat.encode import encode_chat_prompt, turn_ends
from treadle.data.chat.forms import Chat, read_messages
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.source import STOPS

Prompt = str | Sequence[Mapping[str, Any]]


def is_one_prompt(prompts: Any) -> bool:
    return not isinstance(prompts, list | tuple) or (bool(prompts) and isinstance(prompts[0], Mapping))


def encode_prompt(prompt: Prompt, tokenizer: Tokenizer) -> tuple[list[int], set[int]]:
    """The prompt's ids, and the ids that end what follows it."""
    stops = {tokenizer.eos_id, *tokenizer.settings.get(STOPS, [])}
    if isinstance(prompt, str):
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt is not valid UTF-8. Check the terminal's encoding.") from None
        start = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
        # With nothing to go on, the model starts a document: what follows a separator.
        ids = tokenizer.encode(tokenizer.unframed(prompt, end=False), special=tokenizer.reads_special)
        return start + ids or [tokenizer.eos_id], stops
    if not (isinstance(prompt, list | tuple) and prompt and all(map(_is_message, prompt))):
        raise InputError('A prompt is text, or a list of messages like {"role": "user", "content": "Hello"}.')
    try:
        ids = encode_chat_prompt(Chat(read_messages([*map(dict, prompt)], "prompt")), tokenizer)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"Cannot prompt with these messages: {error}. Change them.") from None
    return ids or [tokenizer.eos_id], stops | turn_ends(tokenizer)


def text_after(prompt: list[int], new: list[int], tokenizer: Tokenizer) -> str:
    """Decoded with the prompt, since some tokenizers drop a space from the start of what they decode."""
    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + new)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new)


def _is_message(one: Any) -> bool:
    return isinstance(one, Mapping) and "role" in one and ("content" in one or "tool_calls" in one)
