"""Records that hold a prompt for the model to complete. They are kept whole, in memory."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treadle.data.chat.encode import encode_chat_prompt, turn_ends
from treadle.data.chat.forms import CONTINUE, NAMES, Chat, Message, strings
from treadle.data.chat.options import VARIABLES
from treadle.data.config import DataConfig
from treadle.data.prepare.account import some, warn_of_splits
from treadle.data.prepare.finetuning import check_unformatted, warn_of_spelled
from treadle.data.read.base import Records
from treadle.data.read.fields import Document
from treadle.data.read.raw import Fault, Piece
from treadle.data.read.readers import open_reader
from treadle.data.read.sources import Sources, find_sources
from treadle.data.rules import Doubt
from treadle.data.sampling.order import epoch_keys, permute
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.terminal import plural, say, warn

MOST_BYTES = 10**9
MOST_HELD = 1000  # Prompts held out of a source. Each costs a completion at every evaluation.


class Posing(NamedTuple):
    """How a record's prompt is put to the model."""

    chat: bool = False
    """Whether text becomes the user's message."""
    system: str | None = None
    """For a chat that has no system message."""


AS_GIVEN = Posing()


class Prompt(NamedTuple):
    ids: np.ndarray
    chat: bool
    record: dict[str, Any]
    place: str
    """Its file and line."""
    asked: Chat | str = ""
    """What the ids stand for."""

    @property
    def messages(self) -> list[Message]:
        """A new list. Text is the user's message."""
        return (
            [{"role": "user", "content": self.asked}]
            if isinstance(self.asked, str)
            else [*self.asked.messages]
        )

    @property
    def is_begun(self) -> bool:
        """Whether it ends with the start of the reply."""
        if isinstance(self.asked, str) or self.asked.messages[-1]["role"] != "assistant":
            return False
        return (self.asked.variables or {}).get(CONTINUE) is True

    @property
    def key(self) -> bytes:
        """The same for prompts that the model cannot tell apart."""
        return self.ids.tobytes()


@dataclass(frozen=True)
class Prompts:
    """One source. It has as much of `Source` as the sample order needs."""

    items: list[Prompt]
    unscored: frozenset[bytes] = frozenset()
    """The keys of those that are left out of validation, since they are trained on."""

    @property
    def count(self) -> int:
        return len(self.items)

    @property
    def tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.items)

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return rows

    @cached_property
    def identity(self) -> str:
        """A hash of the tokens and of the records, whose other fields bear on the rewards."""
        digest = hashlib.sha256()
        for prompt in self.items:
            digest.update(prompt.key + ascii(sorted(prompt.record.items())).encode())
        return digest.hexdigest()

    def shuffled(self) -> "Prompts":
        """Those that are scored, in a fixed order whose start is a fair sample."""
        ordered = (self.items[at] for at in _order(self.count, "validation"))
        return Prompts([prompt for prompt in ordered if prompt.key not in self.unscored])

    def split(self, fraction: float, name: str) -> tuple["Prompts", "Prompts"]:
        """Those to train on and those held out. The copies of a prompt stay on one side."""
        distinct = list(dict.fromkeys(prompt.key for prompt in self.items))
        if len(distinct) < 2:
            raise InputError(
                f"{name} has one prompt, and validation needs another. Add more, or set data.holdout=0."
            )
        count = min(max(1, round(len(distinct) * fraction)), MOST_HELD)
        held = {distinct[at] for at in _order(len(distinct), "holdout")[:count]}
        train, rest = ([prompt for prompt in self.items if (prompt.key in held) == side] for side in (0, 1))
        return Prompts(train), Prompts(rest)


def text_prompt(text: str, tokenizer: Tokenizer) -> list[int]:
    """As training would have seen it. With nothing to go on, the model starts a document."""
    start = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    ids = tokenizer.encode(tokenizer.unframed(text, end=False), special=tokenizer.reads_special)
    return start + ids or [tokenizer.eos_id]


def open_prompts(
    config: DataConfig, tokenizer: Tokenizer, seq_len: int, room: int, posing: Posing = AS_GIVEN
) -> tuple[dict[str, Prompts], dict[str, Prompts]]:
    """The sources and the validation sets, by name. A completion may want `room` tokens of a row."""

    def read(given: Any) -> dict[str, Prompts]:
        named = sorted(given.items()) if isinstance(given, dict) else [("", given)]
        paths: dict[str, Any] = {name: getattr(source, "path", source) for name, source in named}
        return {
            name: read_prompts(path, config, tokenizer, seq_len, room, posing) for name, path in paths.items()
        }

    train, held = read(config.train), read(config.validation or {})
    if config.validation is None and config.holdout:
        for name, whole in train.items():
            train[name], held[name] = whole.split(config.holdout, f"data.train.{name}".rstrip("."))
    trained = {prompt.key for source in train.values() for prompt in source.items}
    scored = {name: _without_leaks(source, trained, config) for name, source in held.items()}
    return train, {name: source for name, source in scored.items() if source}


def _without_leaks(held: Prompts, trained: set[bytes], config: DataConfig) -> Prompts | None:
    """`held`, scoring no prompt that is trained on. None if it was held out, and no other is left."""
    leaked = [prompt for prompt in held.items if prompt.key in trained]
    if not leaked:
        return held
    problem = (
        f"{len(leaked):,} of the validation prompts are training prompts too (the first is at "
        f"{leaked[0].place})"
    )
    if config.score_leaked:
        warn(f"{problem}, and data.score_leaked=true scores them.")
        return held
    if len(leaked) == held.count and config.validation is not None:
        raise InputError(
            f"{problem}, so none is left to validate on. Give other validation data, or set "
            "data.score_leaked=true to score what is trained on."
        )
    say(f"{problem}, and so are not scored.")
    unscored = frozenset(prompt.key for prompt in leaked)
    return replace(held, unscored=unscored) if len(leaked) < held.count else None


def read_prompts(
    path: str, config: DataConfig, tokenizer: Tokenizer, seq_len: int, room: int, posing: Posing = AS_GIVEN
) -> Prompts:
    """It leaves out those that fill a row, and warns of those that leave less than `room` tokens of it."""
    prompts = list(_read(find_sources([path]), config, tokenizer, posing))
    if not prompts:
        raise InputError(f'{path} has no prompt. Give records such as {{"prompt": "2+2=", "answer": "4"}}.')
    fitting = [prompt for prompt in prompts if len(prompt.ids) <= seq_len]
    fix = f"seq_len={max(len(prompt.ids) for prompt in prompts) + room - 1} would fit them all."
    if not fitting:
        raise InputError(f"In {path}, every prompt is longer than seq_len={seq_len}. {fix}")
    if long := len(prompts) - len(fitting):
        lost = f"{long:,} of {len(prompts):,} prompts in {path}"
        if long / len(prompts) > config.max_lost:
            raise InputError(
                f"{lost} would be left out, since each fills a row. {fix} "
                f"To lose them, set data.max_lost={math.ceil(100 * long / len(prompts)) / 100:g}."
            )
        warn(f"{lost} are left out, since each fills a row. {fix}")
    if tight := sum(len(prompt.ids) + room > seq_len + 1 for prompt in fitting):
        warn(f"{tight:,} of {len(prompts):,} prompts in {path} leave room for under {room:,} tokens. {fix}")
    return Prompts(fitting)


def _read(sources: Sources, config: DataConfig, tokenizer: Tokenizer, posing: Posing) -> Iterator[Prompt]:
    warn_of_splits(sources, strict=config.strict)
    readers = _open_readers(sources, config)
    skipped, spelled, answered = [], 0, 0
    for reader in readers:
        for item in reader.read_prompts(config.text_field, as_chats=posing.chat):
            if not isinstance(item, Fault):
                prompt, record = item
                try:
                    asked = _asked(prompt, reader.fields[0], tokenizer, posing.system, strict=config.strict)
                    ids, chat = _encoded(asked, tokenizer, strict=config.strict)
                except InputError:
                    raise
                except ValueError as error:
                    item = Fault.of(reader.line, error)
                else:
                    spelled += tokenizer.count_special(list(strings(prompt)))
                    answered += isinstance(prompt, Chat) and prompt.messages[-1]["role"] == "assistant"
                    place = f"{reader.piece.path}, {reader.unit} {reader.line}"
                    yield Prompt(np.array(ids, "<u4"), chat, record, place, asked)
                    continue
            item.refuse(reader.piece, reader.unit, skip_bad=config.skip_bad)
            hidden = ", which hides the records after it" if item.hides else ""
            skipped.append(item.describe(reader.piece, reader.unit) + hidden)
        if doubt := reader.summary().get("doubt"):
            warn(f"{doubt}: {reader.piece.path}.")
    for reason, paths in sources.left_out.items():
        warn(f"Left out as {reason}: {some(paths)}.")
    if skipped:
        warn(f"Skipped {plural(len(skipped), 'broken record')}. The first: {skipped[0]}.")
    if answered and not config.strict:
        warn(f"{answered:,} of the prompts end with a reply, which data.strict=false leaves in them.")
    if spelled:
        warn_of_spelled(spelled)


def _open_readers(sources: Sources, config: DataConfig) -> list[Records]:
    """Those of the files of records. Too large a source is refused before any record is parsed."""
    readers = []
    for file in sources.files:
        reader = None if file.left_out else open_reader(Piece(file.path, file.size), config.rules)
        if isinstance(reader, Records):
            readers.append(reader)
        elif file.named:
            raise InputError(f"{file.path} holds no records. Give prompts as JSON Lines, CSV or Parquet.")
        else:
            sources.leave_out(file.path, file.left_out or "files without records")
    stored = sum(reader.piece.size for reader in readers)
    sizes = (size for reader in readers for size in reader.sizes()) if config.strict else ()
    if stored > MOST_BYTES or any(total > MOST_BYTES for total in itertools.accumulate(sizes)):
        raise InputError(
            f"{sources.name} is over {MOST_BYTES / 1e9:g} GB uncompressed, and each process holds all "
            "prompts. Give fewer."
        )
    return readers


def _asked(
    prompt: Document, field: str, tokenizer: Tokenizer, system: str | None, *, strict: bool
) -> Chat | str:
    if isinstance(prompt, str):
        return prompt
    assert isinstance(prompt, Chat)
    chat = _unanswered(prompt, field, tokenizer) if strict else _as_it_stands(prompt)
    if not system or chat.messages[0]["role"] in ("system", "developer"):
        return chat
    return chat._replace(messages=[{"role": "system", "content": system}, *chat.messages])


def _encoded(prompt: Chat | str, tokenizer: Tokenizer, *, strict: bool) -> tuple[list[int], bool]:
    """The ids, and whether they open a chat's turn. Raises ValueError with a reason for a person."""
    if isinstance(prompt, Chat):
        return encode_chat_prompt(prompt, tokenizer, today=False, strict=strict), True
    ids = text_prompt(prompt, tokenizer)
    if not strict:
        return ids, False
    check_unformatted([prompt], tokenizer)
    is_formatted = tokenizer.reads_special and tokenizer.chat_template is not None
    return ids, is_formatted and not turn_ends(tokenizer).isdisjoint(ids)


def _unanswered(chat: Chat, field: str, tokenizer: Tokenizer) -> Chat:
    """The chat without the answer that ends it, unless that is the start of one, to be continued."""
    roles = [message["role"] for message in chat.messages]
    if roles[-1] != "assistant":
        return chat
    continues = (tokenizer.settings.get(VARIABLES, {}) | (chat.variables or {})).get(CONTINUE)
    if continues is None and field.rpartition(".")[2].lower() not in NAMES:  # Those hold whole chats.
        raise Doubt(
            "the prompt ends with a reply, which may be its answer or the start of one",
            f"To leave such replies out, set data.chat.variables.{CONTINUE}=false. For the model to go on "
            "from them, set it to true.",
        )
    if str(continues).lower() not in ("none", "true", "false"):
        raise ValueError(f"{CONTINUE} is {continues!r:.40}, which is neither true nor false")
    if str(continues).lower() == "true":  # A table's cell is text.
        return chat._replace(variables=(chat.variables or {}) | {CONTINUE: True})
    if "user" not in roles:
        raise ValueError("the prompt has a reply, and no message from the user before it")
    return chat._replace(messages=chat.messages[: len(roles) - roles[::-1].index("user")])


def _as_it_stands(chat: Chat) -> Chat:
    """The chat with all its messages closed, whatever its record asks for."""
    return chat._replace(variables={k: v for k, v in (chat.variables or {}).items() if k != CONTINUE})


def _order(count: int, name: str) -> list[int]:
    return permute(np.arange(count), count, epoch_keys(0, name, np.zeros(1))).tolist()
