"""Where a record's images stand: as a character in its text, and then as a position among its tokens."""

import copy
import functools
from typing import Any

import numpy as np
import orjson

from treadle.data.chat.encode import encode_chat_prompt
from treadle.data.chat.forms import Chat, read_messages
from treadle.data.chat.template import IMAGE
from treadle.data.images.layout import ImageLayout
from treadle.data.read.fields import Completion
from treadle.data.tokenizer import Tokenizer, added_token
from treadle.errors import InputError
from treadle.terminal import plural

SPELLED = "<image>"
_PARTS = ("image", "image_url", "input_image")


def without_parts(value: Any, named: list[Any]) -> Any:
    """Messages with `<image>` for each image part. `named` gains the images that those parts give."""
    if isinstance(value, list):
        return [without_parts(item, named) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") not in _PARTS:
        return value | {key: without_parts(value[key], named) for key in ("content", "value") if key in value}
    given = next((value[key] for key in ("image", "image_url", "url", "path") if value.get(key)), None)
    if given is not None:
        named.append(given.get("url", given) if isinstance(given, dict) else given)
    return SPELLED


def with_marks(record: Completion | Chat, count: int) -> Completion | Chat:
    """`record` with a mark for each `<image>`. If it has none, `count` marks go before its first prompt.

    Raises ValueError with a reason for a person.
    """
    texts = [one["content"] for one in record.messages] if isinstance(record, Chat) else list(record)
    if any(IMAGE in text for text in texts):
        raise ValueError(f"the text holds U+{ord(IMAGE):X}, which is not a character")
    spelled = sum(text.count(SPELLED) for text in texts)
    if spelled not in (0, count):
        raise ValueError(f"the text has {plural(spelled, 'place')} for {plural(count, 'image')}")
    texts, lead = [text.replace(SPELLED, IMAGE) for text in texts], IMAGE * (count - spelled)
    if isinstance(record, Completion):
        return Completion(lead + texts[0], texts[1])
    first = next((at for at, one in enumerate(record.messages) if one["role"] == "user"), 0)
    texts[first] = lead + texts[first]
    return record._replace(
        messages=[one | {"content": text} for one, text in zip(record.messages, texts, strict=True)]
    )


@functools.lru_cache(maxsize=2)
def marking(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer`, with a new id for the mark. So text is split at an image as at a special token."""
    definition = orjson.loads(tokenizer._definition)
    mark = added_token(IMAGE, tokenizer.vocab_size) | {"special": False}
    definition["added_tokens"] = [*definition["added_tokens"], mark]
    marked = Tokenizer(tokenizer.name, orjson.dumps(definition), copy.copy(tokenizer.settings))
    marked.reads_special = tokenizer.reads_special
    return marked


def places_of(ids: np.ndarray, count: int, tokenizer: Tokenizer) -> np.ndarray:
    """Where the `count` marks are among ids from `marking(tokenizer)`. Raises ValueError with a reason."""
    places = np.flatnonzero(ids == marking(tokenizer).encode(IMAGE)[-1])
    if len(places) != count:
        raise ValueError(f"the chat template or the filter leaves {len(places)} of {plural(count, 'image')}")
    return places


def encode_prompt(
    prompt: str | list[dict[str, Any]], count: int, layout: ImageLayout, tokenizer: Tokenizer
) -> list[int]:
    """The ids of a text or of messages with `count` images, as training has them before the reply."""
    marked = marking(tokenizer)
    try:
        if isinstance(prompt, str):
            record: Any = with_marks(Completion(marked.unframed(prompt, end=False), ""), count)
            ids = [] if marked.bos_id is None else [marked.bos_id]
            ids += marked.encode(record.prompt, special=marked.reads_special)
        else:
            record = with_marks(Chat(read_messages(without_parts(prompt, []), "the prompt")), count)
            ids = encode_chat_prompt(record, marked)
        places = places_of(np.array(ids), count, tokenizer)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"In the prompt, {error}. Change it.") from None
    for place in reversed(places):
        ids[place : place + 1] = layout.ids(tokenizer)
    return ids
