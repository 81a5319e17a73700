"""Fine-tuning records to tokens and a loss mask, which is 1 on what the model should learn to write."""

from collections import Counter
from typing import Any

import numpy as np

from treadle.data.doubt import OR_LENIENT, Doubt
from treadle.data.prepare.pairs import encode_pair
from treadle.data.read.fields import Chat, Completion, Pair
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
