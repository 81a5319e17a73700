"""Prompts and what `score` is asked, to tokens as training would have seen them, and new tokens to text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from treadle.data.chat.encode import encode_chat_prompt, ends_of
from treadle.data.chat.forms import Chat, read_messages
from treadle.data.prompts import text_prompt
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError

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
    given = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(given, list | tuple | range) or not all(
        isinstance(token, int | np.integer) for token in given
    ):
        raise InputError(
            f"{repr(ids)[:40]} is neither text nor token ids. Give a string or a list of integers."
        )
    if wrong := [token for token in given if not 0 <= token < vocab_size]:
        raise InputError(f"The id {wrong[0]} is outside the vocabulary. Use ids from 0 to {vocab_size - 1}.")
    return [*map(int, given)]


def checked_rows(ids: Any, vocab_size: int) -> np.ndarray:
    try:
        tokens = np.asarray(ids)
    except ValueError:
        raise InputError("The rows of ids differ in length. Pad the shorter ones at the end.") from None
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not tokens.size:
        raise InputError("logits takes rows of token ids, such as [lm.tokenizer.encode(text)].")
    checked_ids([tokens.min(), tokens.max()], vocab_size)
    return tokens.astype(np.int32)


def _is_message(one: Any) -> bool:
    return isinstance(one, Mapping) and "role" in one and ("content" in one or "tool_calls" in one)


def encode_requests(
    requests: Iterable[Any], tokenizer: Callable[[], Tokenizer], vocab_size: int, context: int, truncate: bool
) -> list[tuple[list[int], list[int]]]:
    """Pairs of ids that fit the model's `context`. With `truncate`, one that is too long loses its start."""
    pairs = []
    for number, request in enumerate(requests):
        try:
            before, after = _ids(request, tokenizer, vocab_size)
            if len(after) > context:
                raise InputError(
                    f"The continuation has {len(after):,} tokens, and the model's context is {context:,}. "
                    "Score it in parts."
                )
            if not truncate and (length := len(before) + len(after) - 1) > context:
                raise InputError(
                    f"It needs a context of {length:,} tokens, and the model's is {context:,}. Load it with "
                    f"seq_len={length}, or pass truncate=True to leave the start out."
                )
        except InputError as error:
            raise InputError(f"Cannot score request {number}. {error}") from None
        room = context + 1 - len(after)
        pairs.append((before[-room:], after))
    return pairs


def encode_pair(context: str, continuation: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """As lm-evaluation-harness splits them. Text that spells a special token is that token.

    White space at the end of the context goes to the continuation. The two are then encoded together, and the
    continuation's ids are those past the context's own count.
    """
    start = start_of(tokenizer)
    if not context:
        ids = tokenizer.encode(continuation, special=True)
        return [start], ids[1:] if ids[:1] == [start] else ids
    bare = context.rstrip()
    before, whole = (framed(text, tokenizer) for text in (bare, context + continuation))
    # The harness gives up where one side is left with no token.
    rest = context[len(bare) :] + continuation
    return before or [start], whole[len(before) :] or tokenizer.encode_rest(rest, special=True).tolist()


def _ids(request: Any, tokenizer: Callable[[], Tokenizer], vocab_size: int) -> tuple[list[int], list[int]]:
    if not isinstance(request, list | tuple) or len(request) != 2:
        raise InputError('Give a list of pairs, such as [("The sky is", " blue")].')
    context, continuation = (
        require_utf8(side, "text") if isinstance(side, str) else checked_ids(side, vocab_size)
        for side in request
    )
    if isinstance(context, str) and isinstance(continuation, str):
        context, continuation = encode_pair(context, continuation, tokenizer()) if continuation else ([], [])
    elif isinstance(context, str):
        context = framed(context, tokenizer())
    elif isinstance(continuation, str):
        continuation = tokenizer().encode_rest(continuation, special=True).tolist()
    assert isinstance(context, list) and isinstance(continuation, list)
    if not continuation:
        raise InputError("The continuation is empty. Give it a token or more.")
    return context or [start_of(tokenizer())], continuation


def framed(text: str, tokenizer: Tokenizer) -> list[int]:
    """With the tokenizer's start token, if it has one and the text does not bring it."""
    ids = tokenizer.encode(text, special=True)
    return ids if tokenizer.bos_id is None or ids[:1] == [tokenizer.bos_id] else [tokenizer.bos_id, *ids]


def start_of(tokenizer: Tokenizer) -> int:
    """What stands in for an empty context."""
    if tokenizer.bos_id is not None:
        return tokenizer.bos_id
    return tokenizer.special.get(tokenizer.settings.get("bos_token", ""), tokenizer.eos_id)
