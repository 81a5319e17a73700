"""From positions in a text to positions among its tokens. tokenizers 1.0 gives no offsets."""

import functools
from collections.abc import Callable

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
