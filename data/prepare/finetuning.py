"""Fine-tuning records to tokens and a loss mask, which is 1 on what the model should learn to write."""

from collections import Counter
from typing import Any

import numpy as np

from treadle.data.chat.forms import Chat, Message, strings
from treadle.data.chat.pairs import Pair, common_start
from treadle.data.read.fields import Completion
from treadle.data.rules import OR_LENIENT, Doubt
from treadle.data.store.dataset import warn_if_outdated
from treadle.data.tokenizer import Tokenizer
from treadle.terminal import plural, warn

COUNTS = ("messages_left_out", "messages_cut", "tools_left_out", "unknown_roles", "special_as_text")
"""What `warn_of_chats` reads from a manifest."""
AS_TOKENS = "To read them as tokens, add --special-tokens (data.special_tokens=true in a config)."


def encode_record(
    record: Completion | Chat | Pair, tokenizer: Tokenizer, counts: Counter[str], *, strict: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Adds to the account's `counts`. Raises ValueError with a reason for a person."""
    if strict and isinstance(record[0], str):
        check_unformatted(list(record[:3]), tokenizer)
    if isinstance(record, Pair):
        return encode_pair(record, tokenizer, counts, strict=strict)
    if isinstance(record, Chat):
        from treadle.data.chat.encode import encode_chat  # Plain text has no need of Jinja.

        ids, mask = encode_chat(record, tokenizer, counts, strict=strict)
        texts = [message["content"] for message in record.messages]
    else:
        (ids, mask), texts = encode_completion(record, tokenizer), list(record)
        counts["special_as_text"] += tokenizer.count_special(texts)
    counts["unknown"] += tokenizer.count_unknown(texts, ids)
    return ids, mask


def check_unformatted(texts: list[Any], tokenizer: Tokenizer) -> None:
    """Raises a Doubt if a template wrote `texts`, and its special tokens would be read as plain text."""
    if tokenizer.count_special(texts) and tokenizer.count_formatted(texts):
        spelled = tokenizer.special_text.findall("\n".join(texts))[0]
        raise Doubt(
            f"the text is formatted with special tokens such as {spelled}, which would be spelled out",
            f"{AS_TOKENS} {OR_LENIENT}",
        )


def encode_completion(record: Completion, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The prompt is encoded alone, as it will be when the model is asked to complete it."""
    asked, answer = (
        tokenizer.unframed(record.prompt, end=False),
        tokenizer.unframed(record.completion, start=False),
    )
    special = tokenizer.reads_special
    prompt = ([] if tokenizer.bos_id is None else [tokenizer.bos_id]) + tokenizer.encode(
        asked, special=special
    )
    rest = (
        tokenizer.encode_rest(answer, special=special).tolist()
        if asked
        else tokenizer.encode(answer, special=special)
    )
    ids = np.array([*prompt, *rest, tokenizer.eos_id])
    return ids, np.arange(len(ids)) >= max(1, len(prompt))


def warn_of_chats(manifest: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Warns of what a template or a special token did to the text."""
    warn_if_outdated(manifest, "these records")
    if manifest["chats"] and not tokenizer.chat_templates:
        warn("The tokenizer has no chat template, so messages are written as role, colon, newline, content.")
    if count := manifest.get("messages_left_out"):
        warn(f"In {plural(count, 'place')}, the template left a message out.")
    if count := manifest.get("messages_cut"):
        warn(f"In {plural(count, 'message')}, the template left text out, such as reasoning or a tool call.")
    if count := manifest.get("tools_left_out"):
        warn(f"In {plural(count, 'chat')}, the template left the list of tools out.")
    if count := manifest.get("unknown_roles"):
        warn(
            f"In {plural(count, 'message')}, the role is unknown, so the text is not under the loss. "
            "Give each reply the role 'assistant'."
        )
    if count := manifest.get("special_as_text"):
        warn_of_spelled(count)


def warn_of_spelled(count: int) -> None:
    warn(
        f"The text spells a special token {plural(count, 'time')}, and each was read as plain text. "
        f"{AS_TOKENS}"
    )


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
    end = [] if sides[1][-1] == tokenizer.eos_id else [tokenizer.eos_id]
    ids = np.array(sides[0] + sides[1] + end)
    mask = np.zeros(len(ids), bool)
    mask[start : len(sides[0])] = mask[len(sides[0]) :][start : len(sides[1])] = True
    counts["chats"] += not isinstance(pair.prompt, str)
    counts["special_as_text"] += tokenizer.count_special(texts)
    counts["unknown"] += tokenizer.count_unknown(texts, ids)
    return ids, mask
