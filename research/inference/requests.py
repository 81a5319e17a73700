"""What `score` is asked, as token ids."""

from collections.abc import Callable, Iterable
from typing import Any

from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.inference.prompts import checked_ids, require_utf8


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
        require_utf8(each, "text") if isinstance(each, str) else checked_ids(each, vocab_size)
        for each in request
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
