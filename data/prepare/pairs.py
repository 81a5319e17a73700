"""A preference pair as one document: the prompt, the chosen reply, the prompt again, the rejected reply.

The mask is 1 on the two replies, and so marks where each side ends. The tokens are TRL's.
"""

from collections import Counter

import numpy as np

from treadle.data.chat.forms import Chat, Message, strings
from treadle.data.chat.pairs import Pair, common_start
from treadle.data.tokenizer import Tokenizer


def encode_pair(
    pair: Pair, tokenizer: Tokenizer, counts: Counter[str], *, strict: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each side is encoded with its prompt. The replies start where either leaves the prompt's tokens."""
    texts = list(strings(pair[:3]))
    if isinstance(pair.prompt, str):
        special, bos = tokenizer.reads_special, [] if tokenizer.bos_id is None else [tokenizer.bos_id]
        wholes = [tokenizer.unframed(pair.prompt + reply) for reply in (pair.chosen, pair.rejected)]
        prompt = bos + tokenizer.encode(tokenizer.unframed(pair.prompt, end=False), special=special)
        sides = [[*bos, *tokenizer.encode(text, special=special), tokenizer.eos_id] for text in wholes]
    else:
        from treadle.data.chat.encode import encode_whole  # Plain text has no need of Jinja.

        prompt, *sides = (
            encode_whole(
                Chat(pair.prompt + reply, 0, *pair[3:]), tokenizer, new_turn=not reply, strict=strict
            )
            for reply in (list[Message](), pair.chosen, pair.rejected)
        )
    shared = min(common_start(prompt, side) for side in sides)
    start = max(1, shared)  # Nothing predicts a row's first token.
    if min(map(len, sides)) <= start:
        raise ValueError("one side of the pair has no token after the prompt")
    ids = np.array(sides[0] + sides[1] + [tokenizer.eos_id] * (sides[1][-1] != tokenizer.eos_id))
    mask = np.zeros(len(ids), bool)
    mask[start : len(sides[0])] = mask[len(sides[0]) :][start : len(sides[1])] = True
    counts["chats"] += not isinstance(pair.prompt, str)
    counts["special_as_text"] += tokenizer.count_special(texts)
    counts["unknown"] += tokenizer.count_unknown(texts, ids)
    return ids, mask
