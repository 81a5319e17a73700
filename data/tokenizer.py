"""Tokenizers: `byte`, and any tokenizer.json through tokenizers 1.0 or 0.2x."""

import copy
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import orjson

from treadle.data.download import download, is_hub_name
from treadle.errors import InputError
from treadle.storage import Location, locate, read_json, write_json, write_whole
from treadle.terminal import warn

END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>", "[SEP]")
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _NAMED_TEMPLATES,
]

# The character that stands for each byte in a byte-level vocabulary.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_CHARACTERS = [chr(byte if byte in _VISIBLE else 256 + _HIDDEN.index(byte)) for byte in range(256)]


class Tokenizer:
    """Text to token ids and back. Get one from `load_tokenizer`."""

    vocab_size: int
    eos_id: int
    """The separator that ends each document."""
    bos_id: int | None
    """The id that starts each document, where the tokenizer calls for one."""
    identity: str
    """A hash of all that decides the ids of a text, wherever the files lie."""
    reads_special = False
    """Whether text that spells a special token, in documents and prompts, is read as that token."""
    earlier: tuple["Tokenizer", ...] = ()
    """Those that a run had before this one, oldest first. Their ids mean the same in it."""

    def __init__(self, name: str, definition: bytes, settings: dict[str, Any]) -> None:
        """`definition` is the content of a tokenizer.json, and `settings` that of a tokenizer_config.json."""
        self.name, self._definition, self.settings = name, definition, settings
        parsed = orjson.loads(definition)
        model, added = parsed["model"], parsed.get("added_tokens") or []
        pieces = model["vocab"]
        ids = pieces if isinstance(pieces, dict) else {piece: i for i, (piece, _) in enumerate(pieces)}
        self._ids: dict[str, int] = ids | {token["content"]: token["id"] for token in added}
        self._added = {token["content"] for token in added}
        self.special = {token["content"]: token["id"] for token in added if token.get("special")}
        self.vocab_size = max(self._ids.values()) + 1
        self.eos_id = self._ids[settings["eos_token"]]
        self.special[settings["eos_token"]] = self.eos_id
        self._unknown_id = self._ids.get(model.get("unk_token"), model.get("unk_id"))
        splitting = orjson.dumps([parsed.get("pre_tokenizer"), parsed.get("normalizer")])
        self._byte_level = b'"ByteLevel"' in splitting or bool(model.get("byte_level"))
        self._byte_fallback = bool(model.get("byte_fallback"))
        self.bos_id = self._find_bos()
        decisive = {key: value for key, value in parsed.items() if key not in ("padding", "truncation")}
        content = orjson.dumps([decisive, self.eos_id, self.bos_id], option=orjson.OPT_SORT_KEYS)
        self.identity = hashlib.sha256(content).hexdigest()

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, vocab_size={self.vocab_size})"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_engine"}

    @property
    def dtype(self) -> np.dtype:
        """The narrowest type that shards use for these ids."""
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    @property
    def chat_templates(self) -> dict[str, str]:
        return _by_name(self.settings.get("chat_template"))

    @functools.cached_property
    def special_text(self) -> re.Pattern[str]:
        """Matches the text of a special token."""
        return any_of(self.special)

    def succeeding(self, earlier: "Tokenizer") -> "Tokenizer":
        """A copy that takes over from `earlier` in a run. It may add tokens, and must keep every id."""
        changed = [index for _, index in earlier._ids.items() - self._ids.items()]
        if changed or self.eos_id != earlier.eos_id:
            fault = f"gives the id {min(changed)} another meaning" if changed else "ends a text otherwise"
            raise InputError(
                f"data.tokenizer={self.name} {fault} than the run's did. Give one that only adds tokens."
            )
        later = copy.copy(self)
        later.settings, later.earlier = earlier.settings | self.settings, (*earlier.earlier, earlier)
        return later

    def count_special(self, texts: list[str]) -> int:
        """How often `texts` spell a special token that is read as plain text."""
        if self.reads_special:
            return 0
        return sum(
            len(pattern.findall(text))
            for start, pattern in self._special_by_start.items()
            for text in texts
            if start[0] in text and start in text  # Each test is many times quicker than the next.
        )

    def count_formatted(self, texts: list[str]) -> int:
        """How often a special token starts or ends a line of `texts`, as in a template's output."""
        return sum(
            text[max(0, match.start() - 1) : match.start()] in "\n"
            or text[match.end() : match.end() + 1] in "\r\n"
            for text in map(str.strip, texts)
            for match in self.special_text.finditer(text)
        )

    def unframed(self, text: str, *, start: bool = True, end: bool = True) -> str:
        """`text` without a BOS at its `start` or a separator at its `end`, where those would be doubled."""
        if self.reads_special and start and self.bos_id is not None:
            text = text.removeprefix(self.decode([self.bos_id]))
        if self.reads_special and end and text.rstrip().endswith(self.settings["eos_token"]):
            text = text.rstrip().removesuffix(self.settings["eos_token"])
        return text

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """The ids of `text`, with none added. Text such as `<|endoftext|>` stays text unless `special`."""
        return self.encode_batch([text], special=special)[0].tolist()

    def encode_batch(self, texts: list[str], *, special: bool = False) -> list[np.ndarray]:
        """As `encode`, with an integer array for each text."""
        encoded = self._encode(texts, special=special)
        separator = self.settings["eos_token"]
        if special or not self._spells_separator:
            return encoded
        for index, text in enumerate(texts):
            if separator in text:
                parts = re.split(f"(?<={re.escape(separator[0])})(?={re.escape(separator[1:])})", text)
                encoded[index] = np.concatenate([*self._encode(parts[:1]), *map(self.encode_rest, parts[1:])])
        return encoded

    def encode_rest(self, text: str, *, special: bool = False) -> np.ndarray:
        """The ids of `text` as the rest of a document, without the space that some tokenizers put first."""
        lead = "a" if text[:1].isspace() else "a\n"
        before, both = self.encode_batch([lead, lead + text], special=special)
        if np.array_equal(both[: len(before)], before):
            return both[len(before) :]
        return self.encode_batch([text], special=special)[0]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with special tokens spelled out."""
        return self._engine.decode([int(i) for i in ids], skip_special_tokens=False)

    def byte_lengths(self) -> np.ndarray:
        """int32[vocab_size]: the UTF-8 bytes that each id stands for, and 0 for special ids."""
        lengths = np.zeros(self.vocab_size, np.int32)
        for piece, index in self._ids.items():
            if self._byte_level and piece not in self._added:
                lengths[index] = len(piece)
            elif self._byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", piece):
                lengths[index] = 1
            else:
                lengths[index] = len(piece.replace("▁", " ").encode())
        lengths[list(self.special.values())] = 0
        return lengths

    def count_unknown(self, texts: Sequence[str], ids: np.ndarray) -> int:
        """How often the vocabulary failed `texts`, whose tokens are `ids`. The library says nothing of it."""
        if self._byte_level:
            raw = "".join(texts).encode() if self._missing_bytes else b""
            return len(raw) - len(raw.translate(None, self._missing_bytes))
        if self._unknown_id is not None:
            return int(np.count_nonzero(ids == self._unknown_id))
        text = "" if self._byte_fallback else "".join(texts)
        return sum(text.count(one) for one in set(text) if not one.isspace() and not self.encode(one))

    def save(self, folder: str | Location) -> None:
        """Writes the files from which `load_tokenizer` and transformers read this tokenizer."""
        folder = locate(folder)
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "tokenizer_config.json", self.settings)
        write_whole(folder / "tokenizer.json", self._definition)

    @functools.cached_property
    def _special_by_start(self) -> dict[str, re.Pattern[str]]:
        """For the special tokens with each first character: the start that they share, and their pattern."""
        groups = [list(group) for _, group in itertools.groupby(sorted(self.special), lambda one: one[0])]
        return {os.path.commonprefix(group): any_of(group) for group in groups}  # noqa: RUF071

    @functools.cached_property
    def _missing_bytes(self) -> bytes:
        return bytes(byte for byte, piece in enumerate(BYTE_CHARACTERS) if piece not in self._ids)

    @functools.cached_property
    def _spells_separator(self) -> bool:
        """Whether the separator's text gives its id even as plain text, as in SentencePiece vocabularies."""
        separator = self.settings["eos_token"]
        return len(separator) > 1 and self.eos_id in self._encode([separator])[0]

    @functools.cached_property
    def _engine(self) -> Any:
        import tokenizers

        engine: Any = tokenizers.Tokenizer.from_str(self._definition.decode())
        # A tokenizer.json may ask for padding and truncation, and truncation would lose text.
        if hasattr(engine, "compile"):
            engine.padding = engine.truncation = None
            return engine.compile()
        engine.no_padding()
        engine.no_truncation()
        return engine

    def _encode(self, texts: list[str], *, special: bool = False) -> list[np.ndarray]:
        engine = self._engine
        if hasattr(engine, "encode_batch_fast"):  # 0.2x
            engine.encode_special_tokens = not special
            return [
                np.array(one.ids, np.int64)
                for one in engine.encode_batch_fast(texts, add_special_tokens=False)
            ]
        encoded = engine.encode_batch(texts, add_special_tokens=False, encode_special_tokens=not special)
        return [np.from_dlpack(one.ids_dlpack) for one in encoded]

    def _find_bos(self) -> int | None:
        bare, framed = (self._engine.encode("a", add_special_tokens=add).ids for add in (False, True))
        if bare and framed[0] != bare[0]:
            return framed[0]
        return (
            self._ids.get(self.settings.get("bos_token", "")) if self.settings.get("add_bos_token") else None
        )


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    def decode(self, ids: Iterable[int]) -> str:
        pieces = (bytes([i]) if i < 256 else END_OF_TEXT.encode() if i == 256 else b"" for i in map(int, ids))
        return b"".join(pieces).decode(errors="replace")

    def _encode(self, texts: list[str], *, special: bool = False) -> list[np.ndarray]:
        if special:
            return super()._encode(texts, special=True)
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _find_bos(self) -> None:
        return None


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`, as a group."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def added_token(content: str, index: int) -> dict[str, Any]:
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": index, "content": content, **plain, "special": True}


def _byte_definition() -> bytes:
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    vocabulary = {piece: byte for byte, piece in enumerate(BYTE_CHARACTERS)}
    definition = {
        "version": "1.0",
        "added_tokens": [added_token(END_OF_TEXT, 256)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    return orjson.dumps(definition)


def load_tokenizer(name: str | Location) -> Tokenizer:
    """`byte`, a tokenizer.json, a folder that holds one (a dataset or run too), or a Hugging Face name."""
    given, name = name, str(name)
    if name == "byte":
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
        return ByteTokenizer(name, _byte_definition(), settings | {"clean_up_tokenization_spaces": False})
    path = download(name, [*FILES, "config.json"]) if is_hub_name(name) else locate(given)
    candidates = [path, path / "tokenizer.json", path / "tokenizer" / "tokenizer.json"]
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    if file is None:
        raise InputError(
            f"There is no tokenizer.json at {name}. Give one, its folder, a Hugging Face name or `byte`."
        )
    parsed, settings = read_json(file), read_settings(file.parent)
    definition = orjson.dumps(parsed)
    if definition == _byte_definition():
        return ByteTokenizer("byte", definition, load_tokenizer("byte").settings | settings)
    try:
        if _settle_separator(parsed, settings, file.parent):
            warn(f"{name} names no end-of-text token, so {END_OF_TEXT} was added to separate documents.")
        return Tokenizer(name, orjson.dumps(parsed), settings)
    except InputError:
        raise
    except Exception as error:  # tokenizers 0.2x raises Exception itself.
        raise InputError(f"{file} is not a usable tokenizer.json ({error!r}). Save it again.") from None


def read_settings(folder: Location) -> dict[str, Any]:
    """All that transformers keeps beside a tokenizer.json, as one tokenizer_config.json."""
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            settings |= {key: value for key, value in read_json(folder / name).items() if value is not None}
    if (folder / "chat_template.jinja").is_file():
        settings["chat_template"] = (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    files: list[Location] = [*folder.glob(_NAMED_TEMPLATES)]
    if files := sorted(files):
        named = _by_name(settings.get("chat_template")) | {
            file.stem: file.read_text(encoding="utf-8-sig") for file in files
        }
        settings["chat_template"] = [{"name": name, "template": source} for name, source in named.items()]
    for key, value in settings.items():
        if key.endswith("_token") and isinstance(value, dict):
            settings[key] = value.get("content")
    return settings


def _by_name(templates: Any) -> dict[str, str]:
    """A `chat_template` setting is one template, or several with names."""
    if isinstance(templates, list):
        return {item["name"]: item["template"] for item in templates}
    return {"default": templates} if templates and isinstance(templates, str) else dict(templates or {})


def _settle_separator(parsed: dict[str, Any], settings: dict[str, Any], folder: Location) -> bool:
    """Sets `eos_token` in `settings`. Returns whether `parsed` had to be given a new token for it."""
    added = parsed["added_tokens"] = parsed.get("added_tokens") or []
    pieces = parsed["model"]["vocab"]
    ids = pieces if isinstance(pieces, dict) else {piece: i for i, (piece, _) in enumerate(pieces)}
    ids = ids | {token["content"]: token["id"] for token in added}
    model_config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    models_own = [token["content"] for token in added if token["id"] == model_config.get("eos_token_id")]
    known = [token for token in (settings.get("eos_token"), *models_own, *_USUAL_ENDS) if token in ids]
    settings["eos_token"] = known[0] if known else END_OF_TEXT
    if not known:
        added.append(added_token(END_OF_TEXT, max(ids.values()) + 1))
    return not known
