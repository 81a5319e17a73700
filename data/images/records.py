"""Reads records together with their images: members of a tar, cells of a table, or files that they name."""

import base64
import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.data.chat.forms import NAMES, Chat, is_chat
from treadle.data.chat.pairs import Pair
from treadle.data.images.marks import with_marks, without_parts
from treadle.data.read.base import SAMPLE, Item, Reader, Records
from treadle.data.read.documents import DocumentReader
from treadle.data.read.fields import Completion, Fields, choose_fields
from treadle.data.read.nested import MISSING, dig, lift
from treadle.data.read.raw import Fault, Piece
from treadle.data.read.readers import RECORD_SUFFIXES, open_reader, suffix_of
from treadle.data.read.sources import Sources
from treadle.data.read.webdataset import IMAGES, WebDataset
from treadle.data.rules import OR_LENIENT, RECORD_LIMIT, Doubt
from treadle.errors import InputError
from treadle.storage import Location, is_url, overlapped, storage_of
from treadle.terminal import plural, warn

_FIELDS = ("image", "images", "img", "image_path", "file_name", "file_names", *IMAGES)
_IN_TARS = ("txt", "text", *(f"json.{name}" for name in ("text", *NAMES, "caption")))
_SEARCHED = 2**26  # Bytes of a file that is searched for names though its first records hold their images.


@dataclass(frozen=True)
class Images:
    """That a job reads images."""

    field: str | None
    stamp: str
    """A hash of the sizes and stamps of the files that records name, which the sources' own do not cover."""
    size: int
    """Those files' bytes."""


class NamedImage(NamedTuple):
    name: str
    """What messages call it."""
    value: Any
    """Its bytes, or its path."""


def survey(sources: Sources, text_field: str | None, field: str | None) -> Images | None:
    """None if no file of `sources` has images."""
    digest, size, any_found, bare = hashlib.sha256(), 0, False, []
    in_tars = False  # Whether a tar was seen to hold its images.
    for file in sources.files:
        if file.left_out or not (file.named or suffix_of(file.path) in RECORD_SUFFIXES):
            continue
        is_tar = suffix_of(file.path) in (".tar", ".tgz")
        if is_tar and in_tars:
            continue  # There may be thousands, and the others are taken to do so too.
        reader = ImageReader(open_reader(Piece(file.path, file.size)), text_field, field)
        has_images = reader.captions
        for stamp in overlapped(_stamp, reader.named(), is_url(file.path)):
            digest.update(repr(stamp).encode())
            size, has_images = size + stamp[0], True
        any_found |= has_images
        in_tars |= is_tar and has_images and not reader.names_files
        if not has_images:
            bare.append(file.path)
    if any_found and bare:
        warn(
            f"No image was found at the start of {plural(len(bare), 'file')}, such as {bare[0]}. "
            "See --image-field (data.images.field in a config)."
        )
    return Images(field, digest.hexdigest(), size) if any_found else None


def _stamp(image: NamedImage) -> tuple[Any, ...]:
    """The size of a file, and all else by which a source is known. If there is none, reading will say so."""
    if isinstance(image.value, bytes):
        return (0,)
    with suppress(OSError, ValueError):
        status = image.value.stat()
        return status.st_size, storage_of(image.value).version(status)
    return (0,)


class ImageReader:
    """Goes by the start of the file, so that all its pieces choose alike."""

    def __init__(self, reader: Reader | None, text_field: str | None, field: str | None) -> None:
        self._reader: Any = reader
        self._text_field, self._field = text_field, field
        self._sample: list[Any] = []
        if isinstance(reader, Records):
            whole = _values(open_reader(Piece(reader.piece.path, reader.piece.size), reader.rules))
            samples = (
                item[1] for item in itertools.islice(whole, 10 * SAMPLE) if not isinstance(item, Fault)
            )
            self._sample = [_lightened(record) for record in itertools.islice(samples, SAMPLE)]
        objects = [record for record in self._sample if isinstance(record, dict)]
        self.captions = any(self._fields_of(record) for record in objects)
        """Whether a text with no prompt is the caption of an image."""
        self._chats = any(is_chat(value) for record in objects for value in record.values())
        self._may_have_images = self.captions or self._chats or bool(field and objects)
        self.names_files = any(_names_files(dig(r, name)) for r in objects for name in self._fields_of(r))
        """Whether its records are searched for the names of files. Chats may have none for a long while."""
        if self._may_have_images and not isinstance(reader, WebDataset):
            assert reader
            self.names_files |= not self.captions or reader.piece.path.stat().st_size <= _SEARCHED

    def named(self) -> Iterator[NamedImage]:
        """The images of a file that may name them."""
        if not self.names_files:
            return
        for item in _values(self._reader):
            try:
                yield from [] if isinstance(item, Fault) else self._split(item[1])[1]
            except (OSError, ValueError):
                continue  # Reading will name it.

    def read(self) -> Iterator[tuple[Item, list[NamedImage]]]:
        """Each record with a mark for each image, and the bytes of those."""
        reader = self._reader
        if not (self.captions or self._chats or (self._may_have_images and reader.rules.strict)):
            yield from ((item, []) for item in reader.read(self._text_field))
            return
        reader.fields = self._choose_fields()
        named = bool(self._text_field) or reader.fields != ("text",)
        reader.documents = DocumentReader(
            reader.fields, self._sample, reader.rules, named=named, columnar=reader.unit == "row", images=True
        )
        for item in _values(reader):
            if isinstance(item, Fault):
                yield item, []
                continue
            reader.line, record = item
            try:
                yield self._record(record, reader.fields)
            except InputError:
                raise
            except ValueError as error:
                yield Fault.of(reader.line, error), []

    def _record(self, record: Any, fields: Fields) -> tuple[Item, list[NamedImage]]:
        in_tar = isinstance(self._reader, WebDataset)
        if in_tar and any(dig(record, name) is MISSING for name in fields):
            raise ValueError(
                f"the sample {self._reader.key} has no {' or '.join(fields)} (its members must lie side by "
                "side, as `tar --sort=name` puts them)"
            )
        record, images = self._split(lift(record, fields), fields)
        unwatched = [] if self.names_files else [one for one in images if not isinstance(one.value, bytes)]
        if unwatched and self._reader.rules.strict:
            raise Doubt(
                f"the image {unwatched[0].name} is a file, and the first records hold theirs, so a change to "
                "it would not be noticed",
                f"Keep the records that name files in a file of their own. {OR_LENIENT}",
            )
        document = self._reader.documents.read(record)
        if isinstance(document, Pair):
            if images:
                raise InputError(
                    f"{self._reader.piece.path} has preference pairs, which take no images. Leave them out."
                )
            return document, []
        if isinstance(document, str):
            if document.strip() and not images:
                raise ValueError(f"the {f'sample {self._reader.key}' if in_tar else 'record'} has no image")
            document = Completion("", document.strip())
        if isinstance(document, Chat) and not document.messages:
            return document, []
        return with_marks(document, len(images)), [NamedImage(one.name, _bytes(one)) for one in images]

    def _split(self, record: Any, fields: Fields = ()) -> tuple[Any, list[NamedImage]]:
        """The record with no image parts in its messages, and its images in order."""
        if not isinstance(record, dict):
            return record, []
        inline: list[Any] = []
        record = dict(record)
        for name in fields or list(record):
            value = record.get(name)
            if name.rpartition(".")[2].lower() in NAMES and isinstance(value, str) and is_chat(value):
                value = json.loads(value)
            if isinstance(value, list) and is_chat(value):
                record[name] = without_parts(value, inline)
        names = self._fields_of(record)
        if len(names) > 1 and not all(re.fullmatch(r"\d+\.\w+", name) for name in names):
            raise InputError(
                f"{self._reader.piece.path} has images in {' and '.join(map(repr, names))}. Name one with "
                "--image-field (data.images.field in a config)."
            )
        cells = [(name, dig(record, name)) for name in names]
        given = [(name, one) for name, cell in cells for one in (cell if isinstance(cell, list) else [cell])]
        if given and inline and inline != [one for _, one in given]:
            raise ValueError(f"both {names[0]!r} and the messages give images (keep them in one place)")
        return record, [
            self._found(*named_image) for named_image in given or [("a message", one) for one in inline]
        ]

    def _fields_of(self, record: dict[str, Any]) -> list[str]:
        """Those that hold images. A tar's `KEY.0.jpg` and `KEY.1.jpg` come in the order of their numbers."""
        if self._field:
            names = [self._field]
        elif isinstance(self._reader, WebDataset):
            names = sorted((n for n in record if n.rpartition(".")[2] in IMAGES), key=lambda n: (len(n), n))
        else:
            names = [name for name, value in record.items() if _holds_images(name, value)]
            # A file's name beside its bytes only says where they came from.
            names = [name for name in names if not _names_files(record[name])] or names
        return [name for name in names if dig(record, name) not in (MISSING, None, "", [])]

    def _found(self, field: str, value: Any) -> NamedImage:
        name = f"{self._reader.key}.{field}" if isinstance(self._reader, WebDataset) else f"in {field!r}"
        if isinstance(value, dict):  # The `datasets` library's.
            value = value.get("bytes") or value.get("path")
        if isinstance(value, bytes):
            return NamedImage(name, value)
        if not isinstance(value, str):
            raise ValueError(f"the image {name} is {type(value).__name__}, not bytes or a file's name")
        if inline := re.match(r"data:[^,]*;base64,", value):
            return NamedImage(name, base64.b64decode(value[inline.end() :]))
        if re.match(r"\w+://", value):
            raise ValueError(f"the image {value[:200]} is a URL, and none is fetched (download it first)")
        return NamedImage(value, _beside(self._reader.piece.path, value))

    def _choose_fields(self) -> Fields:
        path, wanted = str(self._reader.piece.path), self._text_field
        sample = [
            {name: value for name, value in record.items() if name not in self._fields_of(record)}
            for record in self._sample
            if isinstance(record, dict)
        ]
        if isinstance(self._reader, WebDataset):
            usual: Any = _IN_TARS
        else:
            usual = [] if self._chats or any("text" in record for record in sample) else ["caption"]
        wanted = wanted or next((n for n in usual if any(dig(r, n) is not MISSING for r in sample)), None)
        return choose_fields(sample, wanted, path, typed=self._reader.typed)


def _values(reader: Any) -> Iterator[tuple[int, Any] | Fault]:
    if isinstance(reader, WebDataset):
        reader.reads_images = True
    return reader.values()


def _lightened(value: Any) -> Any:
    """A record of the sample, with only the start of each image."""
    if isinstance(value, dict):
        return {name: _lightened(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_lightened, value))
    return value[:1024] if isinstance(value, bytes) else value


def _holds_images(name: str, value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"} and not name.lower().startswith(("audio", "video"))
    if name.lower().startswith("file_name"):  # As in an image folder's metadata.jsonl, but in others too.
        return isinstance(value, str) and value.lower().rpartition(".")[2] in IMAGES
    return name.lower() in _FIELDS or bool(re.fullmatch(r"(?i)(image|img)_?\d+", name))


def _names_files(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_names_files, value))
    return not value.get("bytes") if isinstance(value, dict) else isinstance(value, str)


def _beside(path: Location, name: str) -> Location:
    """The file that `path` names. Windows writes backslashes, and macOS splits letters from accents."""
    spelled = (unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
    first, *others = (path.parent / candidate for candidate in dict.fromkeys([name, *spelled]))
    return (
        next((candidate for candidate in (first, *others) if candidate.is_file()), first) if others else first
    )


def _bytes(image: NamedImage) -> bytes:
    if isinstance(image.value, bytes):
        return image.value
    try:
        if not image.value.is_file():
            raise ValueError(f"the image {image.name} is missing (there is no file at {image.value})")
        with image.value.open("rb") as file:
            return file.read(RECORD_LIMIT + 1)
    except OSError as error:
        raise ValueError(f"the image {image.name} cannot be read ({error.strerror})") from None
