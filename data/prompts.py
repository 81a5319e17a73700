"""Records that hold a prompt for the model to complete. They are kept whole, in memory."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treadle.data.chat.encode import encode_chat_prompt
from treadle.data.chat.forms import is_chat
from treadle.data.config import DataConfig
from treadle.data.prepare.account import some, warn_of_splits
from treadle.data.read.base import Records
from treadle.data.read.fields import Chat, document
from treadle.data.read.raw import Fault, Piece
from treadle.data.read.readers import open_reader
from treadle.data.read.sources import Sources, find_sources
from treadle.data.sampling.order import epoch_keys, permute
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.terminal import plural, warn

MOST_BYTES = 10**9
MOST_HELD = 1000  # Prompts held out of a source. Each costs a completion at every evaluation.


class Prompt(NamedTuple):
    ids: np.ndarray
    chat: bool
    record: dict[str, Any]
    place: str
    """Its file and line."""

    @property
    def key(self) -> bytes:
        """The same for prompts that the model cannot tell apart."""
        return self.ids.tobytes()


@dataclass(frozen=True)
class Prompts:
    """One source. It has as much of `Rows` as the sample order needs."""

    items: list[Prompt]
    masked = True

    @property
    def count(self) -> int:
        return len(self.items)

    @property
    def tokens(self) -> int:
        return sum(len(each.ids) for each in self.items)

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return rows

    @cached_property
    def identity(self) -> str:
        """A hash of the tokens and of the records, whose other fields bear on the rewards."""
        digest = hashlib.sha256()
        for each in self.items:
            digest.update(each.key + ascii(sorted(each.record.items())).encode())
        return digest.hexdigest()

    def shuffled(self) -> "Prompts":
        """In a fixed order whose start is a fair sample."""
        return Prompts([self.items[at] for at in _order(self.count, "validation")])

    def split(self, fraction: float, name: str) -> tuple["Prompts", "Prompts"]:
        """Those to train on and those held out. The copies of a prompt stay on one side."""
        distinct = list(dict.fromkeys(each.key for each in self.items))
        if len(distinct) < 2:
            raise InputError(
                f"{name} has one prompt, and validation needs another. Add more, or set data.holdout=0."
            )
        count = min(max(1, round(len(distinct) * fraction)), MOST_HELD)
        held = {distinct[at] for at in _order(len(distinct), "holdout")[:count]}
        train, rest = ([each for each in self.items if (each.key in held) == side] for side in (0, 1))
        return Prompts(train), Prompts(rest)


def text_prompt(text: str, tokenizer: Tokenizer) -> list[int]:
    """As training would have seen it. With nothing to go on, the model starts a document."""
    start = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    ids = tokenizer.encode(tokenizer.unframed(text, end=False), special=tokenizer.reads_special)
    return start + ids or [tokenizer.eos_id]


def open_prompts(
    config: DataConfig, tokenizer: Tokenizer, seq_len: int, room: int
) -> tuple[dict[str, Prompts], dict[str, Prompts]]:
    """The sources and the validation sets, by name. A completion may want `room` tokens of a row."""

    def read(given: Any) -> dict[str, Prompts]:
        named = sorted(given.items()) if isinstance(given, dict) else [("", given)]
        paths: dict[str, Any] = {name: getattr(each, "path", each) for name, each in named}
        return {name: read_prompts(path, config, tokenizer, seq_len, room) for name, path in paths.items()}

    train, held = read(config.train), read(config.validation or {})
    if config.validation is None and config.holdout:
        for name, whole in train.items():
            train[name], held[name] = whole.split(config.holdout, f"data.train.{name}".rstrip("."))
    trained = {each.key for source in train.values() for each in source.items}
    if seen := [each for source in held.values() for each in source.items if each.key in trained]:
        warn(
            f"{len(seen):,} of the validation prompts are training prompts too, so their scores will "
            f"flatter. The first is at {seen[0].place}."
        )
    return train, held


def read_prompts(path: str, config: DataConfig, tokenizer: Tokenizer, seq_len: int, room: int) -> Prompts:
    """It leaves out those that fill a row, and warns of those that leave less than `room` tokens of it."""
    found, faults = [], []
    for item in _read(find_sources([path]), config.text_field or "prompt", tokenizer):
        if isinstance(item, Prompt):
            found.append(item)
        elif config.skip_bad:
            faults.append(item)
        else:
            raise InputError(f"{item}. Fix it, or set data.skip_bad=true to leave such records out.")
    if faults:
        warn(f"Skipped {plural(len(faults), 'broken record')}. The first: {faults[0]}.")
    if not found:
        raise InputError(f'{path} has no prompt. Give records such as {{"prompt": "2+2=", "answer": "4"}}.')
    fitting = [each for each in found if len(each.ids) <= seq_len]
    fix = f"seq_len={max(len(each.ids) for each in found) + room - 1} would fit them all."
    if not fitting:
        raise InputError(f"In {path}, every prompt is longer than seq_len={seq_len}. {fix}")
    if long := len(found) - len(fitting):
        warn(f"{long:,} of {len(found):,} prompts in {path} are left out, since each fills a row. {fix}")
    if tight := sum(len(each.ids) + room > seq_len + 1 for each in fitting):
        warn(f"{tight:,} of {len(found):,} prompts in {path} leave room for under {room:,} tokens. {fix}")
    return Prompts(fitting)


def _read(sources: Sources, field: str, tokenizer: Tokenizer) -> Iterator[Prompt | str]:
    """Each record's prompt, or its place and what is wrong with it."""
    if sum(file.size for file in sources.files) > MOST_BYTES:
        raise InputError(f"{sources.name} is over 1 GB, and each process holds all prompts. Give fewer.")
    warn_of_splits(sources)
    for file in sources.files:
        reader = None if file.left_out else open_reader(Piece(file.path, file.size))
        if not isinstance(reader, Records):
            if file.named:
                raise InputError(f"{file.path} holds no records. Give prompts as JSON Lines, CSV or Parquet.")
            sources.leave_out(file.path, file.left_out or "files without records")
            continue
        for item in reader.values():
            place = f"{file.path}, {reader.unit} {item.line if isinstance(item, Fault) else item[0]}"
            try:
                if isinstance(item, Fault):
                    raise ValueError(item.reason + ", which hides the records after it" * item.hides)
                if not reader.typed and not any(item[1].values()):  # A spreadsheet's blank row.
                    continue
                ids, chat = _encoded(item[1], field, tokenizer, reader.unit == "row")
                yield Prompt(np.array(ids, "<u4"), chat, item[1], place)
            except ValueError as error:
                yield f"{place}: {error}"
    for reason, paths in sources.left_out.items():
        warn(f"Left out as {reason}: {some(paths)}.")


def _encoded(record: Any, field: str, tokenizer: Tokenizer, columnar: bool) -> tuple[list[int], bool]:
    """The ids, and whether it is a chat. Raises ValueError with a reason for a person."""
    if not isinstance(record, dict):
        raise ValueError("the record is not an object")
    if record.get("image") or record.get("images"):
        raise ValueError("the record has an image, and prompts are text only")
    name = field if field in record else next((each for each in record if each.lower() == field), None)
    if name is None:
        listed = ", ".join(each[:40] for each in list(record)[:30]) or "none"
        raise ValueError(
            f"the record has no field {field!r} (it has {listed}; data.text_field names another)"
        )
    if isinstance(record[name], str) and is_chat(record[name]) and '"role"' in record[name]:
        record, name = record | {"messages": record[name]}, "messages"  # A table holds a chat as its JSON.
    prompt = document(record, (name,), columnar=columnar)
    if not (prompt.messages if isinstance(prompt, Chat) else prompt):
        raise ValueError(f"{name!r} is empty")
    if isinstance(prompt, Chat):
        return encode_chat_prompt(prompt, tokenizer, today=False), True
    return text_prompt(str(prompt), tokenizer), False


def _order(count: int, name: str) -> list[int]:
    return permute(np.arange(count), count, epoch_keys(0, name, np.zeros(1))).tolist()
