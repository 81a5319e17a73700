"""Trains a byte-level BPE tokenizer. rustbpe learns the merges, since tokenizers 1.0 has no trainers."""

import itertools
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from treadle.data.chat.forms import Chat, beyond_content
from treadle.data.prepare.account import some
from treadle.data.read.fields import Completion, Pair
from treadle.data.read.raw import Fault, Piece
from treadle.data.read.readers import open_reader
from treadle.data.read.sources import Sources
from treadle.data.rules import STRICT, Rules
from treadle.data.tokenizer import BYTE_CHARACTERS, END_OF_TEXT, Tokenizer, added_token
from treadle.errors import InputError, TreadleError
from treadle.storage import Location, storage_of
from treadle.storage.outputs import check_outside_checkpoints
from treadle.terminal import plural, warn

# GPT-4's rule for words, in the form that Llama 3 uses. No token lies across two words.
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LARGEST = 2**24
_AT_ONCE = 128  # Texts, of up to a megabyte each, that the library holds.


def train_tokenizer(
    sources: Sources,
    out: Location,
    vocab_size: int,
    *,
    special: Sequence[str] = (),
    text_field: str | None = None,
    skip_bad: bool = False,
    rules: Rules = STRICT,
) -> dict[str, int]:
    """Writes the tokenizer to `out`, and returns its `vocab_size` and the `characters` it was trained on.

    Its ids are the 256 bytes, the merges, the end-of-text token and then `special`: `vocab_size` in all.
    """
    special = list(dict.fromkeys([END_OF_TEXT, *special]))
    if not 256 + len(special) <= vocab_size <= LARGEST:
        raise InputError(
            f"--vocab-size is {vocab_size:,}. Give from {256 + len(special)} (the bytes and "
            f"{plural(len(special), 'special token')}) to {LARGEST:,}."
        )
    if short := [token for token in special if len(token) < 2 or token.isspace()]:
        raise InputError(f"{short[0]!r} is too plain for a special token. Give one such as <|im_start|>.")
    check_outside_checkpoints(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out, or remove it.")
    try:
        import rustbpe
    except ImportError:
        raise InputError("Training a tokenizer needs rustbpe. Run `pip install rustbpe`.") from None
    try:  # Before the training, which may be long.
        (partial := storage_of(out).staging(out.resolve())).mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    try:
        trainer = rustbpe.Tokenizer()
        counts: Counter[str] = Counter()
        texts = _texts(sources, text_field, skip_bad, rules, counts)
        trainer.train_from_iterator(texts, vocab_size - len(special), buffer_size=_AT_ONCE, pattern=PATTERN)
        if not counts["characters"]:
            raise InputError(f"{sources.name} holds no text. Check the path.")
        ranked = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
        tokenizer = _tokenizer(str(out), [bytes(token) for token, _ in ranked], special)
        try:
            tokenizer.save(partial)
            storage_of(out).publish(partial, out.resolve())
        except OSError as error:
            raise TreadleError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if tokenizer.vocab_size < vocab_size:
        warn(f"The text gives only {tokenizer.vocab_size:,} of the {vocab_size:,} tokens. Add text for more.")
    return {"vocab_size": tokenizer.vocab_size, "characters": counts["characters"]}


def _texts(
    sources: Sources, text_field: str | None, skip_bad: bool, rules: Rules, counts: Counter[str]
) -> Iterator[str]:
    """What `prepare` would read. Of chats, that is the messages' own text, without a template's."""
    left_out = {reason: list(paths) for reason, paths in sources.left_out.items()}
    for file in sources.files:
        piece = Piece(file.path, file.size)
        if file.left_out or (reader := open_reader(piece, rules)) is None:
            left_out.setdefault(file.left_out or "binary files", []).append(str(file.path))
            continue
        for item in reader.read(text_field):
            if isinstance(item, Fault):
                item.refuse(piece, reader.unit, skip_bad=skip_bad)
                counts["skipped"] += 1
                continue
            for text in _written(item):
                counts["characters"] += len(text)
                yield text
        file.check_unchanged()
    for reason, paths in left_out.items():
        warn(f"Left out as {reason}: {some(paths)}.")
    if counts["skipped"]:
        warn(f"Skipped {plural(counts['skipped'], 'broken record')}.")


def _written(item: Any) -> list[str]:
    if isinstance(item, Pair):
        return [
            text for part in item[:3] for text in ([part] if isinstance(part, str) else _written(Chat(part)))
        ]
    if isinstance(item, Chat):
        return [message["content"] for message in item.messages] + beyond_content(item.messages)
    return list(item) if isinstance(item, Completion) else [item.text]


def _tokenizer(name: str, tokens: list[bytes], special: list[str]) -> Tokenizer:
    pieces = dict.fromkeys("".join(BYTE_CHARACTERS[byte] for byte in token) for token in tokens)
    ids = {piece: index for index, piece in enumerate(pieces)}
    if taken := [token for token in special if token in ids]:
        raise InputError(f"{taken[0]} is an ordinary token of this text. Give one such as <|im_start|>.")
    # The library gives only each token's rank, so any two tokens that spell it merge at that rank.
    lengths = sorted({len(piece) for piece in ids})
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in ids
        for cut in itertools.takewhile(len(piece).__gt__, lengths)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    words = {"type": "Split", "pattern": {"Regex": PATTERN}, "behavior": "Isolated", "invert": False}
    definition = {
        "version": "1.0",
        "added_tokens": [added_token(token, len(ids) + index) for index, token in enumerate(special)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, level]},
        "decoder": level,
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": True},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
    return Tokenizer(name, orjson.dumps(definition), settings | {"clean_up_tokenization_spaces": False})
